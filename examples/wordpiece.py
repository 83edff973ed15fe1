"""Turns text into BERT's token ids."""

from typing import List, Sequence

import numpy as np
import pretrained
import tokenizers

PADDING = -1  # No token's id, so that a row of ids is its own mask.


class Tokenizer:
  """A model's WordPiece vocabulary, which may hold at most `size` tokens."""

  def __init__(self, files: pretrained.Files, size: int) -> None:
    self.tokens = files.text("vocab.txt").rstrip("\n").split("\n")
    if len(self.tokens) > size:
      raise pretrained.ModelError(
        f"vocab.txt has {len(self.tokens)} tokens, but config.json has a "
        f"vocab_size of {size}."
      )
    self._ids = {token: i for i, token in enumerate(self.tokens)}
    for token in "[CLS]", "[SEP]", "[MASK]", "[UNK]":
      if token not in self._ids:
        raise pretrained.ModelError(f"vocab.txt has no {token}.")
    self.mask = self._ids["[MASK]"]

    settings = files.settings("tokenizer_config.json")
    model = tokenizers.models.WordPiece(self._ids, unk_token="[UNK]")
    parts = tokenizers.Tokenizer(model)
    parts.normalizer = tokenizers.normalizers.BertNormalizer(
      handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
      strip_accents=settings.get("strip_accents"),
      lowercase=settings.get("do_lower_case", True),
    )
    parts.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    # From version 1 on, only a compiled tokenizer encodes.
    self._encoder = parts.compile() if hasattr(parts, "compile") else parts

  def pieces(self, text: str) -> List[int]:
    return self._encoder.encode(text).ids

  def enclose(self, pieces: Sequence[int]) -> List[int]:
    return [self._ids["[CLS]"], *pieces, self._ids["[SEP]"]]

  def rows(self, texts: Sequence[str], length: int) -> np.ndarray:
    """One row for each text, cut or padded to `length`."""
    rows = np.full([len(texts), length], PADDING, np.int32)
    for row, text in zip(rows, texts):
      ids = self.enclose(self.pieces(text)[: length - 2])
      row[: len(ids)] = ids
    return rows
