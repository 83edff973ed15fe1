"""`finiteness.examine` against NumPy."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..testing import training_testlib as lib
from . import finiteness

# More of one shape than a group holds, scalars, empty and large ones, mixed up.
KINDS = [((2, 3), "float32")] * 70 + [((2, 3), "float64"), ((5000,), "float32")]
KINDS += [((), "float32"), ((0,), "float32"), ((2, 3), "float16")] * 2


class FaultsTest(lib.TestCase):
  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_it_names_exactly_the_gradients_that_are_not_finite(self, *mode):
    random = np.random.RandomState(0)
    kinds = [KINDS[i] for i in random.permutation(len(KINDS))]
    with lib.graph(*mode):
      feeds = [tf.placeholder(dtype, shape) for shape, dtype in kinds]
      rows = tf.placeholder(tf.float32, [None, 3])
      found = finiteness.compute_stats(
        [*feeds, tf.IndexedSlices(rows, [0, 0])]
      ).faults
      with lib.start() as session:
        for trial in range(40):
          arrays = [
            np.array(random.uniform(0.5, 1, shape), dtype)
            for shape, dtype in [*kinds, ((2, 3), "float32")]
          ]
          for array in arrays:
            if trial % 2:  # Finite, but their sums are not.
              array *= np.finfo(array.dtype).max
            if array.size and trial > 3 and random.rand() < 0.08:
              spot = random.randint(array.size)
              array.flat[spot] = random.choice([np.nan, np.inf, -np.inf])
          self.assertAllEqual(
            session.run(found, dict(zip([*feeds, rows], arrays))),
            [not np.isfinite(array).all() for array in arrays],
          )


if __name__ == "__main__":
  tf.test.main()
