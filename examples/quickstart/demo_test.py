"""Tests the demo with fewer epochs."""

import contextlib
import io
import re
from unittest import mock

from absl.testing import absltest, flagsaver
import tensorflow.compat.v1 as tf

from examples.quickstart import demo
import tf_headroom as hr


class DemoTest(absltest.TestCase):
  @flagsaver.flagsaver(epochs=10)
  def test_both_runs_learn_and_agree(self):
    with contextlib.redirect_stdout(io.StringIO()) as output:
      demo.main([])
    text = output.getvalue()
    whole, micro = map(float, re.findall(r"accuracy ([\d.]+)%", text))
    self.assertGreater(min(whole, micro), 90)
    self.assertIn("160 updates, 0 skipped", text)

  @flagsaver.flagsaver(epochs=1)
  def test_the_demo_fails_if_the_short_last_batch_is_not_flushed(self):
    with mock.patch.object(
      hr.AccumulatingOptimizer, "flush", lambda _: tf.no_op()
    ):
      with self.assertRaisesRegex(SystemExit, "disagree"):
        demo.main([])


if __name__ == "__main__":
  absltest.main()
