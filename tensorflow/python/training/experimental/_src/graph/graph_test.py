"""Control flow, variable access, ordering and placement, on tiny graphs."""

from absl.testing import parameterized
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from ..compat import tf_graphs
from ..testing import training_testlib as lib
from . import (
  assertions,
  control_deps,
  control_flow,
  cycle_guard,
  fills,
  fusions,
  graph_collections,
  name_scopes,
  ordering,
  placement,
  shared_variables,
  traversal,
  variable_access,
)


@parameterized.named_parameters(lib.MODES)
class GraphTest(lib.TestCase):
  def test_a_branch_writes_only_if_taken(self, *mode):
    self.enter(lib.graph(*mode))
    count, flag = tf.Variable(0), tf.placeholder(tf.bool, [])
    taken = control_flow.run_if(flag, lambda: count.assign_add(5))
    session = self.enter(lib.start())
    trail = [session.run(taken, {flag: x}) for x in (True, False, True)]
    self.assertEqual((trail, session.run(count)), ([True, False, True], 10))

  def test_a_branch_writes_under_a_persistent_tape(self, *mode):
    self.enter(lib.graph(*mode))
    weight, flag = tf.Variable(1.0), tf.placeholder(tf.bool, [])
    with tf.GradientTape(persistent=True):
      step = 2 * weight
      taken = control_flow.run_if(flag, lambda: weight.assign_sub(step))
    session = self.enter(lib.start())
    session.run(taken.op, {flag: True})
    self.assertEqual(session.run(weight), -1)

  def test_each_iteration_follows_the_last(self, *mode):
    self.enter(lib.graph(*mode))
    digits = tf.Variable(0)

    def body(i, total):
      with control_deps.wait_for([i]):
        written = digits.assign(digits.read_value() * 10 + i + 1)
      return control_deps.identity_after([written], total + i)

    total = control_flow.fori_loop(4, body, tf.constant(0))
    session = self.enter(lib.start())
    self.assertEqual((session.run(total), session.run(digits)), (6, 1234))

  def test_writes_are_told_from_reads(self, *mode):
    self.enter(lib.graph(*mode))
    read, written, earlier = (tf.Variable(1.0) for _ in range(3))
    earlier.assign_add(1.0)
    start = tf.no_op()
    control_flow.run_if(
      tf.placeholder(tf.bool, []), lambda: written.assign(read)
    )
    found = [
      len(variable_access.writers_since(start, v))
      for v in (read, written, earlier)
    ]
    self.assertEqual(found, [0, 1, 0])

  def test_handles_are_followed_into_branches_and_loops(self, *mode):
    self.enter(lib.graph(*mode))
    read = tf.Variable(1.0, name="read")
    written = tf.Variable(1.0, trainable=False, name="written")
    tf.Variable(1.0, name="unused")
    start = tf.no_op()
    tf.Variable(1.0, name="new")  # Its initializer is no write.

    def body(_, total):
      ran = control_flow.run_if(total < 9, lambda: written.assign_add(read))
      return control_deps.identity_after([ran], total + 1)

    total = control_flow.fori_loop(2, body, tf.constant(0.0))
    needed = variable_access.handles_needed_by([total])
    changed = variable_access.handles_written_since(start)
    self.assertEqual(
      [[x.name for x in each] for each in (needed, changed)],
      [["read:0", "written:0"], ["written:0"]],
    )
    (trainable,) = variable_access.trainable_variables(needed)
    self.assertIs(trainable, read)

  def test_a_value_depends_on_a_variable_and_its_shape_does_not(self, *mode):
    self.enter(lib.graph(*mode))
    used, unused = tf.Variable([1.0]), tf.Variable([2.0])
    y = used * tf.placeholder(tf.float32, [None])
    find = variable_access.find_source_variable
    self.assertIs(find(tf.argmax(y), [unused, used]), used)
    self.assertIsNone(find(tf.size(y), [unused, used]))
    self.assertIsNone(find(None, [used]))

  def test_staggered_updates_run_group_by_group(self, *mode):
    self.enter(lib.graph(*mode))
    # Each of the first three fills more than half of a group of 8 MiB.
    variables = [tf.Variable(tf.ones([n])) for n in [2**20 + 1] * 3 + [2]]
    self.assertEqual(ordering.group_large_tensors(variables), [[0], [1], [2]])
    start = ordering.mark_position()
    steps = [tf.sqrt(v * (i + 2.0) ** 2) for i, v in enumerate(variables)]
    writes = [v.assign_add(x) for v, x in zip(variables, steps)]
    ordering.stagger_updates(start, variables)
    writers = [variable_access.writers_since(start, v)[0] for v in variables]
    awaited = [traversal.ancestors([x.op]) for x in steps]
    self.assertEqual(
      [[i for i, op in enumerate(writers) if op in ops] for ops in awaited],
      [[], [0], [0, 1], []],
    )
    session = self.enter(lib.start())
    self.assertEqual([x[0] for x in session.run(writes)], [3, 4, 5, 6])

  def test_an_op_that_all_groups_need_makes_no_cycle(self, *mode):
    self.enter(lib.graph(*mode))
    variables = [tf.Variable(tf.fill([2**20 + 1], x)) for x in (1.0, 2.0)]
    start = ordering.mark_position()
    total = tf.add_n([tf.square(v) for v in variables])
    writes = [v.assign_add(total) for v in variables]
    ordering.stagger_updates(start, variables)
    session = self.enter(lib.start())
    self.assertEqual([x[0] for x in session.run(writes)], [6, 7])

  def test_the_functional_if_needs_resources_and_v2(self, *mode):
    graph = self.enter(lib.graph(*mode))
    count = tf.Variable(0)
    control_flow.run_if(tf.placeholder(tf.bool, []), lambda: count.assign(1))
    has_if = any(map(tf_graphs.is_if, graph.get_operations()))
    has_gpu = tf.config.experimental.list_physical_devices("GPU")
    self.assertEqual(has_if, all(mode) and not has_gpu)

  def test_a_second_copy_meets_the_same_variables(self, *mode):
    self.enter(lib.graph(*mode))
    shared, made = shared_variables.SharedVariables(), []
    for _ in range(2):
      with shared.building(), tf.variable_scope(None, "layer"):
        made.append([tf.get_variable("w", []), tf.Variable(1), tf.Variable(2)])
    self.assertEqual(*[list(map(id, each)) for each in made])
    self.assertLen(tf.global_variables(), 3)

  def test_a_hidden_cond_leaves_no_trace(self, *mode):
    self.enter(lib.graph(*mode))
    with tf.name_scope("cond"), graph_collections.hide_enclosing_cond(""):
      graph_collections.add_train_op(tf.no_op())
      self.assertEqual(tf.Variable(0, name="power").op.name, "power")
    self.assertEmpty(tf.get_collection(tf.GraphKeys.TRAIN_OP))

  def test_a_checked_scalar(self, *mode):
    self.enter(lib.graph(*mode))
    x = tf.placeholder(tf.int32)
    checked = assertions.ScalarRule(
      lambda v: v > 0, "x must be positive"
    ).enforce(x)
    session = self.enter(lib.start())
    self.assertEqual(session.run(checked, {x: 3}), 3)
    for bad in 0, [3]:
      with self.assertRaisesOpError("x must be positive"):
        session.run(checked, {x: bad})


class SingleModeTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.graph = self.enter(lib.graph())

  def test_a_variable_on_another_job_rules_the_functional_if_out(self):
    with tf.device("/job:ps"):
      tf.Variable(0)
    self.assertFalse(control_flow.can_use_functional_if())

  @lib.cpu_only("With a GPU, the `cond` is no functional `If`.")
  def test_the_branches_of_an_update_can_be_read(self):
    weight = tf.Variable(tf.ones([2, 2]))
    control_flow.run_if(
      tf.placeholder(tf.bool, []),
      lambda: lib.SGD(1.0).apply_gradients([(tf.ones([2, 2]), weight)]),
    )
    (if_op,) = filter(tf_graphs.is_if, self.graph.get_operations())
    updates = [
      any("ApplyGradientDescent" in op.type for op in branch.get_operations())
      for branch in tf_graphs.branch_graphs(if_op)
    ]
    self.assertEqual(updates, [True, False])

  def test_an_op_under_a_dependency_is_conditional(self):
    self.assertTrue(control_flow.is_unconditional())
    with control_deps.wait_for([None, tf.constant(1)]), tf.name_scope("inner"):
      self.assertFalse(control_flow.is_unconditional())
      self.assertEqual(name_scopes.current_scope(), "inner/")
      with control_flow.at_top_level():
        self.assertTrue(control_flow.is_unconditional())
        self.assertEqual(name_scopes.current_scope(), "")

  def test_tensors_that_fit_one_group_get_no_order(self):
    tensors = [tf.placeholder(tf.float32, [n]) for n in (2**20, 2**20, 1)]
    self.assertEmpty(ordering.group_large_tensors(tensors))
    tensors.append(tf.placeholder(tf.float32, [2**20]))
    built = ordering.build_in_groups(tensors, lambda i: tf.exp(tensors[i]))
    self.assertEqual(
      [x.op.inputs[0].op for x in built], [x.op for x in tensors]
    )
    self.assertEqual(
      [set(x.op.control_inputs) for x in built],
      [set(), set(), set(), {built[0].op, built[1].op}],
    )

  def test_a_large_fill_is_not_folded_into_a_constant(self):
    shape = tf.TensorShape([2**15])
    session = self.enter(tf.Session())

    def largest_constant(tensor):
      (graph, *_) = lib.trace(session, tensor).partition_graphs
      return max(
        tf.TensorShape(node.attr["value"].tensor.tensor_shape).num_elements()
        for node in graph.node
        if node.op == "Const"
      )

    filled = fills.full(shape, tf.float32, 0.5)
    self.assertEqual(largest_constant(tf.fill(shape, 0.5)), 2**15)
    self.assertLess(largest_constant(filled), 2)
    self.assertAllEqual(session.run(filled), [0.5] * 2**15)

  def test_initial_values_are_filled_only_if_uniform(self):
    initializers = [tf.constant_initializer(0.25), tf.ones_initializer()]
    with fills.fill_initial_values():
      variables = [
        tf.get_variable(f"v{i}", [2**15], initializer=x)
        for i, x in enumerate(initializers)
      ]
      variables.append(tf.Variable(tf.range(2.0**15)))
    needs_a_run = [
      any(
        op.type == "RandomUniform"
        for op in traversal.ancestors([v.initializer])
      )
      for v in variables
    ]
    self.assertEqual(needs_a_run, [True, True, False])
    values = self.enter(lib.start()).run(variables)
    self.assertEqual([x[7] for x in values], [0.25, 1, 7])

  def test_the_host_is_the_cpu_of_the_same_task(self):
    with tf.device("/job:worker/task:2/gpu:1"):
      self.assertTrue(placement.is_accelerator(placement.current_device()))
      with placement.on_host():
        host = placement.current_device()
      with placement.on_device("/cpu:1"):
        exact = placement.current_device()
      copies = placement.copy_to_host([tf.constant(3), tf.constant(0.5)])
    self.assertEqual(host, "/job:worker/task:2/device:CPU:0")
    self.assertEqual(exact, "/device:CPU:1")
    self.assertEqual({x.op for x in copies}, {copies[0].op})
    self.assertEqual(copies[0].device, host)

  def test_each_bias_gradient_gets_an_input_of_its_own(self):
    gradient = tf.constant([[1.0, 2.0], [3.0, 5.0]])
    sums = [tf.raw_ops.BiasAddGrad(out_backprop=gradient) for _ in range(2)]
    fusions.keep_bias_gradients_apart(x.op for x in sums)
    self.assertLen({x.op.inputs[0].op for x in sums} | {gradient.op}, 3)
    self.assertAllEqual(self.enter(lib.start()).run(sums), [[4, 7]] * 2)

  def test_a_relu_gradient_is_paired_with_its_batch_norm(self):
    x, ones = tf.placeholder(tf.float16, [2, 1, 1, 4]), tf.ones([4])
    (y, *_), (copy, *_) = (tf.nn.fused_batch_norm(x, ones, ones) for _ in "ab")
    activation = tf.nn.relu(y)
    (gradient,) = tf.gradients(activation, x)
    norm = gradient.op
    partners = fusions.find_fusion_partners([norm, activation.op])
    (relu,) = partners[norm]
    self.assertEqual((relu.type, partners[relu]), ("ReluGrad", [norm]))
    self.assertFalse(fusions.mixes_two_batch_norms(norm))
    tf_graphs.replace_input(relu, 1, tf.nn.relu(copy))
    self.assertTrue(fusions.mixes_two_batch_norms(norm))

  def test_only_a_fetch_behind_a_delayed_op_gets_a_sentinel(self):
    count = tf.Variable(0)
    delayed = tf.identity(tf.placeholder_with_default(2, []))
    cycle_guard.guard_ops([delayed.op])
    guarded, plain = (
      count.assign_add(x, read_value=False) for x in (delayed, 1)
    )
    session = self.enter(lib.start())
    self.graph.finalize()

    def runs_sentinel(op):
      nodes = lib.executed(lib.trace(session, op))
      return any("run_has_ended" in node.node_name for node in nodes)

    self.assertEqual([runs_sentinel(plain), runs_sentinel(guarded)], [0, 1])
    self.assertIsNone(session.run(guarded))
    self.assertEqual(session.run(count), 5)

  def test_a_gradient_path_that_leaves_a_function_is_found(self):
    found = []

    def inner(outer_value):
      for y in outer_value * 2, tf.stop_gradient(outer_value), weight * 2:
        found.append(
          variable_access.find_variable_outside_function([y], [weight])
        )

    def outer():
      value = weight * 3
      tf.function(lambda: inner(value), autograph=False)()

    with tf.Graph().as_default(), context.eager_mode():
      weight = tf.Variable(1.0)
      tf.function(outer, autograph=False)()
    self.assertEqual([x is weight for x in found], [True, False, False])


if __name__ == "__main__":
  tf.test.main()
