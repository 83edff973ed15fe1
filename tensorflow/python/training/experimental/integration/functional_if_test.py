"""The form of the window's `cond`s, and what must survive that form."""

from absl.testing import parameterized
import tensorflow.compat.v1 as tf

from .. import loss_scale
from .._src.graph import control_flow
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer

lib.use_two_cpus()


def executed_op_types(session, fetches):
  """Returns the types of the ops that a run executes, in functions too."""
  nodes = lib.executed(lib.trace(session, fetches))
  return [n.timeline_label.split("= ")[-1].split("(")[0] for n in nodes]


def momentum_weights(
  make_weights, make_optimizer, runs, config=None, device=""
):
  """Trains two weights; returns them after `runs` runs and any flush."""
  with lib.graph():
    weights, loss = make_weights()
    opt = make_optimizer(tf.train.MomentumOptimizer(0.1, 0.5))
    with tf.device(device):
      train_op = opt.minimize(loss, var_list=weights)
      flush = opt.flush() if hasattr(opt, "flush") else []
    with lib.start(**(config or {})) as session:
      for _ in range(runs):
        session.run(train_op)
      session.run(flush)
      return session.run(weights)


def two_weights(**options):
  a = tf.Variable(1.0, **options)
  with tf.colocate_with(a):
    b = tf.Variable(-2.0, **options)
  return [a, b], a * a * b


class HandlesTest(lib.TestCase):
  def test_sums_and_slots_start_together_and_no_export_needs_them(self):
    with lib.graph():
      (weights, loss), inner = two_weights(), tf.train.AdamOptimizer()
      average = tf.train.ExponentialMovingAverage(0.5)
      opt = AccumulatingOptimizer(
        inner, 2, on_update=lambda: average.apply(weights)
      )
      opt.minimize(loss)
      for weight in weights:
        self.assertLen(inner.get_slot(weight, "m").op.control_inputs, 1)
        self.assertEmpty(weight.op.control_inputs)
        self.assertEmpty(average.average(weight).op.control_inputs)


@lib.cpu_only("A machine with a GPU builds no `If`.")
class FormTest(lib.TestCase):
  @parameterized.parameters(
    (lambda opt: AccumulatingOptimizer(opt, 2), [0.8, 1.6]),
    (lambda opt: MixedPrecisionLossScaleOptimizer(opt, "dynamic"), [0.6, 1.2]),
  )
  def test_a_train_op_that_is_built_under_a_persistent_tape(self, wrap, want):
    self.enter(lib.graph())
    w = tf.Variable([1.0, 2.0])
    opt = wrap(lib.SGD(0.1))
    with tf.GradientTape(persistent=True) as tape:
      gradient = tape.gradient(tf.reduce_sum(w * [2.0, 4.0]), w)
      train_op = opt.apply_gradients([(gradient, w)])
    session = self.enter(lib.start())
    for _ in range(2):
      session.run(train_op)
    self.assertAllClose(session.run(w), want)

  def test_no_run_switches(self):
    self.enter(lib.graph())
    weights = [tf.Variable(float(i)) for i in range(30)]
    opt = AccumulatingOptimizer(
      tf.train.AdamOptimizer(), 2, loss_scale="dynamic"
    )
    train_op = opt.minimize(tf.add_n([w * w for w in weights]))
    session = self.enter(lib.start())
    idle = executed_op_types(session, train_op)
    updating = executed_op_types(session, train_op)
    self.assertEqual(idle.count("If"), 1)
    self.assertEqual(updating.count("ResourceApplyAdam"), len(weights))
    self.assertNotIn("Switch", idle + updating)

  def test_inside_a_users_cond_it_is_lowered(self):
    self.enter(lib.graph())
    count = tf.Variable(0)
    yes = tf.placeholder_with_default(True, [])

    def counting():
      return tf.cond(
        yes,
        lambda: control_flow.run_if(yes, lambda: count.assign_add(1)),
        lambda: tf.constant(False),
      )

    alone, nested = counting(), control_flow.run_if(yes, counting)
    session = self.enter(lib.start())
    self.assertNotIn("If", executed_op_types(session, alone))
    self.assertEqual(executed_op_types(session, nested).count("If"), 1)
    self.assertEqual(session.run(count), 2)

  def test_a_later_reference_variable_ends_it(self):
    self.enter(lib.graph())
    yes = tf.placeholder_with_default(True, [])
    counts, steps = [], []
    for resource in True, False:
      counts.append(tf.Variable(0, use_resource=resource))
      steps.append(control_flow.run_if(yes, lambda: counts[-1].assign_add(1)))
    session = self.enter(lib.start())
    self.assertEqual(
      [executed_op_types(session, s).count("If") for s in steps], [1, 0]
    )
    self.assertEqual(session.run(counts), [1, 1])


class ExactnessTest(lib.TestCase):
  def test_a_transform_can_differentiate_by_the_weights(self):
    def with_decay(pairs):
      weights = [w for _, w in pairs]
      decay = tf.gradients(tf.add_n([w * w for w in weights]), weights)
      return [(g + d, w) for (g, w), d in zip(pairs, decay)]

    def decayed():
      (a, b), loss = two_weights()
      return [a, b], loss + a * a + b * b

    self.assertAllClose(
      momentum_weights(
        two_weights,
        lambda opt: AccumulatingOptimizer(opt, 2, transform=with_decay),
        runs=5,
      ),
      momentum_weights(decayed, lambda opt: opt, runs=3),
    )

  def test_an_outermost_branch_can_differentiate_too(self):
    self.enter(lib.graph())
    (a, b), _ = two_weights()
    gradients = control_flow.cond(
      tf.placeholder_with_default(True, []),
      lambda: tf.stack(tf.gradients(a * a * b, [a, b])),
      lambda: tf.zeros([2]),
    )
    self.assertAllEqual(self.enter(lib.start()).run(gradients), [-4, 1])

  def test_two_imports_in_two_containers_stay_apart(self):
    with lib.graph():
      r = lib.Rig(AccumulatingOptimizer(tf.train.MomentumOptimizer(1, 0.5), 2))
      exported = tf.train.export_meta_graph()
    with lib.graph():
      for name in "ab":
        with tf.container(name * (name == "b")):
          tf.train.import_meta_graph(exported, import_scope=name)
      with lib.start() as session:
        for name, g in [("a", 1), ("b", 10)] * 4:
          session.run(f"{name}/{r.train_op.name}", {f"{name}/{r.g.name}": g})
        self.assertEqual(session.run(tf.trainable_variables()), [-2.5, -25])

  @parameterized.parameters("made", "read", "pruned", "scoped")
  def test_it_follows_the_weights_to_another_device(self, how):
    def placed():
      with tf.device("" if how == "read" else lib.CPUS[1]):
        a, b = tf.Variable(1.0), tf.Variable(-2.0)
      with tf.device(lib.CPUS[1]):
        loss = tf.raw_ops.ReadVariableOp(resource=a.handle, dtype=a.dtype) * b
      return [a, b], loss

    options = tf.GraphOptions(place_pruned_graph=how == "pruned")
    self.assertAllClose(
      momentum_weights(
        placed,
        lambda opt: AccumulatingOptimizer(opt, 2),
        runs=5,
        config={"graph_options": options},
        device=lib.CPUS[0] if how == "scoped" else "",
      ),
      momentum_weights(placed, lambda opt: opt, runs=3),
    )

  @parameterized.parameters("default", "no_grappler", "no_inlining", "imported")
  def test_every_nested_branch_runs(self, how):
    with lib.graph():
      updates = tf.Variable(0, name="seen", trainable=False)
      rig = lib.Rig(
        AccumulatingOptimizer(
          lib.SGD(1.0),
          2,
          loss_scale=loss_scale.DynamicLossScale(8, 1, hysteresis=2),
          transform=lambda pairs: [(2 * g, w) for g, w in pairs],
          on_update=lambda: updates.assign_add(1),
          max_consecutive_skips=3,
        )
      )
      watched = [rig.w.read_value(), updates.read_value()]
      watched = [t.name for t in (*watched, rig.opt.counters.loss_scale)]
      exported = tf.train.export_meta_graph()
      graph = tf.get_default_graph()
    if how == "imported":
      with lib.graph() as graph:
        tf.train.import_meta_graph(exported)
    options = tf.GraphOptions()
    options.rewrite_options.disable_meta_optimizer = how == "no_grappler"
    if how == "no_inlining":
      options.optimizer_options.opt_level = tf.OptimizerOptions.L0
      options.rewrite_options.function_optimization = 2  # OFF.
    with graph.as_default(), lib.start(graph_options=options) as session:

      def window(*gradients):
        for g in gradients:
          session.run(rig.train_op.name, {rig.g.name: g})
        return session.run(watched)

      self.assertEqual(window(1, 2), [-3, 1, 16])
      self.assertEqual(window(1, float("inf")), [-3, 1, 16])
      self.assertEqual(window(float("nan"), 1), [-3, 1, 8])
      with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "in a row"):
        window(1, float("inf"))
      self.assertEqual(window(4, 1), [-8, 2, 8])


if __name__ == "__main__":
  tf.test.main()
