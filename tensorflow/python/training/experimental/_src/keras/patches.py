"""Replaces methods for the length of a `with` block, and for one thread alone.

Each replica of a strategy is traced by a thread of its own, and their blocks
overlap. So a patch counts its users, and is removed when the last one leaves.
Each thread sets its own target, the object that handles its patched calls. In a
thread with no target, a patched method acts as the original.
"""

import collections
import contextlib
import functools
import threading
from typing import Callable, Counter, Dict, Iterator, Optional, Tuple

from ..compat import tf_tracing

_ABSENT = object()
_lock = threading.Lock()
# The keys of these two are the id of a patch's owner, and the patched name.
_num_users: Counter[Tuple[int, str]] = collections.Counter()
_originals: Dict[Tuple[int, str], object] = {}
_thread_state = threading.local()


@contextlib.contextmanager
def direct_calls_to(target: Optional[object]) -> Iterator[None]:
  """Sets this thread's target. With None, the original methods run."""
  outer_target = getattr(_thread_state, "target", None)
  _thread_state.target = target
  try:
    yield
  finally:
    _thread_state.target = outer_target


@contextlib.contextmanager
def patch_method(
  owner: object, name: str, handler: Callable[..., object]
) -> Iterator[None]:
  """Makes `owner.name(...)` call `handler(target, original, ...)`.

  `owner` is a class, a module or an instance.
  """
  key = id(owner), name
  with _lock:
    if key not in _originals:
      hook = _make_hook(getattr(owner, name), handler)
      _originals[key] = _swap_attribute(owner, name, hook)
    _num_users[key] += 1
  try:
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


def _make_hook(
  original: Callable[..., object], handler: Callable[..., object]
) -> Callable[..., object]:
  @functools.wraps(original, updated=())
  def hook(*args: object, **kwargs: object) -> object:
    target = getattr(_thread_state, "target", None)
    if target is None:
      return original(*args, **kwargs)
    return handler(target, original, *args, **kwargs)

  return tf_tracing.skip_autograph(hook)


def _swap_attribute(owner: object, name: str, value: object) -> object:
  """Sets an attribute without Keras's tracking, and returns the old value.

  Either value may be `_ABSENT`, which means that `owner` itself has no such
  attribute.
  """
  old_value = vars(owner).get(name, _ABSENT)
  is_class = isinstance(owner, type)
  if is_class and value is _ABSENT:
    delattr(owner, name)
  elif is_class:
    setattr(owner, name, value)
  elif value is _ABSENT:
    del vars(owner)[name]
  else:
    vars(owner)[name] = value
  return old_value
