"""Tests the Keras example at small sizes."""

import re
import unittest

import tensorflow as tf

from examples.shared import recipe_testlib

RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))


@unittest.skipIf(RELEASE < (2, 15), "hr.keras needs Keras 2.15 or later.")
class KerasClassifierTest(tf.test.TestCase):
  def test_recomputation_matches_plain_fit_and_trains(self):
    from examples.keras_recomputation import keras_classifier

    output = recipe_testlib.run(
      keras_classifier, side=32, images=32, batch_size=32, epochs=1
    )
    movement, difference = re.search(
      r"up to (\S+), .* at most (\S+)\.", output
    ).groups()
    self.assertGreater(float(movement), 0.1)
    self.assertLess(float(difference), 1e-5)
    self.assertIn("Held-out accuracy", output)


if __name__ == "__main__":
  tf.test.main()
