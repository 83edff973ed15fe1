"""The ops that TensorFlow may fuse into one, whatever edges we add around them.

A fused op waits for the inputs of all its members. If an edge of ours makes one
member wait for another, the fused op waits for itself, and never runs. Most
rewrites refuse ops that have control edges, and XLA checks for cycles. These do
neither:

- oneDNN's layout pass fuses a `BiasAddGrad` with the kernel's gradient that
  reads the same tensor. Intel's plugin does so for `MatMul` and `Conv3D` too.
- oneDNN's layout pass fuses `Pad`, `Conv2D` and `BiasAdd` in a row.
- For a GPU in float16, Grappler's remapper fuses a `ReluGrad` with the gradient
  of batch norm, even if a residual connection reads the `ReluGrad` too.

`completion` fails a run in which some other fusion has made a cycle.
"""

from typing import Dict, Iterable, List, Optional

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import check_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from . import placement

_ONEDNN_TYPES = dtypes.float32, dtypes.bfloat16


def keep_bias_gradients_apart(backward: Iterable[Operation]) -> None:
  """Gives each `BiasAddGrad` a view of its input that no other op reads.

  Which ops will read the same tensor cannot be told here, since Grappler first
  removes and merges ops by the shapes that it infers. It never removes an
  `EnsureShape`, which copies nothing.
  """
  if tf_graphs.in_xla_function():
    return
  for op in backward:
    if op.type == "BiasAddGrad" and op.inputs[0].dtype in _ONEDNN_TYPES:
      gradient = op.inputs[0]
      with placement.on_device(op.device):
        view = check_ops.ensure_shape(gradient, gradient.shape, "unfused")
      tf_graphs.replace_input(op, 0, view)


def find_fusion_partners(
  backward: Iterable[Operation],
) -> Dict[Operation, List[Operation]]:
  """Pairs the gradients of batch norm and of ReLU that may be fused."""
  found: Dict[Operation, List[Operation]] = {}
  for op in backward:
    relu_gradient = relu_gradient_of(op)
    if relu_gradient is not None:
      found[op] = [relu_gradient]
      found.setdefault(relu_gradient, []).append(op)
  return found


def relu_gradient_of(op: Operation) -> Optional[Operation]:
  """The `ReluGrad` that a GPU may fuse into `op`, a gradient of batch norm."""
  if op.type != "FusedBatchNormGradV3" or op.inputs[0].dtype != dtypes.float16:
    return None
  producer = _source(op.inputs[0]).op
  return producer if producer.type == "ReluGrad" else None


def mixes_two_batch_norms(op: Operation) -> bool:
  """Whether `op` and its `ReluGrad` read different copies of one batch norm.

  The remapper does not check that before it fuses them. cuDNN would then look
  for the activation's mask in a reserve space that has none.
  """
  relu_gradient = relu_gradient_of(op)
  if relu_gradient is None:
    return False
  relu = _source(relu_gradient.inputs[1]).op
  norm = _source(relu.inputs[0]).op if relu.type == "Relu" else relu
  return norm.type == "FusedBatchNormV3" and (
    norm is not _source(op.inputs[5]).op
  )


def may_fuse_with_its_reader(op: Operation) -> bool:
  """If so, no other input of that reader may wait for the forward op `op`."""
  producer = _source(op.outputs[0]).op if op.outputs else op
  return producer.type in ("Conv2D", "Pad")


def _source(tensor: Tensor) -> Tensor:
  """Looks through identities, which Grappler removes."""
  while tensor.op.type == "Identity":
    tensor = tensor.op.inputs[0]
  return tensor
