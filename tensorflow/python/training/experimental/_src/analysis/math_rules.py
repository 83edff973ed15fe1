"""Rules for elementwise ops, reductions, products and linear algebra."""

from typing import Any, FrozenSet, List, Optional, Sequence

import numpy as np
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.framework import tensor_util

from ..graph import op_types
from . import dims, facts, rules
from .dims import Dim
from .facts import Pointer, require
from .program import Node
from .rules import Call, rule
from .steps import Form


@rule("""
  Abs Acos Acosh AdjustHue AdjustSaturation Angle ApproximateEqual Asin Asinh
  AsString Atan Atan2 Atanh BesselI0 BesselI0e BesselI1 BesselI1e Betainc
  BitwiseAnd BitwiseOr BitwiseXor Bucketize Ceil ClipByValue Complex ComplexAbs
  Conj Cos Cosh Digamma Div DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1
  FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient Floor FloorDiv
  FloorMod Greater GreaterEqual Igamma Igammac IgammaGradA Imag Inv Invert
  InvGrad IsFinite IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Less LessEqual
  Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod MulNoNan
  Ndtri Neg NextAfter NotEqual Polygamma Pow RandomGammaGrad Real RealDiv
  Reciprocal ReciprocalGrad RegexReplace Relu Relu6 Relu6Grad ReluGrad
  RightShift Rint Round Rsqrt RsqrtGrad Selu SeluGrad Sigmoid SigmoidGrad Sign
  Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square
  SquaredDifference StaticRegexFullMatch StaticRegexReplace StringJoin
  StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast
  StringToHashBucketStrong StringToNumber StringUpper Sub Substr Tan Tanh
  TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy Zeta
""")
def elementwise(call: Call) -> None:
  labels = rules.right_aligned(call, range(len(call.inputs)))
  # These two change colors, which are along the last axis.
  along = [-1] if call.node.type.startswith("Adjust") else []
  call.connect(labels, [rules.longest(labels)], along=along, broadcasts=True)


@rule("Cast")
def _cast(call: Call) -> None:
  call.update(is_zero=call.inputs[0].is_zero)
  elementwise(call)
  if call.node.outputs[0].dtype.name in ("int32", "int64"):
    call.update(pointer=call.pointer(0))


@rule("Add AddV2 AddN")
def _add(call: Call) -> None:
  """Also adds the lists of a loop's gradients, and the flows of v1's."""
  if any(x.contents is not None or x.container for x in call.inputs):
    total = next(
      x for x in call.inputs if x.contents is not None or x.container
    )
    for i, fact in enumerate(call.inputs):
      call.take_as_it_is(i)
      if total.contents is not None:
        total = facts.join(total, fact)
    call.outputs[0] = total
    return
  call.update(is_zero=all(x.is_zero for x in call.inputs))
  elementwise(call)
  _shift_broadcast_axes(call)
  pointers = list(filter(None, map(call.pointer, range(len(call.inputs)))))
  # Whatever is added must stay within the example, which is checked in the run.
  if len(pointers) == 1 and pointers[0].stride != dims.ONE:
    if pointers[0].column is None:
      call.update(pointer=pointers[0]._replace(is_proved=False))


def _shift_broadcast_axes(call: Call) -> None:
  """The gradient of `einsum` adds the position of "..." to the axes it sums."""
  if len(call.inputs) != 2:
    return
  for axes, other in call.inputs, call.inputs[::-1]:
    if axes.broadcast_axes and other.shape == () and other.items:
      start = dims.as_int(other.items[0])
      if start is not None and start >= 0:
        shifted = [frozenset(start + a for a in x) for x in axes.broadcast_axes]
        call.update(broadcast_axes=tuple(shifted))


@rule("Mul")
def _multiply(call: Call) -> None:
  elementwise(call)
  for i in range(2):
    pointer = call.pointer(i)
    if pointer and pointer.column is None:
      stride = dims.multiply(pointer.stride, _find_only_item(call, 1 - i))
      if stride is not None:
        call.update(pointer=Pointer(pointer.batch, stride, pointer.is_proved))


def _find_only_item(call: Call, index: int) -> Optional[Dim]:
  """Returns the integer that fills an input, such as the ones of `meshgrid`."""
  items = set(call.inputs[index].items or ())
  if not items:
    tensor = call.node.op.inputs[index]
    tensor = tensor.op.inputs[1] if tensor.op.type == "Fill" else tensor
    if tensor.op.type in op_types.CONSTANT:
      numbers = np.unique(tensor_util.constant_value(tensor))
      items = {Dim(int(x)) for x in numbers[:2]}
  return items.pop() if len(items) == 1 else None


@rule("Select")
def _select(call: Call) -> None:
  labels = call.axes(1)
  call.connect([labels[: call.rank(0)], labels, labels], [labels])


@rule("SelectV2")
def _select_with_broadcasting(call: Call) -> None:
  """Keras's `take` chooses between a position and that position plus a size."""
  elementwise(call)
  a, b = call.pointer(1), call.pointer(2)
  if a and b and a._replace(is_proved=b.is_proved) == b:
    call.update(pointer=a._replace(is_proved=a.is_proved and b.is_proved))


@rule("ZerosLike OnesLike")
def _fill_like(call: Call) -> None:
  fact, is_zero = call.inputs[0], call.node.type == "ZerosLike"
  if fact.contents is not None or fact.container or fact.is_opaque:
    call.take_as_it_is(0)
    call.outputs[0] = fact
    return
  call.update(shape=call.shape(0), is_zero=is_zero)
  if not call.context.is_inner:
    call.step.form = Form.FILL
    if fact.layout:
      call.give(fact.layout)
      call.update(guess=fact.guess)
  elif fact.partial:
    call.take_part(0)
  else:
    elementwise(call)


# Reductions.

_COMBINATIONS = {
  "Sum": facts.SUM,
  "Mean": facts.SUM,  # Each part is multiplied by its share of the batch.
  "Max": facts.MAX,
  "Min": facts.MIN,
  "All": facts.ALL,
  "Any": facts.ANY,
}


@rule("All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod ReduceJoin Sum")
def _reduce(call: Call) -> None:
  op_type, labels = call.node.type, call.axes(0)
  keeps_axes = not op_type.startswith("Arg") and call.attr("keep_dims")
  broadcast_axes = call.inputs[1].broadcast_axes
  unsure: FrozenSet[int] = frozenset()
  if broadcast_axes is None:
    reduced = frozenset(x % max(len(labels), 1) for x in call.ints(1))
  else:
    reduced, unsure = broadcast_axes
    if not keeps_axes:
      # The rank would be unknown, but a reshape follows in any case.
      readers = call.node.op.outputs[0].consumers()
      require(readers and all(x.type == "Reshape" for x in readers))
      call.step.attrs["keep_dims"] = attr_value_pb2.AttrValue(b=True)
      keeps_axes = True
  output: List[Any] = [None if x in unsure else x for x in labels]
  output = ["kept" if x in reduced else x for x in output]
  combine = _COMBINATIONS.get(op_type)
  if op_type == "Mean" and not call.node.outputs[0].dtype.is_floating:
    combine = None
  call.connect(
    [labels],
    [output if keeps_axes else [x for x in output if x != "kept"]],
    along=unsure,
    known={"kept": dims.ONE},
    combine=combine,
  )


@rule("L2Loss")
def _sum_squares(call: Call) -> None:
  call.connect([call.axes(0)], [[]], combine=facts.SUM)


@rule("Cumprod Cumsum CumulativeLogsumexp ReverseV2 Roll")
def _along_listed_axes(call: Call) -> None:
  labels = call.axes(0)
  along = [x % len(labels) for x in call.ints(-1)]
  call.connect([labels], [labels], along=along)


@rule("Bincount")
def _count_values(call: Call) -> None:
  has_weights = call.shape(2) != (dims.ZERO,)
  call.connect(
    [call.axes(0), None, call.axes(0) if has_weights else None],
    [["bins"]],
    sizes={1: ["bins"]},
    combine=facts.SUM,
  )


@rule("DenseBincount")
def _count_values_in_rows(call: Call) -> None:
  labels, is_binary = call.axes(0), call.attr("binary_output")
  call.connect(
    [labels, None, labels if call.shape(2) != (dims.ZERO,) else None],
    [[*labels[:-1], "bins"]],
    sizes={1: ["bins"]},
    combine=facts.MAX if is_binary else facts.SUM,
  )


# Products.


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(call: Call) -> None:
  is_plain = call.node.type == "MatMul"
  flags = ["transpose_a", "transpose_b"] if is_plain else ["adj_x", "adj_y"]
  leading = [x[:-2] for x in rules.right_aligned(call, [0, 1])]
  pairs = [["rows", "summed"], ["summed", "columns"]]
  call.connect(
    [
      [*labels, *(pair[::-1] if call.attr(flag) else pair)]
      for labels, pair, flag in zip(leading, pairs, flags)
    ],
    [[*rules.longest(leading), "rows", "columns"]],
    combine=facts.SUM,
    broadcasts=not is_plain,
  )


@rule("SparseTensorDenseMatMul")
def _multiply_by_sparse_matrix(call: Call) -> None:
  """Only the dense matrix may hold examples, and only in its columns."""
  dense = ["columns", None] if call.attr("adjoint_b") else [None, "columns"]
  call.connect([None, None, None, dense], [[None, "columns"]])


@rule("Einsum")
def _einsum(call: Call) -> None:
  def spell(term: str, num_hidden: int) -> List[Any]:
    before, _, after = term.partition("...")
    return [*before, *range(-num_hidden * ("..." in term), 0), *after]

  left, right = call.attr("equation").decode().split("->")
  terms = left.split(",")
  counts = [
    call.rank(i) - len(x.replace("...", "")) for i, x in enumerate(terms)
  ]
  call.connect(
    list(map(spell, terms, counts)),
    [spell(right, max(counts))],
    combine=facts.SUM,
    broadcasts="..." in left,
  )


# Ops on the last axes. Like NumPy's generalized ufuncs, they are declared by
# the labels of those axes. "_" is an axis of any size, and "-" an argument.

_SIGNATURES = {
  "Softmax LogSoftmax RGBToHSV HSVToRGB FFT IFFT": "a->a",
  "RFFT IRFFT": "a,-->_",
  "FFT2D IFFT2D Cholesky MatrixInverse MatrixSquareRoot": "ab->ab",
  "RFFT2D IRFFT2D": "ab,-->__",
  "FFT3D IFFT3D": "abc->abc",
  "RFFT3D IRFFT3D": "abc,-->___",
  "Qr": "ab->__,__",
  "AdjustContrastv2": "abc,-->abc",
  "TopKV2": "a,-->k,k",
  "NthElement": "a,-->",
  "Cross": "a,a->a",
  "LowerBound UpperBound": "a,b->b",
  "MatrixBandPart": "ab,-,-->ab",
  "MatrixDeterminant": "ab->",
  "LogMatrixDeterminant": "ab->,",
  "MatrixSolve MatrixTriangularSolve": "ab,ac->ac",
  "SoftmaxCrossEntropyWithLogits": "a,a->,a",
  "SparseSoftmaxCrossEntropyWithLogits": "a,->,a",
  "InTopKV2": "a,,-->",
}


def _register_signature(names: str, signature: str) -> None:
  inputs, outputs = (x.split(",") for x in signature.rsplit("->", 1))

  def apply_to_last_axes(call: Call) -> None:
    leading = [
      None if core == "-" else list(range(len(core) - call.rank(i), 0))
      for i, core in enumerate(inputs)
    ]
    call.connect(
      [None if x is None else [*x, *core] for x, core in zip(leading, inputs)],
      [
        [*rules.longest(leading), *(None if x == "_" else x for x in core)]
        for core in outputs
      ],
      along=set("abc"),
      known={"k": call.sizes(1)[0]} if "k" in outputs else None,
      broadcasts=True,
    )

  rule(names)(apply_to_last_axes)


for _names, _signature in _SIGNATURES.items():
  _register_signature(_names, _signature)


@rule("SelfAdjointEigV2 Svd")
def _decompose(call: Call) -> None:
  """Vectors that are not asked for are dummies, with no axis of examples."""
  leading = call.axes(0)[:-2]
  has_vectors = call.attr(
    "compute_uv" if call.node.type == "Svd" else "compute_v"
  )
  vectors = [*leading, None, None] if has_vectors else None
  call.connect(
    [[*leading, None, None]],
    [[*leading, None], *[vectors] * (len(call.outputs) - 1)],
  )


@rule("MatrixDiag MatrixDiagV2 MatrixDiagV3")
def _make_diagonal(call: Call) -> None:
  require(len(call.inputs) == 1 or len(call.items(1)) == 1)
  leading = call.axes(0)[:-1]
  call.connect([[*leading, None]], [[*leading, None, None]])


@rule("MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3")
def _take_diagonal(call: Call) -> None:
  require(len(call.inputs) == 1 or len(call.items(1)) == 1)
  leading, (rows, columns) = call.axes(0)[:-2], call.shape(0)[-2:]
  is_main = len(call.inputs) == 1 or call.items(1) == (dims.ZERO,)
  length = rows if rows == columns and is_main else None
  call.connect(
    [[*leading, None, None]], [[*leading, "length"]], known={"length": length}
  )


@rule("MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3")
def _set_diagonal(call: Call) -> None:
  require(call.rank(1) == call.rank(0) - 1)
  labels = call.axes(0)
  call.connect([labels, [*labels[:-2], None]], [labels], along=labels[-2:])


# Linear ops, through which a sum over micro-batches may be put off.


def find_summed_inputs(node: Node, inputs: Sequence[facts.Fact]) -> List[int]:
  """Returns the inputs whose parts an op may take, to give a part of a sum."""
  op_type = node.type
  sums = [i for i, x in enumerate(inputs) if x.partial == facts.SUM]
  if len({inputs[i].owner for i in sums}) != 1:
    return []
  if op_type in op_types.ADDITIVE:
    terms = inputs[:-1] if op_type == "ConcatV2" else inputs
    is_linear = all(x.partial == facts.SUM or x.is_zero for x in terms)
  elif op_type == "RealDiv":
    is_linear = sums == [0]
  else:
    is_linear = op_type in op_types.MULTILINEAR and len(sums) == 1
  is_float = all(x.dtype.is_floating for x in node.outputs) and all(
    node.inputs[i].dtype.is_floating for i in sums
  )
  return sums if is_linear and is_float else []
