"""The window under MirroredStrategy, on two devices."""

import functools

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import clipping
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer

lib.use_two_cpus()
BATCHES = [lib.examples(12, seed) for seed in range(3)]
# Two micro-batches on two replicas for each batch; one of them is empty.
RUNS = [
  parts[i : i + 2]
  for parts in (lib.cut(batch, [1, 7, 0, 4]) for batch in BATCHES)
  for i in (0, 2)
]


def momentum():
  return tf.train.MomentumOptimizer(0.1, 0.9)


class Clipped(tf.train.MomentumOptimizer):
  """An override that is not linear in the gradient."""

  def __init__(self):
    super().__init__(0.1, 0.9)

  def apply_gradients(self, grads_and_vars, global_step=None, name=None):
    pairs = clipping.clip_by_global_norm(0.5)(grads_and_vars)
    return super().apply_gradients(pairs, global_step, name)


class Delegating(tf.train.Optimizer):
  def __init__(self):
    super().__init__(False, "Delegating")
    self._opt = momentum()

  def apply_gradients(self, grads_and_vars, global_step=None, name=None):
    return self._opt.apply_gradients(grads_and_vars)


class Trainer:
  """`mean_loss` with a placeholder batch for each replica of a strategy."""

  def __init__(self, strategy, make=momentum, steps=2, **options):
    with strategy.scope():
      self.model = lib.weights()
      step = tf.train.get_or_create_global_step()
    self.opt = AccumulatingOptimizer(
      make(), steps, loss_scale="dynamic", **options
    )
    self.batches = [
      lib.placeholders() for _ in strategy.extended.worker_devices
    ]

    def train(i):
      loss = lib.mean_loss(self.batches[i], self.model)
      return self.opt.minimize(loss, step, weight=tf.size(self.batches[i][2]))

    self.train_op = lib.on_replicas(strategy, train)

  def feed(self, parts):
    if len(self.batches) == 1:
      parts = [tuple(map(np.concatenate, zip(*parts)))]
    return dict(zip(self.batches, parts))

  def run(self, session, runs):
    for parts in runs:
      session.run(self.train_op, self.feed(parts))


@functools.lru_cache(maxsize=None)
def whole_batches(make=momentum):
  with lib.graph():
    return lib.train(make, BATCHES)


class ReplicasTest(lib.TestCase):
  @parameterized.product(
    make=[momentum, lambda: tf.train.AdamOptimizer(0.1, epsilon=0.1), Clipped],
    v2=[False, True],
  )
  def test_the_result_is_the_one_device_result(self, make, v2):
    with lib.graph(True, v2):
      trainer = Trainer(lib.mirrored(), make)
      with lib.start() as session:
        trainer.run(session, RUNS)
        self.assertSameValues(lib.values(session), whole_batches(make))
        self.assertAllEqual(*session.run(list(trainer.model["kernel"].values)))

  def test_an_optimizer_that_delegates_and_ignores_the_step(self):
    want = whole_batches()
    with lib.graph():
      trainer = Trainer(lib.mirrored(), Delegating)
      with lib.start() as session:
        trainer.run(session, RUNS)
        self.assertSameValues(lib.values(session), want)
        steps = list(tf.train.get_global_step().values)
        self.assertEqual(session.run(steps), [3, 3])

  def test_an_optimizer_with_its_own_reduction_is_refused(self):
    class Averaging(Delegating):
      def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        tf.distribute.get_replica_context().merge_call(
          lambda strategy, pairs: strategy.extended.batch_reduce_to(
            tf.distribute.ReduceOp.MEAN, pairs
          ),
          args=(grads_and_vars,),
        )

    with lib.graph():
      strategy = lib.mirrored()
      with self.assertRaisesRegex(ValueError, "Remove that reduction"):
        Trainer(strategy, Averaging)
      self.assertNotIn("batch_reduce_to", vars(strategy.extended))

  def test_flush_on_update_and_a_random_transform(self):
    def noise(pairs):
      return [
        (g + tf.random.normal([]), v) for g, v in pairs if "table" not in v.name
      ]

    with lib.graph():
      average = tf.train.ExponentialMovingAverage(0.5)
      trainer = Trainer(
        lib.mirrored(),
        steps=4,
        transform=noise,
        on_update=lambda: average.apply(tf.trainable_variables()),
      )
      flush, head = trainer.opt.flush(), trainer.model["head"]
      with lib.start() as session:
        before = lib.values(session)
        trainer.run(session, RUNS[:1])
        session.run(flush)
        first, second = session.run(list(head.values))
        self.assertAllEqual(first, second)
        self.assertNotAllClose(first, before["head"])
        self.assertAllEqual(lib.values(session)["table"], before["table"])
        for copy in session.run(list(average.average(head).values)):
          self.assertAllClose(copy, (first + before["head"]) / 2)

  @parameterized.parameters(1, 2)
  def test_unweighted_replicas_add_up_and_skip_together(self, steps):
    with lib.graph():
      strategy = lib.mirrored()
      with strategy.scope():
        w = tf.Variable(0.0)
      opt = AccumulatingOptimizer(lib.SGD(1.0), steps, loss_scale="dynamic")
      g = tf.placeholder(tf.float32, [2])
      train_op = lib.on_replicas(strategy, lambda i: opt.minimize(w * g[i]))
      with lib.start() as session:
        for each in [[1, np.inf]] * steps + [[1, 3]] * steps:
          session.run(train_op, {g: each})
        self.assertEqual(session.run(list(w.values)), [-4, -4])
        self.assertEqual(tuple(session.run(opt.counters)), (0, 1, 1, 2**14))

  def test_flush_in_replica_context(self):
    with lib.graph():
      strategy = lib.mirrored()
      trainer = Trainer(strategy, steps=8)
      flush = lib.on_replicas(strategy, lambda _: trainer.opt.flush())
      with lib.start() as session:
        for first in range(0, len(RUNS), 2):
          trainer.run(session, RUNS[first : first + 2])
          session.run(flush)
        self.assertSameValues(lib.values(session), whole_batches())

  def test_gradients_cross_devices_once_per_window(self):
    with lib.graph():
      strategy = lib.mirrored()
      with strategy.scope():
        w = tf.Variable(tf.ones([1000]))
      opt = AccumulatingOptimizer(lib.SGD(0.1), 4, loss_scale="dynamic")
      train_op = lib.on_replicas(
        strategy, lambda i: opt.minimize(tf.reduce_sum(tf.sin(w + i)))
      )
      with lib.start() as session:
        sizes = [lib.bytes_sent(lib.trace(session, train_op)) for _ in range(8)]
    # One way to be summed, and one way back.
    self.assertEqual([each.count(4000) for each in sizes], [0, 0, 0, 2] * 2)

  @parameterized.product(
    counts=[(2, [2, 1]), (1, [2])], by_object=[False, True]
  )
  def test_mid_window_checkpoints_suit_any_replica_count(
    self, counts, by_object
  ):
    saving_count, restoring_counts = counts

    def build(count):
      one = tf.distribute.OneDeviceStrategy(lib.CPUS[0])
      trainer = Trainer(lib.mirrored() if count == 2 else one)
      saver = lib.tracking(trainer.opt) if by_object else tf.train.Saver()
      return trainer, saver

    with lib.graph():
      trainer, saver = build(saving_count)
      with lib.start() as session:
        trainer.run(session, RUNS[:3])
        if by_object:
          path = saver.save(self.path(), session)
        else:
          path = saver.save(session, self.path(), write_meta_graph=False)
    for count in restoring_counts:
      with lib.graph():
        trainer, saver = build(count)
        with lib.start() as session:
          trainer.run(session, RUNS[:1])  # The restore must wipe this.
          if by_object:
            saver.restore(path).run_restore_ops(session)
          else:
            saver.restore(session, path)
          trainer.run(session, RUNS[3:])
          got = lib.values(session)
      got.pop("save_counter", None)
      self.assertSameValues(got, whole_batches())


if __name__ == "__main__":
  tf.test.main()
