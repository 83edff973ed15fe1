"""Builds the ops of a plan's steps for one micro-batch.

A per-example value is the micro-batch's slice, and a partial value its part.
Any other value is the same as for the whole batch. So `tf.shape(x)[0]` is still
the whole batch's size, and is scaled down only where an op takes it as a shape.
"""

import contextlib
from typing import Any, Dict, Iterator, List, Optional, Sequence, Set, Tuple

from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..analysis import dims
from ..analysis.facts import Batch, Layout
from ..analysis.program import Value
from ..analysis.steps import Form, Step
from ..compat import tf_compat, tf_functions, tf_graphs
from ..compat.type_aliases import Tensor, TensorShape
from ..graph import op_types, placement
from . import copying, replay, rescaling, slicing, v1_frames, v2_bodies
from .copying import Size
from .slicing import Span


class MicroBatch(copying.Scope):
  """The copies of the steps for one micro-batch, or for a branch in it.

  Attributes:
    span: Where the micro-batch lies in the batch of the inputs.
  """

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
    self.span = span
    self._spans = {batch: span}
    self._index = ops.convert_to_tensor(index)
    self._iterations = list(iterations)
    self._slices: Dict[Tuple[Value, Layout], Tensor] = {}
    self._frames = v1_frames.FrameCopies()
    # The v1 loops around the step that is being built.
    self._current_frames: v1_frames.Frames = ()
    self._summed_inputs: Dict[Step, Sequence[int]] = {}
    self._summed_outputs: Set[Value] = set()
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
    if is_here and not (
      fact.layout or fact.partial or value in self._summed_outputs
    ):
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

  def run_on_parts(self, step: Step, indices: Sequence[int]) -> None:
    """Builds a linear step on the micro-batch's parts of some inputs."""
    self._summed_inputs[step] = indices
    self.run(step)
    self._summed_outputs.add(step.outputs[0])

  def open_body(self, iteration: Optional[Tensor]) -> "MicroBatch":
    """Returns a scope for a branch, or for one iteration of a loop."""
    iterations = self._iterations + ([] if iteration is None else [iteration])
    return MicroBatch(
      self._outer, self._batch, self.span, self._index, self._stream, iterations
    )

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
    folded = dims.as_int(dims.multiply(fact.layout.outer, fact.layout.inner))
    sizes[fact.layout.axis] = None
    if fact.layout.batch is self._batch and isinstance(self.span.size, int):
      sizes[fact.layout.axis] = folded and folded * self.span.size
    if value.node is not None and value.node.type in op_types.ENTER:
      # A loop variable may change its shape, which only the original shows.
      known = shape.as_list() if shape.ndims else [None] * len(sizes)
      sizes = [
        x if a == fact.layout.axis else known[a] for a, x in enumerate(sizes)
      ]
    return TensorShape(sizes)

  # Steps.

  def _take(self, step: Step, index: int) -> Tensor:
    is_part = index in step.parts or index in self._summed_inputs.get(step, ())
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
      if self.is_back_edge(value):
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
      with placement.on_device_of(node):
        *outputs, finished = v2_bodies.rebuild(self, step, inputs)
      self.operations[node] = finished.op
      for value, tensor in zip(step.outputs, outputs):
        self._describe(step, value, tensor)
      return outputs

    for i in step.size_arguments:
      inputs[i] = self._scale_down(step, i, inputs[i])
    is_stray = None
    for i, pointer in step.index_arguments.items():
      length = self._find_indexed_length(step, inputs)
      span = self.find_span(pointer.batch)
      inputs[i], is_stray = rescaling.shift_indices(
        inputs[i], pointer, length, span, node.name
      )
    outputs = self._copy_or_draw(step, inputs)
    for i, (indices, batch) in step.size_results.items():
      assert batch
      span = self.find_span(batch)
      outputs[i] = rescaling.rescale(outputs[i], indices, span.size, span.total)
    if (
      step.batch
      and node.type == "Mean"
      and self.proof.facts[step.outputs[0]].partial
    ):
      outputs[0] = rescaling.weigh_mean(outputs[0], self.find_span(step.batch))
    if is_stray is not None:
      outputs[0] = rescaling.replace_by_nan_if(is_stray, outputs[0], node.name)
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
    with placement.on_device_of(node):
      output = self._stream.draw(
        node,
        inputs,
        self._bring_here(self._stream.keys),
        index if step.batch else -1,
        iterations,
      )
    self._describe(step, step.outputs[0], output)
    self.operations[node] = output.op
    return [output]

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
    facts = self.proof.facts
    is_handle = value.dtype == dtypes.resource
    if step.form is Form.VERBATIM or (is_handle and not facts[value].container):
      super()._describe(step, value, tensor)
    elif not (tensor.shape.is_fully_defined() or facts[value].is_opaque):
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

  def _scale_down(self, step: Step, index: int, sizes: Tensor) -> Tensor:
    """Puts the micro-batch's size into an argument, such as a shape."""
    argument, fact = (
      step.size_arguments[index],
      self.proof.facts[step.inputs[index]],
    )
    sizes.set_shape([dims.as_int(x) for x in fact.shape or ()])
    if argument.batch is None:
      return rescaling.forget_sizes(sizes, argument.indices)
    span = self.find_span(argument.batch)
    if step.node.is_inside:  # The op must still wait for its own argument.
      return rescaling.rescale(sizes, argument.indices, span.total, span.size)
    return rescaling.scale_down(sizes, fact, argument, span)

  def _find_indexed_length(self, step: Step, inputs: Sequence[Tensor]) -> Size:
    """Returns the size of the axis that a gather or a scatter indexes."""
    if step.node.type in op_types.SCATTERS_ROWS:
      layout = self.proof.facts[step.outputs[0]].layout
      assert layout
      return array_ops.reshape(inputs[2], [-1])[layout.axis]
    assert step.layouts[0]
    return copying.read_size(inputs[0], step.layouts[0].axis)
