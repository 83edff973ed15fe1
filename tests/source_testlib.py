"""The library's source, parsed."""

import ast
import pathlib

import tf_headroom as hr

_PACKAGE = pathlib.Path(hr.__file__).parent
# Through Bazel's links, to the folder that has the tests too.
CHECKOUT = pathlib.Path(hr.__file__).resolve().parent


def _sources(folder):
  for path in sorted(folder.iterdir()):
    if path.is_dir() and path.name not in ("testing", "integration"):
      yield from _sources(path)
    elif path.suffix == ".py" and not path.stem.endswith("_test"):
      yield path


TREES = {
  ".".join(path.relative_to(_PACKAGE).with_suffix("").parts): ast.parse(
    path.read_text("utf-8")
  )
  for path in _sources(_PACKAGE)
}
MODULES = list(TREES)


def nodes(module, kind):
  return [node for node in ast.walk(TREES[module]) if isinstance(node, kind)]
