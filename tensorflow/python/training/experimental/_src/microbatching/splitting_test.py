"""Random graphs, and the plans for the cases that decide memory and time."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..analysis import dims
from ..testing import fuzz_testlib, splitting_testlib
from ..testing import training_testlib as lib


class RandomGraphsTest(lib.TestCase):
  @parameterized.parameters(*range(24), 1143, 1295, 1610, 10641)
  def test_split_and_whole_results_are_equal(self, seed):
    """`python -m tf_headroom._src.testing.fuzz_testlib` runs more seeds."""
    if seed == 12 and tf.__version__.startswith("1."):
      self.skipTest("Stock 1.15 cannot differentiate this float64 v2 loop.")
    counts = fuzz_testlib.compare(seed)
    self.assertEqual(counts["graphs"], 1)


class RandomNumbersTest(lib.TestCase):
  @parameterized.parameters(True, False)
  def test_draws_that_must_not_differ_from_the_whole_batch(self, is_static):
    self.enter(lib.graph())
    w, seed = make_weight(16), tf.Variable([1, 2], trainable=False)

    def compute(x):
      h, shared_seed = x * w, tf.identity(seed)
      draw = lambda: tf.random.stateless_normal(tf.shape(h), shared_seed)  # noqa: E731
      return [
        h + tf.random.stateless_normal(tf.shape(h), [3, 4]),
        tf.matmul(h, tf.random.stateless_normal([16, 16], seed + 1)),
        h * draw()
        - tf.cond(seed[0] > 0, lambda: draw()[::-1], lambda: x)[::-1],
      ]

    x = np.random.RandomState(0).randn(8, 16).astype("f")
    got, want, _ = splitting_testlib.run_both_ways(compute, [x], 3, is_static)
    self.assertAllClose(got, want, 1e-5, 1e-5)

  def test_ops_with_one_seed_draw_alike_in_a_function_too(self):
    self.enter(lib.graph())
    w = tf.Variable(1.0)
    add_noise = lambda h: h + tf.random.normal(tf.shape(h), seed=3)  # noqa: E731
    inner = tf.function(add_noise, autograph=False)
    noisy = splitting_testlib.split(
      lambda x: (add_noise(w * x), inner(w * x)), [tf.zeros([5, 4])], 2
    )
    first, second = self.enter(lib.start()).run(noisy)
    self.assertAllEqual(first, second)
    self.assertLen(set(first.ravel()), 20)

  def test_ops_with_one_seed_draw_alike_despite_an_axis_of_1(self):
    """An image has an axis of channels, and its mask may have none."""
    self.enter(lib.graph())
    w = tf.Variable(1.0)
    add_noise = lambda h: h + tf.random.normal(tf.shape(h), seed=3)  # noqa: E731
    noisy = splitting_testlib.split(
      lambda x: (add_noise(w * x), add_noise(w * x[..., None])),
      [tf.zeros([5, 4])],
      2,
    )
    mask, image = self.enter(lib.start()).run(noisy)
    self.assertAllEqual(mask, image[..., 0])
    self.assertLen(set(mask.ravel()), 20)

  def test_a_counter_that_a_branch_draws_by_is_still_written(self):
    self.enter(lib.graph())
    w, limit, step = tf.Variable(1.0), tf.Variable(2), tf.Variable(5)

    def branch(h):
      draws = tf.random.uniform(tf.shape(h), 0, limit.read_value(), tf.int32)
      noise = tf.random.stateless_normal(tf.shape(h), [step.read_value(), 0])
      with tf.control_dependencies([draws, noise]):
        writes = [x.assign(x + 1) for x in (limit, step)]
      with tf.control_dependencies(writes):
        return h + tf.cast(draws, h.dtype) + 0 * noise

    with splitting_testlib.never_refusing():
      result = splitting_testlib.split(
        lambda x: tf.cond(w > 0, lambda: branch(w * x), lambda: x),
        [tf.zeros([5])],
        2,
      )
    session = self.enter(lib.start())
    self.assertLess(session.run(result).max(), 2)
    self.assertEqual(session.run([limit, step]), [3, 6])


def make_weight(*shape):
  return tf.Variable(np.random.RandomState(0).randn(*shape).astype("f") / 9)


class PlanTest(lib.TestCase):
  def make_plan(self, fn, *shapes, dtype=tf.float32):
    inputs = [tf.placeholder(dtype, [None, *shape]) for shape in shapes]
    with splitting_testlib.plans() as plans:
      splitting_testlib.split(fn, inputs, 4)
    return plans[0]

  def list_results(self, plan):
    """Returns the static shapes of the tensors that leave each loop."""
    return [
      sorted(
        [dims.as_int(size) for size in plan.flow.facts[x].shape]
        for x in loop.results
        if x.tensor is not None
      )
      for stage in plan.stages
      for loop in stage.loops
    ]

  def setUp(self):
    super().setUp()
    self.enter(lib.graph())

  def test_dice_holds_only_sums_for_the_whole_batch(self):
    w = make_weight(3, 3, 1, 1)

    def step(x, y):
      p = tf.sigmoid(tf.nn.conv2d(x, w, 1, "SAME"))
      loss = 1 - tf.reduce_sum(p * y) / tf.reduce_sum(p + y)
      return tf.gradients(loss, w)

    plan = self.make_plan(step, [99, 99, 1], [99, 99, 1])
    self.assertEqual(self.list_results(plan), [[[], []], [[3, 3, 1, 1]]])

  def test_a_shared_weight_with_a_penalty_has_one_running_sum(self):
    w = make_weight(8, 8)

    def step(x):
      for _ in range(5):
        x = tf.tanh(tf.matmul(x, w))
      return tf.gradients(tf.reduce_mean(x) + tf.nn.l2_loss(w), w)

    self.assertEqual(self.list_results(self.make_plan(step, [8])), [[[8, 8]]])

  def test_lora_sums_its_factors_and_not_the_kernel(self):
    kernel, a, b = make_weight(64, 64), make_weight(64, 2), make_weight(2, 64)

    def step(x):
      y = tf.matmul(x, kernel + tf.matmul(a, b))
      return tf.gradients(tf.reduce_mean(tf.sin(y)), [a, b])

    self.assertEqual(
      self.list_results(self.make_plan(step, [64])), [[[2, 64], [64, 2]]]
    )

  def test_a_clip_of_sparse_rows_takes_no_second_pass(self):
    table, w = make_weight(9999, 8), make_weight(8)

    def step(ids):
      loss = tf.reduce_mean(tf.sin(tf.gather(table, ids) * w))
      return tf.clip_by_global_norm(tf.gradients(loss, [table, w]), 1.0)

    plan = self.make_plan(step, [5], dtype=tf.int32)
    self.assertEqual(splitting_testlib.count_passes(plan), 1)

  def test_a_count_of_large_inputs_has_a_loop_that_skips_the_model(self):
    w = make_weight(99)

    def step(x):
      count = tf.reduce_sum(tf.cast(x > 0, tf.float32))
      loss = tf.reduce_sum(tf.sin(x * w)) / count
      return loss, tf.gradients(loss, w)

    plan = self.make_plan(step, [99, 99])
    self.assertEqual(self.list_results(plan), [[[]], [[], [1, 1, 99]]])
    self.assertEqual(splitting_testlib.count_passes(plan), 1)

  def test_a_lookup_is_not_repeated_after_its_table_is_written(self):
    table = tf.Variable(np.arange(4.0, dtype="f"))

    def step(ids):
      rows = tf.exp(tf.gather(table, ids)[:, None] * tf.ones([999]) / 9)
      with tf.control_dependencies([rows]):
        written = table.assign(table * 2 + tf.reduce_mean(rows))
      return tf.reduce_sum(rows * tf.reduce_sum(written))

    ids = np.int32([3, 1, 2, 2, 0])
    with splitting_testlib.never_refusing():
      got = splitting_testlib.split(step, [ids], 2)
    rows = np.exp(ids / 9)
    want = 999 * rows.sum() * (12 + 4 * rows.mean())
    self.assertAllClose(self.enter(lib.start()).run(got), want, rtol=1e-5)

  def test_a_long_chain_needs_no_recursion(self):
    w = make_weight(2)

    def step(x):
      for _ in range(1200):
        x = x * w
      return tf.reduce_sum(x)

    self.assertLen(self.make_plan(step, [2]).stages[0].loops[0].results, 1)


if __name__ == "__main__":
  tf.test.main()
