"""Models and assertions for the tests of `find_micro_batch_size`."""

import contextlib
from unittest import mock

import tensorflow.compat.v1 as tf

from ... import peak_memory
from ...accumulating_optimizer import AccumulatingOptimizer
from ..diagnostics.memory import report, traces
from ..graph import traversal
from . import recompute_testlib as models
from . import training_testlib

MIB = 2**20
Adam = tf.train.AdamOptimizer


def dense(x):
  return tf.reduce_mean(tf.square(models.chain(x, 8)))


def window(**options):
  return AccumulatingOptimizer(Adam(), 2, **options)


def applied(opt, loss):
  pairs = opt.compute_gradients(loss)
  return pairs, opt.apply_gradients(pairs)


def computed_last(loss, train_op):
  """The loss, in the order in which its last op runs after all the others."""
  assert loss.op.type == "Mean"
  with tf.control_dependencies([train_op]):
    if loss.op in traversal.ancestors([train_op]):  # Then it cannot be late.
      return tf.identity(loss)
    return tf.reduce_mean(loss.op.inputs[0])


def true_peak(session, fetches, feed):
  # The meter counts a copy twice in the first update, which makes it.
  for _ in range(2):
    session.run(fetches, feed)
  reports = [
    peak_memory.measure_peak_memory(session, fetches, feed) for _ in range(2)
  ]
  return max(max(x.total_bytes.values()) for x in reports)


@training_testlib.cpu_only("The budgets are those of the CPU's kernels.")
class TestCase(training_testlib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(tf.Graph().as_default())
    self.probes = []
    run = traces.run

    def run_and_record(*args, **kwargs):
      results, trace = run(*args, **kwargs)
      self.probes.append(trace)
      return results, trace

    self.enter(mock.patch.object(traces, "run", run_and_record))

  def start(self, **config):
    # With one thread, ops come in the same order in each run of a session.
    session = training_testlib.start(inter_op_parallelism_threads=1, **config)
    return self.enter(contextlib.closing(session))

  def assertFills(self, budget, plan, sessions, step, feed):
    for trace in list(self.probes):
      probed = report.build_report(trace, step.graph).total_bytes
      self.assertLessEqual(max(probed.values()), budget)
    peak = max(true_peak(session, step, feed) for session in sessions)
    self.assertBetween(peak / budget, 0.85, 1)
    self.assertBetween(plan.peak_bytes / budget, 0.85, 1)
