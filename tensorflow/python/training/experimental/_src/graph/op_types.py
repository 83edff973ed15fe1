"""The families of op types that the library needs to tell apart.

Every table of op types is here, apart from those of the analyses' rules. The
sets hold values of `Operation.type` (or `NodeDef.op`), and the functions take
such a value.
"""

import re
from typing import FrozenSet, List

from tensorflow.python.ops import (
  gen_array_ops,
  gen_bitwise_ops,
  gen_image_ops,
  gen_linalg_ops,
  gen_list_ops,
  gen_manip_ops,
  gen_math_ops,
  gen_nn_ops,
  gen_set_ops,
  gen_sparse_ops,
  gen_spectral_ops,
  gen_string_ops,
)


def _types(names: str) -> FrozenSet[str]:
  return frozenset(names.split())


# Control flow.

# Control flow v1 is built of these ops. A "Ref" op takes a reference variable.
ENTER = _types("Enter RefEnter")
EXIT = _types("Exit RefExit")
SWITCH = _types("Switch RefSwitch")
MERGE = _types("Merge RefMerge")
# The back edge of a v1 loop, which makes the graph cyclic.
NEXT_ITERATION = _types("NextIteration RefNextIteration")
V1_CONTROL_FLOW = ENTER | EXIT | SWITCH | MERGE | NEXT_ITERATION
# These bring a tensor into a v1 loop or branch.
ENTER_OR_SWITCH = ENTER | SWITCH

# Control flow v2 and `tf.function` keep their ops in functions.
IF = _types("If StatelessIf")
WHILE = _types("While StatelessWhile")
CALL = _types("PartitionedCall StatefulPartitionedCall")
CASE = _types("Case StatelessCase")
RUNS_FUNCTION = IF | WHILE | CALL | CASE
# A branch hands its activations to its gradient in Optionals.
MAKES_OPTIONAL = _types("OptionalFromValue OptionalNone")
MAKES_LIST_FOR_MAP = _types("TensorListFromTensor TensorListReserve")
MAKES_V1_CONTAINER = _types("StackV2 TensorArrayGradV3 TensorArrayV3")
DESCRIBES_LIST = _types(
  "OptionalHasValue TensorListElementShape TensorListLength"
)
# An iterator wraps ragged and sparse tensors in variants, as a strategy does.
UNWRAPS_VARIANT = IF | _types(
  "DeserializeSparse OptionalGetValue RaggedTensorFromVariant"
)
INDEXES_LIST = _types("TensorListGetItem TensorListSetItem")
# These ops only order other ops, or decide whether they run.
CONTROL_ONLY = _types("ControlTrigger LoopCond NoOp")
# The outputs of these ops are the results of a loop, of either version.
LOOP_RESULT = EXIT | WHILE
# The outputs of these ops may come from one of several branches.
BRANCH_RESULT = MERGE | IF | CALL


# Ops that pass an input on.

IDENTITY = _types("Identity RefIdentity")
# The output has the values and the memory of the first input.
VIEW = IDENTITY | _types(
  "EnsureShape ExpandDims PreventGradient Reshape Squeeze StopGradient"
)
# A variable's handle goes through these on its way into a branch or a loop.
FORWARDS_HANDLE = IDENTITY | ENTER_OR_SWITCH
# The only output is the first input, with its shape.
FORWARDS_FIRST_INPUT = (IDENTITY | ENTER | EXIT | NEXT_ITERATION) | _types(
  "LoopCond PlaceholderWithDefault Snapshot StopGradient"
)
# Each output has the memory of the input with the same index.
FORWARDS_EACH_INPUT = WHILE | _types("IdentityN")
# The outputs have the memory of the first input, perhaps with other values.
ALIASES_FIRST_INPUT = (
  VIEW
  | V1_CONTROL_FLOW
  | _types("Bitcast InplaceAdd InplaceSub InplaceUpdate PlaceholderWithDefault")
)
# The outputs hold only values that the inputs hold.
MOVES_VALUES = VIEW | _types("Cast ConcatV2 IdentityN")
# These ops hand their inputs to a function or a caller, and compute nothing.
HANDS_OVER = IDENTITY | IF | FORWARDS_EACH_INPUT | _types("_Retval")
_MAY_ALIAS = (RUNS_FUNCTION - CALL) | _types(
  "BroadcastTo Cast IdentityN Pack Slice Split SplitV StridedSlice Sum Tile "
  "Unpack _Arg _Recv _Retval"
)


def may_alias_without_writing(op_type: str) -> bool:
  """Whether an output that shares an input's memory has left it unchanged."""
  return (
    op_type in ALIASES_FIRST_INPUT
    or op_type in _MAY_ALIAS
    or op_type.startswith(("Stack", "TensorArray", "TensorList"))
  )


def may_overwrite_input(op_type: str) -> bool:
  """Whether the kernel may put its output into the memory of an input."""
  return not re.search(
    "MatMul|Conv|Einsum|Transpose|Concat|Gather|Segment|Tile|Pad|Cast|Like",
    op_type,
  )


# Shapes.

SHAPE_OPS = _types("Rank Shape ShapeN Size")
# The outputs of these ops do not depend on the values of the input.
READS_ONLY_SHAPE = SHAPE_OPS | _types("OnesLike VariableShape ZerosLike")


# Variables, constants and inputs.

# The op that owns a resource variable or a reference variable.
VARIABLE = _types("VarHandleOp Variable VariableV2")
CONSTANT = _types("Const HostConst")
# These ops take a variable, and leave it unchanged.
READS_VARIABLE = _types(
  "IsVariableInitialized ReadVariableOp ResourceGather ResourceGatherNd "
  "VarIsInitializedOp VariableShape"
)
# These ops give the state of a random generator. The second also advances it.
READS_SEED = _types("ReadVariableOp RngReadAndSkip")
READS_TABLE = _types("LookupTableFindV2 LookupTableSizeV2")
# These ops may take any resource, and leave it as it is.
KEEPS_RESOURCE = (
  READS_VARIABLE
  | READS_TABLE
  | _types(
    "Identity IdentityN LookupTableExportV2 MutexLock OptionalFromValue "
    "ZerosLike"
  )
)
RUNS_STATEFUL_PYTHON = _types("EagerPyFunc PyFunc")
# A run may be given a value for the output of these ops.
FEEDABLE = _types("Placeholder PlaceholderWithDefault")
# These ops are stateful only so that a function does not prune them.
CHECKS = _types("Assert CheckNumerics CheckNumericsV2")
# An embedding lookup is one of these ops.
GATHERS_ROWS = _types("GatherV2 ResourceGather")
GATHERS = _types("GatherNd GatherV2")
ASSIGN = _types("Assign AssignVariableOp")
ASSIGN_ADD = _types("AssignAdd AssignAddVariableOp")
ASSIGN_IN_PLACE = ASSIGN_ADD | _types("AssignSub AssignSubVariableOp")
# The outputs of these ops exist before a run begins, and after it ends.
PERSISTENT_OUTPUT = CONSTANT | VARIABLE | _types("Placeholder ReadVariableOp")
# These ops allocate nothing. Those of control flow must also never be delayed.
ALLOCATES_NOTHING = (
  CONSTANT | IDENTITY | V1_CONTROL_FLOW | _types("IdentityN Placeholder")
)
# Two builds of one function may differ in these ops, because one stands in a
# loop or is the first to use a variable.
GRAPH_PLUMBING = PERSISTENT_OUTPUT | FORWARDS_HANDLE | _types("Cast")


def takes_variable_handle(op_type: str) -> bool:
  """Whether the op's resource is a variable, and not a table or an iterator."""
  return op_type.startswith(("Assign", "Resource", "Rng", "Stateful"))


def takes_only_indexed_rows(op_type: str) -> bool:
  """Whether the op uses its first input only at the rows of its `indices`."""
  pattern = "(Resource)?(SparseApply.*|Scatter(Add|Div|Max|Min|Mul|Sub|Update))"
  return op_type == "ResourceGather" or bool(re.fullmatch(pattern, op_type))


def writes_part_of_variable(op_type: str) -> bool:
  """Whether the op changes some items of its first input, by its last."""
  return bool(
    re.fullmatch(
      "(Resource)?(Scatter(Nd)?(Add|Div|Max|Min|Mul|Sub|Update)"
      "|StridedSliceAssign)",
      op_type,
    )
  )


def overwrites(op_type: str) -> bool:
  """Whether a write ignores the old values of the items that it changes."""
  return op_type in ASSIGN or op_type.endswith(("Assign", "Update"))


def applies_update(op_type: str) -> bool:
  """Whether the op is an optimizer's fused update of its first input."""
  return bool(re.match("(Resource)?(Sparse)?Apply", op_type))


def consumes_input(op_type: str) -> bool:
  """Whether running the op takes an element from an input pipeline."""
  return bool(re.search("Iterator|QueueDequeue|Unstage|ReaderRead", op_type))


def starts_batch(op_type: str) -> bool:
  """Whether the op's outputs are the features that a model is given."""
  is_parser = op_type.startswith(("DecodeCSV", "ParseExample", "ParseSequence"))
  return is_parser or consumes_input(op_type)


def prints_or_logs(op_type: str) -> bool:
  return op_type in ("PrintV2", "WriteFile")


def waits_for_other_replicas(op_type: str) -> bool:
  return bool(re.search("Collective|Horovod|Nccl", op_type))


def is_mutable_table(op_type: str) -> bool:
  return bool(re.search(r"Mutable\w*HashTable|TFRA", op_type))


def uses_v1_container(op_type: str) -> bool:
  """Whether the op is one of a v1 loop's TensorArrays or stacks."""
  return op_type.startswith(("Stack", "TensorArray"))


def uses_v2_container(op_type: str) -> bool:
  return op_type.startswith(("EmptyTensorList", "Optional", "TensorList"))


def find_stored_inputs(op_type: str, num_inputs: int) -> List[int]:
  """Returns the inputs of a container's op that hold the container's items."""
  if uses_v1_container(op_type):
    if op_type == "StackPushV2":
      return [1]
    is_write = re.search("Scatter|Write", op_type)
    return [2] if is_write else [1] * ("Split" in op_type)
  if op_type in ("EmptyTensorList", "TensorListReserve"):
    return []
  if op_type in MAKES_OPTIONAL:
    return list(range(num_inputs))
  if op_type == "TensorListSetItem":
    return [0, 2]
  return [0, 1] if re.search("PushBack|IntoExisting", op_type) else [0]


def stores_in_tensor_list(op_type: str) -> bool:
  return bool(re.match("Tensor(Array|List)(PushBack|SetItem|Write)", op_type))


def joins_tensor_list(op_type: str) -> bool:
  return bool(re.match("Tensor(Array|List)(Concat|Gather|Stack)", op_type))


# Random numbers.


def is_random(op_type: str) -> bool:
  """Whether the op draws random numbers of any kind, with or without state."""
  return bool(
    re.search(
      "Random(?!Get|GammaGrad)|TruncatedNormal|Sampler|Multinomial|Shuffle"
      "|SampleDistorted|Stateful(?!Partitioned)",
      op_type,
    )
  )


def is_random_float(op_type: str) -> bool:
  """Whether the op fills a shape with uniform or normal floats."""
  return bool(
    re.fullmatch(
      "(Stateless)?(Random(Uniform|Normal|StandardNormal)|TruncatedNormal)"
      "(V2)?",
      op_type,
    )
  )


def find_seed_inputs(op_type: str) -> List[int]:
  """Returns the indices of a stateless random op's seed, or key and counter."""
  if op_type == "StatelessMultinomial":
    return [2]
  return [1, 2] if re.search("(Normal|Uniform|Int)V2$", op_type) else [1]


# Every version of TensorFlow can draw these ops' numbers from a given seed.
HAS_STATELESS_FORM = _types(
  "Multinomial RandomShuffle RandomStandardNormal RandomUniform "
  "RandomUniformInt TruncatedNormal"
)


# Arithmetic.

ADD_OR_SUBTRACT = _types("Add AddN AddV2 Sub")
PRODUCT = _types("MatMul Mul")
# These ops take any number of tensors, and make one of them.
JOINS_TENSORS = _types("AddN ConcatV2 Pack")
# Elementwise ops that cost about as much as reading their inputs.
CHEAP_ELEMENTWISE = _types("Add AddV2 Cast Mul RealDiv Select SelectV2 Sub")
# These ops are linear in all their float inputs together.
ADDITIVE = ADD_OR_SUBTRACT | _types("ConcatV2 Pack")
# These ops are linear in any one float input, if the others are held fixed.
MULTILINEAR = (VIEW | PRODUCT) | _types(
  "BatchMatMul BatchMatMulV2 BiasAddGrad BroadcastTo Cast Einsum Neg Pad Slice "
  "StridedSlice StridedSliceGrad Sum Tile Transpose UnsortedSegmentSum"
)
# These ops add rows into a tensor of zeros.
SCATTERS_ROWS = _types("ScatterNd UnsortedSegmentSum")
# The outputs of these ops collect rows of all examples, as sparse gradients do.
COLLECTS_ROWS = _types("ConcatV2 Unique")
# These ops run on a whole batch, and yet treat each example by itself.
RUNS_WHOLE_ROW_BY_ROW = _types("LookupTableFindV2 Where")
# These ops take the axis along which they cut as an input.
CUTS_ALONG_AXIS = _types("GatherV2 Split SplitV")
BROADCASTS = _types("BroadcastTo Tile")
SCALES = _types("Mul RealDiv")
MAKES_ZEROS = _types("Const Fill ZerosLike")
SLICES = _types("Slice StridedSlice StridedSliceGrad")
COMBINES_INTEGERS = ADD_OR_SUBTRACT | _types(
  "Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual Mul NotEqual"
)
# A loss goes through these ops from a division to its scalar.
REDUCES_LOSS = (VIEW | SCALES) | _types("Cast Mean Neg Select SelectV2 Sum")
# With 0 as their second input, these ops tell which items of a mask are set.
TESTS_FOR_NONZERO = _types("Greater NotEqual")
COMPARES_OR_DIVIDES = _types("GreaterEqual RealDiv")
# A moving average of a variable is made of these ops.
BLENDS = (IDENTITY | ADD_OR_SUBTRACT | SCALES) | _types("Cast ReadVariableOp")
# With one input that varies, the sum of the output is in proportion to its sum.
KEEPS_SUM_IN_PROPORTION = (VIEW | BROADCASTS | SCALES) | _types(
  "Mean Sum Transpose"
)
# Ops that are typical of clipping and normalizing, and are not linear.
NONLINEAR = _types(
  "Abs ClipByValue EuclideanNorm Greater GreaterEqual L2Loss Less LessEqual "
  "Log Maximum Minimum Pow Rsqrt Sign Sqrt Square Tanh"
)
FUSED_BATCH_NORM = _types("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
# oneDNN may fuse these ops with the op that reads their output.
FUSES_WITH_READER = _types("Conv2D Pad")
# A mixed precision rewrite does not spread a half type across these ops.
STOPS_PRECISION_REWRITE = _types("Cast ReadVariableOp")
# These ops run code that XLA has compiled.
RUNS_XLA = _types("XlaLaunch XlaLaunchV2 _XlaRun")

_STOCK_ARITHMETIC = frozenset(
  name
  for module in (
    gen_array_ops,
    gen_image_ops,
    gen_linalg_ops,
    gen_manip_ops,
    gen_math_ops,
    gen_nn_ops,
    gen_spectral_ops,
  )
  for name in vars(module)
)
# These are fed, are random, write in place or report, although TensorFlow does
# not mark them as stateful.
_IMPURE_PREFIXES = (
  "CheckNumerics",
  "Debug",
  "ExtractGlimpse",
  "Fractional",
  "Inplace",
  "Placeholder",
)


def is_pure_arithmetic(op_type: str) -> bool:
  """Whether the op is TensorFlow's own, and a function of its inputs alone.

  The caller must still check that the op is not marked as stateful. That mark
  is not enough by itself: a custom op without it may communicate, and a
  function call may hide anything.
  """
  return op_type in _STOCK_ARITHMETIC and not op_type.startswith(
    _IMPURE_PREFIXES
  )


_OTHER_STOCK_FUNCTIONS = frozenset(
  name
  for module in (
    gen_bitwise_ops,
    gen_list_ops,
    gen_set_ops,
    gen_sparse_ops,
    gen_string_ops,
  )
  for name in vars(module)
)


def is_pure_function(op_type: str) -> bool:
  """Like `is_pure_arithmetic`, but also for strings, lists and seeded draws."""
  return (
    is_pure_arithmetic(op_type)
    or op_type in _OTHER_STOCK_FUNCTIONS
    or op_type.endswith(("DynamicPartition", "DynamicStitch"))
    or op_type in V1_CONTROL_FLOW
    or op_type in CONTROL_ONLY
    or op_type.startswith(("Optional", "Stateless", "FakeParam"))
  )


def is_matmul_or_convolution(op_type: str) -> bool:
  return bool(re.search("MatMul|Conv|Einsum", op_type))


def slides_window(op_type: str) -> bool:
  """Whether the op works along axes of space or time, and never of examples."""
  return bool(re.search("Conv|Pool|Resize|Dilation|CudnnRNN", op_type))


def may_only_move_rows(op_type: str) -> bool:
  """Whether the op may work along the examples' axis, and yet not mix them."""
  return op_type in V1_CONTROL_FLOW or bool(
    re.search(
      "Gather|Scatter|Split|^Slice|Pad|Reshape|Squeeze|Unpack|CropAndResize"
      "|^Stack|Tensor(Array|List)|Where|Lookup|Dynamic(Stitch|Partition)",
      op_type,
    )
  )


def is_softmax_loss(op_type: str) -> bool:
  return op_type.endswith(("SoftmaxCrossEntropyWithLogits", "LogSoftmax"))
