"""Turns text into BERT's token ids."""

from typing import Any, Dict, List, Sequence

import numpy as np
import tokenizers

from examples.shared import pretrained

PADDING = -1  # No token's id, so that a row of ids is its own mask.


class Tokenizer:
  """A model's WordPiece vocabulary, which may hold at most `size` tokens."""

  def __init__(self, files: pretrained.Files, size: int) -> None:
    file = files.first_of("vocab.txt", "tokenizer.json")
    if file == "vocab.txt":
      words = files.text(file).rstrip("\n").split("\n")
      self._ids = {token: i for i, token in enumerate(words)}
    else:
      self._encoder = files.tokenizer()
      self._ids = self._encoder.get_vocab()
    for token in "[CLS]", "[SEP]", "[MASK]", "[UNK]":
      if token not in self._ids:
        raise pretrained.ModelError(f"{file} has no {token}.")
    count = max(self._ids.values()) + 1
    if count > size:
      raise pretrained.ModelError(
        f"{file} has {count} tokens, but config.json has a vocab_size of "
        f"{size}."
      )
    if file == "vocab.txt":
      settings = files.settings("tokenizer_config.json")
      self._encoder = _encoder_of(self._ids, settings)
    names = {i: token for token, i in self._ids.items()}
    self.tokens = [names.get(i, "[UNK]") for i in range(count)]
    self.mask = self._ids["[MASK]"]

  def pieces(self, text: str) -> List[int]:
    return self._encoder.encode(text, add_special_tokens=False).ids

  def enclose(self, pieces: Sequence[int]) -> List[int]:
    return [self._ids["[CLS]"], *pieces, self._ids["[SEP]"]]

  def rows(self, texts: Sequence[str], length: int) -> np.ndarray:
    """One row for each text, cut or padded to `length`."""
    rows = np.full([len(texts), length], PADDING, np.int32)
    for row, text in zip(rows, texts):
      ids = self.enclose(self.pieces(text)[: length - 2])
      row[: len(ids)] = ids
    return rows


def _encoder_of(ids: Dict[str, int], settings: Dict[str, Any]) -> Any:
  """BERT's tokenizer for these ids, and the settings of its config."""
  model = tokenizers.models.WordPiece(ids, unk_token="[UNK]")
  parts = tokenizers.Tokenizer(model)
  parts.normalizer = tokenizers.normalizers.BertNormalizer(
    handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    strip_accents=settings.get("strip_accents"),
    lowercase=settings.get("do_lower_case", True),
  )
  parts.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
  return pretrained.encoder(parts)
