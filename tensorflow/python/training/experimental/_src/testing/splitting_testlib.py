"""Shows how a function is split, and compares it with the unsplit function."""

import contextlib
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf

from ..microbatching import batches, explaining, planning, splitting, tracing


@contextlib.contextmanager
def plans():
  """Yields a list of the plans that are made in the block."""
  made, make_plan = [], planning.make_plan

  def keep(flow):
    made.append(make_plan(flow))
    return made[-1]

  with mock.patch.object(planning, "make_plan", keep):
    yield made


def never_refusing():
  """In the block, a plan is built even if it saves no memory."""
  return mock.patch.object(explaining, "find_refusal", return_value=None)


count_passes = explaining.count_passes


def list_looped_types(plan):
  """Returns the types of the ops that run on micro-batches."""
  loops = [loop for stage in plan.stages for loop in stage.loops]
  return {x.node.type for loop in loops for x in loop.steps if x.batch}


def list_stuck_ops(plan):
  """Describes each op that needs some activation for the whole batch.

  An update by the rows of a sparse gradient is left out.
  """
  return [
    f"{x.failure.node}: {x.failure}"
    for x in plan.flow.steps
    if x.failure and (x.joins or x in plan.flow.groups) and not x.node.writes
  ]


def split(fn, tensors, micro_size, assumed_types=()):
  """Returns `fn(*tensors)`, as micro-batches compute it."""
  batch = batches.Batch(list(tensors), micro_size)
  options = splitting.Options(
    micro_size, frozenset(assumed_types), "", lambda message: None
  )
  shard = tracing.Shard(batch.tensors, batch.size)
  return splitting.run(lambda shards: fn(*shards[0]), [shard], options)


def run_both_ways(fn, arrays, micro_size, is_static, **options):
  """Returns the split and the plain results of `fn(*arrays)`, and the plan.

  It runs them in a Session on the default graph, without Grappler, which would
  take most of the time.
  """
  inputs = [
    tf.placeholder(x.dtype, x.shape if is_static else [None, *x.shape[1:]])
    for x in map(np.asarray, arrays)
  ]
  with plans() as made, never_refusing():
    got = split(fn, inputs, micro_size, **options)
  want = fn(*inputs)
  config = tf.ConfigProto()
  config.graph_options.rewrite_options.disable_meta_optimizer = True
  with tf.Session(config=config) as session:
    session.run(tf.global_variables_initializer())
    feeds = dict(zip(inputs, arrays))
    return session.run(got, feeds), session.run(want, feeds), made[0]
