"""Offloading in a Session and in eager code, against the same run without it.

The second logical CPU stands for the accelerator.
"""

from concurrent import futures

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ... import headroom as hr
from ..testing import training_testlib as lib

HOST, ACCELERATOR = "/device:CPU:0", "/device:CPU:1"
OFFLOADS = "slots", "all"
BATCHES = lib.cut(lib.examples(20), [3, 5, 2, 6, 4])
WIDTH, DEPTH = 1024, 20
LAYER_BYTES = 4 * WIDTH * WIDTH


class HandWritten(tf.train.Optimizer):
  """Adam from plain ops, which tells its exclusions by name and by identity."""

  def __init__(self):
    super().__init__(False, "HandWritten")

  def apply_gradients(self, pairs, global_step=None, name=None):
    undecayed, updates = tf.trainable_variables()[-1], []
    for g, w in pairs:
      zeros = dict(initializer=tf.zeros_initializer(), trainable=False)
      m = tf.get_variable(w.op.name + "/m", w.shape, **zeros)
      v = tf.get_variable(w.name[:-2] + "/v", w.shape, **zeros)
      g = tf.convert_to_tensor(g)
      new_m, new_v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
      step = new_m / (tf.sqrt(new_v) + 1e-6)
      if w is not undecayed and "table" not in w.name:
        step += 0.5 * w
      w.assign(w + 1)  # Nothing waits for this op, so it must never run.
      updates += [w.assign(w - 0.1 * step), m.assign(new_m), v.assign(new_v)]
    return tf.group(updates)


class Lookahead(tf.train.GradientDescentOptimizer):
  """Has a slot that starts at its weight's value, and a `cond` of its own."""

  def __init__(self):
    super().__init__(0.1)

  def apply_gradients(self, pairs, global_step=None, name=None):
    def initial_value(w):
      is_set = tf.is_variable_initialized(w)
      return tf.cond(is_set, w.read_value, lambda: w.initial_value)

    with tf.init_scope():
      slots = [
        self._get_or_make_slot(w, initial_value(w), "slow", "slow")
        for _, w in pairs
      ]

    def pull_back():
      return tf.group(
        [
          w.assign(slow.assign((slow + w.read_value()) / 2))
          for slow, (_, w) in zip(slots, pairs)
        ]
      )

    with tf.control_dependencies([super().apply_gradients(pairs, global_step)]):
      is_due = tf.equal(global_step.read_value() % 2, 0)
      return tf.cond(is_due, pull_back, tf.no_op)


INNER = {
  "sgd": lambda: lib.SGD(0.1),
  "adam": lambda: tf.train.AdamOptimizer(0.1),
  "adagrad": lambda: tf.train.AdagradOptimizer(0.1),
  "hand_written": HandWritten,
  "lookahead": Lookahead,
}


class Job:
  """The small model on the accelerator, in the default graph."""

  def __init__(self, inner, steps=2, constraint=None, **options):
    with tf.device(ACCELERATOR):
      self.batch = lib.placeholders()
      with tf.variable_scope(tf.get_variable_scope(), constraint=constraint):
        self.weights = lib.weights(sparse=constraint is None)
      self.opt = hr.AccumulatingOptimizer(inner(), steps, **options)
      self.train_op = self.opt.minimize(
        lib.mean_loss(self.batch, self.weights),
        tf.train.get_or_create_global_step(),
      )
      self.flush = self.opt.flush()

  def train(self, session, batches=BATCHES):
    for batch in batches:
      session.run(self.train_op, {self.batch: tuple(batch)})

  def finish(self, session):
    session.run(self.flush)
    return lib.values(session, tf.global_variables())


def train(mode, inner, batches=BATCHES, **options):
  with lib.graph(*mode):
    job = Job(inner, **options)
    with lib.start() as session:
      job.train(session, batches)
      devices = {v.op.name: v.device for v in tf.global_variables()}
      return job.finish(session), devices


def build_wide_loss():
  x = h = tf.placeholder(tf.float32, [4, WIDTH])
  for i in range(DEPTH):
    h += tf.tanh(tf.matmul(h, tf.get_variable(f"w{i}", [WIDTH, WIDTH])))
  return tf.reduce_mean(h * h), {x: np.ones([4, WIDTH])}


def descend(opt, weight):
  opt.apply_gradients([(tf.ones(weight.shape), weight)])


class TestCase(lib.TestCase):
  def assertSameBits(self, got, want):
    self.assertSameValues(got, want, tolerance=0)


@lib.cpu_only("The bits are the same only if both devices are CPUs.")
class SessionTest(TestCase):
  @parameterized.product(inner=list(INNER), is_resource=[False, True])
  def test_every_variable_has_the_same_bits(self, inner, is_resource):
    mode = is_resource, is_resource
    want, _ = train(mode, INNER[inner])
    for offload in OFFLOADS:
      got, devices = train(mode, INNER[inner], offload=offload)
      self.assertSameBits(got, want)
      for name, device in devices.items():
        if name.endswith(("/sum", "/rows")):
          self.assertEqual(device, HOST if offload == "all" else ACCELERATOR)
        elif name.startswith(("kernel/", "table/", "head/")):
          self.assertEqual(device, HOST, name)

  @parameterized.parameters(
    dict(steps=1),
    dict(steps=None, reduction="mean"),
    dict(constraint=lambda w: tf.clip_by_norm(w, 1.0)),
    dict(transform=[hr.clip_by_global_norm(0.1), hr.adaptive_clip(0.01)]),
    dict(transform=lambda pairs: [(2 * g, v) for g, v in pairs[::2]]),
    dict(
      on_update=lambda: tf.train.ExponentialMovingAverage(0.5).apply(
        tf.trainable_variables()
      )
    ),
  )
  def test_options_and_a_skipped_window(self, **options):
    bad = [BATCHES[0][0] * np.nan, *BATCHES[0][1:]]
    batches = BATCHES if options.get("steps", 2) is None else [bad, *BATCHES]
    options.update(inner=INNER["adam"], batches=batches, loss_scale="dynamic")
    # As on a GPU, the oracle's update is no `If`, which Grappler rounds in
    # its own way.
    got, want = (
      train((True, False), offload=x, **options)[0] for x in ("all", None)
    )
    self.assertSameBits(got, want)
    self.assertGreater(got["global_step"], 0)

  @parameterized.parameters((None, "all"), ("slots", None))
  def test_a_checkpoint_in_mid_window_opens_either_way(self, first, second):
    want, _ = train((True, True), INNER["adam"])
    with lib.graph():
      job = Job(INNER["adam"], offload=first)
      with lib.start() as session:
        job.train(session, BATCHES[:3])
        by_name = hr.Saver().save(session, self.path())
        by_object = lib.tracking(job.opt).save(self.path(), session)
    for path in by_name, by_object:
      with lib.graph():
        job = Job(INNER["adam"], offload=second)
        with lib.start() as session:
          if path is by_name:
            hr.Saver().restore(session, path)
          else:
            lib.tracking(job.opt).restore(path).run_restore_ops(session)
          job.train(session, BATCHES[3:])
          got = job.finish(session)
          got.pop("save_counter", None)
          self.assertSameBits(got, want)

  @parameterized.product(offload=OFFLOADS, inner=["adam", "hand_written"])
  def test_replicas_share_one_copy_of_the_slots(self, offload, inner):
    def train_mirrored(offload):
      with lib.graph():
        strategy, batches = lib.mirrored(), [lib.placeholders() for _ in "ab"]
        with strategy.scope():
          weights, step = lib.weights(), tf.train.get_or_create_global_step()
          # Without `offload`, a hand-written update cannot be mirrored.
          opt = hr.AccumulatingOptimizer(INNER[inner](), 2, offload=offload)
        train_op = lib.on_replicas(
          strategy,
          lambda i: opt.minimize(lib.mean_loss(batches[i], weights) / 2, step),
        )
        with lib.start() as session:
          for pair in zip(BATCHES[:4], BATCHES[1:]):
            session.run(train_op, dict(zip(batches, map(tuple, pair))))
          copies = {
            v.name[:-2]: session.run(strategy.experimental_local_results(v))
            for v in tf.global_variables()
          }
        return copies

    got = train_mirrored(offload)
    slots = [name for name in got if name.startswith("kernel/")]
    self.assertEqual([len(got[name]) for name in slots], [1, 1])
    self.assertEqual(list(got["global_step"]), [2, 2])
    self.assertAllEqual(*got["kernel"])
    if inner == "adam":
      want = train_mirrored(None)
      self.assertSameBits(*({k: x[k][0] for k in x} for x in (got, want)))
    else:
      order = [BATCHES[i] for i in (0, 1, 1, 2, 2, 3, 3, 4)]
      want, _ = train((True, True), HandWritten, order, steps=4)
      self.assertAllClose(got["kernel"][1], want["kernel"], atol=1e-5)

  @parameterized.parameters(True, False)
  def test_a_rule_finds_the_same_objects_in_its_list(self, lists_copies):
    """Under a strategy, the rule for one variable is given a replica's copy."""

    class Decaying(tf.train.GradientDescentOptimizer):
      def _resource_apply_dense(self, gradient, variable):
        is_listed = any(variable is x for x in self.decayed)
        return variable.assign_sub(0.1 * gradient + is_listed * 0.5 * variable)

    def train_mirrored(offload):
      with lib.graph():
        strategy, inner = lib.mirrored(), Decaying(0.1)
        with strategy.scope():
          weight = tf.get_variable("w", initializer=[1.0, -2.0])
          opt = hr.AccumulatingOptimizer(inner, 1, offload=offload)
        copies = strategy.experimental_local_results(weight)
        inner.decayed = copies if lists_copies else [weight]
        train_op = lib.on_replicas(
          strategy, lambda i: opt.minimize(tf.reduce_mean(weight**2) * (i + 1))
        )
        with lib.start() as session:
          session.run(train_op)
          return session.run(copies)

    want = np.array([1.0, -2.0]) * (0.2 if lists_copies else 0.7)
    self.assertAllClose(train_mirrored(None), [want, want])
    self.assertAllClose(train_mirrored("slots"), [want, want])

  @parameterized.product(inner=["sgd", "adagrad", "adam"], mode=[False, True])
  def test_only_touched_rows_travel_if_the_optimizer_allows(self, inner, mode):
    with lib.graph(mode, mode), tf.device(ACCELERATOR):
      table = tf.get_variable("table", [10_000, 8])
      loss = tf.reduce_mean(tf.square(tf.gather(table, [5, 7, 5]) - 1))
      opt = hr.AccumulatingOptimizer(INNER[inner](), 1, offload="slots")
      train_op = opt.minimize(loss)
      with lib.start() as session:
        before = session.run(table)
        sent = lib.bytes_sent(lib.trace(session, train_op))
        changed = np.flatnonzero((session.run(table) != before).any(axis=1))
    self.assertEqual(list(changed), [5, 7])
    # Adam moves every row that has momentum.
    self.assertEqual(max(sent) >= before.nbytes, inner == "adam")

  @parameterized.parameters(("adam", False), ("hand_written", True))
  def test_the_host_holds_few_stand_ins_at_a_time(self, inner, mode):
    self.enter(lib.copying_transfers())
    with lib.graph(mode, mode), tf.device(ACCELERATOR):
      loss, feed = build_wide_loss()
      opt = hr.AccumulatingOptimizer(INNER[inner](), 2, offload="slots")
      train_op = opt.minimize(loss)
      with lib.start() as session:
        adding, updating = (
          hr.measure_peak_memory(session, train_op, feed).total_bytes
          for _ in range(2)
        )
    host, accelerator = sorted(updating)
    self.assertNear(adding[host] / LAYER_BYTES, 2 * DEPTH, 0.1)
    # Each stand-in and gradient counts twice, as received and as copied. So
    # all of them at once would take four times `DEPTH`.
    self.assertLess(updating[host] / LAYER_BYTES, 2 * DEPTH + 28)
    self.assertLess(updating[accelerator] / LAYER_BYTES, 2 * DEPTH + 9)

  def test_two_windows_on_one_weight_in_one_run_lose_no_update(self):
    with lib.graph(), tf.device(ACCELERATOR):
      weight = tf.Variable(tf.zeros([500_000]))
      train_ops = [
        hr.AccumulatingOptimizer(lib.SGD(1.0), 1, offload="slots").minimize(
          tf.reduce_sum(weight * slope)
        )
        for slope in (1.0, 2.0)
      ]
      with lib.start() as session:
        for _ in range(50):
          session.run(train_ops)
        self.assertEqual(set(session.run(weight)), {-150})

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_with_a_loop_of_micro_batches_and_with_batch_norm(self, *mode):
    def in_a_loop(opt, batch, weights):
      _, pairs, _ = hr.microbatch_gradients(
        lambda part: lib.mean_loss(part, weights), batch, 2, optimizer=opt
      )
      return opt.apply_gradients(pairs)

    def normalized(opt, batch, weights):
      x = hr.batch_normalization(batch[0], opt, training=True)
      return opt.minimize(lib.mean_loss((x, *batch[1:]), weights))

    def train_with(make_train_op, steps, offload):
      with lib.graph(*mode), tf.device(ACCELERATOR):
        batch, inner = lib.placeholders(), INNER["adam"]()
        opt = hr.AccumulatingOptimizer(inner, steps, offload=offload)
        train_op = make_train_op(opt, batch, lib.weights())
        with lib.start() as session:
          for each in BATCHES[:4]:
            session.run(train_op, {batch: tuple(each)})
          return lib.values(session)

    for case in (in_a_loop, 1), (normalized, 2):
      self.assertSameBits(train_with(*case, "all"), train_with(*case, None))

  def test_the_finder_suggests_offloading(self):
    def plan(device):
      with lib.graph(), tf.device(device):
        x = tf.placeholder(tf.float32, [None, WIDTH])
        loss = tf.reduce_mean(tf.matmul(x, tf.get_variable("w", [WIDTH] * 2)))
        opt = hr.AccumulatingOptimizer(tf.train.AdamOptimizer(), 2)
        pairs = opt.compute_gradients(loss)
        opt.apply_gradients(pairs)
        with lib.start() as session:
          sample = {x: np.ones([1, WIDTH])}
          return hr.find_micro_batch_size(
            session, pairs, sample, 3 * LAYER_BYTES
          )

    self.assertRegex(str(plan(ACCELERATOR)), '(?s)offload="slots".*"all"')
    self.assertNotIn("offload", str(plan(HOST)))

  def test_an_optimizer_that_goes_around_the_stand_in_is_refused(self):
    class Cached(tf.train.GradientDescentOptimizer):
      def _resource_apply_dense(self, gradient, variable):
        return tf.raw_ops.AssignSubVariableOp(resource=handle, value=gradient)

    with lib.graph(), tf.device(ACCELERATOR):
      weight = tf.get_variable("w", [3])
      handle = weight.handle
      opt = hr.AccumulatingOptimizer(Cached(0.1), 1, offload="slots")
      with self.assertRaisesRegex(ValueError, "w:0 through the variable"):
        opt.minimize(tf.reduce_mean(weight))
      self.assertIs(weight.handle, handle)

  def test_bad_arguments(self):
    with self.assertRaisesRegex(ValueError, '"slots" or "all", got True'):
      hr.AccumulatingOptimizer(lib.SGD(0.1), 2, offload=True)
    with lib.graph(), tf.device(tf.train.replica_device_setter(1)):
      opt = hr.AccumulatingOptimizer(lib.SGD(0.1), 2, offload="slots")
      with self.assertRaisesRegex(ValueError, "Leave `offload` out"):
        lib.Rig(opt)


@lib.cpu_only("The bits are the same only if both devices are CPUs.")
class EagerTest(TestCase):
  def setUp(self):
    super().setUp()
    if lib.IS_TF1:
      self.skipTest("Eager code on 1.15 has no second logical CPU here.")

  def make_step(self, offload, wrap):
    with tf.device(ACCELERATOR):
      kernel = tf.Variable([[1.0, -2.0], [0.5, 3.0]], use_resource=True)
      table = tf.Variable(np.float32(np.arange(8).reshape(4, 2)))
    inner = tf.train.AdagradOptimizer(0.1)
    opt = hr.AccumulatingOptimizer(inner, 2, offload=offload, exact=False)

    def step(ids):
      with tf.device(ACCELERATOR):
        opt.minimize(
          lambda: tf.reduce_mean(tf.sin(tf.gather(table, ids) @ kernel)),
          var_list=[kernel, table],
        )

    return wrap(step), tf.train.Checkpoint(opt=opt, kernel=kernel, table=table)

  @parameterized.product(offload=OFFLOADS, wrap=[lambda f: f, tf.function])
  def test_training_goes_on_from_a_checkpoint(self, offload, wrap):
    all_ids = tf.unstack([[0, 1], [1, 1], [2, 0], [1, 2], [0, 0], [2, 2]])
    step, want = self.make_step(None, wrap)
    for ids in all_ids[:3]:
      step(ids)
    path = want.write(self.path())
    for ids in all_ids[3:]:
      step(ids)
    step, got = self.make_step(offload, wrap)
    got.restore(path)  # It makes the slots, beside their weights.
    for ids in all_ids[3:]:
      step(ids)
    self.assertAllEqual(got.kernel, want.kernel)
    self.assertAllEqual(got.table, want.table)
    slots = got.opt.inner_optimizer.variables()
    self.assertEqual([x.device[-5:] for x in slots], ["CPU:0"] * 2)

  def make_descent(self, inner):
    """Returns a weight, and a function that has `inner` lower it."""
    with tf.device(ACCELERATOR):
      weight = tf.Variable(tf.zeros([50_000]))
    opt = hr.AccumulatingOptimizer(inner, 1, offload="slots")
    return weight, lambda: descend(opt, weight)

  @parameterized.parameters([lambda f: f], [tf.function])
  def test_threads_lose_no_update(self, wrap):
    weight, step = self.make_descent(lib.SGD(1.0))
    step = wrap(step)
    step()
    with futures.ThreadPoolExecutor(3) as pool:
      list(pool.map(lambda _: step(), range(60)))
    self.assertEqual(set(weight.numpy()), {-61})

  def test_an_earlier_trace_neither_is_lost_nor_trains_old_slots(self):
    inner = tf.train.MomentumOptimizer(1.0, 0.5)
    weight, step = self.make_descent(inner)
    bare = tf.function(lambda: descend(inner, weight))
    bare()
    step()
    with self.assertRaises(tf.errors.OpError):
      bare()

    class Cached(tf.train.GradientDescentOptimizer):
      def apply_gradients(self, *args, **kwargs):
        traced()

    weight, step = self.make_descent(Cached(1.0))
    traced = tf.function(lambda: weight.assign_sub(tf.ones([50_000])))
    traced()
    with self.assertRaisesRegex(ValueError, "has been written in another way"):
      step()


if __name__ == "__main__":
  lib.use_two_cpus()
  tf.test.main()
