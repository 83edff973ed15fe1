"""What every wrapper must do. A new one joins with a line in `WRAPPERS`."""

import contextlib
import functools
import gc
import inspect
import itertools
import os
import weakref

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from .. import mixed_precision, precision_config
from .._src.optimizers import nesting, wrapper
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer as Accumulating
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer as Scaling
from ..recomputing_optimizer import RecomputingOptimizer as Recomputing

os.environ["TF_XLA_FLAGS"] = (
  "--tf_xla_cpu_global_jit --tf_xla_min_cluster_size=2"
)
# LLVM's optimizations take most of the time to compile, and come after all the
# passes that could reorder or drop an op of the graph.
os.environ["XLA_FLAGS"] = (
  "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)
lib.use_two_cpus()

# name: (how to wrap, micro-batches per update)
WRAPPERS = {
  "accumulating": (lambda o: Accumulating(o, 3), 3),
  "one_step": (lambda o: Accumulating(o, 1, loss_scale="dynamic"), 1),
  "fixed_scale": (lambda o: Scaling(o, 64), 1),
  "dynamic_scale": (lambda o: Scaling(o, "dynamic"), 1),
  "scale_outside": (lambda o: Scaling(Accumulating(o, 3), "dynamic"), 3),
  "recomputing": (Recomputing, 1),
  "all_inside": (
    lambda o: Accumulating(Recomputing(Scaling(o, "dynamic")), 3),
    3,
  ),
  "recomputing_outside": (lambda o: Recomputing(Accumulating(o, 3)), 3),
}
# What a gradient that is not finite costs, unless it is its window.
DROPS_THE_MICRO_BATCH = {"scale_outside"}
APPLIES_IT = {"fixed_scale", "recomputing"}
DYNAMIC = {"one_step", "dynamic_scale", "scale_outside", "all_inside"}
EMULATES_FLOAT16 = hasattr(
  tf.GraphOptions().rewrite_options, "auto_mixed_precision_cpu"
)
BATCHES = [lib.examples(12, seed) for seed in range(3)]
for_each_wrapper = parameterized.named_parameters(
  (name, *entry) for name, entry in WRAPPERS.items()
)
for_each_name = parameterized.named_parameters(
  (name, name, *entry) for name, entry in WRAPPERS.items()
)


def adam():
  return tf.train.AdamOptimizer(0.05, epsilon=0.1)  # A wrong divisor shows.


def micro_batches(count):
  return [p for batch in BATCHES for p in lib.cut(batch, [12 // count] * count)]


def with_overflow(part):
  x, ids, y = part
  return x, ids, np.concatenate([[np.inf], y[1:]])


def trainable(values):
  return {name: values[name] for name in ("kernel", "table", "head")}


def eager_model(sparse=True):
  return {
    name: tf.Variable(value, name=name, use_resource=True)
    for name, value in FIRST_WEIGHTS.items()
  }, {"sparse": sparse}


with lib.graph():
  FIRST_WEIGHTS = trainable(lib.train(adam, []))
with lib.graph():
  WANT = lib.train(adam, BATCHES)
with lib.graph():
  WANT_DENSE = lib.train(adam, BATCHES, sparse=False)


def build(wrap, scope=None):
  """Returns the optimizer, the placeholders and the train op."""
  batch = lib.placeholders()
  model = lib.weights()
  with scope or tf.name_scope(None):
    loss = lib.mean_loss(batch, model)
  opt = wrap(adam())
  return opt, batch, opt.minimize(loss, tf.train.get_or_create_global_step())


@functools.lru_cache(maxsize=None)
def build_once(wrap, resource, v2):
  with lib.graph(resource, v2) as graph:
    return graph, build(wrap)


@contextlib.contextmanager
def shared_graph(wrap, resource=True, v2=True):
  """Yields the results of `build`, in a graph that tests share.

  A test may start its own sessions there, but must add no variable or train op.
  """
  graph, results = build_once(wrap, resource, v2)
  with graph.as_default():
    yield results


def train(batch, train_op, stream, **config):
  """Trains in a new session, and returns the values of the variables."""
  with lib.start(**config) as session:
    for part in stream:
      session.run(train_op, {batch: part})
    return lib.values(session)


class ConformanceTest(lib.TestCase):
  @for_each_wrapper
  def test_weights_slots_and_names_are_the_bare_optimizers(self, wrap, count):
    for _, *mode in lib.MODES:
      with shared_graph(wrap, *mode) as (_, batch, train_op):
        got = train(batch, train_op, micro_batches(count))
      self.assertSameValues(got, WANT)

  @for_each_name
  def test_an_overflow(self, name, wrap, count):
    stream = micro_batches(count)
    if name in DROPS_THE_MICRO_BATCH:
      stream.insert(count + 1, with_overflow(stream[0]))
    else:
      stream[count:count] = [*stream[1:count], with_overflow(stream[0])]
    for _, *mode in lib.MAIN_MODES:
      with shared_graph(wrap, *mode) as (_, batch, train_op):
        with lib.start() as session:
          for part in stream:
            session.run(train_op, {batch: part})
          got = lib.values(session)
          scales = session.run(tf.global_variables("current_loss_scale"))
      self.assertEqual(scales, [2**14] if name in DYNAMIC else [])
      if name in APPLIES_IT:  # As the bare optimizer does.
        self.assertEqual(got["global_step"], len(BATCHES) + 1)
        self.assertFalse(np.isfinite(got["head"]).any())
      else:
        self.assertSameValues(got, WANT)

  @parameterized.parameters(
    order
    for scale in ("Scaling", "rewrite")
    for order in itertools.permutations(["Accumulating", "Recomputing", scale])
  )
  def test_every_order_with_an_overflow_in_float16(self, *inside_out):
    self.addCleanup(mixed_precision.disable_mixed_precision_graph_rewrite)
    makers = {
      "Accumulating": lambda o: Accumulating(o, 3),
      "Recomputing": Recomputing,
      "Scaling": lambda o: Scaling(o, "dynamic"),
      "rewrite": mixed_precision.enable_mixed_precision_graph_rewrite,
    }

    def stack():
      opt = adam()
      for name in inside_out:
        opt = makers[name](opt)
      return opt

    stream = micro_batches(3)
    around = inside_out[inside_out.index("Accumulating") :]
    rest = [] if "Scaling" in around else stream[1:3]
    stream[3:3] = [*rest, with_overflow(stream[0])]
    config = None
    if EMULATES_FLOAT16:
      rewritten = precision_config.mixed_precision_config(device="CPU")
      config = {"graph_options": rewritten.graph_options}
    with lib.graph():
      got = lib.train(stack, stream, config=config)
    self.assertSameValues(got, WANT, 1e-3 if config else 1e-5)

  @for_each_wrapper
  def test_given_to_the_graph_rewrite(self, wrap, count):
    self.addCleanup(mixed_precision.disable_mixed_precision_graph_rewrite)
    enable = mixed_precision.enable_mixed_precision_graph_rewrite
    with lib.graph():
      if nesting.scales_loss(wrap(adam())):
        with self.assertRaisesRegex(ValueError, "must not already"):
          enable(wrap(adam()))
        return
    with lib.graph():
      got = lib.train(lambda: enable(wrap(adam())), micro_batches(count))
      self.assertLen(tf.global_variables("current_loss_scale"), 1)
    self.assertSameValues(got, WANT)

  @for_each_wrapper
  def test_under_the_float16_rewrite(self, wrap, count):
    if not EMULATES_FLOAT16:
      self.skipTest("This TensorFlow has no float16 rewrite for the CPU.")
    config = precision_config.mixed_precision_config(device="CPU")
    with shared_graph(wrap) as (_, batch, train_op):
      got = train(
        batch,
        train_op,
        micro_batches(count),
        graph_options=config.graph_options,
      )
    self.assertSameValues(got, WANT, 1e-3)
    # Rounding to float16 shows, so the rewrite did run.
    self.assertGreater(
      np.abs(got["kernel/Adam"] - WANT["kernel/Adam"]).max(), 1e-6
    )

  @for_each_name
  def test_earlier_graphs_are_not_kept_alive(self, name, wrap, count):
    if name == "all_inside":
      self.skipTest("A dynamic scale's variables tie it to one graph.")
    gc.freeze()  # So that only the objects of this test are searched.
    self.addCleanup(gc.unfreeze)
    opt, graphs = wrap(lib.SGD(0.1)), []  # Adam keeps every graph's slots.
    for _ in range(3):
      with lib.graph() as graph:
        opt.minimize(lib.mean_loss(lib.placeholders(), lib.weights()))
      graphs.append(weakref.ref(graph))
    gc.collect()
    self.assertEqual([graph() for graph in graphs[:2]], [None, None])

  @for_each_wrapper
  def test_slots_and_variables(self, wrap, count):
    with shared_graph(wrap) as (opt, _, _):
      self.assertEqual(opt.get_slot_names(), ["m", "v"])
      slot = opt.get_slot(tf.trainable_variables()[0], "m")
      self.assertEqual(slot.op.name, "kernel/Adam")
      self.assertCountEqual(
        [v.op.name for v in opt.variables()] + [*FIRST_WEIGHTS, "global_step"],
        [v.op.name for v in tf.global_variables()],
      )
      self.assertEmpty(tf.local_variables())
      self.assertLen(tf.trainable_variables(), 3)

  @for_each_wrapper
  def test_training_from_an_imported_metagraph(self, wrap, count):
    for _, *mode in lib.MAIN_MODES:
      with shared_graph(wrap, *mode) as (_, batch, train_op):
        self.assertEqual(tf.get_collection(tf.GraphKeys.TRAIN_OP), [train_op])
        exported = tf.train.export_meta_graph()
      with lib.graph(*mode):
        tf.train.import_meta_graph(exported)
        (train_op,) = tf.get_collection(tf.GraphKeys.TRAIN_OP)
        with lib.start() as session:
          for part in micro_batches(count):
            session.run(train_op, {t.name: x for t, x in zip(batch, part)})
          self.assertSameValues(lib.values(session), WANT)

  @for_each_wrapper
  def test_resuming_at_any_run(self, wrap, count):
    with lib.graph():
      opt, batch, train_op = build(wrap)
      saver = tf.train.Saver()
      tracked = lib.tracking(opt)
      # One session serves all runs, since a new one optimizes the graph anew.
      reset = tf.global_variables_initializer()
      with lib.start() as session:
        for i, part in enumerate(micro_batches(count)):
          session.run(train_op, {batch: part})
          if i % 2:
            path = tracked.save(self.path(), session)
            session.run(reset)
            tracked.restore(path).assert_consumed().run_restore_ops(session)
          else:
            path = saver.save(session, self.path())
            session.run(reset)
            saver.restore(session, path)
        got = lib.values(session)
      got.pop("save_counter", None)
      self.assertSameValues(got, WANT)

  @for_each_wrapper
  def test_two_replicas(self, wrap, count):
    with lib.graph():
      strategy = lib.mirrored()
      with strategy.scope():
        model, opt = lib.weights(), wrap(adam())
        step = tf.train.get_or_create_global_step()
      batches = [lib.placeholders() for _ in range(2)]
      train_op = lib.on_replicas(
        strategy,
        lambda i: opt.minimize(lib.mean_loss(batches[i], model) / 2, step),
      )
      with lib.start() as session:
        for part in micro_batches(count):
          halves = lib.cut(part, [6 // count] * 2)
          session.run(train_op, dict(zip(batches, halves)))
        self.assertSameValues(lib.values(session), WANT)
        self.assertAllEqual(*session.run(list(model["table"].values)))

  def train_eagerly(self, wrap, count, decorate, sparse=True):
    with context.eager_mode():
      weights, options = eager_model(sparse)
      opt = wrap(adam())
      step = tf.Variable(0, use_resource=True)

      def train_step(*batch):
        def loss():
          return lib.mean_loss(batch, dict(weights, **options))

        value = loss if tf.executing_eagerly() else loss()
        opt.minimize(value, step, list(weights.values()))

      train_step = decorate(train_step)
      for part in micro_batches(count):
        train_step(*map(tf.constant, part))
      self.assertEqual(step.numpy(), len(BATCHES))
      got = {name: variable.numpy() for name, variable in weights.items()}
    self.assertSameValues(got, trainable(WANT if sparse else WANT_DENSE))

  @for_each_wrapper
  def test_eagerly(self, wrap, count):
    with context.eager_mode():
      recomputes = any(
        isinstance(o, Recomputing)
        for o in wrapper.walk_optimizers(wrap(adam()))
      )
    if not recomputes:
      self.train_eagerly(wrap, count, lambda fn: fn)
      return
    with self.assertRaisesRegex(ValueError, "`loss` must be a tensor"):
      self.train_eagerly(wrap, count, lambda fn: fn)

  @for_each_wrapper
  def test_in_a_function(self, wrap, count):
    self.train_eagerly(wrap, count, lambda f: tf.function(f, autograph=False))

  @for_each_wrapper
  def test_in_a_compiled_function(self, wrap, count):
    if lib.IS_TF1:
      self.skipTest("TensorFlow 1.15 has no jit_compile.")

    known = inspect.signature(tf.function).parameters
    flag = "jit_compile" if "jit_compile" in known else "experimental_compile"

    def compiled(fn):
      return tf.function(fn, autograph=False, **{flag: True})

    self.train_eagerly(wrap, count, compiled, sparse=False)

  @for_each_wrapper
  def test_xla_in_a_session(self, wrap, count):
    clustering = {"optimizer_options": {"global_jit_level": "ON_2"}}
    for _, *mode in lib.MAIN_MODES:
      with shared_graph(wrap, *mode) as (_, batch, train_op):
        self.check_xla(batch, train_op, count, graph_options=clustering)
      with lib.graph(*mode):
        _, batch, train_op = build(wrap, tf.xla.experimental.jit_scope())
        self.check_xla(batch, train_op, count)

  def check_xla(self, batch, train_op, count, **config):
    labels = set()
    with lib.start(**config) as session:
      for part in micro_batches(count):
        trace = lib.trace(session, train_op, {batch: part})
        labels.update(node.timeline_label for node in lib.executed(trace))
      self.assertSameValues(lib.values(session), WANT)
    self.assertTrue(any("_XlaRun" in label for label in labels))


if __name__ == "__main__":
  tf.test.main()
