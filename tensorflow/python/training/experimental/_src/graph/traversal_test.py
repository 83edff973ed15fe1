"""The searches, the tables of op types and tensor sizes, on tiny graphs."""

import itertools

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..testing import training_testlib as lib
from . import op_types, tensor_sizes, traversal

DIAMOND = {"a": "bc", "b": "d", "c": "d", "d": "", "e": "a"}


def random_edges(seed, acyclic):
  """A random graph as lists of neighbors, and its matrix of reachability."""
  random = np.random.RandomState(seed)
  matrix = random.uniform(size=(9, 9)) < 0.18
  if acyclic:
    order = random.permutation(9)
    matrix = np.triu(matrix, 1)[order][:, order]
  closure = np.linalg.matrix_power(matrix + np.eye(9), 9) > 0
  return [np.flatnonzero(row).tolist() for row in matrix], closure


class SearchTest(parameterized.TestCase):
  def test_a_walk_is_breadth_first(self):
    self.assertEqual("".join(traversal.walk("a", DIAMOND.get)), "abcd")

  def test_a_walk_finds_the_transitive_closure(self):
    for seed in range(30):
      edges, closure = random_edges(seed, acyclic=False)
      self.assertCountEqual(
        traversal.walk([0, 1, 0], edges.__getitem__),
        np.flatnonzero(closure[0] | closure[1]),
      )

  def test_a_walk_is_lazy(self):
    endless = traversal.walk([0], lambda n: [n + 1])
    self.assertEqual(list(itertools.islice(endless, 3)), [0, 1, 2])

  def test_a_key_tells_unhashable_nodes_apart(self):
    first, second = [], []
    root = [first, second, first]
    self.assertLen(list(traversal.walk([root], iter, key=id)), 3)

  def test_postorder_puts_neighbors_first(self):
    for seed in range(30):
      edges, _ = random_edges(seed, acyclic=True)
      order = traversal.postorder(range(9), edges.__getitem__)
      self.assertCountEqual(order, range(9))
      for node, neighbors in enumerate(edges):
        self.assertContainsSubset(neighbors, order[: order.index(node)])

  def test_postorder_ends_on_a_cycle(self):
    order = traversal.postorder([0], lambda n: [(n + 1) % 3])
    self.assertEqual(order, [2, 1, 0])

  def test_no_search_recurses(self):
    def next_node(n):
      return [n + 1] if n < 50_000 else []

    self.assertLen(traversal.postorder([0], next_node), 50_001)
    self.assertLen(list(traversal.walk([0], next_node)), 50_001)

  def test_reversed_edges(self):
    sources = traversal.reverse_edges(DIAMOND, DIAMOND.get)
    self.assertEqual([sources[x] for x in "dae"], [["b", "c"], ["e"], []])

  def test_a_node_belongs_to_the_first_group_that_reaches_it(self):
    self.assertEqual(
      traversal.first_reached_by(["b", "", "ed"], DIAMOND.get),
      dict(b=0, d=0, e=2, a=2, c=2),
    )


class OpSearchTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.graph = self.enter(lib.graph())
    self.x = tf.placeholder(tf.float32, [3], "x")
    self.gate = tf.no_op("gate")
    with tf.control_dependencies([self.gate]):
      self.y = tf.exp(self.x, "y")
    self.index = tf.raw_ops.Rank(input=self.y, name="index")
    self.z = tf.cast(self.index, tf.float32, "z")
    self.other = tf.negative(self.x, "other")

  def assertOps(self, ops, names):
    self.assertCountEqual([op.name for op in ops], names.split())

  def test_neighbors_include_control_edges(self):
    self.assertOps(traversal.parents(self.y.op), "x gate")
    self.assertOps(traversal.children(self.gate), "y")
    self.assertOps(traversal.children(self.x.op), "y other")

  def test_ancestors(self):
    self.assertOps(traversal.ancestors([self.z.op]), "x gate y index z")

  def test_descendants_stay_among_the_given_ops(self):
    every = set(self.graph.get_operations())
    self.assertOps(traversal.descendants([self.gate], every), "gate y index z")
    self.assertOps(
      traversal.descendants([self.gate], every - {self.index.op}), "gate y"
    )

  def test_floats_do_not_flow_through_integers(self):
    self.assertOps(traversal.float_descendants([self.x]), "y index other")
    self.assertOps(
      traversal.float_descendants([self.x], lambda op: op.type != "Exp"),
      "other",
    )

  def test_ops_since_a_mark(self):
    self.assertOps(traversal.ops_created_since(self.index.op), "z other")

  def test_the_order_is_mended_for_a_younger_input(self):
    self.y.op._update_input(0, self.other)
    order = traversal.topological_order(set(self.graph.get_operations()))
    self.assertEqual(
      [op.name for op in order], "x gate other y index z".split()
    )
    depths = traversal.depths(order)
    self.assertEqual([depths[op] for op in order], [1, 1, 2, 3, 4, 5])

  def test_a_v1_loop_is_ordered_without_its_back_edge(self):
    with lib.control_flow(False):
      tf.while_loop(lambda x: x[0] < 9, tf.exp, [self.x])
    order = traversal.topological_order(set(self.graph.get_operations()))
    late = [
      (parent.type, op.type)
      for i, op in enumerate(order)
      for parent in traversal.parents(op)
      if parent not in order[:i]
    ]
    self.assertEqual(late, [("NextIteration", "Merge")])

  def test_identities_are_skipped(self):
    wrapped = tf.identity(tf.identity(self.y))
    self.assertIs(traversal.skip_identities(wrapped), self.y)

  def test_a_search_leaves_a_branch_by_its_captures(self):
    inner = []

    def branch():
      inner.append(tf.sin(self.y))
      return inner[0]

    tf.cond(tf.placeholder(tf.bool, []), branch, lambda: self.other)
    (capture,) = inner[0].op.inputs
    self.assertIs(traversal.captured_tensor(capture), self.y)
    self.assertIsNone(traversal.captured_tensor(self.x))
    within = traversal.ancestors([inner[0].op])
    across = traversal.ancestors_across_captures([inner[0].op])
    self.assertEqual(within, {inner[0].op, capture.op})
    self.assertOps(across - within, "x gate y")

  def test_nodes_of_nested_functions_are_listed_once(self):
    flag = tf.placeholder(tf.bool, [])
    sine = tf.function(lambda x: tf.sin(x), autograph=False)
    tf.cond(flag, lambda: sine(sine(self.x)), lambda: tf.cos(self.x))
    graph_def = self.graph.as_graph_def()
    functions = {f.signature.name: f for f in graph_def.library.function}
    (node,) = [n for n in graph_def.node if n.op in op_types.IF]
    self.assertLen(traversal.called_function_names(node), 2)
    types = [n.op for n in traversal.nodes_with_callees([node], functions)]
    self.assertEqual(
      (types[0], types.count("Sin"), types.count("Cos")), (node.op, 1, 1)
    )


class OpTypesTest(lib.TestCase):
  def test_every_listed_type_is_an_op_of_tensorflow(self):
    tables = (x for name, x in vars(op_types).items() if name[0] != "_")
    listed = set().union(*(x for x in tables if isinstance(x, frozenset)))
    self.assertGreater(len(listed), 80)
    # The runtime adds these itself, or an older version lacks them.
    internal = {"HostConst", "StatelessCase", "XlaLaunch", "XlaLaunchV2"}
    internal |= {"CheckNumericsV2", "RngReadAndSkip"}
    unknown = listed - set(vars(tf.raw_ops)) - internal
    self.assertEmpty([name for name in unknown if not name.startswith("_")])

  def test_a_view_keeps_the_values_of_its_input(self):
    self.enter(lib.graph())
    x = tf.constant([[1.0, 2.0]])
    views = [
      tf.ensure_shape(x, [1, 2]),
      tf.expand_dims(x, 0),
      tf.identity(x),
      tf.raw_ops.PreventGradient(input=x),
      tf.reshape(x, [2]),
      tf.squeeze(x),
      tf.stop_gradient(x),
    ]
    types = {view.op.type for view in views}
    self.assertEqual(types, op_types.VIEW - {"RefIdentity"})
    for value in self.enter(lib.start()).run(views):
      self.assertEqual(value.ravel().tolist(), [1, 2])

  def test_random_ops_as_tensorflow_builds_them(self):
    graph = self.enter(lib.graph())
    logits, labels = tf.ones([2, 3]), tf.ones([2, 1], tf.int64)
    # The builder, and whether it draws floats, and can be made stateless.
    for build, is_float, has_stateless_form in [
      (lambda: tf.random.uniform([2]), True, True),
      (lambda: tf.random.normal([2]), True, True),
      (lambda: tf.random.truncated_normal([2]), True, True),
      (lambda: tf.random.stateless_normal([2], [1, 2]), True, False),
      (lambda: tf.random.uniform([2], 0, 9, tf.int32), False, True),
      (lambda: tf.random.shuffle(logits), False, True),
      (lambda: tf.random.categorical(logits, 1), False, True),
      (lambda: tf.random.gamma([2], 1.0), False, False),
      (lambda: tf.random.poisson(1.0, [2]), False, False),
      (
        lambda: tf.random.uniform_candidate_sampler(labels, 1, 2, True, 9),
        False,
        False,
      ),
    ]:
      count = len(graph.get_operations())
      build()
      types = [op.type for op in graph.get_operations()[count:]]
      (kind,) = filter(op_types.is_random, types)
      self.assertEqual(op_types.is_random_float(kind), is_float, kind)
      self.assertEqual(
        kind in op_types.HAS_STATELESS_FORM, has_stateless_form, kind
      )

  @parameterized.parameters(
    (op_types.is_random, "StatefulUniform", "StatefulPartitionedCall"),
    (op_types.is_random, "RandomGamma", "RandomGammaGrad"),
    (op_types.is_pure_arithmetic, "Conv2D", "PartitionedCall"),
    (op_types.is_pure_arithmetic, "MaxPool", "FractionalMaxPool"),
    (op_types.is_pure_arithmetic, "AddV2", "InplaceAdd"),
    (op_types.is_pure_arithmetic, "Sum", "HorovodAllreduce"),
    (op_types.takes_variable_handle, "RngSkip", "LookupTableInsertV2"),
    (op_types.consumes_input, "IteratorGetNext", "Placeholder"),
    (op_types.waits_for_other_replicas, "CollectiveReduceV2", "AddN"),
    (op_types.is_mutable_table, "MutableDenseHashTableV2", "HashTableV2"),
    (op_types.stores_in_tensor_list, "TensorArrayWriteV3", "TensorListStack"),
    (op_types.joins_tensor_list, "TensorListConcatV2", "TensorListSetItem"),
    (op_types.may_overwrite_input, "Relu", "BatchMatMulV2"),
    (op_types.may_alias_without_writing, "StridedSlice", "Relu"),
    (op_types.is_matmul_or_convolution, "DepthwiseConv2dNative", "Mul"),
    (op_types.is_softmax_loss, "LogSoftmax", "Softmax"),
  )
  def test_a_family_and_its_near_miss(self, is_member, member, outsider):
    self.assertTrue(is_member(member))
    self.assertFalse(is_member(outsider))


class TensorSizesTest(parameterized.TestCase):
  @parameterized.parameters("bool", "float16", "int32", "float64", "complex64")
  def test_the_bytes_are_numpys(self, name):
    size = tensor_sizes.static_bytes(tf.TensorShape([3, 5]), tf.as_dtype(name))
    self.assertEqual(size, np.zeros([3, 5], name).nbytes)

  @parameterized.parameters(
    ([None, 5], tf.float32),
    (None, tf.float32),
    ([], tf.resource),
    ([], tf.variant),
  )
  def test_an_unknown_size_and_a_pointer_are_zero(self, dims, dtype):
    self.assertEqual(tensor_sizes.static_bytes(tf.TensorShape(dims), dtype), 0)

  def test_large_begins_at_64_kib(self):
    self.assertEqual(
      [
        tensor_sizes.is_large(tf.TensorShape([n]), tf.float32)
        for n in (16383, 16384, None)
      ],
      [False, True, False],
    )


if __name__ == "__main__":
  tf.test.main()
