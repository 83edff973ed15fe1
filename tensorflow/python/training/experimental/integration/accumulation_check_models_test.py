"""`check_accumulation` in a v1 graph, and against real accumulation."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .._src.testing import exactness_testlib as models
from .._src.testing import training_testlib as lib


def true_error(session, loss, pairs, sample, keywords):
  """Returns the error of accumulating two parts, at random weights.

  Without a `weight`, the least error of the likely ones is returned.
  """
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
  parts = [0, 2, 1], [4, 3, 5, 6, 7]
  (whole, _), (a, weight_a), (b, weight_b) = (
    session.run(fetches, {x: array[rows] for x, array in sample.items()})
    for rows in (range(8), *parts)
  )
  candidates = [(weight_a, weight_b)]
  if not keywords:
    tokens = np.array(models.LENGTHS)
    candidates = [list(map(len, parts)), [tokens[x].sum() for x in parts]]
  errors = []
  for weight_a, weight_b in candidates:
    divisor = 1 if keywords.get("reduction") == "sum" else weight_a + weight_b
    errors.append(np.abs((weight_a * a + weight_b * b) / divisor - whole).max())
  return min(errors) / np.abs(whole).max()


class ModelsTest(models.TestCase):
  @parameterized.named_parameters(models.CASES)
  def test_a_model(self, case):
    self.enter(lib.graph(resource=False, v2=False))
    built = models.build(case.model, case.size, case.lengths)
    session = self.enter(models.start())
    self.assert_verdict(case, session, *built)
    if case.exact is None or case.is_random:
      return
    if case.size is not None:  # The parts need a graph that takes any size.
      self.enter(lib.graph())
      built = models.build(case.model, None, case.lengths)
      session = self.enter(models.start())
    self.assertEqual(true_error(session, *built) < 1e-3, case.exact)


if __name__ == "__main__":
  tf.test.main()
