"""The one place that asks what a user's subclass has overridden.

Ask only where a shortcut would show to the override, and could not be passed
through it as a note.
"""


def inherits(instance: object, base: type, method: str) -> bool:
  """Whether `instance` is a `base` that does `method` as `base` does."""
  return getattr(type(instance), method, None) is getattr(base, method)
