"""Keeps the library's shortcuts right when a user overrides a public method.

`minimize` passes optional metadata to `apply_gradients` in a `list` subclass,
and a window does the same for `LossScale.update`. An override of either method
sees an ordinary list. If it hands that list on unchanged, the metadata arrives.
If it rebuilds or changes the list, the metadata is lost and the slower path
runs. So metadata may only ever save work.

Other shortcuts are right only if a method is not overridden at all, which
`inherits_method` tells.
"""

from typing import Iterable, List, Optional, Tuple, Type, TypeVar

T = TypeVar("T")


class _ListWithMetadata(list):
  metadata: object = None
  # The items that the metadata was attached to.
  original_items: Tuple[object, ...] = ()


def attach_metadata(items: Iterable[T], metadata: object) -> List[T]:
  """Returns a list of `items` that carries `metadata`."""
  result = _ListWithMetadata(items)
  result.metadata = metadata
  result.original_items = tuple(result)
  return result


def find_metadata(items: object, metadata_type: Type[T]) -> Optional[T]:
  """Returns a list's metadata of that type, unless the list has changed."""
  if not isinstance(items, _ListWithMetadata):
    return None
  is_unchanged = list(map(id, items)) == list(map(id, items.original_items))
  if is_unchanged and isinstance(items.metadata, metadata_type):
    return items.metadata
  return None


def inherits_method(instance: object, base: type, name: str) -> bool:
  """Whether `instance` has that method from `base`, and no override of it."""
  return getattr(type(instance), name, None) is getattr(base, name)
