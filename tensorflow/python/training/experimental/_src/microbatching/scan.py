"""The loop in the graph that works through one micro-batch at a time."""

from typing import Callable, List, NamedTuple, Sequence, Tuple, Union

from tensorflow.python.framework import constant_op, dtypes
from tensorflow.python.ops import list_ops, math_ops

from ..compat.type_aliases import DType, Gradient, MaybeOp, Tensor, TensorShape
from ..graph import control_deps, control_flow
from . import running_sums


class Terms(NamedTuple):
  """What a micro-batch yields, and the loop makes of them all.

  Attributes:
    summed: These are added up, in float32 or wider.
    joined: These are joined along their first axis.
    effects: These are only run.
  """

  summed: Sequence[Gradient] = ()
  joined: Sequence[Tensor] = ()
  effects: Sequence[MaybeOp] = ()


class _Carried(NamedTuple):
  sums: List[running_sums.Sum]
  lists: List[Tensor]
  done: Tensor


def run(
  count: Union[int, Tensor],
  body: Callable[[Tensor], Terms],
  summed: Sequence[Tuple[Gradient, TensorShape]] = (),
  joined: Sequence[Tuple[DType, TensorShape]] = (),
) -> Terms:
  """Runs `body` for each index; the result's one effect is the loop's end.

  Args:
    count: The number of micro-batches.
    body: Builds the terms of the micro-batch with the given index.
    summed: For each term to add, one like it, and the sum's dense shape.
    joined: For each term to join, its type and shape.
  """
  shapes = [TensorShape([None]).concatenate(shape[1:]) for _, shape in joined]
  # A GPU has no list of int32.
  types = [dtypes.int64 if t == dtypes.int32 else t for t, _ in joined]

  def add(index: Tensor, carried: _Carried) -> _Carried:
    terms = body(index)
    return _Carried(
      list(map(running_sums.add, carried.sums, terms.summed)),
      [
        list_ops.tensor_list_push_back(held, math_ops.cast(x, dtype))
        for held, x, dtype in zip(carried.lists, terms.joined, types)
      ],
      control_deps.identity_after(terms.effects, carried.done),
    )

  start = _Carried(
    [running_sums.zero(like, shape) for like, shape in summed],
    list(map(list_ops.empty_tensor_list, shapes, types)),
    constant_op.constant(0.0),
  )
  try:
    end = control_flow.fori_loop(count, add, start)
  except ValueError as error:
    if "in different while loops" not in str(error):
      raise
    raise ValueError(
      "A micro-batch's gradient cannot pass through a `while_loop`, such as an "
      "RNN's, that was built outside `loss_fn` or `encode_fn`. Build it inside."
    ) from error
  wholes = []
  for held, dtype, shape, (wanted, _) in zip(end.lists, types, shapes, joined):
    whole = list_ops.tensor_list_concat(held, dtype, shape)
    whole.set_shape(shape)
    wholes.append(math_ops.cast(whole, wanted))
  totals = [
    running_sums.as_gradient(total, shape)
    for total, (_, shape) in zip(end.sums, summed)
  ]
  return Terms(totals, wholes, [end.done])
