"""MultiWorkerMirroredStrategy, in two processes."""

import os
import time
import unittest

from absl.testing import parameterized
import tensorflow.compat.v1 as tf

from .._src.distribute import sparse_reduce
from .._src.testing import cluster_testlib as job
from .._src.testing import training_testlib as lib
from ..saver import Saver


def worker(rank, addresses, folder, restore=False):
  sparse_reduce._CHUNK_VALUES = 12  # So that a table takes several chunks.
  tf.disable_eager_execution()
  strategy, server, config = job.multi_worker(rank, addresses)

  opt = job.optimizer()
  with strategy.scope():
    model = lib.weights()
    step = tf.train.get_or_create_global_step()
  batch = lib.placeholders()
  train_op = lib.on_replicas(
    strategy,
    lambda _: opt.minimize(
      job.loss(batch, model), step, weight=tf.size(batch[2])
    ),
  )
  flush, saver = opt.flush(), Saver()
  twice = job.optimizer(all_reduce=list)
  with unittest.TestCase().assertRaisesRegex(ValueError, "sums over workers"):
    lib.on_replicas(strategy, lambda _: twice.minimize(job.loss(batch, model)))
  path = os.path.join(folder, "model")

  result = {"collectives": [], "kernel_sums": []}
  with tf.Session(server.target, config=config) as session:
    if restore:
      # A restore runs no collective, so the workers first meet in training.
      if rank == 1:
        job.wait_for(lambda: os.path.exists(path + ".begun"), "the chief")
        time.sleep(3)
      saver.restore(session, path)
      open(path + ".begun", "w").close()
      result["resumed"] = session.run(opt.counters)._asdict()
    else:
      session.run(tf.global_variables_initializer())
    for i, parts in enumerate(job.RUNS[4 if restore else 0 :]):
      traced = lib.trace(session, train_op, {batch: parts[rank]})
      sizes = lib.bytes_sent(traced, lambda node: "Collective" in node.op)
      reduced = lib.bytes_sent(
        traced, lambda node: "CollectiveReduce" in node.op
      )
      result["collectives"].append(len(sizes))
      result["kernel_sums"].append(sum(size >= 3 * 4 * 4 for size in reduced))
      if i == 4 and rank == 0:  # In mid-window, by the chief alone.
        saver.save(session, path, write_meta_graph=False)
    session.run(flush)
    result["values"] = lib.values(session)
    result["counters"] = session.run(opt.counters)._asdict()
  job.barrier(folder, f"done{restore}", rank)
  return result


def two_device_worker(rank, addresses, folder, sparse, offload):
  """The same job, with each micro-batch cut in two."""
  sparse_reduce._CHUNK_VALUES = 12
  tf.disable_eager_execution()
  strategy, server, config = job.multi_worker(rank, addresses, devices=2)
  with strategy.scope():
    model = lib.weights(sparse=sparse)
    step = tf.train.get_or_create_global_step()
  opt = job.optimizer(offload=offload)
  batches = [lib.placeholders() for _ in range(2)]
  train_op = lib.on_replicas(
    strategy,
    lambda i: opt.minimize(
      job.loss(batches[i], model), step, weight=tf.size(batches[i][2])
    ),
  )
  flush = opt.flush()
  with tf.Session(server.target, config=config) as session:
    session.run(tf.global_variables_initializer())
    for parts in job.RUNS:  # A worker's first device gets one example.
      halves = lib.cut(parts[rank], [1, len(parts[rank][2]) - 1])
      session.run(train_op, dict(zip(batches, halves)))
    session.run(flush)
    copies = session.run(strategy.experimental_local_results(model["table"]))
    result = lib.values(session), session.run(opt.counters)._asdict(), copies
  job.barrier(folder, "done", rank)
  return result


class MultiWorkerTest(job.TestCase):
  def run_workers(self, function=worker, **arguments):
    addresses = job.free_addresses(2)
    workers = [
      self.spawn(function, rank=rank, addresses=addresses, **arguments)
      for rank in range(2)
    ]
    return [each.result() for each in workers]

  def test_training_saving_and_a_late_restart(self):
    folder, want = self.folder(), job.whole_batches()
    for result in self.run_workers(folder=folder):
      self.assertSameValues(result["values"], want)
      self.assertEqual(result["counters"], job.LAST_COUNTERS)
      # One scalar to meet. Then only an update has collectives, and it sums
      # the kernel's gradient once.
      self.assertEqual(result["collectives"][::2], [1, 0, 0, 0])
      self.assertEqual(result["kernel_sums"], [0, 1] * 3 + [0])
    # The open window is dropped whole, so its micro-batches are run again.
    for result in self.run_workers(folder=folder, restore=True):
      self.assertEqual(result["resumed"], dict(job.LAST_COUNTERS, updates=1))
      self.assertSameValues(result["values"], want)

  @parameterized.parameters((False, None), (True, None), (True, "slots"))
  @lib.cpu_only("Logical CPUs stand in for the devices of each worker.")
  def test_two_devices_a_worker(self, sparse, offload):
    want = job.whole_batches(sparse=sparse)
    results = self.run_workers(
      two_device_worker, folder=self.folder(), sparse=sparse, offload=offload
    )
    for values, counters, copies in results:
      self.assertSameValues(values, want)
      self.assertEqual(counters, job.LAST_COUNTERS)
      self.assertAllEqual(*copies)


if __name__ == "__main__":
  tf.test.main()
