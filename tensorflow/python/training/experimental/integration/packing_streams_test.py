"""Sequence packing on long streams: density, bad records and resuming."""

import os
from pydoc_data import topics
import re

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import packing
from .._src.testing.packing_testlib import (
  GraphTestCase,
  make_dataset,
  numbered_sequences,
  pack,
  read_rows,
  unpack,
)


class StreamTest(GraphTestCase):
  @parameterized.parameters(
    (length, mean, sigma)
    for length in (128, 512)
    for mean, sigma in [(0.2, 0.1), (0.2, 0.5), (0.2, 1.0), (0.02, 0.5)]
  )
  def test_rows_are_full_on_log_normal_lengths(self, length, mean, sigma):
    mu = np.log(mean * length) - sigma**2 / 2
    lengths = np.random.RandomState(0).lognormal(mu, sigma, 2200)
    lengths = np.clip(np.round(lengths), 1, length).astype(np.int32)
    data = tf.data.Dataset.from_tensor_slices(lengths).map(tf.range)
    rows = read_rows(data.apply(packing.pack_sequences(length)))
    self.assertEqual(np.count_nonzero(rows["segment_ids"]), lengths.sum())
    self.assertGreaterEqual(np.mean(rows["segment_ids"] > 0), 0.97)

  @parameterized.parameters(128, 512)
  def test_rows_are_full_on_real_sentences(self, length):
    # Python's language reference, by the Python Software Foundation.
    sentences = re.split(r"(?<=[.!?])\s+", " ".join(topics.topics.values()))
    words = [[len(word) for word in s.split()] for s in sentences]
    self.assertGreater(len(words), 1000)
    rows = pack(words, length, split=True)
    self.assertGreaterEqual(np.mean(rows["segment_ids"] > 0), 0.97)

  def test_very_long_rows(self):
    # A buffer holds 129 sequences at this length, so these fill two and a bit.
    sequences = numbered_sequences([5, 1, 3] * 90)
    rows = pack(sequences, 2**21)
    self.assertLen(rows["tokens"], 1)
    self.assertFalse(rows["segment_ids"][0, 810:].any())
    rows = {key: values[:, :810] for key, values in rows.items()}
    self.assertEqual(sorted(unpack(rows)), sequences)

  def test_same_input_gives_same_rows_on_every_pass(self):
    sequences = numbered_sequences(np.random.RandomState(1).randint(1, 20, 600))
    once = pack(sequences, 32)
    data = make_dataset(sequences).apply(packing.pack_sequences(32))
    for key, twice in read_rows(data.repeat(2)).items():
      self.assertAllEqual(twice, np.concatenate([once[key]] * 2))

  @parameterized.parameters(
    ("upstream", [100]), ("too_long", [0, 255, 256, 299]), ("misaligned", [280])
  )
  def test_a_bad_record_costs_only_itself(self, fault, places):
    sequences = numbered_sequences(np.random.RandomState(3).randint(1, 9, 300))
    good = [s for i, s in enumerate(sequences) if i not in places]
    for place in places:
      sequences[place] = [-1] * (17 if fault == "too_long" else 2)

    def parse(tokens):
      is_bad = tf.cast(tokens[0] < 0, tf.int32)
      if fault == "upstream":
        with tf.control_dependencies([tf.assert_equal(is_bad, 0)]):
          tokens = tf.identity(tokens)
      labels = tokens[is_bad:] if fault == "misaligned" else tokens
      return {"tokens": tokens, "labels": labels}

    data = make_dataset(sequences).map(parse).apply(packing.pack_sequences(16))
    row = tf.data.make_one_shot_iterator(data).get_next()["tokens"]
    rows, errors = [], 0
    with tf.Session() as session, self.assertRaises(tf.errors.OutOfRangeError):
      for _ in sequences:
        try:
          rows.append(session.run(row))
        except tf.errors.InvalidArgumentError:
          errors += 1
    self.assertLen(places, errors)
    expected = pack(good, 16)
    self.assertEqual(sorted(unpack(expected)), good)
    self.assertAllEqual(rows, expected["tokens"])
    skipping = data.apply(tf.data.experimental.ignore_errors())
    self.assertAllEqual(read_rows(skipping)["tokens"], rows)

  @parameterized.parameters(1, 2, 3)  # One in each buffer.
  def test_iterator_resumes_from_a_checkpoint(self, batches):
    sequences = numbered_sequences(np.random.RandomState(2).randint(1, 9, 700))
    data = make_dataset(sequences).apply(packing.pack_sequences(32))
    expected = read_rows(data)["tokens"]
    iterator = tf.data.make_initializable_iterator(data.batch(30))
    tokens = iterator.get_next()["tokens"]
    state = tf.data.experimental.make_saveable_from_iterator(iterator)
    saver = tf.train.Saver({"iterator": state})
    with tf.Session() as session:
      session.run(iterator.initializer)
      for _ in range(batches):
        session.run(tokens)
      path = saver.save(session, os.path.join(self.get_temp_dir(), "iterator"))
    with tf.Session() as session:
      session.run(iterator.initializer)
      saver.restore(session, path)
      for start in range(30 * batches, len(expected), 30):
        self.assertAllEqual(session.run(tokens), expected[start : start + 30])
      self.assertRaises(tf.errors.OutOfRangeError, session.run, tokens)


if __name__ == "__main__":
  tf.test.main()
