"""Tests of `float32_master_getter`."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from . import master_weights
from ._src.testing import training_testlib as lib


def _scope(**kwargs):
  return tf.variable_scope(
    "model", custom_getter=master_weights.float32_master_getter, **kwargs
  )


class MasterGetterTest(tf.test.TestCase, parameterized.TestCase):
  @parameterized.parameters(
    (tf.float16, False), ("float16", True), (tf.bfloat16, True)
  )
  def test_updates_too_small_for_the_half_type_add_up(self, dtype, resource):
    with tf.Graph().as_default(), tf.Session() as session:
      with _scope(use_resource=resource):
        weight = tf.get_variable("w", [], dtype, tf.ones_initializer())
      self.assertEqual(weight.dtype, tf.as_dtype(dtype))
      wide = tf.cast(weight, tf.float32)
      train = tf.train.GradientDescentOptimizer(2**-13).minimize(wide)
      session.run(tf.global_variables_initializer())
      session.run(train)
      [master] = tf.global_variables()
      self.assertEqual(master.name, "model/w:0")
      self.assertEqual(session.run([master, wide]), [1 - 2**-13, 1])
      for _ in range(63):
        session.run(train)
      self.assertEqual(session.run(wide), 1 - 2**-7)

  def test_other_requests_are_passed_on(self):
    with tf.Graph().as_default(), _scope():
      made = [
        tf.get_variable("mean", [2], tf.float16, trainable=False),
        tf.get_variable("double", [2], tf.float64),
        tf.get_variable("plain", [2]),
      ]
      self.assertEqual(
        [v.dtype.base_dtype for v in made], [tf.float16, tf.float64, tf.float32]
      )
      self.assertEqual(
        list(map(id, made)), list(map(id, tf.global_variables()))
      )

  def test_initial_values_in_the_half_type(self):
    value = np.float16([1.5, -3])
    with tf.Graph().as_default(), tf.Session() as session, _scope():
      for name, initializer in (
        ("array", value),
        ("tensor", tf.constant(value)),
      ):
        tf.get_variable(name, dtype=tf.float16, initializer=initializer)
      session.run(tf.global_variables_initializer())
      for master in session.run(tf.global_variables()):
        self.assertEqual(master.dtype, np.float32)
        self.assertAllEqual(master, value)
      with self.assertRaisesRegex(ValueError, "Have it return float32"):
        tf.get_variable(
          "function", dtype=tf.float16, initializer=lambda: tf.constant(value)
        )

  def test_the_half_type_may_come_from_the_first_value(self):
    with tf.Graph().as_default(), _scope():
      for i, value in enumerate(
        [np.ones(2, np.float16), tf.ones(2, tf.float16)]
      ):
        self.assertEqual(
          tf.get_variable(f"w{i}", initializer=value).dtype, tf.float16
        )
        self.assertEqual(
          tf.trainable_variables()[i].dtype.base_dtype, tf.float32
        )

  def test_partitions_reuse_and_regularizer(self):
    with tf.Graph().as_default(), tf.Session() as session:
      with _scope(
        dtype=tf.float16,
        reuse=tf.AUTO_REUSE,
        initializer=tf.constant_initializer(300),
        regularizer=tf.nn.l2_loss,  # Beyond float16.
        partitioner=tf.fixed_size_partitioner(2),
      ):
        tables = [tf.get_variable("table", [4, 2]) for _ in range(2)]
      self.assertLen(tf.global_variables(), 2)
      session.run(tf.global_variables_initializer())
      for table in session.run(tables):
        self.assertEqual(table.dtype, np.float16)
        self.assertAllEqual(table, np.full([4, 2], 300))
      self.assertEqual(session.run(tf.losses.get_regularization_loss()), 360000)

  def test_a_reused_layers_regularizer_counts_once(self):
    for partitioner in None, tf.fixed_size_partitioner(2):
      getter = master_weights.float32_master_getter
      with tf.Graph().as_default(), tf.variable_scope(
        "model", custom_getter=getter, partitioner=partitioner
      ):
        for reuse in False, True:
          lib.stock_layers().dense(
            tf.ones([1, 2], tf.float16),
            1,
            use_bias=False,
            kernel_initializer=tf.constant_initializer(3),
            kernel_regularizer=lambda k: tf.reduce_sum(k * k),
            name="dense",
            reuse=reuse,
          )
        with lib.start() as session:
          self.assertEqual(session.run(tf.losses.get_regularization_loss()), 18)


if __name__ == "__main__":
  tf.test.main()
