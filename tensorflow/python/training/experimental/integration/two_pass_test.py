"""`two_pass_gradients` against `tf.gradients` of the whole batch."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer
from ..microbatch import two_pass_gradients
from ..recomputing_optimizer import RecomputingOptimizer

lib.use_two_cpus()
in_all_modes = parameterized.named_parameters(lib.MODES)
in_main_modes = parameterized.named_parameters(lib.MAIN_MODES)
F64 = tf.float64


def towers(model):
  """One dense tower, and one with a sparse gradient."""

  def encode(batch):
    x, ids, y = batch
    left = tf.tanh(tf.matmul(tf.cast(x, F64), model["kernel"]))
    right = tf.tanh(tf.reduce_sum(tf.gather(model["table"], ids), 1))
    return {"left": left, "right": right, "ids": ids, "y": tf.cast(y, F64)}

  return encode


def in_batch_softmax(out, model):
  scores = tf.matmul(out["left"] * model["head"], out["right"], False, True)
  return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(scores)))


def pairwise_ranking(out, model):
  scores = tf.reduce_sum(out["left"] * out["right"], 1)
  better = tf.cast(out["y"][:, None] > out["y"], F64)
  return tf.reduce_sum(better * tf.nn.softplus(scores - scores[:, None]))


def dice(out, model):
  predicted, wanted = (
    tf.sigmoid(out["left"]),
    tf.cast(out["y"] > 0, F64)[:, None],
  )
  return 1 - 2 * tf.reduce_sum(predicted * wanted) / tf.reduce_sum(
    predicted + wanted
  )


def variables_of_both_functions(out, model):
  rows = tf.gather(model["table"], out["ids"][:, 0])
  tied = tf.matmul(out["left"], model["kernel"], transpose_b=True)
  return tf.norm(rows * out["right"]) + tf.norm(tied)


def only_the_loss_is_trained(out, model):
  return tf.norm(tf.stop_gradient(out["left"]) * model["head"])


LOSSES = [
  in_batch_softmax,
  pairwise_ranking,
  dice,
  variables_of_both_functions,
  only_the_loss_is_trained,
]


def dense(gradients):
  return [tf.convert_to_tensor(g) for g in gradients if g is not None]


def squared_sum(outputs):
  return tf.square(tf.reduce_sum(outputs))


class ExactnessTest(lib.TestCase):
  def check(self, encode, loss_fn, batch, feeds=(None,), size=4, **options):
    loss, pairs = two_pass_gradients(encode, loss_fn, batch, size, **options)
    whole = loss_fn(encode(batch))
    want = tf.gradients(whole, [v for _, v in pairs])
    got = [g for g, _ in pairs]
    self.assertEqual(list(map(type, got)), list(map(type, want)))
    fetches = [loss, *dense(got)], [whole, *dense(want)]
    with lib.start() as session:
      for feed in feeds:
        for pair in zip(*session.run(fetches, feed)):
          self.assertAllClose(*pair, rtol=1e-10, atol=1e-10)

  @parameterized.named_parameters(
    (f"{loss.__name__}_{name}", loss, *mode)
    for loss in LOSSES
    for name, *mode in lib.MAIN_MODES
  )
  def test_any_batch_size(self, loss, *mode):
    with lib.graph(*mode):
      batch, model = lib.placeholders(), lib.weights(F64)
      feeds = [{batch: lib.examples(size)} for size in (12, 9, 3)]
      self.check(towers(model), lambda out: loss(out, model), batch, feeds)

  def test_a_fed_size_and_an_empty_batch(self):
    with lib.graph():
      batch, model = lib.placeholders(), lib.weights(F64)
      size = tf.placeholder(tf.int64)
      feeds = [
        {batch: lib.examples(n), size: k} for n, k in [(7, 1), (7, 5), (0, 2)]
      ]
      loss_fn = lambda out: pairwise_ranking(out, model)  # noqa: E731
      self.check(towers(model), loss_fn, batch, feeds, size)

  @in_all_modes
  def test_variables_made_inside_and_tensors_from_outside(self, *mode):
    def encode(x):
      with tf.variable_scope("tower", reuse=tf.AUTO_REUSE):
        return tf.sin(x * tf.get_variable("w", [3], F64) * outside)

    with lib.graph(*mode):
      outside = tf.exp(tf.Variable(0.2, dtype=F64))
      x = tf.cast(lib.examples(7)[0], F64) * tf.Variable(0.7, dtype=F64)
      self.check(encode, squared_sum, x)

  @in_main_modes
  def test_recomputation_inside_a_window_with_a_scale(self, *mode):
    with lib.graph(*mode):
      model = lib.weights(F64)
      opt = AccumulatingOptimizer(
        RecomputingOptimizer(lib.SGD(1.0)), 2, loss_scale="dynamic"
      )

      def encode(batch):
        out = towers(model)(batch)
        for _ in range(9):
          out["left"] = tf.tanh(out["left"] * model["head"] + 0.3)
        return out

      loss_fn = lambda out: in_batch_softmax(out, model)  # noqa: E731
      self.check(encode, loss_fn, lib.examples(10), optimizer=opt)
      self.assertIn("recompute/", str(tf.get_default_graph().as_graph_def()))

  def test_an_optimizer_that_clips_and_a_loss_that_writes_a_weight(self):
    class Clipping(lib.SGD):
      def compute_gradients(self, *args, **kwargs):
        pairs = super().compute_gradients(*args, **kwargs)
        return [(tf.minimum(g, 30.0), v) for g, v in pairs]

    with lib.graph():
      w = tf.Variable(1.0)

      def loss_fn(y):
        with tf.control_dependencies([y]):
          return squared_sum(y) + 0 * tf.stop_gradient(w.assign(0.5))

      _, [(gradient, _)] = two_pass_gradients(
        lambda x: w * w * x / 2,
        loss_fn,
        tf.ones([6]),
        2,
        optimizer=Clipping(1.0),
      )
      with lib.start() as session:
        self.assertEqual([session.run(gradient) for _ in "ab"], [30, 4.5])

  def test_fetching_a_summary_of_the_loss_repeats_no_effect(self):
    def loss_fn(y):
      with tf.control_dependencies([count.assign_add(1)]):
        loss = squared_sum(y * tf.cast(numbers.get_next(), tf.float32))
      tf.summary.scalar("loss", loss)
      return loss

    with lib.graph():
      w, count = tf.Variable(1.0), tf.Variable(0, False)
      numbers = tf.data.make_one_shot_iterator(tf.data.Dataset.range(1, 9))
      loss, _ = two_pass_gradients(lambda x: w * x, loss_fn, tf.ones([4]), 2)
      fetches = loss, tf.summary.merge_all()
      with lib.start() as session:
        _, (got, summary) = (session.run(fetches) for _ in "ab")
        shown = tf.Summary.FromString(summary).value[0].simple_value
        self.assertEqual([got, shown, session.run(count)], [64, 64, 2])

  def test_known_values(self):
    def softmax(rows):
      scores = tf.matmul(rows, rows, transpose_b=True)
      return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(scores)))

    def two_means(out):
      tokens, counts, sentences = out
      by_token = tf.reduce_sum(tokens) / tf.reduce_sum(counts)
      return by_token + tf.reduce_mean(sentences)

    with lib.graph():
      w, rows = tf.Variable(1.0), tf.constant([[1.0], [1], [-1], [-1]])
      _, [(contrastive, _)] = two_pass_gradients(
        lambda x: w * x, softmax, rows, 2
      )
      _, [(both, _)] = two_pass_gradients(
        lambda part: (w * part[0], part[1], w * part[2]),
        two_means,
        tuple(np.float32([[4, 0], [1, 3], [10, 2]])),
        1,
      )
      got = self.enter(lib.start()).run([contrastive, both])
    # The loss is log(2 + 2 exp(-2 w^2)); each micro-batch alone gives 0.
    self.assertAllClose(got, [-4 / (1 + np.exp(2)), 7])

  def test_in_batch_softmax_against_a_fixed_tower(self):
    def softmax(out):
      scores = tf.matmul(*out, transpose_b=True)
      return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(scores)))

    with lib.graph():
      w, rows = tf.Variable(0.0), tf.constant([[1.0], [1], [-1], [-1]])
      _, [(gradient, _)] = two_pass_gradients(
        lambda x: (w * x, x), softmax, rows, 2
      )
      got = self.enter(lib.start()).run(gradient)
    # The loss is log(2 + 2 exp(-2 w)); each micro-batch alone gives 0.
    self.assertAllClose(got, -1)

  @parameterized.parameters("window", "wrapper")
  def test_the_scale_saves_float16_gradients_in_both_functions(self, kind):
    def encode(x):
      return tf.cast(w * x, tf.float16)

    def loss_fn(y):
      self.assertEqual(y.dtype, tf.float32)
      halved = tf.cast(y * head, tf.float16)
      return tf.reduce_sum(tf.cast(halved, tf.float32)) * 2.0**-30

    with lib.graph():
      w, head = tf.Variable(1.0), tf.Variable(2.0)
      opt = MixedPrecisionLossScaleOptimizer(lib.SGD(1.0), 2.0**20)
      if kind == "window":
        opt = AccumulatingOptimizer(lib.SGD(1.0), 1, loss_scale=2.0**20)
      found = [
        two_pass_gradients(encode, loss_fn, tf.ones([4]), 2, optimizer=each)[1]
        for each in (None, opt)
      ]
      got = self.enter(lib.start()).run([[g for g, _ in p] for p in found])
    self.assertEqual(got, [[0, 0], [2.0**-27, 2.0**-28]])

  def test_an_overflow_is_skipped_and_not_raised(self):
    with lib.graph():
      w = tf.Variable(1e5)
      opt = AccumulatingOptimizer(lib.SGD(1.0), 1, loss_scale="dynamic")
      _, pairs = two_pass_gradients(
        lambda x: tf.cast(w * x, tf.float16),
        squared_sum,
        tf.ones([4]),
        2,
        optimizer=opt,
      )
      opt.apply_gradients(pairs)
      self.assertTrue(self.enter(lib.start()).run(opt.status).skipped)

  def test_on_replicas_the_loss_sees_its_own_part(self):
    parts = [np.float32([1, 2, 3]), np.float32([4, -1])]
    with lib.graph():
      strategy, seen = lib.mirrored(), []
      with strategy.scope():
        w = tf.get_variable("w", initializer=1.0)

      def step(i):
        loss, pairs = two_pass_gradients(
          lambda x: w * x, squared_sum, parts[i], 2
        )
        seen.append([loss, pairs[0][0]])
        return loss

      lib.on_replicas(strategy, step)
      self.assertEqual(self.enter(lib.start()).run(seen), [[36, 72], [9, 18]])


def in_a_cond(x):
  is_training = tf.placeholder_with_default(True, [])
  return tf.cond(is_training, lambda: tf.nn.dropout(x, rate=0.5), lambda: x)


def in_a_loop(x):
  def body(i, total):
    return i + 1, total + in_a_cond(x) * tf.cast(4**i, x.dtype)

  return tf.while_loop(lambda i, _: i < 2, body, (0, tf.zeros_like(x)))[1]


def in_a_loop_of_v2(x):
  return tf.foldl(lambda h, _: h + tf.nn.dropout(x, rate=0.5), tf.zeros([2]), x)


def by_numpy(x):
  noise = tf.py_func(lambda y: np.random.rand(*y.shape), [x], F64)
  return x * tf.reshape(noise, tf.shape(x))


NOISES = {
  "dropout": lambda x: tf.nn.dropout(x, rate=0.5),
  "seeded": lambda x: tf.nn.dropout(x, rate=0.5, seed=3),
  "normal": lambda x: x * tf.random.normal(tf.shape(x), dtype=F64),
  "truncated": lambda x: x * tf.random.truncated_normal(tf.shape(x), dtype=F64),
  "integers": lambda x: (
    x * tf.cast(tf.random.uniform(tf.shape(x), 0, 9, tf.int32), F64)
  ),
  "categorical": lambda x: x * tf.cast(tf.random.categorical(x, 64), F64),
  "poisson": lambda x: x * tf.random.poisson(3.0, tf.shape(x), F64),
  "in_a_cond": in_a_cond,
  "in_a_loop": in_a_loop,
  "in_a_function": lambda x: tf.function(in_a_loop_of_v2)(x),
  "stateless": lambda x: (
    x
    * tf.random.stateless_normal(
      tf.shape(x), tf.random.uniform([2], 0, 999, tf.int32), dtype=F64
    )
  ),
  "by_numpy": by_numpy,
}


class RandomnessTest(lib.TestCase):
  @in_main_modes
  def test_ops_with_one_seed_draw_alike(self, *mode):
    seen = []

    def encode(x):
      shape = tf.shape(x)
      return [
        x * w + tf.random.uniform(shape, seed=s) for s in (7, 7, None, None)
      ]

    def loss_fn(outputs):
      seen[:] = outputs
      return squared_sum(tf.add_n(outputs))

    with lib.graph(*mode):
      tf.set_random_seed(1)
      w = tf.Variable(1.0)
      two_pass_gradients(encode, loss_fn, tf.ones([4, 8]), 2)
      with lib.start() as session:
        image, mask, one, other = session.run(seen)
    self.assertAllEqual(image, mask)
    self.assertGreater(np.abs(one - other).max(), 0.1)

  def test_a_table_looked_up_with_two_types_of_ids(self):
    with lib.graph():
      table = tf.Variable(np.arange(3.0))
      _, [(gradient, _)] = two_pass_gradients(
        lambda ids: tf.gather(table, ids),
        lambda y: tf.reduce_sum(y * tf.gather(table, np.int32([2, 2]))),
        np.int64([0, 1]),
        1,
      )
      with lib.start() as session:
        self.assertAllEqual(
          session.run(tf.convert_to_tensor(gradient)), [2, 2, 1]
        )

  @in_main_modes
  def test_both_passes_draw_the_same_and_all_else_draws_afresh(self, *mode):
    seen = {}

    def loss_fn(out):
      seen.update(out)
      return tf.add_n([squared_sum(y) for y in out.values()])

    with lib.graph(*mode):
      tf.set_random_seed(1)
      ws = {name: tf.Variable(np.ones(64), name=name) for name in NOISES}
      _, pairs = two_pass_gradients(
        lambda x: {name: NOISES[name](x * ws[name]) for name in NOISES},
        loss_fn,
        np.ones([3, 64]),
        1,
      )
      fetches = seen, dict(zip(ws, (g for g, _ in pairs)))
      with lib.start() as session:
        (outputs, gradients), (later, _) = (session.run(fetches) for _ in "ab")
    for name, y in outputs.items():
      self.assertAllClose(
        gradients[name], 2 * y.sum() * y.sum(0), 1e-10, msg=name
      )
      self.assertLen({row.tobytes() for row in [*y, *later[name]]}, 6, name)
    self.assertEqual(set(outputs["in_a_loop"].ravel()), {0, 2, 8, 10})
    self.assertNotAllClose(outputs["dropout"], outputs["seeded"])

  def test_a_draw_without_examples_is_shared_by_all_micro_batches(self):
    def encode(x):
      noise = lambda: tf.cast(tf.random.shuffle(tf.range(64)), F64)  # noqa: E731
      looped = tf.while_loop(
        lambda i, _: i < 2, lambda i, h: (i + 1, h + x * noise()), (0, w * x)
      )[1]
      return w * x * noise(), looped

    for _, *mode in lib.MAIN_MODES:
      with lib.graph(*mode):
        w, seen = tf.Variable(1.0, dtype=F64), []
        two_pass_gradients(
          encode,
          lambda y, seen=seen: seen.extend(y) or squared_sum(y),
          np.ones([3, 64]),
          1,
        )
        with lib.start() as session:
          for y in session.run(seen):
            self.assertAllEqual(y, [y[0]] * 3)
            self.assertGreater(y[0].std(), 1)

  def test_a_gamma_keeps_its_gradient(self):
    seen = []
    with lib.graph():
      alpha = tf.Variable(2.0, dtype=F64)
      _, [(gradient, _)] = two_pass_gradients(
        lambda x: tf.random.gamma([], alpha * x, dtype=F64),
        lambda y: seen.append(y) or tf.reduce_sum(y),
        np.ones(5),
        2,
      )
      sample_grads = tf.raw_ops.RandomGammaGrad(alpha=alpha, sample=seen[0])
      got, want = self.enter(lib.start()).run([gradient, sample_grads])
    self.assertAllClose(got, want.sum(), 1e-10)

  @parameterized.product(mode=[m[1:] for m in lib.MODES], is_read=[False, True])
  def test_updates_run_once(self, mode, is_read):
    def encode(x):
      y = w * x * (count + 1 if is_read else 1)
      with tf.control_dependencies([y]):
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, count.assign_add(1.0))
      return y

    with lib.graph(*mode):
      w, count = tf.Variable(1.0), tf.Variable(0.0, False)
      _, [(gradient, _)] = two_pass_gradients(
        encode, tf.reduce_sum, tf.ones([3]), 1
      )
      self.assertEmpty(tf.get_collection(tf.GraphKeys.UPDATE_OPS))
      with lib.start() as session:
        got = [session.run(x) for x in (gradient, count, gradient, count)]
    self.assertEqual(got, [3, 1, 6, 2] if is_read else [3, 1, 3, 2])

  @in_main_modes
  def test_an_iterator_is_read_once(self, *mode):
    with lib.graph(*mode):
      w = tf.Variable(1.0)
      numbers = tf.data.make_one_shot_iterator(tf.data.Dataset.range(1, 99))
      _, [(gradient, _)] = two_pass_gradients(
        lambda x: w * x * tf.cast(numbers.get_next(), tf.float32),
        squared_sum,
        tf.ones([4]),
        2,
      )
      with lib.start() as session:
        self.assertEqual([session.run(gradient) for _ in "ab"], [32, 128])


class MisuseTest(lib.TestCase):
  @parameterized.product(mode=[m[1:] for m in lib.MAIN_MODES], size=[4, 5])
  def test_an_encoder_that_mixes_is_refused(self, mode, size):
    def build(layer):
      with lib.graph(*mode):
        w = tf.Variable(1.0)
        two_pass_gradients(
          lambda x: layer(w * x), squared_sum, tf.ones([size, 3]), 2
        )

    stock = lib.stock_layers().batch_normalization
    for layer in [
      lambda x: stock(x, training=tf.placeholder_with_default(True, [])),
      lambda x: x - tf.reduce_mean(x, 0),
      lambda x: x[::-1],
    ]:
      with self.assertRaisesRegex(ValueError, "mixes examples: the op `"):
        build(layer)
    build(lambda x: stock(x) - tf.reduce_mean(x, 1, True))

  def test_refusals(self):
    def collecting(x):
      tf.losses.add_loss(tf.reduce_mean(w * x))
      return w * x

    with lib.graph():
      w, x = tf.Variable(1.0, name="w"), tf.ones([4])
      good = lambda x: w * x  # noqa: E731
      for message, encode, loss_fn, opt in [
        ("one row for each", lambda x: tf.reduce_sum(w * x), squared_sum, None),
        ("nest of dense tensors", lambda x: None, squared_sum, None),
        ("at least one tensor", lambda x: (), squared_sum, None),
        ("adds to the collection 'losses'", collecting, squared_sum, None),
        ("whole batch's loss, a scalar", good, tf.square, None),
        ("No gradients provided", tf.square, squared_sum, None),
        ("`encode_fn` must be a function", x, squared_sum, None),
        ("With one of Keras", good, squared_sum, "adam"),
      ]:
        with self.subTest(message), self.assertRaisesRegex(ValueError, message):
          two_pass_gradients(encode, loss_fn, x, 2, optimizer=opt)


if __name__ == "__main__":
  tf.test.main()
