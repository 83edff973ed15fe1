"""The names and the oddities of checkpoint format 1, which must never change.

Every later release opens this format, so each rule here is permanent. A window
is the group of micro-batches that add up to one update. docs/checkpoints.md
lists the keys for users.
"""

import collections
import itertools
import re
from typing import (
  Container,
  Dict,
  Iterable,
  List,
  NamedTuple,
  Optional,
  Set,
  Tuple,
)

import numpy as np
from tensorflow.python.eager import context
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops, variables

from ..compat import tf_variables
from ..compat.type_aliases import Tensor, Variable

# Names.
#
# A scalar is stored as PREFIX/NAME, and a sum as PREFIX/VARIABLE/NAME. In a
# `tf.train.Checkpoint`, the scalars are children of the optimizer's child
# `window`, and the sums are slots of that child.

WINDOW_CHILD = "window"
LOSS_SCALE_CHILD = "loss_scale"

# These counters outlast a window.
UPDATES = "updates"
SKIPPED_UPDATES = "skipped_updates"
CONSECUTIVE_SKIPS = "consecutive_skips"
# The micro-batches that the open window has begun to add, and has added.
BEGUN = "begun"
MICRO_STEP = "micro_step"
TOTAL_WEIGHT = "weight"
# These counters show whether training has advanced.
PROGRESS_COUNTERS = (MICRO_STEP, UPDATES, SKIPPED_UPDATES)

DENSE_SUM = "sum"
# A sparse sum is a buffer of rows and their ids, of which the first `used`
# are valid.
SPARSE_USED = "used"
SPARSE_IDS = "ids"
SPARSE_ROWS = "rows"
# The sum of a layer's statistics, such as batch norm's moments.
STATISTIC_SUM = "tally"

# A Keras file has flat keys. The inner optimizer's variables are "0", "1" and
# so on, as it would save them itself. A sum's key ends in its variable's index.
KERAS_SCALAR_PREFIX = "window_"
KERAS_LOSS_SCALE_PREFIX = "scale_"
KERAS_DENSE_SUM_PREFIX = "sum_"
KERAS_SPARSE_ROWS_PREFIX = "rows_"
KERAS_SPARSE_IDS_PREFIX = "ids_"


def choose_prefix(name: str, taken: Container[str]) -> str:
  """Returns the first of `name`, `name_1`, `name_2`, ... that is not taken.

  `Graph.unique_name` would count ops too, and the names of ops must not change
  a checkpoint's keys.
  """
  candidates = (f"{name}_{i}" if i else name for i in itertools.count())
  return next(prefix for prefix in candidates if prefix not in taken)


def variable_name(variable: Variable) -> str:
  """Returns a variable's name without the ":0" at its end."""
  return variable.name.rpartition(":")[0] or variable.name


def checkpoint_key(variable: Variable) -> str:
  """Returns a Saver's key for a variable. All its partitions share that key."""
  partition = tf_variables.slice_info(variable)
  return partition.full_name if partition else variable_name(variable)


def match_partitioning(
  dense_sum: Variable, owner: Variable, prefix: str, name: str
) -> None:
  """Saves the sum of a partition as a slice of one tensor, as a slot is saved.

  The partitioning may then change between a save and a restore.
  """
  partition = tf_variables.slice_info(owner)
  if partition:
    sum_partition = variables.Variable.SaveSliceInfo(
      f"{prefix}/{partition.full_name}/{name}",
      partition.full_shape,
      partition.var_offset,
      partition.var_shape,
    )
    tf_variables.set_slice_info(dense_sum, sum_partition)


def sparse_sum_scope(table: Variable) -> str:
  """Returns the VARIABLE part of the keys of a table's sparse sum.

  Row ids are relative to a partition. The keys include the partition's bounds,
  so that a model with other partitions cannot restore the wrong rows.
  """
  partition = tf_variables.slice_info(table)
  if not partition:
    return variable_name(table)
  bounds = "_".join(map(str, [*partition.var_offset, *partition.var_shape]))
  return f"{partition.full_name}/slice_{bounds}"


# Weighted and unweighted windows.
#
# Micro-batches with a `weight` and without one must not share a window, but
# format 1 has no flag for weighted windows. An unweighted micro-batch therefore
# adds 1 + 2**-36 to the total weight, and a restore detects that offset. Files
# in which it added exactly 1 are valid too, and suit either kind of program.
#
# A program that reads its weights from the graph goes on with an unweighted
# window as that was begun. It stores a weight times 1 + 2**-33, so that its own
# windows never seem unweighted, not even if each weight is 1.

UNWEIGHTED_UNIT = 1 + 2.0**-36
READ_WEIGHT_UNIT = 1 + 2.0**-33
# The first tolerance is smaller than the offset, and the second is larger.
_OFFSET_TOLERANCE = 2.0**-38
_COUNT_TOLERANCE = 2.0**-30


def has_unweighted_offset(total_weight: Tensor, micro_steps: Tensor) -> Tensor:
  """Whether the window is not empty, and its micro-batches were unweighted."""
  mean_weight = total_weight / math_ops.cast(micro_steps, dtypes.float64)
  return math_ops.abs(mean_weight - UNWEIGHTED_UNIT) < _OFFSET_TOLERANCE


def store_read_weight(
  weight: Optional[Tensor],
  total_weight: Tensor,
  micro_steps: Tensor,
  replica: int,
  num_replicas: int,
) -> Tuple[Tensor, Tensor]:
  """Returns a micro-batch's weight, and the number to add to the total weight.

  Args:
    weight: The weight that was read. If it is None, as in eager code, the
      micro-batch counts as much as the window's others do on average.
    total_weight: The first replica's total weight so far.
    micro_steps: The number of micro-batches so far.
    replica: The index of the micro-batch's replica.
    num_replicas: The number of replicas.
  """
  mean_weight = total_weight / math_ops.cast(micro_steps, dtypes.float64)
  is_unweighted = (mean_weight > 1 - _OFFSET_TOLERANCE) & (
    mean_weight < UNWEIGHTED_UNIT + _OFFSET_TOLERANCE
  )
  if weight is None:
    is_unweighted |= math_ops.equal(micro_steps, 0)
    weight = mean_weight / READ_WEIGHT_UNIT
  # All of an unweighted window's weight stays on the first replica.
  unit = np.float64(0 if replica else UNWEIGHTED_UNIT)
  return (
    array_ops.where_v2(is_unweighted, np.float64(1 / num_replicas), weight),
    array_ops.where_v2(is_unweighted, unit, weight * READ_WEIGHT_UNIT),
  )


def remove_offset(
  total_weight: Tensor,
  micro_steps: Tensor,
  require_unweighted: bool,
  is_read: bool,
) -> Tensor:
  """Returns the weight to divide the sums by.

  If `require_unweighted` is true and the window holds weighted micro-batches,
  the result is NaN, so that the update is skipped. `is_read` tells whether this
  program reads its weights.
  """
  count = math_ops.cast(micro_steps, dtypes.float64)
  is_count = math_ops.abs(total_weight - count) <= count * _COUNT_TOLERANCE
  weight = total_weight / READ_WEIGHT_UNIT if is_read else total_weight
  otherwise = np.float64(np.nan) if require_unweighted else weight
  return array_ops.where_v2(is_count, count, otherwise)


def matches_weighting(
  total_weight: float, micro_steps: int, weighting_modes: Set[bool]
) -> bool:
  """Whether a stored window can be continued with this program's weighting.

  This is the Python equivalent of the comparisons in `has_unweighted_offset`
  and `remove_offset`.

  Args:
    total_weight: The stored window's total weight.
    micro_steps: The stored window's number of micro-batches.
    weighting_modes: Holds True if this program has passed a `weight`, and
      False if it has had none. Reading the weights counts as both. With both or
      neither, any window matches.
  """
  if weighting_modes == {True}:
    distance = abs(total_weight - micro_steps * UNWEIGHTED_UNIT)
    return distance >= micro_steps * _OFFSET_TOLERANCE
  if weighting_modes == {False}:
    return abs(total_weight - micro_steps) <= micro_steps * _COUNT_TOLERANCE
  return True


# Names that depend on a `cond`.
#
# A variable that is created in a v1 `cond` has the cond's numbered scope, such
# as "cond_1/", in its stored name.


def skip_cond_name() -> None:
  """Uses up the number that the next `cond` would get.

  A train op must use up as many numbers as it did when a checkpoint was
  written. Otherwise the variables of the user's later `cond`s are renamed.
  """
  if not context.executing_eagerly():
    ops.get_default_graph().unique_name("cond")


# The stock loss-scale optimizer calls Adam in a `cond`. So "beta1_power" is
# stored as "cond_1/beta1_power" with that wrapper, and plainly without it.
_ADAM_POWER = re.compile(
  r"(?P<scope>.*?)(?P<cond>cond(?:_(?P<cond_number>\d+))?/)?"
  r"(?P<power>beta\d_power)(?:_(?P<number>\d+))?"
)


class _AdamPower(NamedTuple):
  creation_order: Tuple[int, int]
  in_cond: bool
  key: str


def is_adam_power(key: str) -> bool:
  return _ADAM_POWER.fullmatch(key) is not None


def find_renamed_adam_powers(
  wanted_keys: Iterable[str], stored_keys: Iterable[str]
) -> Dict[str, str]:
  """Maps wanted keys of Adam's `beta*_power` to stored keys that differ.

  Powers are paired in the order of their creation, and only if that is
  unambiguous: both sides have equally many, neither side has some in a `cond`
  and some outside, and at least one side has them in a `cond`.
  """
  renamed = {}
  stored_groups = _group_adam_powers(stored_keys)
  for group, wanted in _group_adam_powers(wanted_keys).items():
    stored = stored_groups.get(group, [])
    placements = [{x.in_cond for x in side} for side in (wanted, stored)]
    is_uniform = all(len(placement) == 1 for placement in placements)
    if len(wanted) == len(stored) and is_uniform and {True} in placements:
      for power, stored_power in zip(sorted(wanted), sorted(stored)):
        if power.key != stored_power.key:
          renamed[power.key] = stored_power.key
  return renamed


def _group_adam_powers(
  keys: Iterable[str],
) -> Dict[Tuple[str, str], List[_AdamPower]]:
  """Groups Adam's powers by their scope, and by which beta they are of."""
  groups = collections.defaultdict(list)
  for match in filter(None, map(_ADAM_POWER.fullmatch, keys)):
    order = int(match["cond_number"] or 0), int(match["number"] or 0)
    power = _AdamPower(order, bool(match["cond"]), match.string)
    groups[match["scope"], match["power"]].append(power)
  return groups
