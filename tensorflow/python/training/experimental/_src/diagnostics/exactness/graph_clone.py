"""A session of our own, on a copy of the part of a graph that is checked.

It has its own variables and no randomness, and it reads no input. So the user's
session stays as it was, and its graph may be finalized.
"""

from typing import Any, Dict, List, Mapping, Sequence, Set

import numpy as np
from tensorflow.core.framework import graph_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import session as session_lib
from tensorflow.python.framework import dtypes, importer, ops
from tensorflow.python.ops import (
  array_ops,
  gen_resource_variable_ops,
  math_ops,
  state_ops,
)

from ...compat import tf_variables
from ...compat.type_aliases import Operation, Session, Tensor, Variable
from ...graph import traversal, variable_access
from .. import samples, sessions
from . import freeze_random_ops

_BUCKETS = 251  # A prime, so that no axis of a tensor folds onto itself.


class GraphClone:
  """Runs the user's tensors by their names.

  Attributes:
    ops: The user's ops that the fetched tensors need, oldest first.
    functions: The graph's functions, by name.
    restless: The names of ops whose randomness or state it cannot hold still.
  """

  def __init__(
    self, session: Session, fetched: Sequence[Tensor], fed: Sequence[Tensor]
  ) -> None:
    self._source = sessions.unwrap_session(session)
    graph = session.graph
    whole = graph.as_graph_def()
    freeze_random_ops.hold_still(whole)
    self.functions = {f.signature.name: f for f in whole.library.function}
    self._stand_ins = {x.name: f"fed_for_check/{i}" for i, x in enumerate(fed)}
    nodes = self._with_placeholders(whole, fed)
    needed = _behind(nodes, [self._name(x) for x in fetched])
    listed = graph.get_operations()
    self.ops = [op for op in listed if op.name in needed]
    samples.check_self_contained(self.ops, fed)
    self.restless = freeze_random_ops.restless(
      (nodes[op.name] for op in self.ops), self.functions
    )
    self._tables = [
      op.name
      for op in (
        getattr(x, "op", x)
        for x in graph.get_collection(ops.GraphKeys.TABLE_INITIALIZERS)
      )
      if any(
        "Table" in x.type and x.name in needed
        for x in traversal.ancestors([op])
      )
    ]
    kept = needed | _behind(nodes, self._tables) | set(self._stand_ins.values())
    part = graph_pb2.GraphDef(library=whole.library, versions=whole.versions)
    part.node.extend(node for name, node in nodes.items() if name in kept)
    for node in part.node:
      node.device = ""
      node.attr.pop("_class", None)
    with ops.Graph().as_default() as self._graph:
      importer.import_graph_def(part, name="")
    self._written: Dict[Tensor, np.ndarray] = {}
    self._resets: List[Operation] = []
    self._folded: Dict[str, List[Tensor]] = {}
    config = config_pb2.ConfigProto(allow_soft_placement=True)
    config.gpu_options.allow_growth = True
    self._session = session_lib.Session(graph=self._graph, config=config)

  def close(self) -> None:
    self._session.close()

  def load(self, jittered: Sequence[Variable]) -> None:
    """Copies the variables that it needs, one by one.

    Those in `jittered` get noise, since a layer that starts at zero would hide
    what is behind it.
    """
    noisy = {part.op for v in jittered for part in tf_variables.components(v)}
    written = {x.op for x in variable_access.handles_written_by(self.ops)}
    holders = [
      op for op in self.ops if op.type in ("VarHandleOp", "VariableV2")
    ]
    with self._graph.as_default():
      writers = list(map(self._writer, holders))
    random = np.random.RandomState(0)
    for holder, writer in zip(holders, writers):
      value = np.asarray(self._source.run(sessions.find_variable_read(holder)))
      if holder in noisy:
        wide = value.astype(np.float64)
        noise = random.standard_normal(value.shape) * 0.05 * (wide.std() or 1)
        value = (wide + noise).astype(value.dtype)
      self._session.run(writer, {writer.inputs[1]: value})
      if holder in written:
        self._written[writer.inputs[1]] = value
        self._resets.append(writer)
    if self._tables:
      self._session.run(self._tables)

  def reset(self) -> None:
    """Undoes what runs have written."""
    if self._resets:
      self._session.run(self._resets, self._written)

  def own(self, tensor: Tensor) -> Tensor:
    return self._graph.get_tensor_by_name(self._name(tensor))

  def folded(self, tensor: Tensor) -> List[Tensor]:
    """A tensor's size, and a few sums that are linear in it."""
    if tensor.name not in self._folded:
      with self._graph.as_default():
        flat = array_ops.reshape(self.own(tensor), [-1])
        size = array_ops.size(flat)
        wide = math_ops.cast(flat, dtypes.float64)
        rows = array_ops.pad(wide, [[0, -size % _BUCKETS]])
        sums = math_ops.reduce_sum(array_ops.reshape(rows, [-1, _BUCKETS]), 0)
      self._folded[tensor.name] = [size, sums]
    return self._folded[tensor.name]

  def run(self, fetches: object, feeds: Mapping[Tensor, object]) -> Any:
    """`fetches` are its own tensors, and the keys of `feeds` the user's."""
    return self._session.run(
      fetches, {self.own(k): v for k, v in feeds.items()}
    )

  def _name(self, tensor: Tensor) -> str:
    stand_in = self._stand_ins.get(tensor.name)
    return tensor.name if stand_in is None else stand_in + ":0"

  def _with_placeholders(
    self, whole: graph_pb2.GraphDef, fed: Sequence[Tensor]
  ) -> Dict[str, NodeDef]:
    """The nodes by name, with each fed tensor cut off from its op."""
    replaced = dict(self._stand_ins)
    for x in fed:
      stand_in = self._stand_ins[x.name]
      node = whole.node.add(name=stand_in, op="Placeholder")
      node.attr["dtype"].type = x.dtype.base_dtype.as_datatype_enum
      replaced["^" + x.op.name] = "^" + stand_in
      if x.value_index == 0:
        replaced[x.op.name] = stand_in
    for node in whole.node:
      node.input[:] = [replaced.get(name, name) for name in node.input]
    return {node.name: node for node in whole.node}

  def _writer(self, holder: Operation) -> Operation:
    target = self.own(holder.outputs[0])
    value = array_ops.placeholder(holder.get_attr("dtype"))
    if holder.type == "VariableV2":
      return state_ops.assign(target, value, validate_shape=False).op
    return gen_resource_variable_ops.assign_variable_op(target, value)


def _behind(nodes: Mapping[str, NodeDef], roots: Sequence[str]) -> Set[str]:
  """The names of the nodes that tensors or ops of these names need."""
  found: Set[str] = set()
  pending = list(roots)
  while pending:
    name = pending.pop().lstrip("^").partition(":")[0]
    if name not in found:
      found.add(name)
      pending += nodes[name].input
  return found
