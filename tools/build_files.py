"""Works out this project's BUILD files from its Python files."""

import pathlib
import re
from typing import Dict, List, Optional, Set, Tuple

from fork import labels, sources, starlark, trees

_LIBRARY = trees.PACKAGE
_PACKAGES = _LIBRARY, "benchmarks", "examples", "tests", "tools"
_WHOLE = "tf_headroom"
_MACROS = "cuda_py_test", "py_library", "py_test"
_LOAD = re.compile(r'^load\(\s*"//tensorflow:tensorflow.bzl",[^)]*\)', re.M)
_PUBLIC = ["//visibility:public"]
Folders = Dict[str, sources.Folder]


def plan(root: pathlib.Path) -> Tuple[Dict[pathlib.Path, str], List[str]]:
  """Returns the new text of each stale BUILD file, and what changes in them."""
  folders = {name: sources.Folder(root / name) for name in _PACKAGES}
  files, changes = {}, []
  folders["tools"].modules.pop("run_test", None)  # It runs tests; it is none.
  for package, folder in folders.items():
    for nested in folder.path.glob("*/**/BUILD*"):
      if any(nested.parent.rglob("*.py")):
        raise trees.Refusal(
          f"{nested} takes its files out of //{package}:all. Remove it."
        )
    old = starlark.BuildFile(folder.path / "BUILD")
    if not _LOAD.search(old.text):
      raise trees.Refusal(
        f"{old.path} does not load //tensorflow:tensorflow.bzl. Restore it."
      )
    text, changed = _rewrite(old, package, folders)
    if text != old.text:
      files[old.path] = text
      changes += changed or [f"tidy    //{package}:BUILD"]
  return files, changes


def _rewrite(
  old: starlark.BuildFile, package: str, folders: Folders
) -> Tuple[str, List[str]]:
  """Keeps hand-written statements on top, and sorts the files' targets."""
  modules = folders[package].modules
  head, before = [], {}
  for target, text in old.statements():
    if target and (package, target.name) == (_LIBRARY, _WHOLE):
      deps = [f":{m.name}" for m in modules.values() if not m.is_test_only]
      head.append(starlark.with_attribute(text, "deps", sorted(deps)))
    elif target and target.macro in _MACROS:
      before[target.name] = text
      continue
    else:
      head.append(text)
    if target and target.name in modules:
      raise trees.Refusal(
        f"{old.path} has a {target.macro} named {target.name}, which is the "
        f"name of the target for {modules[target.name].path}. Rename one."
      )

  after, changes = {}, []
  for name in sorted({*modules, *before}):
    if name not in modules:
      lost = old.targets[name].attributes.keys() - {"name", "srcs", "deps"}
      note = f", with its {', '.join(sorted(lost))}" if lost else ""
      changes.append(f"remove  //{package}:{name}{note}")
      continue
    module = modules[name]
    macro = "py_test" if module.is_test else "py_library"
    target = old.targets.get(name)
    if target and not target.macro.endswith(macro):
      raise trees.Refusal(
        f"{old.path} makes {module.path} a {target.macro}. Make it a {macro}: "
        "a file is a test if its name ends in _test.py."
      )
    text = before.get(name) or starlark.call(macro, {"name": name})
    text = starlark.with_attribute(text, "srcs", [module.path])
    if package == _LIBRARY:
      # Each of its tests builds ops, and so gets a twin for a GPU.
      text = re.sub(r"^py_test\(", "cuda_py_test(", text, flags=re.M)
      text = _with_visibility(text, module, target)
    deps = _deps(module, package, folders)
    after[name] = starlark.with_attribute(text, "deps", deps)
    if after[name] != before.get(name):
      changes.append(f"{'update' if target else 'add':8}//{package}:{name}")

  text = "\n".join([*head, *after.values()])
  used = [f'"{m}"' for m in _MACROS if re.search(rf"^{m}\(", text, re.M)]
  load = f'load("//tensorflow:tensorflow.bzl", {", ".join(used)})'
  return (_LOAD.sub(load, text) if used else text), changes


def _with_visibility(
  text: str, module: sources.Source, target: Optional[starlark.Target]
) -> str:
  """The top of the library is public, and nothing else of it is."""
  is_public = not module.folders and not module.is_test_only
  if is_public and not (target and "visibility" in target.attributes):
    return starlark.with_attribute(text, "visibility", _PUBLIC)
  if not is_public and target and target.literal("visibility") == _PUBLIC:
    return starlark.with_attribute(text, "visibility", None)
  return text


def _deps(module: sources.Source, package: str, folders: Folders) -> List[str]:
  stems = folders[package].providers(module, module.relative)
  found = {f"//{package}:{stem}" for stem in stems}
  for choices in module.imports:
    found |= _labels(choices[0], module, package, folders)
  found.discard(f"//{package}:{module.name}")
  short = [label.replace(f"//{package}:", ":") for label in found]
  return sorted(short, key=starlark.label_order)


def _labels(
  name: str, module: sources.Source, package: str, folders: Folders
) -> Set[str]:
  """The targets behind an absolute import; none for the standard library."""
  top, _, rest = name.partition(".")
  library = folders[_LIBRARY]
  if top == _WHOLE:
    is_module = "." in rest or library.provider(rest)
    stems = library.providers(module, [rest]) if is_module else {_WHOLE}
    return {f"//{_LIBRARY}:{stem}" for stem in stems}
  # A script's folder is on its path, and the benchmarks add the examples'.
  on_path = {_LIBRARY: [], "benchmarks": ["benchmarks", "examples"]}
  for place in on_path.get(package, [package]):
    provider = folders[place].provider(name)
    if provider:
      return {f"//{place}:{provider.name}"}
  return set(filter(None, [labels.installed(name)]))
