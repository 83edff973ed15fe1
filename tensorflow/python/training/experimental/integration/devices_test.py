"""A model, or its train op, on another device than the first."""

from concurrent import futures
import functools
import threading

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import adaptive_clipping, clipping
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer

lib.use_two_cpus()
WIDTH = 1024
INPUT = np.random.RandomState(0).normal(size=[3, WIDTH]).astype(np.float32)
CLIPS = [
  clipping.clip_by_value(1.0),
  clipping.clip_by_norm(1.0),
  clipping.clip_by_global_norm(1.0),
  adaptive_clipping.adaptive_clip(0.1),
]


def momentum():
  return tf.train.MomentumOptimizer(0.1, 0.9)


def window(steps, **options):
  return lambda: AccumulatingOptimizer(momentum(), steps, **options)


def train(make, device, weighted, trace):
  """Trains a 12 MiB model; returns its weights, and any traced sizes sent."""
  x = tf.placeholder(tf.float32, [None, WIDTH])
  with tf.device(device):
    start = tf.random.stateless_normal([WIDTH, WIDTH], [0, 1]) / 32
    *kernels, table = (
      tf.get_variable(f"w{i}", initializer=start * i) for i in (1, 2, 3)
    )
    h = x + tf.reduce_mean(tf.gather(table, tf.range(512) // 2), 0)
    for kernel in kernels:
      h = tf.tanh(tf.matmul(h, kernel))
    loss = tf.reduce_mean(tf.square(h))
  opt, extra = make(), {"weight": tf.shape(x)[0]} if weighted else {}
  step = tf.train.get_or_create_global_step()
  train_op = opt.minimize(loss, step, colocate_gradients_with_ops=True, **extra)
  flush = [opt.flush()] if hasattr(opt, "flush") else []
  with lib.start() as session:
    sent = []
    for op in [train_op] * 3 + flush:
      if trace:
        sent += lib.bytes_sent(lib.trace(session, op, {x: INPUT}))
      else:
        session.run(op, {x: INPUT})
    return lib.values(session, tf.trainable_variables()), sent


@functools.lru_cache(maxsize=1)
def train_on_first_device(make, weighted):
  with lib.graph():
    return train(make, lib.CPUS[0], weighted, trace=False)[0]


@lib.cpu_only("It counts what passes between two CPUs.")
class DevicesTest(lib.TestCase):
  @parameterized.named_parameters(
    (f"{name}_{label}", make, weighted, mode)
    for name, make, weighted in [
      ("plain", window(2, loss_scale="dynamic"), False),
      ("weighted", window(2, loss_scale="dynamic", transform=CLIPS), True),
      ("one_step", window(1, loss_scale="dynamic", transform=CLIPS), True),
      (
        "scale_optimizer",
        lambda: MixedPrecisionLossScaleOptimizer(momentum(), "dynamic"),
        False,
      ),
    ]
    for label, *mode in lib.MAIN_MODES
  )
  def test_no_gradient_leaves_the_models_device(self, make, weighted, mode):
    want = train_on_first_device(make, weighted)
    with lib.graph(*mode):
      got, sent = train(make, lib.CPUS[1], weighted, trace=True)
    self.assertSameValues(got, want)
    self.assertBetween(max(sent), 1, INPUT.nbytes)

  @parameterized.product(mode=lib.MAIN_MODES, model_device=["", lib.CPUS[1]])
  def test_a_flush_outside_the_scope_takes_the_same_lock(
    self, mode, model_device
  ):
    with lib.graph(*mode[1:]):
      with tf.device(model_device):
        w = tf.Variable(0.0)
      opt = AccumulatingOptimizer(lib.SGD(1.0), 3, reduction="sum")
      with tf.device(lib.CPUS[1]):
        train_op = opt.minimize(1.0 * w)
      flush = opt.flush()
      session = lib.start(session_inter_op_thread_pool=[{"num_threads": 8}])
    mutexes = [
      {
        (node.device, node.attr["shared_name"].s)
        for partition in lib.trace(session, op).partition_graphs
        for node in partition.node
        if node.op == "MutexV2"
      }
      for op in (train_op, flush)
    ]
    self.assertNotEmpty(mutexes[0])
    self.assertEqual(*mutexes)

    done = threading.Event()

    def keep_flushing():
      while not done.is_set():
        session.run(flush)

    with futures.ThreadPoolExecutor() as pool:
      flushing = pool.submit(keep_flushing)
      try:
        for _ in range(300):
          session.run(train_op)
      finally:
        done.set()
      flushing.result()
    session.run(flush)
    self.assertEqual(session.run(w), -301)


if __name__ == "__main__":
  tf.test.main()
