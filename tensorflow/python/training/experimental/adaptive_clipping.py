"""Unit-wise adaptive gradient clipping (Brock et al., 2021).

A unit is the weights of one output feature, such as a column of a dense kernel.
The shards of a partitioned variable may each hold a part of a unit, and are
then clipped together.
"""

import numbers
from typing import (
  Callable,
  Collection,
  Hashable,
  List,
  Optional,
  Sequence,
  Tuple,
  Union,
)

import numpy as np
from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.ops import variables as variables_lib

from ._src.compat import tf_compat, tf_variables
from ._src.compat.type_aliases import Gradient, Tensor, Transform, Variable
from ._src.gradients import clip_transforms, gradient_ops
from ._src.graph import placement
from ._src.utils import arguments

Gradients = List[Gradient]
_Axes = Union[int, Sequence[int], None]
_Exclude = Union[
  Variable, Collection[Variable], Callable[[Variable], bool], None
]


def adaptive_clip(
  clip_factor: float = 0.01,
  eps: float = 1e-3,
  *,
  axes: Union[_Axes, Callable[[Variable], _Axes]] = None,
  exclude: _Exclude = None,
) -> Transform:
  """Limits each unit's gradient to a fraction of the norm of its weights.

  A unit's gradient is scaled down to a norm of
  `clip_factor * max(norm(weights), eps)`, if its norm is larger than that.

  >>> kernel = tf.Variable([[3.0, 60.0], [4.0, 80.0]])  # A column is a unit.
  >>> gradient = tf.constant([[0.0, 0.0], [8.0, 8.0]])
  >>> [(clipped, _)] = hr.adaptive_clip(0.5)([(gradient, kernel)])
  >>> with tf.Session() as session:
  ...   session.run(kernel.initializer)
  ...   session.run(clipped).tolist()
  [[0.0, 0.0], [2.5, 8.0]]

  Args:
    clip_factor: The largest ratio of the two norms; above 0.
    eps: The least norm that weights count as having, so that weights that
      start at zero can move; above 0.
    axes: The axes that one unit spans: an int, a list of ints, None for the
      default, or a function from a variable to one of these. By default a
      scalar or a vector is one unit, and otherwise a unit spans all axes but
      the last, as in dense and convolution kernels. Use 1 for an embedding
      table and [0, 1] for a depthwise kernel.
    exclude: The variables to leave unclipped: a list of them, or a function
      that returns True for them.

  Returns:
    A transform, for `AccumulatingOptimizer` or to call on pairs.
  """
  clip_factor = arguments.check_positive_number("clip_factor", clip_factor)
  eps = arguments.check_positive_number("eps", eps)
  is_excluded = _as_predicate(exclude)
  if not callable(axes):
    axes = _as_ints(axes)

  def find_unit_axes(variable: Variable) -> List[int]:
    requested = _as_ints(axes(variable)) if callable(axes) else axes
    return _resolve_axes(requested, variable)

  def group_key(variable: Variable) -> Optional[Hashable]:
    """Returns one key for all shards that hold parts of the same units."""
    if is_excluded(variable):
      return None
    info = tf_variables.slice_info(variable)
    offsets = [] if info is None else info.var_offset
    unit_axes = find_unit_axes(variable)
    first_unit = tuple(x for i, x in enumerate(offsets) if i not in unit_axes)
    return clip_transforms.partition_key(variable), first_unit

  def clip_group(gradients: Gradients, shards: List[Variable]) -> Gradients:
    unit_axes = find_unit_axes(shards[0])
    _require_whole_units(shards, unit_axes)

    def limit(parts: Gradients, weights: List[Tensor]) -> Gradients:
      weights = [gradient_ops.cast(w, parts[0].dtype) for w in weights]
      max_abs, relative_norm = clip_transforms.norm_factors(weights, unit_axes)
      max_norm = math_ops.maximum(
        clip_factor * max_abs * relative_norm, clip_factor * eps
      )
      return clip_transforms.limit_norm(parts, max_norm, unit_axes)

    if 0 in unit_axes or not any(map(gradient_ops.is_sparse, gradients)):
      return limit(gradients, list(map(_read, shards)))
    # Each unit lies within a row, so only the touched rows are read.
    if len(shards) == 1:
      return limit(gradients, [_read(shards[0], gradients[0].indices)])
    ids, rows, positions = _align_rows(gradients)
    limited = limit(rows, [_read(v, ids) for v in shards])
    return [
      gradient_ops.with_values(g, array_ops.gather(x, p))
      for g, x, p in zip(gradients, limited, positions)
    ]

  return clip_transforms.make_group_transform(
    "adaptive_clip", group_key, clip_group
  )


def _read(variable: Variable, ids: Optional[Tensor] = None) -> Tensor:
  """Reads a variable, or the rows with these ids, on the variable's device."""
  with placement.on_device_of(variable):
    if ids is None:
      # A bare read has no device, and later ops are placed by this tensor's.
      return array_ops.identity(variable)
    return array_ops.gather(variable, ids)


def _align_rows(
  gradients: Gradients,
) -> Tuple[Tensor, Gradients, List[Tensor]]:
  """Lines up the gradients of shards that split a table's columns.

  Returns:
    The ids of the rows that any gradient touches; each gradient's values for
    all those ids; and the positions of each gradient's own rows among them.
  """
  values = [gradient_ops.values(g) for g in gradients]
  counts = [array_ops.shape(x)[0] for x in values]
  own_ids = [
    g.indices if gradient_ops.is_sparse(g) else math_ops.range(count)
    for g, count in zip(gradients, counts)
  ]
  ids, positions = array_ops.unique(
    array_ops.concat([math_ops.cast(x, dtypes.int64) for x in own_ids], 0)
  )
  positions = array_ops.split(
    positions, tf_compat.stack(counts), num=len(counts)
  )
  rows = [
    math_ops.unsorted_segment_sum(x, p, array_ops.size(ids))
    for x, p in zip(values, positions)
  ]
  return ids, rows, positions


def _require_whole_units(shards: List[Variable], axes: List[int]) -> None:
  """Refuses a group of shards that holds only a part of each unit."""
  infos = [tf_variables.slice_info(shard) for shard in shards]
  if infos[0] is None:
    return
  unit_size = sum(np.prod([info.var_shape[a] for a in axes]) for info in infos)
  if unit_size != np.prod([infos[0].full_shape[a] for a in axes]):
    raise ValueError(
      f"The units of {infos[0].full_name} span its shards, but adaptive_clip "
      "got gradients for only some of them. Train all of its shards, or put "
      "all of them in `exclude`."
    )


def _as_ints(axes: object) -> Optional[List[int]]:
  """Converts the argument `axes`, unless it is None, to a list of ints."""
  if axes is None:
    return None
  listed: list = (
    list(axes) if isinstance(axes, (list, tuple, range)) else [axes]
  )
  if any(
    isinstance(axis, bool) or not isinstance(axis, numbers.Integral)
    for axis in listed
  ):
    raise ValueError(
      "`axes` must be None, an int, a list of ints, or a function from a "
      f"variable to one of these, got {axes!r}."
    )
  return [int(axis) for axis in listed]


def _resolve_axes(axes: Optional[List[int]], variable: Variable) -> List[int]:
  """Returns the axes that a unit of `variable` spans, none of them negative."""
  rank = variable.shape.ndims
  if rank is None:
    raise ValueError(
      f"adaptive_clip cannot find the units of {variable.name}, whose rank is "
      "unknown. Give the variable a shape, or put it in `exclude`."
    )
  if axes is None:
    return list(range(rank if rank <= 1 else rank - 1))
  resolved = {axis % rank for axis in axes if -rank <= axis < rank}
  if len(resolved) != len(axes):
    raise ValueError(
      f"`axes` {axes} are not distinct axes of {variable.name}, which has rank "
      f"{rank}. To choose axes for each variable, pass a function that maps a "
      "variable to its axes, or to None for the default."
    )
  return sorted(resolved)


def _as_predicate(exclude: _Exclude) -> Callable[[Variable], bool]:
  """Converts the argument `exclude` to a test of a variable."""
  if callable(exclude):
    return exclude
  if exclude is None:
    exclude = []
  listed = exclude if isinstance(exclude, (list, tuple, set)) else [exclude]
  excluded = []
  for item in listed:
    if isinstance(item, variables_lib.PartitionedVariable):
      excluded.extend(item)
    elif isinstance(item, variables_lib.Variable):
      excluded.append(item)
    else:
      raise ValueError(
        "`exclude` must be a list of variables, or a function such as "
        f'`lambda v: "logits" in v.name`, got {item!r}.'
      )
  # The dict keeps the variables alive, so that their ids are not reused.
  by_id = {id(variable): variable for variable in excluded}
  return lambda variable: id(variable) in by_id
