"""Adds ops to the copy of a v1 loop or branch, which is made of raw ops.

Such a copy has no `WhileContext` that would bring outer tensors into its frame.
"""

import contextlib
from typing import Dict, Iterator, List, Sequence, Tuple

from tensorflow.python.framework import constant_op, ops
from tensorflow.python.ops import array_ops, gen_control_flow_ops

from ..compat import tf_functions, tf_graphs
from ..compat.type_aliases import Tensor

# The names of the loops around an op, outermost first.
Frames = Tuple[bytes, ...]


class FrameCopies:
  """The copies of v1 loops in one micro-batch."""

  def __init__(self) -> None:
    self._options: Dict[bytes, Tuple[bytes, int]] = {}
    self._conditions: Dict[Frames, Tensor] = {}
    self._counters: Dict[Frames, Tensor] = {}
    self._entered: Dict[Tuple[int, Frames], Tuple[Tensor, Tensor]] = {}

  def note_entry(self, frame: bytes, copy: Tensor) -> None:
    """Learns the name of a frame's copy from one of its `Enter` ops."""
    self._options[frame] = (
      copy.op.get_attr("frame_name"),
      copy.op.get_attr("parallel_iterations"),
    )

  def note_condition(self, frames: Frames, copy: Tensor) -> None:
    self._conditions[frames] = copy

  @contextlib.contextmanager
  def beside(self, anchor: Tensor) -> Iterator[None]:
    """Builds ops, constants too, in the frame and the branch of `anchor`."""
    with ops.control_dependencies([array_ops.identity(anchor)]):
      yield

  def enter(self, tensor: Tensor, frames: Frames) -> Tensor:
    """Returns a tensor from outside the frames as a constant in them."""
    if not frames:
      return tensor
    key = id(tensor), frames
    if key not in self._entered:
      outer = self.enter(tensor, frames[:-1])
      self._entered[key] = tensor, self._make_entry(outer, frames[-1], True)
    return self._entered[key][1]

  def list_iterations(self, zero: Tensor, frames: Frames) -> List[Tensor]:
    """Returns the counter of each of the frames, given a zero from outside."""
    counters: List[Tensor] = []
    for depth in range(1, len(frames) + 1):
      own = frames[:depth]
      if own not in self._counters:
        start = self._make_entry(self.enter(zero, own[:-1]), own[-1], False)
        with tf_graphs.without_control_inputs():
          self._counters[own] = gen_control_flow_ops.merge([start, start])[0]
      counters = [self._make_entry(x, own[-1], True) for x in counters]
      counters.append(self._counters[own])
    return counters

  def finish(self) -> None:
    """Closes the cycles of the counters."""
    for frames, counter in self._counters.items():
      with tf_functions.without_loop_pivot():
        _, running = gen_control_flow_ops.switch(
          counter, self._conditions[frames]
        )
        with self.beside(running):
          following = running + constant_op.constant(1)
        back_edge = gen_control_flow_ops.next_iteration(following)
      tf_graphs.replace_input(counter.op, 1, back_edge)

  def _make_entry(
    self, tensor: Tensor, frame: bytes, is_constant: bool
  ) -> Tensor:
    name, parallel_iterations = self._options[frame]
    with tf_graphs.without_control_inputs():
      entry = gen_control_flow_ops.enter(
        tensor, name, is_constant, parallel_iterations
      )
    entry.set_shape(tensor.shape)
    return entry


def find_anchor(inputs: Sequence[Tensor]) -> Tensor:
  """Returns an input that is computed anew in each iteration, if any is."""
  varying = (x for x in inputs if "is_constant" not in x.op.node_def.attr)
  return next(varying, inputs[0])
