"""The manual's recipes for the chunked loss give the stock models' weights."""

import os
import pathlib
import re

from absl.testing import parameterized
import keras
import keras_hub
import numpy as np
import tensorflow as tf
import tf_keras
import transformers

import tf_headroom as hr

ROOT = pathlib.Path(os.path.abspath(__file__)).parents[1]
PAGE = (ROOT / "docs/language_models.md").read_text("utf-8")
HUB_RECIPE, TRANSFORMERS_RECIPE = re.findall(
  r"^```python\n(.*?)^```", PAGE, re.S | re.M
)
WORDS = 50
IDS = np.random.RandomState(0).randint(1, WORDS, [4, 7]).astype(np.int32)
MASK = np.arange(7) < np.array([[7], [3], [5], [2]])


def gpt2():
  backbone = keras_hub.models.GPT2Backbone(WORDS, 1, 2, 8, 16, 0.0, 8)
  return keras_hub.models.GPT2CausalLM(backbone)


def llama():
  """Its output layer is not tied to the embedding."""
  backbone = keras_hub.models.LlamaBackbone(WORDS, 1, 2, 8, 16, 1)
  return keras_hub.models.LlamaCausalLM(backbone)


def gemma_with_lora():
  backbone = keras_hub.models.GemmaBackbone(
    WORDS, 1, 2, 1, 8, 16, 4, final_logit_soft_cap=0.5
  )
  backbone.enable_lora(2)
  return keras_hub.models.GemmaCausalLM(backbone)


class RecipesTest(tf.test.TestCase, parameterized.TestCase):
  def assertTrainsAsStock(self, model, train_stock, recipe, **names):
    start = model.get_weights()
    train_stock()
    want = model.get_weights()
    model.set_weights(start)
    exec(recipe, dict(names, causal_lm=model))
    self.assertNotAllClose(want, start, atol=1e-3)
    self.assertAllClose(model.get_weights(), want, 1e-5, 1e-5)

  @parameterized.parameters(gpt2, llama, gemma_with_lora)
  def test_keras_hub(self, build):
    keras.utils.set_random_seed(0)
    model = build()
    inputs = dict(token_ids=IDS[:, :-1], padding_mask=np.int32(MASK[:, :-1]))
    batch = inputs, IDS[:, 1:], np.float32(MASK[:, 1:])
    dataset = tf.data.Dataset.from_tensors(batch).repeat(2)
    loss = keras.losses.SparseCategoricalCrossentropy(
      from_logits=True, reduction="mean_with_sample_weight"
    )
    model.compile(keras.optimizers.SGD(1.0), loss, sampler="greedy")
    self.assertTrainsAsStock(
      model,
      lambda: model.fit(dataset, verbose=0),
      HUB_RECIPE,
      optimizer=keras.optimizers.SGD(1.0),
      dataset=dataset,
    )
    if build is gpt2:
      path = os.path.join(self.get_temp_dir(), "model.keras")
      model.save(path)
      loaded = keras.saving.load_model(path, compile=False)
      loaded.compile(sampler="greedy")
      prompt = dict(inputs, padding_mask=MASK[:, :-1])
      self.assertAllEqual(
        *(
          x.generate(prompt, stop_token_ids=None)["token_ids"]
          for x in (model, loaded)
        )
      )

  def test_the_meter_points_to_the_recipe_if_the_logits_are_the_peak(self):
    backbone = keras_hub.models.GPT2Backbone(50_000, 1, 2, 8, 16, 0.0, 64)
    model = keras_hub.models.GPT2CausalLM(backbone)
    ids = np.ones([8, 64], np.int32)
    inputs = dict(token_ids=ids, padding_mask=ids)
    report = hr.keras.measure_peak_memory(model, inputs, ids)
    self.assertIn("chunked_softmax_cross_entropy", str(report))

  def test_transformers(self):
    tf_keras.utils.set_random_seed(0)
    config = transformers.GPT2Config(
      WORDS, 8, 8, 1, 2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0
    )
    model = transformers.TFGPT2LMHeadModel(config)
    model(IDS)
    inputs = dict(input_ids=IDS, attention_mask=np.int32(MASK))
    labels = np.where(MASK, IDS, -100)
    dataset = tf.data.Dataset.from_tensors((inputs, labels)).repeat(2)
    model.compile(tf_keras.optimizers.SGD(1.0))
    self.assertTrainsAsStock(
      model,
      lambda: model.fit(dataset, verbose=0),
      TRANSFORMERS_RECIPE,
      optimizer=tf_keras.optimizers.SGD(1.0),
      dataset=dataset,
    )
    model.save_pretrained(self.get_temp_dir())
    loaded = type(model).from_pretrained(self.get_temp_dir())
    self.assertAllEqual(
      *(x.generate(IDS[:1, :3], max_new_tokens=3) for x in (model, loaded))
    )


if __name__ == "__main__":
  tf.test.main()
