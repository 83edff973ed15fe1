"""The recipes' loop: a progress bar, summaries, checkpoints and Ctrl-C."""

import contextlib
import glob
import json
import os
import signal
import sys
import threading
import time
from typing import Any, NamedTuple, Optional
import warnings

from absl import app, logging
import tensorflow.compat.v1 as tf
import tqdm
import tqdm.contrib

import tf_headroom as hr


class Report(NamedTuple):
  items_per_second: Optional[float]  # None if too few runs were timed.
  memory: Any  # Of the last run; None if that was not traced, or not made.


class Input:
  """A repeatable dataset, which can start at any of its batches."""

  def __init__(self, dataset, feed):
    self._feed = feed
    self._skip = tf.placeholder(tf.int64, [])
    dataset = dataset.skip(self._skip).prefetch(2)
    self._iterator = tf.data.make_initializable_iterator(dataset)
    self.batch = self._iterator.get_next()

  def start(self, session, skip=0):
    session.run(self._iterator.initializer, {**self._feed, self._skip: skip})


class _StockStatus(NamedTuple):
  updates: tf.Tensor
  skipped_updates: tf.Tensor
  micro_step: tf.Tensor
  applied: tf.Tensor


class Stock:
  """Lets `train` run a bare optimizer's op, which adds 1 to the global step."""

  def __init__(self, train_op: tf.Operation) -> None:
    step, zero = tf.train.get_global_step(), tf.constant(0)
    self.counters = _StockStatus(step.read_value(), zero, zero, zero)
    with tf.control_dependencies([train_op]):
      self.status = _StockStatus(step.read_value(), zero, zero, tf.constant(1))


class _Checkpoints(tf.train.SessionRunHook):
  """Resumes the input, and saves every `seconds` and at the end.

  The stock hook saves once per global step, so it can miss an open window.
  """

  def __init__(self, source, optimizer, steps, saver, directory, seconds):
    self._source, self._counters = source, optimizer.counters
    self._steps, self._saver, self._seconds = steps, saver, seconds
    self._path = os.path.join(directory, "model.ckpt")

  def after_create_session(self, session, coord):
    self.counters = session.run(self._counters)
    self._source.start(session, self._micro_batches(self.counters))
    self._saved_at = time.monotonic()

  def after_run(self, run_context, run_values):
    if time.monotonic() - self._saved_at > self._seconds:
      self._save(run_context.session)
      self._saved_at = time.monotonic()

  def end(self, session):
    self._save(session)

  def _micro_batches(self, now) -> int:
    windows = now.updates + now.skipped_updates
    return int(windows * self._steps + now.micro_step)

  def _save(self, session):
    step = tf.train.get_global_step(session.graph)
    self._saver.save(session, self._path, step, write_meta_graph=False)


class _LargeCheckpoints(_Checkpoints):
  """Numbers checkpoints by micro-batch, so that none overwrites another.

  A large save takes seconds, so it is likely that a kill falls within one.
  """

  def after_create_session(self, session: tf.Session, coord: object) -> None:
    super().after_create_session(session, coord)
    self._last = self._micro_batches(self.counters)
    for killed_save in glob.glob(glob.escape(self._path) + "-*.tempstate*"):
      os.remove(killed_save)

  def _save(self, session: tf.Session) -> None:
    number = self._micro_batches(session.run(self._counters))
    if number != self._last:
      self._saver.save(session, self._path, number, write_meta_graph=False)
      self._last = number


@contextlib.contextmanager
def _deferred_interrupt():
  """Turns a first Ctrl-C into an event, so that no run is cut short."""
  pressed = threading.Event()

  def handle(*_):
    pressed.set()
    signal.signal(signal.SIGINT, previous)

  previous = signal.signal(signal.SIGINT, handle)
  try:
    yield pressed
  finally:
    signal.signal(signal.SIGINT, previous)


def train(
  optimizer,
  source,
  loss,
  items,
  *,
  steps,
  updates,
  directory,
  start_from=None,
  config=None,
  log_peak_memory=False,
  large=False,
  save_seconds=60,
):
  """Trains until `updates` updates are made, resuming from `directory`.

  Args:
    optimizer: An `hr.AccumulatingOptimizer` whose `minimize` has been called,
      or a `Stock`.
    source: The `Input` that `loss` reads.
    loss: A micro-batch's loss, to show.
    items: How many tokens or images a micro-batch has; a tensor.
    steps: The optimizer's micro-batches per update.
    updates: When to stop.
    directory: Where checkpoints and summaries go.
    start_from: A checkpoint to load if `directory` has none.
    config: The session's `ConfigProto`.
    log_peak_memory: Passed to `hr.StatusHook`.
    large: Whether the model nearly fills memory. Then no run is traced, and
      there is no `hr.StatusHook`, which would save the last checkpoint again.
    save_seconds: The time between checkpoints.

  Returns:
    A `Report`.

  Raises:
    KeyboardInterrupt: After Ctrl-C, once the open window is saved.
  """
  tf.summary.scalar("micro_batch_loss", loss)
  saver = hr.Saver(max_to_keep=2)

  def warm_start(_, session):
    if start_from:
      saver.restore(session, start_from)

  checkpoints = (_LargeCheckpoints if large else _Checkpoints)(
    source, optimizer, steps, saver, directory, save_seconds
  )
  hooks = [checkpoints]
  if not large and not isinstance(optimizer, Stock):
    # No flush: an interrupted window is saved open, and goes on at the resume.
    status_hook = hr.StatusHook(
      optimizer,
      every_n_updates=max(updates // 10, 1),
      output_dir=directory,
      flush_at_end=False,
      log_peak_memory=log_peak_memory,
    )
    hooks.append(status_hook)
  fetches = optimizer.status, loss, items
  with _deferred_interrupt() as interrupt, tf.train.MonitoredTrainingSession(
    checkpoint_dir=directory,
    scaffold=tf.train.Scaffold(saver=saver, init_fn=warm_start),
    hooks=hooks,
    config=config,
    save_checkpoint_secs=None,
    # A session keeps a copy of the graph for each set of fetches.
    save_summaries_steps=1 if large else 5,
    log_step_count_steps=None,
  ) as session:
    now, memory, timed = checkpoints.counters, None, []
    if now.updates or now.micro_step:
      print(f"Resuming at {_position(now)}.", flush=True)
    label, done = os.path.basename(directory), int(now.updates)
    # A smoothed rate would take an update's last micro-batch for all of it.
    with tqdm.tqdm(
      desc=label, total=updates, initial=done, smoothing=0, miniters=0
    ) as bar:
      while now.updates < updates and not interrupt.is_set():
        is_last = (now.updates, now.micro_step) == (updates - 1, steps - 1)
        if is_last and not large:
          memory = hr.measure_peak_memory(session, fetches)
          now, value, _ = memory.results
        else:
          start = time.perf_counter()
          now, value, count = session.run(fetches)
          timed.append((count, time.perf_counter() - start))
        bar.set_postfix(loss=f"{value:.3f}", refresh=False)
        bar.update(int(now.applied))
  if interrupt.is_set():
    print(f"Saved at {_position(now)}.", flush=True)
    raise KeyboardInterrupt
  timed = timed[steps:]  # The first window also optimizes and compiles.
  counts, seconds = zip(*timed) if timed else ((), ())
  return Report(sum(counts) / sum(seconds) if timed else None, memory)


def _position(counters):
  return f"update {counters.updates}, micro-batch {counters.micro_step}"


def write_summary(directory, tag, value):
  """Adds a score of the last checkpoint to the summaries in `directory`."""
  step = tf.train.load_variable(directory, "global_step")
  summary = tf.Summary(value=[tf.Summary.Value(tag=tag, simple_value=value)])
  writer = tf.summary.FileWriterCache.get(directory)
  writer.add_summary(summary, step)
  writer.flush()


def _has_checkpoint(directory):
  return any("checkpoint" in files for _, _, files in os.walk(directory))


def claim(directory, **settings):
  """Makes `directory`, unless it holds a run with other `settings`."""
  path = os.path.join(directory, "settings.json")
  try:
    os.makedirs(directory, exist_ok=True)
    if not (os.path.exists(path) and _has_checkpoint(directory)):
      with open(path, "w") as file:
        json.dump(settings, file, indent=2)
    with open(path) as file:
      saved = json.load(file)
  except (OSError, ValueError) as error:
    sys.exit(f"Cannot use --output_dir={directory}: {error}. Choose another.")
  for name, value in settings.items():
    if saved.get(name) != value:
      sys.exit(
        f"{directory} holds a run with another --{name} ({saved.get(name)}, "
        f"not {value}). Delete it, or choose another --output_dir."
      )


def run(main):
  """Parses the flags and calls `main()` in graph mode."""

  def call(argv):
    if argv[1:]:
      raise app.UsageError(f"Only flags are taken, got {argv[1:]}. See --help.")
    tf.disable_eager_execution()
    # Deprecation notes go, and the hook's lines appear above the progress bar.
    tf.logging.set_verbosity(tf.logging.ERROR)
    warnings.filterwarnings("ignore", "`tf.layers.* is deprecated")
    handler = logging.get_absl_handler().python_handler
    handler.stream = tqdm.contrib.DummyTqdmFile(sys.stderr)
    try:
      main()
    except KeyboardInterrupt:
      print("Interrupted. Run the same command to resume.", flush=True)
      sys.exit(128 + signal.SIGINT)

  app.run(call)
