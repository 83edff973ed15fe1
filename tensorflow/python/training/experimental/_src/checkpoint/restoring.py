"""The policy of every restore: an open window is restored whole or dropped.

A window is the group of micro-batches that add up to one update. While it is
open, its gradient sums, total weight and count make sense only together. A sum
that is restored without its count would silently give a wrong update, whereas
dropping the window loses only a few micro-batches. So a window is dropped if:

1. the file lacks any of its variables, or the restore leaves any out;
2. this program does not save its window, since each process has its own;
3. the file's micro-batches had a `weight` and this program's have none, or the
   other way round. A program that reads its weights takes either kind;
4. a Saver replaces the model's weights, at which the sums were computed.

A Saver cannot tell a graph what it has restored. For Savers, the train op
therefore applies rule 3 itself, and skips the update.
"""

import math
from typing import Any, Callable, Dict, List, Optional, Sequence, Set, Tuple
import weakref

from absl import logging
from tensorflow.python.framework import ops

from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import Graph, Session, Tensor, Variable
from . import format_1

# These keys are not strings, so that a MetaGraph leaves the collections out.
_OPTIONAL_VARIABLES = ("tf_headroom", "may_be_absent")
_WINDOWS = ("tf_headroom", "windows")

# Identifies a variable of a window: the `id` of the model's variable that it is
# a sum for, or None for a scalar, and the last part of its name.
PartId = Tuple[Optional[int], str]


class OpenWindow:
  """The variables that together hold the micro-batches since the last update.

  Attributes:
    is_saved: Whether checkpoints hold the variables.
    variables: The sums and the scalars, all of which a drop empties.
    part_ids: The `PartId` of each of `variables`.
    model_variables: The model's variables that the sums belong to.
    scalars: The scalars among `variables`, and also the counters that outlast
      a window, by their short names.
    max_steps: The most micro-batches in a window, or infinity if not known.
  """

  def __init__(self, is_saved: bool, weighting_modes: Set[bool]) -> None:
    """Registers the window with the default graph.

    Args:
      is_saved: See the class.
      weighting_modes: A set to which the caller adds, for each micro-batch,
        whether it has a `weight`.
    """
    self.is_saved = is_saved
    self.variables: List[Variable] = []
    self.part_ids: List[PartId] = []
    self.model_variables: List[Variable] = []
    self.scalars: Dict[str, Variable] = {}
    self.max_steps = math.inf
    self._weighting_modes = weighting_modes
    self._empty_value_fns: List[Callable[[], Tensor]] = []
    self._counters_initialized: List[Tensor] = []
    # For each Session, the last file known to hold the weights at which the
    # sums were computed, and the values of the counters at that time.
    self._weights_files: Any = weakref.WeakKeyDictionary()
    _add_to_collection(_WINDOWS, self)

  @property
  def has_sums(self) -> bool:
    """Whether the window can stay open. With `steps=1` it never does."""
    return format_1.MICRO_STEP in self.scalars

  def add_variable(
    self,
    variable: Variable,
    owner: Optional[Variable],
    name: str,
    make_empty: Callable[[], Tensor],
  ) -> None:
    """Adds a sum for the model's variable `owner`, or a scalar if it's None."""
    self.variables.append(variable)
    self.part_ids.append((None if owner is None else id(owner), name))
    self._empty_value_fns.append(make_empty)
    if owner is None:
      self.scalars[name] = variable
    else:
      self.model_variables.append(owner)

  def build_restore_ops(self) -> None:
    """Builds the ops that a restore needs, before the graph is finalized."""
    in_graph = tf_graphs.outermost_graph() is not None
    if self.is_saved and self.has_sums and in_graph:
      self._counters_initialized = [
        self.scalars[name].is_initialized()
        for name in format_1.PROGRESS_COUNTERS
      ]

  def can_restore(
    self, has_all_parts: bool, micro_steps: int, total_weight: float
  ) -> bool:
    """Whether a stored window may be restored, by rules 1 to 3."""
    return (
      has_all_parts
      and self.is_saved
      and format_1.matches_weighting(
        total_weight, micro_steps, self._weighting_modes
      )
    )

  def drop_eagerly(self) -> None:
    """Empties the window on all replicas."""
    with ops.init_scope():
      for variable, make_empty in zip(self.variables, self._empty_value_fns):
        for copy in tf_variables.components(variable):
          copy.assign(make_empty())

  def record_weights_file(self, session: Session, path: Optional[str]) -> None:
    """Records that the sums were computed at the weights in the file `path`.

    None stands for whichever weights another Saver is about to restore.
    """
    self._weights_files[session] = path, self._read_counters(session)

  def keep_or_drop(
    self, session: Session, path: str, restored_names: Set[str]
  ) -> None:
    """Applies rules 1, 2 and 4 after a Saver has restored these variables."""
    num_restored = sum(v.name in restored_names for v in self.variables)
    restored_weights = any(
      v.name in restored_names for v in self.model_variables
    )
    if num_restored == len(self.variables):
      self.record_weights_file(session, path if restored_weights else None)
      return
    if self.is_saved and num_restored == 0:
      if not restored_weights:
        return
      counters = self._read_counters(session)
      recorded = self._weights_files.get(session)
      if counters and recorded in [(path, counters), (None, counters)]:
        return  # The sums were computed at these very weights.
      if counters.get(format_1.MICRO_STEP):
        logging.warning(
          "The open window's %d micro-batches are dropped, since they were "
          "taken at other weights than those of %s.",
          counters[format_1.MICRO_STEP],
          path,
        )
    session.run([variable.initializer for variable in self.variables])

  def _read_counters(self, session: Session) -> Dict[str, int]:
    """Returns the progress counters, or nothing if they are uninitialized."""
    initialized = self._counters_initialized
    if not (initialized and all(session.run(initialized))):
      return {}
    return session.run(
      {name: self.scalars[name] for name in format_1.PROGRESS_COUNTERS}
    )


def log_dropped_window(source: str, count_key: str, count: object) -> None:
  """Logs that the window in the file `source` is not restored."""
  logging.warning(
    "%s holds an open window that does not fit this graph, or this saver. Its "
    "sums and its count, %s = %s, are dropped together.",
    source,
    count_key,
    count,
  )


def allow_absent(variables: Sequence[Variable]) -> None:
  """Lets `hr.Saver` initialize any of these variables that a file lacks."""
  for variable in variables:
    _add_to_collection(_OPTIONAL_VARIABLES, variable)


def optional_groups(graph: Graph) -> List[List[Variable]]:
  """Returns the groups of variables that a file may lack.

  If a file lacks any variable of a group, the whole group starts fresh.
  """
  singles = [[v] for v in graph.get_collection(_OPTIONAL_VARIABLES)]
  return singles + [w.variables for w in windows_in_graph(graph) if w.is_saved]


def windows_in_graph(graph: Graph) -> List[OpenWindow]:
  """Returns the window of each accumulating optimizer in `graph`."""
  return graph.get_collection(_WINDOWS)


def _add_to_collection(key: Tuple[str, str], item: object) -> None:
  graph = tf_graphs.outermost_graph()
  if graph is not None:
    graph.get_collection_ref(key).append(item)
