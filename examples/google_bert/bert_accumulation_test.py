"""Tests accumulation on the unmodified BERT package, against whole batches."""

import contextlib
import io
import unittest

import numpy as np
import tensorflow.compat.v1 as tf

from examples.google_bert import bert_accumulation as example
import tf_headroom as hr

SCHEDULE = 1e-3, 8, 2  # Learning rate, total updates, warm-up updates.


def _build_reference_update(loss):
  """Builds BERT's own update, without accumulation, on dense gradients.

  Returns the train op, the norm of the dense gradients, and the norm of the
  sparse gradients, in which repeated rows are not merged.
  """
  variables = tf.trainable_variables()
  gradients = tf.gradients(loss, variables)
  dense = [g if g is None else tf.convert_to_tensor(g) for g in gradients]
  clipped, norm = tf.clip_by_global_norm(dense, 1.0)
  optimizer = example.create_adam_weight_decay(*SCHEDULE)
  with tf.control_dependencies(
    [optimizer.apply_gradients(zip(clipped, variables))]
  ):
    train_op = tf.train.get_global_step().assign_add(1)
  return train_op, norm, tf.global_norm(gradients)


@unittest.skipUnless(example.IS_RUNNABLE, example.REQUIREMENTS)
class BertTest(tf.test.TestCase):
  def test_four_by_eight_gives_the_weights_of_one_by_thirty_two(self):
    data = example.make_examples(
      4 * 32 + 16
    )  # The last window needs the flush.
    # The clip would hide a wrong divisor, so some updates are unclipped.
    loss_factors = [4.0, 0.1, 4.0, 0.1, 0.1]

    def feed(start, size):
      batch = [x[start : start + size] for x in data]
      return {inputs: batch, factor: loss_factors[start // 32]}

    with tf.Graph().as_default(), tf.Session() as session:
      tf.set_random_seed(0)
      inputs, loss = example.build_masked_lm()
      factor = tf.placeholder(tf.float32, [])
      fetches = _build_reference_update(loss * factor)
      variables = {v.name: v for v in tf.global_variables()}
      session.run(tf.global_variables_initializer())
      start = session.run(variables)
      runs = [session.run(fetches, feed(i, 32)) for i in range(0, 144, 32)]
      expected = session.run(variables)
    _, norms, unmerged_norms = np.transpose(runs)
    self.assertAllEqual(norms > 1, [True, False, True, False, False])
    # As docs/bert.md says, repeated embedding rows change the sparse norm.
    self.assertGreater(np.abs(unmerged_norms / norms - 1).max(), 1e-3)

    with tf.Graph().as_default(), tf.Session() as session:
      inputs, loss = example.build_masked_lm()
      factor = tf.placeholder(tf.float32, [])
      train_op, optimizer = example.create_optimizer(
        loss * factor, *SCHEDULE, accumulate=4
      )
      flush = optimizer.flush()
      variables = {v.name: v for v in tf.global_variables()}
      self.assertCountEqual(
        [name for name in variables if "adam_" in name],
        [name for name in expected if "adam_" in name],
      )
      session.run(tf.global_variables_initializer())
      session.run([variables[name].assign(x) for name, x in start.items()])
      for i in range(0, 144, 8):
        session.run(train_op, feed(i, 8))
      self.assertEqual(session.run(tf.train.get_global_step()), 4)
      session.run(flush)
      actual = session.run(variables)

    self.assertEqual(actual["global_step:0"], 5)
    for name, value in expected.items():
      # Adam's slots are small, and show a wrong divisor best.
      tolerance = 1e-7 if "adam_" in name else 1e-5
      self.assertAllClose(actual[name], value, 0, tolerance, msg=name)
    table = "bert/embeddings/word_embeddings:0"
    self.assertGreater(np.abs(expected[table] - start[table]).max(), 1e-3)

  def test_the_classifier_on_uneven_micro_batches(self):
    from bert import run_classifier  # It defines flags, and needs contrib.

    ids, is_masked = example.make_examples(24)
    data = ids, ~is_masked, np.arange(12) > ids[:, :1], ids[:, 0] % 3
    trained = []
    for sizes in [12], [1, 7, 4]:
      with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        inputs = tuple(
          tf.placeholder(tf.int32, [None, *x.shape[1:]]) for x in data
        )
        loss, *_ = run_classifier.create_model(
          example.make_tiny_config(), False, *inputs, 3, False
        )
        optimizer = tf.train.GradientDescentOptimizer(1.0)
        if len(sizes) > 1:
          optimizer = hr.AccumulatingOptimizer(optimizer, len(sizes))
        train_op = optimizer.minimize(loss, gate_gradients=optimizer.GATE_GRAPH)
        session.run(tf.global_variables_initializer())
        trained.append(session.run(tf.trainable_variables()))
        for rows in np.split(np.arange(24), np.cumsum(sizes * 2)[:-1]):
          session.run(train_op, dict(zip(inputs, (x[rows] for x in data))))
        trained.append(session.run(tf.trainable_variables()))
    start, want, _, got = trained
    self.assertGreater(
      max(np.abs(a - b).max() for a, b in zip(start, want)), 0.1
    )
    self.assertAllClose(got, want, 0, 1e-5)

  def test_check_accumulation_proves_the_masked_mean(self):
    with tf.Graph().as_default(), tf.Session() as session:
      inputs, loss = example.build_masked_lm()
      pairs = tf.train.AdamOptimizer().compute_gradients(loss)
      session.run(tf.global_variables_initializer())
      sample = {inputs: example.make_examples(8)}
      report = hr.check_accumulation(session, loss, pairs, sample)
    self.assertRegex(str(report), "^Exact: the graph shows.*num_present")

  def test_a_window_refuses_both_pretraining_losses(self):
    with tf.Graph().as_default():
      batch = (
        tf.placeholder(tf.int32, [8, 12]),
        tf.placeholder(tf.bool, [8, 12]),
        tf.placeholder(tf.int32, [8]),
      )
      loss = example.pretraining_loss(example.pretraining_terms(batch))
      with self.assertRaisesRegex(ValueError, "hr.microbatch_gradients"):
        example.create_optimizer(loss, *SCHEDULE, accumulate=4)

  def test_the_loop_gives_the_gradients_of_both_pretraining_losses(self):
    ids, is_masked = example.make_examples(20)
    batch = np.int32(ids), is_masked, np.arange(20) % 2
    with tf.Graph().as_default(), tf.Session() as session:
      with tf.variable_scope("model"):
        _, pairs, _ = hr.microbatch_gradients(
          lambda x: example.pretraining_loss(example.pretraining_terms(x)),
          batch,
          8,
        )
      with tf.variable_scope("model", reuse=True):
        terms = example.pretraining_terms(list(map(tf.constant, batch)))
      want = tf.gradients(
        example.pretraining_loss(terms), [v for _, v in pairs]
      )
      dense = [
        list(map(tf.convert_to_tensor, x)) for x in (next(zip(*pairs)), want)
      ]
      session.run(tf.global_variables_initializer())
      for got, wanted in zip(*session.run(dense)):
        self.assertAllClose(got, wanted, 1e-4, 1e-6)

  def test_example_runs(self):
    with contextlib.redirect_stdout(io.StringIO()) as output:
      example.main()
    whole, parts, difference = output.getvalue().splitlines()
    self.assertEqual(
      [whole, parts], ["1 x 32: 11 updates", "4 x 8: 11 updates"]
    )
    self.assertLess(float(difference.split()[-1]), 1e-5)


if __name__ == "__main__":
  tf.test.main()
