"""The private names of Keras, and what happens when one of them moves."""

import contextlib
from unittest import mock

import tensorflow as tf

from ... import keras_api
from ..compat import tf_compat
from ..testing import keras_testlib as lib
from . import compat

X, Y = lib.normal(4, 3), lib.normal(4, 2)


@contextlib.contextmanager
def removed(owner, name):
  value = vars(owner)[name]
  delattr(owner, name)
  try:
    yield
  finally:
    setattr(owner, name, value)


class PrivateNamesTest(lib.TestCase):
  def add_missing_names(self, keras):
    """Lists a name that lacks its module, its class, or its attribute."""
    major = 3 if lib.is_3(keras) else 2
    module = "layers.layer" if lib.is_3(keras) else "engine.base_layer"
    entries = [
      compat.PrivateName(major, owner, f"_gone_{i}", "do its check")
      for i, owner in enumerate(
        ["moved", module, f"{module}:Moved", f"{module}:Layer"]
      )
    ]
    table = compat.PRIVATE_NAMES + entries
    self.enter(mock.patch.object(compat, "PRIVATE_NAMES", table))
    return entries

  @lib.each_keras
  def test_keras_has_every_name(self, keras):
    self.assertEmpty(compat.find_missing_names(keras))

  @lib.each_keras
  def test_a_name_that_has_moved_is_found(self, keras):
    entries = self.add_missing_names(keras)
    self.assertEqual(compat.find_missing_names(keras), entries)

  @lib.each_keras
  def test_only_a_newer_keras_warns_and_only_once(self, keras):
    def enable_twice(major, minor):
      with mock.patch.object(keras, "__version__", f"{major}.{minor}.0"):
        with lib.warnings() as messages:
          for _ in range(2):
            keras_api.enable_microbatching(model, 2)
      return messages

    tf_compat.warn_of_missing_name.cache_clear()
    entries, model = self.add_missing_names(keras), lib.dense(keras)
    major, minor = compat.NEWEST_TESTED_KERAS[entries[0].major_version]
    self.assertEmpty(enable_twice(major, minor))
    messages = enable_twice(major, minor + 1)
    self.assertLen(messages, len(entries))
    self.assertRegex(messages[0], "Keras is newer.*`_gone_0`.*do its check")

  @lib.each_keras
  def test_a_name_that_the_weights_need_raises_on_any_version(self, keras):
    norm = keras.layers.BatchNormalization()
    if lib.is_3(keras):
      self.skipTest("The weights need no private name of Keras 3.")
    model = lib.dense(keras, norm)
    model.compile("sgd", "mse")
    keras_api.enable_microbatching(model, 2, batch_norm="per_micro_batch")
    for name in "_assign_moving_average", "_assign_new_value":
      with removed(type(norm).__base__, name):
        with self.assertRaisesRegex(RuntimeError, f"no `{name}`.*wrong weig"):
          tf.function(model.train_step)((X, Y))

  @lib.each_keras
  def test_an_unsupported_keras_is_refused(self, keras):
    model = lib.dense(keras)
    for patch, message in [
      (mock.patch.object(keras, "__version__", "2.14.0"), "2.15 or later"),
      (mock.patch.object(keras, "__version__", "3.1.1"), "least version"),
      (mock.patch.object(keras.backend, "backend", lambda: "jax"), "backend"),
    ]:
      with patch, self.assertRaisesRegex(ValueError, message):
        keras_api.enable_recomputation(model)


if __name__ == "__main__":
  tf.test.main()
