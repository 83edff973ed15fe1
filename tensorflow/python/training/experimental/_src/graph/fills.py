"""Large tensors of one value, which hold no memory between runs.

Grappler turns `zeros(shape)` into a constant of full size, which a Session
keeps for good. A variable that is set to it shares its buffer, and so is copied
at its next write. Hence these are filled with a value known only in the run.
"""

import contextlib
from typing import Any, Callable, Iterator, Optional

import numpy as np
from tensorflow.python.eager import context
from tensorflow.python.framework import constant_op, dtypes, ops, tensor_util
from tensorflow.python.ops import (
  array_ops,
  gen_random_ops,
  math_ops,
)

from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import DType, Tensor, TensorShape, Variable
from . import tensor_sizes


def runtime_zero() -> Tensor:
  """A float32 0 that Grappler cannot fold."""
  # With its own seeds, so that it takes none from the program's sequence.
  scalar = np.zeros(0, np.int32)
  draw = gen_random_ops.random_uniform(scalar, dtypes.float32, 1, 1)
  return math_ops.floor(draw)


class Filler:
  """Makes such tensors, for ops that all stand in one place."""

  def __init__(self) -> None:
    self._zero: Optional[Tensor] = None

  def full(self, shape: TensorShape, dtype: DType, value: float = 0) -> Tensor:
    """A tensor of a static shape that holds `value` throughout."""
    is_kept = not (context.executing_eagerly() or tf_graphs.in_xla_function())
    if not (is_kept and tensor_sizes.is_large(shape, dtype)):
      return constant_op.constant(value, dtype, shape)
    if self._zero is None:
      self._zero = runtime_zero()
    zero = math_ops.cast(self._zero, dtype)
    return array_ops.fill(shape.as_list(), zero + value if value else zero)


def full(shape: TensorShape, dtype: DType, value: float = 0) -> Tensor:
  """`Filler.full`, for a tensor that stands alone."""
  return Filler().full(shape, dtype, value)


@contextlib.contextmanager
def fill_initial_values() -> Iterator[None]:
  """In the block, large variables that start at one value start by `full`."""
  outer = tf_graphs.outermost_graph()
  with contextlib.ExitStack() as scopes:
    if outer is not None:
      # Slots are made under `init_scope`, in the graph around any branch.
      for graph in dict.fromkeys([outer, ops.get_default_graph()]):
        scopes.enter_context(
          tf_variables.variable_creator_scope(graph, _create)
        )
    yield


def _create(create: Callable[..., Variable], **kwargs: Any) -> Variable:
  initial = kwargs["initial_value"]

  def refilled(*args: object, **more: object) -> object:
    tensor = initial(*args, **more) if callable(initial) else initial
    value = uniform_value(tensor)
    return tensor if value is None else full(tensor.shape, tensor.dtype, value)

  if callable(initial) or uniform_value(initial) is not None:
    kwargs["initial_value"] = refilled
  return create(**kwargs)


def uniform_value(tensor: object) -> Optional[float]:
  """The number that a large constant holds throughout, if it is such a one."""
  if not (
    tf_graphs.is_symbolic(tensor)
    and tensor.dtype.is_floating
    and tensor.shape.is_fully_defined()
    and tensor_sizes.is_large(tensor.shape, tensor.dtype)
  ):
    return None
  op = tensor.op
  if op.type == "ZerosLike":
    return 0.0
  if op.type == "Fill":
    known = tensor_util.constant_value(op.inputs[1])
    return None if known is None else float(known)
  if op.type == "Const":
    stored = op.get_attr("value")
    numbers = [*stored.float_val, *stored.double_val]
    return numbers[0] if len(numbers) == 1 else None
  return None
