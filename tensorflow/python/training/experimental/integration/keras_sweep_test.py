"""Every stock layer, activation, loss and metric of Keras, in micro-batches.

None may be refused for want of a rule. Unless it truly mixes examples, each
takes one pass, and gives the weights and the logs of the plain step.

Many layers are branches of one model, since that is much faster. The models
take turns with a static and an unknown batch size.
"""

import inspect
from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow as tf

from .. import keras_api
from .._src.testing import keras_testlib as lib
from .._src.testing import splitting_testlib

SIZE, MICRO_SIZE = 7, 3
# The shape of one example of each input. With an unknown batch size, the length
# of "text" and the height and width of "photo" are unknown too.
SHAPES = {
  "vector": [7],
  "sequence": [4, 6],
  "text": [4, 6],
  "wave": [32],
  "sound": [32, 1],
  "image": [6, 6, 3],
  "photo": [6, 6, 3],
  "volume": [3, 4, 4, 2],
  "film": [2, 3, 3, 3, 2],
}
# These inputs are computed from the data of "vector", before any weight.
ENCODINGS = {
  "ids": lambda x: tf.cast(x * 9, tf.int32) % 4,
  "words": lambda x: tf.as_string(tf.cast(x * 3, tf.int32)),
  "word": lambda x: tf.as_string(tf.cast(x[:, :1] * 3, tf.int32)),
  "id": lambda x: tf.cast(x[:, :1] * 3, tf.int32),
}


class Case:
  """How to make and call some layers.

  A function among the arguments gets `keras.layers`, and makes the argument.
  """

  def __init__(self, names, inputs, *args, call=None, only=None, **kwargs):
    self.names, self.inputs = names.split(), inputs.split()
    self._args, self._kwargs = args, kwargs
    self.call = call or call_with_list
    self.only = only  # The one Keras package that the case is for, if any.

  def make(self, keras, name):
    args = [x(keras.layers) if callable(x) else x for x in self._args]
    return getattr(keras.layers, name)(*args, **self._kwargs)


def call_with_list(layer, *inputs):
  return layer(list(inputs) if len(inputs) > 1 else inputs[0], training=True)


def call_with_arguments(layer, *inputs):
  return layer(*inputs, training=True)


def attend_causally(layer, x):
  mask = tf.cast(x[:, :, 0] > 0, tf.bool)[:, None]
  return layer(x, x, attention_mask=mask, use_causal_mask=True, training=True)


def call_with_mask(layer, x):
  lengths = tf.cast(x[:, :1, 0] > 0, tf.int32) + 2
  return layer(x, mask=tf.range(tf.shape(x)[1]) < lengths, training=True)


def call_cell(layer, x):
  states = [x[:, :3]] * len(tf.nest.flatten(layer.state_size))
  return layer(x, states, training=True)[0]


def embed_and_reverse(layer, ids):
  return layer(layer(ids), reverse=True)


def for_each_rank(names, *args, **kwargs):
  """Returns the cases of layers whose names have "1D", "2D" or "3D" for "#"."""
  return [
    Case(names.replace("#", f"{rank}D"), inputs, *args, **kwargs)
    for rank, inputs in enumerate(["text", "photo", "volume"], 1)
  ]


UNIT = dict(value_range=(0, 1))
LAYERS = {
  "core": [
    Case("Dense TernaryDense", "text", 3),
    Case("EinsumDense", "text", "abc,cd->abd", (None, 3), bias_axes="d"),
    Case("Activation", "text", "gelu"),
    Case("ELU Identity LeakyReLU Masking ReLU Softmax ThresholdedReLU", "text"),
    Case("Softmax", "text", axis=[1, 2]),
    Case("PReLU Flatten", "sequence"),
    Case("ActivityRegularization", "text", 0.01, 0.02),
    Case("Lambda", "text", lambda _: tf.square),
    Case(
      "Add Average Concatenate Maximum Minimum Multiply Subtract", "text text"
    ),
    Case("Dot", "text text", 2, normalize=True),
    Case("Permute", "text", (2, 1)),
    Case("Reshape", "text", (-1, 2)),
    Case("RepeatVector", "vector", 7),
    Case("TimeDistributed", "sequence", lambda x: x.Dense(2)),
    Case("TimeDistributed", "volume", lambda x: x.Conv2D(2, 2)),
  ],
  "norms_and_attention": [
    Case("LayerNormalization RMSNormalization UnitNormalization", "text"),
    Case("LayerNormalization", "image", axis=[1, 2, 3]),
    Case("GroupNormalization", "text", 2),
    Case("BatchNormalization", "image", trainable=False),
    Case("Normalization", "text", mean=0.3, variance=2.0),
    Case("SpectralNormalization", "vector", lambda x: x.Dense(3)),
    Case("AdditiveAttention Attention", "text text"),
    Case("MultiHeadAttention", "text", 2, 3, call=attend_causally),
    Case("GroupQueryAttention", "text", 3, 4, 2, call=attend_causally),
  ],
  "convolutions": [
    *for_each_rank("Conv# Conv#Transpose", 2, 2, strides=2),
    *for_each_rank("Conv#", 2, 2, padding="same", dilation_rate=2)[:2],
    Case("Conv1D", "text", 2, 2, padding="causal"),
    Case("DepthwiseConv1D", "text", 2),
    Case("DepthwiseConv2D", "photo", 2),
    Case("SeparableConv1D LocallyConnected1D", "sequence", 2, 2),
    Case("SeparableConv2D LocallyConnected2D", "image", 2, 5),
  ],
  "pools": [
    *for_each_rank("AveragePooling# MaxPooling#", 2),
    *for_each_rank("GlobalAveragePooling# GlobalMaxPooling#"),
    *for_each_rank("Cropping# ZeroPadding#", 1),
    *for_each_rank("UpSampling#"),
    Case("UpSampling2D", "photo", interpolation="bilinear"),
    Case("GlobalAveragePooling1D", "text", call=call_with_mask),
    Case("AdaptiveAveragePooling1D AdaptiveMaxPooling1D", "sequence", 3),
    Case("AdaptiveAveragePooling2D AdaptiveMaxPooling2D", "image", 4),
    Case("AdaptiveAveragePooling3D AdaptiveMaxPooling3D", "volume", 2),
  ],
  "recurrent": [
    Case("GRU SimpleRNN", "text", 3, return_sequences=True),
    Case("LSTM", "text", 3, call=call_with_mask),
    Case("Bidirectional", "text", lambda x: x.SimpleRNN(2)),
    Case("RNN", "text", lambda x: [x.SimpleRNNCell(2), x.SimpleRNNCell(2)]),
    Case("GRUCell LSTMCell SimpleRNNCell", "vector", 3, call=call_cell),
  ],
  "recurrent_convolutions": [
    Case("ConvLSTM1D", "image", 2, 2),
    Case("ConvLSTM2D", "volume", 2, 2),
    Case("ConvLSTM3D", "film", 2, 2),
  ],
  "preprocessing": [
    Case("Embedding", "ids", 4, 3, mask_zero=True),
    Case("ReversibleEmbedding", "ids", 4, 3, call=embed_and_reverse),
    Case("CategoryEncoding", "ids", 4, "multi_hot"),
    Case("CategoryEncoding", "ids", 4, "count"),
    Case("Discretization", "vector", [-0.3, 0.3]),
    Case("Hashing", "words", 5),
    Case("HashedCrossing", "id id", 5, "one_hot"),
    Case("IntegerLookup", "ids", vocabulary=[1, 2]),
    Case("StringLookup", "words", vocabulary=["1", "2"], output_mode="count"),
    Case(
      "TextVectorization",
      "word",
      vocabulary=["1", "2"],
      output_sequence_length=5,
    ),
    Case("MelSpectrogram", "wave", 8, 4, num_mel_bins=3, power_to_db=False),
    Case(
      "STFTSpectrogram",
      "sound",
      frame_length=8,
      frame_step=4,
      fft_length=8,
      window=None,
    ),
    Case("CenterCrop Resizing", "image", 4, 3),
    Case("Rescaling", "photo", 2.0, 1.0),
    Case("Pipeline", "photo", lambda x: [x.Rescaling(2.0), x.Resizing(3, 3)]),
    Case("AutoContrast", "image", **UNIT),
    Case(
      "ContrastLimitedAdaptiveHistogramEqualization",
      "image",
      tile_grid_size=(2, 2),
      **UNIT,
    ),
    Case("MaxNumBoundingBoxes", "image", 2),
  ],
}
# Micro-batches draw other numbers, so these are only traced.
RANDOM_LAYERS = {
  "noise": [
    Case("AlphaDropout Dropout GaussianDropout GaussianNoise", "text", 0.3),
    *for_each_rank("SpatialDropout#", 0.3),
    Case("Attention", "text text", dropout=0.3),
    Case("GRU", "text", 3, dropout=0.3, recurrent_dropout=0.3),
  ],
  "colors": [
    Case("RandomBrightness RandomContrast RandomGrayscale", "image", 0.3),
    Case(
      """
      RandomColorDegeneration RandomHue RandomInvert RandomSaturation
      RandomSharpness
      """,
      "image",
      0.3,
      **UNIT,
    ),
    Case("RandomColorJitter", "image", (0, 1), 0.2, 0.2, 0.2, 0.2),
    Case("RandomPosterization", "image", 4, **UNIT),
    Case("Solarization", "image", 0.2, 0.3, **UNIT),
    Case("RandomErasing RandomGaussianBlur", "image", **UNIT),
  ],
  "geometry": [
    Case("RandomCrop", "image", 4, 3),
    Case("RandomFlip RandomPerspective", "image"),
    Case("RandomHeight RandomRotation RandomWidth RandomZoom", "image", 0.2),
    Case("RandomShear RandomTranslation", "image", 0.2, 0.2),
  ],
}
# These truly mix examples.
MIXING_LAYERS = {
  "statistics": [
    Case("BatchNormalization", "image"),
    # It makes one histogram of all the images.
    Case("Equalization", "image", bins=2, **UNIT),
    # By default it clips at some decibels below the loudest item of the batch.
    Case("MelSpectrogram", "wave", 8, 4, num_mel_bins=3),
  ],
  "random": [Case("CutMix MixUp Mosaic", "image")],
}
OTHER_LAYERS = {
  "They are base classes.": "AbstractRNNCell Layer Wrapper",
  "They apply Equalization with 256 bins, which takes too long to trace.": """
    AugMix RandAugment
  """,
  # This one needs the whole batch, so it belongs before the first weights.
  "It picks out the images one by one.": "RandomElasticTransform",
  "They compute nothing.": "InputLayer",
  "The case of RNN makes one of its list of cells.": "StackedRNNCells",
  "They run whatever the user has wrapped.": """
    DenseFeatures FlaxLayer JaxLayer TFSMLayer TorchModuleWrapper
  """,
}

# The targets of the losses and metrics. The model gives 4 probabilities.
_LABELS = np.arange(SIZE) * 5 % 4
TARGETS = {
  "one_hot": np.eye(4, dtype=np.float32)[_LABELS],
  "label": _LABELS.astype(np.float32),
}
_SPARSE = """
  CategoricalGeneralizedCrossEntropy Circle SparseCategoricalAccuracy
  SparseCategoricalCrossentropy SparseCategoricalFocalCrossentropy
  SparseTopKCategoricalAccuracy
""".split()
# Keras itself fails to give these metrics one weight for each example.
_UNWEIGHTED = ["BinaryIoU", "F1Score", "FBetaScore", "IoU", "MeanIoU"]
# By default, these compare the examples or divide by a sum over all of them.
COUPLING_LOSSES = ["Circle", "Dice", "Tversky"]
ARGUMENTS = {
  "IoU": (4, [0, 1]),
  "MeanIoU": (4,),
  "MeanMetricWrapper": (lambda y, p: tf.reduce_sum(y * p, -1),),
  "MeanRelativeError": ([1.0, 2.0, 3.0, 4.0],),
  "OneHotIoU": (4, [0, 1]),
  "OneHotMeanIoU": (4,),
  "PrecisionAtRecall": (0.5,),
  "RecallAtPrecision": (0.2,),
  "SensitivityAtSpecificity": (0.5,),
  "SparseTopKCategoricalAccuracy": (2,),
  "SpecificityAtSensitivity": (0.5,),
  "TopKCategoricalAccuracy": (2,),
}
ACTIVATION_ARGUMENTS = {"threshold": (0.1, 0.5)}


def list_classes(module, base):
  """Returns the classes of a module, each under one of its names."""
  found = {}
  for name, member in inspect.getmembers(module, inspect.isclass):
    if issubclass(member, base) and member is not base:
      if member not in found or name == member.__name__:
        found[member] = name
  return sorted(found.values())


def make_branches(keras, cases):
  """Returns each layer's input names, and the function that calls the layer."""
  return [
    (case.inputs, case.make(keras, name), case.call)
    for case in cases
    for name in case.names
    if hasattr(keras.layers, name) and case.only in (None, keras.__name__)
  ]


def list_inputs(branches):
  used = {x for inputs, _, _ in branches for x in inputs}
  return sorted({"vector" if x in ENCODINGS else x for x in used})


def make_model(keras, branches):
  """Returns a model with each branch between two trainable layers."""
  names = list_inputs(branches)

  class Model(keras.Model):
    def __init__(self):
      super().__init__()
      self.first = [keras.layers.Dense(SHAPES[x][-1], "tanh") for x in names]
      self.middle = [x for _, x, _ in branches if hasattr(x, "weights")]
      self.last = keras.layers.Dense(1)

    def build(self, _):
      """Keeps Keras 3 from building the layers in a trace of its own."""

    def call(self, inputs):
      known = {k: layer(x) for k, layer, x in zip(names, self.first, inputs)}
      if "vector" in names:
        data = inputs[names.index("vector")]
        known.update((k, encode(data)) for k, encode in ENCODINGS.items())
      features = []
      for keys, layer, call in branches:
        # A second input must differ from the first.
        y = call(layer, known[keys[0]], *[known[x] * 2 for x in keys[1:]])
        y = tf.sin(tf.cast(y, tf.float32))
        features.append(tf.reduce_mean(y, list(range(1, y.shape.rank))))
      return self.last(tf.stack(features, 1))

  x = tuple(lib.normal(SIZE, *SHAPES[k], seed=i) for i, k in enumerate(names))
  model = lib.compiled(Model(), keras)
  return model, (x, lib.normal(SIZE, 1))


def make_spec(array, is_static):
  shape = list(array.shape)
  if not is_static:
    shape[0] = None
  return tf.TensorSpec(shape, array.dtype)


def make_specs(branches, data, is_static):
  specs = tf.nest.map_structure(lambda x: make_spec(x, is_static), data)
  inputs = [
    tf.TensorSpec([None] * (x.shape.rank - 1) + [x.shape[-1]])
    if name in ("text", "photo") and not is_static
    else x
    for name, x in zip(list_inputs(branches), specs[0])
  ]
  return tuple(inputs), specs[1]


def make_classifier(keras, num_outputs):
  inputs = keras.Input([3])
  hidden = keras.layers.Dense(5, "tanh")(inputs)
  outputs = [
    keras.layers.Dense(4, "softmax")(hidden) for _ in range(num_outputs)
  ]
  return keras.Model(inputs, outputs)


def choose_target(name):
  return TARGETS["label" if name in _SPARSE else "one_hot"]


def take_turns(names):
  """Runs `test(self, keras, name, is_static)` for each Keras and each name."""
  if not lib.PACKAGES:
    return lib.each_keras
  return parameterized.named_parameters(
    (f"{name}_{keras.__name__}", keras, name, bool((i + j) % 2))
    for i, keras in enumerate(lib.PACKAGES)
    for j, name in enumerate(names)
  )


class SweepTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    set_options = tf.config.optimizer.set_experimental_options
    set_options({"disable_meta_optimizer": True})
    self.addCleanup(set_options, {"disable_meta_optimizer": False})

  def check_step(self, keras, model, data, specs, runs=True):
    """Compares a split step with a plain, eager one, and returns the plan."""
    data = tf.nest.map_structure(tf.constant, data)
    # Keras 2's spectral norm takes a class from `tf.keras`, which is Keras 3.
    with mock.patch.object(tf.compat.v2, "keras", keras):
      model(data[0])
    initial = [x.numpy() for x in model.weights]
    want_logs = tf.nest.map_structure(np.array, model.train_step(data))
    want = [x.numpy() for x in model.weights]
    for variable, value in zip(model.weights, initial):
      variable.assign(value)
    model.reset_metrics()

    keras_api.enable_microbatching(model, MICRO_SIZE)
    with splitting_testlib.plans() as plans:
      step = tf.function(model.train_step, autograph=False)
      step = step.get_concrete_function(specs)
    if runs:
      logs = tf.nest.map_structure(np.array, step(data))
      self.assertAllClose(logs, want_logs, 1e-5, 1e-5)
      self.assertTrue(np.isfinite(logs["loss"]))
      for variable, value in zip(model.weights, want):
        self.assertAllClose(variable.numpy(), value, 1e-5, 1e-5, variable.name)
    return plans[-1]

  def assertTakesOnePass(self, plan):
    self.assertEqual(splitting_testlib.list_stuck_ops(plan), [])
    self.assertEqual(splitting_testlib.count_passes(plan), 1)

  def check_branches(self, keras, branches, is_static, runs=True):
    keras.utils.set_random_seed(1)
    model, data = make_model(keras, branches)
    specs = make_specs(branches, data, is_static)
    return self.check_step(keras, model, data, specs, runs)

  def check_outputs(self, keras, model, targets, is_static):
    data = (
      lib.normal(SIZE, 3),
      tuple(targets),
      (np.abs(lib.normal(SIZE)),) * len(targets),
    )
    specs = tf.nest.map_structure(lambda x: make_spec(x, is_static), data)
    return self.check_step(keras, model, data, specs)

  @take_turns(LAYERS)
  def test_layers(self, keras, name, is_static):
    branches = make_branches(keras, LAYERS[name])
    self.assertTakesOnePass(self.check_branches(keras, branches, is_static))

  @take_turns(RANDOM_LAYERS)
  def test_random_layers(self, keras, name, is_static):
    branches = make_branches(keras, RANDOM_LAYERS[name])
    if not branches:
      self.skipTest("This Keras has none of these layers.")
    plan = self.check_branches(keras, branches, is_static, runs=False)
    self.assertTakesOnePass(plan)

  @take_turns(MIXING_LAYERS)
  def test_layers_that_mix_examples(self, keras, name, is_static):
    branches = make_branches(keras, MIXING_LAYERS[name])
    if not branches:
      self.skipTest("This Keras has none of these layers.")
    with splitting_testlib.never_refusing():
      plan = self.check_branches(keras, branches, is_static, name != "random")
    stuck = splitting_testlib.list_stuck_ops(plan)
    self.assertTrue(stuck or splitting_testlib.count_passes(plan) > 1)
    self.assertNotIn("no rule", " ".join(stuck))

  @lib.each_keras
  def test_each_layer_has_a_case(self, keras):
    groups = [
      *LAYERS.values(),
      *RANDOM_LAYERS.values(),
      *MIXING_LAYERS.values(),
    ]
    names = [x for cases in groups for case in cases for x in case.names]
    names += " ".join(OTHER_LAYERS.values()).split()
    covered = [getattr(keras.layers, x, None) for x in names]
    classes = list_classes(keras.layers, keras.layers.Layer)
    self.assertEqual(
      [x for x in classes if getattr(keras.layers, x) not in covered], []
    )

  @take_turns(["all"])
  def test_activations(self, keras, _, is_static):
    functions = dict(inspect.getmembers(keras.activations, inspect.isfunction))

    def activate(name, x):
      return functions[name](x, *ACTIVATION_ARGUMENTS.get(name, ()))

    branches = [
      (["text"], name, activate)
      for name in functions
      if name not in ("deserialize", "get", "serialize")
    ]
    self.assertTakesOnePass(self.check_branches(keras, branches, is_static))

  @take_turns(["all"])
  def test_losses(self, keras, _, is_static):
    names = list_classes(keras.losses, keras.losses.Loss)
    names = [x for x in names if x not in [*COUPLING_LOSSES, "CTC"]]
    model = make_classifier(keras, len(names))
    lib.compiled(model, keras, [getattr(keras.losses, x)() for x in names])
    plan = self.check_outputs(
      keras, model, list(map(choose_target, names)), is_static
    )
    self.assertTakesOnePass(plan)

  @take_turns(COUPLING_LOSSES)
  def test_losses_that_couple_examples(self, keras, name, is_static):
    if not hasattr(keras.losses, name):
      self.skipTest("This Keras lacks the loss.")
    model = make_classifier(keras, 1)
    lib.compiled(model, keras, getattr(keras.losses, name)())
    data = lib.normal(SIZE, 3), choose_target(name)
    specs = tuple(make_spec(x, is_static) for x in data)
    plan = self.check_step(keras, model, data, specs)
    self.assertEqual(splitting_testlib.count_passes(plan), 2)

  @take_turns(["CTC"])
  def test_the_loss_of_an_alignment(self, keras, name, is_static):
    if not hasattr(keras.losses, name):
      self.skipTest("This Keras lacks the loss.")
    model = keras.Sequential([keras.layers.Dense(x) for x in (3, 5)])
    lib.compiled(model, keras, keras.losses.CTC())
    labels = np.int32([_LABELS + 1, _LABELS[::-1]]).T
    data = lib.normal(SIZE, 4, 3), labels
    specs = tuple(make_spec(x, is_static) for x in data)
    self.assertTakesOnePass(self.check_step(keras, model, data, specs))

  @take_turns(["all"])
  def test_metrics(self, keras, _, is_static):
    plain, weighted = [[], []], [[], []]
    for name in list_classes(keras.metrics, keras.metrics.Metric):
      metrics = plain if name in _UNWEIGHTED else weighted
      metrics[name in _SPARSE].append(make_metric(keras, name))
    model = make_classifier(keras, 2)
    losses = ["categorical_crossentropy", "sparse_categorical_crossentropy"]
    lib.compiled(model, keras, losses, metrics=plain, weighted_metrics=weighted)
    plan = self.check_outputs(keras, model, list(TARGETS.values()), is_static)
    self.assertTakesOnePass(plan)


def make_metric(keras, name):
  cls = getattr(keras.metrics, name)
  if name not in ("Mean", "MeanTensor", "Sum"):
    return cls(*ARGUMENTS.get(name, ()), name=name)

  class OfPredictions(cls):
    """These metrics take any values, and no targets."""

    def update_state(self, y_true, y_pred, sample_weight=None):
      return super().update_state(tf.reduce_sum(y_true * y_pred, 0))

  return OfPredictions(name=name)


if __name__ == "__main__":
  tf.test.main()
