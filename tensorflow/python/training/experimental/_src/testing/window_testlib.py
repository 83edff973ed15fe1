"""Weighs the gradients of micro-batches as a window does by default.

A model maps a `Batch` to a loss. It takes its weights from that batch too, so
that it runs in a Session's graph and in a `tf.function`.
"""

import collections
import contextlib

import numpy as np
import tensorflow.compat.v1 as tf

from ..accumulation import exactness, settings
from . import training_testlib as lib

LENGTHS = [5, 4, 5, 1, 2, 1, 3, 2, 4]
UNEVEN, EVEN = (4, 2, 3), (3, 3, 3)

Style = collections.namedtuple("Style", "sizes is_static uses_tape is_v2")
STYLES = {
  "v1": Style(UNEVEN, False, False, False),
  "v2": Style(UNEVEN, False, False, True),
  "static": Style(EVEN, True, False, False),
  "singles": Style((1,) * 9, True, False, True),
  # Each size has a trace of its own.
  "retraced": Style((4, 2, 1, 2), True, True, True),
  # As under `fit`, the first size is static, and the others share a trace.
  "relaxed": Style((4, 2, 3), "first", True, True),
}


def make_arrays(lengths=LENGTHS):
  random, count = np.random.RandomState(0), len(lengths)
  mask = np.arange(5) < np.array(lengths)[:, None]
  return dict(
    x=np.float32(random.randn(count, 3)),
    y=np.float32(random.randn(count)),
    ids=np.int32(random.randint(1, 7, [count, 5]) * mask),
    mask=np.float32(mask),
    lengths=np.int32(lengths),
    shares=np.float32(random.rand(count) + 0.1),
  )


class Batch:
  """Has the tensors of `make_arrays` as attributes, and makes weights."""

  def __init__(self, tensors, weights):
    vars(self).update(tensors)
    self.weights, self._count = weights, 0

  def weight(self, *shape):
    if self._count == len(self.weights):
      values = np.random.RandomState(self._count).randn(*shape) / 2
      with tf.init_scope():
        self.weights.append(tf.Variable(np.float32(values)))
    self._count += 1
    return self.weights[self._count - 1]

  def dense(self, x, units=4):
    kernel = self.weight(x.shape.as_list()[-1], units)
    return tf.tensordot(x, kernel, 1) + self.weight(units)

  def hidden(self):
    return tf.tanh(self.dense(self.x))

  def errors(self, hidden=None):
    hidden = self.hidden() if hidden is None else hidden
    return tf.square(self.dense(hidden, 1)[:, 0] - self.y)

  def mse(self, hidden=None):
    return tf.reduce_mean(self.errors(hidden))

  def rows(self):
    return tf.gather(self.weight(7, 4), self.ids)

  def token_losses(self, hidden=None):
    logits = self.dense(self.rows() if hidden is None else hidden, 7)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(
      labels=self.ids, logits=logits
    )

  def token_sum(self, hidden=None):
    return tf.reduce_sum(self.token_losses(hidden) * self.mask)

  def penalty(self):
    return 0.1 * tf.add_n([tf.nn.l2_loss(x) for x in self.weights])


def make_weigher(steps):
  """Returns a function from gradients and variables to their weight."""
  weigher = exactness.Weigher(exactness.SESSION_API)

  def weigh(pairs):
    weight = weigher.choose_weight(settings.make_settings(steps), pairs, None)
    return tf.cast(1 if weight is None else weight.value, tf.float64)

  return weigh


def average(runs):
  """Takes each micro-batch's gradients and weight, and returns their mean."""
  gradients, weights = zip(*runs)
  return [np.average(x, 0, weights) for x in zip(*gradients)]


def accumulate(model, style, arrays):
  return average(_run(model, style, arrays, make_weigher(len(style.sizes))))


def differentiate_whole(model, arrays):
  style = Style([len(arrays["x"])], False, False, True)
  ((gradients, _),) = _run(model, style, arrays, lambda _: tf.ones([]))
  return gradients


def _run(model, style, arrays, weigh):
  """Returns each micro-batch's dense gradients, and its weight."""
  variables = []

  def step(inputs):
    tape = tf.GradientTape() if style.uses_tape else contextlib.ExitStack()
    with tape:
      loss = model(Batch(inputs, variables))
    differentiate = tape.gradient if style.uses_tape else tf.gradients
    pairs = zip(differentiate(loss, variables), variables)
    pairs = [(g, v) for g, v in pairs if g is not None]
    return [tf.convert_to_tensor(g) for g, _ in pairs], weigh(pairs)

  with lib.graph(style.is_v2, style.is_v2):
    steps, results = {}, []
    sizes = {True: sorted(set(style.sizes))[::-1], False: [None]}.get(
      style.is_static, [style.sizes[0], None]
    )
    for size in sizes:
      inputs = {
        name: tf.placeholder(x.dtype, [size, *x.shape[1:]], name)
        for name, x in arrays.items()
      }
      traced = tf.function(step, autograph=False) if style.uses_tape else step
      steps[size] = inputs, traced(inputs)
    with start() as session:
      for size, end in zip(style.sizes, np.cumsum(style.sizes)):
        inputs, fetches = steps[size if size in steps else None]
        feeds = {
          inputs[name]: x[end - size : end] for name, x in arrays.items()
        }
        results.append(session.run(fetches, feeds))
  return results


def start():
  """Starts a session without Grappler, which costs more than these runs do."""
  options = tf.GraphOptions()
  options.rewrite_options.disable_meta_optimizer = True
  return lib.start(graph_options=options)
