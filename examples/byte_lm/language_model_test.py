"""Tests the byte-level language model at small sizes."""

import os
import re
import signal
import subprocess
import sys
import tempfile

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # For bfloat16.

import numpy as np
import tensorflow.compat.v1 as tf

from examples.byte_lm import language_model
from examples.shared import recipe_testlib

LINES = [f"{n} and {n * n} make {n + n * n}." for n in range(40)]
SMALL = dict(width=32, layers=1, max_length=48, accumulate=3, updates=26)


def _parse_held_out_loss(output):
  return float(re.search(r"Held-out loss: (\S+)", output).group(1))


class LanguageModelTest(tf.test.TestCase):
  @classmethod
  def setUpClass(cls):
    super().setUpClass()
    cls.folder = tempfile.TemporaryDirectory()
    cls.text = cls.write("clean.txt", "\n".join(LINES).encode())
    cls.output = cls.run_example("plain")

  @classmethod
  def tearDownClass(cls):
    cls.folder.cleanup()
    super().tearDownClass()

  @classmethod
  def path(cls, name):
    return os.path.join(cls.folder.name, name)

  @classmethod
  def write(cls, name, data):
    with open(cls.path(name), "wb") as file:
      file.write(data)
    return cls.path(name)

  @classmethod
  def run_example(cls, name, **flags):
    flags = {**SMALL, "text": cls.text, "output_dir": cls.path(name), **flags}
    return recipe_testlib.run(language_model, **flags)

  def test_learns_and_reports(self):
    self.assertLess(_parse_held_out_loss(self.output), np.log(256) - 1)
    self.assertRegex(self.output, r"Tokens per second: [1-9]")
    self.assertRegex(self.output, r"Peak memory: 0\.[1-9] MiB\n")
    self.assertContainsSubset(
      ["micro_batch_loss", "held_out_loss", "AccumulatingOptimizer/updates"],
      recipe_testlib.read_summary_tags(self.path("plain")),
    )

  def test_resumes_exactly_after_sigint_in_mid_window(self):
    # Interrupt before the first update. `CheckpointSaverHook` would not save
    # here, because the global step has not changed.
    output = self.run_example("resumed", interrupt_after=2)
    self.assertIn("Saved at update 0, micro-batch 2.", output)
    messy = "\r\n\r\n".join(LINES).encode("utf-8-sig")
    output = self.run_example("resumed", text=self.write("messy.txt", messy))
    self.assertIn("Resuming at update 0, micro-batch 2.", output)
    expected = recipe_testlib.read_checkpoint(self.path("plain"))
    for name, value in recipe_testlib.read_checkpoint(
      self.path("resumed")
    ).items():
      self.assertAllEqual(value, expected[name], name)

  def test_command_saves_and_exits_on_sigint(self):
    flags = dict(SMALL, updates=10**6, output_dir=self.path("command"))
    process = subprocess.Popen(
      [sys.executable, "-m", language_model.__name__, "--nopacked"]
      + [f"--{name}={value}" for name, value in flags.items()],
      stdout=subprocess.PIPE,
      stderr=subprocess.STDOUT,
      universal_newlines=True,
    )
    self.addCleanup(process.kill)
    for line in process.stdout:
      if re.search(r"\| [1-9]\d*/1000000 ", line):  # The progress bar.
        break
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=120)[0]
    self.assertEqual(process.returncode, 130, output)
    saved = recipe_testlib.read_checkpoint(self.path("command"))["global_step"]
    self.assertGreater(saved, 0)
    self.assertIn(f"Saved at update {saved},", output)

  def test_compiled_and_recomputed_model_learns_the_same(self):
    output = self.run_example(
      "compiled", compile=True, recompute=True, log_peak_memory_stats=True
    )
    self.assertIn("not counting XLA's buffers", output)  # So XLA ran.
    self.assertIn("peak on /job:localhost", output)
    self.assertNear(
      _parse_held_out_loss(output), _parse_held_out_loss(self.output), 1e-3
    )

  def test_half_precision_learns_nearly_the_same_or_is_refused(self):
    plain = recipe_testlib.read_checkpoint(self.path("plain"))[
      "model/logits/kernel"
    ]
    for precision in "float16", "bfloat16":
      if tf.__version__.startswith("1."):
        with self.assertRaisesRegex(
          SystemExit, f"--precision={precision}.*2.15"
        ):
          self.run_example(precision, precision=precision)
        continue
      output = self.run_example(precision, precision=precision)
      self.assertNear(
        _parse_held_out_loss(output), _parse_held_out_loss(self.output), 0.05
      )
      saved = recipe_testlib.read_checkpoint(self.path(precision))
      self.assertGreater(abs(saved["model/logits/kernel"] - plain).max(), 1e-5)

  def test_unusable_input_is_reported_with_its_cause(self):
    for flags, message in [
      (dict(text=self.write("empty.txt", b"")), "empty.txt is empty"),
      (dict(text=self.write("old.txt", b"caf\xe9\n")), "not utf-8 text"),
      (dict(text=self.write("other.txt", b"a\nb\n")), "another --text"),
      (dict(packed=False), r"another --packed \(True, not False\)"),
      (dict(output_dir=self.text), "Cannot use --output_dir"),
    ]:
      with self.assertRaisesRegex(SystemExit, message):
        self.run_example("plain", **flags)


if __name__ == "__main__":
  tf.test.main()
