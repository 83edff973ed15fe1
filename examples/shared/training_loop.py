"""A Session training loop with a progress bar, summaries and checkpoints.

A "window" is the group of micro-batches whose gradients make one update. Ctrl-C
saves a checkpoint even in the middle of a window, and the next run resumes at
the next micro-batch.
"""

import contextlib
import glob
import json
import os
import signal
import sys
import threading
import time
from typing import (
  Any,
  Callable,
  Dict,
  Iterator,
  List,
  NamedTuple,
  Optional,
  Union,
)
import warnings

from absl import app, logging
import tensorflow.compat.v1 as tf
import tqdm
import tqdm.contrib

import tf_headroom as hr


class Report(NamedTuple):
  """The speed and memory of a call to `train`.

  Attributes:
    items_per_second: Tokens or images per second, or None if too few
      micro-batches ran to time them.
    memory: The result of `hr.measure_peak_memory` for the last micro-batch,
      or None if that micro-batch did not run or was not traced.
  """

  items_per_second: Optional[float]
  memory: Any


class Input:
  """An iterator over a dataset that can start at any batch, to resume a run.

  Attributes:
    batch: The tensors of the next batch.
  """

  def __init__(
    self, dataset: tf.data.Dataset, feed: Dict[tf.Tensor, Any]
  ) -> None:
    self._feed = feed
    self._skip = tf.placeholder(tf.int64, [])
    dataset = dataset.skip(self._skip).prefetch(2)
    self._iterator = tf.data.make_initializable_iterator(dataset)
    self.batch = self._iterator.get_next()

  def start(self, session: tf.Session, skip: int = 0) -> None:
    """Initializes the iterator, and skips the first `skip` batches."""
    session.run(self._iterator.initializer, {**self._feed, self._skip: skip})


class _PlainStatus(NamedTuple):
  """The fields of an accumulating optimizer's status that `train` reads."""

  updates: tf.Tensor
  skipped_updates: tf.Tensor
  micro_step: tf.Tensor
  applied: tf.Tensor


class PlainOptimizer:
  """Adapts an ordinary train op to `train`, for an unaccumulated baseline.

  The op must increment the global step.
  """

  def __init__(self, train_op: tf.Operation) -> None:
    step, zero = tf.train.get_global_step(), tf.constant(0)
    self.counters = _PlainStatus(step.read_value(), zero, zero, zero)
    with tf.control_dependencies([train_op]):
      self.status = _PlainStatus(step.read_value(), zero, zero, tf.constant(1))


Optimizer = Union[hr.AccumulatingOptimizer, PlainOptimizer]


class _CheckpointHook(tf.train.SessionRunHook):
  """Resumes the input, and saves a checkpoint every `seconds` and at the end.

  `tf.train.CheckpointSaverHook` saves only once per global step, so it can miss
  the gradients that have been accumulated since the last update.
  """

  def __init__(
    self,
    source: Input,
    optimizer: Optimizer,
    steps: int,
    saver: tf.train.Saver,
    directory: str,
    seconds: float,
  ) -> None:
    self._source, self._counters = source, optimizer.counters
    self._steps, self._saver, self._seconds = steps, saver, seconds
    self._path = os.path.join(directory, "model.ckpt")

  def after_create_session(self, session: tf.Session, coord: object) -> None:
    self.counters = session.run(self._counters)
    self._source.start(session, self._count_micro_batches(self.counters))
    self._saved_at = time.monotonic()

  def after_run(
    self, run_context: tf.train.SessionRunContext, run_values: object
  ) -> None:
    if time.monotonic() - self._saved_at > self._seconds:
      self._save(run_context.session)
      self._saved_at = time.monotonic()

  def end(self, session: tf.Session) -> None:
    self._save(session)

  def _count_micro_batches(self, counters: Any) -> int:
    windows = counters.updates + counters.skipped_updates
    return int(windows * self._steps + counters.micro_step)

  def _save(self, session: tf.Session) -> None:
    step = tf.train.get_global_step(session.graph)
    self._saver.save(session, self._path, step, write_meta_graph=False)


class _LargeModelCheckpointHook(_CheckpointHook):
  """Numbers checkpoints by micro-batch, so that none overwrites another.

  Saving a large model takes seconds, so the process may well be killed during
  a save. The previous checkpoint must still be intact then.
  """

  def after_create_session(self, session: tf.Session, coord: object) -> None:
    super().after_create_session(session, coord)
    self._last_saved = self._count_micro_batches(self.counters)
    for killed_save in glob.glob(glob.escape(self._path) + "-*.tempstate*"):
      os.remove(killed_save)

  def _save(self, session: tf.Session) -> None:
    number = self._count_micro_batches(session.run(self._counters))
    if number != self._last_saved:
      self._saver.save(session, self._path, number, write_meta_graph=False)
      self._last_saved = number


@contextlib.contextmanager
def _defer_interrupt() -> Iterator[threading.Event]:
  """Makes the first Ctrl-C set an event, so that `session.run` can finish."""
  pressed = threading.Event()

  def handle(*_: object) -> None:
    pressed.set()
    signal.signal(signal.SIGINT, previous)

  previous = signal.signal(signal.SIGINT, handle)
  try:
    yield pressed
  finally:
    signal.signal(signal.SIGINT, previous)


def train(
  optimizer: Optimizer,
  source: Input,
  loss: tf.Tensor,
  items: tf.Tensor,
  *,
  steps: int,
  updates: int,
  directory: str,
  start_from: Optional[str] = None,
  config: Optional[tf.ConfigProto] = None,
  log_peak_memory: bool = False,
  large_model: bool = False,
  save_seconds: float = 60,
) -> Report:
  """Trains until `updates` updates are made, resuming from `directory`.

  Args:
    optimizer: An `hr.AccumulatingOptimizer` whose `minimize` has been called,
      or a `PlainOptimizer`.
    source: The `Input` that `loss` reads.
    loss: A micro-batch's loss, for the progress bar and the summaries.
    items: How many tokens or images a micro-batch has; a tensor.
    steps: The optimizer's micro-batches per update.
    updates: The total number of updates, including those of earlier runs.
    directory: Where checkpoints and summaries go.
    start_from: A checkpoint to load if `directory` has none.
    config: The session's `ConfigProto`.
    log_peak_memory: Passed to `hr.StatusHook`.
    large_model: Whether the model nearly fills memory. If so, peak memory is
      not traced, and `hr.StatusHook` is left out, because that hook would save
      the last checkpoint a second time.
    save_seconds: The time between checkpoints.

  Returns:
    A `Report`.

  Raises:
    KeyboardInterrupt: After Ctrl-C, once a checkpoint is saved.
  """
  tf.summary.scalar("micro_batch_loss", loss)
  saver = hr.Saver(max_to_keep=2)

  def warm_start(_: tf.train.Scaffold, session: tf.Session) -> None:
    if start_from:
      saver.restore(session, start_from)

  hook_class = _LargeModelCheckpointHook if large_model else _CheckpointHook
  checkpoints = hook_class(
    source, optimizer, steps, saver, directory, save_seconds
  )
  hooks = [checkpoints]
  if not large_model and not isinstance(optimizer, PlainOptimizer):
    # Do not flush at the end: an interrupted window is saved as it is, and the
    # resumed run completes it.
    status_hook = hr.StatusHook(
      optimizer,
      every_n_updates=max(updates // 10, 1),
      output_dir=directory,
      flush_at_end=False,
      log_peak_memory=log_peak_memory,
    )
    hooks.append(status_hook)
  fetches = optimizer.status, loss, items
  with _defer_interrupt() as interrupt, tf.train.MonitoredTrainingSession(
    checkpoint_dir=directory,
    scaffold=tf.train.Scaffold(saver=saver, init_fn=warm_start),
    hooks=hooks,
    config=config,
    save_checkpoint_secs=None,
    # A session keeps a copy of the graph for each set of fetches. A large model
    # fetches summaries on every run, so that there is only one set.
    save_summaries_steps=1 if large_model else 5,
    log_step_count_steps=None,
  ) as session:
    counters, memory, timings = checkpoints.counters, None, []
    if counters.updates or counters.micro_step:
      print(f"Resuming at {_format_position(counters)}.", flush=True)
    label, done = os.path.basename(directory), int(counters.updates)
    # With smoothing, tqdm would report the time of an update's last micro-batch
    # as the time of the whole update.
    with tqdm.tqdm(
      desc=label, total=updates, initial=done, smoothing=0, miniters=0
    ) as bar:
      while counters.updates < updates and not interrupt.is_set():
        is_last = (counters.updates, counters.micro_step) == (
          updates - 1,
          steps - 1,
        )
        if is_last and not large_model:
          memory = hr.measure_peak_memory(session, fetches)
          counters, value, _ = memory.results
        else:
          start = time.perf_counter()
          counters, value, count = session.run(fetches)
          timings.append((count, time.perf_counter() - start))
        bar.set_postfix(loss=f"{value:.3f}", refresh=False)
        bar.update(int(counters.applied))
  if interrupt.is_set():
    print(f"Saved at {_format_position(counters)}.", flush=True)
    raise KeyboardInterrupt
  # The first window's time includes graph optimization and compilation.
  timings = timings[steps:]
  if not timings:
    return Report(None, memory)
  counts, seconds = zip(*timings)
  return Report(sum(counts) / sum(seconds), memory)


def _format_position(counters: Any) -> str:
  return f"update {counters.updates}, micro-batch {counters.micro_step}"


def write_summary(directory: str, tag: str, value: float) -> None:
  """Writes a scalar summary at the global step of the latest checkpoint."""
  step = tf.train.load_variable(directory, "global_step")
  summary = tf.Summary(value=[tf.Summary.Value(tag=tag, simple_value=value)])
  writer = tf.summary.FileWriterCache.get(directory)
  writer.add_summary(summary, step)
  writer.flush()


def _has_checkpoint(directory: str) -> bool:
  return any("checkpoint" in files for _, _, files in os.walk(directory))


def prepare_output_dir(directory: str, **settings: object) -> None:
  """Creates `directory`, and records the run's settings in it.

  Exits with a message if the directory holds checkpoints of a run with other
  settings. Each setting is named after its flag.
  """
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


def run(main: Callable[[], None]) -> None:
  """Parses the flags and calls `main()` in graph mode."""

  def run_main(argv: List[str]) -> None:
    if argv[1:]:
      raise app.UsageError(f"Only flags are taken, got {argv[1:]}. See --help.")
    tf.disable_eager_execution()
    # Hide deprecation warnings, and print log lines above the progress bar.
    tf.logging.set_verbosity(tf.logging.ERROR)
    warnings.filterwarnings("ignore", "`tf.layers.* is deprecated")
    handler = logging.get_absl_handler().python_handler
    handler.stream = tqdm.contrib.DummyTqdmFile(sys.stderr)
    try:
      main()
    except KeyboardInterrupt:
      print("Interrupted. Run the same command to resume.", flush=True)
      sys.exit(128 + signal.SIGINT)

  app.run(run_main)
