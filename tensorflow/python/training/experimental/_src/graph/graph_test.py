"""Control flow, and what is read from a graph, in every graph mode."""

from absl.testing import parameterized
import tensorflow.compat.v1 as tf

from ..testing import training_testlib as lib
from . import (
  assertions,
  control_deps,
  control_flow,
  graph_collections,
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

  def test_ancestors_follow_control_edges(self, *mode):
    self.enter(lib.graph(*mode))
    a, b, other = (tf.placeholder(tf.float32) for _ in range(3))
    c = control_deps.identity_after([b, None], a)
    self.assertEqual(traversal.ancestors([c.op]), {a.op, b.op, c.op})
    self.assertEqual(traversal.ancestors([other.op]), {other.op})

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


if __name__ == "__main__":
  tf.test.main()
