"""Applies the restore policy to name-based checkpoints.

`hr.Saver` reads through a `SaverReader`, which drops an open window (the
micro-batches since the last update) that it cannot restore whole. A stock Saver
and a warm start cannot be made to drop one, so `StockRestoreGuard` objects when
they are built.
"""

import collections
from typing import Any, Callable, Dict, List, Optional, Sequence, Set, Tuple

from absl import logging
from tensorflow.python.framework import errors
from tensorflow.python.training import checkpoint_utils
from tensorflow.python.training.saving import saveable_object

from ..compat import tf_checkpoints, tf_variables
from ..compat.type_aliases import Graph, Session, Tensor, Variable
from ..utils import warn
from . import format_1, restoring

_Saveables = Sequence[saveable_object.SaveableObject]
# A checkpoint's key, and the slice of it that a partition holds, or "".
_SliceKey = Tuple[str, str]
_MAX_LOGGED_KEYS = 12


class WindowAwareSaver:
  """Marks a Saver that applies the policy, and so needs no warning."""


class SaverReader:
  """Lets one Saver restore from a file that lacks some wrapper state.

  A restore op fails if any of its keys is missing. So each group of variables
  that may be missing is read by an op of its own. Feeding the outputs of that
  op keeps it from running.
  """

  def __init__(self, graph: Graph) -> None:
    self._optional_groups = restoring.optional_groups(graph)
    self._read_tensors: Dict[_SliceKey, Tensor] = {}

  def build_reads(
    self, read: Callable[[_Saveables], List[Tensor]], saveables: _Saveables
  ) -> List[Tensor]:
    """Returns the same as `read(saveables)`, with one op for each group."""
    group_of_key = {
      format_1.checkpoint_key(variable): index
      for index, group in enumerate(self._optional_groups)
      for variable in group
    }
    groups: Dict[object, List[Any]] = collections.defaultdict(list)
    for saveable in saveables:
      key = saveable.specs[0].name
      if key in group_of_key:
        groups[group_of_key[key]].append(saveable)
      elif format_1.is_adam_power(key):
        groups[key].append(saveable)
      else:
        groups[None].append(saveable)

    tensor_of_spec = {}
    for group in groups.values():
      specs = [spec for saveable in group for spec in saveable.specs]
      for spec, tensor in zip(specs, read(group)):
        tensor_of_spec[id(spec)] = tensor
        self._read_tensors[spec.name, spec.slice_spec] = tensor
    return [tensor_of_spec[id(spec)] for x in saveables for spec in x.specs]

  def restore(
    self,
    session: Session,
    path: str,
    stock_restore: Callable[[Any, str], None],
    restored_names: Set[str],
  ) -> None:
    """Restores from `path`, and then keeps or drops each window.

    Args:
      session: The session to restore into.
      path: The checkpoint's prefix.
      stock_restore: The Saver's inherited `restore` method.
      restored_names: The names of the Saver's variables.
    """
    checkpoint = _open_name_based(path)
    if checkpoint is None:
      stock_restore(session, path)
      return
    stored_keys = set(checkpoint.get_variable_to_shape_map())
    wanted_keys = {key for key, _ in self._read_tensors}

    fresh = self._find_fresh_variables(stored_keys)
    values = session.run(
      {
        slice_key: tf_variables.components(variable)[0].initial_value
        for slice_key, variable in fresh.items()
      }
    )
    renamed = format_1.find_renamed_adam_powers(wanted_keys, stored_keys)
    for key, stored_key in renamed.items():
      values[key, ""] = checkpoint.get_tensor(stored_key)
    feeds = {self._read_tensors[key]: value for key, value in values.items()}
    stock_restore(_FeedingSession(session, feeds), path)

    for window in restoring.windows_in_graph(session.graph):
      window.keep_or_drop(session, path, restored_names)
    fresh_keys = {key for key, _ in fresh}
    if fresh_keys:
      _log_fresh_variables(path, fresh_keys)
    for key in sorted(stored_keys - (wanted_keys - fresh_keys)):
      is_count = key.endswith("/" + format_1.MICRO_STEP)
      if is_count and checkpoint.get_tensor(key).any():
        restoring.log_dropped_window(path, key, checkpoint.get_tensor(key))

  def _find_fresh_variables(
    self, stored_keys: Set[str]
  ) -> Dict[_SliceKey, Variable]:
    """Returns the Saver's variables whose group is incomplete in the file."""
    fresh = {}
    for group in self._optional_groups:
      wanted = {
        slice_key: variable
        for slice_key, variable in zip(map(_slice_key, group), group)
        if slice_key in self._read_tensors
      }
      if not stored_keys.issuperset(key for key, _ in wanted):
        fresh.update(wanted)
    return fresh


class _FeedingSession:
  """Wraps a session, and adds feeds to each run."""

  def __init__(self, session: Session, feeds: Dict[Tensor, object]) -> None:
    self._session = session
    self._feeds = feeds

  def run(self, fetches: object, feed_dict: Dict[str, object]) -> Any:
    return self._session.run(fetches, {**feed_dict, **self._feeds})


def _open_name_based(path: str) -> Optional[Any]:
  """Returns a checkpoint reader, or None to leave the path to stock code."""
  try:
    checkpoint = checkpoint_utils.load_checkpoint(path)
  except (errors.OpError, TypeError, ValueError):
    return None
  return None if tf_checkpoints.is_object_based(checkpoint) else checkpoint


def _slice_key(variable: Variable) -> _SliceKey:
  partition = tf_variables.slice_info(variable)
  return format_1.checkpoint_key(variable), partition.spec if partition else ""


def _log_fresh_variables(path: str, keys: Set[str]) -> None:
  listed = sorted(keys, key=lambda key: (key.count("/"), key))
  if len(listed) > _MAX_LOGGED_KEYS:
    listed[_MAX_LOGGED_KEYS:] = ["..."]
  logging.warning(
    "%s lacks wrapper state. %d variables start fresh: %s",
    path,
    len(keys),
    ", ".join(listed),
  )


class StockRestoreGuard:
  """Objects to a stock Saver or a warm start that takes part of a window."""

  def __init__(self, window: restoring.OpenWindow) -> None:
    self._window = window
    self._last_request: Optional[tf_checkpoints.RestoreRequest] = None

  def check(self, request: tf_checkpoints.RestoreRequest) -> None:
    """Warns of such a Saver, which may only save, and refuses a warm start."""
    if isinstance(request.saver, WindowAwareSaver):
      return
    if request == self._last_request:
      return  # Each of the window's variables reports the same request.
    self._last_request = request
    taken = [v for v in self._window.variables if v.name in request.names]
    is_partial = 0 < len(taken) < len(self._window.variables)
    if request.saver is None:
      self._check_warm_start(request, is_partial)
    elif is_partial:
      warn.once(
        f"This tf.train.Saver has {taken[0].name}, but not the rest of its "
        "window. So it would restore wrong gradient sums from a checkpoint "
        "that was saved between two updates. Use hr.Saver, or leave the "
        "optimizer's `variables()` out."
      )

  def _check_warm_start(
    self, request: tf_checkpoints.RestoreRequest, is_partial: bool
  ) -> None:
    checkpoint = checkpoint_utils.load_checkpoint(request.path)
    if tf_checkpoints.is_object_based(checkpoint):
      return

    def stored_key(variable: Variable) -> str:
      key = format_1.checkpoint_key(variable)
      return (request.renamed or {}).get(key, key)

    scalars = self._window.scalars
    variables = [*self._window.variables, *scalars.values()]
    keys = [stored_key(v) for v in variables if v.name in request.names]
    splits_open_window = False
    if is_partial:
      count_key = stored_key(scalars[format_1.MICRO_STEP])
      if checkpoint.has_tensor(count_key):
        splits_open_window = bool(checkpoint.get_tensor(count_key))
    if splits_open_window or not all(map(checkpoint.has_tensor, keys)):
      prefix = scalars[format_1.UPDATES].name.rpartition("/")[0]
      raise ValueError(
        f"A warm start cannot take {keys[0]} from {request.path}: it would not "
        "get the whole window. Let the window start fresh, by beginning each "
        "pattern of `vars_to_warm_start` with "
        f'"(?!{prefix}/|current_loss_scale|good_steps|bad_steps)".'
      )
