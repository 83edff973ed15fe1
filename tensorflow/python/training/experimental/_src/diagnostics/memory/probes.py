"""Finds the buffers of a training step at one size, without training.

A *probe* is a traced run of the gradients and the loss. The variables and the
update are added from the graph, so that no weight changes. No trace shows XLA's
buffers, so under XLA a probe asks the compiler instead.
"""

import contextlib
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Set

import numpy as np
from tensorflow.core.protobuf import config_pb2, meta_graph_pb2
from tensorflow.python.framework import errors, ops
from tensorflow.python.grappler import item
from tensorflow.python.ops import control_flow_util, gen_array_ops

from ...compat.type_aliases import (
  FeedDict,
  GradAndVar,
  Operation,
  Session,
  Tensor,
)
from ...gradients import gradient_ops
from ...graph import (
  op_types,
  split_traces,
  tensor_sizes,
  traversal,
  variable_access,
)
from .. import samples, sessions
from . import (
  compiled_graph,
  devices,
  simulation,
  timeline,
  traces,
  update_estimate,
)
from .timeline import Buffer, OpRun, Timeline

# Several clusters take more than one would, since each holds its inputs until
# it ends.
_XLA_MARGIN = 1.25


class Probe(NamedTuple):
  """A training step's buffers, and the limit of each device's BFC pool."""

  buffers: List[Buffer]
  pool_limits: Dict[str, int]


class Prober:
  """Runs probes of one model in one session.

  Args:
    session: The user's session.
    grads_and_vars: The gradients to run, and their variables.
    sample: The examples to feed, which are repeated as needed.
    size_tensor: The micro-batch size of a loop in the graph. If it is None, the
      fed batch is the micro-batch.
    accumulation_steps: See `update_estimate.AccumulationSteps`.

  Attributes:
    batch_size: With a `size_tensor`, the size of the whole batch; else None.
    ops: The ops that a probe runs, parents first.
  """

  def __init__(
    self,
    session: Session,
    grads_and_vars: Sequence[GradAndVar],
    sample: samples.Sample,
    size_tensor: Optional[Tensor],
    accumulation_steps: update_estimate.AccumulationSteps,
  ) -> None:
    self._graph = session.graph
    self._session = sessions.unwrap_session(session)
    self._sample, self._size_tensor = sample, size_tensor
    fed = [*sample.arrays, *sample.other_feeds]
    if size_tensor is None:
      self.batch_size, varied = None, list(sample.arrays)
    else:
      self.batch_size, varied = sample.size, [size_tensor]
      fed.append(size_tensor)

    roots = [
      tensor.op
      for gradient, _ in grads_and_vars
      for tensor in gradient_ops.component_tensors(gradient)
    ]
    needed = samples.find_needed_ops(roots, fed)
    samples.check_self_contained(traversal.topological_order(needed), fed)
    if not any(op in needed for x in varied for op in x.consumers()):
      raise ValueError(
        f"The gradients do not depend on {varied[0].name}, so its size changes "
        "nothing. Pass the tensors that they were built from."
      )
    self._losses = find_losses(needed, fed)
    needed |= samples.find_needed_ops([x.op for x in self._losses], fed)
    self.ops = traversal.topological_order(needed)
    self._uses_xla = any(traces.is_marked_for_xla(x.node_def) for x in self.ops)
    self._update = update_estimate.UpdateEstimator(
      grads_and_vars, needed, accumulation_steps
    )
    self._written_variable_ops = [
      handle.op for handle in variable_access.handles_written_by(self.ops)
    ]
    self._session_devices = devices.list_devices(session)

  def count_fed_examples(self, size: int) -> int:
    """Returns how many examples a probe at this micro-batch size is fed."""
    if self.batch_size is None:
      return size
    if self._sample.is_fixed:
      return self.batch_size
    return min(2 * size, self.batch_size)  # Two iterations of the loop will do.

  def run(self, size: int) -> Probe:
    """Runs a probe at this micro-batch size."""
    indices = np.arange(self.count_fed_examples(size)) % self._sample.size
    feeds = self._sample.make_feeds(indices)
    if self._size_tensor is not None:
      feeds[self._size_tensor] = size
    if self._uses_xla:
      return Probe(self._ask_compiler(size, feeds), {})
    # The gradients are fetched as ops, so that each is freed once it is made.
    fetches = [x.op for x in self._update.gradient_tensors] + self._losses
    with sessions.preserve_variables(self._session, self._written_variable_ops):
      trace = self._trace(fetches, feeds)
    if traces.has_xla_clusters(trace):
      self._uses_xla = True
      return self.run(size)
    traced = traces.read_timeline(trace, self._graph)
    traced = timeline.split_in_place_ops(traced)
    op_devices = traces.find_op_devices(trace)
    placer = devices.Placer(self._session_devices, op_devices)
    pool_limits = {
      device: devices.find_pool_limit(self._session, device)
      for device in traces.find_bfc_devices(trace)
    }
    return Probe(self._add_rest_of_step(traced, placer), pool_limits)

  def simulate_one_example(self) -> List[Buffer]:
    """Returns a step's buffers with no run, if one op runs at a time."""
    placer = devices.Placer(self._session_devices, {})
    return self._add_rest_of_step(self._simulate(1, placer), placer)

  def _simulate(self, size: int, placer: devices.Placer) -> Timeline:
    times = {op: float(i) for i, op in enumerate(self.ops)}
    return simulation.simulate(times, self._infer_sizes(size), placer)

  def _ask_compiler(self, size: int, feeds: FeedDict) -> List[Buffer]:
    """Returns the buffers of a compiled step, followed by a simulated one.

    TensorFlow runs a cluster's own ops until it has compiled that cluster for
    the inputs' shapes. So a size must fit both ways.
    """
    placer = devices.Placer(self._session_devices, {})
    results = [*self._update.gradient_tensors, *self._losses]
    device = placer.device_of(results[0].op)
    needed = compiled_graph.count_temporaries(self.ops, feeds, results, device)
    step = self._simulate(size, placer)
    launch = OpRun("XLA", "XlaLaunch", -1)
    for op_run in step.op_runs.values():
      op_run.parents = op_run.parents or [launch]
    scratch = Buffer(launch, device, int(_XLA_MARGIN * needed), -2)
    scratch.end, scratch.is_scratch = launch.end, True
    fed_bytes = sum(
      tensor_sizes.num_bytes(np.asarray(value).size, x.dtype)
      for x, value in feeds.items()
    )
    fed = Buffer(OpRun("_arg_feeds", "_Arg", -2), device, fed_bytes)
    step = step._replace(buffers=[fed, scratch, *step.buffers])
    return self._add_rest_of_step(step, placer)

  def _trace(self, fetches: object, feeds: FeedDict) -> config_pb2.RunMetadata:
    try:
      return traces.run(self._session, fetches, feeds, with_graphs=True)[1]
    except errors.InvalidArgumentError as error:
      if "disable_output_partition_graphs" not in error.message:
        raise
    return traces.run(self._session, fetches, feeds)[1]

  def _add_rest_of_step(
    self, probe: Timeline, placer: devices.Placer
  ) -> List[Buffer]:
    """Returns the probe's buffers, with the variables and the update."""
    buffers = simulation.add_persistent_buffers(
      probe.buffers, self._graph, placer
    )
    return buffers + self._update.estimate(probe, placer)

  def _infer_sizes(self, size: int) -> Callable[[Tensor], int]:
    """Returns a map from tensor to bytes, by Grappler's inference of shapes.

    A length that Grappler cannot infer counts as 1.
    """
    fed_shapes = {
      tensor: np.asarray(value).shape
      for tensor, value in self._sample.other_feeds.items()
    }
    for tensor, array in self._sample.arrays.items():
      fed_shapes[tensor] = (self.count_fed_examples(size), *array.shape[1:])
    # Grappler does not trust the shapes of placeholders, so these replace them.
    with ops.Graph().as_default() as graph, ops.name_scope("stand_in_for_size"):
      stand_ins = {
        tensor.name: gen_array_ops.empty(
          np.array(shape, np.int32), tensor.dtype.base_dtype
        ).name
        for tensor, shape in fed_shapes.items()
      }
    meta = meta_graph_pb2.MetaGraphDef(graph_def=self._graph.as_graph_def())
    meta.graph_def.node.extend(graph.as_graph_def().node)
    for node in meta.graph_def.node:
      node.input[:] = [
        stand_ins.get(x if ":" in x else x + ":0", x) for x in node.input
      ]
    fetches = meta.collection_def[ops.GraphKeys.TRAIN_OP].node_list.value
    fetches.extend(x.op.name for x in self._update.gradient_tensors)
    outputs_by_op = item.Item(meta).GetOpProperties()

    def bytes_of(tensor: Tensor) -> int:
      static_shape = tensor.shape.as_list() if tensor.shape else []
      num_elements = np.prod([length or 1 for length in static_shape])
      outputs = outputs_by_op.get(tensor.op.name, [])
      if tensor.value_index < len(outputs):
        dims = outputs[tensor.value_index].shape.dim
        inferred = np.prod([max(dim.size, 1) for dim in dims])
        num_elements = max(num_elements, inferred)
      return tensor_sizes.num_bytes(int(num_elements), tensor.dtype)

    return bytes_of


def find_losses(needed: Set[Operation], fed: Sequence[Tensor]) -> List[Tensor]:
  """Returns the differentiated tensors, and the scalar results of loops.

  A training step mostly fetches its loss, and the ops that only the loss needs
  take memory too. They also hold their inputs, so that the backward pass may be
  unable to overwrite those.

  Args:
    needed: The ops that the gradients need.
    fed: The tensors that have values. A loss that needs others is left out.
  """
  forward_ops = set(filter(None, map(_find_forward_op, needed)))
  inner_ops = traversal.ancestors(
    parent for op in forward_ops for parent in traversal.parents(op)
  )
  losses = [x for op in forward_ops - inner_ops for x in op.outputs[:1]]
  for op in _find_loop_results(needed):
    losses += [x for x in op.outputs if x.shape.ndims == 0]
  return [
    loss
    for loss in sorted(losses, key=lambda x: x.name)
    if loss.dtype.is_floating and _can_fetch(loss, needed, fed)
  ]


def _find_forward_op(op: Operation) -> Optional[Operation]:
  """Returns "tower/Mean" for an op named "gradients/tower/Mean_grad/Tile"."""
  name, separator, _ = op.name.partition("_grad/")
  while separator and "/" in name:
    name = name.partition("/")[2]
    with contextlib.suppress(KeyError):
      found = op.graph.get_operation_by_name(name)
      return None if split_traces.was_traced(found) else found
  return None


def _find_loop_results(needed: Set[Operation]) -> Set[Operation]:
  """Returns the ops that yield any result of a loop that `needed` runs."""
  candidates = set(needed)
  for op in needed:
    if op.type == "LoopCond":  # A v1 loop has one Switch and Exit per result.
      for switch in op.outputs[0].consumers():
        candidates.update(x for y in switch.outputs for x in y.consumers())
  return {op for op in candidates if op.type in op_types.LOOP_RESULT}


def _can_fetch(
  loss: Tensor, needed: Set[Operation], fed: Sequence[Tensor]
) -> bool:
  extra_ops = samples.find_needed_ops([loss.op], fed) - needed
  try:
    samples.check_self_contained(list(extra_ops), fed)
  except ValueError:
    return False
  context = control_flow_util.GetOutputContext(loss.op)
  is_in_loop = control_flow_util.GetContainingWhileContext(context) is not None
  return loss.graph.is_fetchable(loss.op) and not is_in_loop
