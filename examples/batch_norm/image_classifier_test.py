"""Tests the image classifier at small sizes."""

import os
import re

import numpy as np
import tensorflow.compat.v1 as tf

from examples.batch_norm import image_classifier
from examples.shared import recipe_testlib


class ImageClassifierTest(tf.test.TestCase):
  def test_compares_the_layers_and_resumes_after_sigint(self):
    root = self.create_tempdir().full_path
    flags = dict(output_dir=root, updates=4, accumulate=3, micro_batch=8)
    # The first two runs take 4 and 12 micro-batches, so the interrupt comes
    # after 5 micro-batches of the third run.
    output = recipe_testlib.run(image_classifier, interrupt_after=21, **flags)
    self.assertIn("Saved at update 1, micro-batch 2.", output)
    output = recipe_testlib.run(image_classifier, **flags)
    self.assertIn("Resuming at update 1, micro-batch 2.", output)

    scores = dict(re.findall(r"\| (\w+) \| [\d x]+ \| ([\d.]+)% \|", output))
    self.assertEqual(
      list(scores),
      ["pretrained", "large_stock", "small_stock", "small_headroom"],
    )
    for name, score in scores.items():
      self.assertGreater(float(score), 60, name)  # Chance is 10.

    # Moving statistics do not affect training. So the interrupted run, with
    # `hr.batch_normalization`, must end on the same weights as the
    # uninterrupted run with the stock layer.
    start, stock, headroom = (
      recipe_testlib.read_checkpoint(os.path.join(root, name))
      for name in ("pretrained", "small_stock", "small_headroom")
    )
    self.assertEqual(headroom["global_step"], start["global_step"] + 4)
    for name in start:
      self.assertGreater(np.abs(headroom[name] - start[name]).max(), 1e-4, name)
      if "moving_" in name:
        self.assertGreater(
          np.abs(headroom[name] - stock[name]).max(), 1e-3, name
        )
      else:
        self.assertAllClose(headroom[name], stock[name], 1e-4, 1e-5, msg=name)
    self.assertContainsSubset(
      ["micro_batch_loss", "test_accuracy"],
      recipe_testlib.read_summary_tags(os.path.join(root, "small_headroom")),
    )


if __name__ == "__main__":
  tf.test.main()
