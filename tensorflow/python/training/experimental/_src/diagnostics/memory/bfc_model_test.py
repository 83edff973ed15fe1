"""The model of the BFC allocator, and the search under the real one."""

import os
import subprocess
import sys

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ....accumulating_optimizer import AccumulatingOptimizer
from ....micro_batch_size import find_micro_batch_size
from ...testing import recompute_testlib as models
from ...testing import training_testlib
from . import bfc_model, traces

MIB = 2**20


def serves(limit, first_region, *script):
  """Sizes are in MiB. A negative one frees the oldest buffer of that size."""
  live, events = [], []
  for mib in script:
    if mib > 0:
      live.append(traces.Buffer(traces.Step("", "", 0), "", mib * MIB))
      events.append(bfc_model.Event(live[-1], True))
    else:
      freed = next(buffer for buffer in live if buffer.size == -mib * MIB)
      live.remove(freed)
      events.append(bfc_model.Event(freed, False))
  return bfc_model.Pool(limit * MIB, first_region * MIB).serves(events)


class PoolTest(tf.test.TestCase):
  def test_a_tensor_needs_one_chunk_and_free_neighbours_merge(self):
    self.assertFalse(serves(16, 16, 4, 3, 4, -4, 6))
    self.assertTrue(serves(16, 16, 4, 3, 4, -4, -3, 6))

  def test_a_chunk_under_twice_the_request_is_not_split(self):
    self.assertFalse(serves(16, 16, 9, 1))
    self.assertTrue(serves(16, 16, 8, 1))

  def test_regions_are_never_joined(self):
    self.assertFalse(serves(14, 2, 2, 4, 8, -2, -4, -8, 9))
    self.assertTrue(serves(14, 2, 9))


def find_and_train(name, mib):
  """Prints the size that is found and its peak, once it has trained."""
  tf.disable_eager_execution()
  x = tf.placeholder(tf.float32, [None, 128])
  optimizer = tf.train.AdamOptimizer()
  if name == "in_batch":
    h = models.dense(x)
    h = tf.nn.log_softmax(tf.matmul(h, h, transpose_b=True))
  elif name == "window":  # Its update moves the sums around in the pool.
    h = models.chain(models.dense(x, 512), 8)
    optimizer = AccumulatingOptimizer(optimizer, 2)
  else:
    h = models.chain(x, 8)
  loss = tf.reduce_mean(h)
  pairs = optimizer.compute_gradients(loss)
  train_op = optimizer.apply_gradients(pairs)
  with training_testlib.start() as session:
    sample = {x: np.ones([1, 128])}
    plan = find_micro_batch_size(session, pairs, sample, mib * MIB)
    for _ in range(8):
      session.run([train_op, loss], {x: models.normal(plan.size, 128)})
  print(plan.size, plan.peak_bytes)


@training_testlib.cpu_only("It gives the CPU a GPU's allocator.")
class RealPoolTest(training_testlib.TestCase):
  def share_used(self, name, budget_mib, pool_mib):
    """Runs in a new process, since a process chooses its allocator once."""
    code = (
      f"import importlib; test = importlib.import_module({__spec__.name!r}); "
      f"test.find_and_train({name!r}, {budget_mib})"
    )
    environment = dict(
      os.environ,
      TF_CPP_MIN_LOG_LEVEL="1",  # Running out of memory is a warning.
      TF_CPU_ALLOCATOR_USE_BFC="true",
      TF_CPU_BFC_MEM_LIMIT_IN_MB=str(pool_mib),
      TF_ENABLE_ONEDNN_OPTS="0",
    )
    child = subprocess.run(
      [sys.executable, "-c", code],
      env=environment,
      capture_output=True,
      text=True,
    )
    self.assertEqual(child.returncode, 0, child.stderr[-2000:])
    self.assertNotIn("ran out of memory", child.stderr)  # Nor in a probe.
    size, peak = map(int, child.stdout.split())
    self.assertGreater(size, 0)
    return peak / (budget_mib * MIB)

  @parameterized.parameters(("dense", 100), ("in_batch", 64), ("window", 72))
  def test_it_trains_in_a_pool_as_large_as_the_budget(self, name, mib):
    self.assertBetween(self.share_used(name, mib, mib), 0.65, 1)

  def test_a_larger_pool_costs_none_of_the_budget(self):
    self.assertBetween(self.share_used("dense", 20, 1000), 0.95, 1)


if __name__ == "__main__":
  tf.test.main()
