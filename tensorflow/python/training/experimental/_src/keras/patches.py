"""Replaces methods for the length of a `with`, and for one thread alone.

Each replica of a strategy is traced by a thread of its own, and their blocks
overlap. So a patch is counted, and does nothing in a thread that set no target.
"""

import contextlib
import functools
import threading
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

from ..compat import tf_tracing

_ABSENT = object()
_lock = threading.Lock()
_held: Dict[Tuple[int, str], List[Any]] = {}  # [users, what was there]
_local = threading.local()


@contextlib.contextmanager
def directed_to(target: Optional[object]) -> Iterator[None]:
  """Sends this thread's patched calls to `target`; None leaves them stock."""
  outer = getattr(_local, "target", None)
  _local.target = target
  try:
    yield
  finally:
    _local.target = outer


@contextlib.contextmanager
def patched(
  owner: object, name: str, handler: Callable[..., object]
) -> Iterator[None]:
  """Makes `owner.name(...)` call `handler(target, stock, ...)`.

  `owner` is a class, a module or an instance.
  """
  key = id(owner), name
  with _lock:
    if key not in _held:
      hook = _hook(getattr(owner, name), handler)
      _held[key] = [0, _swap(owner, name, hook)]
    _held[key][0] += 1
  try:
    yield
  finally:
    with _lock:
      _held[key][0] -= 1
      if not _held[key][0]:
        _swap(owner, name, _held.pop(key)[1])


@contextlib.contextmanager
def shadowed(instance: object, **attributes: object) -> Iterator[None]:
  """Sets attributes, for a block in which no other replica gets its turn."""
  before = {k: _swap(instance, k, value) for k, value in attributes.items()}
  try:
    yield
  finally:
    for name, value in before.items():
      _swap(instance, name, value)


def _hook(
  stock: Callable[..., object], handler: Callable[..., object]
) -> Callable[..., object]:
  @functools.wraps(stock, updated=())
  def hook(*args: object, **kwargs: object) -> object:
    target = getattr(_local, "target", None)
    if target is None:
      return stock(*args, **kwargs)
    return handler(target, stock, *args, **kwargs)

  return tf_tracing.skip_autograph(hook)


def _swap(owner: object, name: str, value: object) -> object:
  """Sets an attribute past Keras's tracking, and returns the old one."""
  before = vars(owner).get(name, _ABSENT)
  if isinstance(owner, type):
    delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
  elif value is _ABSENT:
    del vars(owner)[name]
  else:
    vars(owner)[name] = value
  return before
