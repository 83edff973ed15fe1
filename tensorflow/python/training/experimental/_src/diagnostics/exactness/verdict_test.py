"""The verdict on models whose answer is known.

`integration/accumulation_check_models_test.py` repeats this with reference
variables and v1 control flow, and compares the labels with real accumulation.
"""

from absl.testing import parameterized
import tensorflow.compat.v1 as tf

from ...testing import exactness_testlib as models
from ...testing import training_testlib as lib


class VerdictTest(models.TestCase):
  @parameterized.named_parameters(models.CASES)
  def test_a_model(self, case):
    with lib.graph():
      built = models.build(case.model, case.size, case.lengths)
      with models.start() as session:
        self.assert_verdict(case, session, *built)


if __name__ == "__main__":
  tf.test.main()
