"""Each tool of `hr.keras` in a model's step, placed by TensorFlow's placer.

The step is traced on a second CPU, which is then renamed to a GPU.
"""

from unittest import mock

import numpy as np
import tensorflow as tf

from .. import headroom as hr
from .._src.graph import placement
from .._src.testing import gpu_testlib as gpu
from .._src.testing import keras_testlib as lib
from .._src.testing import training_testlib

training_testlib.use_two_cpus()
ACCELERATOR = training_testlib.CPUS[1]
BATCH = tf.TensorSpec([None, 4], tf.int32), tf.TensorSpec([None, 4, 2])


def text_model(keras, optimizer, *extra):
  """It has a mask, dropout, a sparse gradient and over 8 MiB of weights."""
  layers = keras.layers
  model = keras.Sequential(
    [
      keras.Input([4], dtype="int32"),
      layers.Embedding(200, 128, mask_zero=True),
      *extra,
      *(layers.Dense(1024, activation="tanh") for _ in range(4)),
      layers.Dropout(0.1),
      layers.Dense(2),
    ]
  )
  model.compile(optimizer, "mse", jit_compile=False)
  model.optimizer.build(model.trainable_weights)
  model.test_on_batch(np.ones([1, 4], np.int32), np.ones([1, 4, 2], np.float32))
  return model


def window(keras, **options):
  opt = hr.keras.AccumulatingOptimizer(
    keras.optimizers.Adam(),
    4,
    loss_scale="dynamic",
    transform=hr.clip_by_global_norm(1.0),
    **options,
  )
  return text_model(keras, opt)


def micro_batches(keras):
  return hr.keras.enable_microbatching(text_model(keras, "sgd"), 2)


def batch_norm_per_micro_batch(keras):
  model = text_model(keras, "sgd", keras.layers.BatchNormalization())
  return hr.keras.enable_microbatching(model, 2, batch_norm="per_micro_batch")


def recomputation(keras):
  return hr.keras.enable_recomputation(text_model(keras, "sgd"))


def both(keras):
  return hr.keras.enable_recomputation(micro_batches(keras))


def renamed(device):
  return device.replace("CPU:1", "GPU:0")


class PlacementTest(lib.TestCase):
  def lay_out(self, keras, build):
    self.assertTrue(gpu.gpu_kernels("MatMul"), "This is no GPU build.")
    # The library then sends to the host what it would send there from a GPU.
    real_device = placement.current_device
    self.enter(
      mock.patch.object(
        placement, "current_device", lambda: renamed(real_device())
      )
    )
    with tf.device(ACCELERATOR):
      model = build(keras)

      @tf.function
      def step(data):
        with tf.device(ACCELERATOR):
          return model.train_step(data)

      traced = step.get_concrete_function(BATCH)
    with tf.Graph().as_default():
      _, ends, _ = lib.import_step(
        traced, lambda x: renamed(x).replace("/job:localhost", "/job:worker")
      )
      layout = gpu.lay_out(ends)
    self.assertEmpty(layout.large_constants())
    products = layout.of_type("MatMul", "BatchMatMulV2")
    self.assertEqual({node.device[-5:] for node in products}, {"GPU:0"})
    return model, layout

  @lib.each_keras_and(
    [window, micro_batches, batch_norm_per_micro_batch, recomputation, both]
  )
  def test_pinned(self, keras, build):
    _, layout = self.lay_out(keras, build)
    self.assertEmpty(layout.variables_on_cpu())

  @lib.each_keras
  def test_offloaded_slots(self, keras):
    model, layout = self.lay_out(keras, lambda x: window(x, offload="slots"))
    # Each weight has two slots and a stand-in there.
    self.assertLen(layout.variables_on_cpu(), 3 * len(model.trainable_weights))
    _, plain = self.lay_out(keras, window)
    got, want = (
      [name for name in x.copies_to_host() if not name.startswith("^")]
      for x in (layout, plain)
    )
    self.assertLen(got, len(want))


if __name__ == "__main__":
  tf.test.main()
