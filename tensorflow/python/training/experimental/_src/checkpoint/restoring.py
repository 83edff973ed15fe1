"""Sees that a window is restored whole or not at all, by name or by object."""

import math
from typing import Any, Callable, Dict, List, Optional, Sequence, Set, Tuple
import weakref

from absl import logging
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.training import checkpoint_utils

from ..compat import tf_checkpoints, tf_graphs, tf_variables
from ..compat.type_aliases import Graph, Session, Tensor, Variable
from ..utils import warn
from . import format_1

# Not strings, so that a MetaGraph leaves these collections out.
_MAY_BE_ABSENT = ("tf_headroom", "may_be_absent")
_WINDOWS = ("tf_headroom", "windows")
# Together, they change with every run of the train op.
_COUNTS = ("micro_step", "updates", "skipped_updates")


class MindsWindows:
  """Marks a Saver that sees to windows by itself."""


class OpenWindow:
  """The variables that only together hold the micro-batches since an update.

  Attributes:
    saved: Whether checkpoints hold them.
    variables: All of them.
    weights: The variables that their sums belong to.
    named: Its scalars and the counts since training began, by short name.
    kinds: For the micro-batches seen so far, whether they had a `weight`.
    most_steps: The most micro-batches that it holds; infinity if not known.
  """

  def __init__(self, saved: bool) -> None:
    self.saved = saved
    self.variables: List[Variable] = []
    self.weights: List[Variable] = []
    self.named: Dict[str, Variable] = {}
    self.kinds: Set[bool] = set()
    self.most_steps = math.inf
    # For each Session, the last file that had its weights, and the counts then.
    self._agreed: Any = weakref.WeakKeyDictionary()
    self._ready: List[Tensor] = []
    self._parts: List[Tuple[Optional[int], str]] = []
    self._empty: List[Callable[[], Tensor]] = []
    self._checked: object = None
    _register(_WINDOWS, self)

  def add(
    self,
    variable: Variable,
    owner: Optional[Variable],
    name: str,
    empty: Callable[[], Tensor],
  ) -> None:
    """Adds a sum of the variable `owner`, or a scalar if that is None."""
    self.variables.append(variable)
    self._empty.append(empty)
    self._parts.append((None if owner is None else id(owner), name))
    if owner is None:
      self.named[name] = variable
    else:
      self.weights.append(owner)

  def finish(self) -> None:
    """Makes the ops that a restore needs, since the graph may be finalized."""
    has_sums = self.saved and "micro_step" in self.named
    if has_sums and tf_graphs.outermost_graph() is not None:
      self._ready = [self.named[name].is_initialized() for name in _COUNTS]

  def note_agreement(self, session: Session, path: Optional[str]) -> None:
    """Notes that the sums were taken at the weights that `path` holds.

    None stands for weights that another saver has yet to restore.
    """
    self._agreed[session] = path, self._counts(session)

  def after_named_restore(
    self, session: Session, path: str, restored: Set[str]
  ) -> None:
    """Empties the window if it is a mixture, or its weights have changed."""
    parts = sum(variable.name in restored for variable in self.variables)
    has_weights = any(weight.name in restored for weight in self.weights)
    if parts == len(self.variables):
      self.note_agreement(session, path if has_weights else None)
      return
    if self.saved and not parts:
      if not has_weights:
        return
      counts = self._counts(session)
      if counts and self._agreed.get(session) in [
        (path, counts),
        (None, counts),
      ]:
        return
      if counts and counts[0]:
        logging.warning(
          "The open window's %d micro-batches are dropped, since they were "
          "taken at other weights than those of %s.",
          counts[0],
          path,
        )
    session.run([variable.initializer for variable in self.variables])

  def _counts(self, session: Session) -> List[int]:
    if not (self._ready and all(session.run(self._ready))):
      return []
    return session.run([self.named[name] for name in _COUNTS])

  def before_object_restore(
    self,
    stored: Optional[tf_checkpoints.StoredObject],
    restore: tf_checkpoints.StoredObject,
  ) -> None:
    """Has a restore empty the window, unless `stored` holds all of it."""
    children = {} if stored is None else stored.children()
    slots = [] if stored is None else stored.slots()
    held: Set[object] = {(id(owner), name) for owner, name, _ in slots}
    held.update((None, name) for name in children)
    count = children["micro_step"].value() if "micro_step" in children else 0
    weight = children["weight"].value() if count else 0
    fits = format_1.fits(weight, count, self.kinds)
    if self.saved and fits and held.issuperset(self._parts):
      return
    if count:
      log_drop("The checkpoint", "micro_step", count)
    for variable in self.variables:
      restore.leave_out(variable)
    if tf_graphs.outermost_graph() is not None:
      restore.also_run([variable.initializer for variable in self.variables])
      return
    with ops.init_scope():
      for variable, empty in zip(self.variables, self._empty):
        for copy in tf_variables.components(variable):
          copy.assign(empty())

  def check_listing(self, listing: tf_checkpoints.RestoreList) -> None:
    """Objects to a stock Saver or a warm start that cannot be right."""
    if listing == self._checked or isinstance(listing.saver, MindsWindows):
      return
    self._checked = listing
    listed = [v for v in self.variables if v.name in listing.names]
    is_part = 0 < len(listed) < len(self.variables)
    if listing.saver is None:
      self._check_warm_start(listing, is_part)
    elif is_part:
      warn.once(
        f"This tf.train.Saver has {listed[0].name}, but not the rest of its "
        "window. From a checkpoint of mid-window it would restore wrong sums. "
        "Use hr.Saver, or leave the optimizer's `variables()` out."
      )

  def _check_warm_start(
    self, listing: tf_checkpoints.RestoreList, is_part: bool
  ) -> None:
    reader = checkpoint_utils.load_checkpoint(listing.path)
    if tf_checkpoints.is_object_based(reader):
      return

    def key(variable: Variable) -> str:
      name = checkpoint_key(variable)
      return (listing.renamed or {}).get(name, name)

    ours = [*self.variables, *self.named.values()]
    keys = [key(v) for v in ours if v.name in listing.names]
    count = key(self.named["micro_step"]) if is_part else ""
    is_open = is_part and reader.has_tensor(count) and reader.get_tensor(count)
    if is_open or not all(map(reader.has_tensor, keys)):
      prefix = plain_name(self.named["updates"]).rpartition("/")[0]
      raise ValueError(
        f"A warm start cannot take {keys[0]} from {listing.path}: it would not "
        "get the whole window. Let the window start fresh, by beginning each "
        "pattern of `vars_to_warm_start` with "
        f'"(?!{prefix}/|current_loss_scale|good_steps|bad_steps)".'
      )


def checkpoint_key(variable: Variable) -> str:
  info = tf_variables.slice_info(variable)
  return info.full_name if info else plain_name(variable)


def plain_name(variable: Variable) -> str:
  return variable.name.rpartition(":")[0] or variable.name


def log_drop(source: str, key: str, count: object) -> None:
  logging.warning(
    "%s holds an open window that does not fit this graph, or this saver. Its "
    "sums and its count, %s = %s, are dropped together.",
    source,
    key,
    count,
  )


def allow_absent(each: Sequence[Variable]) -> None:
  """Lets `Saver` start each of these variables fresh, one by one."""
  for variable in each:
    _register(_MAY_BE_ABSENT, variable)


def may_be_absent(graph: Graph) -> List[Variable]:
  return graph.get_collection(_MAY_BE_ABSENT)


def open_windows(graph: Graph) -> List[OpenWindow]:
  return graph.get_collection(_WINDOWS)


def stand_in(stored: tf_checkpoints.StoredObject) -> object:
  """An object that saves what `stored` holds, for one that is not built yet."""

  def variable(each: tf_checkpoints.StoredObject) -> Variable:
    return resource_variable_ops.ResourceVariable(each.value(), trainable=False)

  made = tf_checkpoints.SlotKeeper()
  with ops.init_scope(), ops.device("/cpu:0"):
    for name, child in stored.children().items():
      if child.value() is not None:
        tf_checkpoints.track(made, variable(child), name)
    for owner, name, slot in stored.slots():
      made.keep(owner, name, variable(slot))
  return made


def _register(key: Tuple[str, str], item: object) -> None:
  graph = tf_graphs.outermost_graph()
  if graph is not None:
    graph.get_collection_ref(key).append(item)
