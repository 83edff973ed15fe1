"""A Keras model of one weight, whose updates can be worked out by hand."""

import numpy as np


def identity_loss(y, predicted):
  return predicted


def one_weight(keras, optimizer, cls=None, **options):
  """A model whose weight starts at 0, and has its input for a gradient."""
  x = keras.Input([1])
  layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
  model = (cls or keras.Model)(x, layer(x))
  model.compile(optimizer, identity_loss, **options)
  return model


def train_on_each(model, inputs):
  """Like `fit` with batches of one, but leaves the last window open."""
  for x in np.float32(inputs)[:, None, None]:
    model.train_on_batch(x, x)


def after_epoch(keras, function):
  """Returns `fit`'s arguments to call a function before the last update."""
  call = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: function())
  return {"callbacks": [call]}


def fit(model, inputs, batch_size=1, **options):
  """Trains a `one_weight` model on these gradients, and returns its weight."""
  x = np.float32(inputs)[:, None]
  model.fit(x, x, batch_size, verbose=0, shuffle=False, **options)
  return model.get_weights()[0].item()
