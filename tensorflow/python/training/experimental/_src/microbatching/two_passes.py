"""Computes the gradients of a loss that couples examples, in micro-batches.

This is the work behind `two_pass_gradients`, and the method of GradCache (Gao
et al., arXiv:2101.06983). The first pass encodes each micro-batch and keeps
only the outputs. The whole batch's loss is differentiated with respect to these
outputs. The second pass encodes each micro-batch again, and backpropagates its
rows of that gradient through the model.
"""

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import (
  array_ops,
  control_flow_ops,
  gradients_impl,
  math_ops,
)
from tensorflow.python.training import optimizer as optimizer_lib
from tensorflow.python.util import nest

from ..analysis import dependence, mixing
from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import (
  Gradient,
  GradsAndVars,
  MaybeOp,
  Nest,
  Operation,
  Tensor,
  TensorShape,
  Variable,
  VarList,
)
from ..gradients import barriers, dead_branches, gradient_ops, gradient_pairs
from ..graph import control_deps, placement, traversal, variable_access
from ..optimizers import nesting, scaling
from ..utils import warn
from . import accumulators, backward, batches, function_copies, replay

# The loss's gradient with respect to each output of `encode_fn`.
OutputGrads = List[Optional[Tensor]]

# How far the passes' outputs may differ, as a share of the largest output.
# Grappler may fuse or narrow the ops of each pass in a different way.
_TOLERANCES = {dtypes.float64: 1e-9, dtypes.float32: 5e-3}
_HALF_TOLERANCE = 3e-2
_PASSES_DIFFER = (
  "`encode_fn` gave other outputs in the second pass, so the gradients would "
  "be wrong. The weights are intact. It has state or randomness that cannot be "
  "replayed: an iterator, a `tf.py_function`, cuDNN's dropout, or weights that "
  "another worker moves. Put what it reads into the batch, or recompute the "
  "whole batch instead."
)


class TwoPasses:
  """Builds both passes over one batch."""

  def __init__(
    self,
    encode_fn: Callable[..., Nest],
    batch: batches.Batch,
    optimizer: Optional[optimizer_lib.Optimizer],
  ) -> None:
    self._encode_fn = encode_fn
    self._batch = batch
    self._optimizer = optimizer
    # An empty batch is encoded too, which gives the outputs their shapes.
    self._num_iterations = math_ops.maximum(batch.num_micro_batches, 1)
    self._random_key = replay.make_random_key()
    self._copies = function_copies.FunctionCopies(
      "encode_fn", batch, lambda micro_batch, _: (self._encode(micro_batch), [])
    )
    self._first = first = self._copies.first
    _check_encoder(first, batch)
    self._needs_recording = any(
      map(replay.needs_recording, traversal.ops_created_since(first.start))
    )
    self._used_handles = variable_access.handles_needed_by(first.outputs())
    written_handles = variable_access.handles_written_since(first.start)
    # Each write must count once. In a Session, the second pass can leave out
    # the writes that it does not need. Otherwise the first pass's are undone.
    used_ids = set(map(id, self._used_handles))
    self._repeats_writes = self._copies.in_function or any(
      id(handle) in used_ids for handle in written_handles
    )
    self._restored_handles = written_handles if self._repeats_writes else []

  def compute_gradients(
    self, loss_fn: Callable[..., Tensor], var_list: VarList
  ) -> Tuple[Tensor, GradsAndVars]:
    """Returns the whole batch's loss and its gradients."""
    saved_values = list(map(replay.save_variable, self._restored_handles))
    outputs, recordings = self._run_first_pass(after=saved_values)
    loss_start = control_flow_ops.no_op()
    loss = _check_loss(
      loss_fn(nest.pack_sequence_as(self._first.result, outputs))
    )
    _check_not_written(self._used_handles, loss_start)
    variables = self._select_variables(var_list, loss)
    output_grads, direct_grads = self._differentiate_loss(
      loss, outputs, variables
    )

    example_grads = self._dry_run_backward(output_grads, variables)
    encoder_grads: Dict[int, Gradient] = {}
    check: MaybeOp = loss
    if example_grads:  # Otherwise only variables of `loss_fn` are trained.
      loss_grads = [g for g in output_grads + direct_grads if g is not None]
      loss_results = [loss, *map(gradient_ops.values, loss_grads)]
      with control_deps.wait_for(loss_results):
        restores = list(
          map(replay.restore_variable, self._restored_handles, saved_values)
        )
      encoder_grads, check = self._run_second_pass(
        outputs,
        recordings,
        output_grads,
        example_grads,
        after=[*loss_results, *restores],
      )

    grads_and_vars = gradient_pairs.convert_pairs(
      (self._add_gradients(grad, encoder_grads.get(id(v)), v, check), v)
      for grad, v in zip(direct_grads, variables)
    )
    return loss, backward.rewrap_variables(grads_and_vars, var_list)

  def _encode(self, micro_batch: Nest) -> Nest:
    return batches.convert_outputs(
      self._encode_fn(micro_batch), "What `encode_fn` returns"
    )

  def _select_variables(
    self, var_list: VarList, loss: Tensor
  ) -> List[Variable]:
    """Returns the variables of `encode_fn` and of `loss_fn`, each once."""
    with self._copies.dry_run.building():
      variables = backward.select_variables(var_list, self._first.outputs())
    variables += backward.select_variables(var_list, [loss])
    return list({id(variable): variable for variable in variables}.values())

  def _run_first_pass(
    self, after: Sequence[MaybeOp]
  ) -> Tuple[List[Tensor], Optional[Tensor]]:
    """Returns the batch's outputs, and each micro-batch's recorded numbers."""

    def compute_terms(index: Tensor) -> Tuple[List[Tensor], List[MaybeOp]]:
      stream = replay.RandomStream(self._random_key, index)

      def build(micro_batch: Nest, _: Tensor) -> Tuple[Nest, GradsAndVars]:
        with stream.building():
          return self._encode(micro_batch), []

      copy = self._copies.build_in_loop(index, build)
      start, end = self._batch.bounds(index)
      rows = copy.outputs()
      rows_check = batches.assert_rows(rows, end - start)
      if self._needs_recording:
        rows.append(stream.serialize())
      return rows, [*copy.update_ops(), rows_check]

    concats = [
      accumulators.Concat(x.shape, x.dtype) for x in self._first.outputs()
    ]
    if self._needs_recording:
      concats.append(accumulators.Concat(TensorShape([1, None]), dtypes.string))
    outputs, finished = self._copies.scan(
      control_deps.identity_after(after, self._num_iterations),
      compute_terms,
      (concats, accumulators.SideEffects()),
    )
    self._copies.check_replaces_first(outputs)
    recordings = outputs.pop() if self._needs_recording else None
    with control_deps.wait_for([finished]):
      outputs = list(map(_detach_and_upcast, outputs))
    if isinstance(self._batch.size, int):
      for x in outputs:
        x.set_shape([self._batch.size, *x.shape.as_list()[1:]])
    return outputs, recordings

  def _differentiate_loss(
    self, loss: Tensor, outputs: Sequence[Tensor], variables: Sequence[Variable]
  ) -> Tuple[OutputGrads, List[Any]]:
    """Differentiates the whole batch's loss, without entering the encoder.

    The result has the gradients with respect to the outputs, and with respect
    to the variables that `loss_fn` uses directly.

    A variable has a direct gradient if `loss_fn` itself uses it.
    """
    # The optimizer is not asked, since its work on a gradient must be done only
    # once. Only its loss scale is used.
    loss_scale = nesting.loss_scale_of(self._optimizer)
    factor = None
    if loss_scale is not None:
      loss, factor = scaling.scale(loss, loss_scale())
    floats = [x for x in outputs if x.dtype.is_floating]
    grads = gradients_impl.gradients(loss, [*floats, *variables])
    if factor is not None:
      grads = [scaling.unscale(grad, factor) for grad in grads]
    grad_by_output = {
      id(x): _detach_and_upcast(ops.convert_to_tensor(grad))
      for x, grad in zip(floats, grads)
      if grad is not None
    }
    return [grad_by_output.get(id(x)) for x in outputs], grads[len(floats) :]

  def _backpropagate(
    self,
    outputs: Sequence[Tensor],
    output_grads: OutputGrads,
    variables: Sequence[Variable],
  ) -> GradsAndVars:
    """Backpropagates the gradients of `outputs` to the variables."""
    products = [
      math_ops.reduce_sum(math_ops.cast(x, grad.dtype) * grad)
      for x, grad in zip(outputs, output_grads)
      if grad is not None
    ]
    if not products or not variables:
      return []
    # An optimizer takes only a scalar loss. This one has the same gradients.
    surrogate_loss = math_ops.add_n(
      [math_ops.cast(x, products[0].dtype) for x in products]
    )
    return backward.compute_gradients(
      surrogate_loss, variables, self._optimizer
    )

  def _dry_run_backward(
    self, output_grads: OutputGrads, variables: Sequence[Variable]
  ) -> GradsAndVars:
    """Returns an example of each gradient that the second pass will compute."""
    with self._copies.dry_run.building():
      ones = [
        None if grad is None else constant_op.constant(1, grad.dtype)
        for grad in output_grads
      ]
      examples = self._backpropagate(self._first.outputs(), ones, variables)
    return [(grad, v) for grad, v in examples if grad is not None]

  def _run_second_pass(
    self,
    outputs: Sequence[Tensor],
    recordings: Optional[Tensor],
    output_grads: OutputGrads,
    example_grads: GradsAndVars,
    after: Sequence[MaybeOp],
  ) -> Tuple[Dict[int, Gradient], MaybeOp]:
    """Returns the gradients by variable id, and a check that passes agree."""
    variables = [variable for _, variable in example_grads]

    def compute_terms(index: Tensor) -> Tuple[object, ...]:
      start, end = self._batch.bounds(index)
      grad_rows = [None if g is None else g[start:end] for g in output_grads]
      recording = None if recordings is None else recordings[index]
      stream = replay.RandomStream(self._random_key, index, recording)

      def build(micro_batch: Nest, _: Tensor) -> Tuple[Nest, GradsAndVars]:
        with stream.building():
          result = self._encode(micro_batch)
        flat_result = nest.flatten(result)
        return result, self._backpropagate(flat_result, grad_rows, variables)

      copy = self._copies.build_in_loop(index, build)
      mismatches = [
        _flag_mismatch(second, first[start:end])
        for second, first, grad in zip(copy.outputs(), outputs, output_grads)
        if grad is not None
      ]
      num_mismatches = math_ops.add_n(mismatches)
      grads = [
        dead_branches.drop_dead_branch_rows(grad)
        for grad, _ in gradient_pairs.drop_missing(copy.grads_and_vars)
      ]
      updates = copy.update_ops() if self._repeats_writes else []
      return num_mismatches, grads, updates

    num_mismatches, grads, finished = self._copies.scan(
      control_deps.identity_after(after, self._num_iterations),
      compute_terms,
      (
        accumulators.DenseSum(TensorShape([]), dtypes.float32),
        [
          accumulators.make_gradient_sum(grad, variable.shape)
          for grad, variable in gradient_pairs.drop_missing(example_grads)
        ],
        accumulators.SideEffects(),
      ),
    )
    with control_deps.wait_for([finished]), placement.on_host():
      passes_agree = math_ops.equal(num_mismatches, 0)
      check = tf_compat.assert_op(passes_agree, [_PASSES_DIFFER])
    return dict(zip(map(id, variables), grads)), check

  def _add_gradients(
    self,
    direct_grad: Optional[Gradient],
    encoder_grad: Optional[Gradient],
    variable: Variable,
    check: MaybeOp,
  ) -> Optional[Gradient]:
    """Returns a variable's whole gradient, which waits for `check`."""
    total = encoder_grad
    if direct_grad is not None:
      if self._optimizer is not None:
        # The optimizer has divided the encoder's gradient by this number.
        divisor = tf_graphs.estimator_loss_divisor()
        if divisor > 1:
          direct_grad = gradient_ops.map_values(
            lambda x: x / divisor, direct_grad
          )
      if encoder_grad is not None:
        direct_grad = gradient_ops.add(direct_grad, encoder_grad)
      total = gradient_ops.merge_duplicate_rows(direct_grad)
    if self._optimizer is None or not nesting.scales_loss(self._optimizer):
      total = gradient_ops.cast(total, variable.dtype)
    return gradient_ops.map_values(
      lambda x: control_deps.identity_after([check], x), total
    )


def _check_encoder(first: function_copies.Copy, batch: batches.Batch) -> None:
  """Refuses an `encode_fn` whose dry run shows that it cannot run twice."""
  if not first.outputs():
    raise ValueError("`encode_fn` must return at least one tensor.")
  batch.check_static_rows(first.outputs())
  replay.check_no_hidden_random_ops(traversal.ops_created_since(first.start))
  for key in ops.GraphKeys.LOSSES, ops.GraphKeys.REGULARIZATION_LOSSES:
    if first.collected.get(key):
      raise ValueError(
        f"`encode_fn` adds to the collection {key!r}, which `loss_fn` cannot "
        "see. Return that term for each example, and add it in `loss_fn`."
      )
  location = _find_example_mixing(first, batch)
  if location is not None:
    warn.once(
      f"`encode_fn` has batch norm, or otherwise mixes examples, at {location}."
      " That sees only a micro-batch, so the gradients are not the whole "
      "batch's. Move it into `loss_fn`, freeze it, or recompute the whole "
      "batch instead."
    )


def _find_example_mixing(
  first: function_copies.Copy, batch: batches.Batch
) -> Optional[str]:
  """Names a moving statistic, or an op in which examples affect each other."""
  for handle in variable_access.handles_written_since(first.start):
    name = variable_access.variable_name(handle)
    if "moving_" in name:
      return name
  inputs = nest.flatten(first.micro_batch)
  finder = mixing.Finder(
    dependence.Dependence(first.start.graph, inputs, batch.static_micro_size)
  )
  for output in first.outputs():
    op = finder.meeting(output)
    if op is not None:
      return op.name
  return None


def _check_loss(loss: object) -> Tensor:
  if not isinstance(loss, Tensor) or not (
    loss.dtype.is_floating and loss.shape.is_compatible_with([])
  ):
    raise ValueError(
      f"`loss_fn` must return the whole batch's loss, a scalar, got {loss!r}."
    )
  return loss


def _check_not_written(handles: Sequence[Tensor], start: Operation) -> None:
  """Refuses a write, after `start`, to a variable that `encode_fn` uses."""
  for written in variable_access.handles_written_since(start):
    if any(written is handle for handle in handles):
      name = variable_access.variable_name(written)
      raise ValueError(
        f"`loss_fn` writes {name}, which `encode_fn` uses, so the second pass "
        "would see another value. Write it after the gradients have been "
        "computed, or give each function its own variable."
      )


def _flag_mismatch(second: Tensor, first: Tensor) -> Tensor:
  """Returns 1.0 if an output differs between the passes, and otherwise 0.0.

  Values that are not finite are ignored, so that a loss scale can skip them.
  """

  def max_finite_magnitude(x: Tensor) -> Tensor:
    return math_ops.reduce_max(
      array_ops.where_v2(
        math_ops.is_finite(x), math_ops.abs(x), array_ops.zeros([], x.dtype)
      )
    )

  tolerance = _TOLERANCES.get(second.dtype.base_dtype, _HALF_TOLERANCE)
  error = max_finite_magnitude(math_ops.cast(second, first.dtype) - first)
  scale = max_finite_magnitude(first)
  return math_ops.cast(error > tolerance * scale, dtypes.float32)


def _detach_and_upcast(x: Tensor) -> Tensor:
  """Stops gradients at `x`, and makes floats at least float32.

  The gradient with respect to a float16 output would underflow.
  """
  if not (x.dtype.is_floating or x.dtype.is_complex):
    return array_ops.identity(x)
  return barriers.detach(gradient_ops.upcast(x))
