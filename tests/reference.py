"""Makes docs/reference.md from the docstrings.

.venv/bin/python tests/reference.py > docs/reference.md
"""

import inspect
import re
from typing import Any, Iterator

import tf_headroom as hr

_HEAD = """# Reference

<!-- tests/reference.py makes this page from the docstrings. -->

`import tf_headroom as hr`. Public are these names and the modules
`accumulating_optimizer`, `loss_scale`, `loss_scale_optimizer`,
`loss_scaling_gradient_tape`, `mixed_precision` and
`mixed_precision_global_state`, and nothing else. In the examples, `tf` is
`tensorflow.compat.v1` in graph mode, and `np` is NumPy. Those of `hr.keras`
run eagerly.
"""
_SECTION = re.compile(r"(Args|Returns|Raises|Yields):\n")


def _signature(function: Any) -> str:
  parameters = [
    each.replace(annotation=each.empty)
    for each in inspect.signature(function).parameters.values()
    if each.name != "self"
  ]
  return re.sub(r"<\w+\.\w+: (.*?)>", r"\1", str(inspect.Signature(parameters)))


def _markdown(docstring: str) -> Iterator[str]:
  for block in inspect.cleandoc(docstring).split("\n\n"):
    section = _SECTION.match(block)
    if block.startswith(">>>"):
      yield f"```pycon\n{block}\n```"
    elif section is None:
      yield block
    elif section[1] in ("Args", "Raises"):
      items = re.sub(r"(?m)^  ([*\w]+):", r"- `\1`:", block[section.end() :])
      yield f"{section[1]}:\n\n" + items.replace("\n    ", "\n  ")
    else:
      yield block.replace("\n  ", "\n")


def _members(owner: type) -> Iterator[str]:
  """The public methods and properties that have a docstring of ours."""
  for name, member in inspect.getmembers(owner):
    function = inspect.unwrap(getattr(member, "fget", member))
    is_ours = str(getattr(function, "__module__", "")).startswith("tf_headroom")
    if is_ours and function.__doc__ and (name[0] != "_" or name == "__call__"):
      called = "" if isinstance(member, property) else _signature(member)
      yield f"### `{name}{called}`"
      yield from _markdown(function.__doc__)


def page() -> str:
  public = {name: getattr(hr, name) for name in hr.__all__}
  public["loss_scale.get"] = public.pop("loss_scale").get
  keras = public.pop("keras")
  public.update((f"keras.{x}", getattr(keras, x)) for x in keras.__all__)
  blocks = [_HEAD, "| Name | Meaning |\n|---|---|"]
  for name, value in public.items():
    anchor = name.lower().replace(".", "")
    summary = value.__doc__.splitlines()[0]
    blocks[1] += f"\n| [`{name}`](#{anchor}) | {summary} |"
    function = value.__init__ if inspect.isclass(value) else value
    is_ours = function.__module__.startswith("tf_headroom")
    called = _signature(function) if is_ours else "(...)"
    blocks += [f"## {name}", f"`{name}{called}`", *_markdown(value.__doc__)]
    if inspect.isclass(value):
      blocks += _members(value)
  return "\n\n".join(block.strip("\n") for block in blocks) + "\n"


if __name__ == "__main__":
  print(page(), end="")
