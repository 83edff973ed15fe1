"""`check_accumulation` in a v1 graph, and against real accumulation."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .._src.testing import exactness_testlib as models
from .._src.testing import training_testlib as lib


def true_error(session, loss, pairs, sample, keywords):
  """Returns the error of accumulating two halves, at random weights."""
  del loss
  flat = tf.concat(
    [tf.reshape(tf.convert_to_tensor(g), [-1]) for g, _ in pairs], 0
  )
  fetches = flat, keywords.get("weight", tf.constant(1.0))
  weights = {
    v.initializer.inputs[1]: np.random.RandomState(0).randn(*v.shape.as_list())
    / 2
    for _, v in pairs
  }
  initializers = [v.initializer for _, v in pairs]
  session.run([tf.tables_initializer(), initializers], weights)
  (whole, _), (a, weight_a), (b, weight_b) = (
    session.run(fetches, {x: array[rows] for x, array in sample.items()})
    for rows in ([0, 2, 3, 4, 1, 5, 6, 7], [0, 2, 1, 4], [3, 5, 6, 7])
  )
  divisor = 1 if keywords.get("reduction") == "sum" else weight_a + weight_b
  accumulated = (weight_a * a + weight_b * b) / divisor
  return np.abs(accumulated - whole).max() / np.abs(whole).max()


class ModelsTest(models.TestCase):
  @parameterized.named_parameters(models.CASES)
  def test_a_model(self, case):
    self.enter(lib.graph(resource=False, v2=False))
    built = models.build(case.model, case.size, case.lengths)
    session = self.enter(models.start())
    self.assert_verdict(case, session, *built)
    if case.exact is None or case.is_random:
      return
    if case.size is not None:  # The halves need a graph that takes any size.
      self.enter(lib.graph())
      built = models.build(case.model, None, case.lengths)
      session = self.enter(models.start())
    self.assertEqual(true_error(session, *built) < 1e-3, case.exact)


if __name__ == "__main__":
  tf.test.main()
