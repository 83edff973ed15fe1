"""Measures how full packed rows are, and how much faster packing trains.

    python benchmarks/packing.py [--quick]

Speed is in non-padding tokens per second. The model is the transformer of
examples/byte_lm/language_model.py, at its default size.
"""

import argparse
import os
import sys
from typing import Callable, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf
import timing

import tf_headroom as hr

# Python puts only this script's folder on the path, not the repository's root.
sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
from examples.byte_lm import transformer  # noqa: E402
from examples.shared import text_corpus  # noqa: E402


def sample_lengths(
  max_length: int, share: float, sigma: float, count: int
) -> np.ndarray:
  """Samples log-normal lengths with a mean of `share * max_length`.

  The lengths are then clipped to `max_length`, which lowers the mean.
  """
  mu = np.log(share * max_length) - sigma**2 / 2
  lengths = np.random.RandomState(0).lognormal(mu, sigma, count)
  return np.clip(np.round(lengths), 1, max_length).astype(np.int32)


def print_fill(max_lengths: Sequence[int], count: int) -> None:
  """Prints the share of non-padding tokens in padded and in packed rows."""
  word_counts = [
    len(line.split()) for line in text_corpus.load_default_lines()[:count]
  ]
  rows = []
  for max_length in max_lengths:
    with tf.Graph().as_default(), tf.Session() as session:
      lengths_in = tf.placeholder(tf.int32, [None])
      data = tf.data.Dataset.from_tensor_slices(lengths_in).map(tf.range)
      data = data.apply(hr.pack_sequences(max_length, split=True))
      iterator = tf.data.make_initializable_iterator(data.batch(2 * count))
      is_real = iterator.get_next()["segment_ids"] > 0
      cases = {"sentences, in words": np.array(word_counts)}
      for parts, sigma in (5, 1), (5, 0.5), (5, 0.1), (5.5, 0.1), (20, 0.5):
        name = f"log-normal, mean 1/{parts} row, sigma {sigma}"
        cases[name] = sample_lengths(max_length, 1 / parts, sigma, count)
      for name, lengths in cases.items():
        session.run(iterator.initializer, {lengths_in: lengths})
        padded = np.minimum(lengths, max_length).mean() / max_length
        packed = session.run(is_real).mean()
        rows.append([max_length, name, f"{padded:.1%}", f"{packed:.1%}"])
  timing.print_table(["Row", "Lengths", "Full, padded", "Full, packed"], rows)


def make_runner(
  lines: List[str],
  max_length: int,
  rows: int,
  packed: bool,
  model_size: Optional[Tuple[int, int]],
  runs: int,
  counts: List[int],
) -> Callable[[], None]:
  """Returns a function that reads `runs` batches, and trains on them.

  `model_size` is the transformer's (width, layers). If it is None, the function
  only reads the batches. Each call appends its token count to `counts`.
  """
  with tf.Graph().as_default():
    data, feed = transformer.make_dataset(lines, max_length, shuffle=True)
    data = transformer.batch_sequences(data, max_length, rows, packed)
    # No prefetch: it would keep working while another runner is timed.
    iterator = tf.data.make_initializable_iterator(data)
    batch = iterator.get_next()
    fetches = [tf.count_nonzero(batch["segment_ids"])]
    if model_size:
      loss, _ = transformer.compute_loss(batch, *model_size)
      fetches.append(tf.train.AdamOptimizer(1e-3).minimize(loss))
    session = tf.Session()
    session.run([tf.global_variables_initializer(), iterator.initializer], feed)
  return lambda: counts.append(
    sum(session.run(fetches)[0] for _ in range(runs))
  )


def print_speed(
  max_lengths: Sequence[int],
  model_size: Tuple[int, int],
  rounds: int,
  runs: int,
) -> None:
  """Prints the speed of padded training, packed training and packing alone."""
  table = []
  for max_length in max_lengths:
    lengths = sample_lengths(max_length, 1 / 4, 0.5, 5000)
    # Each line's newline is a token too.
    lines = ["x" * (length - 1) for length in lengths]
    rows = 1024 // max_length
    # The packer fills a whole buffer at a time, so a round of packing alone
    # must be long enough to span several buffers.
    kinds = {
      "padded": (False, model_size, runs),
      "packed": (True, model_size, runs),
      "packer": (True, None, 80 * runs),
    }
    counts = {name: [] for name in kinds}
    seconds = timing.time_interleaved(
      {
        name: make_runner(lines, max_length, rows, *kind, counts[name])
        for name, kind in kinds.items()
      },
      rounds,
      warm_up=1,
    )
    cost = {name: seconds[name] / counts[name][1:] for name in kinds}
    table.append(
      [
        max_length,
        *(f"{sum(counts[k][1:]) / seconds[k].sum():,.0f}" for k in kinds),
        timing.format_ratio(cost["padded"], cost["packed"]),
        timing.format_ratio(cost["packed"], cost["packer"]),
      ]
    )
  speeds = ["Padded tokens/s", "Packed tokens/s", "Packer alone"]
  timing.print_table(
    ["Row", *speeds, "Packed / padded", "Packer / packed"], table
  )


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument(
    "--quick", action="store_true", help="use tiny sizes, as a smoke test"
  )
  quick = parser.parse_args().quick
  tf.disable_eager_execution()
  tf.logging.set_verbosity(tf.logging.ERROR)
  if quick:
    print_fill([128], count=200)
    print_speed([128], model_size=(32, 1), rounds=1, runs=1)
  else:
    print_fill([128, 512], count=10000)
    print_speed([128, 512], model_size=(128, 2), rounds=9, runs=6)


if __name__ == "__main__":
  main()
