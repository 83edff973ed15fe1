"""Reads a text file for language modelling, as one sequence per line.

To print the lines of a file as the examples read them, run:

    python -m examples.shared.text_corpus FILE [--encoding=NAME]
"""

import argparse
from pydoc_data import topics
import re
import sys
from typing import List, NamedTuple, Optional, Tuple
import unicodedata
import zlib

from w3lib.encoding import read_bom


class TextError(Exception):
  """The text cannot be used. The message gives the cause and the remedy."""


class Corpus(NamedTuple):
  """A text's lines, split into a training set and a held-out set."""

  train: List[str]
  held_out: List[str]
  checksum: str  # Lets a resumed run check that the text has not changed.


def load(path: Optional[str], encoding: Optional[str]) -> Corpus:
  """Reads and splits a file, or the default text if `path` is None."""
  lines = load_default_lines() if path is None else read_lines(path, encoding)
  checksum = "checksum %08x" % zlib.crc32("\n".join(lines).encode())
  return Corpus(*hold_out(lines), checksum)


def load_default_lines() -> List[str]:
  """Returns the sentences of the language reference that ships with Python.

  The text is by the Python Software Foundation, under the PSF License, and
  differs between versions of Python.
  """
  lines = []
  for _, topic in sorted(topics.topics.items()):
    for paragraph in topic.split("\n\n"):
      prose = " ".join(paragraph.split())
      sentences = re.split(r"(?<=[.!?]) (?=[A-Z])", prose)
      lines += [s for s in sentences if s[:1].isupper() and s.endswith(".")]
  return lines


def read_text(path: str, encoding: Optional[str] = None) -> str:
  """Returns a file's text in Unicode's form NFC, without no-break spaces.

  A byte order mark decides the encoding. Without one, the encoding is
  `encoding`, or UTF-8 if that is None.
  """
  try:
    with open(path, "rb") as file:
      data = file.read()
  except OSError as error:
    raise TextError(f"Cannot read {path}: {error.strerror}.") from None
  encoding = read_bom(data)[0] or encoding or "utf-8"
  try:
    text = data.decode(encoding)
  except LookupError:
    raise TextError(
      f"--encoding={encoding} is not a text encoding that Python knows. Give "
      "one such as utf-8, cp1252 or utf-16-le."
    ) from None
  except UnicodeDecodeError as error:
    before = data[: error.start].decode(encoding, "replace")
    raise TextError(
      f"{path} is not {encoding} text: byte {data[error.start]:#04x} on line "
      f"{_last_line(before)} cannot be decoded. Save it as UTF-8, or name "
      "its encoding, as in --encoding=cp1252."
    ) from None
  before, nul, _ = text.partition("\0")
  if nul:
    raise TextError(
      f"{path} has a NUL character on line {_last_line(before)}, so it "
      "is binary, or UTF-16 without a byte order mark. Save it as UTF-8 text, "
      "or pass --encoding=utf-16-le."
    )
  # Concatenated files have byte order marks in the middle too, and DOS ends a
  # file with Ctrl-Z.
  text = text.replace("\ufeff", "").replace("\x1a", "")
  return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def read_lines(path: str, encoding: Optional[str] = None) -> List[str]:
  """Returns a file's lines, without blank ones and trailing space."""
  text = read_text(path, encoding)
  lines = [line.rstrip() for line in text.splitlines() if line.strip()]
  if not lines:
    raise TextError(f"{path} is empty or blank. Give a file with text in it.")
  return lines


def _last_line(text: str) -> int:
  """Returns the number of the line on which `text` ends, counting from 1."""
  return len((text + ".").splitlines())


def hold_out(lines: List[str]) -> Tuple[List[str], List[str]]:
  """Returns lines to train on, and a tenth of the distinct lines to test on."""
  distinct = list(dict.fromkeys(lines))
  if len(distinct) < 2:
    raise TextError(
      "The text needs two different lines, so that one can be held out. Put "
      "each sentence or paragraph on a line of its own."
    )
  held_out = distinct[1::10]
  unseen = set(held_out)
  return [line for line in lines if line not in unseen], held_out


if __name__ == "__main__":
  parser = argparse.ArgumentParser(description="Prints a file as it is read.")
  parser.add_argument("file")
  parser.add_argument("--encoding", help="the file's encoding, if not UTF-8")
  options = parser.parse_args()
  try:
    printed = read_lines(options.file, options.encoding)
    sys.stdout.buffer.write("\n".join([*printed, ""]).encode())
  except TextError as error:
    sys.exit(str(error))
