"""Tests the retrieval example on a tiny BERT with random weights."""

import pathlib
import re
import unittest
from unittest import mock

from absl.testing import flagsaver
import numpy as np
import tensorflow as tf

from examples.retrieval import docstring_pairs
from examples.shared import recipe_testlib

RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
if RELEASE >= (2, 16):
  import keras

  from examples.bert import bert_model, bert_testlib
  from examples.retrieval import code_search
  from examples.shared import pretrained

_SOURCE = '''
class Shelf:
  def put(self, book, *, row=0):
    """Puts a book on
    the shelf. Nothing is returned."""

  def clear(self):
    """Too short."""

def sort(books):
  """See the base class."""

def count(books):
  """See the base class."""
'''
# The tiny BERT's vocabulary has these numbers.
_PAIRS = [
  docstring_pairs.Pair(f"the film {i}" + " is" * (i % 3), f"{i} . {39 - i}")
  for i in range(20)
]


class DocstringPairsTest(tf.test.TestCase):
  def test_a_pair_is_a_first_sentence_and_a_signature_that_are_unique(self):
    root = pathlib.Path(self.create_tempdir().full_path)
    for folder in "library", "test":
      (root / folder).mkdir()
      (root / folder / "__init__.py").write_text(_SOURCE)
    self.assertEqual(
      docstring_pairs.read_modules(root),
      [[("Puts a book on the shelf.", "library.Shelf.put(book, row)")]],
    )

  def test_no_module_is_both_trained_on_and_held_out(self):
    modules = [[(module, i) for i in range(3)] for module in "abcd"]
    with mock.patch.object(
      docstring_pairs, "read_modules", return_value=modules
    ):
      training, held_out = docstring_pairs.load(4)
    self.assertEqual((len(training), len(held_out)), (6, 4))
    self.assertNoCommonElements(dict(training), dict(held_out))


@unittest.skipIf(RELEASE < (2, 16), "The example needs Keras 3.")
class CodeSearchTest(tf.test.TestCase):
  def write_model(self, layers=1):
    weights = bert_testlib.make_random_weights(layers)
    folder = bert_testlib.write_model(
      self.create_tempdir().full_path, weights, num_hidden_layers=layers
    )
    return dict(model=folder, max_length=8, batch_size=8, micro_batch_size=3)

  def test_the_encoder_averages_the_states_of_bert_without_padding(self):
    with flagsaver.flagsaver(**self.write_model(layers=2)):
      encoder, tokenizer = code_search.load_model()
      ids, _ = code_search.tokenize(tokenizer, _PAIRS[:3])
      files = pretrained.Files(code_search.FLAGS.model)
    # The BERT example's own tests compare its model with NumPy.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
      bert = bert_model.Bert(
        bert_model.read_config(files), bert_model.read_weights(files)
      )
      states = tf.reshape(bert._encode(tf.constant(ids)), [*ids.shape, -1])
      session.run(tf.compat.v1.global_variables_initializer())
      sums = np.sum(session.run(states) * (ids >= 0)[..., None], axis=1)
    want = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    self.assertAllClose(encoder(ids), want, atol=1e-5)

  def test_the_weights_are_those_of_plain_fit(self):
    flags, weights = self.write_model(), []
    for plain in True, False:
      # Adam would turn the rounding of a zero gradient into a whole step.
      with mock.patch.object(keras.optimizers, "Adam", keras.optimizers.SGD):
        with flagsaver.flagsaver(plain=plain, rate=0.1, updates=2, **flags):
          encoder, tokenizer = code_search.load_model()
          start = encoder.get_weights()
          code_search.train(encoder, code_search.tokenize(tokenizer, _PAIRS))
      weights.append(encoder.get_weights())
    self.assertNotAllClose(weights[0], start, atol=1e-2)
    self.assertAllClose(*weights, atol=1e-5)

  def test_recall_rises(self):
    with mock.patch.object(docstring_pairs, "load", lambda _: (_PAIRS, _PAIRS)):
      output = recipe_testlib.run(
        code_search, updates=150, rate=0.02, memory_cap=0, **self.write_model()
      )
    before, after = map(float, re.findall(r"([\d.]+)% at 1,", output))
    self.assertGreater(after, before + 30)
    self.assertIn("Peak memory", output)

  def test_plain_fit_is_killed_above_the_cap(self):
    with flagsaver.flagsaver(memory_cap=1, **self.write_model()):
      self.assertIn("is killed", code_search.try_plain_fit())


if __name__ == "__main__":
  tf.test.main()
