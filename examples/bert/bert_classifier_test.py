"""Tests the BERT classifier on a tiny model with random weights."""

import contextlib
import functools
import io
import os
import pathlib
import re
import signal
import subprocess
import sys
import tempfile
from unittest import mock

from absl.testing import flagsaver
import huggingface_hub
import numpy as np
import tensorflow.compat.v1 as tf

from examples.bert import bert_classifier, bert_testlib
from examples.shared import recipe_testlib, training_loop

ROWS = [
  f"{'the ' * (n % 3)}film {n} is {word},{label}"
  for n in range(30)
  for word, label in [("good", "fresh"), ("bad", "rotten")]
]
SMALL = dict(
  check="",
  batch_size=8,
  micro_batch_size=3,  # So a batch is 3 + 3 + 2.
  max_length=8,
  updates=30,
  held_out=12,
  learning_rate=0.02,
)
# Runs the example, and exceeds its memory cap partway through the second batch.
EXCEED_THE_CAP = """
import runpy, sys, time, tensorflow, tqdm
from examples.shared import memory_cap
cap, shown = int(memory_cap.peak_mib()) + 600, []
def show(*args, **kwargs):
  shown.append(None)
  if len(shown) == 5:
    len(b"x" * (cap << 20))
    time.sleep(600)
tqdm.tqdm.set_postfix = show
sys.argv.append(f"--memory_cap={cap}")
runpy.run_module("examples.bert.bert_classifier", run_name="__main__")
"""


class BertClassifierTest(tf.test.TestCase):
  @classmethod
  def setUpClass(cls):
    super().setUpClass()
    cls.folder = tempfile.TemporaryDirectory()
    cls.weights = bert_testlib.make_random_weights(layers=1)
    cls.model = cls.write_model()
    cls.data = cls.write("data.csv", "\n".join(["text,label", *ROWS]).encode())
    cls.output = cls.run_example("plain")

  @classmethod
  def tearDownClass(cls):
    cls.folder.cleanup()
    super().tearDownClass()

  @classmethod
  def path(cls, *names):
    return os.path.join(cls.folder.name, *names)

  @classmethod
  def write(cls, name, data):
    pathlib.Path(cls.path(name)).write_bytes(data)
    return cls.path(name)

  @classmethod
  def write_model(cls, changes=(), **config):
    """Writes a model with changed weights. A value of None omits a weight."""
    weights = {**cls.weights, **dict(changes)}
    return bert_testlib.write_model(
      tempfile.mkdtemp(dir=cls.path()),
      {name: value for name, value in weights.items() if value is not None},
      **{"num_hidden_layers": 1, **config},
    )

  @classmethod
  def flags(cls, name, **flags):
    paths = dict(model=cls.model, data=cls.data, output_dir=cls.path(name))
    return {**SMALL, **paths, **flags}

  @classmethod
  def run_example(cls, name, **flags):
    return recipe_testlib.run(bert_classifier, **cls.flags(name, **flags))

  def assert_refused(self, message, **flags):
    with self.assertRaisesRegex(SystemExit, message):
      self.run_example("refused", **flags)

  def test_learns_and_reports(self):
    before = re.search(r"accuracy before: (\S+)%", self.output).group(1)
    self.assertLess(float(before), 80)
    self.assertIn("48 texts to train on, 12 held out.", self.output)
    self.assertIn("accuracy after: 100.0%", self.output)
    self.assertRegex(self.output, r"fresh: (\d+)/\1\n  rotten: (\d+)/\2\n")
    self.assertRegex(self.output, r"process: [\d,]{3,} MiB, under a cap of 4,0")
    self.assertContainsSubset(
      ["micro_batch_loss", "held_out_accuracy"],
      recipe_testlib.read_summary_tags(self.path("plain")),
    )

  def test_uneven_micro_batches_end_on_the_weights_of_stock(self):
    flags = dict(dropout=0.0, updates=4, learning_rate=0.005)
    config = tf.ConfigProto()  # Grappler would take most of this test's time.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    train = functools.partial(training_loop.train, config=config)
    with mock.patch.object(training_loop, "train", train):
      self.run_example("stock", stock=True, **flags)
      self.run_example("uneven", **flags)
    expected = recipe_testlib.read_checkpoint(self.path("stock"))
    moved = (
      expected["pooler.dense.bias"] - self.weights["bert.pooler.dense.bias"]
    )
    self.assertGreater(abs(moved).max(), 0.005)
    saved = recipe_testlib.read_checkpoint(self.path("uneven"))
    for name, value in expected.items():
      # The true gradient of the attention keys' bias is 0, and Adam magnifies
      # its rounding error.
      atol = 1e-4 if name.endswith("key.bias") else 1e-5
      self.assertAllClose(saved[name], value, rtol=0, atol=atol, msg=name)

  def test_the_cap_kills_and_the_run_resumes_exactly(self):
    flags = self.flags("killed", save_seconds=0)
    killed = subprocess.run(
      [sys.executable, "-c", EXCEED_THE_CAP]
      + [f"--{name}={value}" for name, value in flags.items()],
      capture_output=True,
      encoding="utf-8",
      timeout=200,
    )
    self.assertEqual(killed.returncode, -signal.SIGKILL, killed.stderr)
    self.assertRegex(killed.stderr, "over its cap.*Lower --micro_batch_size")
    self.assertIn("| 0/30 ", killed.stderr)  # The progress bar.
    partial = self.write("killed/model.ckpt-6.index.tempstate1", b"cut short")
    output = self.run_example("killed")
    self.assertIn("Resuming at update 1, micro-batch 2.", output)
    self.assertFalse(os.path.exists(partial))
    saved = recipe_testlib.read_checkpoint(self.path("killed"))
    for name, value in recipe_testlib.read_checkpoint(
      self.path("plain")
    ).items():
      self.assertAllEqual(saved[name], value, name)

  def test_the_check_refuses_random_weights(self):
    check = bert_classifier.FLAGS["check"].default
    self.assert_refused("did not guess 'Paris'.*untrained", check=check)

  def test_the_check_accepts_the_top_prediction_for_the_mask(self):
    weights, tokens = bert_testlib.make_random_weights(), bert_testlib.TOKENS
    ids = [tokens.index(t) for t in "[CLS] the [MASK] is good [SEP]".split()]
    logits = bert_testlib.compute_reference_outputs(weights, ids)[1][2]
    word, probability = (
      tokens[logits.argmax()],
      1 / sum(np.exp(logits - max(logits))),
    )
    model = bert_testlib.write_model(self.path("deeper"))
    printed = io.StringIO()
    with flagsaver.flagsaver(**self.flags("", model=model)):
      bert_classifier.FLAGS.check = f"The [{word}] is good"
      with tf.Graph().as_default(), contextlib.redirect_stdout(printed):
        bert_classifier.check_masked_word(bert_classifier.open_model())
    self.assertIn(
      f"[MASK] is good -> {word} {probability:.1%},", printed.getvalue()
    )

  def test_an_impossible_check_is_reported_with_its_cause(self):
    headless = self.write_model({"cls.predictions.bias": None})
    self.assert_refused("no head.*--check=", check="[good]", model=headless)
    self.assert_refused("'zebra' is not one of its tokens", check="[zebra]")
    self.assert_refused("'films' is not one of its tokens", check="[films]")
    self.assert_refused("too long", check="the " * 14 + "[film]")

  def test_a_bad_model_file_is_reported_with_its_cause(self):
    for file, data, message in [
      ("config.json", None, "has no config.json"),
      ("config.json", b"{", "config.json is not JSON"),
      ("config.json", b"[]", "does not hold a JSON object"),
      ("config.json", b"{}", "needs a positive int as vocab_size"),
      ("vocab.txt", None, "needs vocab.txt or tokenizer.json"),
      ("vocab.txt", b"\xff", "vocab.txt cannot be read"),
      ("vocab.txt", b"a\nb\n", r"vocab.txt has no \[CLS\]"),
      ("model.safetensors", None, "has no model.safetensors"),
      ("model.safetensors", b"version https:", "damaged or incomplete"),
    ]:
      path = pathlib.Path(self.write_model(), file)
      if data is None:
        path.unlink()
      else:
        path.write_bytes(data)
      self.assert_refused(f"--model=.*{message}", model=str(path.parent))

  def test_an_unsupported_model_is_reported_with_its_cause(self):
    words = "bert.embeddings.word_embeddings.weight"
    for model, message in [
      (self.path("absent"), "no such folder"),
      (self.data, "it is a file"),
      (self.write_model(model_type="roberta"), "model_type = 'roberta'"),
      (self.write_model(num_attention_heads=5), "does not divide"),
      (self.write_model(vocab_size=9), "vocab_size of 9"),
      (self.write_model(max_position_embeddings=4), "fewer than --max_length"),
      (self.write_model(hidden_size=6), r"12\] in model.*makes it \[\d+, 6\]"),
      (self.write_model({words: None}), "has no embeddings.word_embeddings"),
      (self.write_model({words: np.int8(self.weights[words])}), "stored as I8"),
    ]:
      self.assert_refused(message, model=model, check="[good]")

  def test_a_model_name_is_looked_up_on_the_hub(self):
    with mock.patch.object(huggingface_hub, "hf_hub_download") as download:
      download.side_effect = OSError("offline")
      self.assert_refused("hub did not give.*offline", model="owner/bert")
    download.assert_called_once_with("owner/bert", "config.json")

  def test_unusable_data_or_changed_settings_are_reported(self):
    other = "\n".join(["text,label", *ROWS[1:]]).encode()
    for flags, message in [
      (dict(data=self.write("bare.csv", b"a,b\n")), "bare.csv.*text and label"),
      (dict(held_out=60), "--held_out=60 leaves none"),
      (dict(data=self.write("other.csv", other)), "another --data"),
      (dict(micro_batch_size=2), r"another --micro_batch_size \(3, not 2\)"),
    ]:
      with self.assertRaisesRegex(SystemExit, message):
        self.run_example("plain", **flags)


if __name__ == "__main__":
  tf.test.main()
