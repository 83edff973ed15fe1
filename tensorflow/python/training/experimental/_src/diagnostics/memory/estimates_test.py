"""Memory estimates on tiny graphs and traces, against sizes worked by hand."""

import math

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ...graph import traversal
from ...testing import training_testlib as lib
from .. import samples
from . import (
  categories,
  devices,
  extrapolation,
  probes,
  report,
  schedules,
  search,
  simulation,
  size_plan,
  timeline,
  update_estimate,
)
from .extrapolation import BatchSizes
from .timeline import Buffer, OpRun, Timeline

CPU, GPU = (f"/job:a/replica:0/task:0/device:{x}:0" for x in ("CPU", "GPU"))
OTHER_CPU = CPU[:-1] + "1"
PLACER = devices.Placer([CPU, OTHER_CPU], {})


def placeholder(num_bytes):
  return tf.placeholder(tf.float32, [num_bytes // 4])


def simulate(*outputs):
  """Simulates the ops behind `outputs` one at a time, in creation order."""
  order = traversal.topological_order(
    traversal.ancestors(x.op for x in outputs)
  )
  times = {op: float(i) for i, op in enumerate(order)}
  return simulation.simulate(times, simulation.static_bytes, PLACER)


def sizes(buffers):
  """Lists (producer's name, bytes) pairs, sorted."""
  return sorted((buffer.producer.name, buffer.size) for buffer in buffers)


def peak_bytes(buffers):
  return timeline.find_peak(buffers, has_variables=True).total_bytes


def run_op(name, time, *inputs, op_type="Op", after=()):
  """Makes an `OpRun` that reads the buffers `inputs`."""
  parents = [*(buffer.producer for buffer in inputs), *after]
  op_run = OpRun(name, op_type, time, inputs, parents)
  for buffer in inputs:
    buffer.readers.append(op_run)
  return op_run


def allocate(name, time, *inputs, size=100, op_type="Op", device=CPU):
  """Makes an op, and returns the temporary that it allocates."""
  op_run = run_op(name, time, *inputs, op_type=op_type)
  op_run.outputs.append(Buffer(op_run, device, size, time))
  return op_run.outputs[0]


def persistent(name, op_type="VarHandleOp", size=100):
  return Buffer(OpRun(name, op_type, -math.inf), CPU, size)


class GraphTestCase(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.graph = self.enter(lib.graph())


def trace(*nodes):
  """From (device, op, allocator, [(microsecond, bytes), ...]) tuples."""
  metadata = tf.RunMetadata()
  for device, name, allocator, records in nodes:
    stats = metadata.step_stats.dev_stats.add(device=device)
    memory = stats.node_stats.add(node_name=name).memory.add()
    memory.allocator_name = allocator
    for time, size in records:
      memory.allocation_records.add(alloc_micros=time, alloc_bytes=size)
  return metadata


def read(*nodes):
  return report.build_report(trace(*nodes), None)


class TracesTest(tf.test.TestCase):
  def test_the_peak_is_what_is_held_at_once(self):
    found = read(
      (CPU, "a", "cpu", [(1, 100), (5, -100)]),
      (CPU, "b", "cpu", [(3, 20), (9, -20)]),
      (CPU, "c", "cpu", [(7, 90), (8, -90)]),
    )
    self.assertEqual(found.peak_bytes, {CPU: 120})
    self.assertEqual(found.largest, {CPU: [("a", 100), ("b", 20)]})

  def test_within_a_microsecond_releases_come_first(self):
    found = read(
      (CPU, "b", "cpu", [(2, 70), (2, -70)]),
      (CPU, "a", "cpu", [(1, 50), (2, -50)]),
    )
    self.assertEqual(found.peak_bytes, {CPU: 70})

  def test_a_release_never_overtakes_its_own_allocation(self):
    found = read((CPU, "a", "cpu", [(3, 7), (3, -7)]))
    self.assertEqual(found.peak_bytes, {CPU: 7})

  def test_a_gpus_ops_use_the_hosts_memory_too(self):
    found = read(
      (GPU, "a", "GPU_0_bfc", [(1, 64)]), (GPU, "a", "gpu_host_bfc", [(1, 4)])
    )
    self.assertEqual(found.peak_bytes, {GPU: 64, CPU: 4})

  def test_xla_is_noticed(self):
    found = trace((CPU, "a", "cpu", []))
    self.assertTrue(report.build_report(found, None).complete)
    found.step_stats.dev_stats[0].node_stats[0].timeline_label = "a = _XlaRun()"
    self.assertFalse(report.build_report(found, None).complete)


class NameTreeTest(tf.test.TestCase):
  def test_layers_and_passes_count_together(self):
    sizes = [("head/MatMul", 30)]
    for i in range(12):
      sizes += [
        (f"net/layer_{i}/attention/Softmax", 4),
        (f"gradients_1/net/layer_{i}/attention/Softmax_grad", 2),
        (f"recompute/net/layer_{i}/dense/Tanh", 3),
      ]
    self.assertEqual(
      report.sum_by_scope(sizes),
      [
        ("net/layer_*/attention/Softmax", 72),
        ("net/layer_*/dense/Tanh", 36),
        ("head/MatMul", 30),
      ],
    )

  def test_a_scope_of_many_small_ops_stays_whole(self):
    sizes = [("net/" + "x" * n, 1) for n in range(1, 101)] + [("head", 20)]
    self.assertEqual(report.sum_by_scope(sizes), [("net", 100), ("head", 20)])


class SimulationTest(GraphTestCase):
  def test_a_buffer_lasts_until_its_last_reader(self):
    a = tf.tile(placeholder(400), [2], "a")
    b = tf.tile(a, [2], "b")
    c = tf.tile(b, [2], "c")
    buffers = simulate(c).buffers
    self.assertEqual(sizes(buffers), [("a", 800), ("b", 1600), ("c", 3200)])
    self.assertEqual(peak_bytes(buffers), 1600 + 3200)
    late_reader = tf.reduce_sum(a)
    self.assertEqual(peak_bytes(simulate(c, late_reader).buffers), 5600)

  def test_views_shapes_and_variables_allocate_nothing(self):
    a = tf.exp(tf.Variable(tf.ones([100])), "a")
    view = tf.identity_n([tf.stop_gradient(tf.reshape(a, [10, 10]))])[0]
    simulated = simulate(view, tf.shape_n([a, placeholder(4)])[0])
    self.assertEqual(sizes(simulated.buffers), [("a", 400)])
    self.assertIs(simulated.by_tensor[view.name], simulated.buffers[0])

  def test_an_elementwise_op_works_in_place_and_a_matmul_does_not(self):
    a = tf.exp(tf.reshape(placeholder(400), [10, 10]))
    first, second = simulate(tf.tanh(a)).buffers
    self.assertIs(second.overwrites, first)
    self.assertEqual(peak_bytes([first, second]), 400)
    self.assertEqual(peak_bytes(simulate(a @ a).buffers), 800)

  def test_another_device_receives_one_copy(self):
    a = tf.exp(placeholder(400), "a")
    with tf.device("/cpu:1"):
      outputs = tf.reduce_sum(a, name="sum"), tf.reduce_max(a, name="max")
    by_device = timeline.group_by_device(simulate(*outputs).buffers)
    self.assertEqual(
      sizes(x for x in by_device[OTHER_CPU] if x.size > 4), [("a", 400)]
    )
    self.assertEqual(peak_bytes(by_device[OTHER_CPU]), 404)

  def test_a_cond_needs_as_much_as_its_fullest_branch(self):
    x = placeholder(400)
    result = tf.cond(
      tf.placeholder(tf.bool, []),
      lambda: tf.reduce_sum(tf.tile(x, [3]), 0),
      lambda: tf.reduce_sum(tf.tile(x, [5]), 0),
    )
    # The branch holds the tiles and their sum, and the op its own result.
    self.assertEqual(peak_bytes(simulate(result).buffers), 2000 + 4 + 4)

  def test_independent_ops_are_scheduled_together(self):
    x = placeholder(4)
    a, b = tf.exp(x), tf.exp(x)
    order = [a.op, b.op, (a + b).op]
    times = simulation.schedule_earliest(order, lambda _: 7.0)
    durations = [(times[op] - 7) / simulation.OP_DURATION for op in order]
    self.assertEqual(durations, [1, 1, 2])


class PlacerTest(GraphTestCase):
  def test_an_absent_device_exists_only_if_the_sessions_are_unknown(self):
    with tf.device("/gpu:0"):
      op = tf.no_op()
    self.assertEqual(PLACER.device_of(op), CPU)
    self.assertEqual(devices.Placer(None, {"x": CPU}).device_of(op), GPU)

  def test_an_op_of_an_absent_job_lands_on_an_accelerator(self):
    with tf.device("/job:absent"):
      op = tf.no_op()
    self.assertEqual(devices.Placer([CPU, GPU], {}).device_of(op), GPU)


class PersistentBuffersTest(GraphTestCase):
  def add(self, *buffers):
    return simulation.add_persistent_buffers(list(buffers), self.graph, PLACER)

  @parameterized.parameters(False, True)
  def test_each_variable_counts_once_on_its_device(self, resource):
    tf.get_variable("touched", [10], use_resource=resource)
    with tf.device("/cpu:1"):
      tf.get_variable("idle", [3, 5], tf.float64, use_resource=resource)
    buffers = self.add(persistent("touched", size=0))
    self.assertEqual(sizes(buffers), [("idle", 120), ("touched", 40)])
    self.assertEqual([x.device for x in buffers], [OTHER_CPU, CPU])

  def test_a_variable_with_no_static_size_counts_as_it_was_read(self):
    tf.Variable(tf.range(3.0), shape=tf.TensorShape([None]), name="rows")
    tf.Variable(["a", "b"], name="words")
    buffers = self.add(persistent("rows", size=12))
    self.assertEqual([row for row in sizes(buffers) if row[1]], [("rows", 12)])

  def test_equal_initial_constants_count_once(self):
    with tf.colocate_with(tf.no_op()):  # As the slots of one variable are.
      for value in 0.0, 0.0, 1.0:
        tf.Variable(tf.fill([2**14], value))
    tf.Variable(np.arange(2**15, dtype=np.float32))
    tf.Variable(tf.random.normal([2**16]))
    initial = [
      x.size for x in self.add() if x.producer.type == timeline.INITIAL_VALUE
    ]
    self.assertEqual(initial, [2**16, 2**16, 2**17])


class UpdateEstimateTest(GraphTestCase):
  def estimate(self, gradient, variable, steps=1):
    """Returns the simulated buffers of the gradient, and of its update."""
    tensors = tf.nest.flatten(gradient, expand_composites=True)
    estimator = update_estimate.UpdateEstimator(
      [(gradient, variable)],
      traversal.ancestors(x.op for x in tensors),
      {id(variable): steps},
    )
    probe = simulate(*tensors)
    return probe.buffers, estimator.estimate(probe, PLACER)

  def test_a_fused_update_allocates_nothing(self):
    w, gradient = tf.get_variable("w", [100]), tf.exp(placeholder(400))
    tf.train.MomentumOptimizer(0.1, 0.9).apply_gradients([(gradient, w)])
    [buffer], update = self.estimate(gradient, w)
    self.assertEmpty(update)
    self.assertGreater(buffer.end, buffer.start + 1)

  def test_an_update_of_plain_ops_with_a_slot(self):
    w, slot = (tf.get_variable(name, [100]) for name in ("w", "slot"))
    gradient = tf.exp(placeholder(400))
    momentum = tf.add(slot, gradient, "momentum")
    w.assign_sub(
      tf.reduce_sum(tf.stack([momentum] * 3, 0, "big"), 0, name="step")
    )
    slot.assign(momentum)
    probe, update = self.estimate(gradient, w)
    self.assertEqual(
      sizes(update), [("big", 1200), ("momentum", 400), ("step", 400)]
    )
    self.assertTrue(update[0].is_assigned)
    self.assertIs(update[0].overwrites, probe[0])

  def test_loading_a_variable_is_no_update(self):
    w, gradient = tf.get_variable("w", [100]), tf.exp(placeholder(400))
    w.assign(tf.identity(placeholder(400)))
    tf.train.Saver()
    with self.assertRaisesRegex(ValueError, "Build the train op first"):
      self.estimate(gradient, w)

  @parameterized.parameters(
    (1, 0, 2 * 80),
    (2, 2 * 80, 4 * 80),
    (3, 2 * (240 + 80), 4 * (240 + 80)),
    (math.inf, 2 * (1600 + 80), 4 * (1600 + 80)),
  )
  def test_a_sparse_sum_and_its_merge(self, steps, sum_bytes, merge_bytes):
    table = tf.get_variable("table", [100, 4])  # 1,600 bytes.
    rows = tf.exp(tf.placeholder(tf.float32, [5, 4]))  # 80 bytes.
    gradient = tf.IndexedSlices(rows, tf.placeholder(tf.int32, [5]))
    table.scatter_sub(gradient)
    _, update = self.estimate(gradient, table, steps)
    self.assertEqual(
      sizes(update), [("table/merge", merge_bytes), ("table/rows", sum_bytes)]
    )

  def test_the_loss_is_found_from_its_gradients(self):
    x, w = placeholder(400), tf.get_variable("w", [100])
    loss = tf.reduce_mean(tf.tanh(x * w))
    needed = samples.find_needed_ops([tf.gradients(loss, w)[0].op], [x])
    self.assertEqual(
      [x.name for x in probes.find_losses(needed, [x])], [loss.name]
    )


class ExtrapolationTest(GraphTestCase):
  @parameterized.named_parameters(
    ("fixed", 100, 100, 100),
    ("shrinking", 100, 60, 60),
    ("proportional", 100, 200, 1600),
    ("with_an_offset", 96, 128, 64 + 16 * 32),
    ("squared", 100, 400, 100 * 16**2),
    ("cubed", 100, 800, 100 * 16**3),
    ("another_algorithm", 100, 5000, 5000 * 8),
  )
  def test_from_two_runs(self, at_1, at_2, at_16):
    extrapolator = None
    for batch, size in (1, at_1), (2, at_2):
      buffer = allocate("op", 0, size=size)
      extrapolator = extrapolation.Extrapolator(
        [buffer], BatchSizes(batch, batch), self.graph, extrapolator
      )
    extrapolator.resize(BatchSizes(16, 16))
    self.assertEqual(buffer.size, at_16)

  def test_from_one_run_only_static_sizes_stay(self):
    tf.exp(placeholder(100), "static")
    tf.exp(tf.placeholder(tf.float32, [None]), "dynamic")
    static, scratch = allocate("static", 0), allocate("c", 0, op_type="Conv2D")
    scratch.is_scratch = True
    fixed = [
      static,
      scratch,
      persistent("w"),
      allocate("copy", 1, static, op_type=timeline.RECEIVE),
      allocate("update", 1, op_type=timeline.ESTIMATED_UPDATE),
    ]
    growing = [
      allocate("dynamic", 0),
      allocate("fused", 0),
      persistent("_arg_x", "_Arg"),
    ]
    extrapolation.Extrapolator(
      fixed + growing, BatchSizes(2, 2), self.graph
    ).resize(BatchSizes(6, 6))
    self.assertEqual([x.size for x in fixed + growing], [100] * 5 + [300] * 3)

  def test_a_loop_follows_the_micro_batch_and_the_rest_the_fed_batch(self):
    buffers = [allocate(x, i) for i, x in enumerate(["outer", "body", "body"])]
    extrapolator = extrapolation.Extrapolator(
      buffers, BatchSizes(1, 2), self.graph
    )
    extrapolator.resize(BatchSizes(3, 20))
    self.assertEqual([x.size for x in buffers], [1000, 300, 300])


class CategoriesTest(GraphTestCase):
  def assert_categories(self, expected, time=math.inf):
    """Takes a map from each buffer to its category."""
    categorizer = categories.Categorizer(expected, tf.trainable_variables())
    actual = [categorizer.categorize(buffer, time) for buffer in expected]
    self.assertEqual(actual, list(expected.values()))

  def test_persistent_buffers_go_by_name(self):
    tf.get_variable("net/w", [])
    self.assert_categories(
      {
        persistent("net/w"): categories.VARIABLES,
        persistent("global_step"): categories.VARIABLES,
        persistent("net/w/Adam_1"): categories.SLOTS,
        persistent("Accumulator/net/w/sum"): categories.GRADIENT_SUMS,
        persistent("net/w", timeline.INITIAL_VALUE): categories.INITIAL_VALUES,
        persistent("mask", "Const"): categories.CONSTANTS,
      }
    )

  def test_temporaries_go_by_their_producers_and_readers(self):
    logits = allocate("logits", 0)
    activation = allocate("tanh", 1, logits)
    gradient = allocate("gradients/tanh_grad/TanhGrad", 2, activation)
    received = allocate("copy", 3, gradient, op_type=timeline.RECEIVE)
    rate = allocate("rate", 3)
    self.assert_categories(
      {
        logits: categories.OTHER,
        activation: categories.ACTIVATIONS,
        allocate("recompute_1/tanh", 2): categories.ACTIVATIONS,
        gradient: categories.GRADIENTS,
        received: categories.RECEIVED,
        rate: categories.UPDATE,
        allocate("step", 4, received, rate): categories.UPDATE,
        allocate("loop", 4, gradient, op_type="While"): categories.OTHER,
      }
    )

  def test_a_gradient_becomes_a_sum_when_it_is_added_to_in_place(self):
    gradient = allocate("gradients/MatMul", 0)
    run_op("running_sum/add", 5, gradient)
    self.assert_categories({gradient: categories.GRADIENTS}, time=4)
    self.assert_categories({gradient: categories.GRADIENT_SUMS}, time=5)


class PlanTest(GraphTestCase):
  def describe(self, buffers, budget, probed_ops=()):
    result = search.Result(0, timeline.Peak(0, buffers), buffers)
    variables = tf.trainable_variables()
    return str(size_plan.Plan(result, budget, variables, probed_ops))

  def test_a_peak_within_the_budget_blames_the_pool(self):
    self.assertIn("pool has no chunks", self.describe([allocate("a", 0)], 100))

  def test_no_remedy_is_suggested_that_is_in_use(self):
    tf.get_variable("w", [])
    buffers = [
      allocate("recompute/a", 0),
      allocate("b", 0, op_type=timeline.ESTIMATED_UPDATE),
    ]
    before = self.describe(buffers, 10)
    after = self.describe(
      [persistent("w/sum"), *buffers], 10, [tf.no_op("recompute/a")]
    )
    for remedy in "Recompute activations", "in an AccumulatingOptimizer":
      self.assertIn(remedy, before)
      self.assertNotIn(remedy, after)


class LifetimesTest(tf.test.TestCase):
  def users(self, buffer):
    return [user.name for user in schedules.find_users([buffer])[buffer]]

  def test_a_shape_and_a_stale_merge_hold_no_buffer(self):
    buffer = allocate("a", 0)
    buffer.end = 2
    for name, time in ("Shape", 1), ("Tanh", 2), ("Merge", 9):
      run_op(name, time, buffer, op_type=name)
    self.assertEqual(self.users(buffer), ["a", "Tanh"])

  def test_an_assigned_buffer_counts_until_its_assignment(self):
    buffer = allocate("a", 0)
    run_op("assign", 1, buffer, op_type="AssignVariableOp")
    run_op("later", 2, buffer)
    buffer.assigned_at = 1
    self.assertEqual(self.users(buffer), ["a", "assign"])
    buffers = [buffer, allocate("b", 3, size=30)]
    self.assertEqual(peak_bytes(buffers), 100)
    peak = timeline.find_peak(buffers, has_variables=False)
    self.assertEqual((peak.time, peak.total_bytes), (3, 130))

  def test_only_another_cpu_shares_the_senders_memory(self):
    for device, more in (OTHER_CPU, ["reader"]), (GPU, []):
      buffer = allocate("a", 0)
      copy = allocate(
        "recv", 1, buffer, op_type=timeline.RECEIVE, device=device
      )
      run_op("reader", 2, copy)
      self.assertEqual(self.users(buffer), ["a", "recv", *more])


class InPlaceTest(tf.test.TestCase):
  def split(self, op_type, reader_waits):
    """Splits a buffer that one op yields again, and a later op reads."""
    buffer = allocate("a", 0)
    buffer.end = 9
    middle = run_op("b", 3, buffer, op_type=op_type)
    middle.outputs.append(buffer)
    run_op("c", 9, buffer, after=[middle] if reader_waits else [])
    return timeline.split_in_place_ops(Timeline([buffer], {"b:0": buffer}, {}))

  def test_an_overwritten_buffer_becomes_two(self):
    split = self.split("Tanh", reader_waits=True)
    old, new = split.buffers
    self.assertEqual((old.start, old.end, new.start, new.end), (0, 3, 3, 9))
    self.assertEqual([x.name for x in new.readers], ["c"])
    self.assertIs(new.overwrites, old)
    self.assertIs(split.by_tensor["b:0"], new)
    self.assertEqual(peak_bytes(split.buffers), 100)

  def test_a_view_or_a_value_that_is_read_again_stays_whole(self):
    self.assertLen(self.split("Reshape", reader_waits=True).buffers, 1)
    self.assertLen(self.split("Tanh", reader_waits=False).buffers, 1)


if __name__ == "__main__":
  tf.test.main()
