"""Builds the ops of a plan's steps for one micro-batch.

A per-example value is the micro-batch's slice, and a partial value its part. Any
other value is the same as for the whole batch. So `tf.shape(x)[0]` is still the
whole batch's size, and is scaled down only where an op takes it as a shape.
"""

import contextlib
from typing import Any, Dict, Iterator, List, Optional, Sequence, Tuple

import numpy as np
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..analysis import dims, program
from ..analysis.facts import Batch, Layout, Pointer
from ..analysis.program import Value
from ..analysis.steps import Body, Form, SizeArgument, Step
from ..compat import tf_compat, tf_functions, tf_graphs
from ..compat.type_aliases import Operation, Tensor, TensorShape
from ..gradients import gradient_ops
from ..graph import control_deps, op_types, placement
from . import copying, replay, slicing, v1_frames
from .copying import Size
from .slicing import Span

_STRAY_INDEX = (
  "An index that is computed from `tf.range(batch_size)` points into another "
  "example, which a micro-batch may not hold. Keep each position between 0 and "
  "the sequence's length. The op is"
)


class MicroBatch(copying.Scope):
  """The copies of the steps for one micro-batch, or for a branch in it."""

  def __init__(
    self,
    outer: copying.Scope,
    batch: Batch,
    span: Span,
    index: Size,
    stream: Optional[replay.RandomStream],
    iterations: Sequence[Tensor] = (),
  ) -> None:
    """Starts to build.

    Args:
      outer: The scope of the whole batch.
      batch: The batch of the inputs.
      span: The micro-batch.
      index: Its number.
      stream: The source of random numbers, if any step draws some.
      iterations: The counters of the loops, in the micro-batch, around here.
    """
    super().__init__(outer.proof, outer.totals)
    self._outer, self._batch, self._stream = outer, batch, stream
    self._spans = {batch: span}
    self._index = ops.convert_to_tensor(index)
    self._iterations = list(iterations)
    self._slices: Dict[Tuple[Value, Layout], Tensor] = {}
    self._frames = v1_frames.FrameCopies()
    # The v1 loops around the step that is being built.
    self._current_frames: v1_frames.Frames = ()
    self._inputs: Dict[Value, Any] = {}
    self._zero: Optional[Tensor] = None

  def finish(self) -> None:
    """Must be called after the last step."""
    self._frames.finish()

  def take(
    self, value: Value, layout: Optional[Layout], is_part: bool = False
  ) -> Tensor:
    """Returns a value's slice by `layout`, or with None its whole."""
    is_here = value in self.tensors
    if is_here and is_part:
      return self.tensors[value]
    fact = self.proof.facts[value]
    if is_here and layout and layout.matches(fact.layout):
      return self.tensors[value]
    if is_here and not (fact.layout or fact.partial or value in self._inputs):
      whole = self.tensors[value]
    else:
      whole = self._outer.find(value)
    if layout is None:
      return whole
    if (value, layout) not in self._slices or value.is_inside:
      shape = fact.shape or ()
      whole.set_shape([None] * len(shape))
      self._slices[value, layout] = slicing.take_slice(
        whole, layout, shape[layout.axis], self.find_span(layout.batch)
      )
    return self._slices[value, layout]

  def note_part(self, value: Value) -> None:
    """Says that the copy of a value here is only a part of a sum."""
    self._inputs[value] = None

  def run_on_parts(self, step: Step, indices: Sequence[int]) -> None:
    """Builds a linear step on the micro-batch's parts of some inputs."""
    self._summed = set(indices)
    self.run(step)
    self._summed = set()
    self.note_part(step.outputs[0])

  _summed: Any = frozenset()

  # Spans.

  def find_span(self, batch: Batch) -> Span:
    if batch not in self._spans:
      assert batch.parent
      with tf_graphs.without_control_inputs():
        self._spans[batch] = self._derive_span(
          batch, self.find_span(batch.parent)
        )
    return Span(*map(self._bring_here, self._spans[batch]))

  def _derive_span(self, batch: Batch, parent: Span) -> Span:
    total = self.count_total(batch)
    bounds = math_ops.cast(
      tf_compat.stack([parent.start, parent.start + parent.size]), dtypes.int64
    )
    divisor = math_ops.cast(copying.at_least_one(parent.total), dtypes.int64)
    if batch.selection is None:
      bounds = bounds * math_ops.cast(total, dtypes.int64) // divisor
    else:
      mask, coordinates = map(self._outer.find, batch.selection)
      stride = array_ops.shape(mask, out_type=dtypes.int64)[0] // divisor
      bounds = array_ops.searchsorted(coordinates[:, 0], bounds * stride)
    bounds = math_ops.cast(bounds, dtypes.int32)
    return Span(bounds[0], bounds[1] - bounds[0], total)

  def _bring_here(self, size: Any) -> Any:
    if isinstance(size, int):
      return size
    return self._frames.enter(size, self._current_frames)

  def count_examples(self, batch: Batch) -> Size:
    return self.find_span(batch).size

  def count_total(self, batch: Batch) -> Size:
    return self._outer.count_total(batch)

  def find_static_shape(self, value: Value) -> TensorShape:
    """Returns the static shape that a value has in this micro-batch."""
    fact = self.proof.facts[value]
    shape = value.tensor.shape
    if fact.layout is None:
      return shape
    sizes = [dims.as_int(x) for x in fact.shape or ()]
    span = self._spans.get(fact.layout.batch)
    folded = dims.as_int(dims.multiply(fact.layout.outer, fact.layout.inner))
    is_static = span and isinstance(span.size, int) and folded is not None
    sizes[fact.layout.axis] = span.size * folded if is_static else None  # type: ignore
    if value.node is not None and value.node.type in op_types.ENTER:
      # A loop variable may change its shape, which only the original shows.
      known = shape.as_list() if shape.ndims else [None] * len(sizes)
      sizes = [
        x if a == fact.layout.axis else known[a] for a, x in enumerate(sizes)
      ]
    return TensorShape(sizes)

  # Steps.

  def _take(self, step: Step, index: int) -> Tensor:
    is_part = index in step.parts or index in self._summed
    return self.take(step.inputs[index], step.layouts[index], is_part)

  def _compute(self, step: Step) -> List[Tensor]:
    node = step.node
    if not node.is_inside:
      outputs = super()._compute(step)
    else:
      with self._building_inside(step):
        outputs = super()._compute(step)
    if node.type in op_types.ENTER:
      self._frames.note_entry(node.attrs["frame_name"].s, outputs[0])
    elif node.type == "LoopCond":
      self._frames.note_condition(node.frames, outputs[0])
    return outputs

  @contextlib.contextmanager
  def _building_inside(self, step: Step) -> Iterator[None]:
    """Keeps the ops that are built along with a step in its v1 frame."""
    needs_helpers = (
      step.size_arguments
      or step.size_results
      or step.index_arguments
      or op_types.is_random(step.node.type)
      or step.node.type == "Mean"
      or any(
        layout and not layout.matches(self.proof.facts[x].layout)
        for x, layout in zip(step.inputs, step.layouts)
      )
    )
    if self._zero is None:
      with tf_graphs.without_control_inputs():
        self._zero = self._index * 0
    with contextlib.ExitStack() as scopes:
      scopes.enter_context(tf_functions.without_loop_pivot())
      if needs_helpers:
        inputs = [self.tensors[x] for x in step.inputs if x in self.tensors]
        # The inputs of a Merge are in different branches.
        if step.node.type not in op_types.MERGE:
          scopes.enter_context(
            self._frames.beside(v1_frames.find_anchor(inputs))
          )
      self._current_frames = step.node.frames
      yield
      self._current_frames = ()

  def _take_inputs(self, step: Step) -> List[Tensor]:
    if step.node.type not in op_types.MERGE:
      return super()._take_inputs(step)
    inputs: List[Tensor] = []
    for i, (value, layout) in enumerate(zip(step.inputs, step.layouts)):
      if self._is_back_edge(value):
        inputs.append(inputs[0])
      elif layout and not layout.matches(self.proof.facts[value].layout):
        with self._frames.beside(self.tensors[value]):
          inputs.append(self._take(step, i))
      else:
        inputs.append(self.tensors[value])
    return inputs

  def _copy(self, step: Step, inputs: Sequence[Tensor]) -> List[Tensor]:
    node, inputs = step.node, list(inputs)
    if step.form is Form.VERBATIM:
      return super()._copy(step, inputs)
    if node.marker:
      return inputs
    if step.bodies:
      return self._rebuild_control_flow(step, inputs)
    for i, argument in step.size_arguments.items():
      inputs[i] = self._scale_down(step, step.inputs[i], inputs[i], argument)
    strays = [
      self._shift_indices(step, inputs, *x)
      for x in step.index_arguments.items()
    ]
    outputs = self._copy_or_draw(step, inputs)
    for i, argument in step.size_results.items():
      assert argument.batch
      span = self.find_span(argument.batch)
      outputs[i] = _rescale(outputs[i], argument.indices, span.size, span.total)
    if node.type == "Mean" and self.proof.facts[step.outputs[0]].partial:
      outputs[0] = self._weigh_mean(step, outputs[0])
    for is_stray in strays:
      if is_stray is not None:
        outputs[0] = _fail_if(is_stray, outputs[0], node.name)
    return outputs

  def _copy_or_draw(self, step: Step, inputs: List[Tensor]) -> List[Tensor]:
    node = step.node
    if node.is_seed_access and not node.outputs:
      return []
    if not (node.draws or op_types.is_random(node.type)):
      return super()._copy(step, inputs)
    index = self._bring_here(self._index)
    if not node.draws:
      if step.batch is not None:
        replay.vary_seed(node, inputs, index)
      return super()._copy(step, inputs)
    assert self._stream
    iterations = self._iterations
    if node.frames:
      assert self._zero is not None
      iterations = self._frames.list_iterations(self._zero, node.frames)
    with ops.device(node.device) if node.device else contextlib.nullcontext():
      output = self._stream.draw(
        node,
        inputs,
        self._bring_here(self._stream.key),
        index if step.batch else -1,
        iterations,
      )
    self._describe(step, step.outputs[0], output)
    self.operations[node] = output.op
    return [output]

  def _weigh_mean(self, step: Step, mean: Tensor) -> Tensor:
    assert step.batch
    span, wide = self.find_span(step.batch), gradient_ops.upcast(mean)
    share = math_ops.cast(span.size, wide.dtype) / math_ops.cast(
      span.total, wide.dtype
    )
    # A micro-batch may have none of the rows that a mask selects.
    return math_ops.cast(math_ops.mul_no_nan(wide, share), mean.dtype)

  def _choose_type(self, step: Step) -> str:
    # In a block, this op has hidden the whole batch's size.
    is_veil = step.node.type == "PlaceholderWithDefault"
    return "Identity" if is_veil else super()._choose_type(step)

  def _choose_attrs(self, step: Step) -> tf_functions.Attributes:
    """Leaves unknown each size in an attribute that may be the batch's."""
    attrs = super()._choose_attrs(step)
    size = dims.as_int(self._batch.size)
    holds_examples = step.batch or op_types.uses_v1_container(step.node.type)
    if size is None or not holds_examples or step.form is Form.VERBATIM:
      return attrs
    for name, attr in list(attrs.items()):
      if attr.HasField("shape") or attr.list.shape:
        attrs[name] = relaxed = attr_value_pb2.AttrValue()
        relaxed.CopyFrom(attr)
        for shape in relaxed.list.shape if attr.list.shape else [relaxed.shape]:
          for dim in shape.dim:
            dim.size = dim.size if dim.size % size else -1
    return attrs

  def _describe(self, step: Step, value: Value, tensor: Tensor) -> None:
    if value.dtype == dtypes.resource or step.form is Form.VERBATIM:
      super()._describe(step, value, tensor)
    elif not (
      tensor.shape.is_fully_defined() or self.proof.facts[value].is_opaque
    ):
      tensor.set_shape(self.find_static_shape(value))

  # Sizes and indices.

  def _adapt_fill_shape(self, step: Step, sizes: List[Size]) -> List[Size]:
    layout = self.proof.facts[step.outputs[0]].layout
    if layout is not None:
      span = self.find_span(layout.batch)
      folded: Any = dims.as_int(dims.multiply(layout.outer, layout.inner))
      if folded is None:
        folded = sizes[layout.axis] // copying.at_least_one(span.total)
      sizes[layout.axis] = folded * span.size
    return sizes

  def _scale_down(
    self, step: Step, value: Value, sizes: Tensor, argument: SizeArgument
  ) -> Tensor:
    """Returns an argument, such as a shape, with the micro-batch's size in it."""
    if argument.batch is None:
      mask = _make_mask(sizes, argument.indices)
      return sizes * (1 - mask) - mask
    span, items = (
      self.find_span(argument.batch),
      self.proof.facts[value].items or (),
    )
    numbers: List[Any] = [
      dims.as_int(
        dims.divide(x, argument.batch.size) if i in argument.indices else x
      )
      for i, x in enumerate(items)
    ]
    sizes.set_shape(
      [dims.as_int(x) for x in self.proof.facts[value].shape or ()]
    )
    if None in numbers or step.node.is_inside:
      return _rescale(sizes, argument.indices, span.total, span.size)
    for i in argument.indices:
      numbers[i] = span.size if numbers[i] == 1 else numbers[i] * span.size
    return copying.pack_sizes(numbers, sizes.shape.as_list(), sizes.dtype)

  def _shift_indices(
    self, step: Step, inputs: List[Tensor], index: int, pointer: Pointer
  ) -> Optional[Tensor]:
    """Makes positions in the batch positions in the micro-batch.

    Returns:
      Whether one of them is out of range, or None if that cannot be.
    """
    layout, indices = self.proof.facts[step.outputs[0]].layout, inputs[index]
    if step.node.type in op_types.SCATTERS_ROWS:
      assert layout
      length = array_ops.reshape(inputs[2], [-1])[layout.axis]
    else:
      assert step.layouts[0]
      length = copying.read_size(inputs[0], step.layouts[0].axis)
    span = self.find_span(pointer.batch)
    start, size, length = (
      math_ops.cast(x, indices.dtype) for x in (span.start, span.size, length)
    )
    offset = length // math_ops.maximum(size, 1) * start
    if pointer.column is not None:
      width = copying.read_size(indices, -1)
      offset *= array_ops.one_hot(pointer.column, width, dtype=indices.dtype)
    inputs[index] = positions = indices - offset
    if pointer.is_proved:
      return None
    if pointer.column is not None:
      positions = positions[..., pointer.column]
    is_stray = math_ops.reduce_any((positions < 0) | (positions >= length))
    if not tf_graphs.in_xla_function():
      with placement.on_host():
        check = tf_compat.assert_op(~is_stray, [_STRAY_INDEX, step.node.name])
      inputs[index] = control_deps.identity_after([check], inputs[index])
      return None
    return is_stray

  # Branches and loops of control flow v2.

  def _rebuild_control_flow(
    self, step: Step, inputs: List[Tensor]
  ) -> List[Tensor]:
    node = step.node
    arguments = inputs[program.count_selectors(node) :]
    branches = [
      lambda body=body: self._build_body(body, arguments)
      for body in step.bodies
    ]
    with ops.device(node.device) if node.device else contextlib.nullcontext():
      if node.type in op_types.WHILE:
        outputs = self._rebuild_loop(step, arguments)
      elif node.type in op_types.CALL:
        outputs = tf_functions.compile_with_xla(branches[0])()
      elif node.type in op_types.IF:
        outputs = tf_functions.cond_v2(inputs[0], *branches)
      else:
        outputs = tf_functions.case_v2(inputs[0], branches)
    *outputs, finished = outputs
    self.operations[node] = finished.op
    for value, tensor in zip(step.outputs, outputs):
      self._describe(step, value, tensor)
    return outputs

  def _build_body(
    self,
    body: Body,
    arguments: Sequence[Tensor],
    iteration: Optional[Tensor] = None,
  ) -> List[Tensor]:
    """Returns the outputs, and then a scalar that waits for the body's effects."""
    iterations = self._iterations + ([] if iteration is None else [iteration])
    scope = MicroBatch(
      self._outer,
      self._batch,
      self._spans[self._batch],
      self._index,
      self._stream,
      iterations,
    )
    scope.tensors.update(zip(body.program.inputs, arguments))
    for step in body.steps:
      scope.run(step)
    effects = [scope.operations[x.node] for x in body.steps if x.node.must_run]
    outputs = [
      scope.take(value, layout, is_part=layout is None)
      for value, layout in zip(body.program.outputs, body.output_layouts)
    ]
    return [*outputs, control_deps.identity_after(effects, 0)]

  def _rebuild_loop(self, step: Step, arguments: List[Tensor]) -> List[Tensor]:
    condition, body = step.bodies
    carried = [
      i for i in range(len(arguments)) if i not in body.program.invariants
    ]
    shapes = [
      self._find_invariant(step, body.program.inputs[i]) for i in carried
    ]

    def merge(carry: Sequence[Tensor]) -> List[Tensor]:
      by_index = dict(zip(carried, carry))
      return [by_index.get(i, x) for i, x in enumerate(arguments)]

    def iterate(iteration: Tensor, *carry: Tensor) -> List[Tensor]:
      *outputs, zero = self._build_body(body, merge(carry), iteration)
      for i, shape in zip(carried, shapes):
        outputs[i].set_shape(shape)
      return [iteration + 1 + zero, *(outputs[i] for i in carried)]

    for i, shape in zip(carried, shapes):
      arguments[i].set_shape(shape)
    span = self._spans[self._batch]

    def goes_on(iteration: Tensor, *carry: Tensor) -> Tensor:
      if step.form is Form.MAP:
        return iteration < span.size
      return self._build_body(condition, merge(carry), iteration)[0]

    count, *results = tf_functions.while_v2(
      goes_on,
      iterate,
      [ops.convert_to_tensor(0), *(arguments[i] for i in carried)],
      shape_invariants=[TensorShape([]), *shapes],
      parallel_iterations=step.node.attrs["parallel_iterations"].i,
    )
    outputs = merge(results)
    for i in step.counters:
      outputs[i] = math_ops.cast(span.total, outputs[i].dtype)
    return [*outputs, count]

  def _find_invariant(self, loop: Step, value: Value) -> TensorShape:
    if loop.form is Form.MAP:  # No shape in its body has the batch's size.
      return value.tensor.shape
    is_opaque = self.proof.facts[value].is_opaque
    return TensorShape(None) if is_opaque else self.find_static_shape(value)

  def list_operations(self, steps: Sequence[Step]) -> List[Optional[Operation]]:
    return [self.operations.get(x.node) for x in steps]


def _make_mask(sizes: Tensor, indices: Sequence[int]) -> np.ndarray:
  mask = np.zeros(sizes.shape.as_list(), sizes.dtype.name)
  mask.flat[list(indices)] = 1
  return mask


def _rescale(
  sizes: Tensor, indices: Sequence[int], old: Size, new: Size
) -> Tensor:
  """Changes some items from a multiple of `old` to that multiple of `new`."""
  mask = _make_mask(sizes, indices)
  old, new = (
    math_ops.cast(x, sizes.dtype) for x in (copying.at_least_one(old), new)
  )
  return sizes // (old * mask + (1 - mask)) * (new * mask + (1 - mask))


def _fail_if(is_wrong: Tensor, output: Tensor, name: str) -> Tensor:
  """XLA drops assertions, so a wrong output is replaced by NaN."""
  if not output.dtype.is_floating:
    raise ValueError(
      f"Under XLA, nothing can check that `{name}` gathers integers from each "
      "example's own rows. Use `tf.gather` with `batch_dims`."
    )
  return array_ops.where_v2(
    is_wrong, math_ops.cast(np.nan, output.dtype), output
  )
