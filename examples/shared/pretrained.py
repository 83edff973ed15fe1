"""Finds a pretrained model's files, and reads its weights one at a time."""

import json
import os
from typing import Any, Callable, Dict, Mapping, Sequence, Type, TypeVar

import huggingface_hub
import numpy as np
import safetensors
import tensorflow.compat.v1 as tf
import tokenizers

_WEIGHTS = "model.safetensors"
C = TypeVar("C", bound=Any)


class ModelError(Exception):
  """The model cannot be used. The message gives the cause."""


def encoder(parts: tokenizers.Tokenizer) -> Any:
  """From version 1 of `tokenizers` on, only a compiled tokenizer encodes."""
  return parts.compile() if hasattr(parts, "compile") else parts


class Files:
  """The files of a folder, or else of that name on huggingface.co."""

  def __init__(self, model: str) -> None:
    self._is_folder = os.path.isdir(model)
    if os.path.isfile(model):
      raise ModelError("it is a file. Give the folder that holds it.")
    if not self._is_folder and model[:1] in ("", ".", "~", os.sep):
      raise ModelError("there is no such folder.")
    self.name = os.path.abspath(model) if self._is_folder else model

  def path(self, file: str) -> str:
    """Where `file` is on this machine, after a download if it needs one."""
    if self._is_folder:
      path = os.path.join(self.name, file)
      if not os.path.isfile(path):
        raise ModelError(f"the folder has no {file}.")
      return path
    try:
      return huggingface_hub.hf_hub_download(self.name, file)
    except Exception as error:  # Its errors have no base that versions share.
      raise ModelError(
        f"it is not a folder, and the model hub did not give its {file}. "
        f"{type(error).__name__}: {error}"
      ) from None

  def first_of(self, *files: str) -> str:
    """The first of these files that the model has."""
    for file in files:
      try:
        self.path(file)
        return file
      except ModelError as error:
        cause = error
    raise ModelError(f"it needs {' or '.join(files)}, and {cause}")

  def text(self, file: str) -> str:
    try:
      with open(self.path(file), encoding="utf-8-sig") as opened:
        return opened.read()
    except (OSError, UnicodeDecodeError) as error:
      raise ModelError(f"{file} cannot be read: {error}.") from None

  def settings(self, file: str) -> Dict[str, Any]:
    """The object in a JSON file."""
    try:
      settings = json.loads(self.text(file))
    except ValueError as error:
      raise ModelError(f"{file} is not JSON: {error}.") from None
    if not isinstance(settings, dict):
      raise ModelError(f"{file} does not hold a JSON object.")
    return settings

  def tokenizer(self) -> Any:
    """The `encoder` that tokenizer.json describes."""
    # Saved settings of these two would cut texts, or add tokens to them.
    settings = dict(
      self.settings("tokenizer.json"), truncation=None, padding=None
    )
    try:
      return encoder(tokenizers.Tokenizer.from_str(json.dumps(settings)))
    except Exception as error:  # The library raises no narrower class.
      raise ModelError(f"tokenizer.json cannot be read: {error}.") from None

  def config(self, kind: Type[C], required: Mapping[str, object]) -> C:
    """config.json as a named tuple of positive numbers.

    Args:
      kind: The tuple's class, whose fields have the names in the file.
      required: The one value that each of these other settings may have.
    """
    settings = {**kind._field_defaults, **self.settings("config.json")}
    for name, value in required.items():
      if settings.get(name, value) != value:
        raise ModelError(
          f"config.json has {name} = {settings[name]!r}, and only {value!r} is "
          "supported."
        )
    for name, number in kind.__annotations__.items():
      if type(settings.get(name)) is not number or not settings[name] > 0:
        raise ModelError(
          f"config.json needs a positive {number.__name__} as {name}, got "
          f"{settings.get(name)!r}."
        )
    return kind(*(settings[name] for name in kind._fields))


class Weights:
  """A model's `model.safetensors`, as float32 variables.

  Args:
    files: The model's files.
    rename: Turns a name in the file into the name to ask for.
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

  def variable(self, name: str, shape: Sequence[int]) -> tf.Variable:
    """A variable whose initializer reads the file, when and if it is run."""
    self._check(name, list(shape))

    def initial_value() -> tf.Tensor:
      value = tf.py_func(lambda: self._read(name), [], tf.float32)
      value.set_shape(shape)
      # A variable on NumPy's buffer would be copied at the first update, when
      # memory is scarcest.
      return tf.raw_ops.DeepCopy(x=value)

    return tf.Variable(initial_value, name=name, use_resource=True)

  def _check(self, name: str, shape: Sequence[int]) -> None:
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

  def _read(self, name: str) -> np.ndarray:
    # The file is mapped, and what was read stays resident until it is closed.
    with safetensors.safe_open(self._path, "np") as file:
      return file.get_tensor(self._keys[name]).astype(np.float32, copy=False)
