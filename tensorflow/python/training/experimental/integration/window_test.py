"""Random programs of runs, flushes and restarts, against a NumPy model."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import loss_scale
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer

ROWS, RATE, MOMENTUM, PERIOD = 6, 0.1, 0.5, 3


class Model:
  """Momentum on a vector and on a table, written without TensorFlow."""

  def __init__(self, reduction):
    self.reduction = reduction
    self.weights = np.zeros((2, ROWS))
    self.velocity = np.zeros((2, ROWS))
    self.updates = self.skips = self.good = 0
    self.scale = 64.0
    self.window = []

  def add(self, dense, ids, rows, weight, steps):
    self.window.append((dense, ids, rows, weight))
    if len(self.window) >= steps:
      self.update()

  def update(self):
    counted = [item for item in self.window if item[3] > 0]
    self.window = []
    if not counted:
      return
    total = np.zeros((2, ROWS))
    touched = np.array([[True] * ROWS, [False] * ROWS])
    for dense, ids, rows, weight in counted:
      total[0] += weight * dense
      np.add.at(total[1], ids, weight * rows)
      touched[1, ids] = True
    if self.reduction == "mean":
      total /= sum(item[3] for item in counted)
    if not np.isfinite(total).all():
      self.skips, self.good = self.skips + 1, 0
      self.scale = max(self.scale / 2, 1)
      return
    self.updates, self.good = self.updates + 1, (self.good + 1) % PERIOD
    self.scale *= 1 if self.good else 2
    self.velocity[touched] = (MOMENTUM * self.velocity + total)[touched]
    self.weights[touched] -= RATE * self.velocity[touched]


class RandomProgramTest(lib.TestCase):
  @parameterized.parameters(range(8))
  def test_against_numpy(self, seed):
    random = np.random.RandomState(seed)
    weighted, reduction = seed % 4 != 3, "sum" if seed % 3 == 2 else "mean"
    model = Model(reduction)
    with lib.graph(*lib.MAIN_MODES[seed % 2][1:]):
      vector, table = (tf.Variable(tf.zeros([ROWS])) for _ in range(2))
      feeds = tuple(
        tf.placeholder(dtype)
        for dtype in (tf.float32, tf.int32, tf.float32, tf.float32, tf.int32)
      )
      dense, ids, rows, weight, steps = feeds
      ids.set_shape([None])
      opt = AccumulatingOptimizer(
        tf.train.MomentumOptimizer(RATE, MOMENTUM),
        steps,
        loss_scale=loss_scale.DynamicLossScale(64, PERIOD),
        reduction=reduction,
      )
      loss = tf.reduce_sum(vector * dense)
      loss += tf.reduce_sum(tf.gather(table, ids) * rows)
      step = tf.train.get_or_create_global_step()
      train_op = opt.minimize(loss, step, weight=weight if weighted else None)
      flush, saver = opt.flush(), tf.train.Saver()

      session = lib.start()
      for action in random.choice(3, 150, p=[0.88, 0.08, 0.04]):
        if action == 0:
          count = random.randint(0, 5)
          item = (
            random.normal(size=ROWS),
            random.randint(0, ROWS, count),
            random.normal(size=count),
            random.choice([0, 0.5, 1, 7]) if weighted else 1,
            random.randint(1, 7),
          )
          if random.rand() < 0.08:
            item[random.choice([0, 2])][:1] = random.choice([np.inf, np.nan])
          model.add(*item)
          session.run(train_op, {feeds: item})
        elif action == 1:
          model.update()
          session.run(flush)
        else:
          path = saver.save(session, self.path(), write_meta_graph=False)
          session.close()
          session = tf.Session()
          saver.restore(session, path)
        got, counters, global_step = session.run(
          [[vector, table], opt.counters, step]
        )
        self.assertAllClose(got, model.weights, rtol=1e-5, atol=1e-5)
        self.assertEqual(
          (*counters, global_step),
          (len(model.window), model.updates, model.skips, model.scale)
          + (model.updates,),
        )
      session.close()
    self.assertGreater(model.skips, 0)
    self.assertGreater(model.updates, 10)


if __name__ == "__main__":
  tf.test.main()
