"""Runs an example's `main` in the test's process, and reads its outputs."""

import contextlib
import glob
import io
import os
import signal
from unittest import mock

from absl.testing import flagsaver
import tensorflow.compat.v1 as tf
import tqdm


def run(example, interrupt_after=None, **flags):
  """Runs `example.main()` with the given flags, and returns its stdout.

  If `interrupt_after` is set, the process gets SIGINT, as from Ctrl-C, after
  that many micro-batches.
  """
  show, shown = tqdm.tqdm.set_postfix, []

  def show_and_interrupt(*args, **kwargs):
    show(*args, **kwargs)
    shown.append(None)
    if len(shown) == interrupt_after:
      os.kill(os.getpid(), signal.SIGINT)

  output = io.StringIO()
  with contextlib.ExitStack() as stack:
    stack.enter_context(flagsaver.flagsaver(**flags))
    stack.enter_context(contextlib.redirect_stdout(output))
    stack.enter_context(
      mock.patch.object(tqdm.tqdm, "set_postfix", show_and_interrupt)
    )
    if interrupt_after:
      stack.enter_context(contextlib.suppress(KeyboardInterrupt))
    example.main()
  return output.getvalue()


def read_checkpoint(directory):
  """Returns the values in the latest checkpoint, by variable name."""
  reader = tf.train.load_checkpoint(directory)
  return {n: reader.get_tensor(n) for n in reader.get_variable_to_shape_map()}


def read_summary_tags(directory):
  return {
    value.tag
    for path in glob.glob(os.path.join(directory, "events.*"))
    for event in tf.train.summary_iterator(path)
    for value in event.summary.value
  }
