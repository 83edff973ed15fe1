"""Runs the gradients at one size, and tells a whole step's buffers."""

from typing import Callable, Dict, List, NamedTuple, Optional, Sequence

import numpy as np
from tensorflow.core.protobuf import config_pb2, meta_graph_pb2
from tensorflow.python.framework import dtypes, errors, ops
from tensorflow.python.grappler import item
from tensorflow.python.ops import gen_array_ops

from ...compat.type_aliases import (
  FeedDict,
  GradAndVar,
  Operation,
  Session,
  Tensor,
)
from ...gradients import gradient_ops
from ...graph import traversal, variable_access
from .. import samples, sessions
from . import (
  devices,
  in_place,
  loss_tensors,
  persistent_buffers,
  simulation,
  traces,
  update_estimate,
)

_XLA = (
  "The gradients are compiled with XLA, whose buffers no trace shows. Find the "
  "size without XLA."
)


class Probe(NamedTuple):
  """A training step's buffers, and the size of each device's pool, if any."""

  buffers: List[traces.Buffer]
  pools: Dict[str, int]


class Prober:
  """One model in one session.

  Attributes:
    most: The largest size that means anything, if there is one.
    ops: Those that a probe runs, parents first.
  """

  def __init__(
    self,
    session: Session,
    pairs: Sequence[GradAndVar],
    sample: samples.Sample,
    size: Optional[Tensor],
    steps: update_estimate.Steps,
  ) -> None:
    self._graph = session.graph
    self._session = sessions.unwrap_session(session)
    self._sample, self._size = sample, size
    self.most = None if size is None else sample.size
    fed = [*sample.arrays, *sample.others, *([] if size is None else [size])]
    roots = [x.op for g, _ in pairs for x in gradient_ops.component_tensors(g)]
    needed = samples.ops_run(roots, fed)
    samples.check_self_contained(traversal.topological_order(needed), fed)
    varied = list(sample.arrays) if size is None else [size]
    if not any(op in needed for x in varied for op in x.consumers()):
      raise ValueError(
        f"The gradients do not depend on {varied[0].name}, so its size changes "
        "nothing. Pass the tensors that they were built from."
      )
    self._losses = loss_tensors.behind(needed, fed)
    needed |= samples.ops_run([x.op for x in self._losses], fed)
    self.ops = traversal.topological_order(needed)
    if any(_is_compiled(op) for op in self.ops):
      raise ValueError(_XLA)
    self._update = update_estimate.Update(pairs, needed, steps)
    self._written = [x.op for x in variable_access.handles_written_by(self.ops)]
    self._devices = devices.listed(session)

  def rows(self, size: int) -> int:
    """How many examples a probe is fed. Of a loop, it runs two turns."""
    if self._size is None:
      return size
    whole = self._sample.size
    return whole if self._sample.is_fixed else min(2 * size, whole)

  def run(self, size: int) -> Probe:
    """The buffers of a step, with the gradients' own from a traced run."""
    rows = np.arange(self.rows(size)) % self._sample.size
    feeds = dict(self._sample.others)
    feeds.update((x, array[rows]) for x, array in self._sample.arrays.items())
    if self._size is not None:
      feeds[self._size] = size
    # As ops, so that each gradient is freed once it is made.
    targets = [x.op for x in self._update.gradients]
    with sessions.preserve_variables(self._session, self._written):
      trace = self._trace(targets + self._losses, feeds)
    if traces.ran_xla(trace):
      raise ValueError(_XLA)
    traced = in_place.listed_apart(traces.read(trace, self._graph))
    placer = devices.Placer(self._devices, traces.op_devices(trace))
    pools = {
      name: devices.pool_limit(self._session, name)
      for name in traces.pooled_devices(trace)
    }
    return Probe(self._whole_step(traced, placer), pools)

  def estimate_one(self) -> List[traces.Buffer]:
    """Those of a step on one example, with no run, in the leanest schedule."""
    times = {op: float(i) for i, op in enumerate(self.ops)}
    placer = devices.Placer(self._devices, {})
    estimated = simulation.buffers(times, self._sizes_for_one(), placer)
    return self._whole_step(estimated, placer)

  def _trace(self, fetches: object, feeds: FeedDict) -> config_pb2.RunMetadata:
    try:
      return traces.run(self._session, fetches, feeds, True)[1]
    except errors.InvalidArgumentError as error:
      if "disable_output_partition_graphs" not in error.message:
        raise
    return traces.run(self._session, fetches, feeds)[1]

  def _whole_step(
    self, probe: traces.Timeline, placer: devices.Placer
  ) -> List[traces.Buffer]:
    every = persistent_buffers.with_variables(probe.found, self._graph, placer)
    return every + self._update.buffers(probe, placer)

  def _sizes_for_one(self) -> Callable[[Tensor], int]:
    """By Grappler's inference of shapes; a length that it misses is 1."""
    meta = meta_graph_pb2.MetaGraphDef(graph_def=self._graph.as_graph_def())
    shapes = {x: np.asarray(v).shape for x, v in self._sample.others.items()}
    for x, array in self._sample.arrays.items():
      shapes[x] = (self.rows(1), *array.shape[1:])
    # Not placeholders, whose shapes Grappler does not trust.
    with ops.Graph().as_default() as made, ops.name_scope("stand_in_for_size"):
      stand_ins = {
        x.name: gen_array_ops.empty(
          np.array(shape, np.int32), x.dtype.base_dtype
        ).name
        for x, shape in shapes.items()
      }
    meta.graph_def.node.extend(made.as_graph_def().node)
    for node in meta.graph_def.node:
      node.input[:] = [
        stand_ins.get(x if ":" in x else x + ":0", x) for x in node.input
      ]
    fetched = meta.collection_def[ops.GraphKeys.TRAIN_OP].node_list.value
    fetched.extend(x.op.name for x in self._update.gradients)
    inferred = item.Item(meta).GetOpProperties()

    def size_of(x: Tensor) -> int:
      if x.dtype in (dtypes.variant, dtypes.resource):
        return 0
      lengths = [[n or 1 for n in x.shape.as_list()] if x.shape else []]
      for each in inferred.get(x.op.name, [])[x.value_index :][:1]:
        lengths.append([max(dim.size, 1) for dim in each.shape.dim])
      return x.dtype.size * int(max(map(np.prod, lengths)))

    return size_of


def _is_compiled(op: Operation) -> bool:
  attrs = op.node_def.attr
  return any(
    k in attrs and attrs[k].b for k in ("_XlaCompile", "_XlaMustCompile")
  )
