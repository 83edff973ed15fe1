"""The window, driven by a tape and a plain function, with no optimizer."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.training.experimental import loss_scale

from ..testing import training_testlib as lib
from . import settings, window

lib.use_two_cpus()


def descend(pairs, _):
  return tf.group(
    [
      v.scatter_sub(g) if isinstance(g, tf.IndexedSlices) else v.assign_sub(g)
      for g, v in pairs
    ]
  )


class Trainer:
  """A weight and a table that start at 0, and whose gradients are the input."""

  def __init__(self, steps, policy=None, **options):
    self.w = tf.Variable(0.0, use_resource=True, name="w")
    self.table = tf.Variable([0.0, 0.0], use_resource=True, name="table")
    self.saved = tf.train.Checkpoint(w=self.w, table=self.table)
    self.window = window.Window(
      settings.make_settings(steps, **options), descend, policy, self.saved
    )

  def build(self, **options):
    self.window.build([self.table, self.w], sparse=[self.table], **options)

  def step(self, x):
    with tf.GradientTape() as tape:
      loss = tf.reduce_mean(x * (self.w + 2 * tf.gather(self.table, [1])))
      scaled = self.window.scale_loss(loss)
    variables = [self.w, self.table]
    pairs = zip(tape.gradient(scaled.loss, variables), variables)
    return self.window.add(pairs, weight=tf.size(x), scale=scaled.factor)

  def values(self):
    return [float(self.w.numpy()), *self.table.numpy().tolist()]


class EngineTest(lib.TestCase):
  @parameterized.product(traced=[False, True], scaled=[False, True])
  def test_updates_a_skip_and_a_flush(self, traced, scaled):
    self.enter(context.eager_mode())
    trainer = Trainer(2, loss_scale.DynamicLossScale(64) if scaled else None)
    trainer.build()

    def step(x):
      return trainer.step(x).status

    if traced:
      step = tf.function(step, [tf.TensorSpec([None])], autograph=False)
    batches = [4], [0, 0, 0], [1], [np.inf], [3, 7]
    trail = [step(tf.constant(x, tf.float32)) for x in batches]
    self.assertEqual([int(s.applied) for s in trail], [0, 1, 0, 0, 0])
    self.assertEqual([int(s.skipped) for s in trail], [0, 0, 0, 1, 0])
    self.assertEqual(trainer.values(), [-1, 0, -2])
    trainer.window.flush()
    self.assertEqual(trainer.values(), [-6, 0, -12])
    self.assertEqual(
      list(map(float, trainer.window.counters())),
      [0, 2, 1, 32 if scaled else 1],
    )

  @parameterized.parameters(1, 2)
  def test_in_a_session_with_a_transform_and_a_step(self, steps):
    self.enter(lib.graph())
    w, x = tf.Variable(0.0), tf.placeholder(tf.float32, [])
    step = tf.train.get_or_create_global_step()
    options = settings.make_settings(
      steps, transform=lambda pairs: [(g * g, v) for g, v in pairs]
    )
    run = window.Window(options, descend).add([(x, w)], global_step=step)
    session = self.enter(lib.start())
    for value in 1, 3:
      session.run(run.op, {x: value})
    self.assertEqual(session.run([w, step]), [[-10, 2], [-4, 1]][steps - 1])

  def test_built_state_is_restored_and_flushed_before_any_step(self):
    self.enter(context.eager_mode())
    first, second = Trainer(4), Trainer(4)
    first.step(tf.constant([1.0, 5.0]))
    path = first.saved.save(self.path())
    self.assertEmpty(second.window.variables())
    step = tf.Variable(7)
    second.build(global_step=step)
    second.saved.restore(path).assert_consumed()
    self.assertEqual(int(second.window.counters().micro_step), 1)
    second.window.flush()
    self.assertEqual(second.values(), [-3, 0, -6])
    self.assertEqual(step.numpy(), 8)

  def test_on_two_replicas(self):
    self.enter(lib.graph())
    strategy = lib.mirrored()

    def descend_all(pairs, _):
      ((gradient, variable),) = pairs
      return tf.distribute.get_replica_context().merge_call(
        lambda _: variable.assign_sub(gradient).op
      )

    with strategy.scope():
      w = tf.Variable(0.0)
      engine = window.Window(settings.make_settings(2), descend_all)
      engine.build([w])
    op = lib.on_replicas(
      strategy,
      lambda i: engine.add([([8.0, 4.0][i], w)], weight=[1, 3][i]).op,
    )
    session = self.enter(lib.start())
    session.run(op), session.run(op)
    self.assertEqual(session.run(list(w.values)), [-5, -5])

  def test_gradients_must_be_those_that_it_was_built_for(self):
    self.enter(context.eager_mode())
    trainer = Trainer(2)
    with self.assertRaisesRegex(ValueError, "needs the train op"):
      trainer.window.flush()
    trainer.window.build([trainer.w, trainer.table])
    with self.assertRaisesRegex(ValueError, r"table:0 \(dense\).*\(sparse\)"):
      trainer.step(tf.constant([1.0]))


if __name__ == "__main__":
  tf.test.main()
