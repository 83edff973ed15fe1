"""Saves an optimizer in Keras's files, and restores it as `restoring` rules.

A `.keras` file, a `.weights.h5` file and a pickle each hold a flat dict of
arrays for the optimizer. Keras may hand that dict over before the optimizer has
variables, so `PendingWindow` and `PendingOptimizerState` keep the arrays until
the variables exist. A stored window (the micro-batches since the last update)
can be restored with any number of replicas, into dense or sparse sums.
"""

from typing import Callable, Dict, Iterable, List, Mapping, Sequence, Tuple

import numpy as np
from tensorflow.python.framework import dtypes, ops

from ..compat import tf_variables
from ..compat.type_aliases import Gradient, IndexedSlices, Tensor, Variable
from . import format_1, restoring

Arrays = Dict[str, np.ndarray]
# A window's gradient sums, and its total weight.
Sums = Tuple[Sequence[Gradient], Tensor]

_SCALAR = format_1.KERAS_SCALAR_PREFIX
_DENSE_SUM = format_1.KERAS_DENSE_SUM_PREFIX
_ROWS = format_1.KERAS_SPARSE_ROWS_PREFIX
_IDS = format_1.KERAS_SPARSE_IDS_PREFIX
_LASTING_COUNTERS = (
  format_1.UPDATES,
  format_1.SKIPPED_UPDATES,
  format_1.CONSECUTIVE_SKIPS,
)
_WINDOW_COUNTERS = (format_1.BEGUN, format_1.MICRO_STEP)


def save_window(
  window: restoring.OpenWindow,
  indices: Iterable[int],
  read_sums: Callable[[], Sums],
) -> Arrays:
  """Returns the counters and, if a window is open, its weight and its sums.

  Args:
    window: The window to save.
    indices: For each sum, the index of its variable in the optimizer.
    read_sums: Returns the sums, added up over the replicas.
  """

  def read_counters(names: Iterable[str]) -> Arrays:
    return {_SCALAR + name: window.scalars[name].numpy() for name in names}

  arrays = read_counters(_LASTING_COUNTERS)
  may_be_open = window.has_sums and window.is_saved
  if not (may_be_open and window.scalars[format_1.BEGUN].numpy()):
    return arrays
  arrays.update(read_counters(_WINDOW_COUNTERS))
  sums, total_weight = read_sums()
  arrays[_SCALAR + format_1.TOTAL_WEIGHT] = total_weight.numpy()
  for index, total in zip(indices, sums):
    if isinstance(total, IndexedSlices):
      arrays[f"{_ROWS}{index}"] = total.values.numpy()
      arrays[f"{_IDS}{index}"] = total.indices.numpy()
    else:
      arrays[f"{_DENSE_SUM}{index}"] = total.numpy()
  return arrays


class PendingWindow:
  """A file's window and counters, until there are variables to put them in.

  Attributes:
    arrays: The file's entries for them. It is empty once they are restored.
  """

  def __init__(self, file_arrays: Arrays) -> None:
    self.arrays = {
      key: value
      for key, value in file_arrays.items()
      if key.startswith((_SCALAR, _DENSE_SUM, _ROWS, _IDS))
    }

  def counters(self) -> Dict[str, int]:
    """Returns each progress counter that the file has."""
    return {
      name: int(self.arrays[_SCALAR + name])
      for name in format_1.PROGRESS_COUNTERS
      if _SCALAR + name in self.arrays
    }

  def sparse_by_index(self) -> Dict[int, bool]:
    """Tells whether each stored sum is sparse, by its variable's index."""
    return {
      int(key.rpartition("_")[2]): key.startswith(_ROWS)
      for key in self.arrays
      if key.startswith((_DENSE_SUM, _ROWS))
    }

  def check_indices(self, indices: Iterable[int]) -> None:
    """Refuses a file that has sums, but not for exactly these variables."""
    stored_indices = set(self.sparse_by_index())
    if stored_indices and stored_indices != set(indices):
      raise _mismatch_error()

  def restore(
    self,
    window: restoring.OpenWindow,
    variables: Mapping[int, Variable],
    clear_sums: Callable[[], None],
    fill_sums: Callable[[Sequence[Gradient], Tensor], None],
  ) -> None:
    """Overwrites the counters, and restores or drops the stored window.

    Args:
      window: The window to overwrite.
      variables: The variables that have sums, by their index in the optimizer,
        in the order of the sums.
      clear_sums: Empties the sums on all replicas.
      fill_sums: Gives the empty sums their values and their total weight.
    """
    self.check_indices(variables)
    restored_counters: Sequence[str] = _LASTING_COUNTERS + _WINDOW_COUNTERS
    with ops.init_scope():
      clear_sums()
      if self.sparse_by_index():
        total_weight = self.arrays[_SCALAR + format_1.TOTAL_WEIGHT]
        micro_steps = int(self.arrays[_SCALAR + format_1.MICRO_STEP])
        if window.can_restore(
          window.has_sums, micro_steps, float(total_weight)
        ):
          sums = [self._load_sum(*item) for item in variables.items()]
          fill_sums(sums, ops.convert_to_tensor(total_weight))
        else:
          restoring.log_dropped_window(
            "The file", format_1.MICRO_STEP, micro_steps
          )
          restored_counters = _LASTING_COUNTERS
      values = {x: self.arrays.get(_SCALAR + x, 0) for x in restored_counters}
      for name in _LASTING_COUNTERS + _WINDOW_COUNTERS:
        if name in window.scalars:
          _assign(window.scalars[name], values.get(name, 0))
    self.arrays = {}

  def _load_sum(self, index: int, variable: Variable) -> Gradient:
    if f"{_ROWS}{index}" not in self.arrays:
      return ops.convert_to_tensor(self.arrays[f"{_DENSE_SUM}{index}"])
    return IndexedSlices(
      ops.convert_to_tensor(self.arrays[f"{_ROWS}{index}"]),
      ops.convert_to_tensor(self.arrays[f"{_IDS}{index}"]),
      ops.convert_to_tensor(tuple(variable.shape), dtypes.int64),
    )


class PendingOptimizerState:
  """A file's values for the inner optimizer, until that optimizer is built."""

  def __init__(self, file_arrays: Arrays) -> None:
    count = sum(key.isdigit() for key in file_arrays)
    self._values = [file_arrays[str(i)] for i in range(count)]
    # This many values are in their variables, and may have changed since.
    self._num_restored = 0

  def save(self, current_values: List[np.ndarray]) -> Arrays:
    """Returns the inner optimizer's entries, with any values that wait."""
    values = list(current_values)
    if self._values:
      values[self._num_restored :] = self._values[self._num_restored :]
    return {str(i): value for i, value in enumerate(values)}

  def restore_scalars(self, variables: Sequence[Variable]) -> None:
    """Restores the leading scalars, which even an unbuilt optimizer has.

    One is the learning rate. The user may set it before the first step, and the
    file's must not overwrite it then.
    """
    for variable, value in zip(variables, self._values):
      if tuple(variable.shape) or value.shape:
        break
      _assign(variable, value)
      self._num_restored += 1

  def restore(self, variables: Sequence[Variable]) -> None:
    """Restores the remaining values into the built optimizer's variables."""
    shapes = [tuple(v.shape) for v in variables[: len(self._values)]]
    # An optimizer that was saved before it was built has only its scalars.
    is_complete = len(self._values) == len(variables) or not any(shapes)
    if shapes != [value.shape for value in self._values] or not is_complete:
      raise _mismatch_error()
    for i in range(self._num_restored, len(self._values)):
      _assign(variables[i], self._values[i])
    self._values = []


def save_loss_scale(variables: Mapping[str, Variable]) -> Arrays:
  """Returns the entries for a loss scale's variables, given by name."""
  prefix = format_1.KERAS_LOSS_SCALE_PREFIX
  return {prefix + name: v.numpy() for name, v in variables.items()}


def restore_loss_scale(
  variables: Mapping[str, Variable], file_arrays: Arrays
) -> None:
  """Restores each variable of a loss scale that the file has."""
  for name, variable in variables.items():
    key = format_1.KERAS_LOSS_SCALE_PREFIX + name
    if key in file_arrays:
      _assign(variable, file_arrays[key])


def _assign(variable: Variable, value: object) -> None:
  """Sets every replica's copy of a variable, from any context."""
  for copy in tf_variables.components(variable):
    copy.assign(value)


def _mismatch_error() -> ValueError:
  return ValueError(
    "The file holds the state of another kind of optimizer, or for other "
    "trainable variables. Use the same, or load the weights before `compile`."
  )
