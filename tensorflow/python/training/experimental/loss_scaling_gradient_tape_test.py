"""Tests of the retrying tape: eagerly, in tf.function and in a v1 graph."""

import contextlib
import itertools

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from . import loss_scale, loss_scaling_gradient_tape
from ._src.compat import tf_graphs

Tape = loss_scaling_gradient_tape.LossScaleGradientTape
_MODES = ("eager", "function", "graph", "graph_v1_loops")
_EVERYWHERE = tuple(itertools.product(_MODES, (1, 2)))


def setUpModule():
  tf.enable_eager_execution()
  devices = tf.config.experimental
  devices.set_virtual_device_configuration(
    devices.list_physical_devices("CPU")[0],
    [devices.VirtualDeviceConfiguration()] * 2,
  )


def _through_half(x):
  """The identity, with a gradient that must fit float16."""
  return tf.cast(tf.cast(x, tf.float16), tf.float32)


def _replica_number():
  """1 on the first replica, 2 on the second."""
  replica = tf.distribute.get_replica_context().replica_id_in_sync_group
  return tf.cast(replica, tf.float32) + 1


class _Stubborn(loss_scale.LossScale):
  """Rejects every gradient, and counts them in place of lowering its scale."""

  def __init__(self):
    super().__init__()
    self.tries = tf.Variable(0, trainable=False, use_resource=True)

  def __call__(self):
    return tf.constant(8.0)

  def update(self, grads):
    return tf.group(self.tries.assign_add(1)), tf.constant(False)

  def get_config(self):
    return {}


class TapeTest(tf.test.TestCase, parameterized.TestCase):
  def _enter(self, mode, replicas=1):
    """Makes the rest of the test run in that mode."""
    scopes = contextlib.ExitStack()
    self.addCleanup(scopes.close)
    self.mode, self.strategy, self.graph_session = mode, None, None
    if mode.startswith("graph"):
      scopes.enter_context(tf.Graph().as_default())
      if mode == "graph_v1_loops":
        scopes.enter_context(tf_graphs.control_flow_v1())
    else:
      scopes.enter_context(context.eager_mode())
    if replicas > 1:
      second = "/gpu:0" if tf.test.is_gpu_available() else "/cpu:1"
      self.strategy = tf.distribute.MirroredStrategy(["/cpu:0", second])
      scopes.enter_context(self.strategy.scope())

  def _run(self, step, autograph=False):
    """Runs `step` once; returns a list of each replica's results."""

    def on_all_replicas():
      if self.strategy is None:
        return [step()]
      results = {}

      def keep():
        result = step()
        results[len(results)] = result

      self.strategy.extended.call_for_each_replica(keep)
      return list(results.values())

    if self.mode == "function":
      on_all_replicas = tf.function(on_all_replicas, autograph=autograph)
    return self._value(on_all_replicas())

  def _value(self, nested):
    if tf.executing_eagerly():
      fetch = self.evaluate
    else:
      if self.graph_session is None:
        config = tf.ConfigProto(
          device_count={"CPU": 2}, allow_soft_placement=True
        )
        self.graph_session = tf.Session(config=config)
        self.addCleanup(self.graph_session.close)
        self.graph_session.run(tf.global_variables_initializer())
      fetch = self.graph_session.run
    flat = tf.nest.flatten(nested)
    values = iter(fetch([x for x in flat if x is not None]))
    return tf.nest.pack_sequence_as(
      nested, [None if x is None else next(values) for x in flat]
    )

  @parameterized.parameters(*_MODES)
  def test_scaling_saves_a_gradient_from_underflow(self, mode):
    self._enter(mode)
    x = tf.Variable(1.0, use_resource=True)
    policies = [
      loss_scale.FixedLossScale(1),
      loss_scale.FixedLossScale(2**15),
      loss_scale.DynamicLossScale(),
      tf.train.experimental.DynamicLossScale(),
    ]

    def gradient(policy):
      with Tape(policy) as tape:
        y = _through_half(x) * 2.0**-28
      return tape.gradient(y, x)

    [found] = self._run(lambda: [gradient(policy) for policy in policies])
    self.assertEqual(found, [0, 2**-28, 2**-28, 2**-28])

  @parameterized.parameters(*_EVERYWHERE)
  def test_retries_until_finite_on_every_replica(self, mode, replicas):
    self._enter(mode, replicas)
    policy = loss_scale.DynamicLossScale(1024)
    x = tf.Variable([1.0, 2.0], use_resource=True)
    table = tf.Variable(tf.ones([5, 1]), use_resource=True)
    unused = tf.Variable(1.0, use_resource=True)

    def step():
      with Tape(policy) as tape:
        rows = _through_half(tf.gather(table, [3, 1, 3]))
        y = tf.reduce_sum(_through_half(x) * [300.0, 5.0])
        y = (
          y + tf.reduce_sum(rows * [[1.0], [2.0], [4.0]])
        ) * _replica_number()
      found = tape.gradient(y, {"x": x, "more": (table, [unused])})
      self.assertEqual(found["x"].shape, [2])
      sparse, [none] = found["more"]
      self.assertIsInstance(sparse, tf.IndexedSlices)
      self.assertIsNone(none)
      return found["x"], tf.convert_to_tensor(sparse)[:, 0]

    results = self._run(step)
    self.assertLen(results, replicas)
    for number, (dense, sparse) in enumerate(results, 1):
      self.assertAllEqual(dense, number * np.array([300, 5]))
      self.assertAllEqual(sparse, number * np.array([0, 2, 0, 5, 0]))
    # The largest power of 2 that keeps 300 * replicas within 65504.
    self.assertEqual(self._value(policy()), 128 / replicas)

  @parameterized.parameters(*_MODES)
  def test_limits_and_hysteresis_of_the_policy(self, mode):
    self._enter(mode)
    policy = loss_scale.DynamicLossScale(4, min_loss_scale=0.5, hysteresis=3)
    x = tf.Variable(1.0, use_resource=True)

    def step():
      with Tape(policy) as tape:
        y = _through_half(x) * 98304.0
      return tape.gradient(y, x)

    self.assertEqual(self._run(step), [98304])
    self.assertEqual(self._value(policy()), 0.5)

  @parameterized.parameters(*_MODES)
  def test_a_gradient_that_is_never_finite_ends(self, mode):
    self._enter(mode)
    policies = loss_scale.DynamicLossScale(), _Stubborn()
    x = tf.Variable(1.0, use_resource=True)

    def gradient(policy):
      with Tape(policy) as tape:
        y = x * np.nan
      return tape.gradient(y, x)

    results = self._run(lambda: [gradient(policy) for policy in policies])
    self.assertTrue(np.isnan(results).all())
    self.assertEqual(self._value([policies[0](), policies[1].tries]), [1, 128])

  @parameterized.parameters(*_MODES)
  def test_arguments_and_types_as_a_plain_tape(self, mode):
    self._enter(mode)
    policy = loss_scale.DynamicLossScale(2**20)
    types = tf.float16, tf.float32, tf.float64
    xs = [tf.Variable([1.0, 3.0], dtype=t, use_resource=True) for t in types]

    def gradients(tape):
      with tape:
        tape.watch(xs)
        ys = {"a": xs[0] * xs[0], "b": [xs[2] ** 3, tf.reduce_sum(xs[2])]}
      seeds = [np.float16([2, -1]), np.float64([1, 5]), np.float64(0.1)]
      return tape.gradient(ys, xs, seeds, tf.UnconnectedGradients.ZERO)

    [(ours, plain)] = self._run(
      lambda: (
        gradients(Tape(policy, watch_accessed_variables=False)),
        gradients(tf.GradientTape()),
      )
    )
    for actual, expected in zip(ours, plain):
      self.assertEqual(actual.dtype, expected.dtype)
      self.assertAllEqual(actual, expected)

  @parameterized.parameters(*_EVERYWHERE)
  def test_a_variable_as_a_target(self, mode, replicas):
    self._enter(mode, replicas)
    policy = loss_scale.DynamicLossScale(2**16)
    fixed = loss_scale.FixedLossScale(8)
    w = tf.Variable(3.0, use_resource=True)

    def step():
      with Tape(policy) as once:
        square = _through_half(w * w)
      with Tape(fixed, persistent=True) as kept:
        inside = kept.gradient(w, w, tf.constant(5.0))
      repeated = kept.gradient({"a": w, "b": (w, w)}, w)
      return once.gradient([square, w], w), inside, repeated

    self.assertEqual(self._run(step), [(7, 5, 3)] * replicas)

  @parameterized.parameters(*_EVERYWHERE)
  def test_nested_tapes_after_an_overflow(self, mode, replicas):
    self._enter(mode, replicas)
    policies = [loss_scale.DynamicLossScale(2**16) for _ in range(2)]
    x = tf.Variable(2.0, use_resource=True)

    def step():
      with Tape(policies[0]) as outer:
        with Tape(policies[1]) as inner:
          half = tf.cast(x, tf.float16)
          y = tf.cast(half * half * half, tf.float32) * _replica_number()
        first = inner.gradient(y, x)
      return first, outer.gradient(first, x)

    expected = [(12, 12), (24, 24)]
    self.assertEqual(self._run(step), expected[:replicas])

  @parameterized.parameters("function", "eager")
  def test_control_flow_and_functions_in_the_model(self, mode):
    self._enter(mode)
    policy = loss_scale.DynamicLossScale(2**16)
    x = tf.Variable(3.0, use_resource=True)

    def step():
      with Tape(policy) as tape:
        y = tf.function(_through_half)(x)
        y = tf.cond(y > 0, lambda: y * y, lambda: y)
        _, y = tf.while_loop(
          lambda i, _: i < 2, lambda i, y: (i + 1, y * x), (0, y)
        )
      return tape.gradient(y, x)

    self.assertEqual(self._run(step, autograph=True), [4 * 3**3])

  @parameterized.parameters(*_MODES)
  def test_persistence(self, mode):
    self._enter(mode)
    policy = loss_scale.DynamicLossScale()
    x = tf.Variable(3.0, use_resource=True)

    def step():
      with Tape(policy, persistent=True) as kept, Tape(policy) as once:
        square = x * x
        fourth = square * square
      results = [kept.gradient(y, x) for y in (square, fourth)]
      results.append(once.gradient(fourth, x))
      with self.assertRaisesRegex(RuntimeError, "non-persistent"):
        once.gradient(square, x)
      return results

    self.assertEqual(self._run(step), [[6, 108, 108]])

  def test_a_scale_that_the_target_rounds(self):
    self._enter("eager")
    x = tf.Variable(1.0)
    with Tape(loss_scale.FixedLossScale(1001)) as tape:
      y = tf.cast(x, tf.bfloat16)
    self.assertEqual(tape.gradient(y, x, [None]).numpy(), 1)

  def test_a_good_step_differentiates_and_counts_once(self):
    self._enter("graph")
    policy = loss_scale.DynamicLossScale(8, increment_period=2)
    x, passes = tf.Variable(1.0, use_resource=True), []

    @tf.custom_gradient
    def counted(y):
      def count(dy):
        passes.append(dy)
        return dy

      return tf.identity(y), lambda dy: tf.py_func(count, [dy], dy.dtype)

    with Tape(policy) as tape:
      y = counted(x * 3)
      gradient = tape.gradient(y, x)  # This ends the recording.
    self.assertEqual([self._value(gradient) for _ in range(3)], [3, 3, 3])
    self.assertEqual(passes, [8, 8, 16])

  def test_refusals(self):
    self._enter("graph")
    with self.assertRaisesRegex(ValueError, "must be an instance of LossScale"):
      Tape("dynamic")
    x = tf.Variable(1.0, use_resource=True)
    with Tape(loss_scale.DynamicLossScale(), persistent=True) as tape:
      y = x * x
    with self.assertRaisesRegex(LookupError, "inside another tape"):
      tf.gradients(tape.gradient(y, x), x)
    with self.assertRaisesRegex(ValueError, "each of the 1 targets, got 2"):
      tape.gradient(y, x, [1.0, 1.0])
    with tape:
      z = tf.complex(x, x)
      length = tf.abs(z)
    with self.assertRaisesRegex(ValueError, "no complex sources"):
      tape.gradient(length, z)
    for method in (tape.jacobian, tape.batch_jacobian):
      with self.assertRaisesRegex(NotImplementedError, "tf.GradientTape"):
        method(y, x)
    with tf.distribute.MirroredStrategy(["/cpu:0"]).scope():
      with self.assertRaisesRegex(ValueError, "in a replica context"):
        tape.gradient(y, x)


class ReferenceVariableTest(tf.test.TestCase):
  def test_is_refused(self):
    with tf.Graph().as_default():
      w = tf.Variable(1.0, use_resource=False)
      with Tape(loss_scale.FixedLossScale(8)) as tape:
        y = w * w
      with self.assertRaisesRegex(ValueError, "use_resource=True"):
        tape.gradient(y, [w])


if __name__ == "__main__":
  tf.test.main()
