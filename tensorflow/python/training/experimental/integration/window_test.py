"""Random programs of runs, flushes, timeouts and restores, against NumPy."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import loss_scale
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer as Accumulating
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer as Scaling
from ..recomputing_optimizer import RecomputingOptimizer as Recomputing
from ..saver import Saver

ROWS, RATE, MOMENTUM, PERIOD = 6, 0.1, 0.5, 3
# Each takes an optimizer, a scale, and the window's other arguments.
ORDERS = [
  lambda o, s, **more: Accumulating(o, loss_scale=s, **more),
  lambda o, s, **more: Accumulating(Recomputing(Scaling(o, s)), **more),
  lambda o, s, **more: Recomputing(Accumulating(Scaling(o, s), **more)),
]


class Model:
  """Momentum on a vector and on a table, written without TensorFlow."""

  def __init__(self, reduction):
    self.reduction = reduction
    self.weights = np.zeros((2, ROWS))
    self.velocity = np.zeros((2, ROWS))
    self.updates = self.skips = self.good = 0
    self.scale, self.limit = 64.0, None
    self.window = []
    self.is_mixed = False

  def read_scale(self):
    return min(self.scale, self.limit or np.inf)

  def add(self, dense, ids, rows, weight, steps):
    self.window.append((dense, ids, rows, weight))
    if len(self.window) >= steps:
      self.update()

  def update(self):
    counted = [item for item in self.window if item[3] > 0]
    self.window = []
    if self.is_mixed:
      self.is_mixed, self.skips = False, self.skips + 1
      return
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
      self.scale = max(self.read_scale() / 2, 1)
      return
    self.updates, self.good = self.updates + 1, (self.good + 1) % PERIOD
    if not self.good:
      self.scale = min(self.read_scale() * 2, self.limit or np.inf)
    self.velocity[touched] = (MOMENTUM * self.velocity + total)[touched]
    self.weights[touched] -= RATE * self.velocity[touched]


class Program:
  """A graph that trains as `Model` does, and a Session on it."""

  def __init__(self, mode, order, reduction, weighted, limit):
    with lib.graph(*mode):
      self.weights = [tf.Variable(tf.zeros([ROWS])) for _ in range(2)]
      self.feeds = tuple(
        tf.placeholder(dtype)
        for dtype in (tf.float32, tf.int32, tf.float32, tf.float32, tf.int32)
      )
      dense, ids, rows, weight, steps = self.feeds
      ids.set_shape([None])
      # Unless it is fed, the run waits for an input that never comes.
      never = tf.FIFOQueue(1, tf.float32).dequeue()
      self.input = tf.placeholder_with_default(never, [])
      scale = loss_scale.DynamicLossScale(
        min(64, limit or 64), PERIOD, max_loss_scale=limit
      )
      momentum = tf.train.MomentumOptimizer(RATE, MOMENTUM)
      opt = order(momentum, scale, steps=steps, reduction=reduction)
      window = opt if isinstance(opt, Accumulating) else opt.inner_optimizer
      vector, table = self.weights
      loss = tf.reduce_sum(vector * (dense + self.input))
      loss += tf.reduce_sum(tf.gather(table, ids) * rows)
      step = tf.train.get_or_create_global_step()
      extra = {"weight": weight} if weighted else {}
      self.train_op = opt.minimize(loss, step, **extra)
      self.flush, self.last = window.flush(), tf.placeholder(tf.bool, [])
      with tf.control_dependencies([self.train_op]):
        self.train_and_flush = tf.cond(self.last, window.flush, tf.no_op)
      self.state = self.weights, window.counters, step
      self.saver, self.weights_saver = tf.train.Saver(), Saver(self.weights)
      self.session = lib.start()


class RandomProgramTest(lib.TestCase):
  @parameterized.parameters(range(6))
  def test_against_numpy(self, seed):
    self.enter(tf.Graph().as_default())  # A Saver asks whether it runs eagerly.
    random = np.random.RandomState(seed)
    weighted, reduction = seed % 4 != 3, "sum" if seed % 3 == 2 else "mean"
    mode, model = lib.MAIN_MODES[seed % 2][1:], Model(reduction)
    p = Program(mode, ORDERS[seed % 3], reduction, weighted, None)

    def micro_batch():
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
      return item

    def save(saver):
      return saver.save(p.session, self.path(), write_meta_graph=False)

    actions = ["run"] * 125 + ["flush"] * 10 + ["cond"] * 10
    actions += ["timeout", "restore", "roll back"] * 3 + ["other settings"]
    earlier = save(p.weights_saver), model.weights.copy()
    for action in random.permutation(actions):
      item = micro_batch()
      if action == "run":
        model.add(*item)
        p.session.run(p.train_op, {p.feeds: item, p.input: 0})
      elif action == "flush":
        model.update()
        p.session.run(p.flush)
      elif action == "cond":
        last = random.rand() < 0.7
        model.add(*item)
        if last:
          model.update()
        feed = {p.feeds: item, p.input: 0, p.last: last}
        p.session.run(p.train_and_flush, feed)
      elif action == "timeout":
        briefly = tf.RunOptions(timeout_in_ms=20)
        with self.assertRaises(tf.errors.DeadlineExceededError):
          p.session.run(p.train_op, {p.feeds: item}, briefly)
      elif action == "roll back":
        now = save(p.weights_saver), model.weights
        p.weights_saver.restore(p.session, earlier[0])
        model.weights, model.window, earlier = earlier[1], [], now
      else:
        path = save(p.saver)
        p.session.close()
        p.session = tf.Session(graph=p.session.graph)
        if action == "other settings":
          weighted, model.limit = not weighted, 16
          # Weights that average 1 may be mixed with none.
          total = 0 if weighted else sum(item[3] for item in model.window)
          model.is_mixed = total != len(model.window)
          p = Program(mode, ORDERS[(seed + 1) % 3], reduction, weighted, 16)
        p.saver.restore(p.session, path)
        while model.is_mixed:
          item = (*micro_batch()[:3], 7 if weighted else 1, 6)
          model.add(*item)
          p.session.run(p.train_op, {p.feeds: item, p.input: 0})
      got, counters, global_step = p.session.run(p.state)
      self.assertAllClose(got, model.weights, rtol=1e-5, atol=1e-5)
      self.assertEqual(
        (*counters, global_step),
        (len(model.window), model.updates, model.skips, model.read_scale())
        + (model.updates,),
      )
    p.session.close()
    self.assertGreater(model.skips, 0)
    self.assertGreater(model.updates, 10)


if __name__ == "__main__":
  tf.test.main()
