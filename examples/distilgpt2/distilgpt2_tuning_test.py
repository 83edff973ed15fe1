"""Tests the example on a tiny GPT-2 with random weights."""

import json
import pathlib
import re
from unittest import mock

from absl.testing import flagsaver
import keras
import keras_hub
import numpy as np
import safetensors.numpy
import tensorflow as tf

from examples.distilgpt2 import distilgpt2_tuning as example
from examples.shared import pretrained, recipe_testlib

WORDS = ["?", "and", *map(str, range(30))]
WIDTH, LENGTH = 8, 16


def write_model(folder):
  shapes = {"wte.weight": [len(WORDS), WIDTH], "wpe.weight": [LENGTH, WIDTH]}
  layers = dict.fromkeys(["h.0.ln_1", "h.0.ln_2", "ln_f"], [WIDTH])
  for name, inputs, outputs in [
    ("attn.c_attn", 1, 3),
    ("attn.c_proj", 1, 1),
    ("mlp.c_fc", 1, 4),
    ("mlp.c_proj", 4, 1),
  ]:
    layers["h.0." + name] = [inputs * WIDTH, outputs * WIDTH]
  for name, shape in layers.items():
    shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[-1:]})
  random = np.random.RandomState(0)
  safetensors.numpy.save_file(
    {k: np.float32(random.normal(0, 0.5, s)) for k, s in shapes.items()},
    folder / "model.safetensors",
  )
  config = dict(model_type="gpt2", vocab_size=len(WORDS), n_positions=LENGTH)
  config.update(n_embd=WIDTH, n_layer=1, n_head=2, resid_pdrop=0.0)
  vocabulary = {word: i for i, word in enumerate(WORDS)}
  tokenizer = dict(
    version="1.0",
    added_tokens=[],
    pre_tokenizer=dict(type="Whitespace"),
    model=dict(type="WordLevel", vocab=vocabulary, unk_token="?"),
  )
  (folder / "config.json").write_text(json.dumps(config))
  (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


class ExampleTest(tf.test.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.create_tempdir().full_path)
    write_model(self.folder)
    text = self.folder / "text.txt"
    text.write_text("\n".join(f"{n % 7} and {n % 29}" for n in range(200)))
    self.flags = dict(
      model=str(self.folder), text=str(text), max_length=LENGTH, batch_size=4
    )

  def test_it_learns_saves_and_reports(self):
    saved = str(self.folder / "saved")
    with self.assertLogs("tensorflow", "INFO") as logged:
      output = recipe_testlib.run(
        example, updates=40, rate=0.05, output_dir=saved, **self.flags
      )
    self.assertIn("A batch of 4 runs whole", "".join(logged.output))
    before, after = map(float, re.findall(r"perplexity \w+: ([\d.]+)", output))
    self.assertLess(after, before / 2)
    self.assertRegex(
      output, r"tf-headroom: [\d,]+ MiB\n.*plain fit: [\d,]+ MiB"
    )
    loaded = keras_hub.models.Backbone.from_preset(saved)
    self.assertEqual(loaded.vocabulary_size, len(WORDS))

  def test_lora_ends_on_the_weights_of_plain_fit(self):
    rows = np.random.RandomState(0).randint(len(WORDS), size=[8, LENGTH + 1])
    rows[1, 5:] = pretrained.PADDING
    weights = []
    for plain in True, False:
      keras.utils.set_random_seed(0)
      flags = dict(self.flags, plain=plain, lora_rank=2, updates=2, rate=1.0)
      with mock.patch.object(keras.optimizers, "Adam", keras.optimizers.SGD):
        with flagsaver.flagsaver(**flags):
          model = example.load_model(pretrained.Files(str(self.folder)))
          start = model.get_weights()
          example.train(model, rows)
      weights.append(model.get_weights())
    self.assertNotAllClose(weights[0], start, atol=1e-3)
    self.assertAllClose(*weights, atol=1e-5)

  def test_bad_input_gets_a_message(self):
    for message, flags in [
      ("Lower --max_length", dict(max_length=LENGTH + 1)),
      ("Cannot read", dict(text=str(self.folder / "missing.txt"))),
    ]:
      with self.assertRaisesRegex(SystemExit, message):
        recipe_testlib.run(example, **{**self.flags, **flags})


if __name__ == "__main__":
  tf.test.main()
