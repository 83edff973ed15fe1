"""Writes a tiny BERT with random weights, and runs it in NumPy."""

import json
import math
import os

import numpy as np
import safetensors.numpy

TOKENS = "[PAD] [UNK] [CLS] [SEP] [MASK] . the film is good bad ##s".split()
TOKENS += "capital of france paris cafe".split() + [str(n) for n in range(40)]
CONFIG = dict(
  model_type="bert",
  vocab_size=len(TOKENS),
  hidden_size=12,
  num_hidden_layers=2,
  num_attention_heads=3,
  intermediate_size=20,
  max_position_embeddings=16,
  type_vocab_size=2,
  layer_norm_eps=1e-3,  # Large enough to show in the results.
)


def make_random_weights(layers=CONFIG["num_hidden_layers"]):
  """Returns random weights, named as in google-bert/bert-base-uncased."""
  width, intermediate_size = CONFIG["hidden_size"], CONFIG["intermediate_size"]
  random, weights = np.random.RandomState(0), {}

  def add(name, *shape, mean=0):
    weights[name] = random.normal(mean, 0.3, shape).astype(np.float32)

  def dense(name, outputs=width, inputs=width):
    add(f"{name}.weight", outputs, inputs)
    add(f"{name}.bias", outputs)

  def norm(name):
    add(f"{name}.LayerNorm.gamma", width, mean=1)
    add(f"{name}.LayerNorm.beta", width)

  for kind, rows in [
    ("word", "vocab_size"),
    ("position", "max_position_embeddings"),
    ("token_type", "type_vocab_size"),
  ]:
    add(f"bert.embeddings.{kind}_embeddings.weight", CONFIG[rows], width)
  norm("bert.embeddings")
  dense("bert.pooler.dense")
  dense("cls.predictions.transform.dense")
  norm("cls.predictions.transform")
  add("cls.predictions.bias", len(TOKENS))
  for layer in range(layers):
    name = f"bert.encoder.layer.{layer}"
    for part in "self.query", "self.key", "self.value", "output.dense":
      dense(f"{name}.attention.{part}")
    norm(f"{name}.attention.output")
    dense(f"{name}.intermediate.dense", outputs=intermediate_size)
    dense(f"{name}.output.dense", inputs=intermediate_size)
    norm(f"{name}.output")
  return weights


def write_model(folder, weights=None, **config):
  """Writes a model's config, vocabulary and weights, and returns `folder`."""
  os.makedirs(folder, exist_ok=True)
  for name, text in [
    ("config.json", json.dumps({**CONFIG, **config})),
    ("tokenizer_config.json", "{}"),
    ("vocab.txt", "\n".join(TOKENS) + "\n"),
  ]:
    with open(os.path.join(folder, name), "w") as file:
      file.write(text)
  path = os.path.join(folder, "model.safetensors")
  safetensors.numpy.save_file(weights or make_random_weights(), path)
  return folder


def replace_vocab_txt(folder):
  """Replaces vocab.txt with a tokenizer.json, as Transformers 5 saves one.

  A tokenizer that has been used on a batch is saved with its truncation
  setting.
  """
  ids = {token: i for i, token in enumerate(TOKENS)}
  tokenizer = dict(
    version="1.0",
    truncation=dict(max_length=3, strategy="LongestFirst", stride=0),
    padding=None,
    added_tokens=[],
    normalizer=dict(
      type="BertNormalizer",
      clean_text=True,
      handle_chinese_chars=True,
      strip_accents=None,
      lowercase=True,
    ),
    pre_tokenizer=dict(type="BertPreTokenizer"),
    post_processor=dict(
      type="BertProcessing", sep=["[SEP]", 3], cls=["[CLS]", 2]
    ),
    decoder=None,
    model=dict(
      type="WordPiece",
      unk_token="[UNK]",
      continuing_subword_prefix="##",
      max_input_chars_per_word=100,
      vocab=ids,
    ),
  )
  with open(os.path.join(folder, "tokenizer.json"), "w") as file:
    json.dump(tokenizer, file, indent=2)
  os.remove(os.path.join(folder, "vocab.txt"))


def compute_reference_outputs(weights, ids):
  """Returns one unpadded row's pooled output and MLM logits, in float64."""
  w = {name: value.astype(np.float64) for name, value in weights.items()}

  def dense(name, x):
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

  def norm(name, x):
    deviation = np.sqrt(x.var(1, keepdims=True) + CONFIG["layer_norm_eps"])
    x = (x - x.mean(1, keepdims=True)) / deviation
    return x * w[f"{name}.LayerNorm.gamma"] + w[f"{name}.LayerNorm.beta"]

  def gelu(x):
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2

  def attend(query, key, value):
    scores = np.exp(query @ key.T / math.sqrt(key.shape[1]))
    return scores / scores.sum(1, keepdims=True) @ value

  words = w["bert.embeddings.word_embeddings.weight"]
  x = words[ids] + w["bert.embeddings.position_embeddings.weight"][: len(ids)]
  x += w["bert.embeddings.token_type_embeddings.weight"][0]
  x = norm("bert.embeddings", x)
  for layer in range(CONFIG["num_hidden_layers"]):
    name, count = f"bert.encoder.layer.{layer}", CONFIG["num_attention_heads"]
    heads = [
      np.hsplit(dense(f"{name}.attention.self.{part}", x), count)
      for part in ("query", "key", "value")
    ]
    context = np.hstack(list(map(attend, *heads)))
    x += dense(f"{name}.attention.output.dense", context)
    x = norm(f"{name}.attention.output", x)
    hidden = gelu(dense(f"{name}.intermediate.dense", x))
    x = norm(f"{name}.output", x + dense(f"{name}.output.dense", hidden))
  head = "cls.predictions.transform"
  logits = norm(head, gelu(dense(f"{head}.dense", x))) @ words.T
  pooled = np.tanh(dense("bert.pooler.dense", x[0]))
  return pooled, logits + w["cls.predictions.bias"]
