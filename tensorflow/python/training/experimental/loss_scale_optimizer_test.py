"""The loss-scale optimizer, beside the stock class and around a window."""

import inspect

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.training.experimental import loss_scale as stock_scale
from tensorflow.python.training.experimental import (
  loss_scale_optimizer as stock,
)

from . import loss_scale
from ._src.testing import training_testlib as lib
from .accumulating_optimizer import AccumulatingOptimizer
from .loss_scale_optimizer import MixedPrecisionLossScaleOptimizer as Ours

lib.use_two_cpus()
Stock = stock.MixedPrecisionLossScaleOptimizer
KINDS = {"ours": (Ours, loss_scale), "stock": (Stock, stock_scale)}
INF = float("inf")


def rig(kind, inner=None, fixed=None):
  cls, scales = KINDS[kind]
  inner = inner or tf.train.AdamOptimizer(0.1)
  return lib.Rig(cls(inner, fixed or scales.DynamicLossScale(8, 2)))


class StockTest(lib.TestCase):
  @parameterized.product(
    mode=[(False, False), (True, False), (True, True)], fixed=[None, 4]
  )
  def test_trains_as_stock(self, mode, fixed):
    def run(kind):
      with lib.graph(*mode):
        r = rig(kind, tf.train.MomentumOptimizer(0.1, 0.9), fixed)
        with lib.start() as session:
          weights = r.run(session, 1, 3, 2, 5, INF, 7)
          return weights, lib.values(session, tf.global_variables())

    np.testing.assert_equal(run("ours"), run("stock"))

  def test_signatures(self):
    for name in "__init__", "compute_gradients", "apply_gradients", "minimize":
      ours, theirs = (
        inspect.getfullargspec(inspect.unwrap(getattr(cls, name)))
        for cls in (Ours, Stock)
      )
      self.assertEqual(
        (ours.args, ours.defaults), (theirs.args, theirs.defaults)
      )

  def test_names_and_attributes(self):
    inner = tf.train.AdamOptimizer(name="Mine")
    opt = Ours(inner, 8)
    self.assertEqual(opt.get_name(), Stock(inner, 8).get_name())
    self.assertIs(opt.inner_optimizer, inner)
    self.assertIs(opt.loss_scale, opt._loss_scale)

  def test_errors(self):
    for cls in Ours, Stock:
      with self.assertRaisesRegex(ValueError, '"opt" must be an instance of'):
        cls("adam", 8)
      with lib.graph(), lib.mirrored().scope():
        with self.assertRaisesRegex(ValueError, "called in a replica context"):
          cls(lib.SGD(1.0), 8).apply_gradients([])
    with self.assertRaisesRegex(ValueError, "loss_scale cannot be None"):
      Ours(lib.SGD(1.0), None)
    with lib.graph(), self.assertRaisesRegex(ValueError, "`minimize`"):
      _ = Ours(lib.SGD(1.0), 8).status

  @parameterized.product(
    order=[("ours", "stock"), ("stock", "ours")], by_object=[False, True]
  )
  def test_checkpoints_go_both_ways(self, order, by_object):
    def build(kind):
      r = rig(
        kind, tf.train.MomentumOptimizer(0.1, 0.9) if not by_object else None
      )
      if not by_object:
        return r, tf.train.Saver()
      return r, tf.train.Checkpoint(w=r.w, opt=r.opt)

    def save(saver, session):
      if by_object:
        return saver.save(self.path(), session)
      return saver.save(session, self.path())

    with lib.graph():
      r, saver = build(order[0])
      with lib.start() as session:
        r.run(session, 1, INF, 2)
        path = save(saver, session)
        want = r.run(session, 3, 4), session.run(r.opt._loss_scale())
    with lib.graph():
      r, saver = build(order[1])
      with lib.start() as session:
        if by_object:
          saver.restore(path).assert_consumed().run_restore_ops(session)
        else:
          saver.restore(session, path)
        self.assertEqual(
          tf.train.list_variables(save(saver, session)),
          tf.train.list_variables(path),
        )
        got = r.run(session, 3, 4), session.run(r.opt._loss_scale())
    self.assertEqual(got, want)


class BeyondStockTest(lib.TestCase):
  @parameterized.parameters(tf.float16, tf.bfloat16, tf.float64)
  def test_other_types(self, dtype):
    class Subtract(tf.train.Optimizer):  # 1.15 has no SGD for bfloat16.
      def _resource_apply_dense(self, grad, var):
        return var.assign(var - grad)

    for scale in 4, "dynamic":
      with lib.graph():
        r = lib.Rig(Ours(Subtract(False, "Subtract"), scale), dtype=dtype)
        with lib.start() as session:
          self.assertEqual(r.run(session, 0.5, 0.25), [-0.5, -0.75])

  def test_a_custom_policy_is_updated_and_obeyed(self):
    class Counting(loss_scale.LossScale):
      def __init__(self):
        super().__init__()
        self.scale = self._add_weight("scale", 2.0)

      def __call__(self):
        return tf.convert_to_tensor(self.scale)

      def update(self, grads):
        with tf.control_dependencies(grads):
          return self.scale.assign_add(2), grads[0] < 5

      def get_config(self):
        return {}

    with lib.graph():
      r = lib.Rig(Ours(lib.SGD(1.0), Counting()))
      with lib.start() as session:
        self.assertEqual(r.run(session, 1, 8, 2), [-1, -1, -3])
        self.assertEqual(session.run(r.opt.loss_scale()), 8)

  def test_the_highest_scale_loses_no_gradient(self):
    with lib.graph():
      r = lib.Rig(Ours(lib.SGD(1.0), loss_scale.DynamicLossScale(2.0**127)))
      with lib.start() as session:
        self.assertEqual(r.run(session, 0.25), [-0.25])

  @parameterized.parameters((None, (False, True, 4)), (4, (True, False, 4)))
  def test_status(self, fixed, on_overflow):
    with lib.graph():
      r = rig("ours", lib.SGD(1.0), fixed)
      with lib.start() as session:
        self.assertTrue(session.run(r.opt.status, {r.g: 3}).applied)
        self.assertEqual(session.run(r.w), -3)
        self.assertEqual(
          tuple(session.run(r.opt.status, {r.g: INF})), on_overflow
        )

  def test_overflow_on_one_replica_skips_on_both(self):
    with lib.graph():
      strategy = lib.mirrored()
      with strategy.scope():
        w = tf.Variable(0.0)
        opt = Ours(lib.SGD(1.0), "dynamic")
      g = tf.placeholder(tf.float32, [2])
      train_op = lib.on_replicas(strategy, lambda i: opt.minimize(w * g[i]))
      with lib.start() as session:
        session.run(train_op, {g: [1, INF]})
        session.run(train_op, {g: [1, 2]})
        self.assertEqual(session.run(list(w.values)), [-3, -3])


class StackTest(lib.TestCase):
  @parameterized.parameters("ours", "stock")
  def test_inside_is_the_same_as_the_argument(self, kind):
    cls, scales = KINDS[kind]
    with lib.graph(False, False):
      sgd, scale = lib.SGD(1.0), scales.DynamicLossScale(8, 2)
      r = lib.Rig(AccumulatingOptimizer(cls(sgd, scale), 2))
      self.assertIs(r.opt.inner_optimizer, sgd)
      with lib.start() as session:
        self.assertEqual(r.run(session, INF, INF, 1, 3), [0, 0, 0, -2])
        self.assertEqual(tuple(session.run(r.opt.counters)), (0, 1, 1, 4))

  @parameterized.product(
    kind=["ours", "stock"], mode=[(False, False), (True, False), (True, True)]
  )
  def test_outside_drops_one_micro_batch(self, kind, mode):
    with lib.graph(*mode):
      inner = AccumulatingOptimizer(lib.SGD(1.0), 2)
      r = rig(kind, inner)
      with self.assertRaisesRegex(ValueError, "Read `counters`"):
        _ = inner.status
      flush = inner.flush()
      with lib.start() as session:
        self.assertEqual(r.run(session, 1, INF, 3, 5), [0, 0, -2, -2])
        session.run(flush)
        self.assertEqual(session.run([r.w, r.step]), [-7, 2])
        self.assertEqual(session.run(inner.counters).updates, 2)

  def test_outside_passes_weight_through(self):
    with lib.graph():
      r = lib.Rig(Ours(AccumulatingOptimizer(lib.SGD(1.0), 3), "dynamic"), True)
      with lib.start() as session:
        self.assertEqual(r.run(session, (4, 1), (np.nan, 0), (0, 3))[-1], -1)
        self.assertEqual(session.run(r.opt.loss_scale()), 2**15)

  def test_outside_eagerly(self):
    with context.eager_mode():
      w = tf.Variable(0.0, use_resource=True)
      inner = AccumulatingOptimizer(lib.SGD(1.0), 2)
      opt = Ours(inner, "dynamic")
      for g in 1, INF, 3:
        opt.minimize(lambda g=g: w * g)
        self.assertEqual(bool(opt.status.skipped), g == INF)
      self.assertEqual(w.numpy(), -2)
      with self.assertRaisesRegex(ValueError, "Read `counters`"):
        _ = inner.status


if __name__ == "__main__":
  tf.test.main()
