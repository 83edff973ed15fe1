"""Finds the ops that compute some gradients, and the inputs that they start at.

No one tells an optimizer what its batch is. So the search goes back from the
gradients until it meets tensors that are fed, or come from an input pipeline.
"""

import collections
from typing import Any, Dict, Hashable, Iterable, List, Optional, Sequence, Set

import numpy as np
from tensorflow.python.framework import dtypes, tensor_util

from ..analysis import reader
from ..analysis.program import Value
from ..compat import tf_functions, tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..gradients import postprocessing
from ..graph import equivalents, op_types, split_traces, traversal


class Subgraph:
  """The computation of some gradients, as a program.

  It reaches through the branches, loops and functions that are being built, and
  through the library's own rewrites.

  Attributes:
    program: The ops. All their inputs are given from outside.
    operations: The ops that the program was read from.
    inputs: The given values that may differ from one run to the next.
    scalars: The inputs that are scalars, by their shapes or by their uses.
  """

  def __init__(
    self, gradients: Sequence[Tensor], fed: Optional[Sequence[Tensor]]
  ) -> None:
    """If `fed` is given, the search also ends at those tensors."""
    self._captures: Dict[object, Dict[int, Tensor]] = {}
    self._entrances = tf_functions.find_entrances()
    self._outer_contexts = tf_functions.list_enclosing_contexts()
    self._fed_ids = set(map(id, fed or ()))
    self._cuts: Set[Operation] = set()
    outputs = list(map(self._resolve, gradients))
    self.operations = self._find_operations(outputs)
    if fed is None:
      self._cuts = self._find_cuts()
    if self._cuts:
      self.operations = self._find_operations(outputs)
    self.program = reader.read_program(
      [], outputs, self.operations, self._list_inputs
    )
    given = [x for x in self.program.values.values() if x.node is None]
    self.inputs = [x for x in given if self._is_input(x.tensor)]
    self.scalars = frozenset(x for x in self.inputs if _is_scalar(x.tensor))
    self._tensors = {x: x.tensor for x in given}
    for op in self.operations:
      for tensor in op.outputs:
        self._tensors.setdefault(self.program.values[id(tensor)], tensor)

  def find_tensor(self, value: Value) -> Optional[Tensor]:
    """Returns a tensor for a value, if a new op could read one."""
    tensor = self._tensors.get(value)
    if tensor is None or value.is_inside:
      return None
    if split_traces.was_traced(tensor.op):
      return equivalents.find_copy(tensor)
    return tensor

  def _find_operations(self, outputs: Sequence[Tensor]) -> Set[Operation]:
    def list_computed(tensors: Iterable[Tensor]) -> List[Operation]:
      return [x.op for x in tensors if not self._is_given(x)]

    def list_parents(op: Operation) -> List[Operation]:
      # Only in a v1 branch or loop can a control input decide a value.
      triggers = filter(self._is_inner, op.control_inputs)
      return [*list_computed(self._list_inputs(op)), *triggers]

    return set(traversal.walk(list_computed(outputs), list_parents))

  def _is_inner(self, op: Operation) -> bool:
    return tf_graphs.control_flow_context(op) not in self._outer_contexts

  def _list_inputs(self, op: Operation) -> List[Tensor]:
    inputs = equivalents.list_original_inputs(op)
    if op.graph not in self._captures:
      return inputs  # The op is in the body of one of the program's nodes.
    return list(map(self._resolve, inputs))

  def _resolve(self, tensor: Tensor) -> Tensor:
    """Follows a tensor to the one that it only stands for."""
    while id(tensor) not in self._fed_ids:
      outer = self._find_captured(tensor)
      if (
        tensor.op in self._entrances
        and tensor.op.type in op_types.ENTER_OR_SWITCH
      ):
        outer = tensor.op.inputs[0]
      if not tf_graphs.is_symbolic(outer):
        outer = equivalents.find_original(tensor)
      if outer is None:
        break
      tensor = outer
    self._find_captured(tensor)
    return tensor

  def _find_captured(self, tensor: Tensor) -> Optional[Tensor]:
    graph = tensor.graph
    if graph not in self._captures:
      self._captures[graph] = traversal.map_captures(graph)
    return self._captures[graph].get(id(tensor))

  # Where the search ends.

  def _is_given(self, tensor: Tensor) -> bool:
    op = tensor.op
    return (
      id(tensor) in self._fed_ids
      or op.type == "Placeholder"
      or op.type in op_types.VARIABLE
      or self._is_source(op)
    )

  def _is_input(self, tensor: Tensor) -> bool:
    is_handle = tensor.dtype in (dtypes.resource, dtypes.variant)
    return not (
      is_handle
      or tensor.op.type in op_types.VARIABLE
      or self._find_captured(tensor) is not None
    )

  def _is_source(self, op: Operation) -> bool:
    """Whether an op brings data into the computation."""
    if op in self._cuts or op_types.starts_batch(op.type):
      return True
    if op.type == "PlaceholderWithDefault":
      return op.inputs[0].op.type in op_types.CONSTANT
    if op.type in op_types.SWITCH:  # It may be a variable of an outer v1 loop.
      return op.inputs[1].op.type == "LoopCond" and not self._is_inner(op)
    if op.type in op_types.UNWRAPS_VARIANT:
      wrappers = traversal.walk(
        [op], lambda x: [y.op for y in x.inputs if y.dtype == dtypes.variant]
      )
      return any(op_types.consumes_input(x.type) for x in wrappers)
    return "PyFunc" in op.type and not op.inputs

  def _find_cuts(self) -> Set[Operation]:
    """Finds the ops by which the user has cut inputs into smaller batches.

    Those may be micro-batches, or the shares of several towers.
    """
    readers: Dict[int, List[Operation]] = collections.defaultdict(list)
    sources = {}
    for op in self.operations:
      for tensor in self._list_inputs(op):
        readers[id(tensor)].append(op)
        if self._is_given(tensor) and self._is_input(tensor):
          sources[id(tensor)] = tensor

    def list_views(tensor: Tensor) -> List[Tensor]:
      return [
        op.outputs[0] for op in readers[id(tensor)] if _is_view(op, tensor)
      ]

    cuts: Set[Operation] = set()
    has_whole_input = False
    for source in sources.values():
      uses = [
        (op, view)
        for view in traversal.walk([source], list_views, key=id)
        for op in readers[id(view)]
        if not (_is_view(op, view) or op.type in op_types.SHAPE_OPS)
      ]
      if source.shape.ndims != 0 and all(
        _cuts_first_axis(op, view) and not self._is_inner(op)
        for op, view in uses
      ):
        cuts.update(op for op, _ in uses)
      elif source.shape.ndims != 0:
        has_whole_input = True
    if has_whole_input:
      # A scalar then belongs to one of that input's examples.
      cuts = {op for op in cuts if op.outputs[0].shape.ndims != 0}
    return cuts if _are_separate_batches(cuts, readers) else set()


def _are_separate_batches(
  cuts: Set[Operation], readers: Dict[int, List[Operation]]
) -> bool:
  """Whether the parts of the inputs meet only as losses or gradients."""
  parts: Dict[Hashable, List[Tensor]] = collections.defaultdict(list)
  for op in cuts:
    bounds = op.inputs[1:3] if op.type in op_types.SLICES else ()
    numbers = tuple(map(_read_first_item, bounds))
    for tensor in op.outputs:
      parts[tensor.value_index, numbers].append(tensor)

  def list_results(tensor: Tensor) -> List[Tensor]:
    return [
      x
      for op in readers[id(tensor)]
      if op.type not in op_types.JOINS_TENSORS | op_types.READS_ONLY_SHAPE
      and not postprocessing.is_backward_op(op)
      for x in op.outputs
      if x.shape.ndims != 0
    ]

  reached = [
    id(x)
    for each in parts.values()
    for x in traversal.walk(each, list_results, key=id)
  ]
  return len(reached) == len(set(reached))


def _read_first_item(tensor: Tensor) -> Any:
  known = tensor_util.constant_value(tensor, partial=True)
  return None if known is None else np.ravel(known)[0]


def _is_scalar(tensor: Tensor) -> bool:
  """Many programs feed a flag, or a dropout rate, without giving it a shape."""
  if tensor.shape.ndims is not None:
    return tensor.shape.ndims == 0

  def list_rescaled(x: Tensor) -> List[Tensor]:
    return [
      op.outputs[0]
      for op in x.consumers()
      if op.outputs
      and all(y is x or y.op.type in op_types.CONSTANT for y in op.inputs)
    ]

  return any(
    x.dtype.is_bool
    if op.type in op_types.SWITCH | op_types.IF
    else "dropout" in op.name
    and op.type in op_types.COMPARES_OR_DIVIDES
    and op.inputs[1] is x
    for x in traversal.walk([tensor], list_rescaled, key=id)
    for op in x.consumers()
  )


def _is_view(op: Operation, tensor: Tensor) -> bool:
  is_view = op.type in op_types.VIEW or op.type == "Cast"
  return is_view and op.inputs[0].dtype == tensor.dtype


def _cuts_first_axis(op: Operation, tensor: Tensor) -> bool:
  """Whether an op takes only some rows of a tensor, which is its input."""

  def read_first(index: int) -> Any:
    return _read_first_item(op.inputs[index])

  data = op.inputs[int(op.type == "Split")] if op.inputs else None
  if data is None or (data.dtype, data.shape.ndims) != (
    tensor.dtype,
    tensor.shape.ndims,
  ):
    return False
  if op.type == "StridedSlice":
    is_special = op.get_attr("ellipsis_mask") | op.get_attr("new_axis_mask")
    is_whole = op.get_attr("begin_mask") & op.get_attr("end_mask") & 1
    step = read_first(3) or 0
    return not is_special & 1 and step > 0 and (step > 1 or not is_whole)
  if op.type == "Slice":
    return (read_first(1), read_first(2)) != (0, -1)
  if op.type == "Unpack":
    return op.get_attr("axis") == 0
  if op.type == "GatherV2" and op.get_attr("batch_dims"):
    return False
  if op.type not in op_types.CUTS_ALONG_AXIS:
    return False
  return read_first(0 if op.type == "Split" else 2) == 0
