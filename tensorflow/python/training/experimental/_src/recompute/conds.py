"""Recomputes an `If` op, such as dropout under a training flag that is fed.

The copy is a second `If`, whose branches hold only the pure ops of the first.
The values that cannot be recomputed (masks, random numbers and the values of
variables) become extra outputs of the original. Each is wrapped in an optional,
so that the two branches may save tensors of different types and shapes.
"""

import functools
from typing import Dict, List, Optional, Sequence

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import cond_v2
from tensorflow.python.util import nest

from ..compat import tf_compat, tf_graphs, tf_tracing
from ..compat.type_aliases import Graph, Operation, Tensor
from ..graph import traversal
from . import masks
from . import passes as passes_lib

_FULL_OPTIONAL = "OptionalFromValue"
_EMPTY_OPTIONAL = "OptionalNone"


def unwrap_optional(output: Tensor) -> Optional[Tensor]:
  """Returns the tensor behind a branch's output; None for an empty optional."""
  output = traversal.skip_identities(output)
  if output.op.type == _EMPTY_OPTIONAL:
    return None
  return output.op.inputs[0] if output.op.type == _FULL_OPTIONAL else output


class BranchCopier:
  """Recomputes some outputs of one branch of an `If`.

  Attributes:
    saved_tensors: The tensors inside the branch that the copy needs, and cannot
      recompute from the inputs of the `If`.
  """

  def __init__(self, branch: Graph, output_indices: Sequence[int]) -> None:
    self._branch = branch
    # The first input of the `If` is its predicate, which no branch takes.
    self._input_indices = {x.name: i for i, x in enumerate(branch.inputs, 1)}
    self._outputs = [branch.outputs[index] for index in output_indices]
    self.saved_tensors: List[Tensor] = []
    ops_to_copy = set()

    def visit(name: str) -> List[str]:
      """Marks a tensor as copied or saved; names the inputs of a copied one."""
      if name in self._input_indices:
        return []
      tensor = branch.get_tensor_by_name(name)
      if not _is_recomputable(tensor):
        self.saved_tensors.append(tensor)
        return []
      ops_to_copy.add(tensor.op)
      return [x.name for x in tensor.op.inputs]

    traversal.postorder([x.name for x in reversed(self._outputs)], visit)
    self._ops_to_copy = traversal.topological_order(ops_to_copy)

  def save_tensors(self) -> List[Tensor]:
    """Wraps each of `saved_tensors` in an optional, in the original branch."""
    with self._branch.as_default():
      return [
        tf_compat.optionals.optional_from_value(
          masks.pack(x) if masks.is_worth_packing(x) else [x]
        )
        for x in self.saved_tensors
      ]

  def build_copy(
    self, inputs: Sequence[Tensor], optionals: Sequence[Tensor]
  ) -> List[Tensor]:
    """Builds the branch of the second `If`, and returns its outputs.

    Args:
      inputs: Replacements for the inputs of the original `If`.
      optionals: The outputs by which that `If` hands over `saved_tensors`.
    """
    copied = {name: inputs[i] for name, i in self._input_indices.items()}
    get_value = tf_compat.optionals.optional_get_value
    for x, optional in zip(self.saved_tensors, optionals):
      if masks.is_worth_packing(x):
        bits, shape = get_value(
          optional, [dtypes.int64, dtypes.int32], [[None], [None]]
        )
        copied[x.name] = masks.unpack(bits, shape)
        copied[x.name].set_shape(x.shape)
      else:
        (copied[x.name],) = get_value(optional, [x.dtype], [x.shape])
    for op in self._ops_to_copy:
      copy = passes_lib.copy_op(op, [copied[x.name] for x in op.inputs])
      for output, copied_output in zip(op.outputs, copy.outputs):
        copied.setdefault(output.name, copied_output)
    return [copied[x.name] for x in self._outputs]


def copy_if(
  op: Operation, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Dict[str, Tensor]:
  """Recomputes some outputs of an `If` from other inputs.

  Returns:
    The recomputed tensors, by the names of the originals.
  """
  indices = [x.value_index for x in outputs]
  branches = tf_graphs.branch_graphs(op)
  copiers = [BranchCopier(branch, indices) for branch in branches]
  branch_optionals = [copier.save_tensors() for copier in copiers]
  # Both branches must have the same number of outputs.
  num_optionals = max(map(len, branch_optionals))
  for branch, optionals in zip(branches, branch_optionals):
    with branch.as_default():
      while len(optionals) < num_optionals:
        optionals.append(tf_compat.optionals.optional_none())
  saved = []
  if num_optionals:
    saved = tf_tracing.add_outputs_to_if(op, branches, branch_optionals)
  branch_fns = [functools.partial(x.build_copy, inputs, saved) for x in copiers]
  with ops.name_scope(op.name):
    results = cond_v2.cond_v2(inputs[0], *branch_fns)
  return {x.name: result for x, result in zip(outputs, nest.flatten(results))}


def _is_recomputable(x: Tensor) -> bool:
  if x.dtype == dtypes.variant:
    return x.op.type in (_FULL_OPTIONAL, _EMPTY_OPTIONAL, "Identity")
  if "_gradient_op_type" in x.op.node_def.attr:
    return False  # A custom gradient may hold on to tensors of its own branch.
  return passes_lib.is_pure(x.op) and not masks.is_worth_packing(x)
