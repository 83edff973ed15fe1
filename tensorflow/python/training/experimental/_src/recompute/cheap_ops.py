"""Recomputes a cheap activation right before the backward op that reads it.

Dropout's output is its input times a mask, and the backward pass needs all
three. If the output is recomputed at the last moment, it never waits in memory,
not even while its segment does. A packed mask is likewise unpacked only when
its reader is about to run.
"""

import collections
from typing import Dict, List, Optional, Set

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import control_flow_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..graph import equivalents, op_types, placement, traversal
from . import activations as activations_lib
from . import guards, masks
from . import passes as passes_lib
from .activations import Activation, ActivationMap

# The most ops that may be copied to recompute one activation.
_MAX_OPS = 3


def recompute_before_use(
  passes: passes_lib.Passes, by_name: ActivationMap
) -> bool:
  """Has the backward pass recompute the results of cheap elementwise ops.

  Returns:
    Whether the graph has changed, so that the arguments are out of date.
  """
  readers = _BackwardReaders(passes, by_name)
  dropped: Set[Activation] = set()

  def is_in_memory(x: Tensor) -> bool:
    """Whether `x` is available to the backward pass in any case."""
    source = by_name[x.name]
    return (
      _is_packed_mask(source)
      or (source.is_saved and source.num_bytes > 0 and source not in dropped)
      or x.op in passes.constant
      # A reference variable does not count: its update might come first.
      or x.op.type == "ReadVariableOp"
    )

  def find_ops_to_copy(x: Tensor, max_depth: int) -> Optional[List[Operation]]:
    """Returns cheap ops that compute `x` from tensors in memory, or None."""
    if (
      max_depth == 0
      or x.op.type not in op_types.CHEAP_ELEMENTWISE
      or by_name[x.name].must_keep
      or not x.dtype.is_floating
    ):
      return None
    ancestors: List[Operation] = []
    for source in x.op.inputs:
      if not is_in_memory(source):
        source_ops = find_ops_to_copy(source, max_depth - 1)
        if source_ops is None:
          return None
        ancestors += source_ops
    return [*ancestors, x.op]

  for activation in activations_lib.in_order(by_name):
    trigger = readers.find_trigger(activation)
    if trigger is None:
      continue
    originals = find_ops_to_copy(activation.tensor, _MAX_OPS)
    if (
      originals
      and len(originals) <= _MAX_OPS
      and _count_large_inputs(originals, by_name) <= 1
    ):
      readers.redirect(activation, _copy_ops_after(originals, trigger))
      dropped.add(activation)
  return bool(dropped)


def unpack_masks_before_use(
  passes: passes_lib.Passes,
  by_name: ActivationMap,
  packed_masks: masks.PackedMasks,
) -> List[Operation]:
  """Has the backward pass unpack masks from bits; updates the arguments.

  Returns:
    The forward ops that make those masks.
  """
  readers = _BackwardReaders(passes, by_name)
  mask_ops = []
  start = control_flow_ops.no_op()
  for mask in activations_lib.in_order(by_name):
    if mask.tensor.dtype != dtypes.bool or mask.compact_form is None:
      continue
    trigger = readers.find_trigger(mask)
    if trigger is not None:
      readers.redirect(mask, packed_masks.unpack_after(mask.tensor, trigger))
      mask.is_saved = False
      mask.compact_form.is_saved = True
      mask_ops.append(mask.tensor.op)
  passes.forward_reads = [
    (op, i) for op, i in passes.forward_reads if op.inputs[i].name in by_name
  ]
  passes.backward = traversal.topological_order(
    {*passes.backward, *traversal.ops_created_since(start)}
  )
  return mask_ops


def _is_packed_mask(activation: Activation) -> bool:
  is_mask = activation.tensor.dtype == dtypes.bool
  return is_mask and activation.compact_form is not None


def _count_large_inputs(
  originals: List[Operation], by_name: ActivationMap
) -> int:
  """Counts the ops' float inputs that are as large as their result.

  Dropout has one. A residual sum has two, and is left to the plan.
  """
  result_bytes = by_name[originals[-1].outputs[0].name].num_bytes
  sources = {
    by_name[x.name]
    for op in originals
    for x in op.inputs
    if x.op not in originals and x.dtype.is_floating
  }
  return sum(source.num_bytes >= result_bytes for source in sources)


def _copy_ops_after(originals: List[Operation], trigger: Operation) -> Tensor:
  """Copies ops to run after `trigger`; returns the last copy's output."""
  copied: Dict[str, Tensor] = {}
  for op in originals:
    inputs = [copied.get(x.name, x) for x in op.inputs]
    with placement.on_device(op.device), ops.control_dependencies([trigger]):
      copy = passes_lib.copy_op(op, inputs)
    tf_graphs.set_original_op(copy, op)
    copied[op.outputs[0].name] = copy.outputs[0]
    guards.guard_original(op.outputs[0], copy)
  return copy.outputs[0]


class _BackwardReaders:
  """The backward ops that read each activation, in topological order."""

  def __init__(self, passes: passes_lib.Passes, by_name: ActivationMap) -> None:
    self._passes = passes
    self._depth = traversal.depths(passes.backward)
    self._reads = collections.defaultdict(list)
    for op, index in passes.forward_reads:
      self._reads[by_name[op.inputs[index].name]].append((op, index))

  def find_trigger(self, activation: Activation) -> Optional[Operation]:
    """Returns the op after which to restore the activation, if there is one.

    That is the deepest backward op that the first reader waits for.
    """
    if activation.must_keep or not activation.is_saved:
      return None
    reads = self._reads[activation]
    if any(op.inputs[i] is not activation.tensor for op, i in reads):
      return None  # A view of it is read.
    first_reader = reads[0][0]
    parents = [x.op for x in first_reader.inputs if x.dtype.is_floating]
    parents += first_reader.control_inputs
    backward_parents = [op for op in parents if op in self._depth]
    trigger = max(backward_parents, key=self._depth.__getitem__, default=None)
    # A trigger in a branch that is not taken would keep every reader from
    # running, which is right only for the reader that waits for it already.
    has_one_reader = all(op is first_reader for op, _ in reads)
    if has_one_reader or trigger in self._passes.unconditional:
      return trigger
    return None

  def redirect(self, activation: Activation, replacement: Tensor) -> None:
    """Has every backward reader of the activation read `replacement`."""
    for op, index in self._reads[activation]:
      equivalents.replace_input(op, index, replacement)
