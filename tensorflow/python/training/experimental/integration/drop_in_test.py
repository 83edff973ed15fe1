"""Programs written for stock's modules give the same with ours swapped in."""

import contextlib
import types

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from .. import (
  loss_scale,
  loss_scale_optimizer,
  loss_scaling_gradient_tape,
  mixed_precision,
)
from .._src.compat import tf_compat
from .._src.testing import training_testlib as lib

lib.use_two_cpus()

Tape = loss_scaling_gradient_tape.LossScaleGradientTape
_MODULES = loss_scale, loss_scale_optimizer, mixed_precision


def _imports(scales, optimizers, rewrite):
  return types.SimpleNamespace(
    Base=scales.LossScale,
    Fixed=scales.FixedLossScale,
    Dynamic=scales.DynamicLossScale,
    get=scales.get,
    Scaling=optimizers.MixedPrecisionLossScaleOptimizer,
    enable=rewrite.enable_mixed_precision_graph_rewrite_v1,
    disable=rewrite.disable_mixed_precision_graph_rewrite_v1,
  )


OURS = _imports(*_MODULES)
STOCK = _imports(
  *(tf_compat.stock_module(m.__name__.split(".")[-1]) for m in _MODULES)
)


def _kind(value):
  """What a caller can do with `value`, but not what it holds."""
  if isinstance(value, (list, tuple)):
    return type(value), [_kind(each) for each in value]
  if isinstance(value, tf.Tensor):
    return tf.Tensor, value.dtype, value.shape.as_list()
  return type(value)


@contextlib.contextmanager
def _running(mode):
  """Yields a function that evaluates, eagerly or in a new graph."""
  if mode == "eager":
    with context.eager_mode():
      yield lambda x: None if x is None else x.numpy()
    return
  with lib.graph(v2=mode == "graph"), contextlib.ExitStack() as stack:
    sessions = []

    def evaluate(fetch):
      if not sessions:
        sessions.append(stack.enter_context(lib.start()))
      return sessions[0].run(fetch)

    yield evaluate


def _variable(value):
  return tf.Variable(value, use_resource=True, name="w")


def _in_cross_replica_context(m):
  with tf.distribute.MirroredStrategy(["/cpu:0"]).scope():
    m.Scaling(lib.SGD(1), 2).apply_gradients([(1.0, _variable(0.0))])


def _minimize_what_has_no_gradient(m, scale):
  unused, used = _variable(0.0), _variable(1.0)
  m.Scaling(lib.SGD(1), scale).minimize(used * 2, var_list=[unused])


class _Differential(lib.TestCase):
  def both(self, program, mode="graph"):
    """Runs `program(imports, evaluate)` twice; returns the common result."""
    results = []
    for imports in OURS, STOCK:
      with _running(mode) as evaluate:
        results.append(program(imports, evaluate))
    self.assertEqual(*results)
    return results[0]


class PolicyTest(_Differential):
  @parameterized.product(mode=["graph", "graph_v1"], name=[4, "dynamic"])
  def test_kinds_of_result(self, mode, name):
    def program(m, _):
      policy = m.get(name)
      results = [policy.update(g) for g in ([tf.ones([2])], [None], [])]
      return _kind([policy(), *results, *policy.get_config().values()])

    self.both(program, mode)

  def test_gradients_as_numbers_and_arrays(self):
    def program(m, evaluate):
      policy = m.Dynamic()
      lasts = np.float32(2), np.array([1, np.inf]), np.nan
      return [evaluate(policy.update([1.0, last])[1]) for last in lasts]

    self.assertEqual(self.both(program), [True, False, False])

  def test_arguments_are_converted(self):
    def program(m, evaluate):
      policies = [
        m.Dynamic("1024", "7", "4"),
        m.Dynamic(np.array(1024), 7.9, np.float16(4)),
        m.Dynamic(tf.constant(1024.0), np.float32(7), tf.constant(4)),
      ]
      return [(repr(p), evaluate(p()), p.increment_period) for p in policies]

    found = self.both(program, "eager")
    self.assertEqual([each[1:] for each in found], [(1024, 7)] * 3)

  @parameterized.parameters("graph", "eager")
  def test_the_scale_stops_at_the_largest_float(self, mode):
    top = np.finfo(np.float32).max

    def program(m, evaluate):
      policy, found = m.Dynamic(top / 2, 1), []
      for _ in range(2):
        evaluate(policy.update([tf.ones([])])[0])
        found.append(evaluate(policy()))
      return found

    self.assertEqual(self.both(program, mode), [top, top])

  def test_a_subclass_finds_the_fields_of_its_base(self):
    def program(m, evaluate):
      class Capped(m.Dynamic):
        def __call__(self):
          cap = self._initial_loss_scale / self._multiplier
          return tf.minimum(self._current_loss_scale, cap)

      policy = Capped.from_config(m.Dynamic(8, 5).get_config())
      return evaluate(policy()), policy._increment_period

    self.assertEqual(self.both(program), (4, 5))


class OptimizerTest(_Differential):
  @parameterized.product(
    mode=["graph", "graph_v1", "eager"], scale=[8, "dynamic"]
  )
  def test_gradients_and_kinds_of_result(self, mode, scale):
    def program(m, evaluate):
      dense, table, unused = map(_variable, ([1.0, 2.0], [[3.0], [4.0]], 0.0))
      opt = m.Scaling(tf.train.MomentumOptimizer(1, 1, True, "Own"), scale)
      pairs = opt.compute_gradients(
        lambda: dense * tf.gather(table, [1])[0], [dense, table, unused]
      )
      train = opt.apply_gradients(iter(pairs), name="step")
      evaluate(train)
      return (
        _kind([pairs, train]),
        getattr(train, "name", None),
        (opt.get_name(), opt._use_locking),
        [evaluate(v).tolist() for v in (dense, table)],
      )

    found = self.both(program, mode)
    self.assertEqual(found[-1], [[-3, -2], [[3], [1]]])

  @parameterized.product(mode=["graph", "eager"], mirrored=[False, True])
  def test_training_with_an_overflow_and_a_checkpoint(self, mode, mirrored):
    def program(m, evaluate):
      strategy = lib.mirrored() if mirrored else tf.distribute.get_strategy()
      with strategy.scope():
        w, policy = _variable([8.0]), m.Dynamic(4.0, 2.0, 4.0)
        opt = m.Scaling(tf.train.MomentumOptimizer(1.0, 0.5), policy)
        trail = []
        for g in 1.0, np.nan, 1.0, 1.0, 1.0:
          share = g / strategy.num_replicas_in_sync
          train = strategy.extended.call_for_each_replica(
            opt.minimize, (lambda s=share: w * s, None, [w])
          )
          if mode == "graph":
            evaluate(strategy.experimental_local_results(train))
          trail.append(
            (evaluate(w.read_value())[0], evaluate(opt._loss_scale()))
          )
        if mode == "graph" and mirrored:
          return trail  # Stock cannot checkpoint this.
        checkpoint = tf.train.Checkpoint(opt=opt, w=w)
        path = checkpoint.save(self.path())
        checkpoint.restore(path).assert_consumed().run_restore_ops()
        self.assertEqual(evaluate(policy._num_good_steps.read_value()), 1)
        return [*trail, tf.train.list_variables(path)]

    self.assertEqual(
      self.both(program, mode)[:5],
      [(7, 4), (7, 1), (5.5, 1), (3.75, 4), (1.875, 4)],
    )

  def test_the_rewrite_returns_the_optimizer_of_its_own_module(self):
    def program(m, evaluate):
      self.addCleanup(m.disable)
      opt = m.enable(opt=lib.SGD(1), loss_scale=m.Dynamic(16))
      return type(opt) is m.Scaling, evaluate(opt._loss_scale()), m.disable()

    self.assertEqual(self.both(program), (True, 16, None))


class ErrorTest(lib.TestCase):
  @parameterized.parameters(
    (lambda m: m.Base(), TypeError, "abstract"),
    (lambda m: m.Fixed(tf.ones([])), ValueError, "a Python int or float"),
    (lambda m: m.Fixed(np.float32(2)), ValueError, "a Python int or float"),
    (lambda m: m.Fixed(0), ValueError, "at least 1"),
    (lambda m: m.Fixed.from_config({"x": 1}), TypeError, "unexpected keyword"),
    (lambda m: m.Dynamic(None), TypeError, "NoneType"),
    (lambda m: m.Dynamic(tf.ones([])), TypeError, "Tensor"),
    (lambda m: m.Dynamic("high"), ValueError, "could not convert string"),
    (lambda m: m.Dynamic(2, "long"), ValueError, "invalid literal"),
    (lambda m: m.get("Dynamic"), ValueError, "scale identifier: Dynamic"),
    (lambda m: m.get([2]), ValueError, "Could not interpret loss scale"),
    (lambda m: m.Scaling(1, 2), ValueError, "instance of Optimizer, but got"),
    (lambda m: m.Scaling(lib.SGD(1), "x"), ValueError, "Could not interpret"),
    (_in_cross_replica_context, ValueError, "called in a replica context"),
    (
      lambda m: _minimize_what_has_no_gradient(m, 2),
      ValueError,
      "No gradients",
    ),
    (
      lambda m: _minimize_what_has_no_gradient(m, "dynamic"),
      ValueError,
      "No gradients provided for any variable",
    ),
    (
      lambda m: m.Scaling(lib.SGD(1), "dynamic").apply_gradients([]),
      ValueError,
      "No variables provided",
    ),
    (
      lambda m: m.Scaling(lib.SGD(1), 2).minimize(tf.ones([])),
      ValueError,
      "No variables to optimize",
    ),
    (
      lambda m: m.Scaling(lib.SGD(1), 2).apply_gradients(
        [({}, _variable(0.0))]
      ),
      TypeError,
      "convertible to a Tensor",
    ),
    (lambda m: m.enable("adam"), ValueError, "Optimizer, but got: adam"),
    (
      lambda m: m.enable(m.Scaling(lib.SGD(1), 2)),
      ValueError,
      r"already be an instance of a MixedPrecisionLossScaleOptimizer\.",
    ),
  )
  def test_same_type_and_key_words(self, program, error, words):
    for imports in STOCK, OURS:
      with lib.graph(), self.assertRaisesRegex(error, words):
        program(imports)


class TapeTest(lib.TestCase):
  """Few versions have the stock tape, so a plain one is the judge."""

  def setUp(self):
    super().setUp()
    self.enter(context.eager_mode())

  def test_nests_of_variables_as_targets_and_sources(self):
    a, b = _variable(2.0), _variable([3.0, 4.0])
    found = []
    for tape in Tape(OURS.Dynamic(64)), tf.GradientTape():
      with tape:
        targets = [a, (b, a * b), {"again": a}]
      self.assertLen(tape.watched_variables(), 2)
      gradients = tape.gradient(targets, (a, {"b": b}))
      found.append(
        tf.nest.map_structure(lambda g: g.numpy().tolist(), gradients)
      )
    self.assertEqual(found, [(9, {"b": [3, 3]})] * 2)

  def test_only_the_gradient_has_to_fit_the_scale(self):
    for start, factor, scale in (1e38, 2.0, 64), (1.0, 1e38, 2):
      policy, w = OURS.Dynamic(64), _variable(start)
      with Tape(policy) as tape:
        y = w * factor
      self.assertEqual(tape.gradient(y, w).numpy(), np.float32(factor))
      self.assertEqual(policy().numpy(), scale)

  @parameterized.parameters((None,), (NotImplementedError,))
  def test_a_policy_without_a_config(self, error):
    class Own(OURS.Fixed):
      def get_config(self):
        if error:
          raise error

    w = _variable(3.0)
    with Tape(Own(4)) as tape:
      y = w * w
    self.assertEqual(tape.gradient(y, w).numpy(), 6)

  def test_errors_hold_the_key_words_of_stock(self):
    with self.assertRaisesRegex(ValueError, r"of LossScale, but got: 4\.0"):
      Tape(4.0)
    w = _variable(3.0)
    with Tape(OURS.Fixed(4)) as tape:
      y = w * w
    for name in "jacobian", "batch_jacobian":
      words = rf"LossScaleGradientTape\.{name} is not yet implemented"
      with self.assertRaisesRegex(NotImplementedError, words):
        getattr(tape, name)(y, w)
    with self.assertRaisesRegex(ValueError, "UnconnectedGradients|unconnected"):
      tape.gradient(y, w, unconnected_gradients="some")
    tape.gradient(y, w)
    for target in y, w:
      with self.assertRaisesRegex(RuntimeError, "once on non-persistent tapes"):
        tape.gradient(target, w)


if __name__ == "__main__":
  tf.test.main()
