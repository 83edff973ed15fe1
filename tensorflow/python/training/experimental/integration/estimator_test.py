"""The window under `tf.estimator`, alone and with MirroredStrategy."""

import functools
import os
import re
import unittest

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .._src.testing import cluster_testlib as job
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer
from ..microbatch import two_pass_gradients
from ..saver import Saver
from ..status_hook import StatusHook

lib.use_two_cpus()


def estimator(model_fn, folder, replicas=1):
  config = tf.estimator.RunConfig(
    folder,
    train_distribute=lib.mirrored() if replicas == 2 else None,
    session_config=tf.ConfigProto(device_count={"CPU": 2}),
    log_step_count_steps=None,
  )
  return tf.estimator.Estimator(model_fn, config=config)


def scalar_model(make_optimizer, weighted=False, saver=None, total=False):
  """One weight; each example is its own gradient."""

  def model_fn(features, mode):
    w = tf.get_variable("w", initializer=0.0)
    loss = tf.losses.compute_weighted_loss(
      w * features, reduction="weighted_sum" if total else "weighted_mean"
    )
    extra = {"weight": tf.size(features)} if weighted else {}
    step = tf.train.get_global_step()
    train_op = make_optimizer().minimize(loss, step, **extra)
    scaffold = tf.train.Scaffold(saver=saver and saver())
    return tf.estimator.EstimatorSpec(
      mode, loss=loss, train_op=train_op, scaffold=scaffold
    )

  return model_fn


def scalars(*values):
  return lambda: tf.data.Dataset.from_tensor_slices(np.float32(values)).batch(1)


def window(steps=2, **options):
  return AccumulatingOptimizer(
    lib.SGD(1.0), steps, loss_scale="dynamic", **options
  )


def scale_outside(**options):
  inner = AccumulatingOptimizer(lib.SGD(1.0), 2, **options)
  return MixedPrecisionLossScaleOptimizer(inner, "dynamic")


@unittest.skipUnless(hasattr(tf, "estimator"), "Estimator ends with 2.15.")
class EstimatorTest(lib.TestCase):
  @parameterized.parameters(1, 2)
  def test_the_hook_logs_each_windows_loss(self, replicas):
    def model_fn(features, mode):
      loss = tf.reduce_mean(tf.get_variable("w", initializer=0.0) * features)
      opt = window(2 // replicas)
      return tf.estimator.EstimatorSpec(
        mode,
        loss=loss,
        train_op=opt.minimize(loss, tf.train.get_global_step()),
        training_hooks=[StatusHook(opt, every_n_updates=1)],
      )

    with self.assertLogs("absl", "INFO") as logs:
      estimator(model_fn, self.path(), replicas).train(
        scalars(1, 3, 10, 30, 100, 300)
      )
    found = re.findall(
      r" loss = (\S+), gradient_norm = (\S+),", " ".join(logs.output)
    )
    self.assertAllClose(np.float32(found), [[0, 2], [-40, 20], [-4400, 200]])

  def test_two_passes_average_over_replicas(self):
    def model_fn(features, mode):
      w = tf.get_variable("w", initializer=0.0)
      opt = window(1)
      loss, pairs = two_pass_gradients(
        lambda x: w * x,
        lambda y: tf.reduce_sum(y) + 10 * w,
        features,
        1,
        optimizer=opt,
      )
      train_op = opt.apply_gradients(pairs, tf.train.get_global_step())
      return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    model = estimator(model_fn, self.path(), 2).train(scalars(1, 3))
    self.assertEqual(model.get_variable_value("w"), -12)

  @parameterized.parameters(1, 2)
  def test_the_whole_job_then_evaluation_and_export(self, replicas):
    folder = self.path()

    def model_fn(features, mode):
      batch = features["x"], features["ids"], features["y"]
      loss = job.loss(batch, lib.weights())
      if mode != tf.estimator.ModeKeys.TRAIN:
        return tf.estimator.EstimatorSpec(mode, {"loss": loss[None]}, loss)
      opt = job.optimizer(steps=4 // replicas)
      step = tf.train.get_global_step()
      train_op = opt.minimize(loss, step, weight=tf.size(batch[2]))
      return tf.estimator.EstimatorSpec(
        mode,
        loss=tf.where(tf.is_finite(loss), loss, 0.0),  # For the NaN hook.
        train_op=train_op,
        training_hooks=[StatusHook(opt, output_dir=folder)],
      )

    def input_fn(parts):
      return lambda: tf.data.Dataset.from_generator(
        lambda: (dict(zip(("x", "ids", "y"), part)) for part in parts),
        {"x": tf.float32, "ids": tf.int32, "y": tf.float32},
        {"x": [None, 3], "ids": [None, 2], "y": [None]},
      )

    model = estimator(model_fn, folder, replicas)
    parts = [part for run in job.RUNS for part in run]
    model.train(input_fn(parts))
    want = job.whole_batches()
    got = {name: model.get_variable_value(name) for name in want}
    self.assertSameValues(got, want)
    self.assertEqual(
      model.get_variable_value("AccumulatingOptimizer/skipped_updates"), 1
    )

    evaluated = model.evaluate(input_fn(parts[:1]))
    self.assertEqual(evaluated["global_step"], want["global_step"])

    def serving():
      features = dict(zip(("x", "ids", "y"), lib.placeholders()))
      return tf.estimator.export.ServingInputReceiver(features, features)

    exported = model.export_saved_model(os.path.join(folder, "out"), serving)
    with lib.graph(), tf.Session() as session:
      loaded = tf.saved_model.load(session, ["serve"], exported)
      signature = loaded.signature_def["serving_default"]
      names = [signature.inputs[key].name for key in ("x", "ids", "y")]
      served = session.run(
        signature.outputs["loss"].name, dict(zip(names, parts[0]))
      )
    self.assertAllClose(served[0], evaluated["loss"])

  @parameterized.parameters(1, 2)
  def test_max_steps_counts_updates_and_training_resumes(self, replicas):
    model = estimator(scalar_model(window), self.path(), replicas)
    for gradient, max_steps, want in (1, 3, -3), (10, 5, -23):
      model.train(scalars(*[gradient] * 100), max_steps=max_steps)
      self.assertEqual(model.get_variable_value("w"), want)
      self.assertEqual(model.get_variable_value("global_step"), max_steps)

  @parameterized.parameters(
    (window, False, False, -2),
    (window, True, False, -2),
    (window, False, True, -4),
    (window, True, True, -2),
    (scale_outside, True, False, -2),
  )
  def test_division_by_the_replica_count(self, make, weighted, total, want):
    make = functools.partial(make, reduction="mean" if total else "auto")
    model = estimator(scalar_model(make, weighted, total=total), self.path(), 2)
    model.train(scalars(1, 3, 1, 3))
    self.assertEqual(model.get_variable_value("w"), want)

  def test_weight_refuses_gradients_of_unknown_origin(self):
    def model_fn(features, mode):
      loss = tf.reduce_mean(tf.get_variable("w", []) * features)
      sgd = lib.SGD(1.0)
      pairs = sgd.compute_gradients(loss)
      AccumulatingOptimizer(sgd, 2).apply_gradients(pairs, weight=1)

    with self.assertRaisesRegex(ValueError, "divided a loss by the replica"):
      estimator(model_fn, self.path(), 2).train(scalars(1, 3))

  @parameterized.parameters(1, 2)
  def test_our_saver_starts_from_a_plain_checkpoint(self, replicas):
    folder = self.path()
    estimator(scalar_model(lambda: lib.SGD(1.0)), folder).train(scalars(5))
    model = estimator(scalar_model(window, saver=Saver), folder, replicas)
    model.train(scalars(*[1, 3] * replicas))
    self.assertEqual(model.get_variable_value("w"), -7)

  def test_the_flush_comes_before_the_evaluation_and_the_export(self):
    folder = self.path()

    def model_fn(features, mode, config):
      w = tf.get_variable("w", initializer=0.0)
      if mode != tf.estimator.ModeKeys.TRAIN:
        return tf.estimator.EstimatorSpec(mode, {"w": 1 * w[None]}, 1 * w)
      opt, loss = window(), tf.reduce_mean(w * features)
      train_op = opt.minimize(loss, tf.train.get_global_step())
      hooks = [StatusHook(opt, output_dir=config.model_dir)]
      return tf.estimator.EstimatorSpec(
        mode, loss=loss, train_op=train_op, training_hooks=hooks
      )

    def serving():
      x = tf.placeholder(tf.float32, [None])
      return tf.estimator.export.TensorServingInputReceiver(x, x)

    exporter = tf.estimator.LatestExporter("last", serving)
    evaluated, (exported,) = tf.estimator.train_and_evaluate(
      estimator(model_fn, folder),
      tf.estimator.TrainSpec(scalars(1, 3, 10)),
      tf.estimator.EvalSpec(scalars(0), exporters=exporter, throttle_secs=0),
    )
    served = os.path.join(exported.decode(), "variables", "variables")
    found = [tf.train.load_variable(path, "w") for path in (folder, served)]
    self.assertEqual([*found, evaluated["loss"]], [-12] * 3)

  def test_canned_estimators(self):
    column = tf.feature_column.numeric_column("x")

    def input_fn():
      return tf.data.Dataset.from_tensors(({"x": [[1.0]]}, [[2.0]])).repeat()

    early = MixedPrecisionLossScaleOptimizer(lib.SGD(0.125), "dynamic")
    model = tf.estimator.LinearRegressor([column], self.path(), optimizer=early)
    model.train(input_fn, max_steps=1)
    bias = model.get_variable_value("linear/linear_model/bias_weights")
    self.assertEqual(bias, [0.5])

    def train_combined(**options):
      opt = AccumulatingOptimizer(lib.SGD(0.1), 4, **options)
      model = tf.estimator.DNNLinearCombinedRegressor(
        self.path(), [column], opt
      )
      model.train(input_fn, max_steps=1)

    with self.assertRaisesRegex(ValueError, "the loss is summed"):
      train_combined()
    with lib.warnings() as logged:
      train_combined(reduction="sum")
    self.assertLen(logged, 1)
    self.assertIn("it counts micro-batches", logged[0])

  @parameterized.parameters((True, -7, 0), (False, -3.5, 1))
  def test_a_window_that_only_a_flush_ends(self, chained, want, warnings):
    def model_fn(features, mode):
      loss = tf.reduce_mean(tf.get_variable("w", initializer=0.0) * features)
      opt = window(None)
      train_op = opt.minimize(loss, tf.train.get_global_step())
      if chained:
        with tf.control_dependencies([train_op]):
          train_op = tf.cond(opt.status.micro_step >= 2, opt.flush, tf.no_op)
      hooks = [StatusHook(opt, output_dir=folder)]
      return tf.estimator.EstimatorSpec(
        mode, loss=loss, train_op=train_op, training_hooks=hooks
      )

    folder = self.path()
    with lib.warnings() as logged:
      model = estimator(model_fn, folder).train(scalars(1, 3, 4, 6))
    self.assertEqual(model.get_variable_value("w"), want)
    self.assertLen([x for x in logged if "never reaches" in x], warnings)


if __name__ == "__main__":
  tf.test.main()
