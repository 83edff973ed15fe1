"""A Saver that opens checkpoints made with other wrappers, or with none."""

import collections
import functools
import re
from typing import Any, Callable, Dict, List, Optional, Sequence, Set, Tuple

from absl import logging
from tensorflow.python.framework import errors, ops
from tensorflow.python.training import checkpoint_utils
from tensorflow.python.training import saver as saver_lib
from tensorflow.python.training.saving import saveable_object

from ._src.checkpoint import restoring
from ._src.compat import tf_checkpoints, tf_variables
from ._src.compat.type_aliases import Session, Tensor, Variable

# Under control flow v1, the stock loss-scale optimizer has `cond_1/` in the
# names of Adam's powers.
_POWER = re.compile(r"(.*?)(cond(?:_(\d+))?/)?(beta\d_power)(?:_(\d+))?")
_Saveables = Sequence[saveable_object.SaveableObject]


class Saver(saver_lib.Saver, restoring.MindsWindows):
  """A `tf.train.Saver`, with its arguments, that can do without wrapper state.

  What a checkpoint lacks of the window, the counters and the loss scale starts
  fresh, and is logged. Any other missing variable is an error. A window is
  restored whole, or else emptied if any of it or of its weights is restored.

  >>> import tempfile
  >>> w = tf.Variable(3.0, name="w")
  >>> plain = tf.train.Saver()
  >>> sgd = tf.train.GradientDescentOptimizer(0.1)
  >>> train_op = hr.AccumulatingOptimizer(sgd, steps=4).minimize(w * w)
  >>> with tempfile.TemporaryDirectory() as folder, tf.Session() as session:
  ...   session.run(w.initializer)
  ...   hr.Saver().restore(session, plain.save(session, folder + "/model"))
  ...   session.run(tf.report_uninitialized_variables()).size
  0
  """

  def build(self) -> None:
    if self.saver_def is None:
      self._restored: Dict[Tuple[str, str], Tensor] = {}
      graph = ops.get_default_graph()
      self._groups = [[v] for v in restoring.may_be_absent(graph)]
      self._groups += [
        w.variables for w in restoring.open_windows(graph) if w.saved
      ]
      tf_checkpoints.wrap_bulk_restore(self, self._restore_apart)
    super().build()

  def _restore_apart(
    self, read: Callable[[_Saveables], List[Tensor]], saveables: _Saveables
  ) -> List[Tensor]:
    """Reads what may be absent by separate ops, which feeds can replace."""
    units = {
      restoring.checkpoint_key(variable): i
      for i, group in enumerate(self._groups)
      for variable in group
    }
    batches = collections.defaultdict(list)
    for saveable in saveables:
      name = saveable.specs[0].name
      batches[units.get(name, _POWER.fullmatch(name) and name)].append(saveable)
    tensors = {}
    for batch in batches.values():
      specs = [spec for saveable in batch for spec in saveable.specs]
      for spec, tensor in zip(specs, read(batch)):
        tensors[id(spec)] = self._restored[spec.name, spec.slice_spec] = tensor
    return [tensors[id(spec)] for each in saveables for spec in each.specs]

  @functools.wraps(saver_lib.Saver.save)
  def save(self, sess: Session, *args: object, **kwargs: object) -> Any:
    path = super().save(sess, *args, **kwargs)
    if path and hasattr(self, "_restored"):
      for window in restoring.open_windows(sess.graph):
        window.note_agreement(sess, path)
    return path

  def restore(self, sess: Session, save_path: str) -> None:
    """As stock, except for absent wrapper state and renamed Adam powers."""
    reader = _reader(save_path)
    if reader is None or not hasattr(self, "_restored"):
      super().restore(sess, save_path)
      return
    stored = set(reader.get_variable_to_shape_map())
    wanted = {name for name, _ in self._restored}
    fresh = {}
    for group in self._groups:
      places = {_place(variable): variable for variable in group}
      places = {p: v for p, v in places.items() if p in self._restored}
      if not stored.issuperset(name for name, _ in places):
        fresh.update(places)
    feeds = sess.run(
      {p: tf_variables.components(v)[0].initial_value for p, v in fresh.items()}
    )
    for name, other in _renamed_powers(wanted, stored).items():
      feeds[name, ""] = reader.get_tensor(other)
    feeds = {self._restored[place]: value for place, value in feeds.items()}
    super().restore(_FeedingSession(sess, feeds), save_path)

    names_restored = tf_checkpoints.saver_variable_names(self)
    for window in restoring.open_windows(sess.graph):
      window.after_named_restore(sess, save_path, names_restored)
    started = {name for name, _ in fresh}
    if started:
      names = sorted(started, key=lambda name: (name.count("/"), name))
      logging.warning(
        "%s lacks wrapper state. %d variables start fresh: %s",
        save_path,
        len(names),
        ", ".join(names[:12] + ["..."] * (len(names) > 12)),
      )
    for name in sorted(stored - (wanted - started)):
      if name.endswith("/micro_step") and reader.get_tensor(name).any():
        restoring.log_drop(save_path, name, reader.get_tensor(name))


class _FeedingSession:
  """A session that adds feeds to each run."""

  def __init__(self, session: Session, feeds: Dict[Tensor, object]) -> None:
    self._session = session
    self._feeds = feeds

  def run(self, fetches: object, feed_dict: Dict[str, object]) -> Any:
    return self._session.run(fetches, {**feed_dict, **self._feeds})


def _reader(save_path: str) -> Optional[Any]:
  """A reader of a name-based checkpoint; None leaves the case to stock."""
  try:
    reader = checkpoint_utils.load_checkpoint(save_path)
  except (errors.OpError, TypeError, ValueError):
    return None
  return None if tf_checkpoints.is_object_based(reader) else reader


def _place(variable: Variable) -> Tuple[str, str]:
  info = tf_variables.slice_info(variable)
  return restoring.checkpoint_key(variable), info.spec if info else ""


def _renamed_powers(wanted: Set[str], stored: Set[str]) -> Dict[str, str]:
  """Maps Adam's powers to their other names, where only one pairing fits."""

  def families(names: Set[str]) -> Dict[Any, List[Any]]:
    found = collections.defaultdict(list)
    for match in filter(None, map(_POWER.fullmatch, names)):
      scope, cond, cond_number, power, number = match.groups()
      order = (int(cond_number or 0), int(number or 0))
      found[scope, power].append((order, bool(cond), match.string))
    return found

  renamed = {}
  candidates = families(stored)
  for family, ours in families(wanted).items():
    theirs = candidates[family]
    kinds = [{in_cond for _, in_cond, _ in side} for side in (ours, theirs)]
    is_uniform = all(len(kind) == 1 for kind in kinds)
    if len(ours) == len(theirs) and is_uniform and {True} in kinds:
      for (*_, name), (*_, other) in zip(sorted(ours), sorted(theirs)):
        if name != other:
          renamed[name] = other
  return renamed
