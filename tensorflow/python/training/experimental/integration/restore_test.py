"""A window is restored whole or not at all, and only with its weights."""

import functools
import re

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.training.experimental import (
  loss_scale_optimizer as stock,
)

from .. import loss_scale
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..recomputing_optimizer import RecomputingOptimizer
from ..saver import Saver

BATCHES = [lib.examples(12, seed) for seed in range(2)]
in_main_modes = parameterized.named_parameters(lib.MAIN_MODES)


def window(steps=2, rate=1.0, **options):
  return AccumulatingOptimizer(lib.SGD(rate), steps, **options)


def layer_variables():
  return [v for v in tf.global_variables() if "layer" in v.name]


class ByNameTest(lib.TestCase):
  def saved(self, opt, *gradients, weighted=False):
    r = lib.Rig(opt, weighted, name="layer")
    with lib.start() as session:
      r.run(session, *gradients)
      return tf.train.Saver().save(session, self.path(), write_meta_graph=False)

  @in_main_modes
  def test_part_of_a_window_is_dropped(self, *mode):
    with lib.graph(*mode):
      path = self.saved(window(), 100)
    for before in [], [7]:
      with lib.graph(*mode):
        r = lib.Rig(window(), name="layer")
        saver = Saver(layer_variables())
        with lib.start() as session:
          r.run(session, *before)
          with self.assertLogs("absl", "WARNING"):
            saver.restore(session, path)
          self.assertEqual(r.run(session, 1, 1), [0, -1])

  def test_a_stock_saver_of_part_of_a_window_gets_one_warning(self):
    with lib.graph(), lib.warnings() as logged:
      r = lib.Rig(window(), name="layer")
      tf.train.Saver(), tf.train.Saver([r.w]), Saver(layer_variables())
      self.assertEmpty(logged)
      tf.train.Saver(layer_variables()), tf.train.Saver(layer_variables())
    self.assertLen(logged, 1)
    self.assertIn("Use hr.Saver", logged[0])

  @parameterized.product(mode=[(False, False), (True, True)], named=[0, 1])
  def test_sums_of_other_weights_are_dropped(self, mode, named):
    with lib.graph(*mode):
      w = tf.get_variable("w", initializer=1.0)
      train_op = window(rate=0.25).minimize(w * w)
      saver = Saver({"other": w} if named else [w])
      with lib.start() as session:
        path = saver.save(session, self.path(), write_meta_graph=False)
        session.run(w.assign(100.0))
        session.run(train_op)
        with self.assertLogs("absl", "WARNING") as logs:
          saver.restore(session, path)
        session.run(train_op), session.run(train_op)
        self.assertEqual(session.run(w), 0.5)
    self.assertIn("taken at other weights", logs.output[0])

  def test_a_window_that_still_has_its_weights_is_kept(self):
    with lib.graph():
      r, other = lib.Rig(window()), tf.Variable(1.0)
      weights, unrelated = Saver([r.w]), Saver([other])
      state = Saver(r.opt.variables())
      with lib.start() as session:
        early = unrelated.save(session, self.path(), write_meta_graph=False)
        r.run(session, 1)
        whole = tf.train.Saver().save(
          session, self.path(), write_meta_graph=False
        )
        unrelated.restore(session, early)
        of_state = state.save(session, self.path(), write_meta_graph=False)
        path = weights.save(session, self.path(), write_meta_graph=False)
        session.run(r.w.assign(50.0))  # As to evaluate an average.
        weights.restore(session, path)
        self.assertEqual(r.run(session, 3), [-2])
      one_file = [(state, whole), (weights, whole)]
      for order in (
        one_file,
        one_file[::-1],
        [(state, of_state), (weights, path)],
      ):
        with lib.start() as session:
          for saver, its_path in order:
            saver.restore(session, its_path)
          self.assertEqual(r.run(session, 3), [-2])

  @parameterized.product(
    saver=[Saver, tf.train.Saver], weighted=[False, True], flush=[False, True]
  )
  def test_with_weight_and_without_are_not_mixed(self, saver, weighted, flush):
    with lib.graph():
      path = self.saved(window(), (1, 32), weighted=not weighted)
    with lib.graph(), tf.Session() as session:
      r = lib.Rig(window(), weighted, name="layer")
      flush_op = r.opt.flush()
      saver().restore(session, path)
      if flush:
        session.run(flush_op)
        self.assertEqual(session.run(r.w), -1)
      else:
        self.assertEqual(r.run(session, *[(3, 32)] * 3), [0, 0, -3])
        self.assertEqual(session.run(r.opt.counters.skipped_updates), 1)

  def test_weights_of_one_are_not_taken_for_none(self):
    with lib.graph():
      path = self.saved(window(), (4, 1), weighted=True)
    with lib.graph(), tf.Session() as session:
      r = lib.Rig(window(), True, name="layer")
      Saver().restore(session, path)
      self.assertEqual(r.run(session, (0, 3)), [-1])

  @parameterized.parameters(
    (lambda: lib.SGD(1.0), ".*", -3), (window, ".*layer", 0)
  )
  def test_a_warm_start_gives_a_remedy_that_works(self, make, pattern, start):
    with lib.graph():
      path = self.saved(make(), 3)
    with lib.graph():
      r = lib.Rig(window(loss_scale="dynamic"), name="layer")
      with self.assertRaisesRegex(ValueError, "start fresh") as caught:
        tf.train.warm_start(path, [pattern])
      remedy = re.search('"(.*)"', str(caught.exception))[1]
      tf.train.warm_start(path, [remedy + pattern])
      with lib.start() as session:
        self.assertEqual(r.run(session, 1, 3), [start, start - 2])

  def test_a_warm_start_of_a_whole_window(self):
    with lib.graph():
      path = self.saved(window(), 1)
    with lib.graph():
      r = lib.Rig(window(), name="layer")
      tf.train.warm_start(path, [".*"])
      with lib.start() as session:
        self.assertEqual(r.run(session, 3), [-2])


def adam():
  return tf.train.AdamOptimizer(0.05, epsilon=0.1)


def all_wrappers():
  scale = loss_scale.DynamicLossScale(hysteresis=2)
  return AccumulatingOptimizer(
    RecomputingOptimizer(adam()), 2, loss_scale=scale
  )


def stock_wrapper():
  return stock.MixedPrecisionLossScaleOptimizer(adam(), "dynamic")


@functools.lru_cache(maxsize=None)
def train_plain_adam(mode):
  with lib.graph(*mode):
    return lib.train(adam, BATCHES)


class AcrossProgramsTest(lib.TestCase):
  """`hr.Saver` carries a small network from one program to a different one."""

  def train(self, make, batch, path=None, sizes=None, **options):
    """Trains on one batch from `path`; returns weights and a checkpoint."""
    inputs = lib.placeholders()
    opt = make()
    loss = lib.mean_loss(inputs, lib.weights(**options))
    train_op = opt.minimize(loss, tf.train.get_or_create_global_step())
    saver = Saver()
    with tf.Session() if path else lib.start() as session:
      if path:
        saver.restore(session, path)
        self.assertEmpty(session.run(tf.report_uninitialized_variables()))
      sizes = sizes or ([6, 6] if make is all_wrappers else [12])
      for part in lib.cut(batch, sizes):
        session.run(train_op, {inputs: part})
      weights = lib.values(session, tf.trainable_variables())
      return weights, saver.save(session, self.path(), write_meta_graph=False)

  @parameterized.parameters(
    (first, others, mode)
    for first, others in [
      (adam, [all_wrappers]),
      (stock_wrapper, [all_wrappers]),
      (all_wrappers, [adam, stock_wrapper]),
    ]
    for mode in [(False, False), (True, True)]
  )
  def test_weights_and_slots_carry_over(self, first, others, mode):
    want = train_plain_adam(mode)
    with lib.graph(*mode):
      _, path = self.train(first, BATCHES[0])
    for second in others:
      with lib.graph(*mode):
        got, _ = self.train(second, BATCHES[1], path)
      self.assertSameValues(got, {name: want[name] for name in got})

  @parameterized.parameters(True, False)
  def test_repartitioning_in_mid_window(self, sparse):
    make = functools.partial(window, rate=0.1)

    def partitions(count):
      return {"partitioner": tf.fixed_size_partitioner(count), "sparse": sparse}

    first, second = lib.cut(BATCHES[0], [6, 6])
    with lib.graph():
      _, path = self.train(make, first, sizes=[6], **partitions(3))
    with lib.graph():
      _, path = self.train(make, second, path, [6], **partitions(2))
    # Dense sums carry over. Row numbers cannot, so that window starts anew.
    with lib.graph():
      batches = [] if sparse else BATCHES[:1]
      want = lib.train(lambda: lib.SGD(0.1), batches)
    got = {name: tf.train.load_variable(path, name) for name in want}
    self.assertSameValues(got, want)


class Program:
  """Two weights of which `trained` are trained, in a graph or eagerly."""

  def __init__(self, test, way, trained="a", opt=None, weight=None):
    self.test, self.session = test, None
    if way == "graph":
      test.enter(lib.graph())
      self.session = test.enter(tf.Session())
    self.weights = {x: tf.Variable(0.0, use_resource=True) for x in "ab"}
    self.opt = opt or window(4, loss_scale="dynamic")
    # The weights lie deeper than the window, so a restore meets them later.
    deep = tf.train.Checkpoint(model=tf.train.Checkpoint(**self.weights))
    self.checkpoint = tf.train.Checkpoint(opt=self.opt, deep=deep)
    listed = [self.weights[name] for name in trained]
    extra = {} if weight is None else {"weight": weight}

    def step(g):
      loss = lambda: g * tf.add_n([1.0 * w for w in listed])  # noqa: E731
      return self.opt.minimize(loss, var_list=listed, **extra)

    if way == "graph":
      fed = tf.placeholder(tf.float32, [])
      train_op = step(fed)
      self.session.run(tf.global_variables_initializer())
      self.step = lambda g: self.session.run(train_op, {fed: g})
    elif way == "function":
      spec = [tf.TensorSpec([], tf.float32)]
      self.step = tf.function(lambda g: step(g) and None, spec, autograph=False)
    else:
      self.step = step

  def run(self, *gradients):
    for g in gradients:
      self.step(np.float32(g))
    read = self.session.run if self.session else lambda w: w.numpy()
    return [read(w) for w in self.weights.values()]

  def save(self):
    return self.checkpoint.save(self.test.path(), self.session)

  def restore(self, path):
    status = self.checkpoint.restore(path)
    status.run_restore_ops(self.session)
    return status


@parameterized.parameters("graph", "eager", "function")
class ByObjectTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(context.eager_mode())

  def test_a_window_that_lacks_a_sum_is_dropped(self, way):
    first = Program(self, way)
    first.run(4, 4, 4)
    path = first.save()
    for trained, before, want in ("ab", [], [-4, -4]), ("b", [9], [0, -4]):
      second = Program(self, way, trained)
      second.run(*before)
      with self.assertLogs("absl", "WARNING") as logs:
        second.restore(path)
        self.assertEqual(second.run(4, 4, 4), [0, 0])
      self.assertEqual(second.run(4), want)
      self.assertIn("dropped together", logs.output[0])

  def test_a_whole_window_is_kept_and_a_missing_one_is_emptied(self, way):
    plain = Program(self, way, opt=lib.SGD(1.0))
    plain.run(5)
    without = plain.save()
    program = Program(self, way, "ab")
    program.run(1, 1, 1)
    path = program.save()
    program.restore(without)
    self.assertEqual(program.run(2, 2, 2, 2), [-7, -2])
    program.restore(path).assert_consumed()
    self.assertEqual(program.run(5), [-2, -2])

  def test_a_save_before_any_step_keeps_the_window(self, way):
    first = Program(self, way)
    first.run(np.inf, 0, 0, 0, 1, 1, 1)
    path = first.save()
    second = Program(self, way)
    status = second.restore(path)
    path = second.save()
    third = Program(self, way)
    third.restore(path)
    for program in second, third:
      self.assertEqual(program.run(5), [-2, 0])
    status.assert_consumed()
    counters = third.opt.counters
    counters = third.session.run(counters) if third.session else counters
    self.assertEqual(list(map(float, counters)), [0, 1, 1, 2**14])

  def test_weight_is_not_mixed_with_none(self, way):
    first = Program(self, way)
    first.run(1, 1, 1)
    path = first.save()
    for before in [], [7]:
      second = Program(self, way, weight=32)
      second.run(*before)
      second.restore(path)
      self.assertEqual(second.run(3), [0, 0])
      self.assertEqual(second.run(3, 3, 3), [-3, 0])


if __name__ == "__main__":
  tf.test.main()
