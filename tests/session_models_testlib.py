"""Other people's models in a Session, and a train op with each tool.

Each builder returns a function from a batch to its loss, and eight examples.
"""

import os

# tf-slim's layers are those of `tf.compat.v1.layers`, which needs Keras 2.
os.environ["TF_USE_LEGACY_KERAS"] = "1"

import sys
import types
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from tf_keras.src.legacy_tf_layers import normalization
import tf_slim as slim
from tf_slim.nets import resnet_v2

import tf_headroom as hr

# TensorFlow looks for slim's batch norm where `tf_keras` no longer has it.
sys.modules["tf_keras.legacy_tf_layers.normalization"] = normalization
# BERT takes its layer norm from `tf.contrib`, whose layers became tf-slim.
with mock.patch.dict(sys.modules):
  sys.modules["tensorflow.contrib"] = types.SimpleNamespace(layers=slim)
  from bert import modeling

BATCH = 8
_WITH_GRAPHS = tf.RunOptions(output_partition_graphs=True)


def _images(size):
  random = np.random.RandomState(0)
  images = random.normal(size=[BATCH, size, size, 3]).astype(np.float32)
  return images, random.randint(5, size=BATCH).astype(np.int32)


def _entropy(logits, labels):
  return tf.losses.sparse_softmax_cross_entropy(
    labels, logits, loss_collection=None
  )


def convnet_with_biases():
  def loss_of(images, labels):
    he = tf.variance_scaling_initializer(2.0)
    h = slim.repeat(
      images, 12, slim.conv2d, 8, 3, weights_initializer=he, scope="conv"
    )
    logits = slim.linear(tf.reduce_mean(h, [1, 2]), 5, scope="logits")
    return _entropy(logits, labels)

  return loss_of, _images(16)


def _slim_resnet(is_training):
  """ResNet v2 with ResNet-50's blocks, two stacks of two."""

  def loss_of(images, labels):
    blocks = [
      resnet_v2.resnet_v2_block(f"block{i}", 16 * i, num_units=2, stride=3 - i)
      for i in (1, 2)
    ]
    with slim.arg_scope(resnet_v2.resnet_arg_scope()):
      logits, _ = resnet_v2.resnet_v2(
        images, blocks, 5, is_training, scope="resnet"
      )
    return _entropy(tf.reshape(logits, [-1, 5]), labels)

  return loss_of, _images(64)


def slim_resnet_with_batch_norm():
  return _slim_resnet(True)


def slim_resnet_with_frozen_batch_norm():
  return _slim_resnet(False)


def bert():
  """With the whole vocabulary of the released models."""
  config = modeling.BertConfig(
    30522,
    hidden_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=512,
    initializer_range=0.05,
  )

  def loss_of(ids, mask, labels):
    model = modeling.BertModel(config, False, ids, mask, scope="bert")
    logits = slim.linear(model.get_pooled_output(), 5, scope="logits")
    return _entropy(logits, labels)

  random = np.random.RandomState(0)
  ids = random.randint(30522, size=[BATCH, 16])
  mask = np.arange(16) < random.randint(3, 17, [BATCH, 1])
  return loss_of, tuple(
    map(np.int32, (ids, mask, random.randint(5, size=BATCH)))
  )


class Trainer:
  """Trains one model, from the same weights each time.

  Attributes:
    start: The trainable variables by name, before training.
    op_types: Those that the last training ran, after TensorFlow's rewrites.
  """

  def __init__(self, build, rate, compiles, device):
    self._loss_of, self._data = build()
    self._rate, self._device = rate, device
    self._config = tf.ConfigProto(device_count={"CPU": 2})
    if compiles:
      options = self._config.graph_options.optimizer_options
      options.global_jit_level = tf.OptimizerOptions.ON_1
    self.start = {}
    self.start = self.train((), 0)

  def train(self, tools, updates):
    """The trainable variables by name, after training with these tools."""
    with tf.Graph().as_default(), tf.device(self._device):
      tf.set_random_seed(0)
      batch = tuple(
        tf.placeholder(x.dtype, [None, *x.shape[1:]]) for x in self._data
      )
      train_op = self._train_op(batch, tools)
      variables = {v.op.name: v for v in tf.trainable_variables()}
      cuts = [3] if "window" in tools else []
      parts = list(zip(*(np.split(x, cuts) for x in self._data)))
      metadata = tf.RunMetadata()
      with tf.Session(config=self._config) as session:
        session.run(tf.global_variables_initializer())
        feeds = {
          variables[name].initial_value: x for name, x in self.start.items()
        }
        session.run([v.initializer for v in variables.values()], feeds)
        for part in parts * updates:
          session.run(train_op, {batch: part}, _WITH_GRAPHS, metadata)
        graphs = metadata.partition_graphs
        self.op_types = {node.op for each in graphs for node in each.node}
        return session.run(variables)

  def _train_op(self, batch, tools):
    optimizer = tf.train.GradientDescentOptimizer(self._rate)
    if "recompute" in tools:
      optimizer = hr.RecomputingOptimizer(optimizer)
    if "micro" in tools:
      _, pairs, _ = hr.microbatch_gradients(
        lambda part: self._loss_of(*part), batch, 3, optimizer=optimizer
      )
      return optimizer.apply_gradients(pairs)
    if "window" in tools:
      offload = "all" if "offload" in tools else None
      optimizer = hr.AccumulatingOptimizer(optimizer, 2, offload=offload)
    return optimizer.minimize(self._loss_of(*batch))
