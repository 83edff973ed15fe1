"""Each rule, on a split random input, against the unsplit function.

See `rules_testlib` for the form of a table, and for the arguments' shapes.
"""

import importlib

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..testing import rules_testlib as lib
from . import prover, rules

raw = tf.raw_ops
T = tf.transpose
SEED = [1, 2]


def ints(x, scale=3.0):
  return tf.cast(x * scale, tf.int32)


def text(x):
  return tf.as_string(ints(x, 100.0))


def as_complex(x):
  return tf.complex(x, x * x)


def count(x):
  return tf.shape(x)[0]


def rows(x):
  return tf.range(count(x))


def flatten(s):
  return tf.reshape(s, [-1, 4])


def call(op_type, *inputs, **attrs):
  """Builds an op from its inputs in order, which `tf.raw_ops` does not take."""
  op = getattr(raw, op_type)
  names = op.__wrapped__.__code__.co_varnames
  return op(**dict(zip(names, inputs)), **attrs)


def each(op_types, fn):
  """Returns a case for each op type, which `fn` takes as its last argument."""

  def bind(op_type):
    return type(fn)(fn.__code__, fn.__globals__, argdefs=(op_type,))

  return [(x, bind(x)) for x in op_types.split()]


def together(op_types, fn):
  """Like `each`, but one case holds all the ops, which is faster."""
  known = [x for x in op_types.split() if hasattr(raw, x)]
  return " ".join(known), lambda x, y: [fn(x, y, op) for op in known]


ELEMENTWISE = [
  together(
    """
    Abs Acos Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e Ceil
    Cos Cosh Digamma Elu Erf Erfc Erfinv Exp Expm1 Floor Inv IsFinite IsInf
    IsNan LeakyRelu Lgamma Log Log1p Ndtri Neg Reciprocal Relu Relu6 Rint Round
    Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square Tan Tanh
    """,
    lambda x, y, op: call(op, x),
  ),
  together(
    """
    Add AddV2 Div DivNoNan Equal FloorDiv FloorMod
    Greater GreaterEqual Less LessEqual Maximum Minimum Mul
    MulNoNan NextAfter NotEqual Pow RealDiv SquaredDifference Sub Xdivy Xlog1py
    Xlogy
    """,
    lambda x, y, op: call(op, x, y[:, :1]),
  ),
  together(
    """
    EluGrad InvGrad LeakyReluGrad RandomGammaGrad ReciprocalGrad Relu6Grad
    ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad
    TanhGrad
    """,
    lambda x, y, op: tf.stop_gradient(call(op, x, y)),
  ),
  together(
    """
    BitwiseAnd BitwiseOr BitwiseXor LeftShift Mod RightShift TruncateDiv
    TruncateMod
    """,
    lambda x, y, op: call(op, ints(x, 50.0), ints(y) + 1),
  ),
  together(
    "StringLength StringLower StringStrip StringToNumber StringUpper",
    lambda x, y, op: call(op, text(x)),
  ),
  together(
    "StringToHashBucket StringToHashBucketFast",
    lambda x, y, op: call(op, text(x), 5),
  ),
  together(
    "Angle ComplexAbs Imag Real",
    lambda x, y, op: call(op, as_complex(x), Tout=tf.float64),
  ),
  together(
    """
    CheckNumerics CheckNumericsV2 Identity PreventGradient Snapshot
    StopGradient
    """,
    lambda x, y, op: y * tf.stop_gradient(call(op, x, *[""] * ("Num" in op))),
  ),
  ("Acosh Zeta", lambda x: [tf.acosh(x + 1), tf.math.zeta(x + 2, x)]),
  ("ApproximateEqual", lambda x, y: call("ApproximateEqual", x, y, 0.2)),
  together("Atan2 Igamma Igammac", lambda x, y, op: call(op, x, y)),
  ("IgammaGradA", lambda x, y: tf.stop_gradient(call("IgammaGradA", x, y))),
  ("Polygamma", lambda x: tf.math.polygamma(tf.ones_like(x), x)),
  ("Betainc", lambda x, y: tf.math.betainc(y, y, x)),
  ("Complex Conj", lambda x: tf.math.imag(tf.math.conj(as_complex(x)))),
  ("Invert Cast", lambda x: call("Invert", ints(x))),
  ("Bitcast", lambda f: tf.bitcast(f, tf.int32)),
  ("Bitcast", lambda f: tf.bitcast(tf.bitcast(f, tf.uint8), tf.int32)),
  ("Bucketize", lambda x: call("Bucketize", x, [0.3, 0.6])),
  ("ClipByValue", lambda x, y: call("ClipByValue", x, y / 2, y)),
  (
    "LogicalAnd LogicalNot LogicalOr",
    lambda x, y: ~(x > y) & (x > 0.2) | (y > 0.7),
  ),
  ("Select", lambda v, x, y: call("Select", v > 0.5, x, y)),
  ("SelectV2", lambda x, b: tf.where_v2(x > 0.5, x, b)),
  ("AddN", lambda x, y: tf.add_n([x, y, x])),
  ("", lambda x, b: tf.multiply(*tf.identity_n([x, b]))),
  ("EnsureShape", lambda x: tf.ensure_shape(x, x.shape)),
  ("PlaceholderWithDefault", lambda x: tf.placeholder_with_default(x, x.shape)),
  ("AsString StringJoin", lambda x, y: tf.strings.join([text(x), text(y)])),
  ("StaticRegexReplace", lambda x: tf.strings.regex_replace(text(x), "1", "")),
  ("RegexReplace", lambda x: call("RegexReplace", text(x), "1", "")),
  (
    "StaticRegexFullMatch",
    lambda x: tf.strings.regex_full_match(text(x), "1."),
  ),
  ("Substr", lambda x: tf.strings.substr(text(x), 0, 1)),
  ("ReduceJoin", lambda x: tf.strings.reduce_join(text(x), 1)),
  (
    "StringToHashBucketStrong",
    lambda x: tf.strings.to_hash_bucket_strong(text(x), 5, SEED),
  ),
  (
    "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient",
    lambda f: tf.quantization.fake_quant_with_min_max_args(f),
  ),
  (
    "ZerosLike OnesLike",
    lambda x: x * call("OnesLike", x) + call("ZerosLike", x),
  ),
  (
    "BroadcastGradientArgs ReadVariableOp Const",
    lambda x, b: (
      x
      * tf.reshape(b, call("BroadcastGradientArgs", [1, 1], [2, 2])[0] * 3 + 1)
    ),
  ),
]

ALONG_OTHER_AXES = [
  *each("EuclideanNorm Max Mean Min Prod Sum", lambda s, op: call(op, s, [1])),
  *each("Max Mean Prod Sum", lambda q, op: call(op, T(q), 0, True)),
  ("Prod", lambda s: tf.reduce_prod(s, [1, -1])),
  together("All Any", lambda x, y, op: call(op, x > y, 1)),
  together("ArgMax ArgMin", lambda x, y, op: call(op, x, 1)),
  *each("Cumprod Cumsum CumulativeLogsumexp", lambda x, op: call(op, x, 1)),
  ("ReverseV2 Roll", lambda q: tf.roll(tf.reverse(q, [1]), 2, 1)),
  ("Softmax LogSoftmax", lambda s: tf.nn.log_softmax(tf.nn.softmax(s, 1))),
  ("TopKV2", lambda s: list(tf.nn.top_k(s, 2))),
  ("TopKV2", lambda q: [tf.sort(q), tf.argsort(q)]),
  ("TopKV2", lambda s: tf.sort(s, 1, "DESCENDING")),
  ("NthElement", lambda x: call("NthElement", x, 1)),
  ("InTopKV2", lambda f, label: call("InTopKV2", f, label, 2)),
  together(
    "LowerBound UpperBound", lambda x, y, op: call(op, tf.cumsum(x, 1), y)
  ),
  ("DenseBincount", lambda x: call("DenseBincount", ints(x), 3, x)),
  (
    "SoftmaxCrossEntropyWithLogits",
    lambda x, y: tf.nn.softmax_cross_entropy_with_logits_v2(y, x),
  ),
  (
    "SparseSoftmaxCrossEntropyWithLogits",
    lambda x, label: tf.nn.sparse_softmax_cross_entropy_with_logits(
      labels=label, logits=x
    ),
  ),
  ("ReverseSequence", lambda s, label: tf.reverse_sequence(s, label, 1, 0)),
  ("FFT IFFT", lambda x: tf.abs(tf.signal.ifft(tf.signal.fft(as_complex(x))))),
  (
    "FFT2D IFFT2D",
    lambda s: tf.abs(tf.signal.ifft2d(tf.signal.fft2d(as_complex(s)))),
  ),
  (
    "FFT3D IFFT3D",
    lambda image: tf.abs(tf.signal.ifft3d(tf.signal.fft3d(as_complex(image)))),
  ),
  ("RFFT IRFFT", lambda f: tf.signal.irfft(tf.signal.rfft(f))),
  (
    "RFFT2D IRFFT2D",
    lambda image: tf.signal.irfft2d(tf.signal.rfft2d(image[..., :2])),
  ),
  (
    "RFFT3D IRFFT3D",
    lambda image: tf.signal.irfft3d(tf.signal.rfft3d(image[..., :2])),
  ),
  (
    "RFFT",
    lambda image: tf.abs(
      tf.signal.stft(tf.reshape(image, [-1, 48]), 8, 4, pad_end=True)
    ),
  ),
  ("GatherV2", lambda s: tf.signal.frame(s, 2, 1)),
  ("", lambda s: tf.signal.overlap_and_add(s, 2)),
]


def take_upper_diagonal(op_type, s):
  result = call(op_type, s, 1, 0.0)
  # In TensorFlow 1, the gradient has the wrong shape unless `s` is square.
  return tf.stop_gradient(result) if tf.__version__ < "2" else result


LINEAR_ALGEBRA = [
  ("MatMul", lambda x, w: tf.matmul(x, w)),
  ("MatMul", lambda x, w: tf.matmul(w, x, transpose_b=True)),
  ("MatMul", lambda s, w: tf.tensordot(s, w, 1)),
  ("BatchMatMul", lambda m, s: call("BatchMatMul", m, s, adj_x=True)),
  ("BatchMatMulV2", lambda s, w: call("BatchMatMulV2", s, w)),
  ("BatchMatMulV3", lambda m, s: call("BatchMatMulV3", m, s, tf.float64)),
  ("Einsum", lambda s, w: tf.einsum("...i,ij->...j", s, w)),
  ("Einsum", lambda s, x: tf.einsum("bti,bj->tjb", s, x)),
  # TensorFlow 1 cannot take a trace with `einsum`.
  *[("Einsum", lambda m: tf.einsum("bii->b", m))] * (tf.__version__ >= "2"),
  ("Cross", lambda m: tf.linalg.cross(m[:, 0], m[:, 1])),
  *each("Cholesky MatrixDeterminant MatrixInverse", lambda m, op: call(op, m)),
  ("MatrixSquareRoot", lambda m: tf.stop_gradient(tf.linalg.sqrtm(m))),
  ("LogMatrixDeterminant", lambda m: tf.linalg.slogdet(m)[1]),
  *each("MatrixSolve MatrixTriangularSolve", lambda m, s, op: call(op, m, s)),
  ("SelfAdjointEigV2", lambda m: tf.linalg.eigh(m)[0]),
  ("Svd", lambda s: tf.linalg.svd(s, compute_uv=False)),
  ("Qr", lambda m: list(tf.linalg.qr(m))),
  ("MatrixBandPart", lambda s: tf.linalg.band_part(s, 1, 0)),
  ("MatrixDiag", lambda x: call("MatrixDiag", x)),
  ("MatrixDiagPart", lambda m: call("MatrixDiagPart", m)),
  ("MatrixSetDiag", lambda m: call("MatrixSetDiag", m, m[:, 0])),
  *each("MatrixDiagV2 MatrixDiagV3", lambda x, op: call(op, x, 0, -1, -1, 0.0)),
  *each(
    "MatrixDiagPartV2 MatrixDiagPartV3",
    lambda s, op: take_upper_diagonal(op, s),
  ),
  *each(
    "MatrixSetDiagV2 MatrixSetDiagV3",
    lambda m, op: tf.stop_gradient(call(op, m, m[:, 0], 0)),
  ),
]

# The loss reads each of these results, so its gradient takes a second pass.
# That of a maximum counts the ties first, in a third.
OVER_THE_EXAMPLES = [
  *each("Max Mean Min Sum", lambda s, op: call(op, s, [0, 2])),
  ("Mean", lambda s: tf.reduce_mean(flatten(s), 0, keepdims=True)),
  ("Mean", lambda x, keep: tf.reduce_mean(tf.boolean_mask(x, keep))),
  together("All Any", lambda x, y, op: call(op, x > y / 3, 0)),
  ("L2Loss", lambda x: tf.nn.l2_loss(x)),
  ("MatMul", lambda x, y: tf.matmul(x, y, transpose_a=True)),
  ("Einsum", lambda s, x: tf.einsum("bti,bj->tj", s, x)),
  ("Bincount", lambda v: call("Bincount", ints(v), 3, v)),
  (
    "DenseBincount",
    lambda v: call("DenseBincount", ints(v), 3, np.zeros(0), True),
  ),
  *each(
    "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentSum",
    lambda x, label, op: call(op, x, label, 3),
  ),
  ("ScatterNd", lambda v, ids: tf.scatter_nd(ids, v, [3, 3])),
]

SHAPES = [
  ("Reshape", lambda s: tf.reshape(flatten(s), [count(s), 2, -1])),
  ("Reshape", lambda s: tf.reshape(flatten(T(s, [1, 0, 2])), [3, -1, 4])),
  ("Reshape", lambda q: tf.reshape(tf.reshape(q, [-1]), tf.shape(q))),
  ("Transpose", lambda s: T(s, [2, 0, 1])),
  ("ConjugateTranspose", lambda s: tf.abs(T(as_complex(s), conjugate=True))),
  ("ExpandDims Squeeze", lambda x: tf.squeeze(tf.expand_dims(x, 0), [0])),
  ("Squeeze", lambda x: tf.squeeze(x[:, None]) * x),
  ("Squeeze", lambda x: tf.reduce_sum(tf.squeeze(x), 1)),
  ("Pack Unpack", lambda x, y: tf.unstack(tf.stack([x, y]), axis=2)),
  ("ConcatV2", lambda x, q: tf.concat([x, q], -1)),
  ("ConcatV2 Split", lambda x, y: tf.split(tf.exp(tf.concat([x, y], 0)), 2)),
  (
    "SplitV",
    lambda x, y: tf.split(tf.concat([x, y, x], 0), [count(x), 2 * count(x)]),
  ),
  ("SplitV", lambda x, y: tf.split(tf.concat([x, y, x], 0), [count(x), -1])),
  ("Split SplitV", lambda x: tf.split(x, 2, 1) + tf.split(x, [1, -1], 1)),
  ("Slice Pad", lambda s: tf.slice(s, [0, 1, 0], [-1, 2, 3])),
  (
    "Slice Pad",
    lambda x, y: tf.slice(tf.concat([x, y], 0), [count(x), 0], tf.shape(x)),
  ),
  ("StridedSlice StridedSliceGrad", lambda s: s[None, :, ::-1, 1]),
  ("StridedSlice", lambda q: q[: count(q), 1:]),
  ("StridedSlice", lambda x, y: tf.concat([x, y], 0)[count(x) :]),
  ("StridedSlice", lambda x, y: tf.concat([x, y], 0)[: -count(x)]),
  ("StridedSlice", lambda s: flatten(s)[0::3] * flatten(s)[2::3]),
  ("Pad", lambda x: tf.pad(x, [[0, 0], [1, 2]])),
  ("PadV2", lambda x: tf.pad(x, [[0, 0], [1, 2]], constant_values=2)),
  ("MirrorPad MirrorPadGrad", lambda x: tf.pad(x, [[0, 0], [1, 2]], "REFLECT")),
  ("Tile", lambda x: tf.tile(x, [2, 3])),
  ("", lambda s, w: tf.concat([tf.tile(w[None], [count(s), 1, 1]), s], 1)),
  ("BroadcastTo", lambda x: tf.broadcast_to(x, [2, count(x), 4])),
  ("", lambda x, b: x * tf.broadcast_to(b, tf.shape(x))),
  ("Fill Shape", lambda x: x * tf.fill(call("Shape", x), np.float64(2))),
  ("ShapeN", lambda x, y: tf.reshape(x, call("ShapeN", [x, y])[1])),
  (
    "Size Rank",
    lambda x: tf.reshape(x, [call("Size", x) // 2, call("Rank", x)]),
  ),
  ("Range", lambda v: v * tf.cast(rows(v), v.dtype)),
  ("OneHot", lambda x: x[:, :3] * tf.one_hot(ints(x[:, 0]), 3, dtype=x.dtype)),
  ("OneHot", lambda v: tf.one_hot(ints(v), 7, axis=0)),
  ("", lambda s: tf.repeat(s, 2, 0)),
  ("", lambda s: tf.repeat(s, 2, 1)),
]


def gather_at_flat_offsets(s, ids):
  """Takes some positions of each sequence, in the manner of BERT."""
  offsets = tf.reshape(rows(s) * 3, [-1, 1])
  return tf.gather(flatten(s), tf.reshape(ids + offsets, [-1]))


def gather_with_wrapping(s, label):
  """Lets a position be negative, in the manner of Keras's `take`."""
  positions = rows(s) * 3 + label
  positions = tf.where_v2(positions < 0, positions + 3 * count(s), positions)
  return tf.gather(flatten(s), positions)


def gather_along_last_axis(s, ids):
  result = tf.gather(s, ids, axis=2, batch_dims=1)
  # In TensorFlow 1, the gradient goes to the rows of other examples.
  return tf.stop_gradient(result) if tf.__version__ < "2" else result


def pair_with_rows(label):
  return tf.stack([rows(label), label], 1)


INDICES = [
  ("ResourceGather", lambda x, w: tf.gather(w, ints(x))),
  ("LookupTableFindV2", lambda x, table: table.lookup(ints(x))),
  ("GatherV2", lambda x, w: tf.gather(w * w, ints(x))),
  ("GatherV2", lambda s: tf.gather(s, [2, 0, 2], axis=1)),
  ("GatherV2", lambda s, ids: tf.gather(s, ids, batch_dims=1)),
  ("GatherV2", gather_along_last_axis),
  ("GatherV2 UnsortedSegmentSum", gather_at_flat_offsets),
  ("GatherV2", gather_with_wrapping),
  ("GatherV2 Where", lambda x, keep: tf.boolean_mask(x, keep)),
  ("GatherV2 Where", lambda s, mask: tf.boolean_mask(s, mask)),
  ("GatherNd", lambda x, w: tf.gather_nd(w * w, ints(x[:, :2]))),
  (
    "GatherNd ScatterNd",
    lambda s, label: tf.gather_nd(s, pair_with_rows(label)),
  ),
  ("GatherNd ScatterNd", lambda s, mask: tf.gather_nd(s, tf.where(mask))),
  ("GatherNd", lambda s, ids: tf.gather_nd(s, ids, batch_dims=1)),
  (
    "TensorScatterAdd",
    lambda x, y: T(tf.tensor_scatter_nd_add(T(x), [[3], [1]], T(y)[:2])),
  ),
  (
    "ScatterNd",
    lambda v, label: tf.scatter_nd(pair_with_rows(label), v, [count(v), 3]),
  ),
  *each(
    """
    TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub
    TensorScatterUpdate
    """,
    lambda x, v, label, op: call(op, x, pair_with_rows(label), v),
  ),
]

ONES, TWOS = [1, 1, 1, 1], [1, 2, 2, 1]


def differentiate(fn, x):
  """Returns a gradient, so that the test takes a second derivative."""
  return tf.gradients(tf.square(fn(x)), x)


def normalize(op_type, image, gain):
  return call(
    op_type, image, gain, gain, [0.1] * 3, [2.0] * 3, is_training=False
  )[0]


def normalize_layer(f):
  """The examples are the channels, as in Keras 2's layer norm."""
  ones = tf.ones([count(f)])
  return tf.nn.fused_batch_norm(T(f)[None, None], ones, ones)[0]


def run_lstm_cell(f, kernel):
  weights = tf.tile(tf.reshape(kernel, [-1])[None, :16], [8, 1])
  peephole, bias = weights[0, :4], weights[0]
  return call(
    "LSTMBlockCell", f, f, f, weights, *[peephole] * 3, bias, use_peephole=True
  )


def run_lstm_cell_backward(f, kernel):
  i, cs, forget, o, ci, co, h = outputs = run_lstm_cell(f, kernel)
  inputs = list(outputs[0].op.inputs) + [i, cs, forget, o, ci, co, cs, h]
  return [tf.stop_gradient(x) for x in call("LSTMBlockCellGrad", *inputs, True)]


def run_gru_cell(f, kernel):
  weights = tf.tile(tf.reshape(kernel, [-1])[None, :8], [8, 1])
  inputs = [f, f, weights, weights[:, :4], weights[0], weights[0, :4]]
  outputs = call("GRUBlockCell", *inputs)
  outputs = [*outputs, *call("GRUBlockCellGrad", *inputs, *outputs)]
  return list(map(tf.stop_gradient, outputs))


def warp(op_type, image, f):
  transforms = tf.pad(f / 9, [[0, 0], [0, 4]]) + [1.0, 0, 0, 0, 1, 0, 0, 0]
  fill = [0.0] * op_type.endswith("V3")
  return call(op_type, image, transforms, [3, 4], *fill, "BILINEAR")


NETWORKS = [
  ("BiasAdd BiasAddGrad", lambda s, b: tf.nn.bias_add(s, b)),
  (
    "Conv2D Conv2DBackpropFilter Conv2DBackpropInput",
    lambda image, kernel: tf.nn.conv2d(image, kernel, TWOS, "SAME"),
  ),
  (
    "Conv2DBackpropInput",
    lambda image, kernel: tf.nn.conv2d_transpose(
      image[..., :2], kernel, [count(image), 8, 8, 3], TWOS
    ),
  ),
  (
    "SpaceToBatchND BatchToSpaceND",
    lambda image, kernel: tf.nn.atrous_conv2d(image, kernel, 2, "SAME"),
  ),
  (
    "Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2",
    lambda volume, cube: tf.nn.conv3d(volume, cube, [1] * 5, "VALID"),
  ),
  (
    """
    DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
    DepthwiseConv2dNativeBackpropInput
    """,
    lambda image, kernel: tf.nn.depthwise_conv2d(image, kernel, ONES, "SAME"),
  ),
  (
    "Dilation2D Dilation2DBackpropFilter Dilation2DBackpropInput",
    lambda image, kernel: call(
      "Dilation2D", image, kernel[..., 0], ONES, ONES, "SAME"
    ),
  ),
  ("AvgPool AvgPoolGrad", lambda image: tf.nn.avg_pool(image, 2, 2, "SAME")),
  (
    "AvgPool3D AvgPool3DGrad",
    lambda volume: tf.nn.avg_pool3d(volume, 2, 1, "VALID"),
  ),
  (
    "MaxPool MaxPoolGrad MaxPoolGradGrad",
    lambda image: differentiate(
      lambda x: tf.nn.max_pool(x, 2, 2, "SAME"), image
    ),
  ),
  (
    "MaxPool3D MaxPool3DGrad MaxPool3DGradGrad",
    lambda volume: differentiate(
      lambda x: tf.nn.max_pool3d(x, 2, 1, "VALID"), volume
    ),
  ),
  (
    "MaxPoolV2 MaxPoolGradV2",
    lambda image: call("MaxPoolV2", image, TWOS, TWOS, "SAME"),
  ),
  ("LRN LRNGrad", lambda image: tf.nn.lrn(image, 1)),
  ("SpaceToDepth DepthToSpace", lambda image: tf.space_to_depth(image, 2)),
  (
    "FusedBatchNorm FusedBatchNormGrad",
    lambda image, gain: normalize("FusedBatchNorm", image, gain),
  ),
  (
    "FusedBatchNormV2 FusedBatchNormGradV2",
    lambda image, gain: normalize("FusedBatchNormV2", image, gain),
  ),
  (
    "FusedBatchNormV3 FusedBatchNormGradV3",
    lambda image, gain: normalize("FusedBatchNormV3", image, gain),
  ),
  ("FusedBatchNormV3 FusedBatchNormGradV3", normalize_layer),
  (
    "FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsGradient",
    lambda f, gain: call("FakeQuantWithMinMaxVars", f, -gain[0], gain[1]),
  ),
  (
    """
    FakeQuantWithMinMaxVarsPerChannel FakeQuantWithMinMaxVarsPerChannelGradient
    """,
    lambda image, gain: call(
      "FakeQuantWithMinMaxVarsPerChannel", image, -gain, gain
    ),
  ),
  (
    "LSTMBlockCell LSTMBlockCellGrad",
    lambda f, kernel: run_lstm_cell_backward(f, kernel)[:2],
  ),
  ("GRUBlockCell GRUBlockCellGrad", run_gru_cell),
]

IMAGES = [
  ("ResizeArea", lambda image: call("ResizeArea", image, [3, 5])),
  (
    "ResizeBicubic ResizeBicubicGrad",
    lambda image: call("ResizeBicubic", image, [3, 5]),
  ),
  (
    "ResizeBilinear ResizeBilinearGrad",
    lambda image: call("ResizeBilinear", image, [3, 5]),
  ),
  (
    "ResizeNearestNeighbor ResizeNearestNeighborGrad",
    lambda image: call("ResizeNearestNeighbor", image, [3, 5]),
  ),
  (
    "ScaleAndTranslate ScaleAndTranslateGrad",
    lambda image: call(
      "ScaleAndTranslate", image, [3, 5], [1.0, 2.0], [0.0, 0.0]
    ),
  ),
  *each(
    "ImageProjectiveTransformV2 ImageProjectiveTransformV3",
    lambda image, f, op: warp(op, image, tf.stop_gradient(f)),
  ),
  *each(
    "AdjustContrastv2 AdjustHue AdjustSaturation",
    lambda image, op: call(op, image, 0.3),
  ),
  *each("HSVToRGB RGBToHSV", lambda image, op: call(op, image)),
  (
    "ExtractImagePatches",
    lambda image: call("ExtractImagePatches", image, TWOS, TWOS, ONES, "VALID"),
  ),
  (
    "ExtractVolumePatches SparseTensorDenseMatMul",
    lambda volume: call(
      "ExtractVolumePatches", volume, [1, 2, 2, 2, 1], [1] * 5, "VALID"
    ),
  ),
  (
    "CropAndResize CropAndResizeGradImage CropAndResizeGradBoxes",
    lambda image, f: tf.image.crop_and_resize(image, f, rows(f), [2, 2]),
  ),
  ("", lambda image: tf.image.per_image_standardization(image)),
  ("", lambda image: tf.image.sobel_edges(image)),
  ("", lambda image: tf.image.total_variation(image)),
  ("", lambda image: tf.image.rgb_to_grayscale(tf.image.rot90(image))),
  ("", lambda image: tf.image.ssim(image, image**2, 1.0, filter_size=3)),
]

RANDOM = [
  together(
    "RandomStandardNormal RandomUniform TruncatedNormal",
    lambda x, y, op: x * call(op, tf.shape(x), x.dtype),
  ),
  together(
    "StatelessRandomNormal StatelessRandomUniform StatelessTruncatedNormal",
    lambda x, y, op: x * call(op, tf.shape(x), draw_seed(), x.dtype),
  ),
  together(
    """
    StatelessRandomNormalV2 StatelessRandomUniformV2 StatelessTruncatedNormalV2
    """,
    lambda x, y, op: x * call(op, tf.shape(x), *make_key(), 1, x.dtype),
  ),
  (
    "RandomUniformInt",
    lambda x: ints(x) + call("RandomUniformInt", tf.shape(x), 0, 5),
  ),
  (
    "StatelessRandomUniformInt",
    lambda x: (
      ints(x)
      + call("StatelessRandomUniformInt", tf.shape(x), draw_seed(), 0, 5)
    ),
  ),
  (
    "StatelessRandomUniformIntV2",
    lambda x: (
      ints(x)
      + call("StatelessRandomUniformIntV2", tf.shape(x), *make_key(), 1, 0, 5)
    ),
  ),
  ("Multinomial", lambda x: call("Multinomial", x, 2)),
  (
    "StatelessMultinomial",
    lambda x: call("StatelessMultinomial", x, 2, draw_seed()),
  ),
]


def draw_seed():
  """Returns a seed that changes, since a constant one is drawn whole."""
  return tf.random.uniform([2], maxval=1000, dtype=tf.int32)


def make_key():
  return call("StatelessRandomGetKeyCounter", draw_seed())


def gather_by_stacked_coordinates(x, label):
  """The last axis is new, so none of its columns holds only the own rows."""
  coordinates = pair_with_rows(label)
  return tf.gather_nd(x, tf.stack([coordinates, coordinates * 0], -1))


# In each of these, the op works along the axis of the examples.
MIXING = [
  *each(
    "ArgMax EuclideanNorm Prod Cumsum Cumprod", lambda q, op: call(op, q, 0)
  ),
  ("Mean", lambda x: tf.reduce_mean(ints(x, 50.0), 0)),
  ("ReverseV2", lambda q: tf.reverse(q, [0])),
  ("Roll", lambda q: tf.roll(q, 1, 0)),
  *each(
    "Softmax LogSoftmax MatrixDiag MatrixDiagPart", lambda q, op: call(op, T(q))
  ),
  ("TopKV2", lambda q: tf.nn.top_k(T(q), 2)[0]),
  ("MatrixBandPart", lambda q: tf.linalg.band_part(q, 1, 0)),
  ("MatrixSetDiag", lambda q, v: call("MatrixSetDiag", q, v)),
  ("FFT", lambda q: tf.abs(tf.signal.fft(as_complex(T(q))))),
  (
    "AdjustContrastv2",
    lambda f: call("AdjustContrastv2", f[None, ..., None], 0.3),
  ),
  ("MatMul", lambda x, y: tf.matmul(x, y, transpose_b=True)),
  ("Einsum", lambda x, y: tf.einsum("ai,bi->ab", x, y)),
  ("Sub", lambda v: v[:, None] - v[None]),
  ("Mul", lambda q: q * T(q)),
  ("Mul", lambda x, y: tf.concat([x, y], 0) * flatten(tf.stack([x, y], 1))),
  ("Reshape", lambda x: tf.reshape(x, [4, -1])),
  ("Reshape", lambda x: tf.reshape(x, [2, -1])),
  ("Split", lambda x, y: tf.split(flatten(tf.stack([x, y], 1)), 2)),
  ("SplitV", lambda x: tf.split(x, [3, -1])),
  ("Unpack", lambda x: tf.unstack(x, lib.SIZE)),
  ("ConcatV2", lambda x, w: tf.concat([x, w], 0)),
  ("Pad", lambda x: tf.pad(x, [[1, 0], [0, 0]])),
  ("MirrorPad", lambda x: tf.pad(x, [[1, 0], [0, 0]], "REFLECT")),
  ("Slice", lambda x: tf.slice(x, [1, 0], [3, 4])),
  ("StridedSlice", lambda x: x[0]),
  ("StridedSlice", lambda x: x[1:]),
  ("StridedSlice", lambda x: x[::-1]),
  ("StridedSlice", lambda x, y: tf.concat([x, y], 0)[::2]),
  ("BatchToSpaceND", lambda s: tf.batch_to_space_nd(flatten(s), [3], [[0, 0]])),
  (
    "Conv2D",
    lambda image, kernel: tf.nn.conv2d(
      T(image, [1, 0, 2, 3]), kernel, ONES, "SAME"
    ),
  ),
  (
    "FusedBatchNormV3",
    lambda image, gain: tf.nn.fused_batch_norm(image, gain, gain)[0],
  ),
  ("ReverseSequence", lambda x: tf.reverse_sequence(x, [2, 7, 4, 5], 0, 1)),
  ("GatherV2", lambda x, label: tf.gather(x, label)),
  ("GatherV2", lambda x: tf.gather(x, (rows(x) + 1) % count(x))),
  ("GatherV2", lambda s: tf.gather(flatten(s), rows(s) * 2)),
  ("GatherV2", lambda s: tf.gather(flatten(T(s, [1, 0, 2])), rows(s) * 3)),
  ("GatherNd", lambda x, ids: tf.gather_nd(x, ids)),
  (
    "GatherNd",
    lambda q, label: tf.gather_nd(q, pair_with_rows(label)[:, ::-1]),
  ),
  ("GatherNd", gather_by_stacked_coordinates),
  (
    "GatherNd",
    lambda x, label: tf.gather_nd(x, pair_with_rows(label)[..., None]),
  ),
  (
    "TensorScatterUpdate",
    lambda x, v, ids: call("TensorScatterUpdate", x, ids, v * 0),
  ),
  (
    "CropAndResize",
    lambda image, f, label: tf.image.crop_and_resize(image, f, label, [2, 2]),
  ),
  ("Unique", lambda v: list(tf.unique(ints(v)))),
  ("UniqueWithCounts", lambda v: list(tf.unique_with_counts(ints(v)))),
  ("RandomShuffle", lambda x: tf.reduce_sum(tf.random.shuffle(x), 0)),
  (
    "",
    lambda s: call(
      "UnsortedSegmentMax", s, tf.tile(rows(s)[:, None], [1, 3]), count(s)
    ),
  ),
  (
    "",
    lambda s: call(
      "UnsortedSegmentMin",
      flatten(s),
      tf.reshape(tf.tile(rows(s)[:, None], [1, 3]), [-1]),
      count(s),
    ),
  ),
]

# These keep examples apart, but TensorFlow builds them in a way that hides it.
UNPROVED = [
  # With an unknown batch size, the rows and their mask get unrelated sizes.
  ("", lambda x: tf.repeat(x, [1, 0, 2, 1], 1)),
  # With an unknown batch size, the gradient chooses a shape in a `tf.cond`.
  ("", lambda m: tf.linalg.set_diag(m, m[:, 0])),
  # The positions in the batch are stacked along another axis than the last.
  ("", lambda s, ids: tf.gather_nd(s[:, :2], ids[..., None], batch_dims=2)),
]

ONE_PASS = {
  "elementwise": ELEMENTWISE,
  "along_other_axes": ALONG_OTHER_AXES,
  "linear_algebra": LINEAR_ALGEBRA,
  "shapes": SHAPES,
  "indices": INDICES,
  "networks": NETWORKS,
  "images": IMAGES,
}

UNTESTED = {
  "It is kept only as a declaration, and tested as one.": "IdentityN",
  "They run only on a GPU.": """
    CudnnRNN CudnnRNNV2 CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV2
    CudnnRNNBackpropV3
  """,
  "They occur only in control flow, which has tests of its own.": """
    FakeParam RefIdentity
  """,
}


def both_sizes(test):
  cases = [("static_size", True), ("unknown_size", False)]
  return parameterized.named_parameters(cases)(test)


class RulesTest(lib.TestCase, parameterized.TestCase):
  @parameterized.product(name=list(ONE_PASS), is_static=[True, False])
  def test_ops_that_keep_examples_apart(self, name, is_static):
    self.assertSplits(ONE_PASS[name], is_static)

  @both_sizes
  def test_reductions_over_the_examples(self, is_static):
    self.assertSplits(OVER_THE_EXAMPLES, is_static, passes=3)

  @both_sizes
  def test_random_ops(self, is_static):
    self.assertSplits(RANDOM, is_static, is_random=True)

  @both_sizes
  def test_ops_that_mix_examples(self, is_static):
    self.assertRunsWhole(MIXING + UNPROVED, is_static)

  @both_sizes
  def test_the_gradient_of_a_slice_under_xla(self, is_static):
    if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 15):
      self.skipTest("This TensorFlow may have no kernel for XLA's own op.")
    xla = importlib.import_module("tensorflow.compiler.tf2xla.ops.gen_xla_ops")

    def update(x, part):
      whole, part = tf.stop_gradient(x), tf.stop_gradient(2 * part)
      return x * xla.xla_dynamic_update_slice(whole, part, [1, 1])

    self.assertSplits([("", lambda x: update(x, x[:, :2]))], is_static)
    self.assertRunsWhole([("", lambda x: update(x, x[:2]))], is_static)

  def test_each_rule_has_a_case(self):
    # Control flow, containers and declarations have tests of their own.
    elsewhere = {prover.control_rules.__name__, prover.container_rules.__name__}
    missing = {
      op_type
      for op_type, rule in rules.RULES.items()
      if rule.__module__ not in elsewhere and hasattr(raw, op_type)
    }
    missing -= lib.list_types(
      *ONE_PASS.values(), OVER_THE_EXAMPLES, RANDOM, MIXING
    )
    self.assertEqual(missing - set(" ".join(UNTESTED.values()).split()), set())


if __name__ == "__main__":
  tf.test.main()
