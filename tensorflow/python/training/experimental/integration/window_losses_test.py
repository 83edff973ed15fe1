"""With default arguments, a window gives the whole batch's gradient or refuses.

Each loss is read in each of `window_testlib.STYLES`. `window_defaults_test.py`
trains with the weights that are read.
"""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .._src.testing import training_testlib as lib
from .._src.testing import window_testlib as windows

EXACT, WARNED, REFUSED = {}, set(), {}
DIVISORS = "divide by different counts|another part is a sum"
MIXING = "microbatch_gradients"


def exact(model):
  EXACT[model.__name__] = model
  return model


def warned(model):
  """Adds a model that is exact, although the graph cannot show that."""
  WARNED.add(model)
  return exact(model)


def refused(message):
  def register(model):
    REFUSED[model.__name__] = model, message
    return model

  return register


def to_float(x):
  return tf.cast(x, tf.float32)


def batch_size(b):
  return to_float(tf.shape(b.x)[0])


@exact
def a_mean_with_a_penalty(b):
  return b.mse() + b.penalty()


@exact
def a_sum_over_the_size(b):
  return tf.reduce_sum(b.errors()) / batch_size(b)


@exact
def half_a_sum_over_the_size(b):
  return tf.reduce_sum(b.errors()) / (2.0 * batch_size(b))


@exact
def a_sum_times_the_inverse_size(b):
  return (1.0 / batch_size(b)) * tf.reduce_sum(b.errors())


@exact
def each_term_over_the_size(b):
  return tf.reduce_sum(b.errors() / batch_size(b))


@exact
def two_means_with_factors(b):
  return 0.3 * b.mse() + tf.reduce_mean(b.token_losses()) / 2


@exact
def a_mean_of_means(b):
  return tf.reduce_mean(tf.reduce_mean(b.token_losses(), 0))


@exact
def a_mean_of_means_over_features(b):
  return tf.reduce_mean(tf.reduce_mean(tf.square(b.hidden()), 1))


@exact
def a_mean_over_features_of_means(b):
  return tf.reduce_mean(tf.reduce_mean(tf.square(b.hidden()), 0))


@exact
def a_sum_over_the_size_and_a_length(b):
  return tf.reduce_sum(b.token_losses()) / batch_size(b) / 8


@exact
def a_mean_as_keras_takes_it(b):
  losses = tf.reduce_mean(tf.square(b.hidden()), -1)
  return tf.div_no_nan(tf.reduce_sum(losses), to_float(tf.size(losses)))


@exact
def loss_weights_that_equal_the_size(b):
  return 3.0 * b.mse() + 4.0 * b.mse()


@exact
def a_mean_of_a_selection_as_a_ratio(b):
  losses = tf.boolean_mask(b.token_losses(), b.mask > 0)
  return tf.reduce_sum(losses) / tf.reduce_sum(tf.ones_like(losses))


@exact
def a_mean_of_each_sentences_mean(b):
  sums = tf.reduce_sum(b.token_losses() * b.mask, 1)
  return tf.reduce_mean(sums / tf.reduce_sum(b.mask, 1))


@exact
def a_masked_mean_with_a_penalty(b):
  return b.token_sum() / tf.reduce_sum(b.mask) + b.penalty()


@exact
def a_masked_mean_with_an_epsilon(b):
  return b.token_sum() / (tf.reduce_sum(b.mask) + 1e-5)


@exact
def a_masked_mean_with_a_floor(b):
  return b.token_sum() / tf.maximum(tf.reduce_sum(b.mask), 1.0)


@exact
def a_floor_on_a_multiple_of_the_count(b):
  count = tf.reduce_sum(b.mask) * to_float(tf.shape(b.x)[1])
  return b.token_sum() / tf.maximum(count, 1.0)


@exact
def a_masked_mean_by_div_no_nan(b):
  return tf.div_no_nan(b.token_sum(), tf.reduce_sum(b.mask))


@exact
def a_masked_mean_by_where(b):
  count = tf.reduce_sum(b.mask)
  safe = tf.where(count > 0, count, tf.ones_like(count))
  return tf.where(count > 0, b.token_sum() / safe, 0.0)


@exact
def a_masked_mean_in_a_cond(b):
  total, count = b.token_sum(), tf.reduce_sum(b.mask)
  return tf.cond(count > 0, lambda: total / count, lambda: 0.0)


@exact
def a_masked_mean_in_a_function(b):
  mean = tf.function(lambda x, y: tf.reduce_sum(x * y) / tf.reduce_sum(y))
  return mean(b.token_losses(), b.mask)


@exact
def a_sum_over_integer_lengths(b):
  return b.token_sum() / to_float(tf.reduce_sum(b.lengths))


@exact
def a_sum_over_nonzero_ids(b):
  return b.token_sum() / to_float(tf.count_nonzero(b.ids))


@exact
def a_ratio_of_two_means(b):
  return tf.reduce_mean(b.token_losses() * b.mask) / tf.reduce_mean(b.mask)


@exact
def a_mask_that_is_normalized_first(b):
  return tf.reduce_sum(b.token_losses() * (b.mask / tf.reduce_sum(b.mask)))


@exact
def a_mask_that_is_counted_twice(b):
  first = b.token_sum() / tf.reduce_sum(b.mask)
  return first + b.token_sum() / tf.reduce_sum(tf.reshape(b.mask, [-1]))


@exact
def a_weighted_mean(b):
  return tf.reduce_sum(b.errors() * b.shares) / tf.reduce_sum(b.shares)


@exact
def a_mean_of_a_selection(b):
  return tf.reduce_mean(tf.boolean_mask(b.token_losses(), b.mask > 0))


@exact
def a_mean_of_gathered_positions(b):
  return tf.reduce_mean(tf.gather_nd(b.token_losses(), tf.where(b.mask > 0)))


@exact
def stock_losses(b):
  return tf.losses.sparse_softmax_cross_entropy(b.ids, b.dense(b.rows(), 7))


@exact
def stock_losses_with_a_mask(b):
  logits = b.dense(b.rows(), 7)
  return tf.losses.sparse_softmax_cross_entropy(b.ids, logits, b.mask)


@exact
def stock_losses_over_the_sum_of_weights(b):
  return tf.losses.compute_weighted_loss(
    b.errors(), b.shares, reduction=tf.losses.Reduction.MEAN
  )


@exact
def stock_losses_over_the_batch_size(b):
  return tf.losses.compute_weighted_loss(
    b.errors(), b.shares, reduction=tf.losses.Reduction.SUM_OVER_BATCH_SIZE
  )


@exact
def two_stock_losses(b):
  first = tf.losses.mean_squared_error(b.x, b.dense(b.hidden(), 3))
  return first + tf.losses.huber_loss(b.y, b.dense(b.x, 1)[:, 0])


@exact
def layer_norm_and_masked_attention(b):
  h = b.rows()
  mean, variance = tf.nn.moments(h, [2], keep_dims=True)
  h = (h - mean) * tf.rsqrt(variance + 1e-3)
  scores = tf.matmul(b.dense(h), b.dense(h), False, True)
  scores += (b.mask[:, None] - 1) * 1e4
  return b.mse(tf.matmul(tf.nn.softmax(scores), h)[:, 0])


@exact
def a_convolution_and_pooling(b):
  h = tf.nn.conv2d(b.rows()[..., None], b.weight(2, 2, 1, 4), [1] * 4, "SAME")
  h = tf.nn.max_pool(tf.nn.swish(h), 2, 2, "VALID")
  return b.mse(tf.reduce_max(h, [1, 2]))


@exact
def flat_offsets_as_in_bert(b):
  offsets = tf.range(tf.shape(b.ids)[0]) * 5
  h = tf.gather(tf.reshape(b.rows(), [-1, 4]), offsets + (b.lengths - 1))
  return b.mse(h)


@exact
def a_tied_embedding(b):
  table = b.weight(7, 4)
  logits = tf.einsum("btd,vd->btv", tf.tanh(tf.gather(table, b.ids)), table)
  return tf.losses.sparse_softmax_cross_entropy(b.ids, logits, b.mask)


@warned
def a_sum_up_to_the_longest(b):
  losses = (b.token_losses() * b.mask)[:, : tf.reduce_max(b.lengths)]
  return tf.reduce_mean(tf.reduce_sum(losses, 1))


@warned
def a_loop_to_the_longest_length(b):
  h, kernel = b.rows(), b.weight(4, 4)
  longest = tf.reduce_max(b.lengths)

  def step(t, state):
    new = tf.tanh(tf.matmul(state, kernel) + h[:, t])
    return t + 1, state + (new - state) * b.mask[:, t, None]

  return b.mse(tf.while_loop(lambda t, _: t < longest, step, (0, h[:, 0]))[1])


@exact
def a_scan_over_time(b):
  kernel = b.weight(4, 4)
  states = tf.scan(
    lambda h, x: tf.tanh(tf.matmul(h, kernel) + x),
    tf.transpose(b.rows(), [1, 0, 2]),
  )
  return b.token_sum(tf.transpose(states, [1, 0, 2])) / tf.reduce_sum(b.mask)


@warned
def a_masked_mean_up_to_the_longest(b):
  longest = tf.reduce_max(b.lengths)
  mask = tf.sequence_mask(b.lengths, longest, tf.float32)
  total = tf.reduce_sum(b.token_losses()[:, :longest] * mask)
  return total / tf.reduce_sum(mask)


@exact
def a_branch_that_a_weight_chooses(b):
  h, scale = b.hidden(), b.weight(4)
  return b.mse(tf.cond(scale[0] < 9, lambda: tf.sin(h * scale), lambda: h))


@exact
def a_mean_in_a_branch_that_a_weight_chooses(b):
  errors, h, scale = b.errors(), b.hidden(), b.weight(4)
  extra = tf.cond(scale[0] < 9, lambda: tf.reduce_mean(h * scale), lambda: 0.0)
  return tf.reduce_mean(errors) + extra


@exact
def a_selection_behind_a_test_of_its_mask(b):
  losses = tf.boolean_mask(b.token_losses(), b.mask > 0)
  return tf.where(tf.reduce_sum(b.mask) > 0, tf.reduce_mean(losses), 0.0)


@exact
def a_sum_over_the_static_size_and_two(b):
  size = b.x.shape.as_list()[0] or batch_size(b)
  return tf.reduce_sum(b.errors()) / size / 2


@exact
def a_reversed_gradient(b):
  @tf.custom_gradient
  def reverse(x):
    return tf.identity(x), lambda g: -0.5 * g

  return b.mse(reverse(b.hidden()))


@exact
def a_table_of_class_weights(b):
  shares = tf.gather(np.float32([0, 1, 2, 3, 1, 2, 3]), b.ids)
  return tf.reduce_sum(b.token_losses() * shares) / tf.reduce_sum(shares)


@refused('reduction="sum"')
def a_sum(b):
  return tf.reduce_sum(b.errors())


@refused('reduction="sum"')
def a_sum_of_means_over_features(b):
  return tf.reduce_sum(tf.reduce_mean(tf.square(b.hidden()), -1))


@refused('reduction="sum"')
def a_mean_times_the_size(b):
  return b.mse() * batch_size(b)


@refused(MIXING)
def the_longest_examples(b):
  lengths = tf.count_nonzero(b.ids, 1)
  is_longest = to_float(tf.equal(lengths, tf.reduce_max(lengths)))
  return tf.reduce_mean(tf.reduce_sum(b.token_losses(), 1) * is_longest)


@refused('reduction="sum"')
def a_loss_that_is_a_vector(b):
  return b.errors()


@refused('reduction="sum"')
def a_summed_l2_loss(b):
  return tf.nn.l2_loss(b.hidden())


@refused(DIVISORS)
def tokens_and_examples(b):
  return b.token_sum() / tf.reduce_sum(b.mask) + b.mse()


@refused(DIVISORS)
def two_masks(b):
  second = tf.reduce_sum(b.errors() * b.shares) / tf.reduce_sum(b.shares)
  return b.token_sum() / tf.reduce_sum(b.mask) + second


@refused(DIVISORS + '|reduction="sum"')
def a_summed_activity_penalty(b):
  h = b.hidden()
  return b.mse(h) + 0.1 * tf.nn.l2_loss(h)


@refused(MIXING)
def a_count_with_a_large_epsilon(b):
  return b.token_sum() / (tf.reduce_sum(b.mask) + 1)


@refused('reduction="sum"')
def a_sum_in_a_branch_that_a_weight_chooses(b):
  h, scale = b.hidden(), b.weight(4)
  return tf.cond(scale[0] < 9, lambda: tf.reduce_sum(h * scale), lambda: 0.0)


@refused(MIXING)
def a_term_only_if_the_batch_has_positives(b):
  has_positives = tf.reduce_sum(to_float(b.y > 0)) > 0
  return b.mse() + to_float(has_positives) * b.mse()


@refused(MIXING)
def a_masked_mean_behind_a_test_of_another_count(b):
  mean = b.token_sum() / tf.reduce_sum(b.mask)
  return tf.cond(
    tf.count_nonzero(b.ids > 3) > 0, lambda: mean, lambda: 2 * mean
  )


@refused(MIXING)
def a_factor_that_a_mean_chooses(b):
  mean = b.token_sum() / tf.reduce_sum(b.mask)
  return mean * tf.where(tf.reduce_mean(b.mask) > 0.5, 1.0, 3.0)


@refused(MIXING)
def a_floor_on_a_mean(b):
  mean = tf.reduce_mean(b.token_losses() * b.mask)
  return mean / tf.maximum(tf.reduce_mean(b.mask), 0.5)


@refused(DIVISORS)
def shares_and_their_inverses(b):
  first = tf.reduce_sum(b.errors() * b.shares) / tf.reduce_sum(b.shares)
  return first + tf.reduce_sum(b.errors() / b.shares) / tf.reduce_sum(
    1 / b.shares
  )


@refused(MIXING)
def a_variance(b):
  return tf.math.reduce_variance(b.dense(b.x, 1))


@refused(MIXING)
def the_root_of_a_mean(b):
  return tf.sqrt(b.mse())


@refused(MIXING)
def the_size_of_a_mean(b):
  return tf.abs(tf.reduce_mean(b.hidden()))


@refused(MIXING)
def inputs_over_their_maximum(b):
  b.x /= tf.reduce_max(b.x)
  return b.mse()


@refused(MIXING)
def centered_targets(b):
  b.y -= tf.reduce_mean(b.y)
  return b.mse()


@refused("Batch norm must see")
def batch_norm(b):
  h = b.hidden()
  mean, variance = tf.nn.moments(h, [0])
  return b.mse(tf.nn.batch_normalization(h, mean, variance, None, None, 1e-3))


@refused("Batch norm must see")
def fused_batch_norm(b):
  h, _, _ = tf.nn.fused_batch_norm(b.rows()[:, None], b.weight(4), b.weight(4))
  return b.mse(h[:, 0, 0])


@refused(MIXING)
def in_batch_negatives(b):
  scores = tf.matmul(b.hidden(), b.rows()[:, 0], False, True)
  return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(scores)))


@refused(MIXING)
def in_batch_negatives_by_labels(b):
  scores = tf.matmul(b.hidden(), b.rows()[:, 0], False, True)
  return tf.losses.sparse_softmax_cross_entropy(
    tf.range(tf.shape(scores)[0]), scores
  )


@refused(MIXING)
def in_batch_negatives_by_an_identity_matrix(b):
  scores = tf.matmul(b.hidden(), b.rows()[:, 0], False, True)
  return tf.losses.softmax_cross_entropy(tf.eye(tf.shape(scores)[0]), scores)


@refused(MIXING)
def pairwise_ranking(b):
  scores = b.dense(b.x, 1)
  margins = (scores - scores[:, 0]) * tf.sign(b.y[:, None] - b.y)
  return tf.reduce_mean(tf.nn.softplus(-margins))


@refused(MIXING)
def hard_examples(b):
  return tf.reduce_mean(tf.math.top_k(b.errors(), (tf.size(b.y) + 1) // 2)[0])


@refused(MIXING)
def dice(b):
  predicted = tf.sigmoid(b.dense(b.rows(), 1)[..., 0])
  overlap = tf.reduce_sum(predicted * b.mask)
  return 1 - overlap / tf.reduce_sum(predicted + b.mask)


@refused(MIXING)
def the_worst_example(b):
  return tf.reduce_max(b.errors())


@refused(MIXING)
def the_load_balance_of_experts(b):
  gates = tf.nn.softmax(b.dense(b.x))
  return b.mse(gates) + tf.reduce_sum(tf.square(tf.reduce_mean(gates, 0)))


@refused(MIXING)
def an_unmasked_mean_up_to_the_longest(b):
  longest = tf.reduce_max(tf.count_nonzero(b.ids, 1))
  return b.mse(tf.reduce_mean(b.rows()[:, :longest], 1))


@refused(MIXING)
def a_penalty_over_the_size(b):
  return b.mse() + b.penalty() / batch_size(b)


@refused(MIXING)
def a_penalty_over_the_count(b):
  return (b.token_sum() + b.penalty()) / tf.reduce_sum(b.mask)


@refused("transform|" + MIXING)
def a_gradient_that_is_clipped_on_its_way(b):
  @tf.custom_gradient
  def clip(x):
    return tf.identity(x), lambda g: tf.clip_by_value(g, -0.01, 0.01)

  return b.mse(clip(b.hidden()))


class WindowLossesTest(lib.TestCase):
  @parameterized.named_parameters(EXACT.items())
  def test_exact(self, model):
    arrays = windows.make_arrays()
    want = windows.differentiate_whole(model, arrays)
    for name, style in windows.STYLES.items():
      with self.subTest(name), lib.warnings() as warnings:
        got = windows.accumulate(model, style, arrays)
        self.assertAllClose(got, want, 1e-5, 1e-5)
        # In a tf.function, TensorFlow 1.15 loses shapes that these proofs need.
        lacks_shapes = model in (
          a_branch_that_a_weight_chooses,
          a_convolution_and_pooling,
        )
        if not (lib.IS_TF1 and style.uses_tape and lacks_shapes):
          self.assertLen(warnings, model in WARNED)

  @parameterized.named_parameters((x, *y) for x, y in REFUSED.items())
  def test_refused(self, model, message):
    arrays = windows.make_arrays()
    for name, style in windows.STYLES.items():
      with self.subTest(name), self.assertRaisesRegex(ValueError, message):
        windows.accumulate(model, style, arrays)


if __name__ == "__main__":
  tf.test.main()
