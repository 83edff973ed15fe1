"""Lists the activations of a forward pass, and estimates their sizes.

The result is the model of memory that `plan.py` works on. It comes from static
shapes alone, with a guess for each dimension that is unknown until the run.
"""

from typing import Dict, List, Optional, Sequence, Set

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import control_flow_util

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..graph import op_types, tensor_sizes, variable_access
from . import conds, masks
from . import passes as passes_lib

# The guesses for an unknown first dimension, and for any other. A plan for long
# sequences is nearly right for short ones too.
ASSUMED_BATCH_SIZE = 32
ASSUMED_LENGTH = 512
# A tensor this many times smaller than its input is not worth recomputing.
_NEGLIGIBLE_RATIO = 32


class Activation:
  """A buffer of the forward pass, which a tensor shares with its views.

  Attributes:
    tensor: The tensor that owns the buffer.
    position: The index of the tensor's op in the forward pass.
    num_elements: The number of elements, which may be a guess.
    num_bytes: The size of the buffer. It is 0 for a weight, a constant or a fed
      value, which takes memory whether or not the backward pass needs it.
    size_is_guess: Whether the static shape leaves `num_bytes` open.
    consumers: The activations that are computed from this one.
    is_saved: Whether the backward pass reads the buffer.
    must_keep: Whether the buffer has to stay in memory, if it is needed at all.
    compact_form: A smaller activation that is kept in this one's place, and
      from which it is restored. For a mask, that is its packed bits. For an
      output of an `If`, it is the values inside that cannot be recomputed.
  """

  def __init__(self, tensor: Tensor, position: int, num_elements: float):
    self.tensor = tensor
    self.position = position
    self.num_elements = num_elements
    self.num_bytes = 0
    self.size_is_guess = False
    self.consumers: List[Activation] = []
    self.is_saved = False
    self.must_keep = False
    self.compact_form: Optional[Activation] = None


# Maps the name of each forward tensor to its buffer, in forward order.
ActivationMap = Dict[str, Activation]


def in_order(by_name: ActivationMap) -> List[Activation]:
  """Lists each activation once, after its compact form if it has one."""
  listed = (x for y in by_name.values() for x in (y.compact_form, y))
  return list(dict.fromkeys(x for x in listed if x is not None))


def find_activations(
  passes: passes_lib.Passes, skip_false_branches: bool
) -> ActivationMap:
  """Finds the buffer of every tensor of the forward pass.

  Args:
    passes: The analyzed graph.
    skip_false_branches: Whether tensors in the false branch of a `cond` count
      as empty. The usual predicate is a training flag, which is true.
  """
  by_name: ActivationMap = {}
  persistent_ops: Set[Operation] = set()
  for position, op in enumerate(passes.forward):
    inputs = [x for x in op.inputs if x.name in by_name]  # Not a back edge.
    sources = [by_name[x.name] for x in inputs]
    is_view = op.type in op_types.VIEW or op.type in op_types.ENTER_OR_SWITCH
    if (
      op.type in op_types.PERSISTENT_OUTPUT
      or (is_view and op.inputs[0].op in persistent_ops)
      or any(map(variable_access.is_reference, op.outputs))
    ):
      persistent_ops.add(op)
    if is_view and op in passes.recomputable:
      by_name.update((tensor.name, sources[0]) for tensor in op.outputs)
      continue

    costs_nothing = op in persistent_ops or (
      skip_false_branches and _is_in_false_branch(op, passes)
    )
    outputs = []
    for tensor in op.outputs:
      if is_view and not tensor.shape.is_fully_defined():
        num_elements = sources[0].num_elements
      else:
        num_elements = _estimate_elements(tensor, inputs, sources)
      output = Activation(tensor, position, num_elements)
      if not (costs_nothing or _is_reserve_space(tensor)):
        output.num_bytes = _estimate_bytes(tensor, num_elements)
        output.size_is_guess = not _has_static_size(tensor, passes)
      output.must_keep = not (
        op in passes.recomputable and tensor.dtype.is_floating
      )
      by_name[tensor.name] = output
      outputs.append(output)
    if op in passes.recomputable and tf_graphs.is_if(op):
      _measure_if_outputs(op, outputs, sources)
    for output in outputs:
      _link_to_sources(output, sources, passes)

  for op, index in passes.forward_reads:
    activation = by_name[op.inputs[index].name]
    if op in passes.live:
      activation.is_saved = True
    if op not in passes.unconditional and op not in passes.conditional:
      activation.must_keep = True  # The reader is in an inner loop.
  return by_name


def is_in_inner_loop(op: Operation, start: Operation) -> bool:
  """Whether `op` saves a value per iteration for the pass after `start`."""
  if control_flow_util.IsLoopExit(op):
    return False
  return not control_flow_util.IsContainingContext(
    passes_lib.enclosing_loop(start), passes_lib.enclosing_loop(op)
  )


def _link_to_sources(
  output: Activation, sources: Sequence[Activation], passes: passes_lib.Passes
) -> None:
  """Records the activations from which `output` would be restored."""
  op = output.tensor.op
  if (
    op in passes.recomputable
    and not tf_graphs.is_if(op)
    and output.num_bytes > 0
    and masks.is_worth_packing(output.tensor)
  ):
    # The mask's bits are kept, and not the random numbers that it came from.
    _set_compact_form([output], output.num_bytes / masks.BITS_PER_BYTE)
    return
  for source in sources:
    source.consumers.append(output)
  if sources and _is_negligible(output, sources):
    output.must_keep = True


def _is_negligible(output: Activation, sources: Sequence[Activation]) -> bool:
  largest_source = max(source.num_bytes for source in sources)
  return output.num_bytes * _NEGLIGIBLE_RATIO <= largest_source


def _set_compact_form(outputs: Sequence[Activation], num_bytes: float) -> None:
  """Gives outputs of one op a shared compact form of that size."""
  first = outputs[0]
  compact_form = Activation(first.tensor, first.position, num_bytes)
  compact_form.num_bytes = int(num_bytes)
  compact_form.size_is_guess = first.size_is_guess
  compact_form.must_keep = True
  compact_form.consumers = list(outputs)
  for output in outputs:
    output.compact_form = compact_form
    output.must_keep = False


def _measure_if_outputs(
  op: Operation, outputs: Sequence[Activation], sources: Sequence[Activation]
) -> None:
  """Sizes an `If`'s outputs by its true branch; lets the large be dropped."""
  true_branch = tf_graphs.branch_graphs(op)[0]

  def inner_bytes(x: Optional[Tensor]) -> int:
    if (
      x is None
      or _is_reserve_space(x)
      or x.op.type in op_types.PERSISTENT_OUTPUT
    ):
      return 0
    return _estimate_bytes(x, _estimate_elements(x, op.inputs, sources))

  for output, inner_output in zip(outputs, true_branch.outputs):
    output.num_bytes = inner_bytes(conds.unwrap_optional(inner_output))
    output.num_elements = output.num_bytes / dtypes.float32.size
    output.must_keep = True
  large_outputs = [x for x in outputs if not _is_negligible(x, sources)]
  if large_outputs:
    indices = [x.tensor.value_index for x in large_outputs]
    saved_bytes = sum(
      inner_bytes(x) / (masks.BITS_PER_BYTE if masks.is_worth_packing(x) else 1)
      for x in conds.BranchCopier(true_branch, indices).saved_tensors
    )
    _set_compact_form(large_outputs, saved_bytes)


def _is_in_false_branch(op: Operation, passes: passes_lib.Passes) -> bool:
  context = tf_graphs.control_flow_context(op)
  return op in passes.conditional and getattr(context, "branch", 1) == 0


def _is_reserve_space(tensor: Tensor) -> bool:
  """Whether this is batch norm's shapeless last output, empty on a CPU."""
  return tensor.op.type == "FusedBatchNormV3" and tensor.value_index == 5


def _has_static_size(tensor: Tensor, passes: passes_lib.Passes) -> bool:
  return (
    tensor.dtype.is_numpy_compatible
    and tensor.shape.is_fully_defined()
    and not is_in_inner_loop(tensor.op, passes.start)
  )


def _estimate_bytes(tensor: Tensor, num_elements: float) -> int:
  # A loop's list or an optional holds activations, which are taken as float32.
  is_numeric = tensor.dtype.is_numpy_compatible
  dtype = tensor.dtype if is_numeric else dtypes.float32
  return tensor_sizes.num_bytes(num_elements, dtype)


def _multiply_known_dimensions(tensor: Tensor) -> int:
  product = 1
  for dimension in tensor.shape.as_list():
    if dimension is not None:
      product *= dimension
  return product


def _estimate_elements(
  tensor: Tensor, inputs: Sequence[Tensor], sources: Sequence[Activation]
) -> float:
  """Estimates the number of elements of an op's output.

  Unknown dimensions take their length from the op's inputs, so that a batch
  which was reshaped to [batch * time, width] keeps its size.

  Args:
    tensor: The output.
    inputs: The op's inputs.
    sources: The activation of each input.
  """
  if tensor.shape.ndims is None or tensor.dtype == dtypes.variant:
    return max((x.num_elements for x in sources), default=ASSUMED_BATCH_SIZE)
  dimensions = tensor.shape.as_list()
  num_unknown = dimensions.count(None)
  if not num_unknown:
    return _multiply_known_dimensions(tensor)

  # Each of these is an estimate for the product of the unknown dimensions.
  from_inputs = [
    source.num_elements
    / max(_multiply_known_dimensions(x), 1)
    * float(ASSUMED_LENGTH) ** (num_unknown - x.shape.as_list().count(None))
    for x, source in zip(inputs, sources)
    if x.shape.ndims is not None and not x.shape.is_fully_defined()
  ]
  default = ASSUMED_LENGTH**num_unknown
  if dimensions[0] is None:
    default = default // ASSUMED_LENGTH * ASSUMED_BATCH_SIZE
  # The cap stops a guess from compounding layer by layer.
  unknown_product = min(max(from_inputs, default=default), default * 2**16)
  return _multiply_known_dimensions(tensor) * unknown_product
