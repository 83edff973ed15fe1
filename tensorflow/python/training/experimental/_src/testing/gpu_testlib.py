"""Has TensorFlow lay a graph out for GPUs that are not there. Nothing runs.

A real master places, optimises and partitions the graph for a mock worker on
loopback, which says that it has two GPUs. That takes a GPU build of
TensorFlow, which imports without CUDA.
"""

from concurrent import futures
import functools

from google.protobuf import any_pb2, wrappers_pb2
import grpc
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.framework import device_attributes_pb2
from tensorflow.python.framework import kernels

from . import cluster_testlib

_DEVICES = "CPU:0", "GPU:0", "GPU:1"


@functools.lru_cache(None)
def gpu_kernels(op_type):
  found = kernels.get_registered_kernels_for_op(op_type).kernel
  own = [kernel for kernel in found if kernel.device_type == "GPU"]
  return own + [kernel for kernel in found if kernel.device_type == "DEFAULT"]


def kernel_for(node):
  """The GPU kernel that suits this node's types, or None."""

  def allows(constraint):
    value = node.attr[constraint.name]
    types = value.list.type if value.HasField("list") else [value.type]
    return set(types) <= set(constraint.allowed_values.list.type)

  fitting = (k for k in gpu_kernels(node.op) if all(map(allows, k.constraint)))
  return next(fitting, None)


class _Cluster:
  """The master and the worker. The pip package lacks the worker's messages, so
  others stand in that have the same fields."""

  def __init__(self):
    self.received = []
    unary = grpc.unary_unary_rpc_method_handler
    methods = {
      name: unary(lambda *_: b"")
      for name in ("CreateWorkerSession", "DeleteWorkerSession", "CleanupAll")
    }
    methods.update(
      GetStatus=unary(self._status), RegisterGraph=unary(self._keep)
    )
    self._worker = grpc.server(
      futures.ThreadPoolExecutor(2),
      [
        grpc.method_handlers_generic_handler(
          "tensorflow.WorkerService", methods
        )
      ],
      options=[("grpc.max_receive_message_length", -1)],
    )
    port = self._worker.add_insecure_port("127.0.0.1:0")
    self._worker.start()
    jobs = {
      "master": cluster_testlib.free_addresses(1),
      "worker": [f"127.0.0.1:{port}"],
    }
    self.master = tf.train.Server(jobs, "master", 0)

  def _status(self, request, call):
    devices = [
      device_attributes_pb2.DeviceAttributes(
        name=f"/job:worker/replica:0/task:0/device:{name}",
        device_type=name[:3],
        memory_limit=2**34,
        incarnation=number,
      )
      for number, name in enumerate(_DEVICES, 1)
    ]
    return b"".join(
      wrappers_pb2.BytesValue(value=d.SerializeToString()).SerializeToString()
      for d in devices
    )

  def _keep(self, request, call):
    graph = any_pb2.Any.FromString(request).value
    self.received.append(tf.GraphDef.FromString(graph))
    call.abort(grpc.StatusCode.UNIMPLEMENTED, "This worker runs nothing.")


_cluster = functools.lru_cache(None)(_Cluster)


def lay_out(fetches, config=None):
  """The default graph's `Layout`, with no soft placement."""
  graph_def = tf.get_default_graph().as_graph_def()
  for node in graph_def.node:
    spec = tf.DeviceSpec.from_string(node.device)
    node.device = spec.replace(job="worker", replica=0, task=0).to_string()
  cluster = _cluster()
  cluster.received.clear()
  with tf.Graph().as_default() as graph:
    tf.import_graph_def(graph_def, name="")
    fed = [
      op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder"
    ]
    feeds = {
      x: np.ones([n or 1 for n in x.shape.as_list()], x.dtype.as_numpy_dtype)
      for x in fed
    }
    with tf.Session(cluster.master.target, config=config) as session:
      try:
        session.run([x.name for x in tf.nest.flatten(fetches)], feeds)
      except tf.errors.UnimplementedError:
        if not cluster.received:
          raise
  return Layout(*cluster.received)


class Layout:
  """A graph as the worker would run it."""

  def __init__(self, graph_def):
    self.nodes = {node.name: node for node in graph_def.node}
    self.functions = graph_def.library.function
    inside = [node for each in self.functions for node in each.node_def]
    for node in [*self.nodes.values(), *inside]:  # Defaults are not sent.
      for attr in _op_def(node.op).attr:
        if attr.name not in node.attr and attr.HasField("default_value"):
          node.attr[attr.name].CopyFrom(attr.default_value)

  def of_type(self, *types):
    return [node for node in self.nodes.values() if node.op in types]

  def variables_on_cpu(self):
    held = self.of_type("VarHandleOp", "VariableV2")
    return [node.name for node in held if "CPU" in node.device]

  def large_constants(self):
    return [
      node.name
      for node in self.of_type("Const")
      if np.prod([d.size for d in node.attr["value"].tensor.tensor_shape.dim])
      >= 2**14
    ]

  def never_ready(self):
    """The nodes that are in a cycle, or behind one, in a graph with no loop."""
    waiting = {
      name: {self._source(x)[0].name for x in node.input}
      for name, node in self.nodes.items()
    }
    while True:
      ready = {name for name, inputs in waiting.items() if not inputs}
      if not ready:
        return sorted(waiting)
      waiting = {n: x - ready for n, x in waiting.items() if n not in ready}

  def copies_to_host(self):
    """What a run that takes no true branch sends from a GPU to the host.

    A control edge counts too: it is sent as an empty tensor.
    """
    found = set()
    for node in self.nodes.values():
      for index, name in enumerate(node.input):
        source, port = self._source(name)
        if "GPU" not in source.device or self._is_dead(name):
          continue
        if port is None:
          is_copy = "CPU" in node.device
        elif node.op in ("_Send", "_HostSend"):  # Between a GPU's two memories.
          is_copy = node.op == "_Send"
        else:
          is_copy = not _is_on_host(source, "output_arg", port) and (
            "CPU" in node.device or _is_on_host(node, "input_arg", index)
          )
        if is_copy:
          found.add(name)
    return sorted(found)

  def _source(self, name):
    if name.startswith("^"):
      return self.nodes[name[1:]], None
    node, _, port = name.partition(":")
    return self.nodes[node], int(port or 0)

  @functools.lru_cache(None)  # noqa: B019
  def _is_dead(self, name):
    node, port = self._source(name)
    if node.op.endswith("Switch") and port == 1:
      return True
    if node.op.endswith("Merge"):
      return all(self._is_dead(x) for x in node.input if not x.startswith("^"))
    return any(map(self._is_dead, node.input))


@functools.lru_cache(None)
def _op_def(op_type):
  graph = tf.Graph()
  return (getattr(graph, "op_def_for_type", None) or graph._get_op_def)(op_type)


def _is_on_host(node, side, index):
  """Whether a GPU kernel keeps this input or output in the host's memory."""
  for arg in getattr(_op_def(node.op), side):
    if arg.number_attr:
      index -= node.attr[arg.number_attr].i
    elif arg.type_list_attr:
      index -= len(node.attr[arg.type_list_attr].list.type)
    else:
      index -= 1
    if index < 0:
      dtype = arg.type or node.attr[arg.type_attr].type
      return (
        dtype == tf.resource or arg.name in kernel_for(node).host_memory_arg
      )
  raise IndexError(node.name)
