"""Lists the inputs in which each op is linear.

A factor such as `1 / size` can be moved out of an op only if the op is linear.
Any other op that has a rule of the prover's is taken to be nonlinear.
"""

from typing import Dict, List, Optional, Sequence

from ..analysis.program import Node

# These ops are linear in all their floating inputs together.
_ADDITIVE = frozenset(
  """
  Add AddN AddV2 AvgPool AvgPool3D BatchToSpaceND BiasAdd BiasAddGrad
  BroadcastTo Cast CheckNumerics CheckNumericsV2 Complex ConcatV2 Conj
  ConjugateTranspose Cumsum DeepCopy DepthToSpace Diag DiagPart DynamicPartition
  DynamicStitch EnsureShape ExpandDims ExtractImagePatches ExtractVolumePatches
  FFT FFT2D FFT3D Fill GatherNd GatherV2 IFFT IFFT2D IFFT3D IRFFT IRFFT2D
  IRFFT3D Imag MatrixBandPart MatrixDiag MatrixDiagPart MatrixDiagPartV2
  MatrixDiagPartV3 MatrixDiagV2 MatrixDiagV3 MatrixSetDiag MatrixSetDiagV2
  MatrixSetDiagV3 Mean MirrorPad MirrorPadGrad Neg Pack Pad PadV2
  ParallelDynamicStitch PreventGradient RFFT RFFT2D RFFT3D Real Reshape
  ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ReverseSequence
  ReverseV2 Roll ScatterNd SegmentSum Select SelectV2 Slice SpaceToBatchND
  SpaceToDepth Split SplitV Squeeze StridedSlice StridedSliceGrad Sub Sum
  TensorScatterAdd TensorScatterSub TensorScatterUpdate Tile Transpose Unpack
  UnsortedSegmentSum XlaDynamicUpdateSlice
  """.split()
)
# These ops are linear in each of their floating inputs.
_PRODUCTS = frozenset(
  """
  BatchMatMul BatchMatMulV2 BatchMatMulV3 Conv2D Conv2DBackpropFilter
  Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2 Cross
  DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
  DepthwiseConv2dNativeBackpropInput Einsum MatMul Mul MulNoNan
  SparseTensorDenseMatMul
  """.split()
)
# These ops divide their first input by their second, or 1 by their only one.
_QUOTIENTS = frozenset("Div DivNoNan Inv RealDiv Reciprocal Xdivy".split())
# Most of these are gradient ops, which are linear in the incoming gradients.
_LINEAR_INPUTS: Dict[str, Sequence[int]] = {
  op_type: indices
  for names, indices in {
    """
    CropAndResizeGradBoxes CropAndResizeGradImage EluGrad
    FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVarsGradient
    FakeQuantWithMinMaxVarsPerChannelGradient FusedBatchNormGrad
    FusedBatchNormGradV2 FusedBatchNormGradV3 ImageProjectiveTransformV2
    ImageProjectiveTransformV3 LRNGrad LeakyReluGrad Relu6Grad ReluGrad
    ResizeBicubicGrad ResizeBilinearGrad ResizeNearestNeighborGrad
    ScaleAndTranslateGrad SeluGrad SoftplusGrad SoftsignGrad
    """: [0],
    """
    AvgPool3DGrad AvgPoolGrad InvGrad MatrixSolve MatrixTriangularSolve
    ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad
    """: [1],
    """
    Dilation2DBackpropFilter Dilation2DBackpropInput MaxPool3DGrad
    MaxPool3DGradGrad MaxPoolGrad MaxPoolGradGrad MaxPoolGradV2
    """: [2],
    "CudnnRNNBackprop CudnnRNNBackpropV2": [7, 8, 9],
    "CudnnRNNBackpropV3": [8, 9, 10],
    "GRUBlockCellGrad": [9],
    "LSTMBlockCellGrad": [14, 15],
  }.items()
  for op_type in names.split()
}
# Integers may be counts too, and these ops are linear in the listed ones.
_INTEGER_INPUTS = {
  **dict.fromkeys("Add AddN AddV2 Mul Pack Sub".split(), None),
  **dict.fromkeys("Cast ExpandDims Reshape Squeeze Sum".split(), 1),
}


def is_product(op_type: str) -> bool:
  return op_type in _PRODUCTS


def is_quotient(op_type: str) -> bool:
  return op_type in _QUOTIENTS


def find_linear_inputs(node: Node) -> Optional[List[int]]:
  """Returns the indices of those inputs, or None if the op is not linear."""
  if node.type in _LINEAR_INPUTS:
    return list(_LINEAR_INPUTS[node.type])
  if node.type not in _ADDITIVE and node.type not in _PRODUCTS:
    return None
  floats = list_float_inputs(node)
  if floats or node.type not in _INTEGER_INPUTS:
    return floats
  return list(range(len(node.inputs)))[: _INTEGER_INPUTS[node.type]]


def list_float_inputs(node: Node) -> List[int]:
  return [
    i
    for i, x in enumerate(node.inputs)
    if x.dtype.is_floating or x.dtype.is_complex or x.dtype.name == "variant"
  ]
