"""Replaces methods for the length of a `with` block, and for one thread alone.

Each replica of a strategy is traced by a thread of its own, and their blocks
overlap. So a patch counts its users, and is removed when the last one leaves.
In a thread that has no handler for it, a patched method acts as the original.
"""

import collections
import contextlib
import functools
import threading
from typing import Callable, Counter, Dict, Iterator, Tuple

from . import tf_tracing

# The id of a patch's owner, and the patched name.
_Key = Tuple[int, str]

# The value of an attribute that an object does not have.
ABSENT = object()

_lock = threading.Lock()
_num_users: Counter[_Key] = collections.Counter()
_originals: Dict[_Key, object] = {}
# Its attribute `handlers` maps a key to this thread's handler.
_thread_state = threading.local()


@contextlib.contextmanager
def intercept(
  owner: object, name: str, handler: Callable[..., object]
) -> Iterator[None]:
  """Makes this thread's calls of a function call `handler(original, ...)`.

  `owner` is a class or a module. The calls that the handler itself makes are
  not intercepted.
  """
  key = id(owner), name
  with _lock:
    if key not in _originals:
      _originals[key] = _swap_attribute(
        owner, name, _make_hook(key, getattr(owner, name))
      )
    _num_users[key] += 1
  try:
    with _set_handler(key, handler):
      yield
  finally:
    with _lock:
      _num_users[key] -= 1
      if not _num_users[key]:
        del _num_users[key]
        _swap_attribute(owner, name, _originals.pop(key))


@contextlib.contextmanager
def override_attributes(instance: object, **values: object) -> Iterator[None]:
  """Sets attributes for all threads, so no other replica may run meanwhile."""
  originals = {
    name: _swap_attribute(instance, name, value)
    for name, value in values.items()
  }
  try:
    yield
  finally:
    for name, original in originals.items():
      _swap_attribute(instance, name, original)


@contextlib.contextmanager
def _set_handler(key: _Key, handler: object) -> Iterator[None]:
  handlers = vars(_thread_state).setdefault("handlers", {})
  outer_handler, handlers[key] = handlers.get(key), handler
  try:
    yield
  finally:
    handlers[key] = outer_handler


def _make_hook(
  key: _Key, original: Callable[..., object]
) -> Callable[..., object]:
  @functools.wraps(original, updated=())
  def hook(*args: object, **kwargs: object) -> object:
    handler = getattr(_thread_state, "handlers", {}).get(key)
    if handler is None:
      return original(*args, **kwargs)
    with _set_handler(key, None):
      return handler(original, *args, **kwargs)

  return tf_tracing.skip_autograph(hook)


def _swap_attribute(owner: object, name: str, value: object) -> object:
  """Sets an attribute without Keras's tracking, and returns the old value.

  Either value may be `ABSENT`, which means that `owner` itself has no such
  attribute.
  """
  old_value = vars(owner).get(name, ABSENT)
  is_class = isinstance(owner, type)
  if is_class and value is ABSENT:
    delattr(owner, name)
  elif is_class:
    setattr(owner, name, value)
  elif value is ABSENT:
    vars(owner).pop(name, None)
  else:
    vars(owner)[name] = value
  return old_value
