"""Uneven micro-batches give what the bare optimizer gets from whole batches."""

import functools

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer

T = tf.train
OPTIMIZERS = {
  "AdadeltaOptimizer": lambda: T.AdadeltaOptimizer(1.0, epsilon=1e-3),
  "AdagradDAOptimizer": lambda: T.AdagradDAOptimizer(0.1, T.get_global_step()),
  "AdagradOptimizer": lambda: T.AdagradOptimizer(0.1),
  "AdamOptimizer": lambda: T.AdamOptimizer(0.05, epsilon=1e-3),
  "FtrlOptimizer": lambda: T.FtrlOptimizer(
    0.1, l1_regularization_strength=0.01
  ),
  "GradientDescentOptimizer": lambda: lib.SGD(0.1),
  "MomentumOptimizer": lambda: T.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
  "ProximalAdagradOptimizer": lambda: T.ProximalAdagradOptimizer(
    0.1, 0.1, 0.01
  ),
  "ProximalGradientDescentOptimizer": lambda: (
    T.ProximalGradientDescentOptimizer(0.1, 0.01)
  ),
  "RMSPropOptimizer": lambda: T.RMSPropOptimizer(0.05, 0.9, 0.5, centered=True),
}
BATCHES = [lib.examples(12, seed) for seed in range(5)]
UNEVEN = [part for batch in BATCHES for part in lib.cut(batch, [1, 7, 4])]
EVEN = [part for batch in BATCHES for part in lib.cut(batch, [4, 4, 4])]


def accumulated(make, steps=3, **options):
  return lambda: AccumulatingOptimizer(make(), steps, **options)


class AdamW(T.AdamOptimizer):
  """Decoupled weight decay and a rate schedule, as an override."""

  def __init__(self):
    rate = T.exponential_decay(0.1, T.get_global_step(), 2, 0.5)
    super().__init__(rate, epsilon=1e-3)

  def apply_gradients(self, grads_and_vars, global_step=None, name=None):
    applied = super().apply_gradients(grads_and_vars, global_step, name)
    with tf.control_dependencies([applied]):
      return tf.group(
        [v.assign(v.read_value() * 0.9) for _, v in grads_and_vars]
      )


@functools.lru_cache(maxsize=None)
def train_bare(make, resource, **options):
  """Returns the values after whole batches, for either control flow."""
  with lib.graph(resource):
    return lib.train(make, BATCHES, **options)


class ExactnessTest(lib.TestCase):
  def compare(
    self, mode, bare, wrapped, parts=UNEVEN, weighted=True, **options
  ):
    tolerance = options.pop("tolerance", 1e-5)
    want = train_bare(bare, mode[0], **options)
    with lib.graph(*mode):
      got = lib.train(wrapped, parts, weighted, **options)
    self.assertEqual(want["global_step"], len(BATCHES))
    self.assertSameValues(got, want, tolerance)

  def test_the_table_has_every_optimizer(self):
    offered = {name for name in dir(T) if name.endswith("Optimizer")}
    self.assertEqual(
      offered - {"Optimizer", "SyncReplicasOptimizer"}, set(OPTIMIZERS)
    )

  @parameterized.named_parameters(
    (f"{name}_{label}", name, mode)
    for name in OPTIMIZERS
    for label, *mode in lib.MODES
  )
  def test_dense_and_sparse(self, name, mode):
    make = OPTIMIZERS[name]
    self.compare(mode, make, accumulated(make, loss_scale="dynamic"))

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_unweighted_with_an_override_and_a_schedule(self, *mode):
    self.compare(mode, AdamW, accumulated(AdamW), EVEN, weighted=False)

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_partitioned_variables(self, *mode):
    make = OPTIMIZERS["AdamOptimizer"]
    partitioner = tf.fixed_size_partitioner(2)
    self.compare(mode, make, accumulated(make), partitioner=partitioner)

  @parameterized.parameters(True, False)
  def test_float64_keeps_its_precision(self, weighted):
    make = OPTIMIZERS["MomentumOptimizer"]
    self.compare(
      (True, True),
      make,
      accumulated(make, loss_scale=1000),
      UNEVEN if weighted else EVEN,
      weighted,
      dtype=tf.float64,
      tolerance=1e-12,
    )

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_one_step_gives_the_same_bits(self, *mode):
    make = OPTIMIZERS["AdamOptimizer"]
    self.compare(mode, make, accumulated(make, 1), BATCHES, False, tolerance=0)

  @parameterized.named_parameters(lib.MODES)
  def test_no_race_in_hundreds_of_windows(self, *mode):
    with lib.graph(*mode):
      # Small integers, so that every sum and mean is exact.
      sizes = [1, 7, 100, 3000, 20000, 70000]
      dense = [
        tf.get_variable(f"w{n}", initializer=tf.zeros([n])) for n in sizes
      ]
      table = tf.get_variable("table", initializer=tf.zeros([5, 3]))
      g = tf.placeholder(tf.float32, [])
      row = tf.placeholder(tf.int32, [1])
      terms = dense + [tf.gather(table, row)]
      opt = AccumulatingOptimizer(lib.SGD(1.0), 4, loss_scale="dynamic")
      train_op = opt.minimize(g * tf.add_n([tf.reduce_sum(t) for t in terms]))
      pools = [{"num_threads": 8}]
      with lib.start(session_inter_op_thread_pool=pools) as session:
        gradients = np.random.RandomState(0).randint(1, 9, size=1200)
        rows = np.arange(1200) % 5
        step = functools.partial(session.run, train_op)
        for value, index in zip(gradients, rows):
          step({g: value, row: [index]})
        for got in session.run(dense):
          self.assertAllEqual(np.unique(got), [-gradients.sum() / 4])
        want = -np.bincount(rows, gradients) / 4
        self.assertAllEqual(session.run(table), np.tile(want[:, None], 3))


if __name__ == "__main__":
  tf.test.main()
