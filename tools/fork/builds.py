"""The BUILD files that a source tree needs once it holds the library."""

import pathlib
import posixpath
import re
from typing import Any, Dict, List, Tuple

from . import labels, modules, sources, starlark, trees

_BEGIN = "# From here to the checksum, import_into_fork writes the targets.\n"
_SECTION = re.compile(
  f"^{re.escape(_BEGIN)}(?s:.*?){trees.STAMP_LINE.pattern}", re.MULTILINE
)
_HERE = f"//{trees.PACKAGE}:"
_EVERYTHING = "tf_headroom"
_WHEEL = "tensorflow/tools/pip_package"
# The stock target whose macro each kind of ours takes.
_MODELS = {
  "py_library": "loss_scale",
  "py_test": "loss_scale_test",
  "cuda_py_test": "mixed_precision_test",
}
Modules = Dict[str, sources.Source]


def section(text: str) -> str:
  """The part of a BUILD file that an earlier import wrote, or ""."""
  match = _SECTION.search(text)
  return match[0] if match else ""


def plan(
  tree: trees.Tree,
  library: modules.Library,
  our_build: starlark.BuildFile,
  texts: Dict[str, str],
) -> Tuple[Dict[pathlib.Path, str], List[str]]:
  """Returns the new text of each BUILD file, and notes for the user.

  Args:
    tree: A source tree.
    library: The modules that it gets.
    our_build: This project's BUILD file, which tells how each test runs.
    texts: Each file's text in the fork, by its path below the folder.
  """
  index = labels.Index(tree)
  home = index.owner(trees.PACKAGE + "/loss_scale.py")
  old = index.package(home)
  if not old.targets.keys() >= set(_MODELS.values()):
    raise trees.Refusal(
      f"{old.path} lacks one of the targets {', '.join(_MODELS.values())}, "
      "which show this tree's macros. Restore it."
    )
  models = {kind: old.targets[name] for kind, name in _MODELS.items()}
  prefix = posixpath.relpath(trees.PACKAGE, home)
  replaced = _replaced(old, prefix, library.modules)
  deps = _dependencies(index, library, texts, home, replaced)
  calls = [
    _target(module, deps[name], models, our_build, old, home)
    for name, module in sorted(library.modules.items())
  ]
  everything = {
    "name": _EVERYTHING,
    "srcs": [p.path for p in library.packages if not p.is_test_only],
    "deps": sorted(
      f":{m.name}" for m in library.modules.values() if not m.is_test_only
    ),
  }
  calls.append(starlark.call(models["py_library"].macro, everything))
  ours = trees.stamped(_BEGIN + "\n" + "\n".join(calls) + "\n")

  # A library that moves, or has another name than its file, leaves an alias.
  leftovers = {
    name: _alias(old.targets[name], module)
    if not library.modules[module].is_test
    and (home, name) != (trees.PACKAGE, module)
    else ""
    for name, module in replaced.items()
  }
  if section(old.text):
    files = {old.path: old.text.replace(section(old.text), ours)}
  elif home == trees.PACKAGE:
    files = {old.path: old.replacing(leftovers).rstrip("\n") + "\n\n" + ours}
  else:
    files = {
      tree.folder / "BUILD": _header(old, models) + ours,
      old.path: old.replacing(leftovers),
    }
  wheel = index.package(_WHEEL)
  text = _with_everything(wheel.text)
  if _HERE + _EVERYTHING not in text:
    return files, [
      f"{_WHEEL}/BUILD does not list :loss_scale. To put the whole library "
      f"into the wheel, have it depend on {_HERE}{_EVERYTHING}."
    ]
  return {**files, wheel.path: text}, []


def _replaced(
  old: starlark.BuildFile, prefix: str, library: Modules
) -> Dict[str, str]:
  """Maps each old target that is just one of our files to that module."""
  by_source = {
    posixpath.normpath(f"{prefix}/{module.path}"): name
    for name, module in library.items()
  }
  replaced = {}
  for name, target in old.targets.items():
    files = target.literal("srcs") or []
    if len(files) == 1 and files[0].lstrip(":") in by_source:
      replaced[name] = by_source[files[0].lstrip(":")]
    elif prefix == "." and name in (*library, _EVERYTHING):
      if f'name = "{name}"' not in section(old.text):
        raise trees.Refusal(
          f"{old.path} has a target of its own named {name}, and so has the "
          "library. Rename the fork's."
        )
  return replaced


def _dependencies(
  index: labels.Index,
  library: modules.Library,
  texts: Dict[str, str],
  home: str,
  replaced: Dict[str, str],
) -> Dict[str, List[str]]:
  """Each module's `deps`, with a comment for any that it cannot have."""
  edges = {f"//{home}:{old}": [_HERE + new] for old, new in replaced.items()}
  for name in library.modules:
    edges[_HERE + name] = [_HERE + other for other in library.own_imports[name]]
  inside = {
    f"{trees.PACKAGE.replace('/', '.')}.{module.dotted}": name
    for name, module in library.modules.items()
  }

  def deps_of(label: str) -> List[str]:
    return edges[label] if label in edges else index.deps(label)

  result = {}
  for name, module in library.modules.items():
    imports, comments = set(module.imports), set()
    if "import tf_export\n" in texts[module.path]:
      imports.add(("tensorflow.python.util.tf_export",))
    found = set()
    for choices in imports:
      if choices[0] in inside:
        found.add(_HERE + inside[choices[0]])
        continue
      offered = set(filter(None, map(index.label_of, choices)))
      found |= offered
      if not offered and labels.is_inner(choices[0]):
        comments.add(f"# No target that is visible here has {choices[0]}.")
    for label in sorted(found):
      if _HERE + name in labels.reachable(label, deps_of):
        comments.add(f"# Not {label}, which depends on this target.")
      else:
        edges[_HERE + name].append(label)
    listed = {label.replace(_HERE, ":") for label in edges[_HERE + name]}
    result[name] = sorted(comments) + sorted(listed, key=starlark.label_order)
  return result


def _target(
  module: sources.Source,
  deps: List[str],
  models: Dict[str, starlark.Target],
  our_build: starlark.BuildFile,
  old: starlark.BuildFile,
  home: str,
) -> str:
  attributes: Dict[str, Any] = {"name": module.name, "srcs": [module.path]}
  kind = "py_test" if module.is_test else "py_library"
  ours = our_build.targets.get(module.name)
  if ours and module.is_test:
    kind = "cuda_py_test" if ours.macro == "cuda_py_test" else kind
    for key in ("size", "shard_count", "tags"):
      attributes[key] = ours.literal(key)
  elif module.is_test_only and not module.is_test:
    attributes["testonly"] = True
  # The models keep their macros, since the next import reads them again.
  own = [model for model in models.values() if model.name == module.name]
  model = own[0] if own else models[kind]
  for key in ("python_version", "srcs_version"):
    attributes[key] = model.literal(key)
  if home == trees.PACKAGE and module.name in old.targets:
    attributes["visibility"] = old.targets[module.name].strings("visibility")
  is_additional = "additional_deps" in model.attributes
  attributes["additional_deps" if is_additional else "deps"] = deps
  return starlark.call(model.macro, attributes)


def _alias(target: starlark.Target, module: str) -> str:
  return starlark.call(
    "alias",
    {
      "name": target.name,
      "actual": _HERE + module,
      "visibility": target.strings("visibility"),
    },
  )


def _header(old: starlark.BuildFile, models: Dict[str, starlark.Target]) -> str:
  """The start of a new BUILD file, which loads the macros as `old` does."""
  lines = []
  for macro in sorted({model.macro for model in models.values()}):
    if macro in old.loads:
      file, name = old.loads[macro]
      renaming = "" if name == macro else f"{macro} = "
      lines.append(f'load("{file}", {renaming}"{name}")\n')
  settings = {
    "default_visibility": ["//tensorflow:internal"],
    "licenses": ["notice"],
  }
  return "".join(lines) + "\n" + starlark.call("package", settings) + "\n"


def _with_everything(wheel: str) -> str:
  """Lists the whole library where the wheel's BUILD file has :loss_scale."""
  if _HERE + _EVERYTHING in wheel:
    return wheel
  return re.sub(
    r'^( *)"//tensorflow/python[\w/]*:loss_scale",\n',
    rf'\g<0>\1"{_HERE}{_EVERYTHING}",\n',
    wheel,
    flags=re.MULTILINE,
  )
