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

import collections
from typing import Dict, Iterable, List, Optional

from tensorflow.python.framework import dtypes

from ..base.aliases import Operation, Tensor

# The input by which each kernel's gradient reads the gradient of the output.
_KERNEL_GRADIENTS = {
  "Conv2DBackpropFilter": 2,
  "Conv3DBackpropFilterV2": 2,
  "MatMul": 1,
}


def partners(backward: Iterable[Operation]) -> Dict[Operation, List[Operation]]:
  """Maps backward ops to those that they may be fused with."""
  bias_gradients = collections.defaultdict(list)
  kernel_gradients, pairs = [], []
  for op in backward:
    relu_gradient = relu_gradient_of(op)
    if op.type == "BiasAddGrad":
      bias_gradients[_source(op.inputs[0], "Reshape").name].append(op)
    elif op.type in _KERNEL_GRADIENTS:
      kernel_gradients.append(op)
    elif relu_gradient is not None:
      pairs.append((op, relu_gradient))
  for op in kernel_gradients:
    gradient = _source(op.inputs[_KERNEL_GRADIENTS[op.type]], "Reshape")
    pairs += [(op, bias) for bias in bias_gradients[gradient.name]]
  found = collections.defaultdict(list)
  for one, other in pairs:
    found[one].append(other)
    found[other].append(one)
  return dict(found)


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


def before_gates(tensor: Tensor) -> Tensor:
  """A gradient without the identities by which `gate_gradients` delays it.

  Those wait for a `BiasAddGrad`, so no input of its partner may wait for them.
  """
  return _source(tensor)


def _source(tensor: Tensor, *views: str) -> Tensor:
  """Looks through `views`, and through identities, which Grappler removes."""
  while tensor.op.type in ("Identity", *views):
    tensor = tensor.op.inputs[0]
  return tensor
