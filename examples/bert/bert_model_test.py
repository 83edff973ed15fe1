"""Tests BERT and its tokenizer on a tiny model with random weights."""

import tempfile

import numpy as np
import tensorflow.compat.v1 as tf

from examples.bert import bert_model, bert_testlib, wordpiece
from examples.shared import pretrained

ROWS = np.array([[2, 6, 7, 8, 4, 3], [2, 9, 3, -1, -1, -1]], np.int32)


class BertTest(tf.test.TestCase):
  def write_files(self, weights=None):
    folder = tempfile.mkdtemp(dir=self.get_temp_dir())
    return pretrained.Files(bert_testlib.write_model(folder, weights))

  def assert_matches_numpy(self, stored, weights):
    files = self.write_files(stored)
    with tf.Graph().as_default(), tf.Session() as session:
      config = bert_model.read_config(files)
      bert = bert_model.Bert(config, bert_model.read_weights(files))
      ids = tf.constant(ROWS)
      fetches = (
        bert.compute_class_logits(ids, 3),
        bert.compute_masked_lm_logits(ids),
      )
      session.run(tf.global_variables_initializer())
      classes, words = session.run(fetches)
      kernel, bias = session.run(tf.global_variables("classifier"))
    words = words.reshape(*ROWS.shape, -1)
    for i, row in enumerate(ROWS):
      pooled, expected = bert_testlib.compute_reference_outputs(
        weights, row[row >= 0]
      )
      self.assertAllClose(words[i, row >= 0], expected, atol=2e-5, rtol=0)
      self.assertAllClose(classes[i], kernel @ pooled + bias, atol=1e-6, rtol=0)

  def test_logits_of_full_and_padded_rows(self):
    weights = bert_testlib.make_random_weights()
    self.assert_matches_numpy(weights, weights)

  def test_float16_weights_under_their_newer_names(self):
    weights, stored = bert_testlib.make_random_weights(), {}
    for name, value in weights.items():
      newer = name.replace("gamma", "weight").replace("beta", "bias")
      stored[newer.replace("bert.", "")] = weights[name] = np.float16(value)
    self.assert_matches_numpy(stored, weights)

  def test_dropout_depends_on_the_key_and_the_call(self):
    with tf.Graph().as_default(), tf.Session() as session:
      key = tf.placeholder(tf.int64, [])
      dropout = bert_model.Dropout(0.2, key)
      calls = [dropout(tf.ones([10_000])) for _ in range(2)]
      first, again, other = (session.run(calls, {key: k}) for k in (1, 1, 2))
    self.assertAllClose(np.unique(first), [0, 1.25])
    self.assertNear(np.mean(first), 1, 0.02)
    self.assertAllEqual(first, again)
    self.assertNotAllClose(first, other)
    self.assertNotAllClose(*first)

  def test_rows_get_special_tokens_and_are_truncated_or_padded(self):
    self.assert_tokenizes(self.write_files())

  def test_a_folder_with_tokenizer_json_and_no_vocab_txt(self):
    files = self.write_files()
    bert_testlib.replace_vocab_txt(files.name)
    self.assert_tokenizes(files)
    with self.assertRaisesRegex(pretrained.ModelError, "json has 57 tokens"):
      wordpiece.Tokenizer(files, 55)

  def assert_tokenizes(self, files):
    tokenizer = wordpiece.Tokenizer(files, len(bert_testlib.TOKENS))
    rows = tokenizer.encode_batch(["The films is good.", "CAFÉ zebra"], 6)
    self.assertEqual(
      [[tokenizer.tokens[i] if i >= 0 else i for i in row] for row in rows],
      [
        ["[CLS]", "the", "film", "##s", "is", "[SEP]"],
        ["[CLS]", "cafe", "[UNK]", "[SEP]", -1, -1],
      ],
    )


if __name__ == "__main__":
  tf.test.main()
