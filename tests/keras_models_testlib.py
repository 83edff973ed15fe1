"""Other people's Keras models, with random weights, and `fit` with each tool.

Each builder returns a model, its loss unless the model computes its own, and
eight examples as the tuple that its `train_step` takes.
"""

import os

# TensorFlow Recommenders builds on `tf.keras`, and needs that to be Keras 2.
os.environ["TF_USE_LEGACY_KERAS"] = "1"

import keras
import keras_hub
import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras
import transformers

import tf_headroom as hr

WORDS, LENGTH, BATCH = 200, 12, 8
MASK = np.arange(LENGTH) < np.array(
  [[12], [3], [7], [10], [5], [11], [4], [12]]
)


def _integers(limit, *shape, seed=0):
  random = np.random.RandomState(seed)
  return random.randint(1, limit, [BATCH, *shape]).astype(np.int32)


def _floats(*shape, seed=0):
  random = np.random.RandomState(seed)
  return random.normal(size=[BATCH, *shape]).astype(np.float32)


def _entropy(package=keras):
  return package.losses.SparseCategoricalCrossentropy(from_logits=True)


def _tokens(prefix="", seed=0):
  ids = _integers(WORDS, LENGTH, seed=seed) * MASK
  return {prefix + "token_ids": ids, prefix + "padding_mask": MASK}


def _scaled(model, factor):
  """Enlarges kernels, from whose usual start some layers would hardly move."""
  weights = model.get_weights()
  model.set_weights([x * factor if x.ndim > 1 else x for x in weights])
  return model


_NEXT_TOKENS = _integers(WORDS, LENGTH, seed=9), np.float32(MASK)
_SIZES = dict(num_layers=2, hidden_dim=32, intermediate_dim=64)


def hub_gpt2():
  backbone = keras_hub.models.GPT2Backbone(
    WORDS, num_heads=2, dropout=0.0, max_sequence_length=LENGTH, **_SIZES
  )
  model = keras_hub.models.GPT2CausalLM(_scaled(backbone, 8))
  return model, _entropy(), (_tokens(), *_NEXT_TOKENS)


def hub_llama_with_lora():
  backbone = keras_hub.models.LlamaBackbone(
    WORDS, num_query_heads=4, num_key_value_heads=2, **_SIZES
  )
  backbone.enable_lora(4)
  model = keras_hub.models.LlamaCausalLM(_scaled(backbone, 8))
  return model, _entropy(), (_tokens(), *_NEXT_TOKENS)


def hub_bert_classifier():
  backbone = keras_hub.models.BertBackbone(
    WORDS, num_heads=2, dropout=0.0, max_sequence_length=LENGTH, **_SIZES
  )
  model = keras_hub.models.BertTextClassifier(
    _scaled(backbone, 8), 3, dropout=0.0
  )
  x = dict(_tokens(), segment_ids=_integers(3, LENGTH) - 1)
  return model, _entropy(), (x, _integers(3))


def hub_vit():
  backbone = keras_hub.models.ViTBackbone(
    (32, 32, 3), (8, 8), num_layers=2, num_heads=2, hidden_dim=32, mlp_dim=64
  )
  model = keras_hub.models.ViTImageClassifier(backbone, 5)
  return model, _entropy(), (_floats(32, 32, 3), _integers(5))


def hub_bart():
  backbone = keras_hub.models.BartBackbone(
    WORDS, num_heads=2, dropout=0.0, max_sequence_length=LENGTH, **_SIZES
  )
  x = {**_tokens("encoder_"), **_tokens("decoder_", seed=1)}
  return (
    keras_hub.models.BartSeq2SeqLM(_scaled(backbone, 8)),
    _entropy(),
    (x, *_NEXT_TOKENS),
  )


def transformers_gpt2():
  """It has GPT-2's whole vocabulary, and computes its own masked loss."""
  no_dropout = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
  model = transformers.TFGPT2LMHeadModel(
    transformers.GPT2Config(n_embd=176, n_layer=2, n_head=2, **no_dropout)
  )
  model.build()
  ids = _integers(50257, LENGTH)
  labels = np.where(MASK, ids, -100)
  x = dict(input_ids=ids, attention_mask=np.int32(MASK), labels=labels)
  return model, None, (x,)


def transformers_bert_classifier():
  config = transformers.BertConfig(
    WORDS,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=64,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
    initializer_range=0.2,
    num_labels=3,
  )
  model = transformers.TFBertForSequenceClassification(config)
  model.build()
  x = dict(input_ids=_integers(WORDS, LENGTH), attention_mask=np.int32(MASK))
  return model, None, (x, _integers(3))


def recommenders_dlrm():
  """`tfrs.experimental.models.Ranking`, with a `train_step` of its own."""

  class Tables(tf_keras.layers.Layer):
    def __init__(self):
      super().__init__()
      self.tables = {k: tf_keras.layers.Embedding(50, 16) for k in "abc"}

    def call(self, ids):
      return {key: table(ids[key]) for key, table in self.tables.items()}

  model = tfrs.experimental.models.Ranking(
    Tables(),
    bottom_stack=tfrs.layers.blocks.MLP([32, 16], final_activation="relu"),
    top_stack=tfrs.layers.blocks.MLP([32, 32, 1], final_activation="sigmoid"),
  )
  ids = {key: _integers(50, seed=i) for i, key in enumerate("abc")}
  x = dict(dense_features=_floats(13), sparse_features=ids)
  model(x)
  return model, None, (x, np.float32(_integers(3) - 1))


def recommenders_retrieval():
  """Two towers with in-batch negatives, and `tfrs.Model`'s `train_step`."""

  def tower():
    layers = tf_keras.layers
    return tf_keras.Sequential(
      [
        layers.Embedding(50, 16, embeddings_initializer="he_normal"),
        layers.Dense(32, "tanh"),
        layers.Dense(32, "tanh"),
        # A softmax over the candidates would cancel a bias that they share.
        layers.Dense(16, use_bias=False),
      ]
    )

  class TwoTowers(tfrs.Model):
    def __init__(self):
      super().__init__()
      self.users, self.items = tower(), tower()
      self.task = tfrs.tasks.Retrieval(remove_accidental_hits=True)

    def call(self, x):
      return self.users(x["user"]), self.items(x["item"])

    def compute_loss(self, x, training=False):
      return self.task(*self(x), candidate_ids=x["item"])

  model = TwoTowers()
  # Some items occur twice, in different micro-batches.
  x = dict(user=_integers(50), item=np.int32([4, 9, 17, 4, 30, 22, 41, 9]))
  model(x)
  return model, None, (x,)


def simclr():
  """Chen et al.'s method, on an encoder without batch norm."""

  class SimCLR(keras.Model):
    def __init__(self):
      super().__init__()
      layers = keras.layers
      options = dict(activation="relu", kernel_initializer="he_normal")
      stages = [
        layers.Conv2D(channels, 3, stride, "same", **options)
        for channels in (8, 16)
        for stride in (2, 1, 1, 1)
      ]
      pool = layers.GlobalAveragePooling2D()
      self.encoder = keras.Sequential([*stages, pool])
      self.head = keras.Sequential(
        [layers.Dense(32, **options), layers.Dense(16)]
      )

    def call(self, images):
      return self.head(self.encoder(images))

    def train_step(self, views):
      with tf.GradientTape() as tape:
        loss = _nt_xent(self(tf.concat(views, 0), training=True))
      gradients = tape.gradient(loss, self.trainable_weights)
      self.optimizer.apply(gradients, self.trainable_weights)
      return {"nt_xent": loss}

  model, images = SimCLR(), _floats(16, 16, 3)
  model(images)
  return model, None, (images, images[:, :, ::-1] + _floats(16, 16, 3, seed=1))


def _nt_xent(projections, temperature=0.5):
  """Each view must find its twin, half the rows away, among all other views."""
  count = tf.shape(projections)[0]
  unit = tf.math.l2_normalize(projections, 1)
  scores = tf.matmul(unit, unit, transpose_b=True) / temperature
  twins = (tf.range(count) + count // 2) % count
  return tf.reduce_mean(
    tf.nn.sparse_softmax_cross_entropy_with_logits(
      twins, scores - 1e9 * tf.eye(count)
    )
  )


def _classifier(backbone):
  pooled = keras.layers.GlobalAveragePooling2D()(backbone.output)
  model = keras.Model(backbone.input, keras.layers.Dense(5)(pooled))
  return model, _entropy(), (_floats(*backbone.input.shape[1:]), _integers(5))


def _application(make, size=32, **options):
  return make(
    include_top=False, weights=None, input_shape=(size, size, 3), **options
  )


def vgg16():
  return _classifier(_scaled(_application(keras.applications.VGG16), 2**0.5))


def mobilenet_with_batch_norm():
  return _classifier(_application(keras.applications.MobileNet, 64, alpha=0.25))


def resnet_with_frozen_batch_norm():
  """The first of ResNet-50's four stacks."""
  whole = _application(keras.applications.ResNet50)
  for layer in whole.layers:
    layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
  output = whole.get_layer("conv2_block3_out").output
  return _classifier(keras.Model(whole.input, output))


def _u_net(classes, activation=None):
  """Ronneberger, Fischer and Brox's, narrower and with padding."""

  def convolved(h, channels):
    for _ in range(2):
      h = keras.layers.Conv2D(
        channels,
        3,
        1,
        "same",
        activation="relu",
        kernel_initializer="he_normal",
      )(h)
    return h

  h = images = keras.Input((32, 32, 3))
  skips = []
  for channels in 8, 16, 32:
    skips.append(convolved(h, channels))
    h = keras.layers.MaxPooling2D()(skips[-1])
  h = convolved(h, 64)
  for skip in reversed(skips):
    h = keras.layers.Conv2DTranspose(skip.shape[-1], 2, 2)(h)
    h = convolved(keras.layers.Concatenate()([skip, h]), skip.shape[-1])
  head = keras.layers.Conv2D(classes, 1, activation=activation)
  return keras.Model(images, head(h))


def u_net():
  return _u_net(4), _entropy(), (_floats(32, 32, 3), _integers(4, 32, 32))


def u_net_with_dice():
  """Keras's Dice loss is one ratio of sums over the whole batch."""
  images = _floats(32, 32, 3)
  # The masks' areas differ widely, so a mean of ratios is far from that ratio.
  masks = images[..., :1] > np.linspace(-1, 2, BATCH)[:, None, None, None]
  return _u_net(1, "sigmoid"), keras.losses.Dice(), (images, np.float32(masks))


class Trainer:
  """Trains one model, from the same weights each time.

  Attributes:
    start: The trainable variables by name, before training.
  """

  def __init__(self, build, rate, compiles, device):
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)
    with tf.device(device):
      self._model, self._loss, self._data = build()
    self._rate, self._compiles = rate, compiles
    random = np.random.RandomState(0)
    for variable in self._model.trainable_weights:
      if not variable.numpy().any():  # Zeros, as LoRA's, stop some gradients.
        variable.assign(random.normal(0, 0.02, variable.shape).astype("f"))
    self._weights = self._model.get_weights()
    self.start = self._values()

  def train(self, tools, updates):
    """The trainable variables by name, after `fit` with these tools."""
    model = hr.keras.disable(self._model)
    model.set_weights(self._weights)
    package = keras if isinstance(model, keras.Model) else tf_keras
    optimizer, size = package.optimizers.SGD(self._rate), BATCH
    if "window" in tools:
      offload, size = "all" if "offload" in tools else None, 5
      optimizer = hr.keras.AccumulatingOptimizer(optimizer, 2, offload=offload)
    loss = {} if self._loss is None else {"loss": self._loss}
    model.compile(optimizer=optimizer, jit_compile=self._compiles, **loss)
    if "micro" in tools:
      hr.keras.enable_microbatching(model, 3)
    if "recompute" in tools:
      hr.keras.enable_recomputation(model)
    examples = self._data if len(self._data) > 1 else self._data[0]
    batches = tf.data.Dataset.from_tensor_slices(examples).batch(size)
    model.fit(batches, epochs=updates, shuffle=False, verbose=0)
    return self._values()

  def _values(self):
    return {
      f"{i}:{getattr(v, 'path', v.name)}": v.numpy()
      for i, v in enumerate(self._model.trainable_weights)
    }
