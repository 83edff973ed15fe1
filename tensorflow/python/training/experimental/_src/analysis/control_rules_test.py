"""Branches, loops, their containers and assertions, split and whole."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..testing import splitting_testlib as splitting
from ..testing import training_testlib as lib

F64 = tf.float64
# The batch has as many examples as the layers have units.
X = np.random.RandomState(0).randn(4, 3, 4)
LENGTHS = np.int32([3, 1, 2, 0])


def step_rnn(w, state, x):
  return tf.tanh(tf.matmul(state, w) + x)


def a_scan_over_time(w, h, lengths):
  start = tf.zeros([tf.shape(h)[0], 4], F64)
  return tf.scan(
    lambda s, x: step_rnn(w, s, x), tf.transpose(h, [1, 0, 2]), start
  )


def a_masked_loop_up_to_the_longest_row(w, h, lengths):
  def iterate(t, state):
    return t + 1, tf.where(t < lengths, step_rnn(w, state, h[:, t]), state)

  longest = tf.reduce_max(lengths)
  return tf.while_loop(lambda t, _: t < longest, iterate, (0, h[:, 0]))[1]


def a_cond_in_a_loop_in_a_loop(w, h, lengths):
  def inner(i, state):
    return i + 1, tf.cond(
      i > 0, lambda: step_rnn(w, state, 0), lambda: tf.sin(state)
    )

  def outer(i, state):
    return i + 1, tf.while_loop(lambda j, _: j < 2, inner, (0, state))[1]

  return tf.while_loop(lambda i, _: i < 2, outer, (0, h[:, 1]))[1]


def a_cond_on_the_whole_batch(w, h, lengths):
  return tf.cond(
    tf.reduce_sum(lengths) > 2,
    lambda: step_rnn(w, h[:, 0], 1) / tf.cast(tf.shape(h)[0], F64),
    lambda: tf.zeros([tf.shape(h)[0], 4], F64),
  )


def a_switch(w, h, lengths):
  branches = [lambda: h[:, 0], lambda: step_rnn(w, h[:, 1], 0), lambda: h[:, 2]]
  return tf.switch_case(tf.reduce_max(lengths) - 2, branches)


def a_sum_in_a_cond(w, h, lengths):
  return tf.cond(
    w[0, 0] < 9, lambda: tf.reduce_mean(h * w[0]), lambda: tf.zeros([], F64)
  )


def a_map_over_time(w, h, lengths):
  return tf.map_fn(lambda x: step_rnn(w, x, 0), tf.transpose(h, [1, 0, 2]))


def a_map_over_the_examples(w, h, lengths):
  def encode(pair):
    rows, length = pair
    return tf.reduce_sum(step_rnn(w, rows[: length + 1], 0), 0)

  return tf.map_fn(encode, (h, lengths), F64)


def assertions(w, h, lengths):
  with tf.control_dependencies(
    [tf.assert_less(h, np.float64(9)), tf.assert_non_negative(lengths)]
  ):
    return tf.debugging.check_numerics(h, "h")


def a_function_with_a_loop(w, h, lengths):
  return tf.function(lambda h: a_scan_over_time(w, h, None), autograph=False)(h)


def a_scan_over_the_examples(w, h, lengths):
  return tf.scan(lambda s, x: step_rnn(w, s, x), h)


def a_loop_that_centres(w, h, lengths):
  return tf.foldl(
    lambda s, x: step_rnn(w, s - tf.reduce_mean(s, 0), x),
    tf.transpose(h, [1, 0, 2]),
  )


def a_loop_that_ends_by_its_state(w, h, lengths):
  return tf.while_loop(
    lambda s: tf.reduce_max(tf.abs(s)) > 0.3,
    lambda s: step_rnn(w / 9, s, 0),
    [h[:, 0]],
  )


def a_map_that_uses_the_position(w, h, lengths):
  positions = tf.range(tf.shape(h)[0])
  return tf.map_fn(lambda i: h[i] * h[i - 1] * w[0], positions, F64)


APART = [
  a_scan_over_time,
  a_masked_loop_up_to_the_longest_row,
  a_cond_in_a_loop_in_a_loop,
  a_cond_on_the_whole_batch,
  a_switch,
  a_map_over_time,
  a_map_over_the_examples,
  assertions,
  a_function_with_a_loop,
]
MIXING = [
  a_scan_over_the_examples,
  a_loop_that_centres,
  a_loop_that_ends_by_its_state,
  a_map_that_uses_the_position,
]


def compare(test, layer, is_static):
  """Compares a layer's outputs and gradients, and returns the plan."""
  w = tf.Variable(np.random.RandomState(1).randn(4, 4) / 2)

  def compute(x, lengths):
    outputs = layer(w, tf.tanh(x * w[0]), lengths)
    loss = tf.reduce_sum(tf.sin(outputs))
    return outputs, list(
      map(tf.convert_to_tensor, tf.gradients(loss, tf.trainable_variables()))
    )

  got, want, plan = splitting.run_both_ways(compute, [X, LENGTHS], 3, is_static)
  test.assertAllClose(got, want, 1e-12, 1e-12)
  return plan


class ControlFlowTest(lib.TestCase):
  @parameterized.named_parameters(
    (f"{layer.__name__}_{name}", layer, mode)
    for layer in [*APART, a_sum_in_a_cond, *MIXING]
    for name, *mode in lib.MAIN_MODES
  )
  def test_equals_the_whole_batch(self, layer, mode):
    if lib.IS_TF1 and mode[1] and layer is a_cond_in_a_loop_in_a_loop:
      self.skipTest("TensorFlow 1.15 cannot differentiate this itself.")
    for is_static in True, False:
      with lib.graph(*mode):
        plan = compare(self, layer, is_static)
      if layer in APART and (mode[1] or layer is not a_map_over_the_examples):
        self.assertEmpty(splitting.list_stuck_ops(plan))
        self.assertEqual(splitting.count_passes(plan), 1)
      elif layer in MIXING:
        self.assertNotEmpty(splitting.list_stuck_ops(plan))

  def test_cudnn_is_proved(self):
    """Its ops cannot run on a CPU, so only the plan is checked."""

    def compute(x, lengths):
      state = tf.zeros([tf.shape(x)[0], 1, 8])
      outputs = tf.raw_ops.CudnnRNNV3(
        input=x * w[0],
        input_h=state,
        input_c=state,
        params=w,
        sequence_lengths=lengths,
        time_major=False,
      )
      loss = tf.reduce_sum(tf.sin(outputs[0])) + tf.reduce_sum(outputs[1])
      return list(map(tf.convert_to_tensor, tf.gradients(loss, w)))

    with lib.graph(), splitting.plans() as plans:
      w = tf.Variable(tf.ones([99]))
      splitting.split(compute, [np.float32(X), LENGTHS], 3)
    self.assertEqual(splitting.count_passes(plans[0]), 1)
    self.assertContainsSubset(
      ["CudnnRNNV3", "CudnnRNNBackpropV3"],
      splitting.list_looped_types(plans[0]),
    )

  @parameterized.named_parameters(lib.MODES)
  def test_dynamic_rnn(self, *mode):
    if not lib.IS_TF1:
      self.skipTest("TensorFlow 2's v1 cells need an old Keras.")

    def layer(w, h, lengths):
      cells = [tf.nn.rnn_cell.LSTMCell(4), tf.nn.rnn_cell.GRUCell(4)]
      with tf.variable_scope("rnn", reuse=tf.AUTO_REUSE):
        outputs, _ = tf.nn.bidirectional_dynamic_rnn(
          *cells, h, lengths, dtype=F64
        )
        cell = tf.nn.rnn_cell.BasicRNNCell(2)
        return tf.nn.dynamic_rnn(
          cell, tf.concat(outputs, 2), lengths, dtype=F64
        )[1]

    for is_static in True, False:
      with lib.graph(*mode):
        plan = compare(self, layer, is_static)
      self.assertEmpty(splitting.list_stuck_ops(plan))
      self.assertEqual(splitting.count_passes(plan), 1)

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_a_failed_assertion_fails_the_run(self, *mode):
    def layer(w, h, lengths):
      with tf.control_dependencies(
        [tf.assert_less(h[:, 0], np.float64(0), message="planted")]
      ):
        return tf.identity(h)

    with lib.graph(*mode):
      w = tf.Variable(np.ones([4, 4]))
      result = splitting.split(
        lambda x: tf.reduce_sum(layer(w, x * w[0], None)), [X], 3
      )
      with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "planted"):
        self.enter(lib.start()).run(result)


if __name__ == "__main__":
  tf.test.main()
