"""Two Horovod ranks, through `all_reduce`."""

import time

import horovod.tensorflow as hvd
import tensorflow.compat.v1 as tf

from .._src.testing import cluster_testlib as job
from .._src.testing import horovod_testlib
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer


def all_reduce(tensors):
  return [hvd.allreduce(tensor, op=hvd.Sum) for tensor in tensors]


def whole_job(offload=None):
  batch = lib.placeholders()
  opt = job.optimizer(all_reduce=all_reduce, offload=offload)
  step = tf.train.get_or_create_global_step()
  with tf.device(lib.CPUS[1] if offload else None):
    loss = job.loss(batch, lib.weights())
  train_op = opt.minimize(loss, step, weight=tf.size(batch[2]))
  flush = opt.flush()
  with lib.start() as session:
    for parts in job.RUNS:
      session.run(train_op, {batch: parts[hvd.rank()]})
    session.run(flush)
    return lib.values(session), session.run(opt.counters)._asdict()


def broadcast_in_mid_window():
  opt = AccumulatingOptimizer(
    lib.SGD(1.0), 2, all_reduce=lambda ts: hvd.grouped_allreduce(ts, op=hvd.Sum)
  )
  r = lib.Rig(opt)
  broadcast = hvd.broadcast_variables(tf.global_variables(), 0)
  with lib.start() as session:
    r.run(session, 1 + 2 * hvd.rank())
    session.run(broadcast)
    return r.run(session, 1 + 2 * hvd.rank())


def two_optimizers_in_one_run():
  def trained(gradient, slow_rank):
    def arrive():  # The ranks reach the two reductions in opposite orders.
      time.sleep(0.3 * (hvd.rank() == slow_rank))
      return gradient

    w = tf.Variable(0.0)
    loss = w * tf.to_float(tf.reshape(tf.py_func(arrive, [], tf.int64), []))
    opt = AccumulatingOptimizer(lib.SGD(1.0), 2, all_reduce=all_reduce)
    return w, opt.minimize(loss, var_list=[w])

  weights, train_ops = zip(trained(1, 0), trained(100, 1))
  options = tf.GraphOptions()
  options.rewrite_options.disable_meta_optimizer = True  # It renames ops.
  with lib.start(graph_options=options) as session:
    for _ in range(2):
      session.run(train_ops)
    return [float(w) for w in session.run(weights)]


def one_step_and_another_fetch_on_rank_0():
  """Grappler optimises once more there, and the totals are constant."""
  w, table = tf.Variable(0.0), tf.Variable([0.0, 0.0])
  others = [tf.Variable(tf.zeros(shape)) for shape in ([1], [1, 1], [2, 3])]
  terms = [w, tf.gather(table, [1]), *others]
  loss = (1.0 + 2 * hvd.rank()) * sum(map(tf.reduce_sum, terms))
  opt = AccumulatingOptimizer(lib.SGD(1.0), 1, all_reduce=all_reduce)
  train_op = opt.minimize(loss)
  with lib.start() as session:
    for i in range(4):
      session.run([train_op, loss] if hvd.rank() == 0 and i % 2 else train_op)
    means = [float(x.mean()) for x in session.run([w, *others])]
    return [means, session.run(table).tolist()]


def one_more_cond_on_rank_0():
  if hvd.rank() == 0:
    tf.cond(tf.placeholder(tf.bool, []), lambda: 1.0, lambda: 2.0)
  r = lib.Rig(AccumulatingOptimizer(lib.SGD(1.0), 2, all_reduce=all_reduce))
  flush = r.opt.flush()
  with lib.start() as session:
    r.run(session, *[1 + 2 * hvd.rank()] * 3)
    session.run(flush)
    return float(session.run(r.w))


def unlike_ranks():
  tf.disable_eager_execution()
  hvd.init()
  results = []
  for case in one_step_and_another_fetch_on_rank_0, one_more_cond_on_rank_0:
    for _, *mode in lib.MAIN_MODES:
      with lib.graph(*mode):
        results.append(case())
  hvd.shutdown()
  return results


def rank():
  tf.disable_eager_execution()
  hvd.init()
  results = []
  for _, *mode in lib.MAIN_MODES:
    with lib.graph(*mode):
      values, counters = whole_job()
    with lib.graph(*mode):
      after_broadcast = broadcast_in_mid_window()
    with lib.graph(*mode):
      results.append(
        [values, counters, after_broadcast, two_optimizers_in_one_run()]
      )
  hvd.shutdown()
  return results


def offloading_rank():
  tf.disable_eager_execution()
  hvd.init()
  results = []
  for offload in "slots", "all":
    with lib.graph():
      results.append(whole_job(offload))
  hvd.shutdown()
  return results


class HorovodTest(job.TestCase):
  def test_offloading(self):
    with horovod_testlib.two_ranks() as environments:
      ranks = [self.spawn(offloading_rank, env=env) for env in environments]
      for values, counters in ranks[0].result() + ranks[1].result():
        self.assertSameValues(values, job.whole_batches())
        self.assertEqual(counters, job.LAST_COUNTERS)

  def test_two_ranks(self):
    want = job.whole_batches()
    with horovod_testlib.two_ranks() as environments:
      ranks = [self.spawn(rank, env=env) for env in environments]
      results = [entry for each in ranks for entry in each.result()]
    self.assertLen(results, 4)
    for values, counters, after_broadcast, pair in results:
      self.assertSameValues(values, want)
      self.assertEqual(counters, job.LAST_COUNTERS)
      self.assertEqual(after_broadcast, [-2])
      self.assertEqual(pair, [-1, -100])

  def test_ranks_that_differ(self):
    after_another_fetch, after_another_cond = [[-8] * 4, [0, -8]], -4
    want = [after_another_fetch] * 2 + [after_another_cond] * 2
    with horovod_testlib.two_ranks() as environments:
      ranks = [self.spawn(unlike_ranks, env=env) for env in environments]
      self.assertEqual([process.result() for process in ranks], [want] * 2)

  def test_distributed_optimizer_is_refused_in_either_order(self):
    with lib.graph():
      with self.assertRaisesRegex(ValueError, "Drop it and pass `all_reduce="):
        AccumulatingOptimizer(hvd.DistributedOptimizer(lib.SGD(1.0)), 2)
      outer = hvd.DistributedOptimizer(AccumulatingOptimizer(lib.SGD(1.0), 2))
      with self.assertRaisesRegex(ValueError, "Drop it and pass `all_reduce="):
        lib.Rig(outer)


if __name__ == "__main__":
  tf.test.main()
