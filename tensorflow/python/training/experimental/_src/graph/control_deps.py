"""Control dependencies that work alike in a graph and in eager execution.

An op that runs eagerly returns None, so these functions accept None for an op.
"""

from typing import ContextManager, Iterable, List, Optional

from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops, control_flow_ops
from tensorflow.python.util import nest

from ..compat import tf_graphs
from ..compat.type_aliases import (
  MaybeOp,
  MaybeOps,
  Operation,
  Tensor,
  TensorLike,
)


def group(inputs: MaybeOps, name: Optional[str] = None) -> Operation:
  """Like `tf.group`, for a nest of ops and tensors that may hold None."""
  control_inputs = _as_control_inputs(nest.flatten(inputs))
  return control_flow_ops.group(control_inputs, name=name)


def wait_for(inputs: Iterable[MaybeOp]) -> ContextManager[None]:
  """Like `tf.control_dependencies`, for inputs that may be None."""
  return ops.control_dependencies(_as_control_inputs(inputs))


def identity_after(
  inputs: Iterable[MaybeOp], value: TensorLike = True
) -> Tensor:
  """Returns a tensor that holds `value` once all of `inputs` have run."""
  with wait_for(inputs):
    return array_ops.identity(value)


def _as_control_inputs(inputs: Iterable[MaybeOp]) -> List[MaybeOp]:
  # In TensorFlow 2.3 a branch can wait for an outer op, but not for its tensor.
  present = (x for x in inputs if x is not None)
  return [x.op if tf_graphs.is_symbolic(x) else x for x in present]
