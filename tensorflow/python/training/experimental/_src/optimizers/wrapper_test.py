"""How optimizers are recognised in a stack, and how a loss is scaled."""

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.training.experimental import (
  loss_scale_optimizer as stock,
)

from ..testing import training_testlib as lib
from . import nesting, scaling, wrapper


class Summing(wrapper.Wrapper):
  def _traits(self):
    return wrapper.Traits(windows="its windows")


class Foreign(tf.train.Optimizer):
  """Another library's wrapper."""

  def __init__(self, inner):
    super().__init__(False, "Foreign")
    self.inner = inner

  def call(self, fn):
    return self.inner.call(fn) if hasattr(self.inner, "call") else fn()


class StackTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(lib.graph())
    self.sgd = lib.SGD(1.0)

  def test_a_window_is_found_through_any_wrapper(self):
    summing = Summing(self.sgd)
    outer = Foreign(wrapper.Wrapper(summing))
    self.assertIs(wrapper.find_accumulator(outer), summing)
    self.assertLen(list(wrapper.walk_optimizers(outer)), 4)
    with self.assertRaisesRegex(ValueError, "already accumulates"):
      nesting.check_inside_window(outer)

  def test_a_class_is_not_taken_for_ours_by_its_name(self):
    for name in "AccumulatingOptimizer", "MixedPrecisionLossScaleOptimizer":
      namesake = type(name, (Foreign,), {})(self.sgd)
      self.assertEqual(wrapper.traits_of(namesake), wrapper.Traits())
      self.assertEqual(wrapper.without_loss_scale(namesake), (namesake, None))
      self.assertIsNone(wrapper.with_loss_scale(namesake, 8))
      nesting.check_inside_window(namesake)

  def test_the_stock_loss_scale_optimizer_comes_apart(self):
    plain = stock.MixedPrecisionLossScaleOptimizer(self.sgd, 8)
    inner, policy = wrapper.without_loss_scale(plain)
    self.assertIs(inner, self.sgd)
    self.assertEqual(policy.get_config(), {"loss_scale_value": 8})
    special = type("Special", (type(plain),), {})(self.sgd, 8)
    self.assertEqual(wrapper.without_loss_scale(special), (special, None))
    self.assertTrue(nesting.scales_loss(Foreign(special)))

  def test_callers_come_innermost_first(self):
    inner = Foreign(self.sgd)
    outer = Foreign(inner)
    found = outer.call(lambda: list(nesting.running_optimizers()))
    self.assertEqual(found, [inner, outer])

  def test_gradients_carry_the_factor_as_the_loss_rounded_it(self):
    w = tf.Variable(np.float16(0.25))
    found = scaling.compute_scaled_gradients(
      lambda loss: self.sgd.compute_gradients(loss),
      w * w,
      lambda: tf.constant(2049.0),
    )
    got = self.enter(lib.start()).run(
      [found.factor, found.scaled[0][0], found.unscaled[0][0]]
    )
    self.assertEqual(got, [2048, 1024, 0.5])
    self.assertTrue(found.gave(list(found.unscaled)))
    self.assertFalse(found.gave([(g * 1, v) for g, v in found.unscaled]))


if __name__ == "__main__":
  tf.test.main()
