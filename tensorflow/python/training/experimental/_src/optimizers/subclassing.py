"""Carries a fact about a list through a public method, which may be overridden.

The override sees an ordinary list. If it hands that list on unchanged, the fact
arrives. If it makes another or changes this one, the fact is lost, so a note
may only ever save work.
"""

from typing import Iterable, List, Optional, Tuple, Type, TypeVar

T = TypeVar("T")


class _Noted(list):
  note: object = None
  noted_items: Tuple[object, ...] = ()


def attach_metadata(items: Iterable[T], note: object) -> List[T]:
  """A list of `items` that carries `note`."""
  noted = _Noted(items)
  noted.note, noted.noted_items = note, tuple(noted)
  return noted


def find_metadata(items: object, kind: Type[T]) -> Optional[T]:
  """The note of this kind that `items` carries, if it still holds."""
  if not isinstance(items, _Noted) or not isinstance(items.note, kind):
    return None
  is_intact = list(map(id, items)) == list(map(id, items.noted_items))
  return items.note if is_intact else None


def inherits_method(instance: object, base: type, method: str) -> bool:
  """Whether `instance` is a `base` that does `method` as `base` does."""
  return getattr(type(instance), method, None) is getattr(base, method)
