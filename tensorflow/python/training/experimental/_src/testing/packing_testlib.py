"""What the tests of sequence packing share."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ... import packing


def make_dataset(sequences):
  """A dataset of these int32 vectors, made of graph ops alone."""
  ends = np.cumsum([len(s) for s in sequences], dtype=np.int64)
  starts = ends - np.array([len(s) for s in sequences], np.int64)
  flat = np.array([token for s in sequences for token in s], np.int32)
  bounds = tf.data.Dataset.from_tensor_slices((starts, ends))
  return bounds.map(lambda start, end: tf.constant(flat)[start:end])


def read_rows(dataset):
  """All rows of a packed dataset, stacked; None if there are none."""
  iterator = tf.data.make_one_shot_iterator(dataset.batch(10000))
  with tf.Session() as session:
    try:
      return session.run(iterator.get_next())
    except tf.errors.OutOfRangeError:
      return None


def pack(sequences, max_length, **options):
  """Packs lists of tokens, and returns all the rows."""
  transform = packing.pack_sequences(max_length, **options)
  return read_rows(make_dataset(sequences).apply(transform))


def unpack(rows, key="tokens"):
  """Returns the sequences in packed rows, as lists."""
  return [
    values[ids == i].tolist()
    for values, ids in zip(rows[key], rows["segment_ids"])
    for i in range(1, ids.max() + 1)
  ]


def numbered_sequences(lengths):
  """Sequences of these lengths in which no token occurs twice."""
  ends = np.cumsum(lengths)
  return [list(range(end - n, end)) for n, end in zip(lengths, ends)]


class GraphTestCase(tf.test.TestCase, parameterized.TestCase):
  """Runs each test in a graph of its own."""

  def setUp(self):
    super().setUp()
    context = tf.Graph().as_default()
    context.__enter__()
    self.addCleanup(context.__exit__, None, None, None)
