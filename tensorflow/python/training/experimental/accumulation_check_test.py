"""`check_accumulation` leaves a session alone, and says what it found."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ._src.testing import training_testlib as lib
from .accumulating_optimizer import AccumulatingOptimizer
from .accumulation_check import check_accumulation


class CountingHook(tf.train.SessionRunHook):
  runs = 0

  def before_run(self, run_context):
    self.runs += 1


class AccumulationCheckTest(lib.TestCase):
  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_variables_iterators_and_hooks_are_untouched(self, *mode):
    with lib.graph(*mode) as graph:
      data = tf.data.Dataset.from_tensor_slices(lib.examples(12)).batch(4)
      batch = tf.data.make_one_shot_iterator(data).get_next()
      calls = tf.Variable(0, False, name="calls")
      model = lib.weights(partitioner=tf.fixed_size_partitioner(2))
      with tf.control_dependencies([calls.assign_add(1)]):
        loss = tf.identity(lib.mean_loss(batch, model))
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2, loss_scale="dynamic")
      pairs, hook = opt.compute_gradients(loss), CountingHook()
      opt.apply_gradients(pairs)
      with tf.train.MonitoredSession(hooks=[hook]) as session:
        before, version = lib.values(session), graph.version
        report = check_accumulation(
          session, loss, pairs, {batch: lib.examples(6)}
        )
        self.assertEqual((hook.runs, graph.version), (1, version))
        self.assertSameValues(lib.values(session), before, 0)
        self.assertAllEqual(session.run(batch[2]), lib.examples(12)[2][:4])
        with self.assertRaisesRegex(ValueError, "the input IteratorGetNext:2"):
          sample = dict(zip(batch[:2], lib.examples(6)))
          check_accumulation(session, loss, pairs, sample)
    self.assertTrue(report)
    self.assertCountEqual(report.errors, [v.name for _, v in pairs])
    self.assertRegex(str(report), r"^Exact: .*\nLargest error: .e-0\d, in the")

  def test_the_report_and_the_errors_of_large_gradients(self):
    with lib.graph():
      ids, rate = (
        tf.placeholder(tf.int32, [None]),
        tf.placeholder(tf.float32, []),
      )
      table = tf.get_variable("table", [5000, 64])
      kernel = tf.get_variable("kernel", [64, 2048])
      rows = tf.matmul(tf.gather(table, ids), kernel)
      loss = tf.reduce_sum(tf.tanh(rows) * rate, name="total")
      pairs = lib.SGD(1.0).compute_gradients(loss)
      with lib.start() as session:
        sample = {ids.name: np.arange(0, 5000, 512)}
        report = check_accumulation(session, loss, pairs, sample, {rate: 2})
    self.assertFalse(report)
    self.assertAllClose(report.errors, {"table:0": 0.5, "kernel:0": 0.5}, 1e-4)
    self.assertRegex(
      str(report),
      r"^Not exact: .*\nLargest error: 50%.*\nCause: total.\nRemedy: For the",
    )

  @parameterized.parameters(False, True)
  def test_a_decoder_that_stops_at_the_longest_row(self, feeds_lengths):
    with lib.graph():
      ids = tf.placeholder(tf.int32, [None, None])
      lengths = tf.count_nonzero(ids, 1, dtype=tf.int32)
      sample = {ids: [[1, 2, 3, 4], [2, 0, 0, 0], [3, 1, 0, 0], [4, 0, 0, 0]]}
      if feeds_lengths:
        lengths = tf.placeholder(tf.int32, [None])
        sample[lengths] = [4, 1, 2, 1]
      steps = ids[:, : tf.reduce_max(lengths)]
      logits = tf.cumsum(tf.gather(tf.get_variable("table", [5, 5]), steps), 1)
      losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels=ids, logits=logits
      )
      mask = tf.sequence_mask(lengths, dtype=tf.float32)
      loss = tf.reduce_sum(losses * mask) / tf.reduce_sum(mask)
      pairs = lib.SGD(1.0).compute_gradients(loss)
      with lib.start() as session:
        right, wrong = (
          check_accumulation(session, loss, pairs, sample, weight=weight)
          for weight in (tf.reduce_sum(lengths), tf.size(lengths))
        )
    self.assertEqual((right.exact, wrong.exact), (True, False))

  def test_a_maximum_that_both_halves_share(self):
    with lib.graph():
      x = tf.placeholder(tf.float32, [None])
      loss = tf.reduce_mean(tf.Variable(1.0) * x / tf.reduce_max(x))
      pairs = lib.SGD(1.0).compute_gradients(loss)
      with lib.start() as session:
        sample = {x: [5, 1, 2, 1, 2, 5]}
        report = check_accumulation(session, loss, pairs, sample)
    self.assertEqual((report.exact, report.causes), (False, ["Max"]))

  def test_bad_input(self):
    with lib.graph():
      x, y = (tf.placeholder(tf.float32, [None]) for _ in range(2))
      loss = tf.reduce_mean(tf.Variable(1.0) * x * y)
      shared = tf.raw_ops.CollectiveBcastRecv(
        T=tf.float32, group_size=2, group_key=1, instance_key=1, shape=[]
      )
      good = dict(
        session=self.enter(lib.start()),
        loss=loss,
        grads_and_vars=lib.SGD(1.0).compute_gradients(loss),
        sample={x: [1, 2], y: [3, 5]},
      )
      for message, changes in [
        ("`reduction` must be", dict(reduction="max")),
        ("of the graph of `session`", dict(session=None)),
        ("Leave out a `weight`", dict(weight=2)),
        ("a scalar `loss`", dict(loss=x)),
        ("at least one gradient", dict(grads_and_vars=[])),
        ("waits for other replicas", dict(weight=shared)),
        ("`sample` must map", dict(sample=[1, 2])),
        ("one row for each example", dict(sample={x: [1, 2], y: [3]})),
        ("need the input Placeholder_1", dict(sample={x: [1, 2]})),
        (
          "belongs in `sample`",
          dict(sample={x: [1, 2]}, feed_dict={y: [3, 5]}),
        ),
        (
          "Only dense tensors",
          dict(sample={tf.sparse_placeholder("float"): 0}),
        ),
      ]:
        with self.subTest(message), self.assertRaisesRegex(ValueError, message):
          check_accumulation(**{**good, **changes})
      good["sample"] = {x: [1], y: [3]}
      self.assertTrue(check_accumulation(**good))
      self.assertIsNone(check_accumulation(**good, weight=tf.size(x)).exact)


if __name__ == "__main__":
  tf.test.main()
