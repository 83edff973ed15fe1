"""Tests gradients for NaN and Inf, and gets their global norm on the way."""

from typing import Dict, List, NamedTuple, Optional, Sequence

import numpy as np
from tensorflow.python.framework import constant_op, dtypes
from tensorflow.python.ops import array_ops, math_ops, nn_ops

from ..compat import tf_compat
from ..compat.type_aliases import Gradient, Tensor
from ..graph import control_flow, ordering, placement
from . import gradient_ops, weighting

# Up to this many elements, an op's fixed cost outweighs its work. So such
# tensors are stacked, and tested together.
_MAX_STACKED_ELEMENTS = 2**12
_MAX_GROUP_SIZE = 64


class KnownFiniteness(NamedTuple):
  """Metadata for a list of gradients that have been tested already."""

  finite: Tensor


class GradientStats(NamedTuple):
  """The results of one pass over a list of gradients.

  Attributes:
    is_nonfinite: A bool vector that is true for each tensor with NaN or Inf.
    norm: The global norm, in float64. For float32 gradients it is Inf beyond
      1e19, where their squares overflow.
  """

  is_nonfinite: Tensor
  norm: Tensor


def compute_stats(
  gradients: Sequence[Gradient],
  others: Sequence[Tensor] = (),
  divisor: Optional[Tensor] = None,
) -> GradientStats:
  """Finds the gradients that are not finite, and computes the global norm.

  One pass is usually enough. NaN and Inf survive a sum of squares, so a finite
  sum clears every tensor. But large finite values may overflow that sum too, so
  if it is not finite, a second pass tests each value.

  Args:
    gradients: Dense or sparse gradients.
    others: More tensors to test, which are no part of the norm. Their results
      follow those of `gradients`.
    divisor: If given, a gradient counts as finite only if it stays so when it
      is divided by this scalar. The norm is of the undivided gradients.
  """
  num_gradients = len(gradients)
  values = [
    gradient_ops.cast(x, gradient_ops.accumulation_dtype(x.dtype))
    for x in map(gradient_ops.values, [*gradients, *others])
  ]
  index_groups = _group_small_tensors(values[:num_gradients], 0)
  num_gradient_groups = len(index_groups)
  index_groups += _group_small_tensors(values[num_gradients:], num_gradients)
  groups = [[values[i] for i in indices] for indices in index_groups]
  l2_losses = list(map(_compute_l2_loss, groups))
  gradient_l2_loss = math_ops.add_n(l2_losses[:num_gradient_groups])
  total = math_ops.add_n([gradient_l2_loss, *l2_losses[num_gradient_groups:]])
  norm = math_ops.sqrt(2 * gradient_l2_loss)
  if divisor is not None:  # No value is larger than twice the rounded norm.
    bound = math_ops.cast(2 * norm, dtypes.float32)
    bound /= math_ops.cast(divisor, dtypes.float32)
    total += math_ops.cast(bound, dtypes.float64)

  def test_each_tensor() -> Tensor:
    divide = weighting.make_divider(divisor)

    def take(index: int) -> Tensor:
      with placement.on_device_of(groups[index][0]):
        x = _stack_group(groups[index])
        return divide(x) if index < num_gradient_groups else x

    stacked = [i for i, group in enumerate(groups) if len(group) > 1]
    single = [i for i, group in enumerate(groups) if len(group) == 1]
    is_finite = [_are_finite(take(i)) for i in stacked]
    if single:
      # This is made here, since a branch cannot see an outer constant's value.
      all_axes = gradient_ops.AllAxes()
      flags = ordering.build_in_groups(
        [groups[i][0] for i in single],
        lambda k: _is_finite(take(single[k]), all_axes),
      )
      is_finite.append(tf_compat.stack(flags))
    indices = np.concatenate([index_groups[i] for i in stacked + single])
    order = np.argsort(indices)
    return ~array_ops.gather(array_ops.concat(is_finite, 0), order)

  faults = control_flow.cond(
    math_ops.is_finite(total),
    lambda: array_ops.zeros([len(values)], dtypes.bool),
    test_each_tensor,
    large=True,
  )
  return GradientStats(faults, norm)


def all_finite(gradients: Sequence[Optional[Gradient]]) -> Tensor:
  """Returns a bool scalar: whether every gradient is finite, or None."""
  present = [g for g in gradients if g is not None]
  if not present:
    return constant_op.constant(True)
  all_axes = gradient_ops.AllAxes()
  return math_ops.reduce_all(
    [_is_finite(_values_to_test(g), all_axes) for g in present]
  )


def _group_small_tensors(
  tensors: Sequence[Tensor], first_index: int
) -> List[List[int]]:
  """Groups the indices of small tensors of one kind; other tensors go alone."""
  indices_by_kind: Dict[object, List[int]] = {}
  for index, x in enumerate(tensors, first_index):
    size = x.shape.num_elements()
    is_small = size is not None and size <= _MAX_STACKED_ELEMENTS
    kind = (x.dtype, x.device, *x.shape.as_list()) if is_small else index
    indices_by_kind.setdefault(kind, []).append(index)
  return [
    indices[start : start + _MAX_GROUP_SIZE]
    for indices in indices_by_kind.values()
    for start in range(0, len(indices), _MAX_GROUP_SIZE)
  ]


def _compute_l2_loss(group: List[Tensor]) -> Tensor:
  """Returns half the sum of squares of tensors of one shape, as float64."""
  with placement.on_device_of(group[0]):
    return math_ops.cast(nn_ops.l2_loss(_stack_group(group)), dtypes.float64)


def _stack_group(group: List[Tensor]) -> Tensor:
  return tf_compat.stack(group) if len(group) > 1 else group[0]


def _are_finite(stacked: Tensor) -> Tensor:
  """Returns a bool vector with an entry for each tensor of a stack."""
  with placement.on_device_of(stacked):
    is_finite = math_ops.is_finite(stacked)
    inner_axes = math_ops.range(1, array_ops.rank(is_finite))
    return math_ops.reduce_all(is_finite, inner_axes)


def _is_finite(x: Tensor, all_axes: gradient_ops.AllAxes) -> Tensor:
  with placement.on_device_of(x):
    is_finite = math_ops.is_finite(x)
    return math_ops.reduce_all(is_finite, all_axes.of(is_finite))


def _values_to_test(gradient: Gradient) -> Tensor:
  values = gradient_ops.values(gradient)
  # TensorFlow 1.15 has no IsFinite kernel for bfloat16.
  if getattr(values, "dtype", None) == dtypes.bfloat16:
    return gradient_ops.upcast(values)
  return values
