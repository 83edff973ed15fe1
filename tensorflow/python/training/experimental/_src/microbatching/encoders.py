"""What an `encode_fn` and its `loss_fn` must be like for two passes."""

from typing import Sequence

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.util import nest

from ..analysis import dependence, mixing
from ..compat import tf_compat
from ..compat.type_aliases import MaybeOp, Operation, Tensor
from ..graph import placement, traversal, variable_access
from ..utils import warn
from . import batches, copies, per_example, randomness

_LOSSES = ops.GraphKeys.LOSSES, ops.GraphKeys.REGULARIZATION_LOSSES
# Of the largest output. Grappler may fuse or narrow each pass in its own way.
_TOLERANCES = {dtypes.float64: 1e-9, dtypes.float32: 5e-3}
_HALF_TOLERANCE = 3e-2
_DIFFERENT = (
  "`encode_fn` gave other outputs in the second pass, so the gradients would "
  "be wrong. It has state or randomness that cannot be replayed: an iterator, "
  "a `tf.py_function`, cuDNN's dropout, or weights that another worker moves. "
  "Put what it reads into the batch, or recompute the whole batch instead."
)


def check(first: copies.Copy, batch: batches.Batch) -> None:
  """Refuses, or warns of, what the first copy of `encode_fn` shows."""
  if not first.outputs():
    raise ValueError("`encode_fn` must return at least one tensor.")
  per_example.check_static(first.outputs(), batch)
  randomness.check_in_reach(traversal.ops_created_since(first.start))
  for key in filter(first.collected.get, _LOSSES):
    raise ValueError(
      f"`encode_fn` adds to the collection {key!r}, "
      "which `loss_fn` cannot see. Return that term for each example, and add "
      "it in `loss_fn`."
    )
  written = map(
    variable_access.variable_name,
    variable_access.handles_written_since(first.start),
  )
  places = [name for name in written if "moving_" in name]
  graph, inputs = first.start.graph, nest.flatten(first.micro_batch)
  finder = mixing.Finder(
    dependence.Dependence(graph, inputs, batch.static_size)
  )
  meetings = filter(None, map(finder.meeting, first.outputs()))
  for place in [*places, *(op.name for op in meetings)][:1]:
    warn.once(
      f"`encode_fn` has batch norm, or otherwise mixes examples, at {place}. "
      "That sees only a micro-batch, so the gradients are not the whole "
      "batch's. Move it into `loss_fn`, freeze it, or recompute the whole "
      "batch instead."
    )


def check_unwritten(used: Sequence[Tensor], start: Operation) -> None:
  """Refuses a write, after `start`, to a variable that `encode_fn` uses."""
  for source in variable_access.handles_written_since(start):
    if any(source is each for each in used):
      name = variable_access.variable_name(source)
      raise ValueError(
        f"`loss_fn` writes {name}, which `encode_fn` uses, so "
        "the second pass would see another value. Write it after the gradients "
        "have been computed, or give each function its own."
      )


def differs(output: Tensor, earlier: Tensor) -> Tensor:
  """1 if the second pass's output is not the first's; an overflow may pass."""
  tolerance = _TOLERANCES.get(output.dtype.base_dtype, _HALF_TOLERANCE)
  gap = math_ops.cast(output, earlier.dtype) - earlier
  largest, scale = (
    math_ops.reduce_max(
      array_ops.where_v2(
        math_ops.is_finite(x), math_ops.abs(x), array_ops.zeros([], x.dtype)
      )
    )
    for x in (gap, earlier)
  )
  return math_ops.cast(largest > tolerance * scale, dtypes.float32)


def check_same(differences: Tensor) -> MaybeOp:
  """An op that fails the run unless the sum of `differs` is 0."""
  with placement.on_host():
    return tf_compat.assert_op(math_ops.equal(differences, 0), [_DIFFERENT])
