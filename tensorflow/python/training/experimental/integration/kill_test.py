"""Training that is killed 20 times ends on the bits of one that never was."""

import os
import signal
import time
import traceback

import numpy as np
import tensorflow.compat.v1 as tf

from .. import loss_scale
from .._src.testing import cluster_testlib as job
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..saver import Saver

STEPS, RUNS, KILLS = 4, 200, 20


def batch_for(run):
  x, ids, y = lib.examples(1 + run % 5, seed=run)
  return x, ids, y * (np.inf if run % 23 == 7 else 1)


def train(folder, announce):
  """Trains from the folder's last checkpoint on."""
  batch = lib.placeholders()
  opt = AccumulatingOptimizer(
    tf.train.AdamOptimizer(0.01),
    STEPS,
    loss_scale=loss_scale.DynamicLossScale(increment_period=3),
  )
  step = tf.train.get_or_create_global_step()
  loss = job.loss(batch, lib.weights())
  train_op = opt.minimize(loss, step, weight=tf.size(batch[2]))
  saver = Saver(max_to_keep=2)

  with lib.start() as session:
    if tf.train.latest_checkpoint(folder):
      saver.restore(session, tf.train.latest_checkpoint(folder))
    done = session.run(opt.counters)
    first = (done.updates + done.skipped_updates) * STEPS + done.micro_step
    for run in range(first, RUNS):
      announce(b"w" if run % STEPS else b"-")
      session.run(train_op, {batch: batch_for(run)})
      if run % 3 == 1:
        announce(b"s")
        # Numbered by run, so that no save overwrites the last good one.
        saver.save(session, folder + "/model", run, write_meta_graph=False)
        announce(b"-")


def train_in_child(folder, phase=None, count=0, delay=0):
  """Trains in a child, which is killed `delay` into its `count`th `phase`.

  Returns whether it died before that phase was over. The child waits at each
  announcement, so it cannot run ahead on a busy machine.
  """
  (events, announcing), (going, go) = os.pipe(), os.pipe()
  child = os.fork()
  if not child:
    try:
      with lib.graph():
        train(folder, lambda e: (os.write(announcing, e), os.read(going, 1)))
      os._exit(0)
    except BaseException:
      traceback.print_exc()
      os._exit(1)
  os.close(announcing)
  for event in iter(lambda: os.read(events, 1), b""):
    os.write(go, b".")
    count -= event == phase
    if phase and not count:
      time.sleep(delay)
      os.kill(child, signal.SIGKILL)
      break
  status = os.waitpid(child, 0)[1]
  assert status == (signal.SIGKILL if phase else 0), status
  return not os.read(events, 1)


def supervisor(killed, spared):
  """Forks each run, which is safe since this process has only imported."""
  random = np.random.RandomState(0)
  train_in_child(spared)
  cut_short = [
    train_in_child(killed, phase, random.randint(2, 4), random.uniform(0, most))
    for phase, most in [(b"w", 0.0005), (b"s", 0.002)] * (KILLS // 2)
  ]
  train_in_child(killed)
  return cut_short


class KillTest(job.TestCase):
  def test_the_same_bits(self):
    killed, spared = self.folder(), self.folder()
    cut_short = self.spawn(supervisor, killed=killed, spared=spared).result()
    self.assertLen(cut_short, KILLS)
    self.assertTrue(any(cut_short[1::2]), "No kill fell inside a save.")
    got, want = (
      {
        name: tf.train.load_variable(folder, name)
        for name, _ in tf.train.list_variables(folder)
      }
      for folder in (killed, spared)
    )
    np.testing.assert_equal(got, want)
    self.assertEqual(want["AccumulatingOptimizer/skipped_updates"], 9)
    self.assertEqual(want["global_step"], RUNS // STEPS - 9)


if __name__ == "__main__":
  tf.test.main()
