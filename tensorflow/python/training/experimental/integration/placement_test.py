"""Every public feature, pinned to a GPU, before TensorFlow's own placer."""

import collections
import os
from unittest import mock

from absl.testing import parameterized
import tensorflow.compat.v1 as tf

from .. import headroom as hr
from .._src.testing import gpu_testlib as gpu
from .._src.testing import training_testlib as lib

# The remapper then fuses batch norm for cuDNN. It reads this only once.
os.environ["TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"] = "1"
WIDTH = 128  # A weight is then large enough to be filled in the run.
ADAM = tf.train.AdamOptimizer
FORCE_REWRITE = {
  "TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_IGNORE_PERFORMANCE": "true",
  "TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_SIMULATE_GPU": "true",
}


def sgd():
  return lib.SGD(0.1)


def batch(size=None):
  return tf.placeholder(tf.float32, [size, WIDTH])


def tokens(x):
  """A weight that only the device knows."""
  return tf.reduce_sum(tf.sign(tf.abs(x)))


def loss_of(x, tables=0, layers=2, dtype=tf.float32, between=None):
  h = tf.cast(x, dtype)
  for i in range(tables):
    table = tf.get_variable(f"table{i}", [200, WIDTH], dtype)
    h += tf.gather(table, tf.argmax(x, 1))
  for i in range(layers):
    h = tf.matmul(h, tf.get_variable(f"w{i}", [WIDTH, WIDTH], dtype))
    h = tf.tanh(h + tf.get_variable(f"b{i}", [WIDTH], dtype))
    h = between(h) if between else h
  return tf.reduce_mean(tf.square(tf.cast(h, tf.float32)))


def train(opt, weighted=False, size=None, **model):
  x, step = batch(size), tf.train.get_or_create_global_step()
  extra = {"weight": tokens(x)} if weighted else {}
  return opt.minimize(loss_of(x, **model), step, **extra)


def window(inner=ADAM, steps=4, weighted=False, model=None, **options):
  opt = hr.AccumulatingOptimizer(inner(), steps, **options)
  return [train(opt, weighted, **(model or {})), opt.status, opt.flush()]


def scheduled():
  return 1 + tf.train.get_or_create_global_step() // 10


def batch_norm():
  opt = hr.AccumulatingOptimizer(sgd(), 4)
  flag = tf.placeholder(tf.bool, [])
  return train(
    opt, True, between=lambda h: hr.batch_normalization(h, opt, training=flag)
  )


def master_weights():
  with tf.variable_scope("model", custom_getter=hr.float32_master_getter):
    return window(loss_scale=128, model=dict(dtype=tf.float16))


def average():
  moving = tf.train.ExponentialMovingAverage(0.9)
  return window(on_update=lambda: moving.apply(tf.trainable_variables()))


def split(optimizer=None, **model):
  _, pairs, _ = hr.microbatch_gradients(
    lambda x: (loss_of(x, **model), tokens(x)), batch(), 2, optimizer=optimizer
  )
  return (optimizer or sgd()).apply_gradients(pairs)


def two_passes():
  def encode(x):
    h = tf.matmul(x, tf.get_variable("w", [WIDTH, WIDTH]))
    h += tf.gather(tf.get_variable("table", [200, WIDTH]), tf.argmax(x, 1))
    return tf.nn.dropout(h, rate=0.1), tf.argmax(x, 1, output_type=tf.int32)

  def loss_fn(out):
    return tf.reduce_logsumexp(tf.matmul(out[0], out[0], transpose_b=True))

  size = tf.placeholder(tf.int32, [])
  return sgd().apply_gradients(
    hr.two_pass_gradients(encode, loss_fn, batch(), size)[1]
  )


def chunked():
  x, labels = batch(), tf.placeholder(tf.int32, [None])
  table = tf.get_variable("table", [200, WIDTH])
  losses = [
    hr.chunked_softmax_cross_entropy(
      x, table, labels, labels >= 0, bias=table[:, 0], label_smoothing=smoothing
    )[0]
    for smoothing in (0, 0.1)
  ]
  return [tf.gradients(losses, x), sgd().minimize(tf.add_n(losses))]


def with_dropout():
  flag = tf.placeholder(tf.bool, [])

  def drop(h):
    h = tf.nn.dropout(h, rate=0.1)
    return tf.cond(flag, lambda: tf.nn.dropout(h, rate=0.1), lambda: h)

  return train(hr.RecomputingOptimizer(sgd()), layers=6, between=drop)


def in_scopes():
  x = batch()
  for i in range(3):
    with hr.recompute_scope():
      x = tf.tanh(tf.matmul(x, tf.get_variable(f"w{i}", [WIDTH, WIDTH])))
      x = tf.nn.dropout(x, rate=0.1)
  return hr.recompute_gradients(tf.reduce_sum(x), tf.trainable_variables())


def half_convnet_loss(residual):
  # Grappler does not trust the shape of a fed tensor, and fuses by shapes.
  h = tf.reshape(tf.cast(batch(), tf.float16), [1, 4, 4, 8])

  def normalized(h, name):
    kernel = tf.get_variable(name + "/kernel", [3, 3, 8, 8])
    h = tf.nn.conv2d(h, tf.cast(kernel, h.dtype), 1, "SAME")
    scale, offset = (tf.get_variable(name + x, [8]) for x in ("/a", "/b"))
    return tf.nn.fused_batch_norm(h, scale, offset)[0]

  for i in range(9):
    # The shortcut is built last, so it may lie in a later segment.
    branch = normalized(h, f"branch{i}")
    shortcut = tf.tanh(h * tf.cast(tf.get_variable(f"gain{i}", []), h.dtype))
    h = tf.nn.relu(branch + shortcut if residual else branch)
  return tf.reduce_mean(tf.square(tf.cast(h, tf.float32)))


def tape():
  x = batch()
  with hr.LossScaleGradientTape(hr.DynamicLossScale()) as recorded:
    loss = loss_of(x)
  return recorded.gradient(loss, tf.trainable_variables())


def saved_and_hooked():
  opt = hr.AccumulatingOptimizer(ADAM(), 4, loss_scale="dynamic")
  train_op = train(opt)
  hr.StatusHook(opt).begin()
  with tf.device(None):  # As any saver must be, for its file's name.
    hr.Saver()
  return train_op


def mirrored(make, cross_device_ops=None, **options):
  strategy = tf.distribute.MirroredStrategy(
    ["/gpu:0", "/gpu:1"], cross_device_ops
  )
  with strategy.scope():
    opt = make()
    tf.train.get_or_create_global_step()
  return lib.on_replicas(strategy, lambda _: train(opt, **options))


SPARSE = dict(tables=1)
CLIPS = [
  hr.clip_by_value(1.0),
  hr.clip_by_norm(1.0),
  hr.clip_by_global_norm(1.0),
  hr.adaptive_clip(0.01),
]
FEATURES = {
  "chunked_loss": chunked,
  "recomputed_dropout": with_dropout,
  "default": window,
  "one_step": lambda: window(steps=1, weighted=True, loss_scale="dynamic"),
  "no_steps": lambda: window(sgd, None, True, SPARSE),
  "scheduled": lambda: window(steps=scheduled(), reduction="sum"),
  "sparse": lambda: window(sgd, 4, True, SPARSE, loss_scale="dynamic"),
  "clips": lambda: window(sgd, model=SPARSE, transform=CLIPS),
  "all_reduce": lambda: window(sgd, 1, model=SPARSE, all_reduce=list),
  "float16": lambda: window(
    sgd,
    model=dict(dtype=tf.float16),
    loss_scale=hr.DynamicLossScale(max_loss_scale=2**20, hysteresis=2),
  ),
  "float64": lambda: window(weighted=True, model=dict(dtype=tf.float64)),
  "master_weights": master_weights,
  "on_update": average,
  "batch_norm": batch_norm,
  "scale_optimizer": lambda: train(
    hr.MixedPrecisionLossScaleOptimizer(ADAM(), "dynamic")
  ),
  "scale_optimizer_outside": lambda: train(
    hr.MixedPrecisionLossScaleOptimizer(
      hr.AccumulatingOptimizer(ADAM(), 4), "dynamic"
    ),
    weighted=True,
  ),
  "recomputing": lambda: train(hr.RecomputingOptimizer(ADAM()), layers=9),
  "recompute_scope": in_scopes,
  "microbatch": lambda: split(hr.RecomputingOptimizer(ADAM()), layers=4),
  "microbatch_sparse": lambda: split(**SPARSE),
  "two_passes": two_passes,
  "attention_mask": lambda: hr.packed_attention_mask(
    tf.placeholder(tf.int32, [None, 8]), causal=True
  ),
  "saver_and_hook": saved_and_hooked,
}


class PlacementTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.assertTrue(gpu.gpu_kernels("MatMul"), "This is no GPU build.")

  def assertPlaced(self, fetches, config=None):
    """Each of `fetches` is laid out; the first one's layout is returned."""
    layout = gpu.lay_out([fetches, tf.global_variables_initializer()], config)
    self.assertEmpty(layout.variables_on_cpu())
    self.assertEmpty(layout.large_constants())
    self.assertEmpty(layout.of_type("If", "StatelessIf"))
    return layout

  @parameterized.named_parameters(FEATURES.items())
  def test_pinned(self, build):
    with lib.graph(), tf.device("/GPU:0"):
      self.assertPlaced(build())

  @parameterized.parameters("default", "sparse", "batch_norm", "microbatch")
  def test_pinned_with_reference_variables(self, name):
    with lib.graph(False, False), tf.device("/GPU:0"):
      self.assertPlaced(FEATURES[name]())

  def test_the_tape(self):
    with lib.graph(), tf.device("/GPU:0"):
      self.assertPlaced(tape())

  def test_the_placer_can_refuse(self):
    with lib.graph(), tf.device("/GPU:0"):
      with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "assign a"):
        gpu.lay_out(tf.strings.length(tf.constant("text")))

  def test_checks_run_on_the_cpu_of_the_same_task(self):
    with lib.graph() as graph, tf.device("/job:worker/task:3/device:GPU:1"):
      FEATURES["sparse"]()
    asked = {op.device for op in graph.get_operations() if op.type == "Assert"}
    self.assertEqual(asked, {"/job:worker/task:3/device:CPU:0"})

  @parameterized.parameters("sparse", "clips", "scale_optimizer_outside")
  def test_a_graph_built_on_a_cpu_that_names_no_device(self, name):
    with lib.graph():
      layout = gpu.lay_out(FEATURES[name]())
    self.assertEmpty(layout.variables_on_cpu())
    inside = [node for each in layout.functions for node in each.node_def]
    self.assertEmpty({n.op for n in inside if not gpu.kernel_for(n)})

  @mock.patch.dict(os.environ, FORCE_REWRITE)
  def test_the_rewrite_leaves_the_sums_in_float32(self):
    with lib.graph(), tf.device("/GPU:0"):
      self.addCleanup(hr.disable_mixed_precision_graph_rewrite)
      opt = hr.enable_mixed_precision_graph_rewrite(
        hr.AccumulatingOptimizer(sgd(), 4)
      )
      layout = self.assertPlaced(train(opt, True), hr.mixed_precision_config())
    if lib.IS_TF1:
      self.skipTest("1.15 cannot be made to rewrite for a GPU that is absent.")
    half = [n.op for n in layout.nodes.values() if n.attr["T"].type == tf.half]
    self.assertIn("MatMul", half)
    self.assertNoCommonElements(half, ["MulNoNan", "RealDiv", "IsFinite"])

  @parameterized.product(
    residual=[False, True], kept=["auto", "Relu", "Conv2D"], gate=[0, 1]
  )
  def test_batch_norm_that_cudnn_fuses_in_recomputation(
    self, residual, kept, gate
  ):
    if lib.IS_TF1:
      self.skipTest("1.15 does not fuse the gradient of batch norm.")
    with lib.graph() as graph, tf.device("/GPU:0"):
      loss = half_convnet_loss(residual)
      listed = [
        op.outputs[0] for op in graph.get_operations() if op.type == kept
      ]
      opt = hr.RecomputingOptimizer(sgd(), checkpoints=listed[::3] or "auto")
      layout = gpu.lay_out(opt.minimize(loss, gate_gradients=gate))
    self.assertNotEmpty(layout.of_type("_FusedBatchNormEx"))
    self.assertEmpty(layout.never_ready())
    for fused in layout.of_type("_FusedBatchNormGradEx"):
      reserve_space = layout.nodes[fused.input[5].partition(":")[0]]
      self.assertEqual(reserve_space.op, "_FusedBatchNormEx")

  @parameterized.product(weighted=[False, True], tables=[0, 1])
  def test_mirrored(self, weighted, tables):
    with lib.graph():
      self.assertPlaced(
        mirrored(
          lambda: hr.AccumulatingOptimizer(sgd(), 4, loss_scale="dynamic"),
          weighted=weighted,
          tables=tables,
        )
      )

  def test_nccl_sums_on_every_device_and_only_in_an_update(self):
    with lib.graph():
      layout = self.assertPlaced(
        mirrored(
          lambda: hr.AccumulatingOptimizer(sgd(), 4),
          tf.distribute.NcclAllReduce(),
        )
      )
    devices = collections.defaultdict(list)
    for node in layout.of_type("NcclAllReduce"):
      self.assertTrue(layout._is_dead(node.name))
      devices[node.attr["shared_name"].s].append(node.device[-5:])
    # One sum of all gradients, and one of the weight.
    self.assertEqual(
      list(map(sorted, devices.values())), [["GPU:0", "GPU:1"]] * 2
    )

  @parameterized.parameters(
    (4, False, 0, 1),
    (4, True, 2, 1),
    (scheduled, True, 1, 1),
    (None, False, 0, 0, 8),
    (None, False, 0, 1),  # The batch size is the weight, which is checked.
    (None, True, 0, 1),
    (None, True, 1, 1),
  )
  def test_copies_to_the_host_in_a_run_that_does_not_update(
    self, steps, weighted, tables, count, size=None
  ):
    with lib.graph(), tf.device("/GPU:0"):
      steps = steps() if callable(steps) else steps
      opt = hr.AccumulatingOptimizer(sgd(), steps, loss_scale="dynamic")
      layout = gpu.lay_out(train(opt, weighted, size, tables=tables))
    self.assertLen(layout.copies_to_host(), count)

  def test_the_hook_fetches_from_the_host_what_came_in_one_copy(self):
    with lib.graph(), tf.device("/GPU:0"):
      opt = hr.AccumulatingOptimizer(sgd(), None, loss_scale="dynamic")
      train_op = train(opt, size=8)
      hook = hr.StatusHook(opt)
      hook.begin()
      asked = tf.train.SessionRunContext(
        tf.train.SessionRunArgs(train_op), None
      )
      layout = gpu.lay_out([train_op, hook.before_run(asked).fetches])
    self.assertLen(layout.copies_to_host(), 1)

  @parameterized.product(
    offload=["slots", "all"], device=["/GPU:0", None], resource=[False, True]
  )
  def test_offloading(self, offload, device, resource):
    with lib.graph(resource, resource), tf.device(device):
      opt = hr.AccumulatingOptimizer(
        tf.train.AdagradOptimizer(0.1) if resource else ADAM(),
        4,
        loss_scale="dynamic",
        transform=CLIPS,
        offload=offload,
      )
      train_op = train(opt, tables=1)
      layout = gpu.lay_out([train_op, tf.global_variables_initializer()])
      for variable in tf.trainable_variables():
        self.assertIn("GPU", layout.nodes[variable.op.name].device)
        slot = opt.get_slot(variable, opt.get_slot_names()[0])
        self.assertIn("CPU", layout.nodes[slot.op.name].device)
      sums = [x for x in layout.nodes.values() if x.name.endswith("/sum")]
      self.assertEqual({"CPU" in x.device for x in sums}, {offload == "all"})
      if offload == "slots" and device:
        self.assertLen(gpu.lay_out(train_op).copies_to_host(), 1)

  def test_offloading_under_a_strategy(self):
    with lib.graph():
      train_op = mirrored(
        lambda: hr.AccumulatingOptimizer(ADAM(), 4, offload="slots"), tables=1
      )
      layout = gpu.lay_out(train_op)
    held = layout.of_type("VarHandleOp")
    slots = [x.device[-5:] for x in held if "/Adam" in x.name]
    self.assertEqual(slots, ["CPU:0"] * 10)
    self.assertLen(layout.copies_to_host(), 1)

  def test_replicas_share_that_one_copy(self):
    with lib.graph():
      train_op = mirrored(
        lambda: hr.AccumulatingOptimizer(sgd(), 4), weighted=True, tables=1
      )
      self.assertLen(gpu.lay_out(train_op).copies_to_host(), 1)


if __name__ == "__main__":
  tf.test.main()
