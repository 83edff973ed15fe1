"""Rules for convolutions, pools, norms, recurrent cells and image ops."""

from typing import Any, Dict, List, Optional

from . import dims, facts
from .facts import require
from .rules import Call, rule

# These ops treat each item of their first axis by itself. A signature has one
# letter for each input and each output:
#   r  has a row for each example
#   R  is like "r", and the first "r" output has its shape
#   s  is the shape of the first output
#   -  is an argument, such as a kernel
#   +  is a sum over the examples
_SIGNATURES = {
  """
  AvgPool AvgPool3D DepthToSpace ExtractImagePatches ExtractVolumePatches
  MaxPool MaxPool3D SpaceToDepth
  """: "r>r",
  "LRN": "R>r",
  """
  Conv2D Conv3D DepthwiseConv2dNative Dilation2D ResizeArea ResizeBicubic
  ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad
  """: "r->r",
  "MaxPoolV2": "r-->r",
  "ScaleAndTranslate": "r--->r",
  "AvgPoolGrad AvgPool3DGrad": "sr>r",
  "MaxPoolGrad MaxPool3DGrad": "Rrr>r",
  "MaxPoolGradV2": "Rrr-->r",
  "MaxPoolGradGrad MaxPool3DGradGrad LRNGrad": "rRr>r",
  "ResizeBicubicGrad ResizeBilinearGrad": "rR>r",
  "ScaleAndTranslateGrad": "rR-->r",
  """
  Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput
  """: "s-r>r",
  """
  Conv2DBackpropFilter Conv3DBackpropFilterV2
  DepthwiseConv2dNativeBackpropFilter
  """: "rsr>+",
  "Dilation2DBackpropInput": "R-r>r",
  "Dilation2DBackpropFilter": "r-r>+",
  "LSTMBlockCell": "rrr----->rrrrrrr",
  "LSTMBlockCellGrad": "rrr-----rrrrrrrr>rr+++",
  "GRUBlockCell": "rr---->rrrr",
  "GRUBlockCellGrad": "rr----rrrr>rrrr",
}


def _register_signature(names: str, signature: str) -> None:
  inputs, outputs = signature.split(">")

  def apply_to_first_axis(call: Call) -> None:
    _check_window(call)
    labels: List[Any] = [None] * len(inputs)
    sizes: Dict[int, Any] = {}
    first_output: Optional[List[Any]] = None
    for i, letter in enumerate(inputs):
      if letter in "rR":
        labels[i] = ["batch", *[(i, a) for a in call.axes(i)[1:]]]
        first_output = labels[i] if letter == "R" else first_output
      elif letter == "s":
        first_output = sizes[i] = [(i, a) for a in range(len(call.items(i)))]
        # A convolution's gradient may be given only the height and the width.
        require(len(first_output) == call.rank(len(inputs) - 1))
        if outputs[0] == "r":
          first_output[0] = "batch"
    results = [first_output or _guess_labels(call, 0, outputs[0])]
    results += [_guess_labels(call, i, x) for i, x in enumerate(outputs)][1:]
    along = {x for each in labels for x in each or ()} - {"batch"}
    call.connect(labels, results, along=along, sizes=sizes, combine=facts.SUM)

  rule(names)(apply_to_first_axis)


def _check_window(call: Call) -> None:
  """XLA lets a pool's window span several examples."""
  if call.node.type in ("MaxPoolV2", "MaxPoolGradV2"):
    sizes = [call.ints(-2)[0], call.ints(-1)[0]]
  else:
    names = {"ksize", "strides"}.intersection(call.node.attrs)
    sizes = [call.attr(x)[0] for x in names]
  if any(x != 1 for x in sizes):
    raise facts.Mixes("has a window of several examples")


def _guess_labels(call: Call, index: int, letter: str) -> List[Any]:
  """Labels an output whose sizes, but for the first, only TensorFlow knows."""
  rank = call.node.op.outputs[index].shape.ndims
  require(rank is not None)
  labels: List[Any] = [None] * (rank or 0)
  return ["batch", *labels[1:]] if letter == "r" else labels


for _names, _signature in _SIGNATURES.items():
  _register_signature(_names, _signature)


@rule("FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def _quantize(call: Call) -> None:
  labels = call.axes(0)
  bounds = labels[-1:] * call.rank(1)
  call.connect([labels, bounds, bounds], [labels])


@rule(
  "FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannelGradient"
)
def _quantize_gradient(call: Call) -> None:
  labels = call.axes(0)
  bounds = labels[-1:] * call.rank(2)
  call.connect(
    [labels, labels, bounds, bounds],
    [labels, bounds, bounds],
    combine=facts.SUM,
  )


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _warp(call: Call) -> None:
  call.connect(
    [["batch", None, None, "colors"], ["batch", None]],
    [["batch", "height", "width", "colors"]],
    along=["colors"],
    sizes={2: ["height", "width"]},
    broadcasts=True,
  )


@rule("SpaceToBatchND BatchToSpaceND")
def _dilate(call: Call) -> None:
  """A dilated convolution moves blocks of pixels in front of the examples."""
  layout, num_blocks = call.inputs[0].layout, dims.product(call.items(1))
  resize = dims.multiply if call.node.type == "SpaceToBatchND" else dims.divide
  num_rest = call.rank(0) - 1 - len(call.items(1))
  call.set_shape(
    [resize(call.shape(0)[0], num_blocks)]
    + [None] * len(call.items(1))
    + list(call.shape(0)[call.rank(0) - num_rest :])
  )
  if layout is not None:
    outer = resize(layout.outer, num_blocks)
    require(layout.axis == 0 and outer)
    call.take(0, layout)
    call.give(layout._replace(outer=outer))


def _find_channel_axis(call: Call) -> int:
  return 1 if call.attr("data_format").startswith(b"NC") else call.rank(0) - 1


@rule("BiasAdd")
def _add_bias(call: Call) -> None:
  call.connect([call.axes(0), [_find_channel_axis(call)]], [call.axes(0)])


@rule("BiasAddGrad")
def _sum_for_bias(call: Call) -> None:
  channels = [_find_channel_axis(call)]
  call.connect([call.axes(0)], [channels], combine=facts.SUM)


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _normalize(call: Call) -> None:
  """Layer norm uses this op too, with the examples as its channels."""
  labels, channels = call.axes(0), [_find_channel_axis(call)]
  is_training = call.attr("is_training")
  parameters = [
    None if call.shape(i) == (dims.ZERO,) else channels for i in range(1, 5)
  ]
  statistics = channels if is_training else None
  call.connect(
    [labels, *parameters],
    [labels, statistics, statistics, *[None] * (len(call.outputs) - 3)],
    along=set(labels) - set(channels) if is_training else (),
  )


@rule("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
def _normalize_gradient(call: Call) -> None:
  labels, channels = call.axes(0), [_find_channel_axis(call)]
  is_training = call.attr("is_training")
  saved = [
    None if x.is_opaque or is_training else channels for x in call.inputs[3:5]
  ]
  layout = call.connect(
    [labels, labels, channels, *saved],
    [labels, channels, channels, None, None],
    along=set(labels) - set(channels) if is_training else (),
    combine=facts.SUM,
  )
  if layout is not None:
    # What the forward op has saved must be for the same micro-batch.
    require(not is_training or call.inputs[3].is_opaque)
    _take_opaque_inputs(call)


def _take_opaque_inputs(call: Call) -> None:
  for i, fact in enumerate(call.inputs):
    if fact.is_opaque:
      call.take_as_it_is(i)


@rule("CudnnRNN CudnnRNNV2 CudnnRNNV3")
def _run_cudnn(call: Call) -> None:
  sequence, hidden, cell, lengths = _label_cudnn_tensors(call)
  call.connect(
    [sequence, hidden, cell, None, *lengths],
    [sequence, hidden, cell or [], *[None] * (len(call.outputs) - 3)],
    combine=facts.MAX,  # For the cell state of a GRU, which is a dummy.
  )


@rule("CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3")
def _run_cudnn_backward(call: Call) -> None:
  sequence, hidden, cell, lengths = _label_cudnn_tensors(call)
  states = [sequence, hidden, cell]
  call.connect(
    [*states, None, *lengths, *states, *states],
    [sequence, hidden, cell or [], [None]],
    combine=facts.SUM,
  )
  require(call.inputs[-1].is_opaque)
  _take_opaque_inputs(call)


def _label_cudnn_tensors(call: Call) -> List[Any]:
  """Labels a sequence, the two states, and the lengths if the op has them."""
  has_lengths = call.node.type.endswith("V3")
  is_time_major = not has_lengths or call.attr("time_major")
  labels = [None, "batch", None] if is_time_major else ["batch", None, None]
  cell = labels if call.attr("rnn_mode") == b"lstm" else None
  return [labels, labels, cell, [["batch"]] * has_lengths]
