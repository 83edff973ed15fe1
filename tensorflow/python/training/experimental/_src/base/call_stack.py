"""The walk up the call stack, for what TensorFlow tells a callee in no way."""

import inspect
from types import FrameType
from typing import Any, Dict, Iterator, Optional, Type, TypeVar

T = TypeVar("T")


def owners(kind: Type[T]) -> Iterator[T]:
  """Yields the objects whose methods are running now, innermost first."""
  for frame in _frames():
    if frame.f_code.co_varnames[:1] == ("self",):
      owner = frame.f_locals.get("self")
      if isinstance(owner, kind):
        yield owner


def locals_of(
  *names: str, within: int = 1000, having: str = ""
) -> Optional[Dict[str, Any]]:
  """The local variables of the innermost running function of such a name.

  Args:
    *names: Its names in the versions of TensorFlow.
    within: How many calls it may be from here, at most.
    having: A local variable that it must have.
  """
  for depth, frame in enumerate(_frames()):
    if depth > within:
      break
    if frame.f_code.co_name in names and (
      not having or having in frame.f_locals
    ):
      return frame.f_locals
  return None


def _frames() -> Iterator[FrameType]:
  frame = inspect.currentframe()
  while frame is not None:
    frame = frame.f_back
    if frame is not None:
      yield frame
