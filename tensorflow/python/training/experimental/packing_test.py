"""Tests of sequence packing and of its attention mask, against plain Python."""

import collections
import os

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from . import packing
from ._src.testing.packing_testlib import (
  GraphTestCase,
  make_dataset,
  numbered_sequences,
  pack,
  read_rows,
  unpack,
)


class PackSequencesTest(GraphTestCase):
  @parameterized.parameters((1, 300), (2, 256), (7, 513), (16, 1), (200, 900))
  def test_every_token_comes_out_once_and_in_order(self, length, count):
    lengths = np.random.RandomState(length).randint(1, length + 1, count)
    sequences = numbered_sequences(lengths)
    rows = pack(sequences, length, pad_id=-7)
    self.assertEqual(sorted(unpack(rows)), sequences)
    for positions in unpack(rows, "positions"):
      self.assertEqual(positions, list(range(len(positions))))
    for ids in rows["segment_ids"]:
      self.assertEqual(ids[0], 1)
      self.assertContainsSubset(np.diff(ids[: np.count_nonzero(ids)]), [0, 1])
    is_padding = rows["segment_ids"] == 0
    self.assertAllEqual(rows["tokens"] == -7, is_padding)
    self.assertFalse(rows["positions"][is_padding].any())

  def test_endless_stream_is_read_a_bounded_way_ahead_and_starves_nothing(self):
    read = []

    def stream():
      yield [-1]  # Fits no gap that the others leave.
      while True:
        read.append(None)
        yield [len(read)] * 4

    data = tf.data.Dataset.from_generator(stream, tf.int32)
    data = data.apply(packing.pack_sequences(8)).batch(200)
    batch = tf.data.make_one_shot_iterator(data).get_next()
    seen = set()
    with tf.Session() as session:
      for _ in range(6):
        seen.update(s[0] for s in unpack(session.run(batch)))
        self.assertIn(-1, seen)
        self.assertLess(len(read) - len(seen), 600)
        self.assertContainsSubset(range(1, len(read) - 600), seen)

  @parameterized.parameters(False, True)
  def test_aligned_fields_travel_along(self, split):
    def fields(tokens):
      return collections.OrderedDict(
        tokens=tf.cast(tokens, tf.int64),
        weight=tf.cast(tokens, tf.float32) / 2,
        half=tf.cast(tokens, tf.float16),
        odd=tf.equal(tokens % 2, 1),
        text=tf.as_string(tokens),
      )

    sequences = numbered_sequences([3, 5, 2, 13 if split else 6, 1, 4])
    transform = packing.pack_sequences(6, pad_id=99, split=split)
    data = make_dataset(sequences).map(fields).apply(transform)
    for spec in data.element_spec.values():
      self.assertEqual(spec.shape.as_list(), [6])
    rows = read_rows(data)
    real = rows["segment_ids"] > 0
    self.assertFalse(real.all())
    tokens = np.where(real, rows["tokens"], 0)
    self.assertEqual(rows["tokens"].dtype, np.int64)
    self.assertEqual(sorted(tokens[real]), sum(sequences, []))
    self.assertAllEqual(rows["weight"], tokens / 2)
    self.assertAllEqual(rows["half"], tokens)
    self.assertAllEqual(rows["odd"], tokens % 2 == 1)
    self.assertAllEqual(rows["text"], np.where(real, tokens.astype("S"), b""))

  @parameterized.parameters(tf.uint8, tf.int8, tf.int16, tf.uint16, tf.int64)
  def test_narrow_and_wide_tokens(self, dtype):
    data = make_dataset([[1, 2], [3]]).map(lambda x: tf.cast(x, dtype))
    rows = read_rows(data.apply(packing.pack_sequences(4, pad_id=dtype.max)))
    self.assertEqual(rows["tokens"].dtype, dtype.as_numpy_dtype)
    self.assertEqual(rows["tokens"].tolist(), [[1, 2, 3, dtype.max]])

  def test_token_equal_to_pad_id_is_kept(self):
    sequences = [[0], [0, 5, 0], [5, 0]]
    self.assertEqual(sorted(unpack(pack(sequences, 8))), sequences)

  def test_empty_sequences_are_dropped(self):
    rows = pack([[], [1, 2]] + [[]] * 600 + [[3], []], 4)
    self.assertAllEqual(rows["segment_ids"], [[1, 1, 2, 0]])
    self.assertIsNone(pack([[], []], 4))
    self.assertIsNone(pack([], 4))

  def test_too_long_is_an_error_that_gives_the_length(self):
    with self.assertRaisesRegex(
      tf.errors.InvalidArgumentError, r"length\W+37\W+.*is 8.*split=True"
    ):
      pack([[1], [2] * 37], 8)

  def test_split_makes_chunks_that_are_sequences(self):
    sequences = numbered_sequences([9, 4, 0, 8, 1, 5])
    rows = pack(sequences, 4, split=True)
    chunks = [s[i : i + 4] for s in sequences for i in range(0, len(s), 4)]
    self.assertEqual(sorted(unpack(rows)), chunks)
    for positions in unpack(rows, "positions"):
      self.assertEqual(positions, list(range(len(positions))))

  @parameterized.parameters((3, 2), (3, 4), (0, 1))
  def test_misaligned_field_is_an_error(self, tokens, labels):
    data = tf.data.Dataset.from_tensors(
      {"tokens": tf.range(tokens), "labels": tf.range(labels)}
    )
    with self.assertRaisesRegex(
      tf.errors.InvalidArgumentError,
      rf"'labels.*one value per token\W+It has\W+{labels}\W.*{tokens}",
    ):
      read_rows(data.apply(packing.pack_sequences(8)))

  def test_matrix_of_unknown_rank_is_an_error(self):
    data = tf.data.Dataset.from_generator(lambda: [[[1, 2], [3, 4]]], tf.int32)
    with self.assertRaisesRegex(tf.errors.InvalidArgumentError, r"\[2,2\]"):
      read_rows(data.apply(packing.pack_sequences(8)))

  def test_graph_serialises(self):
    sequences = numbered_sequences([3, 1, 4, 1, 5])
    data = make_dataset(sequences).apply(packing.pack_sequences(8)).batch(9)
    rows = tf.data.make_one_shot_iterator(data).get_next()
    graph_def = tf.get_default_graph().as_graph_def()
    self.assertNotIn("PyFunc", str(graph_def))
    with tf.Graph().as_default(), tf.Session() as session:
      tf.import_graph_def(graph_def, name="")
      rows = session.run({key: value.name for key, value in rows.items()})
    self.assertEqual(sorted(unpack(rows)), sequences)

  def test_an_iterators_checkpoint_has_the_stages_of_format_1(self):
    data = make_dataset(numbered_sequences([3, 4])).apply(
      packing.pack_sequences(8)
    )
    iterator = tf.data.make_initializable_iterator(data)
    state = tf.data.experimental.make_saveable_from_iterator(iterator)
    with tf.Session() as session:
      session.run(iterator.initializer)
      path = os.path.join(self.get_temp_dir(), "stages")
      tf.train.Saver({"iterator": state}).save(session, path)
    with open(path + ".data-00000-of-00001", "rb") as file:
      stages = b"Scan::Concatenate[0]::PaddedBatch"
      self.assertIn(stages, file.read())

  @parameterized.parameters(
    ("max_length", 0),
    ("max_length", 2.5),
    ("max_length", True),
    ("pad_id", 0.5),
    ("pad_id", None),
    ("split", "no"),
  )
  def test_bad_argument_is_named(self, name, value):
    with self.assertRaisesRegex(ValueError, f"`{name}` must be"):
      packing.pack_sequences(**{"max_length": 8, name: value})

  def test_bad_elements_are_refused_while_the_graph_is_built(self):
    vector = np.array([1, 2], np.int32)
    for element, message in [
      (1, "token vectors"),
      (vector[None], "batch after packing"),
      ((vector, vector), "token vectors"),
      ({"ids": vector}, "key 'tokens'"),
      ({"tokens": vector, "label": 1}, "dense vectors"),
      ({"tokens": {"ids": vector}}, "dense vectors"),
      (tf.SparseTensor([[0]], [1], [2]), "dense vectors"),
      ({"tokens": vector, "positions": vector}, "'positions'; rename"),
      ({"tokens": vector, "segment_ids": vector}, "'segment_ids'; rename"),
      (vector.astype(np.float32), "integer ids, got float32"),
      (vector.astype(np.uint8), "`pad_id` -1 does not fit.*uint8"),
    ]:
      with self.subTest(message), self.assertRaisesRegex(ValueError, message):
        data = tf.data.Dataset.from_tensors(element)
        data.apply(packing.pack_sequences(8, pad_id=-1))


class EagerTest(tf.test.TestCase):
  def test_packs_eagerly(self):
    if not tf.executing_eagerly():
      self.skipTest("TensorFlow 1.15 starts in graph mode.")
    (row,) = make_dataset([[4, 5], [6]]).apply(packing.pack_sequences(4))
    self.assertAllEqual(row["tokens"], [4, 5, 6, 0])
    mask = packing.packed_attention_mask(row["segment_ids"], causal=False)
    self.assertAllEqual(mask[0], [True, True, False, False])


class AttentionMaskTest(GraphTestCase):
  @parameterized.parameters(
    (causal, shape)
    for causal in (False, True)
    for shape in (None, [None, None], [2, 6])
  )
  def test_matches_its_definition(self, causal, shape):
    rows = [[1, 1, 2, 2, 0, 0], [1, 2, 2, 2, 3, 3]]
    ids = tf.placeholder(tf.int32, shape)
    mask = packing.packed_attention_mask(ids, causal)
    if shape == [2, 6]:
      self.assertEqual(mask.shape.as_list(), [2, 6, 6])
    with tf.Session() as session:
      mask = session.run(mask, {ids: rows})
    self.assertEqual((mask.dtype, mask.shape), (bool, (2, 6, 6)))
    for r, q, k in np.ndindex(2, 6, 6):
      sees = rows[r][q] == rows[r][k] != 0 and (k <= q or not causal)
      self.assertEqual(mask[r, q, k], sees or q == k)

  def test_padding_gives_no_nan(self):
    mask = packing.packed_attention_mask([1, 1, 0])
    scores = tf.where(mask, tf.zeros([3, 3]), tf.fill([3, 3], -np.inf))
    values = tf.constant([[1.0], [2.0], [3.0]])
    loss = tf.reduce_sum(tf.matmul(tf.nn.softmax(scores), values)[:2])
    (gradient,) = self.evaluate(tf.gradients(loss, values))
    self.assertAllEqual(gradient[:, 0], [1.5, 0.5, 0])

  def test_bad_arguments_are_named(self):
    for ids in (1, [1.0], [True]):
      with self.assertRaisesRegex(ValueError, "`segment_ids` must be integers"):
        packing.packed_attention_mask(ids)
    with self.assertRaisesRegex(ValueError, "`causal` must be True or False"):
      packing.packed_attention_mask([1], causal=tf.constant(True))


if __name__ == "__main__":
  tf.test.main()
