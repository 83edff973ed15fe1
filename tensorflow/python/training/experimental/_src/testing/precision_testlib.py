"""A small model, and a view of the graph that a Session really ran."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.grappler import cluster, tf_optimizer

ON_1_15 = tf.__version__.startswith("1.")


def model():
  """Returns a product of matrices, its weights, and what to feed."""
  inputs = tf.placeholder(tf.float32, [2, 2])
  weights = tf.Variable(np.float32([[1, 2], [3, 5]]))
  outputs = tf.identity(tf.matmul(inputs, weights))
  return outputs, weights, {inputs: np.eye(2) * (1 + 2**-14)}


def run(fetch, feed_dict, config=None):
  """Returns the result of `fetch`, and the half types of the ops that ran."""
  trace = tf.RunMetadata()
  with tf.Session(config=config) as session:
    session.run(tf.global_variables_initializer())
    options = tf.RunOptions(output_partition_graphs=True)
    result = session.run(fetch, feed_dict, options, trace)
  nodes = [node for graph in trace.partition_graphs for node in graph.node]
  types = {a.type for node in nodes for a in node.attr.values() if a.type}
  return result, {tf.as_dtype(t).name for t in types} & {"float16", "bfloat16"}


def matmul_type_for_a_gpu(config=None):
  """The type that a new Session's passes give `model` on an imagined GPU."""
  with tf.Graph().as_default(), tf.Session(config=config) as session:
    with tf.device("/device:GPU:0"):
      tf.add_to_collection(tf.GraphKeys.TRAIN_OP, model()[0])
    meta_graph = tf.train.export_meta_graph()
  gpu = device_properties_pb2.NamedDevice(
    name="/device:GPU:0",
    properties={"type": "GPU", "environment": {"architecture": "7"}},
  )
  # Builds without CUDA do not look at the architecture, but at this.
  pretend = {"TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_SIMULATE_GPU": "true"}
  with mock.patch.dict(os.environ, pretend):
    graph = tf_optimizer.OptimizeGraph(
      session._config, meta_graph, cluster=cluster.Cluster(devices=[gpu])
    )
  [matmul] = [node for node in graph.node if node.op == "MatMul"]
  return tf.as_dtype(matmul.attr["T"].type)


def run_python(code, **environment):
  """Runs `code` in a fresh process, with `lib` bound to this module."""
  start = f"import importlib; lib = importlib.import_module({__name__!r})\n"
  return subprocess.check_output(
    [sys.executable, "-c", start + code],
    env={**os.environ, **environment},
    universal_newlines=True,
  )
