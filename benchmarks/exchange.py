"""Measures the communication and time of an update on two local workers.

    python benchmarks/exchange.py

The benchmark uses Horovod if it is installed, and MultiWorkerMirroredStrategy
otherwise. A "window" is the micro-batches of one update. "ours" is
`hr.AccumulatingOptimizer`, which all-reduces once per window. The bytes are the
inputs of one worker's collective ops, read from a trace.
"""

import contextlib
import importlib.util
from typing import Any, Callable, Dict, List

from absl import app, flags
import numpy as np
import tensorflow.compat.v1 as tf
import timing
import window

import tf_headroom as hr
from tf_headroom._src.testing import cluster_testlib, training_testlib

FLAGS = flags.FLAGS
SHAPE = (6, 512)  # The model's depth and width.
# Takes the number of micro-batches per update, and returns an optimizer.
MakeOptimizer = Callable[[int], Any]


def make_horovod_factories() -> Dict[str, MakeOptimizer]:
  """Starts Horovod, and returns an optimizer factory for each table row."""
  import horovod.tensorflow as hvd

  hvd.init()

  def all_reduce(tensors: List[Any]) -> List[Any]:
    return [hvd.allreduce(tensor, op=hvd.Sum) for tensor in tensors]

  def make_horovod_optimizer(steps: int) -> Any:
    return hvd.DistributedOptimizer(
      window.make_adam(),
      backward_passes_per_step=steps,
      average_aggregated_gradients=True,
    )

  return {
    "ours": lambda steps: hr.AccumulatingOptimizer(
      window.make_adam(), steps, all_reduce=all_reduce
    ),
    "every micro-batch": lambda steps: make_horovod_optimizer(1),
    "backward_passes_per_step": make_horovod_optimizer,
  }


def is_collective(node: Any) -> bool:
  return node.op.startswith(("Horovod", "Collective"))


def run_worker(
  rank: int, addresses: List[str], shape: Any, rounds: int
) -> List[Any]:
  """Runs one worker, and returns its table rows.

  `addresses` lists the workers of a MultiWorkerMirroredStrategy. If it is
  empty, the worker uses Horovod.
  """
  tf.disable_eager_execution()
  # A trace does not show the inputs of ops inside a functional If.
  tf.disable_control_flow_v2()
  strategy, target, config = tf.distribute.get_strategy(), "", None
  if addresses:
    strategy, server, config = cluster_testlib.multi_worker(rank, addresses)
    target = server.target
    factories = {
      "ours": lambda steps: hr.AccumulatingOptimizer(window.make_adam(), steps),
      "every micro-batch": lambda steps: window.make_adam(),
    }
  else:
    factories = make_horovod_factories()

  x = tf.random.normal([window.BATCH, shape[1]])
  train_ops = {}
  for steps in 1, 4, 16:
    for i, (name, make) in enumerate(factories.items()):
      with strategy.scope(), tf.variable_scope(f"model_{steps}_{i}"):
        weights = list(map(tf.Variable, window.make_initial_weights(*shape)))
        opt = make(steps)
        train_ops[steps, name] = strategy.extended.call_for_each_replica(
          lambda o, w: o.minimize(window.compute_loss(x, w), var_list=w),
          args=(opt, weights),
        )

  with tf.Session(target, config=config) as session:
    session.run(
      [tf.global_variables_initializer(), tf.local_variables_initializer()]
    )
    windows = {
      key: lambda key=key: [session.run(train_ops[key]) for _ in range(key[0])]
      for key in train_ops
    }
    seconds = timing.time_interleaved(windows, rounds)
    rows = []
    for (steps, name), op in train_ops.items():
      traces = [training_testlib.trace(session, op) for _ in range(steps)]
      sent = sum(
        sum(training_testlib.bytes_sent(t, is_collective)) for t in traces
      )
      rows.append(
        [
          steps,
          name,
          f"{sent / 2**20:.1f}",
          f"{sent / steps / window.BATCH / 2**10:.1f}",
          f"{np.median(seconds[steps, name]) * 1e3:.0f}",
          timing.format_ratio(seconds[steps, name], seconds[steps, "ours"]),
        ]
      )
  return rows


def main(_: List[str]) -> None:
  shape, rounds = ((1, 8), 1) if FLAGS.quick else (SHAPE, FLAGS.rounds)
  with contextlib.ExitStack() as scopes:
    if importlib.util.find_spec("horovod"):
      from tf_headroom._src.testing import horovod_testlib

      addresses = []
      environments = scopes.enter_context(horovod_testlib.two_ranks())
    else:
      addresses, environments = cluster_testlib.free_addresses(2), [None, None]
    workers = [
      scopes.enter_context(
        contextlib.closing(
          cluster_testlib.Process(
            run_worker,
            env,
            rank=rank,
            addresses=addresses,
            shape=shape,
            rounds=rounds,
          )
        )
      )
      for rank, env in enumerate(environments)
    ]
    rows = [each.result() for each in workers][0]
  print(
    "MultiWorkerMirroredStrategy" if addresses else "Horovod", tf.__version__
  )
  header = [
    "steps",
    "reduces",
    "MiB per window",
    "KiB per example",
    "ms",
    "× ours",
  ]
  timing.print_table(header, rows)


if __name__ == "__main__":
  FLAGS.set_default("rounds", 20)
  app.run(main)
