"""Keras beside the rest: imports, workers, and the v1 wrappers."""

import importlib
import json
import os
import unittest
from unittest import mock

import numpy as np
import tensorflow as tf

from .. import headroom as hr
from .._src.keras import sizing
from .._src.testing import cluster_testlib, training_testlib
from .._src.testing import keras_testlib as lib

v1 = tf.compat.v1


def worker(rank, addresses, package):
  """The weights and history of plain `fit`, and of ours, on one of two."""
  task = {"type": "worker", "index": rank}
  os.environ["TF_CONFIG"] = json.dumps(
    {"cluster": {"worker": addresses}, "task": task}
  )
  strategy = tf.distribute.MultiWorkerMirroredStrategy()
  keras = importlib.import_module(package)
  data = tf.data.Dataset.from_tensor_slices(
    (lib.normal(32, 3), lib.normal(32, 2, seed=1), np.abs(lib.normal(32)))
  )

  def fit(batch, wrap=lambda opt: opt, enable=lambda model: model):
    keras.utils.set_random_seed(1)
    with strategy.scope():
      model = enable(lib.dense(keras))
      model.compile(wrap(keras.optimizers.SGD(0.1, momentum=0.5)), "mse")
    history = model.fit(data.batch(batch), epochs=2, verbose=0).history
    return [*model.get_weights(), history["loss"]]

  def both(model):
    return hr.keras.enable_recomputation(
      hr.keras.enable_microbatching(model, 3)
    )

  def auto(model):
    return hr.keras.enable_microbatching(model, "auto")

  def choose_on_one(meter, budget, recomputes):
    """The second worker alone runs more trials, and wants a split."""
    choice = choose(meter, budget, recomputes)
    if not rank:
      return choice
    setting = choice.setting._replace(size=3, recomputes=True)
    meter.measure(setting, 3)
    return choice._replace(setting=setting)

  def fit_with_no_room_on_one():
    budget = 1 if rank else None
    try:
      fit(
        16,
        enable=lambda model: hr.keras.enable_microbatching(
          model, "auto", memory_budget=budget
        ),
      )
    except ValueError as error:
      return str(error)

  choose = sizing.choose
  with mock.patch.object(sizing, "choose", choose_on_one):
    uneven = fit(16, enable=auto)
  return {
    "uneven": uneven,
    "error": fit_with_no_room_on_one(),
    "plain": fit(16),
    "split": fit(16, enable=both),
    "window": fit(8, lambda opt: hr.keras.AccumulatingOptimizer(opt, 2)),
  }


class KerasTest(lib.TestCase, cluster_testlib.TestCase):
  @lib.each_keras
  def test_two_workers(self, keras):
    if lib.is_3(keras):
      self.skipTest("Stock Keras 3's `fit` fails on more than one worker.")
    addresses = cluster_testlib.free_addresses(2)
    workers = [
      self.spawn(worker, rank=i, addresses=addresses, package=keras.__name__)
      for i in range(2)
    ]
    results = [each.result() for each in workers]
    self.assertIn("Another worker found no", results[0]["error"])
    self.assertIn("does not fit", results[1]["error"])
    for found in results:
      self.assertAllClose(found["split"], found["plain"], 0, 1e-5)
      self.assertAllClose(found["uneven"], found["plain"], 0, 1e-5)
      self.assertAllClose(found["window"][:-1], found["plain"][:-1], 0, 1e-5)
      self.assertNotEqual(*found["plain"][-1])

  def test_a_v1_wrapper_names_the_class_for_a_keras_optimizer(self):
    for wrap in (
      hr.RecomputingOptimizer,
      lambda o: hr.AccumulatingOptimizer(o, 2),
    ):
      with self.assertRaisesRegex(ValueError, "hr.keras.AccumulatingOptimizer"):
        wrap(tf.keras.optimizers.SGD())

  @unittest.skipIf(lib.PACKAGES, "This Keras is supported.")
  def test_an_older_keras_is_told_of_the_v1_wrappers(self):
    with self.assertRaisesRegex(ValueError, "Keras 2.15"):
      hr.keras.enable_microbatching(tf.keras.Sequential(), 2)

  @unittest.skipUnless(training_testlib.IS_TF1, "It is about 1.15's layers.")
  def test_the_layers_of_1_15_train_with_the_v1_wrappers(self):
    ids, y = np.arange(24).reshape(8, 3) % 7, lib.normal(8, 2)
    layers = tf.keras.layers

    def train(wrap, steps):
      with tf.Graph().as_default(), v1.Session() as session:
        x, target = (
          v1.placeholder("int32", [None, 3]),
          v1.placeholder("float32"),
        )
        model = tf.keras.Sequential(
          [layers.Embedding(7, 4), layers.GRU(3), layers.Dense(2)]
        )
        loss = tf.reduce_mean(tf.square(model(x) - target))
        train_op = wrap(v1.train.GradientDescentOptimizer(0.5)).minimize(loss)
        session.run(v1.global_variables_initializer())
        for i, w in enumerate(model.weights):
          w.load(lib.normal(*w.shape.as_list(), seed=i), session)
        for part in zip(np.split(ids, steps), np.split(y, steps)):
          session.run(train_op, dict(zip((x, target), part)))
        return session.run(model.weights)

    def wrap(opt):
      return hr.AccumulatingOptimizer(hr.RecomputingOptimizer(opt), 4)

    want = train(lambda opt: opt, 1)
    self.assertNotAllClose(want[0], lib.normal(7, 4))
    self.assertAllClose(train(wrap, 4), want, atol=1e-5)


if __name__ == "__main__":
  tf.test.main()
