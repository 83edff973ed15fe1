"""Tests GPT-2's fine-tuning on a tiny model with random weights."""

import json
import os
import re
import tempfile
import types
from unittest import mock

import numpy as np
import safetensors.numpy
import tensorflow.compat.v1 as tf

from examples.gpt2 import gpt2_model, gpt2_tuning
from examples.shared import memory_cap, recipe_testlib, text_corpus
import tf_headroom as hr

LINES = [f"{n % 7} and {n % 5} and {n % 59}" for n in range(600)]
WORDS = ["?", "and", *map(str, range(60))]
WIDTH, HEADS, LENGTH = 8, 4, 256
CONFIG = dict(
  vocab_size=len(WORDS),
  n_embd=WIDTH,
  n_layer=1,
  n_head=HEADS,
  n_positions=LENGTH,
  layer_norm_epsilon=1e-2,  # Large enough to show in the results.
)


def make_random_weights():
  shapes = {"wte.weight": [len(WORDS), WIDTH], "wpe.weight": [LENGTH, WIDTH]}
  for name, shape in [
    *((name, [WIDTH]) for name in ("h.0.ln_1", "h.0.ln_2", "ln_f")),
    ("h.0.attn.c_attn", [WIDTH, 3 * WIDTH]),
    ("h.0.attn.c_proj", [WIDTH, WIDTH]),
    ("h.0.mlp.c_fc", [WIDTH, 4 * WIDTH]),
    ("h.0.mlp.c_proj", [4 * WIDTH, WIDTH]),
  ]:
    shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[-1:]})
  random = np.random.RandomState(0)
  return {k: np.float32(random.normal(0, 0.5, s)) for k, s in shapes.items()}


def compute_reference_losses(w, row):
  """Computes the loss of each label of an unpadded row with GPT-2 in NumPy."""

  def dense(name, x):
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

  def norm(name, x):
    deviation = np.sqrt(x.var(1, keepdims=True) + CONFIG["layer_norm_epsilon"])
    x = (x - x.mean(1, keepdims=True)) / deviation
    return x * w[f"{name}.weight"] + w[f"{name}.bias"]

  def attend(query, key, value):
    scores = np.tril(np.exp(query @ key.T / np.sqrt(key.shape[1])))
    return scores / scores.sum(1, keepdims=True) @ value

  x = np.float64(w["wte.weight"][row[:-1]] + w["wpe.weight"][: len(row) - 1])
  parts = np.hsplit(dense("h.0.attn.c_attn", norm("h.0.ln_1", x)), 3)
  heads = map(attend, *(np.hsplit(part, HEADS) for part in parts))
  x += dense("h.0.attn.c_proj", np.hstack(list(heads)))
  h = dense("h.0.mlp.c_fc", norm("h.0.ln_2", x))
  h *= (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
  logits = norm("ln_f", x + dense("h.0.mlp.c_proj", h)) @ w["wte.weight"].T
  return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(x)), row[1:]]


def parse_number(output, label):
  """Returns the number that follows `label` in the output."""
  return float(re.search(label + r" ([\d.,]+\d)", output)[1].replace(",", ""))


class Gpt2Test(tf.test.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = tempfile.mkdtemp(dir=self.get_temp_dir())
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    tokenizer = dict(
      version="1.0",
      added_tokens=[],
      pre_tokenizer=dict(type="Whitespace"),
      model=dict(type="WordLevel", vocab=vocabulary, unk_token="?"),
    )
    self.write("tokenizer.json", json.dumps(tokenizer))
    self.write("config.json", json.dumps(CONFIG))
    self.write("text.txt", "\n".join(LINES))
    safetensors.numpy.save_file(
      make_random_weights(), self.path("model.safetensors")
    )

  def path(self, name):
    return os.path.join(self.folder, name)

  def write(self, name, text):
    with open(self.path(name), "w") as file:
      file.write(text)

  def run_example(self, **flags):
    usual = dict(model=self.folder, text=self.path("text.txt"))
    usual.update(output_dir=self.path("run"), updates=12, learning_rate=0.1)
    return recipe_testlib.run(gpt2_tuning, **{**usual, **flags})

  def test_it_learns_within_its_budget_and_resumes(self):
    budget = int(memory_cap.peak_mib()) + 330
    output = self.run_example(memory_budget=budget, interrupt_after=3)
    self.assertRegex(output, r"A micro-batch of [1-9]\d* fits")
    _, held_out = text_corpus.hold_out(LINES)
    rows = gpt2_model.Pretrained(self.folder).encode_rows(held_out, LENGTH)
    losses = [
      compute_reference_losses(make_random_weights(), row[row >= 0])
      for row in rows
    ]
    before = np.exp(np.concatenate(losses).mean())
    self.assertNear(parse_number(output, "before:"), before, 0.01)

    output = self.run_example(memory_budget=budget)
    self.assertIn("Resuming at update 3", output)
    self.assertLess(parse_number(output, "after:"), before / 2)
    self.assertLessEqual(parse_number(output, "of the process:"), budget)
    self.assertGreater(parse_number(output, "1 row per update, needs"), 100)

    output = self.run_example(memory_budget=budget)
    self.assertIn("had already ended", output)
    self.assertNotIn("Peak memory", output)
    with self.assertRaisesRegex(SystemExit, "another --learning_rate"):
      self.run_example(memory_budget=budget, learning_rate=0.2)

  def test_a_refused_run_frees_its_folder_and_divergence_is_reported(self):
    with mock.patch.object(memory_cap, "resident_mib", return_value=9990):
      with self.assertRaisesRegex(SystemExit, r"to at least 10\d+, plus"):
        self.run_example(memory_budget=9999)
    flags = dict(max_length=64, learning_rate=1e3, updates=2, compare=False)
    output = self.run_example(memory_budget=9999, **flags)
    self.assertIn("A micro-batch of 4 fits", output)
    self.assertIn("Try a lower --learning_rate", output)

  def test_a_row_that_does_not_fit_gets_the_budget_that_it_needs(self):
    plan = types.SimpleNamespace(size=0, peak_bytes=2**34)
    with mock.patch.object(hr, "find_micro_batch_size", return_value=plan):
      with self.assertRaisesRegex(SystemExit, r"least 2[12]\d{3}, or lower"):
        self.run_example(memory_budget=9999, max_length=64)

  def test_a_tokenizer_saved_with_truncation_and_padding(self):
    want = gpt2_model.Pretrained(self.folder).encode_rows(LINES[:9], 8)
    with open(self.path("tokenizer.json")) as file:
      settings = json.load(file)
    settings["truncation"] = dict(
      direction="Right", max_length=2, strategy="LongestFirst", stride=0
    )
    settings["padding"] = dict(
      strategy=dict(Fixed=8),
      direction="Right",
      pad_to_multiple_of=None,
      pad_id=0,
      pad_type_id=0,
      pad_token="?",
    )
    self.write("tokenizer.json", json.dumps(settings))
    got = gpt2_model.Pretrained(self.folder).encode_rows(LINES[:9], 8)
    self.assertAllEqual(got, want)

  def test_unusable_input_is_reported_with_its_cause(self):
    with self.assertRaisesRegex(SystemExit, "it has 256 positions"):
      self.run_example(max_length=257)
    with self.assertRaisesRegex(SystemExit, "Cannot read .*absent.txt"):
      self.run_example(text=self.path("absent.txt"))
    self.write("tokenizer.json", "{}")
    with self.assertRaisesRegex(SystemExit, "tokenizer.json cannot be read"):
      self.run_example(memory_budget=9999)
    self.write("config.json", json.dumps(dict(CONFIG, model_type="bert")))
    with self.assertRaisesRegex(SystemExit, "only 'gpt2' is supported"):
      self.run_example(memory_budget=9999)


if __name__ == "__main__":
  tf.disable_eager_execution()
  tf.test.main()
