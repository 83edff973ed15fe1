"""Tests that text files read alike however they were saved."""

import codecs
import os
import subprocess
import sys
import unicodedata

from absl.testing import absltest, parameterized

from examples.shared import text_corpus

LINES = ["The café opens at nine.", "  A “quoted” line.", "The end."]
CLEAN = "\n".join(LINES) + "\n"


class ReadLinesTest(parameterized.TestCase):
  def read(self, data, encoding=None):
    path = self.create_tempfile(content=data, mode="wb").full_path
    return text_corpus.read_lines(path, encoding)

  @parameterized.named_parameters(
    ("clean", CLEAN.encode()),
    ("bom", CLEAN.encode("utf-8-sig")),
    ("joined_boms", b"".join((s + "\n").encode("utf-8-sig") for s in LINES)),
    ("utf_16_le", codecs.BOM_UTF16_LE + CLEAN.encode("utf-16-le")),
    ("utf_16_be", codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be")),
    ("utf_32_le", codecs.BOM_UTF32_LE + CLEAN.encode("utf-32-le")),
    ("utf_32_be", codecs.BOM_UTF32_BE + CLEAN.encode("utf-32-be")),
    ("crlf", CLEAN.replace("\n", "\r\n").encode()),
    ("cr", CLEAN.replace("\n", "\r").encode()),
    ("blank_lines", ("\n" + CLEAN.replace("\n", "\n\n \t\n")).encode()),
    ("trailing_space", CLEAN.replace("\n", " \t\n").encode()),
    ("no_last_newline", CLEAN.rstrip().encode()),
    ("ctrl_z", CLEAN.encode() + b"\x1a"),
    ("decomposed", unicodedata.normalize("NFD", CLEAN).encode()),
    ("no_break_spaces", CLEAN.replace(" ", "\xa0").encode()),
  )
  def test_reads_as_the_clean_file(self, data):
    self.assertEqual(self.read(data), LINES)

  @parameterized.parameters("cp1252", "utf-16-le")
  def test_named_encoding(self, encoding):
    self.assertEqual(self.read(CLEAN.encode(encoding), encoding), LINES)

  @parameterized.parameters("utf-8-sig", "utf-16", "utf-32")
  def test_a_byte_order_mark_overrules_the_named_encoding(self, encoding):
    self.assertEqual(self.read(CLEAN.encode(encoding), "cp1252"), LINES)

  def test_the_named_encoding_is_not_second_guessed(self):
    self.assertEqual(self.read("é".encode(), "cp1252"), ["Ã©"])
    self.assertEqual(self.read(b"a\x80b", "latin-1"), ["a\x80b"])

  @parameterized.parameters(
    (b"", None, "empty or blank"),
    (codecs.BOM_UTF8 + b" \r\n\r\n", None, "empty or blank"),
    (b"a\r\nb\r\n\xe9 ", None, "not utf-8 text: byte 0xe9 on line 3.*--encod"),
    (codecs.BOM_UTF16_LE + b"a\0b", None, "not utf-16-le text"),
    ("ab".encode("utf-16-le"), None, "NUL character on line 1.*utf-16-le"),
    (b"text", "klingon", "--encoding=klingon is not"),
  )
  def test_message_names_the_cause(self, data, encoding, message):
    with self.assertRaisesRegex(text_corpus.TextError, message):
      self.read(data, encoding)

  def test_missing_file_and_folder(self):
    folder = self.create_tempdir().full_path
    for path in folder, os.path.join(folder, "absent.txt"):
      with self.assertRaisesRegex(text_corpus.TextError, "Cannot read"):
        text_corpus.read_lines(path)

  def test_prints_utf_8_in_an_ascii_locale(self):
    path = self.create_tempfile(content=CLEAN.encode("utf-16"), mode="wb")
    output = subprocess.check_output(
      [sys.executable, "-m", text_corpus.__name__, path.full_path],
      env=dict(os.environ, PYTHONIOENCODING="ascii"),
    )
    self.assertEqual(output, CLEAN.encode())

  def test_the_command_takes_the_encoding_that_its_errors_advise(self):
    path = self.create_tempfile(content="café\n".encode("cp1252"), mode="wb")
    command = [sys.executable, "-m", text_corpus.__name__, path.full_path]
    output = subprocess.check_output([*command, "--encoding=cp1252"])
    self.assertEqual(output, "café\n".encode())


class HoldOutTest(absltest.TestCase):
  def test_no_held_out_line_is_trained_on(self):
    lines = text_corpus.load_default_lines()
    self.assertGreater(len(lines), len(set(lines)))  # Some lines repeat.
    train, held_out = text_corpus.hold_out(lines)
    self.assertNoCommonElements(train, held_out)
    self.assertEqual(set(train + held_out), set(lines))
    self.assertAlmostEqual(len(held_out), len(set(lines)) / 10, delta=1)

  def test_needs_two_different_lines(self):
    self.assertEqual(text_corpus.hold_out(["a", "b"]), (["a"], ["b"]))
    with self.assertRaisesRegex(text_corpus.TextError, "two different lines"):
      text_corpus.hold_out(["a", "a"])


if __name__ == "__main__":
  absltest.main()
