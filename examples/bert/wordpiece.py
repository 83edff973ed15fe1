"""Turns text into BERT's token ids."""

from typing import Any, Dict, List, Sequence

import numpy as np
import tokenizers

from examples.shared import pretrained

PADDING = -1  # No token has this id, so `ids < 0` is the padding mask.


class Tokenizer:
  """BERT's WordPiece tokenizer, from vocab.txt or tokenizer.json.

  Attributes:
    tokens: The text of each token, indexed by id.
    mask_id: The id of [MASK].
  """

  def __init__(self, files: pretrained.Files, vocab_size: int) -> None:
    file = files.find_first("vocab.txt", "tokenizer.json")
    if file == "vocab.txt":
      words = files.read_text(file).rstrip("\n").split("\n")
      self._ids = {token: i for i, token in enumerate(words)}
    else:
      self._encoder = files.load_tokenizer()
      self._ids = self._encoder.get_vocab()
    for token in "[CLS]", "[SEP]", "[MASK]", "[UNK]":
      if token not in self._ids:
        raise pretrained.ModelError(f"{file} has no {token}.")
    count = max(self._ids.values()) + 1
    if count > vocab_size:
      raise pretrained.ModelError(
        f"{file} has {count} tokens, but config.json has a vocab_size of "
        f"{vocab_size}."
      )
    if file == "vocab.txt":
      settings = files.read_json("tokenizer_config.json")
      self._encoder = _build_tokenizer(self._ids, settings)
    names = {i: token for token, i in self._ids.items()}
    self.tokens = [names.get(i, "[UNK]") for i in range(count)]
    self.mask_id = self._ids["[MASK]"]

  def encode(self, text: str) -> List[int]:
    """Returns the token ids of `text`, without special tokens."""
    return self._encoder.encode(text, add_special_tokens=False).ids

  def add_special_tokens(self, ids: Sequence[int]) -> List[int]:
    """Puts [CLS] before the ids and [SEP] after them."""
    return [self._ids["[CLS]"], *ids, self._ids["[SEP]"]]

  def encode_batch(self, texts: Sequence[str], length: int) -> np.ndarray:
    """Returns one row of ids per text, truncated or padded to `length`."""
    rows = np.full([len(texts), length], PADDING, np.int32)
    for row, text in zip(rows, texts):
      ids = self.add_special_tokens(self.encode(text)[: length - 2])
      row[: len(ids)] = ids
    return rows


def _build_tokenizer(ids: Dict[str, int], settings: Dict[str, Any]) -> Any:
  """Builds BERT's tokenizer from a vocabulary and tokenizer_config.json."""
  model = tokenizers.models.WordPiece(ids, unk_token="[UNK]")
  tokenizer = tokenizers.Tokenizer(model)
  tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(
    handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    strip_accents=settings.get("strip_accents"),
    lowercase=settings.get("do_lower_case", True),
  )
  tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
  return pretrained.compile_tokenizer(tokenizer)
