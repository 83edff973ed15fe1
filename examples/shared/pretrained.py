"""Finds a Hugging Face model's files, and loads its weights one at a time."""

import json
import os
from typing import Any, Callable, Dict, Mapping, Sequence, Type, TypeVar

import huggingface_hub
import numpy as np
import safetensors
import tensorflow.compat.v1 as tf
import tokenizers

PADDING = -1
_WEIGHTS = "model.safetensors"
ConfigT = TypeVar("ConfigT", bound=Any)


class ModelError(Exception):
  """The model cannot be used.

  The message gives the cause. It continues the sentence "Cannot use
  --model=NAME: ", so it starts in lower case.
  """


def compile_tokenizer(tokenizer: tokenizers.Tokenizer) -> Any:
  """Returns a tokenizer that can encode: `tokenizers` 1.0 needs it compiled."""
  return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def encode_rows(
  tokenizer: Any, vocab_size: int, lines: Sequence[str], length: int
) -> np.ndarray:
  """Tokenizes the lines, and cuts the ids into rows of `length + 1`.

  A row's last id is also the next row's first id, so that every token but the
  first is a label once. The last row is filled with `PADDING`.
  """
  ids = [i for line in lines for i in tokenizer.encode(line + "\n").ids]
  if max(ids) >= vocab_size:
    raise ModelError(
      f"tokenizer.json gives the id {max(ids)}, but config.json has a "
      f"vocab_size of {vocab_size}."
    )
  starts = range(0, len(ids) - 1, length)
  ids += [PADDING] * length
  return np.array([ids[i : i + length + 1] for i in starts], np.int32)


class Files:
  """A model's files, in a local folder or in a repository on huggingface.co."""

  def __init__(self, model: str) -> None:
    self._is_folder = os.path.isdir(model)
    if os.path.isfile(model):
      raise ModelError("it is a file. Give the folder that holds it.")
    if not self._is_folder and model[:1] in ("", ".", "~", os.sep):
      raise ModelError("there is no such folder.")
    self.name = os.path.abspath(model) if self._is_folder else model

  def path(self, file: str) -> str:
    """Returns the local path of `file`, and downloads the file if necessary."""
    if self._is_folder:
      path = os.path.join(self.name, file)
      if not os.path.isfile(path):
        raise ModelError(f"the folder has no {file}.")
      return path
    try:
      return huggingface_hub.hf_hub_download(self.name, file)
    except Exception as error:  # The error classes differ between versions.
      raise ModelError(
        f"it is not a folder, and the model hub did not give its {file}. "
        f"{type(error).__name__}: {error}"
      ) from None

  def find_first(self, *files: str) -> str:
    """Returns the first of the file names that exists in the model."""
    for file in files:
      try:
        self.path(file)
        return file
      except ModelError as error:
        cause = error
    raise ModelError(f"it needs {' or '.join(files)}, and {cause}")

  def read_text(self, file: str) -> str:
    try:
      with open(self.path(file), encoding="utf-8-sig") as opened:
        return opened.read()
    except (OSError, UnicodeDecodeError) as error:
      raise ModelError(f"{file} cannot be read: {error}.") from None

  def read_json(self, file: str) -> Dict[str, Any]:
    """Returns the JSON object in `file`."""
    try:
      settings = json.loads(self.read_text(file))
    except ValueError as error:
      raise ModelError(f"{file} is not JSON: {error}.") from None
    if not isinstance(settings, dict):
      raise ModelError(f"{file} does not hold a JSON object.")
    return settings

  def load_tokenizer(self) -> Any:
    """Returns the tokenizer that tokenizer.json describes, ready to encode."""
    # Saved truncation and padding settings would cut texts or add tokens.
    settings = dict(
      self.read_json("tokenizer.json"), truncation=None, padding=None
    )
    try:
      return compile_tokenizer(
        tokenizers.Tokenizer.from_str(json.dumps(settings))
      )
    except Exception as error:  # The library raises no narrower class.
      raise ModelError(f"tokenizer.json cannot be read: {error}.") from None

  def read_config(
    self, config_class: Type[ConfigT], required: Mapping[str, object]
  ) -> ConfigT:
    """Reads config.json into a named tuple of positive numbers.

    Args:
      config_class: A `NamedTuple` class whose fields are keys of config.json.
      required: Other keys of config.json, each with its only supported value.
    """
    settings = {**config_class._field_defaults, **self.read_json("config.json")}
    for name, value in required.items():
      if settings.get(name, value) != value:
        raise ModelError(
          f"config.json has {name} = {settings[name]!r}, and only {value!r} is "
          "supported."
        )
    for name, field_type in config_class.__annotations__.items():
      if type(settings.get(name)) is not field_type or not settings[name] > 0:
        raise ModelError(
          f"config.json needs a positive {field_type.__name__} as {name}, got "
          f"{settings.get(name)!r}."
        )
    return config_class(*(settings[name] for name in config_class._fields))


class Weights:
  """Reads float32 arrays or variables from a model's `model.safetensors`.

  Args:
    files: The model's files.
    rename: Maps a tensor's name in the file to the name that callers use.
  """

  def __init__(self, files: Files, rename: Callable[[str], str] = str) -> None:
    self._path = files.path(_WEIGHTS)
    try:
      with safetensors.safe_open(self._path, "np") as file:
        self._keys = {rename(key): key for key in file.keys()}
    except (OSError, safetensors.SafetensorError) as error:
      raise ModelError(
        f"{_WEIGHTS} is damaged or incomplete ({error}). Fetch it again."
      ) from None

  def __contains__(self, name: str) -> bool:
    return name in self._keys

  def read_array(self, name: str, shape: Sequence[int]) -> np.ndarray:
    """Returns the values of a tensor, which must have the given shape."""
    self._check_tensor(name, list(shape))
    return self._read_tensor(name)

  def create_variable(self, name: str, shape: Sequence[int]) -> tf.Variable:
    """Creates a variable that reads the file only when its initializer runs."""
    self._check_tensor(name, list(shape))

    def initial_value() -> tf.Tensor:
      value = tf.py_func(lambda: self._read_tensor(name), [], tf.float32)
      value.set_shape(shape)
      # A variable that shared NumPy's buffer would be copied at the first
      # update, when memory is scarcest. So copy the buffer now.
      return tf.raw_ops.DeepCopy(x=value)

    return tf.Variable(initial_value, name=name, use_resource=True)

  def _check_tensor(self, name: str, shape: Sequence[int]) -> None:
    if name not in self:
      raise ModelError(f"{_WEIGHTS} has no {name}.")
    with safetensors.safe_open(self._path, "np") as file:
      stored = file.get_slice(self._keys[name])
      stored_shape, dtype = stored.get_shape(), stored.get_dtype()
    if stored_shape != shape:
      raise ModelError(
        f"{name} has the shape {stored_shape} in {_WEIGHTS}, but config.json "
        f"makes it {shape}."
      )
    if dtype not in ("F16", "F32", "F64"):
      raise ModelError(f"{name} is stored as {dtype}. Save it as float32.")

  def _read_tensor(self, name: str) -> np.ndarray:
    # The file is memory-mapped, and its pages stay resident until it is closed.
    # So it is opened anew for each tensor.
    with safetensors.safe_open(self._path, "np") as file:
      return file.get_tensor(self._keys[name]).astype(np.float32, copy=False)
