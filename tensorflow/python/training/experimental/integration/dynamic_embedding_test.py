"""Recommenders Addons tables, accumulated by id."""

import functools

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow_recommenders_addons import dynamic_embedding as de

from .. import clipping
from .._src.testing import cluster_testlib as job
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer

# Ids that no dense table could hold.
KEYS = np.array([-1, *(10**15 + 7 * np.arange(lib.ROWS - 1))], np.int64)
PARTS = [part for run in job.RUNS for part in run]


def sgd():
  return lib.SGD(0.1)


def adam():
  return tf.train.AdamOptimizer(0.05, epsilon=0.1)


class Model:
  """Looks two ids up per example, in one lookup or in one each."""

  def __init__(self, lookups=1):
    self.batch = x, ids, y = lib.placeholders()
    self.table = de.get_variable(
      "table", dim=3, initializer=tf.constant_initializer(0.25)
    )
    self.head = tf.get_variable("head", initializer=[0.5, -1.0, 2.0])
    rows = [
      de.embedding_lookup_unique(self.table, keys, name=f"lookup{i}")
      for i, keys in enumerate(tf.split(tf.gather(KEYS, ids), lookups, 1))
    ]
    hidden = tf.tanh(tf.reduce_sum(tf.concat(rows, 1), 1) + x)
    self.loss = tf.reduce_mean(
      tf.square(tf.reduce_sum(hidden * self.head, 1) - y)
    )
    self.step = tf.train.get_or_create_global_step()

  def start(self):
    session = lib.start()
    session.run(tf.local_variables_initializer())
    return session

  def values(self, session):
    found = {"rows": self.table.lookup(tf.constant(KEYS)), "head": self.head}
    return session.run({**found, "size": self.table.size(), "step": self.step})


@functools.lru_cache(maxsize=None)
def whole_batches(make, clip):
  with lib.graph():
    model, opt = Model(), de.DynamicEmbeddingOptimizer(make())
    gradients, variables = zip(*opt.compute_gradients(model.loss))
    if clip:
      gradients, _ = tf.clip_by_global_norm(gradients, job.CLIP)
    train_op = opt.apply_gradients(zip(gradients, variables), model.step)
    with model.start() as session:
      for batch in job.GOOD_BATCHES:
        session.run(train_op, {model.batch: batch})
      return model.values(session)


class DynamicEmbeddingTest(lib.TestCase):
  @parameterized.product(make=[sgd, adam], lookups=[1, 2], clip=[False, True])
  def test_the_whole_job_with_a_restart_in_mid_window(
    self, make, lookups, clip
  ):
    want = whole_batches(make, clip)
    with lib.graph():
      model = Model(lookups)
      opt = AccumulatingOptimizer(
        de.DynamicEmbeddingOptimizer(make()),
        4,
        loss_scale="dynamic",
        transform=clipping.clip_by_global_norm(job.CLIP) if clip else None,
      )
      weight = tf.size(model.batch[2])
      train_op = opt.minimize(model.loss, model.step, weight=weight)
      flush, saver = opt.flush(), tf.train.Saver()
      self.assertLen(tf.trainable_variables(), 1 + lookups)
      with model.start() as session:
        for part in PARTS[:10]:
          session.run(train_op, {model.batch: part})
        held = session.run(tf.global_variables(".*/table/rows")[0])
        self.assertLessEqual(len(held), 4 * lib.ROWS)
        path = saver.save(session, self.path(), write_meta_graph=False)
      with model.start() as session:
        saver.restore(session, path)
        for part in PARTS[10:]:
          session.run(train_op, {model.batch: part})
        session.run(flush)
        self.assertSameValues(model.values(session), want)
    self.assertEqual(want["size"], lib.ROWS - 2)

  def test_sharded_tables_are_refused(self):
    with lib.graph():
      inner = de.DynamicEmbeddingOptimizer(sgd())
      opt = AccumulatingOptimizer(inner, 2, all_reduce=list)
      with self.assertRaisesRegex(ValueError, "sharded over processes"):
        opt.minimize(Model().loss)
      inner = de.DynamicEmbeddingOptimizer(sgd(), synchronous=True)
      with self.assertRaisesRegex(ValueError, "synchronous=False"):
        AccumulatingOptimizer(inner, 2)

  def test_eager_lookups_are_refused(self):
    table = de.get_variable("eager", dim=3, initializer=0.25)
    shadow = de.shadow_ops.ShadowVariable(table)
    opt = AccumulatingOptimizer(de.DynamicEmbeddingOptimizer(sgd()), 2)
    with self.assertRaisesRegex(ValueError, "only from `embedding_lookup`"):
      opt.apply_gradients([(tf.ones([1, 3]), shadow)])


if __name__ == "__main__":
  tf.test.main()
