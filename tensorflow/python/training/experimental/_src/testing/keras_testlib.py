"""Runs tests on each installed Keras, with plain `fit` as the oracle."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import unittest
from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow as tf
from tensorflow.python.platform import tf_logging

from ..graph import name_scopes
from . import training_testlib

_RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
_NAMES = [n for n in ("keras", "tf_keras") if importlib.util.find_spec(n)]
PACKAGES = (
  [importlib.import_module(name) for name in _NAMES]
  if _RELEASE >= (2, 15)
  else []
)


def each_keras(test):
  """Runs `test(self, keras)` with each Keras that `hr.keras` supports."""
  if not PACKAGES:
    return unittest.skip("hr.keras needs Keras 2.15 or later.")(test)
  return parameterized.named_parameters(
    (keras.__name__, keras) for keras in PACKAGES
  )(test)


def each_keras_and(cases):
  """Runs `test(self, keras, case)` for each Keras and each function `case`."""
  if not PACKAGES:
    return unittest.skip("hr.keras needs Keras 2.15 or later.")
  return parameterized.named_parameters(
    (f"{case.__name__}_{keras.__name__}", keras, case)
    for keras in PACKAGES
    for case in cases
  )


def main_keras_and(cases):
  """Like `each_keras_and`, for the one package that TensorFlow comes with.

  That is Keras 3 on the newest TensorFlow, and Keras 2 on 2.15.
  """
  if not PACKAGES:
    return unittest.skip("hr.keras needs Keras 2.15 or later.")
  return parameterized.named_parameters(
    (case.__name__, PACKAGES[0], case) for case in cases
  )


def is_3(keras):
  return keras.__version__.startswith("3")


@functools.lru_cache(maxsize=None)
def strategy():
  """Returns one strategy per process, since Keras keeps state for each."""
  has_gpu = tf.config.list_physical_devices("GPU")
  cpus = training_testlib.CPUS
  return tf.distribute.MirroredStrategy(
    ["/gpu:0", cpus[0]] if has_gpu else cpus
  )


@contextlib.contextmanager
def policy(keras, name):
  keras.mixed_precision.set_global_policy(name)
  try:
    yield
  finally:
    keras.mixed_precision.set_global_policy("float32")


@contextlib.contextmanager
def warnings():
  """Yields a list of what is logged as a warning through TensorFlow."""
  messages = []

  def keep(form, *arguments):
    messages.append(form % arguments)

  with mock.patch.object(tf_logging, "warning", keep):
    yield messages


@contextlib.contextmanager
def without_grappler():
  set_options = tf.config.optimizer.set_experimental_options
  set_options({"disable_meta_optimizer": True})
  try:
    yield
  finally:
    set_options({"disable_meta_optimizer": False})


def normal(*shape, seed=0):
  return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def dense(keras, *middle, width=2, cls=None):
  """Returns a model of 3 inputs, with `middle` between two dense layers."""
  x = inputs = keras.Input([3])
  for layer in [keras.layers.Dense(4, activation="tanh"), *middle]:
    x = layer(x)
  return (cls or keras.Model)(inputs, keras.layers.Dense(width)(x))


def compiled(model, keras, loss="mse", optimizer=None, **options):
  model.compile(optimizer or keras.optimizers.SGD(0.1), loss, **options)
  return model


def tokens():
  """Returns sentences and tags, padded with 0. Rows 3 to 5 are all padding."""
  random = np.random.RandomState(0)
  lengths = random.randint(1, 6, 17)
  lengths[3:6] = 0
  valid = np.arange(5) < lengths[:, None]
  x, y = (random.randint(1, n, [17, 5]) * valid for n in (9, 4))
  return x.astype(np.int32), y.astype(np.int32)


def tagger(keras, *middle, mask_zero=False):
  return keras.Sequential(
    [
      keras.Input([5], dtype="int32"),
      keras.layers.Embedding(9, 4, mask_zero=mask_zero),
      *middle,
      keras.layers.Dense(4),
    ]
  )


def entropy(keras, **options):
  return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def deep(keras, *extra):
  layers = [keras.layers.Dense(8, activation="tanh") for _ in range(6)]
  return compiled(dense(keras, *layers[:3], *extra, *layers[3:]), keras)


def step_graph(model, size=7):
  specs = tuple(tf.TensorSpec([size, width]) for width in (3, 2))
  return tf.function(model.train_step).get_concrete_function(specs).graph


def import_step(step, rename=lambda device: device):
  """Builds a concrete function in the default graph, with new variables.

  Returns:
    Its inputs, the ops to run, and each new handle by the `id` of the old one.
  """
  graph_def = step.graph.as_graph_def()
  nodes = {node.name: node for node in graph_def.node}
  trained = {id(v.handle) for v in step.variables}
  new_names = {}
  for outer, inner in step.graph.captures:
    name = inner.op.name
    with tf.Graph().as_default(), tf.device(outer.device):
      if outer.dtype == tf.resource:
        (held,) = outer._handle_data.shape_and_type
        source = tf.raw_ops.VarHandleOp(
          dtype=held.dtype, shape=tf.TensorShape(held.shape), shared_name=name
        )
        if id(outer) not in trained:
          new_names[name] = f"{name}/{name_scopes.STAND_IN}"
      else:
        source = tf.constant(outer.numpy())
    nodes[name].CopyFrom(source.op.node_def)
    nodes[name].name = new_names.get(name, name)
  for node in graph_def.node:
    node.input[:] = [new_names.get(x, x) for x in node.input]
  inside = [n for f in graph_def.library.function for n in f.node_def]
  for node in [*graph_def.node, *inside]:
    node.device = rename(node.device)
  tf.import_graph_def(graph_def, name="")
  find = tf.compat.v1.get_default_graph().as_graph_element
  num_inputs = len(step.inputs) - len(step.captured_inputs)
  return (
    [find(x.name) for x in step.inputs[:num_inputs]],
    [find(x.name) for x in (*step.outputs, *step.graph.control_outputs)],
    {id(a): find(b.name) for a, b in step.graph.captures if id(a) in trained},
  )


def recomputed(graph):
  """Counts the recomputed matmuls, outside the loop and in it."""
  proto = graph.as_graph_def()
  groups = [proto.node, [n for f in proto.library.function for n in f.node_def]]
  return [
    sum(n.op == "MatMul" and "recompute" in n.name for n in nodes)
    for nodes in groups
  ]


class TestCase(training_testlib.TestCase):
  def fit(self, keras, make, enable, x=None, y=None, **options):
    """Trains `enable(make())`; returns the model and its history.

    By default there are two batches of 7 and one of 3.
    """
    # By default Keras 3 also runs the garbage collector, which is slow.
    clear_session = keras.backend.clear_session
    if "free_memory" in inspect.signature(clear_session).parameters:
      clear_session(free_memory=False)
    else:
      clear_session()
    keras.utils.set_random_seed(1)
    model = enable(make())
    if x is None:
      x, y = normal(17, 3), normal(17, 2, seed=1)
    if not isinstance(x, tf.data.Dataset):
      options.setdefault("batch_size", 7)
    history = model.fit(x, y, epochs=2, shuffle=False, verbose=0, **options)
    return model, history.history

  def assertFitsAlike(self, keras, make, enable, *data, tolerance=1e-5, **more):
    """Asserts that the weights and the history are those of plain `fit`."""
    with without_grappler():  # The oracle needs no speed, and starts sooner.
      want, plain_history = self.fit(keras, make, lambda m: m, *data, **more)
    got, history = self.fit(keras, make, enable, *data, **more)
    self.assertSameValues(history, plain_history, tolerance)
    self.assertSameWeights(got, want, tolerance)
    losses = history.get("loss") or history["tracked"]
    self.assertTrue(np.isfinite(losses).all())
    self.assertNotEqual(*losses)
    return got, want

  def assertSameWeights(self, got, want, tolerance=1e-5):
    self.assertSameValues(
      *(dict(enumerate(model.get_weights())) for model in (got, want)),
      tolerance,
    )
