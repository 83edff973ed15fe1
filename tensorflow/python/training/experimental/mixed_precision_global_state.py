"""The process-wide flags that `Session`, Keras and the graph rewrite share.

Next to stock TensorFlow, the flags stay in TensorFlow's module of this name,
since that is the one `Session` reads. In a fork, this file replaces that module
and holds the flags itself. TensorFlow then loads it before its optimizers, so
it must import nothing else of this folder.

Up to TensorFlow 2.5 the flags are module attributes, and the one for Keras's
policy has two names. Later versions use functions. This module reads and offers
every form.

>>> from tf_headroom import mixed_precision_global_state as flags
>>> flags.is_mixed_precision_graph_rewrite_enabled()
False
"""

import importlib
import sys
import types
from typing import Any

_STOCK = "tensorflow.python.training.experimental.mixed_precision_global_state"

_flags: Any
if __name__.startswith("tensorflow"):  # This is a fork.
  _flags = types.SimpleNamespace(
    mixed_precision_graph_rewrite_is_enabled=False,
    non_mixed_precision_session_created=False,
    using_default_mixed_precision_policy=True,
  )
else:
  _flags = importlib.import_module(_STOCK)
_HAS_FUNCTIONS = hasattr(_flags, "set_using_mixed_precision_policy")


def is_mixed_precision_graph_rewrite_enabled() -> bool:
  """Whether a new `Session` turns the float16 rewrite on."""
  if _HAS_FUNCTIONS:
    return _flags.is_mixed_precision_graph_rewrite_enabled()
  return _flags.mixed_precision_graph_rewrite_is_enabled


def set_mixed_precision_graph_rewrite_enabled(enabled: bool) -> None:
  if _HAS_FUNCTIONS:
    _flags.set_mixed_precision_graph_rewrite_enabled(enabled)
  else:
    _flags.mixed_precision_graph_rewrite_is_enabled = enabled


def non_mixed_precision_session_created() -> bool:
  """Whether a `Session` has been made without the rewrite."""
  created = _flags.non_mixed_precision_session_created
  return created() if _HAS_FUNCTIONS else created


def set_non_mixed_precision_session_created(created: bool) -> None:
  if _HAS_FUNCTIONS:
    _flags.set_non_mixed_precision_session_created(created)
  else:
    _flags.non_mixed_precision_session_created = created


def is_using_mixed_precision_policy() -> bool:
  """Whether Keras has a policy of its own, which rules out the rewrite."""
  if _HAS_FUNCTIONS:
    return _flags.is_using_mixed_precision_policy()
  if hasattr(_flags, "using_mixed_precision_policy"):
    return _flags.using_mixed_precision_policy
  return not _flags.using_default_mixed_precision_policy


def set_using_mixed_precision_policy(is_using: bool) -> None:
  if _HAS_FUNCTIONS:
    _flags.set_using_mixed_precision_policy(is_using)
  elif hasattr(_flags, "using_mixed_precision_policy"):
    _flags.using_mixed_precision_policy = is_using
  else:
    _flags.using_default_mixed_precision_policy = not is_using


class _ModuleWithFlags(types.ModuleType):
  """Gives this module the attributes that TensorFlow up to 2.5 uses."""

  mixed_precision_graph_rewrite_is_enabled = property(
    lambda _: is_mixed_precision_graph_rewrite_enabled(),
    lambda _, value: set_mixed_precision_graph_rewrite_enabled(value),
  )
  using_default_mixed_precision_policy = property(
    lambda _: not is_using_mixed_precision_policy(),
    lambda _, value: set_using_mixed_precision_policy(not value),
  )
  using_mixed_precision_policy = property(
    lambda _: is_using_mixed_precision_policy(),
    lambda _, value: set_using_mixed_precision_policy(value),
  )
  # Up to 2.5 a Session only assigns to this name. Later it names a function.
  non_mixed_precision_session_created = property(
    lambda _: non_mixed_precision_session_created,
    lambda _, value: set_non_mixed_precision_session_created(value),
  )


sys.modules[__name__].__class__ = _ModuleWithFlags
