"""Knows the ops that TensorFlow may fuse, despite control edges between them.

A fused op waits for the inputs of all its members. If the library has made one
member wait for another, the fused op waits for itself, and never runs. Most
graph rewrites leave ops with control edges alone, and XLA checks for cycles.
These rewrites do neither:

- oneDNN's layout pass fuses a `BiasAddGrad` with the kernel's gradient that
  reads the same tensor. Intel's plugin does so for `MatMul` and `Conv3D` too.
- oneDNN's layout pass fuses `Pad`, `Conv2D` and `BiasAdd` in a row.
- For a GPU in float16, Grappler's remapper fuses a `ReluGrad` with the gradient
  of batch norm, even if a residual connection reads the `ReluGrad` too.

`cycle_guard` fails a run in which some other fusion has made a cycle.
"""

from typing import Dict, Iterable, List, Optional

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import check_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Operation
from . import equivalents, op_types, placement, traversal

_ONEDNN_DTYPES = dtypes.float32, dtypes.bfloat16
# The index of `FusedBatchNormGradV3`'s input that holds cuDNN's reserve space.
_RESERVE_SPACE_INPUT = 5


def keep_bias_gradients_apart(backward_ops: Iterable[Operation]) -> None:
  """Keeps oneDNN from fusing each `BiasAddGrad`, by giving it its own input.

  It cannot be told here which ops will read the same tensor, since Grappler
  first removes and merges ops by the shapes that it infers. So each one reads
  an `EnsureShape` of its input, which Grappler never removes, and which copies
  nothing.
  """
  if tf_graphs.in_xla_function():
    return
  for op in backward_ops:
    if op.type == "BiasAddGrad" and op.inputs[0].dtype in _ONEDNN_DTYPES:
      gradient = op.inputs[0]
      with placement.on_device(op.device):
        view = check_ops.ensure_shape(gradient, gradient.shape, "unfused")
      equivalents.replace_input(op, 0, view)


def find_fusion_partners(
  backward_ops: Iterable[Operation],
) -> Dict[Operation, List[Operation]]:
  """Maps gradients of batch norm and of ReLU to the ops they may fuse with."""
  partners: Dict[Operation, List[Operation]] = {}
  for op in backward_ops:
    relu_gradient = relu_gradient_of(op)
    if relu_gradient is not None:
      partners[op] = [relu_gradient]
      partners.setdefault(relu_gradient, []).append(op)
  return partners


def relu_gradient_of(op: Operation) -> Optional[Operation]:
  """Returns the `ReluGrad` that a GPU may fuse into a batch norm gradient."""
  if op.type != "FusedBatchNormGradV3" or op.inputs[0].dtype != dtypes.float16:
    return None
  producer = traversal.skip_identities(op.inputs[0]).op
  return producer if producer.type == "ReluGrad" else None


def mixes_two_batch_norms(op: Operation) -> bool:
  """Whether a batch norm gradient and its `ReluGrad` read different copies.

  After recomputation, one may read the original batch norm and the other its
  copy. The remapper does not check for that before it fuses them. cuDNN would
  then look for the ReLU's mask in a reserve space that has none.
  """
  relu_gradient = relu_gradient_of(op)
  if relu_gradient is None:
    return False
  norm = traversal.skip_identities(relu_gradient.inputs[1]).op
  if norm.type == "Relu":
    norm = traversal.skip_identities(norm.inputs[0]).op
  reserve_space = traversal.skip_identities(op.inputs[_RESERVE_SPACE_INPUT])
  return norm.type == "FusedBatchNormV3" and norm is not reserve_space.op


def may_fuse_with_its_reader(op: Operation) -> bool:
  """Whether a forward op may be fused with the op that reads its output.

  If so, no other input of that reader may be made to wait for `op`.
  """
  producer = traversal.skip_identities(op.outputs[0]).op if op.outputs else op
  return producer.type in op_types.FUSES_WITH_READER
