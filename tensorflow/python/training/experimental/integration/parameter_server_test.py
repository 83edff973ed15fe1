"""One parameter server and two workers, each with a window of its own."""

import functools
import os

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .._src.testing import cluster_testlib as job
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer

PARTS = [part for run in job.RUNS for part in run]
CHIEF, WORKER, RESTARTED = range(3)
# (who, which of PARTS), one at a time. The chief's first window alternates with
# the worker's, which overflows, so a shared window would spoil both. The worker
# is killed with its next window open, and its successor trains a short one.
TURNS = [turn for i in range(4) for turn in [(CHIEF, i), (WORKER, 4 + i)]]
TURNS += [(CHIEF, 8), (WORKER, 0), (CHIEF, 9), (CHIEF, 10), (CHIEF, 11)]
TURNS += [(RESTARTED, 12), (RESTARTED, 13)]
KILL_AFTER = TURNS.index((WORKER, 0))
KERNEL_BYTES = 3 * 4 * 4


def await_turn(folder, turn):
  job.wait_for(lambda: os.path.exists(f"{folder}/{turn}"), f"turn {turn}")


def server(cluster):
  tf.train.Server(cluster, "ps", 0).join()


def to_server(node):
  """Whether the op sends the server anything but the moving average."""
  is_send = node.op == "_Send" and b"/job:ps" in node.attr["recv_device"].s
  return is_send and "ExponentialMovingAverage" not in node.input[0]


def traced_step(train_op, feeds, step_context):
  return lib.trace(step_context.session, train_op, feeds)


def worker(cluster, me, folder, resource):
  task = min(me, 1)
  config = tf.ConfigProto(
    device_filters=["/job:ps", f"/job:worker/task:{task}"]
  )
  target = tf.train.Server(cluster, "worker", task).target
  # The default worker device, which names no task, is the harder case.
  setter = tf.train.replica_device_setter(cluster=cluster)
  with lib.graph(resource, resource), tf.device(setter):
    batch = lib.placeholders()
    loss = job.loss(batch, lib.weights())
    average = tf.train.ExponentialMovingAverage(0.5)
    opt = job.optimizer(
      4, on_update=lambda: average.apply(tf.trainable_variables())
    )
    if not resource:  # As with BERT's optimizer, the step is left to us.
      apply = opt.inner_optimizer.apply_gradients
      opt.inner_optimizer.apply_gradients = lambda pairs, **_: apply(pairs)
    step = tf.train.get_or_create_global_step()
    train_op = opt.minimize(loss, step, weight=tf.size(batch[2]))
    flush = opt.flush()
    if me != CHIEF:
      await_turn(folder, 0)
    with tf.train.MonitoredTrainingSession(
      target, is_chief=me == CHIEF, config=config
    ) as session:
      sent = []
      for turn, (who, part) in enumerate(TURNS):
        if who == me:
          if turn:
            await_turn(folder, turn - 1)
          # A monitored session drops the request for partition graphs.
          traced = session.run_step_fn(
            functools.partial(traced_step, train_op, {batch: PARTS[part]})
          )
          sent.append(lib.bytes_sent(traced, to_server).count(KERNEL_BYTES))
          open(f"{folder}/{turn}", "w").close()
      if me == WORKER:
        await_turn(folder, "never")
      session.run(flush)
      counters = session.run(opt.counters)._asdict()
      return {"sent": sent, "values": lib.values(session), "counters": counters}


class ParameterServerTest(job.TestCase):
  @parameterized.named_parameters(("ref", False), ("resource", True))
  def test_windows_are_separate_and_a_restarted_worker_carries_on(
    self, resource
  ):
    ps, *workers = job.free_addresses(3)
    cluster, folder = {"ps": [ps], "worker": workers}, self.folder()

    def start(me):
      return self.spawn(
        worker, cluster=cluster, me=me, folder=folder, resource=resource
      )

    self.spawn(server, cluster=cluster)
    chief, doomed = start(CHIEF), start(WORKER)
    job.wait_for(
      lambda: (
        os.path.exists(f"{folder}/{KILL_AFTER}")
        or chief.failed()
        or doomed.failed()
      ),
      "the kill",
    )
    doomed.close()
    found = start(RESTARTED).result()

    want = job.whole_batches()
    self.assertSameValues({name: found["values"][name] for name in want}, want)
    heads = [job.whole_batches(job.GOOD_BATCHES[:n])["head"] for n in range(4)]
    self.assertAllClose(
      found["values"]["head/ExponentialMovingAverage"],
      np.dot([1 / 8, 1 / 8, 1 / 4, 1 / 2], heads),
      atol=1e-5,
    )
    self.assertEqual(found["counters"], job.LAST_COUNTERS)
    self.assertEqual(chief.result()["sent"], [0, 0, 0, 1] * 2)

  def test_all_reduce_is_refused(self):
    with lib.graph(), tf.device(tf.train.replica_device_setter(ps_tasks=1)):
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2, all_reduce=list)
      with self.assertRaisesRegex(ValueError, "Leave `all_reduce` out"):
        lib.Rig(opt)


if __name__ == "__main__":
  tf.test.main()
