"""The loop over chunks against NumPy's loss and gradients."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..testing import training_testlib as lib
from . import chunked_cross_entropy


class ChunkedCrossEntropyTest(lib.TestCase):
  @parameterized.parameters((3, 0.0, True), (4, 0.2, False))
  def test_the_sum_and_its_gradients(self, chunk_size, smoothing, training):
    random = np.random.RandomState(0)
    hidden, weights, table, bias = arrays = [
      random.normal(size=shape) for shape in ([7, 3], [7], [10, 3], [10])
    ]
    labels = random.randint(10, size=7)
    exponentials = np.exp(hidden @ table.T + bias)
    probabilities = exponentials / exponentials.sum(1, keepdims=True)
    targets = np.eye(10)[labels] * (1 - smoothing) + smoothing / 10
    losses = -(targets * np.log(probabilities)).sum(1)
    logit_grads = (probabilities - targets) * weights[:, None]
    want = [
      losses @ weights,
      logit_grads @ table,
      losses,
      logit_grads.T @ hidden,
      logit_grads.sum(0),
    ]

    self.enter(lib.graph())
    inputs = chunked_cross_entropy.Inputs(*map(tf.constant, arrays))
    options = chunked_cross_entropy.Options(
      smoothing, None, 0.0, "sum", chunk_size, training
    )
    loss = tf.reduce_sum(
      chunked_cross_entropy.weigh_losses(inputs, tf.constant(labels), options)
    )
    fetches = [loss, *tf.gradients(loss, inputs.tensors())]
    for got, wanted in zip(self.enter(lib.start()).run(fetches), want):
      self.assertAllClose(got, wanted, rtol=0, atol=1e-12)


if __name__ == "__main__":
  tf.test.main()
