"""Stacks of optimizers, overrides of their methods, and loss scaling."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.training.experimental import (
  loss_scale_optimizer as stock,
)

from ..testing import training_testlib as lib
from . import nesting, scaling, subclassing, wrapper


class Summing(wrapper.Wrapper):
  def _traits(self):
    return wrapper.Traits(graph_states="its windows")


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

  def test_optimizers_that_reduce_by_themselves_are_refused(self):
    for name, module, message in [
      ("DistributedOptimizer", "horovod.tensorflow", "`all_reduce="),
      ("SyncReplicasOptimizer", __name__, "`replicas_to_aggregate`"),
      ("CrossShardOptimizer", __name__, "TPU"),
    ]:
      opt = type(name, (Foreign,), {"__module__": module})(self.sgd)
      with self.assertRaisesRegex(ValueError, message):
        nesting.check_inside_window(opt)

  def test_a_loss_scale_is_found_and_refused_inside_a_window(self):
    stack = Foreign(stock.MixedPrecisionLossScaleOptimizer(self.sgd, 8))
    self.assertTrue(nesting.scales_loss(stack))
    self.assertFalse(nesting.scales_loss(self.sgd))
    with self.assertRaisesRegex(ValueError, "hides a loss-scale optimizer"):
      nesting.check_inside_window(stack)

  def test_running_optimizers_come_innermost_first(self):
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
    self.assertTrue(found.matches(list(found.unscaled)))
    self.assertFalse(found.matches([(g * 1, v) for g, v in found.unscaled]))


class OverrideTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(lib.graph())
    self.w = tf.Variable(3.0)

  def differentiate(self, compute_gradients):
    return scaling.compute_scaled_gradients(
      compute_gradients, self.w * self.w, lambda: tf.constant(8.0), "Override"
    )

  @parameterized.parameters(
    (lambda g, w: g / 2, 3, True),
    (lambda g, w: g + w, 9, False),
    (lambda g, w: g * g, 36, False),
    (lambda g, w: tf.minimum(g, 7.0), 6, False),
  )
  def test_only_linear_work_gets_scaled_gradients(
    self, change, want, is_linear
  ):
    result = self.differentiate(
      lambda loss: [(change(*tf.gradients(loss, self.w), self.w), self.w)]
    )
    self.assertEqual(bool(result.scaled), is_linear)
    self.assertEqual(self.enter(lib.start()).run(result.unscaled[0][0]), want)

  def test_a_penalty_on_the_scaled_loss_is_refused(self):
    with self.assertRaisesRegex(ValueError, "Override.* changes the loss"):
      self.differentiate(
        lambda loss: lib.SGD(1.0).compute_gradients(loss + self.w)
      )

  def test_an_override_is_found_inside_a_stack(self):
    class Override(lib.SGD):
      def compute_gradients(self, loss, **options):
        return []

    for inner, name in (lib.SGD(1.0), None), (Override(1.0), "Override"):
      stack = wrapper.Wrapper(inner)
      self.assertEqual(wrapper.find_gradient_override(stack), name)


class MetadataTest(parameterized.TestCase):
  def test_metadata_arrives_with_its_list(self):
    items = subclassing.attach_metadata(iter([1, 2]), "tested")
    self.assertEqual(items, [1, 2])
    self.assertEqual(subclassing.find_metadata(items, str), "tested")
    self.assertIsNone(subclassing.find_metadata(items, int))

  @parameterized.parameters(
    lambda x: x.append(3) or x,
    lambda x: x.reverse() or x,
    lambda x: x.__setitem__(0, [1]) or x,  # Equal, and yet another item.
    lambda x: x[:],
    lambda x: tf.nest.map_structure(lambda item: item, x),
  )
  def test_any_change_to_the_list_loses_the_metadata(self, change):
    items = subclassing.attach_metadata([[1], [2]], "tested")
    self.assertIsNone(subclassing.find_metadata(change(items), str))


if __name__ == "__main__":
  tf.test.main()
