"""Builds large tensors of one value that hold no memory between runs.

Grappler folds `tf.zeros(shape)` into a constant of full size, which a Session
keeps for good. A variable that is set to the constant shares its memory, and so
is copied at its next write. Either way, the process holds the tensor twice. To
prevent the folding, these functions fill tensors with a value that is known
only at run time.
"""

import contextlib
from typing import Any, Callable, Iterator, Optional

import numpy as np
from tensorflow.python.eager import context
from tensorflow.python.framework import constant_op, dtypes, tensor_util
from tensorflow.python.ops import array_ops, gen_random_ops, math_ops

from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import DType, Tensor, TensorShape, Variable
from . import tensor_sizes


def runtime_zero() -> Tensor:
  """Returns a float32 scalar 0 that Grappler cannot fold."""
  scalar_shape = np.zeros(0, np.int32)
  # The op has its own seeds, so that it takes none from the program's sequence.
  fraction = gen_random_ops.random_uniform(scalar_shape, dtypes.float32, 1, 1)
  return math_ops.floor(fraction)


class Filler:
  """Builds several fills from one `runtime_zero`, which saves ops.

  All of them must be built in the same branch, and on the same replica.
  """

  def __init__(self) -> None:
    self._zero: Optional[Tensor] = None

  def full(self, shape: TensorShape, dtype: DType, value: float = 0) -> Tensor:
    """Returns a tensor of a static shape that holds `value` everywhere."""
    uses_grappler = not (
      context.executing_eagerly() or tf_graphs.in_xla_function()
    )
    if not (uses_grappler and tensor_sizes.is_large(shape, dtype)):
      return constant_op.constant(value, dtype, shape)
    if self._zero is None:
      self._zero = runtime_zero()
    zero = math_ops.cast(self._zero, dtype)
    return array_ops.fill(shape.as_list(), zero + value if value else zero)


def full(shape: TensorShape, dtype: DType, value: float = 0) -> Tensor:
  """Like `np.full`, but Grappler cannot fold a large result into a constant."""
  return Filler().full(shape, dtype, value)


@contextlib.contextmanager
def fill_initial_values() -> Iterator[None]:
  """In the block, a large variable that starts at one value is set by `full`.

  That keeps an optimizer's slots from leaving their initial zeros in memory.
  """
  with contextlib.ExitStack() as scopes:
    if tf_graphs.outermost_graph() is not None:
      # Slots are made under `init_scope`, in the graph around any branch.
      for graph in tf_graphs.list_creating_graphs():
        scopes.enter_context(
          tf_variables.variable_creator_scope(graph, _create_variable)
        )
    yield


def _create_variable(
  next_creator: Callable[..., Variable], **kwargs: Any
) -> Variable:
  initial = kwargs["initial_value"]

  def build_initial_value(*args: object, **more: object) -> object:
    tensor = initial(*args, **more) if callable(initial) else initial
    value = uniform_value(tensor)
    return tensor if value is None else full(tensor.shape, tensor.dtype, value)

  if callable(initial) or uniform_value(initial) is not None:
    kwargs["initial_value"] = build_initial_value
  return next_creator(**kwargs)


def uniform_value(tensor: object) -> Optional[float]:
  """Returns the one value of a large constant float tensor, or else None."""
  if not (
    tf_graphs.is_symbolic(tensor)
    and tensor.dtype.is_floating
    and tensor_sizes.is_large(tensor.shape, tensor.dtype)
  ):
    return None
  op = tensor.op
  if op.type == "ZerosLike":
    return 0.0
  if op.type == "Fill":
    value = tensor_util.constant_value(op.inputs[1])
    return None if value is None else float(value)
  if op.type == "Const":
    proto = op.get_attr("value")
    values = [*proto.float_val, *proto.double_val]
    return values[0] if len(values) == 1 else None
  return None
