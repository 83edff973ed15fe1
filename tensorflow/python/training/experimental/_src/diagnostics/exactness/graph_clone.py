"""Copies the part of a graph that is checked into a session of its own.

The clone has its own variables and no randomness, and it reads no input. So the
user's session stays as it was, and its graph may be finalized.
"""

from typing import Any, Dict, List, Mapping, Optional, Sequence, Set, Tuple

import numpy as np
from tensorflow.core.framework import graph_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import session as session_lib
from tensorflow.python.framework import importer, ops
from tensorflow.python.ops import (
  array_ops,
  gen_resource_variable_ops,
  state_ops,
)

from ...compat import tf_variables
from ...compat.type_aliases import Graph, Operation, Session, Tensor, Variable
from ...graph import op_types, traversal, variable_access
from ...reduction import divisors
from .. import samples, sessions
from . import freeze_random_ops

# The noise on a weight is this share of the weight's standard deviation.
_NOISE_SCALE = 0.05


class GraphClone:
  """Runs copies of the user's tensors, which it finds by their names.

  Args:
    session: The user's session.
    fetched: The user's tensors that will be fetched.
    fed: The user's tensors that will be fed.

  Attributes:
    ops: The user's ops that the fetched tensors need, oldest first.
    functions: The graph's functions, by name.
    unfrozen: The names of the ops whose randomness or state remains.
  """

  def __init__(
    self, session: Session, fetched: Sequence[Tensor], fed: Sequence[Tensor]
  ) -> None:
    self._user_session = sessions.unwrap_session(session)
    graph_def = session.graph.as_graph_def()
    freeze_random_ops.freeze(graph_def)
    self.functions = {f.signature.name: f for f in graph_def.library.function}
    self._placeholder_names = _replace_by_placeholders(graph_def, fed)
    nodes = {node.name: node for node in graph_def.node}
    needed = _find_needed_nodes(nodes, [self._clone_name(x) for x in fetched])
    self.ops = [x for x in session.graph.get_operations() if x.name in needed]
    samples.check_self_contained(self.ops, fed)
    self.unfrozen = freeze_random_ops.find_unfrozen(
      (nodes[op.name] for op in self.ops), self.functions
    )
    self._table_initializers = _find_table_initializers(session.graph, needed)

    needed |= _find_needed_nodes(nodes, self._table_initializers)
    needed.update(self._placeholder_names.values())
    clone_def = graph_pb2.GraphDef(
      library=graph_def.library, versions=graph_def.versions
    )
    clone_def.node.extend(x for name, x in nodes.items() if name in needed)
    for node in clone_def.node:
      node.device = ""
      node.attr.pop("_class", None)  # This holds the colocation constraints.
    with ops.Graph().as_default() as self._graph:
      importer.import_graph_def(clone_def, name="")
    self._reset_ops: List[Operation] = []
    self._reset_feeds: Dict[Tensor, np.ndarray] = {}
    config = config_pb2.ConfigProto(allow_soft_placement=True)
    config.gpu_options.allow_growth = True
    self._session = session_lib.Session(graph=self._graph, config=config)

  def close(self) -> None:
    self._session.close()

  def load_variables(self, perturbed: Sequence[Variable]) -> None:
    """Copies the variables that the clone needs from the user, one by one.

    Args:
      perturbed: The variables that get noise, since a layer that starts at zero
        would hide the layers before it.
    """
    noisy = {copy.op for v in perturbed for copy in tf_variables.components(v)}
    written = {x.op for x in variable_access.handles_written_by(self.ops)}
    variable_ops = [op for op in self.ops if op.type in op_types.VARIABLE]
    with self._graph.as_default():
      assignments = list(map(self._build_assignment, variable_ops))
    random = np.random.RandomState(0)
    for variable_op, assignment in zip(variable_ops, assignments):
      read = sessions.find_variable_read(variable_op)
      value = np.asarray(self._user_session.run(read))
      if variable_op in noisy:
        upcast = value.astype(np.float64)
        noise = random.standard_normal(value.shape) * _NOISE_SCALE
        value = (upcast + noise * (upcast.std() or 1)).astype(value.dtype)
      self._session.run(assignment, {assignment.inputs[1]: value})
      if variable_op in written:
        self._reset_ops.append(assignment)
        self._reset_feeds[assignment.inputs[1]] = value
    if self._table_initializers:
      self._session.run(self._table_initializers)

  def reset_variables(self) -> None:
    """Undoes the writes of all runs since `load_variables`."""
    if self._reset_ops:
      self._session.run(self._reset_ops, self._reset_feeds)

  def clone_of(self, tensor: Tensor) -> Tensor:
    """Returns the clone's copy of a user's tensor."""
    return self._graph.get_tensor_by_name(self._clone_name(tensor))

  def build_counts(
    self, weight: Optional[Tensor], divisor: Optional[divisors.Divisor]
  ) -> Tuple[Tensor, Tensor]:
    """Returns the clone's tensors for a weight and a divisor; 1 for None."""
    with self._graph.as_default():
      given = 1 if weight is None else self.clone_of(weight)
      read = 1 if divisor is None else divisor.build(self.clone_of).value
      return ops.convert_to_tensor(given), ops.convert_to_tensor(read)

  def run(self, fetches: object, feeds: Mapping[Tensor, object]) -> Any:
    """Runs the clone's `fetches`. The keys of `feeds` are a user's tensors."""
    feed_dict = {self.clone_of(x): value for x, value in feeds.items()}
    return self._session.run(fetches, feed_dict)

  def _clone_name(self, tensor: Tensor) -> str:
    placeholder = self._placeholder_names.get(tensor.name)
    return tensor.name if placeholder is None else placeholder + ":0"

  def _build_assignment(self, variable_op: Operation) -> Operation:
    """Returns an op that writes a fed value to the clone of a variable."""
    handle = self.clone_of(variable_op.outputs[0])
    value = array_ops.placeholder(variable_op.get_attr("dtype"))
    if variable_op.type == "VarHandleOp":
      return gen_resource_variable_ops.assign_variable_op(handle, value)
    return state_ops.assign(handle, value, validate_shape=False).op


def _replace_by_placeholders(
  graph_def: graph_pb2.GraphDef, fed: Sequence[Tensor]
) -> Dict[str, str]:
  """Cuts each fed tensor off from its op. Returns the placeholders' names."""
  placeholder_names = {x.name: f"fed_for_check/{i}" for i, x in enumerate(fed)}
  new_inputs = dict(placeholder_names)
  for tensor in fed:
    name = placeholder_names[tensor.name]
    node = graph_def.node.add(name=name, op="Placeholder")
    node.attr["dtype"].type = tensor.dtype.base_dtype.as_datatype_enum
    new_inputs["^" + tensor.op.name] = "^" + name
    if tensor.value_index == 0:
      new_inputs[tensor.op.name] = name
  for node in graph_def.node:
    node.input[:] = [new_inputs.get(name, name) for name in node.input]
  return placeholder_names


def _find_needed_nodes(
  nodes: Mapping[str, NodeDef], roots: Sequence[str]
) -> Set[str]:
  """Returns the names of the nodes that the named tensors or ops need."""

  def node_names(inputs: Sequence[str]) -> List[str]:
    return [name.lstrip("^").partition(":")[0] for name in inputs]

  return set(
    traversal.walk(node_names(roots), lambda x: node_names(nodes[x].input))
  )


def _find_table_initializers(graph: Graph, needed: Set[str]) -> List[str]:
  """Returns the names of the ops that fill the lookup tables in `needed`."""
  names = []
  for initializer in graph.get_collection(ops.GraphKeys.TABLE_INITIALIZERS):
    op = getattr(initializer, "op", initializer)
    ancestors = traversal.ancestors([op])
    if any("Table" in x.type and x.name in needed for x in ancestors):
      names.append(op.name)
  return names
