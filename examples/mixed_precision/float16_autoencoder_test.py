"""Tests the float16 autoencoder at small sizes."""

import importlib.util
import os
import subprocess
import sys
import unittest

import numpy as np
import tensorflow.compat.v1 as tf

from examples.mixed_precision import float16_autoencoder as example

_HAS_EXTRAS = all(map(importlib.util.find_spec, ("mlxtend", "matplotlib")))
_IS_OLD = tf.__version__.startswith(("1.15.", "2.15."))


class AutoencoderTest(tf.test.TestCase):
  def test_only_the_scaled_run_follows_float32(self):
    random = np.random.RandomState(0)
    patterns = np.float32(random.rand(4, 16) > 0.5)
    images = patterns[random.randint(4, size=32)]
    # The small weight stands in for a mean over millions of pixels.
    plain, unscaled, scaled = (
      example.train(images, patterns, *settings, updates=30, loss_weight=2**-15)
      for settings in example.RUNS.values()
    )
    self.assertLess(plain.errors[-1], plain.errors[0] / 5)
    self.assertAllClose(scaled.errors, plain.errors, rtol=0.01, atol=0)
    self.assertGreater(scaled.scales[-1], scaled.scales[0])
    self.assertGreater(unscaled.errors[-1], 5 * plain.errors[-1])
    self.assertGreater(unscaled.zero_fraction, 0.9)

  @unittest.skipIf(_IS_OLD, "float16 on the CPU takes minutes at this size.")
  @unittest.skipUnless(_HAS_EXTRAS, "Needs mlxtend's digits and matplotlib.")
  def test_the_script_prints_a_table_and_saves_a_plot(self):
    path = os.path.join(self.get_temp_dir(), "plot.png")
    printed = subprocess.check_output(
      [sys.executable, "-m", example.__name__, "--updates=1", f"--plot={path}"],
      text=True,
    )
    for label in example.RUNS:
      self.assertRegex(printed, rf"\| {label} \| 0\.\d+ \|")
    with open(path, "rb") as file:
      self.assertEqual(file.read(4), b"\x89PNG")


if __name__ == "__main__":
  tf.test.main()
