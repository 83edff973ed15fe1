"""Graph modes, a model with known answers, and a rig with fed gradients."""

import contextlib
import importlib.util
import os
import tempfile
import unittest
from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..graph import placement
from ..utils import warn

SGD = tf.train.GradientDescentOptimizer
IS_TF1 = tf.__version__.startswith("1.")
CPUS = ["/cpu:0", "/cpu:1"]
# (name, resource variables, control flow v2)
MODES = [
  ("ref_v1", False, False),
  ("ref_v2", False, True),
  ("resource_v1", True, False),
  ("resource_v2", True, True),
]
# The two that the window treats differently: Switch and Merge, or a plain If.
MAIN_MODES = [MODES[0], MODES[3]]


def use_two_cpus():
  """Call this before anything else in a test that needs `CPUS`."""
  config = tf.config.experimental
  cpu = config.list_physical_devices("CPU")[0]
  config.set_virtual_device_configuration(
    cpu, [config.VirtualDeviceConfiguration()] * 2
  )


def cpu_only(reason):
  """Skips a test, or a class of them, in the twin that runs on a GPU."""
  return unittest.skipIf(os.environ.get("TF_HEADROOM_REQUIRE_GPU"), reason)


@contextlib.contextmanager
def _switched(was, on, disable, enable):
  (disable, enable)[on]()
  try:
    yield
  finally:
    (disable, enable)[was]()


def control_flow(v2):
  """Sets the global choice of control flow, for a block."""
  switches = tf.disable_control_flow_v2, tf.enable_control_flow_v2
  return _switched(tf.control_flow_v2_enabled(), v2, *switches)


@contextlib.contextmanager
def graph(resource=True, v2=True):
  """A new default graph, with these two global settings."""
  switches = tf.disable_resource_variables, tf.enable_resource_variables
  with _switched(tf.resource_variables_enabled(), resource, *switches):
    with control_flow(v2), tf.Graph().as_default() as made:
      yield made


@contextlib.contextmanager
def warnings():
  """Yields a list of the warnings that we give through TensorFlow's logger."""
  found = []
  with mock.patch.object(warn, "tf_logging") as logger:
    logger.warning.side_effect = lambda form, text: found.append(form % text)
    yield found


def start(target="", **config):
  """A session on the default graph, with its global variables initialised."""
  config = tf.ConfigProto(device_count={"CPU": 2}, **config)
  session = tf.Session(target, config=config)
  session.run(tf.global_variables_initializer())
  return session


def values(session, variables=None):
  """Values by name; by default those that the bare optimizer has too."""
  if variables is None:
    ours = ("AccumulatingOptimizer", "current_loss_scale", "good_steps")
    variables = [
      v for v in tf.global_variables() if not v.name.startswith(ours)
    ]
  return session.run({v.name[:-2]: v for v in variables})


class TestCase(tf.test.TestCase, parameterized.TestCase):
  test_session = None  # A helper of TensorFlow's that is not a test.

  def enter(self, manager):
    """Enters `manager` until the test ends."""
    scopes = contextlib.ExitStack()
    self.addCleanup(scopes.close)
    return scopes.enter_context(manager)

  def path(self, name="model"):
    return os.path.join(tempfile.mkdtemp(dir=self.get_temp_dir()), name)

  def assertSameValues(self, got, want, tolerance=1e-5):
    self.assertEqual(sorted(got), sorted(want))
    for name in want:
      np.testing.assert_allclose(
        got[name], want[name], tolerance, tolerance, False, str(name)
      )


class Rig:
  """One weight that starts at 0, whose gradient `g` and `weight` are fed."""

  def __init__(self, opt, weighted=False, dtype=tf.float32, name="w"):
    self.opt = opt
    self.w = tf.get_variable(name, [], dtype, tf.zeros_initializer())
    self.g = tf.placeholder(dtype, [])
    self.weight = tf.placeholder_with_default(1.0, [])
    self.step = tf.train.get_or_create_global_step()
    extra = {"weight": self.weight} if weighted else {}
    self.train_op = opt.minimize(self.w * self.g, self.step, [self.w], **extra)

  def run(self, session, *gradients):
    """Trains on each g or (g, weight); returns the weight after each."""
    trail = []
    for item in gradients:
      g, weight = item if isinstance(item, tuple) else (item, 1.0)
      session.run(self.train_op, {self.g: g, self.weight: weight})
      trail.append(float(session.run(self.w)))
    return trail


ROWS = 12


def examples(count, seed=0):
  """(x, ids, y). Ids repeat, and the table's last rows are never used."""
  random = np.random.RandomState(seed)
  return (
    random.normal(size=(count, 3)).astype(np.float32),
    random.randint(0, ROWS - 2, size=(count, 2)).astype(np.int32),
    random.normal(size=count).astype(np.float32),
  )


def cut(batch, sizes):
  """Cuts (x, ids, y) into micro-batches of these sizes."""
  return list(zip(*(np.split(part, np.cumsum(sizes)[:-1]) for part in batch)))


def placeholders():
  return (
    tf.placeholder(tf.float32, [None, 3]),
    tf.placeholder(tf.int32, [None, 2]),
    tf.placeholder(tf.float32, [None]),
  )


def weights(dtype=tf.float32, partitioner=None, sparse=True):
  """The variables of `mean_loss`, which start the same in every graph."""
  random = np.random.RandomState(1)
  shapes = {"kernel": [3, 4], "table": [ROWS, 4], "head": [4]}
  found = {}
  for name, shape in shapes.items():
    value = random.normal(size=shape) / 2

    def initial(shape, dtype, partition_info=None, value=value):
      first = partition_info.var_offset[0] if partition_info else 0
      return tf.cast(value[first : first + shape[0]], dtype)

    found[name] = tf.get_variable(
      name, shape, dtype, initial, partitioner=partitioner
    )
  return dict(found, sparse=sparse)


def mean_loss(batch, model):
  """A small network with dense gradients and, unless told, a sparse one."""
  x, ids, y = batch
  dtype = model["head"].dtype.base_dtype
  if model["sparse"]:
    rows = tf.nn.embedding_lookup(model["table"], ids, partition_strategy="div")
  else:
    rows = tf.tensordot(tf.one_hot(ids, ROWS, dtype=dtype), model["table"], 1)
  hidden = tf.matmul(tf.cast(x, dtype), model["kernel"])
  hidden = tf.tanh(tf.tanh(hidden) + tf.reduce_sum(rows, 1))
  predictions = tf.reduce_sum(hidden * model["head"], 1)
  return tf.reduce_mean(tf.square(predictions - tf.cast(y, dtype)))


def train(make_optimizer, batches, weighted=False, config=None, **options):
  """Trains `mean_loss` in the default graph, and returns `values`."""
  batch = placeholders()
  loss = mean_loss(batch, weights(**options))
  extra = {"weight": tf.size(batch[2])} if weighted else {}
  step = tf.train.get_or_create_global_step()
  train_op = make_optimizer().minimize(loss, step, **extra)
  with start(**(config or {})) as session:
    for each in batches:
      session.run(train_op, {batch: tuple(each)})
    return values(session)


def trace(session, fetches, feed_dict=None):
  """Runs once, and returns the full RunMetadata."""
  metadata = tf.RunMetadata()
  options = tf.RunOptions(
    trace_level=tf.RunOptions.FULL_TRACE, output_partition_graphs=True
  )
  session.run(fetches, feed_dict, options, metadata)
  return metadata


def executed(metadata):
  """The statistics of each op that ran, from a `trace`."""
  return [n for d in metadata.step_stats.dev_stats for n in d.node_stats]


def bytes_sent(metadata, is_transfer=lambda node: node.op == "_Send"):
  """The size of each tensor that went into a transfer op, from a `trace`."""
  made = {}
  for node in executed(metadata):
    for output in node.output:
      description = output.tensor_description
      if not description.dtype:  # The output of a Switch that was not taken.
        continue
      count = np.prod([dim.size for dim in description.shape.dim])
      size = tf.as_dtype(description.dtype).size
      made[f"{node.node_name}:{output.slot}"] = int(count) * size
  sent = [
    node.input[0] if ":" in node.input[0] else node.input[0] + ":0"
    for partition in metadata.partition_graphs
    for node in partition.node
    if is_transfer(node)
  ]
  return [made[name] for name in sent if name in made]


def copying_transfers():
  """Has offloading copy what it sends, since logical CPUs share buffers."""

  def send(tensor, device):
    with placement.on_device(device):
      if not tensor.shape.ndims:
        return tf.identity(tensor)
      return tf.gather(tensor, tf.range(tf.shape(tensor)[0]))

  return mock.patch.object(placement, "send", send)


def mirrored():
  """Two replicas. The first is on a GPU, if there is one."""
  has_gpu = tf.config.experimental.list_physical_devices("GPU")
  return tf.distribute.MirroredStrategy(
    ["/gpu:0", CPUS[0]] if has_gpu else CPUS
  )


def on_replicas(strategy, fn):
  """Calls `fn(index)` on each replica; returns one op for all results."""
  indices = iter(range(strategy.num_replicas_in_sync))
  with strategy.scope():
    result = strategy.extended.call_for_each_replica(lambda: fn(next(indices)))
    return tf.group(strategy.experimental_local_results(result))


def tracking(opt):
  """A Checkpoint of `opt`, the global step and the trainable variables."""
  weights = {v.name[:-2]: v for v in tf.trainable_variables()}
  return tf.train.Checkpoint(
    opt=opt, step=tf.train.get_global_step(), **weights
  )


def stock_layers():
  """`tf.layers`, which on the newest TensorFlow lives in `tf_keras`."""
  if not importlib.util.find_spec("tf_keras"):
    return tf.layers
  return importlib.import_module(
    "tf_keras.api._v1.keras.__internal__.legacy.layers"
  )
