"""Models for which the verdict of `check_accumulation` is known.

Each model maps a batch `b` to a loss, or to a loss and the check's keywords.
"""

import collections
import types

import numpy as np
import tensorflow.compat.v1 as tf

from ...accumulation_check import check_accumulation
from . import training_testlib as lib

CASES = []
LENGTHS = [5, 4, 5, 3, 1, 2, 1, 3]


Case = collections.namedtuple(
  "Case", "model exact says cause size lengths is_random"
)


def case(exact, says="", cause="", size=None, lengths=LENGTHS, random=False):
  """Adds a model to `CASES`.

  Args:
    exact: The expected verdict.
    says: A phrase of the expected report.
    cause: A part of the name of the first op at fault.
    size: The fixed batch size, if any.
    lengths: The number of tokens in each example.
    random: Whether two plain runs of the model differ.
  """

  def register(model):
    labeled = Case(model, exact, says, cause, size, lengths, random)
    CASES.append((model.__name__, labeled))
    return model

  return register


def dense(x, units=4, start=None):
  with tf.variable_scope(None, "dense"):
    kernel = tf.get_variable("kernel", [x.shape[-1], units], initializer=start)
    return tf.tensordot(x, kernel, 1) + tf.get_variable("bias", [units])


def hidden(b):
  return tf.tanh(dense(b.x))


def errors(b, h):
  return tf.square(dense(h, 1)[:, 0] - b.y)


def mse(b, h):
  return tf.reduce_mean(errors(b, h))


def rows(b):
  return tf.gather(tf.get_variable("table", [9, 4]), b.ids)


def token_losses(b):
  logits = dense(rows(b), 9)
  return tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=b.ids, logits=logits
  )


def masked_mean(b):
  count = tf.reduce_sum(b.mask, name="tokens")
  return tf.divide(
    tf.reduce_sum(token_losses(b) * b.mask), count, "ratio"
  ), count


def penalty():
  return tf.add_n([tf.nn.l2_loss(v) for v in tf.trainable_variables()])


def batch_norm(x, **options):
  return lib.stock_layers().batch_normalization(x, name="norm", **options)


@case(True)
def a_mean_with_a_penalty(b):
  return mse(b, hidden(b)) + penalty()


@case(True)
def stock_losses_and_a_sparse_gradient(b):
  return tf.losses.sparse_softmax_cross_entropy(b.ids, dense(rows(b), 9))


@case(True, random=True)
def dropout_and_noise(b):
  h = tf.nn.dropout(hidden(b), rate=0.5)
  h += tf.random.stateless_normal(tf.shape(h), [1, 2])
  return mse(
    b,
    tf.cond(
      tf.random.uniform([]) < 9, lambda: tf.nn.dropout(h, rate=0.1), lambda: h
    ),
  )


@case(True)
def a_convolution_and_frozen_batch_norm(b):
  h = tf.nn.conv1d(rows(b), tf.get_variable("filter", [2, 4, 4]), 1, "SAME")
  return mse(b, tf.reduce_max(batch_norm(h), 1))


@case(True)
def a_masked_mean_with_its_weight(b):
  loss, count = masked_mean(b)
  return loss + penalty(), dict(weight=count)


@case(True)
def a_sum_that_is_declared(b):
  return tf.reduce_sum(errors(b, hidden(b))), dict(reduction="sum")


@case(True)
def a_vocabulary_table(b):
  pairs = tf.lookup.KeyValueTensorInitializer(list("123"), [3, 2, 1])
  ids = tf.lookup.StaticHashTable(pairs, 0).lookup(tf.as_string(b.ids))
  return mse(b, tf.gather(tf.get_variable("table", [4, 4]), ids[:, 0]))


@case(True)
def float16(b):
  return mse(b, tf.cast(tf.tanh(tf.cast(dense(b.x), tf.float16)), tf.float32))


@case(True, size=8)
def a_mean_at_a_fixed_size(b):
  return (
    tf.losses.mean_squared_error(b.y, dense(hidden(b), 1)[:, 0]) + penalty()
  )


@case(True, size=7)
def a_masked_mean_with_its_weight_at_an_odd_size(b):
  loss, count = masked_mean(b)
  return loss, dict(weight=count)


@case(False, 'reduction="sum"', "total")
def a_sum(b):
  return tf.reduce_sum(errors(b, hidden(b)), name="total") / 2


@case(False, "Leave out `reduction`", "Mean")
def a_mean_that_is_declared_a_sum(b):
  return mse(b, hidden(b)), dict(reduction="sum")


@case(False, "add that penalty again")
def a_sum_with_a_penalty(b):
  return tf.reduce_sum(errors(b, hidden(b))) + penalty(), dict(reduction="sum")


@case(True, "weighed by `tokens:0`")
def a_masked_mean(b):
  return masked_mean(b)[0]


@case(True, "weighed by `tokens:0`", size=8)
def a_masked_mean_at_a_fixed_size(b):
  return masked_mean(b)[0]


@case(True, "its number of items")
def a_mean_of_a_selection(b):
  return tf.reduce_mean(
    tf.boolean_mask(token_losses(b), b.mask > 0), name="chosen"
  )


@case(False, "Leave out `weight`", "tokens")
def a_weight_that_is_not_the_losss(b):
  return mse(b, hidden(b)), dict(weight=tf.reduce_sum(b.mask, name="tokens"))


@case(False, "microbatch_gradients")
def two_denominators(b):
  loss, count = masked_mean(b)
  return loss + mse(b, hidden(b)), dict(weight=count)


@case(False, "Batch norm must see", "norm/")
def batch_norm_in_training(b):
  return mse(b, batch_norm(hidden(b), training=True))


@case(False, "Batch norm must see", "norm/", size=8)
def fused_batch_norm_at_a_fixed_size(b):
  h = batch_norm(rows(b)[:, None], training=True, fused=True)
  return mse(b, tf.tanh(h[:, 0, 0]))


@case(False, "Batch norm must see", "norm/")
def batch_norm_behind_a_layer_of_zeros(b):
  branch = dense(
    batch_norm(hidden(b), training=True), 3, tf.zeros_initializer()
  )
  return mse(b, b.x + branch)


@case(False, "microbatch_gradients", "scores")
def in_batch_negatives(b):
  scores = tf.matmul(hidden(b), rows(b)[:, 0], False, True, name="scores")
  return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(scores)))


@case(False, "as `transform`")
def a_clip_of_each_micro_batch(b):
  return mse(b, hidden(b)), dict(clip=1e-2)


@case(False, "in `on_update`", "carry")
def state_that_is_carried_over(b):
  state = tf.get_variable("state", [], trainable=False)
  return mse(b, hidden(b) * state.assign_add(1.0, name="carry"))


@case(None, "the same count", "ratio", lengths=[3] * 8)
def a_wrong_weight_on_equal_lengths(b):
  return masked_mean(b)[0], dict(weight=tf.size(b.y))


@case(True, "weighed by `tokens:0`", random=True)
def a_random_mask(b):
  b.mask = tf.cast(tf.random.uniform(tf.shape(b.ids)) > 0.5, tf.float32)
  return masked_mean(b)[0]


@case(False, 'reduction="sum"', "total", size=8)
def a_sum_at_a_fixed_size(b):
  return tf.reduce_sum(errors(b, hidden(b)), name="total")


@case(None, "the weight is 0")
def a_weight_of_zero(b):
  return mse(b, hidden(b)), dict(weight=tf.zeros([]))


@case(False, "other gradients", size=8)
def a_factor_for_each_position_in_the_batch(b):
  factors = tf.range(8.0)[: tf.size(b.y)]
  return tf.reduce_mean(errors(b, hidden(b)) * factors)


@case(None, "cannot hold still", "Gamma", random=True)
def gamma_noise(b):
  return mse(
    b, hidden(b) * tf.stop_gradient(tf.random.gamma([], tf.exp(b.y)))[:, None]
  )


@case(None, "as in mixup", "Gather", random=True)
def mixup_by_a_random_order(b):
  order = tf.argsort(tf.random.uniform(tf.shape(b.y)))
  b.x = (b.x + tf.gather(b.x, order)) / 2
  return mse(b, hidden(b))


@case(False, '`reduction="sum"`', size=8)
def a_weighted_sum_at_a_fixed_size(b):
  return tf.reduce_sum(token_losses(b) * b.mask), {
    "weight": tf.reduce_sum(b.mask)
  }


@case(False, "maximum", "largest")
def inputs_over_their_maximum(b):
  b.x /= tf.reduce_max(b.x, name="largest")
  return mse(b, hidden(b))


@case(False, "not linear", "size")
def the_size_of_a_mean(b):
  terms = tf.get_variable("scale", []) * (b.mask[:, 2] - 0.7)
  return tf.abs(tf.reduce_mean(terms), "size")


def without_rule(x, function):
  """Returns `function(x)`, through an op whose inside no one can see."""
  y = tf.numpy_function(function, [x], x.dtype, name="hidden")
  y.set_shape(x.shape)
  return y


@case(True, "several uneven cuts")
def an_unknown_op_that_keeps_examples_apart(b):
  b.x = without_rule(b.x, np.sort)
  return mse(b, hidden(b))


@case(False, "likely cause", "hidden")
def an_unknown_op_that_mixes(b):
  b.x = without_rule(b.x, lambda x: x - x.mean(0))
  return mse(b, hidden(b))


@case(None, "two runs on one batch", "hidden", random=True)
def noise_from_numpy(b):
  b.x = without_rule(b.x, lambda x: x * np.float32(np.random.rand()))
  return mse(b, hidden(b))


@case(None, "Check the model in float32", "hidden")
def an_unknown_op_in_float16(b):
  b.x = without_rule(b.x, np.sort)
  return float16(b)


@case(None, "has not been checked")
def an_unknown_op_that_the_sample_does_not_reach(b):
  branch = dense(without_rule(b.x, np.sort))
  return mse(b, hidden(b) + branch * tf.cast(b.y > 99, tf.float32)[:, None])


def replace_tokens(b):
  """Returns the losses of ELECTRA's generator and discriminator."""
  chosen = tf.random.categorical(tf.log(b.mask), 2, tf.int32)
  is_chosen = tf.reduce_max(tf.one_hot(chosen, 5), 1)
  logits = dense(rows(b) * (1 - is_chosen[..., None]), 9)
  drawn = tf.random.categorical(tf.reshape(logits, [-1, 9]), 1, tf.int32)
  ids = tf.where(is_chosen > 0, tf.reshape(drawn, [-1, 5]), b.ids)
  scores = dense(tf.gather(tf.get_variable("second", [9, 4]), ids), 1)[..., 0]
  return (
    tf.losses.sparse_softmax_cross_entropy(b.ids, logits, is_chosen),
    tf.losses.sigmoid_cross_entropy(tf.not_equal(ids, b.ids), scores, b.mask),
  )


@case(False, "different counts", random=True)
def electra(b):
  return tf.add(*replace_tokens(b))


@case(True, random=True)
def electras_discriminator(b):
  return replace_tokens(b)[1]


@case(True, "several uneven cuts", random=True)
def a_sampled_softmax(b):
  table, bias = tf.get_variable("table", [9, 4]), tf.get_variable("bias", [9])
  labels = tf.cast(b.ids[:, :1], tf.int64)
  return tf.reduce_mean(
    tf.nn.sampled_softmax_loss(table, bias, labels, hidden(b), 4, 9)
  )


def build(model, size, lengths):
  """Returns the loss, its gradients, a sample and the check's keywords."""
  tf.set_random_seed(1)
  random, count = np.random.RandomState(0), size or 8
  mask = np.arange(5) < np.array(lengths)[:count, None]
  arrays = dict(
    x=np.float32(random.randn(count, 3)),
    y=np.float32(random.randn(count)),
    ids=np.int32(random.randint(1, 9, [count, 5]) * mask),
    mask=np.float32(mask),
  )
  inputs = {
    name: tf.placeholder(x.dtype, [size, *x.shape[1:]])
    for name, x in arrays.items()
  }
  made = model(types.SimpleNamespace(**inputs))
  loss, keywords = made if isinstance(made, tuple) else (made, {})
  variables = tf.trainable_variables()
  gradients = tf.gradients(loss, variables)
  if "clip" in keywords:
    gradients, _ = tf.clip_by_global_norm(gradients, keywords.pop("clip"))
  sample = {inputs[name]: x for name, x in arrays.items()}
  return loss, list(zip(gradients, variables)), sample, keywords


def start():
  """Starts a session without Grappler, which costs more than these runs do."""
  options = tf.GraphOptions()
  options.rewrite_options.disable_meta_optimizer = True
  return lib.start(graph_options=options)


class TestCase(lib.TestCase):
  def assert_verdict(self, case, session, loss, pairs, sample, keywords):
    report = check_accumulation(session, loss, pairs, sample, **keywords)
    self.assertIs(report.exact, case.exact, report)
    self.assertIn(case.says, str(report))
    if case.exact is not None:
      self.assertEqual(bool(report.causes), not case.exact)
    if case.cause:
      self.assertIn(case.cause, report.causes[0], report)
