"""One training job for all distributed tests, and local processes to run it."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.distribute import collective_all_reduce_strategy
from tensorflow.python.eager import context

from ... import clipping
from ...accumulating_optimizer import AccumulatingOptimizer
from . import training_testlib as lib

TIME_LIMIT = 240
CLIP = 0.5


def _make_runs():
  """Returns pairs of uneven micro-batches, one for each of two workers.

  With two runs per window: a good window, one with an overflow on the second
  worker alone, another good one, and a short one that needs a flush.
  """
  sizes = [[1, 7, 3, 1], [3, 3, 3, 3], [5, 1, 2, 4], [10, 2]]
  parts = [
    part
    for seed, each in enumerate(sizes)
    for part in lib.cut(lib.examples(12, seed), each)
  ]
  parts[5][2][0] = np.inf
  return [parts[i : i + 2] for i in range(0, len(parts), 2)]


RUNS = _make_runs()
GOOD_BATCHES = [lib.examples(12, seed) for seed in (0, 2, 3)]
LAST_COUNTERS = dict(
  micro_step=0, updates=3, skipped_updates=1, loss_scale=2**14
)
loss = lib.mean_loss


def inner():
  return tf.train.MomentumOptimizer(0.1, 0.9)


def optimizer(steps=2, **options):
  transform = clipping.clip_by_global_norm(CLIP)
  return AccumulatingOptimizer(
    inner(), steps, loss_scale="dynamic", transform=transform, **options
  )


def whole_batches(batches=GOOD_BATCHES, sparse=True):
  """Returns the values after whole batches, with stock TensorFlow alone."""
  if batches is GOOD_BATCHES:
    return dict(_train_on_good_batches(sparse))
  return _train_on_whole_batches(batches, sparse)


@functools.lru_cache(maxsize=None)
def _train_on_good_batches(sparse):
  return _train_on_whole_batches(GOOD_BATCHES, sparse)


def _train_on_whole_batches(batches, sparse):
  with lib.graph():
    batch, opt = lib.placeholders(), inner()
    pairs = opt.compute_gradients(loss(batch, lib.weights(sparse=sparse)))
    gradients = [g for g, _ in pairs]
    # Densified, since the stock norm does not merge duplicate rows.
    norm = tf.linalg.global_norm(list(map(tf.convert_to_tensor, gradients)))
    clipped, _ = tf.clip_by_global_norm(gradients, CLIP, use_norm=norm)
    train_op = opt.apply_gradients(
      zip(clipped, [v for _, v in pairs]), tf.train.get_or_create_global_step()
    )
    with lib.start() as session:
      for each in batches:
        assert session.run([train_op, norm], {batch: each})[1] > CLIP
      return lib.values(session)


def multi_worker(rank, addresses, devices=1):
  """Returns a multi-worker strategy, this worker's server, and its config."""
  cluster = {"worker": addresses}
  task = {"type": "worker", "index": rank}
  os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
  with contextlib.nullcontext() if devices == 1 else _with_cpus(devices):
    strategy = tf.distribute.experimental.MultiWorkerMirroredStrategy()
  config = tf.ConfigProto(
    device_count={"CPU": devices}, inter_op_parallelism_threads=8
  )
  config = strategy.update_config_proto(config)
  return (
    strategy,
    tf.train.Server(cluster, "worker", rank, config=config),
    config,
  )


@contextlib.contextmanager
def _with_cpus(count):
  """Makes the strategy use `count` CPUs, where it would take only one."""
  extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
  if lib.IS_TF1:
    mirrored = extended.__base__
    use = mirrored._initialize_local

    def use_cpus(self, gpus):
      use(self, tuple(name.replace("GPU", "CPU") for name in gpus))

    with mock.patch.object(context, "num_gpus", lambda: count):
      with mock.patch.object(mirrored, "_initialize_local", use_cpus):
        yield
    return

  def cpus(self, resolver, worker):
    return tuple(f"{worker}/device:CPU:{i}" for i in range(count)), "CPU"

  with mock.patch.object(extended, "_initialize_local_devices", cpus):
    yield


def free_addresses(count):
  with contextlib.ExitStack() as sockets:
    listeners = [sockets.enter_context(socket.socket()) for _ in range(count)]
    for listener in listeners:
      listener.bind(("127.0.0.1", 0))
    return [f"127.0.0.1:{x.getsockname()[1]}" for x in listeners]


def wait_for(condition, what):
  deadline = time.monotonic() + TIME_LIMIT
  while not condition():
    assert time.monotonic() < deadline, f"Timed out waiting for {what}."
    time.sleep(0.02)


def barrier(folder, name, rank):
  """Waits until both processes have come here."""
  paths = [os.path.join(folder, f"{name}.{i}") for i in range(2)]
  open(paths[rank], "w").close()
  wait_for(lambda: all(map(os.path.exists, paths)), name)


class Process:
  """Runs a module's function in a fresh interpreter, until `close`."""

  def __init__(self, function, env=None, **arguments):
    self._folder = tempfile.TemporaryDirectory()
    self._output = os.path.join(self._folder.name, "result.json")
    self._log = open(os.path.join(self._folder.name, "log"), "w+")
    source = sys.modules[function.__module__]
    folder, file = os.path.split(os.path.abspath(source.__file__))
    module = source.__spec__.name if source.__package__ else file[:-3]
    code = (
      f"import sys; sys.path.append({folder!r}); "
      f"import {module} as test, {__name__} as job; "
      f"job.serve(test.{function.__name__}, {arguments!r}, {self._output!r})"
    )
    self.popen = subprocess.Popen(
      [sys.executable, "-c", code],
      stdout=self._log,
      stderr=self._log,
      env={**os.environ, **(env or {})},
    )

  def result(self):
    """Returns the function's result, or fails with the process's log."""
    with contextlib.suppress(subprocess.TimeoutExpired):
      self.popen.wait(TIME_LIMIT)
    self._log.seek(0)
    code = self.popen.returncode
    assert code == 0, f"Exit code {code}:\n{self._log.read()[-6000:]}"
    with open(self._output) as file:
      return json.load(file)

  def failed(self):
    """Fails with the log if the process has failed, and else returns False."""
    return self.popen.poll() not in (None, 0) and self.result()

  def close(self):
    self.popen.kill()
    self.popen.wait()
    self._log.close()
    self._folder.cleanup()


def serve(function, arguments, output):
  """Calls `function` in the child process, and writes out its result."""
  result = function(**arguments)
  with open(output, "w") as file:
    json.dump(result, file, default=lambda array: array.tolist())
  os._exit(0)  # A tf.train.Server cannot be stopped.


class TestCase(lib.TestCase):
  def spawn(self, function, **arguments):
    process = Process(function, **arguments)
    self.addCleanup(process.close)
    return process

  def folder(self):
    return os.path.dirname(self.path())
