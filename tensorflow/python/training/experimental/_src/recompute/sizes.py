"""Lists a forward pass's activations, with their sizes."""

from typing import Dict, List, Sequence, Set

from tensorflow.python.ops import control_flow_util

from ..base.aliases import Operation, Tensor
from ..graph import writes
from . import passes as passes_lib

# The length assumed for a dimension that is unknown until the run.
GUESS = 32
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
  """

  def __init__(self, tensor: Tensor, position: int, elements: float):
    self.tensor, self.position, self.elements = tensor, position, elements
    self.size = 0
    self.readers: List[Activation] = []
    self.guessed = self.saved = self.pinned = False


def activations(passes: passes_lib.Passes) -> Dict[str, Activation]:
  """Maps the name of each forward tensor to its buffer, in forward order."""
  found: Dict[str, Activation] = {}
  resident: Set[Operation] = set()
  for position, op in enumerate(passes.forward):
    inputs = [
      t for t in op.inputs if t.name in found
    ]  # Not a loop's back edge.
    sources = [found[t.name] for t in inputs]
    is_view = op.type in passes_lib.VIEWS
    if op.type in _RESIDENT or (
      op.type in passes_lib.VIEWS + passes_lib.ENTRANCES
      and op.inputs[0].op in resident
    ):
      resident.add(op)
    elif any(map(writes.is_reference, op.outputs)):
      resident.add(op)
    if is_view and op in passes.copyable:
      found[op.outputs[0].name] = sources[0]
      continue
    for tensor in op.outputs:
      elements = _elements(tensor, inputs, sources)
      if is_view and not tensor.shape.is_fully_defined():
        elements = sources[0].elements
      new = found[tensor.name] = Activation(tensor, position, elements)
      if op not in resident and not _is_reserve(tensor):
        is_numeric = tensor.dtype.is_numpy_compatible
        new.size = int(elements * (tensor.dtype.size if is_numeric else 4))
        is_sized = is_numeric and tensor.shape.is_fully_defined()
        new.guessed = not is_sized or _in_inner_loop(op, passes.start)
      for source in sources:
        source.readers.append(new)
      # Keeping what is not a float keeps dropout's boolean mask, in place of
      # the random numbers that it came from.
      new.pinned = (
        op not in passes.copyable
        or not tensor.dtype.is_floating
        or new.size * _NEGLIGIBLE <= max(source.size for source in sources)
      )
  for op, index in passes.reads:
    read = found[op.inputs[index].name]
    read.saved = True
    read.pinned |= op not in passes.certain
  return found


def _in_inner_loop(op: Operation, start: Operation) -> bool:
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
  if tensor.shape.ndims is None:
    return max((source.elements for source in sources), default=GUESS)
  unknown = tensor.shape.as_list().count(None)
  if not unknown:
    return _known(tensor)
  lengths = [
    source.elements
    / max(_known(t), 1)
    * float(GUESS) ** (unknown - t.shape.as_list().count(None))
    for t, source in zip(inputs, sources)
    if t.shape.ndims is not None and not t.shape.is_fully_defined()
  ]
  # The cap stops a guess from compounding layer by layer.
  length = min(max(lengths, default=GUESS**unknown), GUESS**unknown * 2**16)
  return _known(tensor) * length
