"""Lists a forward pass's activations, with their sizes."""

from typing import Dict, List, Optional, Sequence, Set

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import control_flow_util

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..graph import variable_access
from . import conds, masks
from . import passes as passes_lib

# The lengths assumed for a first axis and for any other, if they are unknown
# until the run. A plan for long sequences is nearly right for short ones too.
BATCH, LENGTH = 32, 512
_HEAVY_OPS = ("MatMul", "Conv", "Einsum")
# A tensor this many times smaller than its input is not worth recomputing.
_NEGLIGIBLE = 32
# Their outputs exist whether or not the backward pass needs them.
_RESIDENT = ("Const", "Placeholder", "ReadVariableOp", "VarHandleOp")


class Activation:
  """A buffer of the forward pass, which a tensor shares with its views.

  Attributes:
    tensor: The tensor that owns the buffer.
    position: The index of its op in the forward pass.
    elements: How many numbers it holds, perhaps by a guess.
    size: Its bytes; 0 for a weight, a constant or a fed value.
    guessed: Whether the static shape leaves `size` open.
    readers: The activations whose ops read it.
    saved: Whether the backward pass reads it.
    pinned: Whether it must be kept, if it is needed at all.
    residue: For a mask or an output of an `If`, the little that is kept of its
      op, and from which it is made again.
  """

  def __init__(self, tensor: Tensor, position: int, elements: float):
    self.tensor, self.position, self.elements = tensor, position, elements
    self.size = 0
    self.readers: List[Activation] = []
    self.guessed = self.saved = self.pinned = False
    self.residue: Optional[Activation] = None


def is_heavy(op: Operation) -> bool:
  return any(word in op.type for word in _HEAVY_OPS)


def in_order(buffers: Dict[str, Activation]) -> List[Activation]:
  """Each of them once, with their residues."""
  each = (x for a in buffers.values() for x in (a.residue, a))
  return list(dict.fromkeys(filter(None, each)))


def activations(
  passes: passes_lib.Passes, for_training: bool
) -> Dict[str, Activation]:
  """Maps the name of each forward tensor to its buffer, in forward order.

  With `for_training`, what only the false branch of a `cond` makes counts for
  nothing, as that of a training flag does not run.
  """
  found: Dict[str, Activation] = {}
  resident: Set[Operation] = set()
  for position, op in enumerate(passes.forward):
    inputs = [t for t in op.inputs if t.name in found]  # Not a back edge.
    sources = [found[t.name] for t in inputs]
    is_view = op.type in passes_lib.VIEWS + passes_lib.ENTRANCES
    if op.type in _RESIDENT or (is_view and op.inputs[0].op in resident):
      resident.add(op)
    elif any(map(variable_access.is_reference, op.outputs)):
      resident.add(op)
    if is_view and op in passes.copyable:
      found.update((tensor.name, sources[0]) for tensor in op.outputs)
      continue
    made = [
      Activation(tensor, position, _elements(tensor, inputs, sources))
      for tensor in op.outputs
    ]
    is_idle = for_training and _is_in_false_branch(op, passes)
    for new in made:
      tensor = new.tensor
      found[tensor.name] = new
      if is_view and not tensor.shape.is_fully_defined():
        new.elements = sources[0].elements
      if not (op in resident or is_idle or _is_reserve(tensor)):
        new.size = _size(tensor, new.elements)
        is_sized = (
          tensor.dtype.is_numpy_compatible and tensor.shape.is_fully_defined()
        )
        new.guessed = not is_sized or in_inner_loop(op, passes.start)
      new.pinned = op not in passes.copyable or not tensor.dtype.is_floating
    if op in passes.copyable and tf_graphs.is_if(op):
      _measure_if(op, made, sources)
    for new in made:
      if _is_packed(new, passes):
        _give_residue([new], new.size / masks.BITS)
        continue
      for source in sources:
        source.readers.append(new)
      if sources:
        new.pinned |= new.size * _NEGLIGIBLE <= max(a.size for a in sources)
  for op, index in passes.reads:
    read = found[op.inputs[index].name]
    read.saved |= op in passes.useful
    read.pinned |= op not in passes.certain and op not in passes.conditional
  return found


def _size(tensor: Tensor, elements: float) -> int:
  is_numeric = tensor.dtype.is_numpy_compatible
  return int(elements * (tensor.dtype.size if is_numeric else 4))


def _is_packed(a: Activation, passes: passes_lib.Passes) -> bool:
  """A mask is kept, in place of the random numbers that it came from."""
  op = a.tensor.op
  is_ours = op in passes.copyable and not tf_graphs.is_if(op)
  return is_ours and a.size > 0 and masks.is_worth_packing(a.tensor)


def _give_residue(made: Sequence[Activation], size: float) -> None:
  first = made[0]
  residue = Activation(first.tensor, first.position, size)
  residue.size, residue.guessed = int(size), first.guessed
  residue.pinned, residue.readers = True, list(made)
  for a in made:
    a.residue, a.pinned = residue, False


def _measure_if(
  op: Operation, made: Sequence[Activation], sources: Sequence[Activation]
) -> None:
  """Sizes the outputs by the true branch; the large ones may be dropped."""
  taken = tf_graphs.branch_graphs(op)[0]

  def size(x: Optional[Tensor]) -> int:
    if x is None or _is_reserve(x) or x.op.type in _RESIDENT:
      return 0
    return _size(x, _elements(x, op.inputs, sources))

  large = []
  for a, output in zip(made, taken.outputs):
    a.size = size(conds.content(output))
    a.elements, a.pinned = a.size / 4, True
    if a.size * _NEGLIGIBLE > max(source.size for source in sources):
      large.append(a)
  if large:
    kept = conds.Replay(taken, [a.tensor.value_index for a in large]).kept
    shares = (masks.BITS if masks.is_worth_packing(x) else 1 for x in kept)
    _give_residue(large, sum(size(x) / n for x, n in zip(kept, shares)))


def _is_in_false_branch(op: Operation, passes: passes_lib.Passes) -> bool:
  context = tf_graphs.control_flow_context(op)
  return op in passes.conditional and getattr(context, "branch", 1) == 0


def in_inner_loop(op: Operation, start: Operation) -> bool:
  """Whether `op` leaves a value per iteration for one backward pass."""
  loop = passes_lib.loop_of(op)
  return not control_flow_util.IsLoopExit(op) and not (
    control_flow_util.IsContainingContext(passes_lib.loop_of(start), loop)
  )


def _is_reserve(tensor: Tensor) -> bool:
  """Fused batch norm's last output has no shape, and is empty on a CPU."""
  return tensor.op.type == "FusedBatchNormV3" and tensor.value_index == 5


def _known(tensor: Tensor) -> int:
  """The product of the known dimensions."""
  product = 1
  for length in tensor.shape.as_list():
    product *= 1 if length is None else length
  return product


def _elements(
  tensor: Tensor,
  inputs: Sequence[Tensor],
  sources: Sequence[Activation],
) -> float:
  """How many numbers `tensor` holds.

  Unknown dimensions take their length from the inputs, so that a batch which
  was reshaped to [batch * time, width] still counts for what it is.
  """
  if tensor.shape.ndims is None or tensor.dtype == dtypes.variant:
    return max((source.elements for source in sources), default=BATCH)
  unknown = tensor.shape.as_list().count(None)
  if not unknown:
    return _known(tensor)
  lengths = [
    source.elements
    / max(_known(t), 1)
    * float(LENGTH) ** (unknown - t.shape.as_list().count(None))
    for t, source in zip(inputs, sources)
    if t.shape.ndims is not None and not t.shape.is_fully_defined()
  ]
  # The cap stops a guess from compounding layer by layer.
  guess = LENGTH**unknown
  if tensor.shape.as_list()[0] is None:
    guess = guess // LENGTH * BATCH
  length = min(max(lengths, default=guess), guess * 2**16)
  return _known(tensor) * length
