"""`global_step` rises by 1 per update, whatever else moves it."""

from unittest import mock

from absl.testing import parameterized
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from .._src.accumulation import apply
from .._src.graph import control_flow
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer


def _maybe():
  return tf.placeholder_with_default(True, [])


# What an inner optimizer may do with the step.
STEP_USES = {
  "adds": lambda step: step.assign_add(1),
  "ignores": lambda step: tf.no_op(),
  "reads": lambda step: tf.cast(step, tf.float32),
  "reads_in_cond": lambda step: tf.cond(
    _maybe(), lambda: step + 1, lambda: step + 2
  ),
  "assigns": lambda step: step.assign(step + 1),
  "adds_in_cond": lambda step: tf.cond(
    _maybe(), lambda: step.assign_add(1) + 0, lambda: step + 0
  ),
  "adds_in_idle_cond": lambda step: tf.cond(
    ~_maybe(), lambda: step.assign_add(1) + 0, lambda: step + 0
  ),
  "adds_in_nested_conds": lambda step: tf.cond(
    _maybe(), lambda: STEP_USES["adds_in_cond"](step), lambda: step + 0
  ),
  "adds_in_function": lambda step: tf.function(lambda: step.assign_add(1))(),
  "adds_in_our_cond": lambda step: control_flow.run_if(
    _maybe(), lambda: step.assign_add(1)
  ),
  "adds_two": lambda step: step.assign_add(2),
  "adds_twice": lambda step: [step.assign_add(1), step.assign_add(1)],
  "drops_its_add": lambda step: [step.assign_add(1), tf.no_op()][1],
}


class Inner(lib.SGD):
  """SGD with one of `STEP_USES`, and a rival that raises the step meanwhile."""

  def __init__(self, step_use, rival=None):
    super().__init__(1.0)
    self._step_use, self._rival = STEP_USES[step_use], rival

  def apply_gradients(self, grads_and_vars, global_step=None, name=None):
    waits = [tf.py_func(self._rival, [], [])] if self._rival else []
    with tf.control_dependencies(waits):
      with tf.control_dependencies([super().apply_gradients(grads_and_vars)]):
        return tf.group(self._step_use(global_step))


class StepCountTest(lib.TestCase):
  @parameterized.parameters(
    (step_use, mode[1:])
    for step_use in STEP_USES
    for mode in lib.MAIN_MODES
    if mode[1] or "function" not in step_use  # It takes no reference variable.
  )
  def test_one_per_update(self, step_use, mode):
    with lib.graph(*mode):
      r = lib.Rig(AccumulatingOptimizer(Inner(step_use), 2))
      with lib.start() as session:
        self.assertEqual(r.run(session, 1, 3, 5, 7)[-1], -8)
        self.assertEqual(session.run(r.step), 2)

  @parameterized.parameters(
    (step_use, mode[1:], steps)
    for step_use in ("adds", "ignores", "reads", "reads_in_cond")
    for mode in lib.MAIN_MODES
    for steps in (1, 2)
  )
  def test_a_rivals_steps_are_kept(self, step_use, mode, steps):
    def rival():
      session.run(add_ten)

    with lib.graph(*mode):
      r = lib.Rig(AccumulatingOptimizer(Inner(step_use, rival), steps))
      add_ten = r.step.assign_add(10)
      with lib.start(
        session_inter_op_thread_pool=[{"num_threads": 4}]
      ) as session:
        r.run(session, *[1] * 2 * steps)
        self.assertEqual(session.run(r.step), 22)

  @parameterized.parameters(
    (step_use, v2)
    for step_use in (
      "adds",
      "ignores",
      "assigns",
      "adds_in_nested_conds",
      "reads_in_cond",
    )
    for v2 in (False, True)
  )
  def test_as_on_servers_inside_another_wrappers_cond(self, step_use, v2):
    with lib.graph(True, v2):
      step = tf.train.get_or_create_global_step()
      count = tf.cond(
        _maybe(),
        lambda: apply.update_and_count(
          lambda: tf.group(STEP_USES[step_use](step)), step, on_servers=True
        ),
        tf.no_op,
      )
      with lib.start() as session:
        for _ in range(3):
          session.run(count)
        self.assertEqual(session.run(step), 3)

  @parameterized.parameters(
    (step_use, traced)
    for step_use in [*STEP_USES, "python"]
    for traced in (False, True)
  )
  def test_eagerly_and_in_a_function(self, step_use, traced):
    def in_python(step):
      return tf.py_function(lambda: step.assign_add(1), [], tf.int64)

    with context.eager_mode(), mock.patch.dict(STEP_USES, python=in_python):
      w, step = tf.Variable(0.0), tf.Variable(0, dtype=tf.int64)
      opt = AccumulatingOptimizer(Inner(step_use), 2)

      def train(g):
        opt.minimize(lambda: w * g, step, [w])

      run = tf.function(train, autograph=False) if traced else train
      for g in 1.0, 3.0, 5.0, 7.0:
        run(tf.constant(g))
      self.assertEqual((w.numpy(), step.numpy()), (-8, 2))


if __name__ == "__main__":
  tf.test.main()
