"""Computes this project's BUILD files from its Python files.

tools/update_build is the command that writes the result.
"""

import pathlib
import posixpath
import re
from typing import Dict, List, Optional, Set, Tuple

from fork import labels, sources, starlark, trees

_LIBRARY = trees.PACKAGE
_SCRIPT_PACKAGES = "benchmarks", "examples", "tests", "tools"
_MACROS = "cuda_py_test", "py_library", "py_test"
_LOAD = re.compile(r'^load\(\s*"//tensorflow:tensorflow.bzl",[^)]*\)', re.M)
_PUBLIC = ["//visibility:public"]
Folders = Dict[str, sources.Folder]  # By Bazel package.
Targets = Dict[str, List[sources.Source]]  # The files, by target name.


def plan_updates(
  root: pathlib.Path,
) -> Tuple[Dict[pathlib.Path, str], List[str]]:
  """Returns the new text of each stale BUILD file, and a line per change."""
  packages = _LIBRARY, *_SCRIPT_PACKAGES
  folders = {name: sources.Folder(root / name) for name in packages}
  # The test runner ends in _test.py, but it is not a test.
  folders["tools"].modules.pop("run_test", None)
  _check_no_cycle(folders[_LIBRARY])
  files, changes = {}, []
  for package, folder in folders.items():
    for nested in folder.path.glob("*/**/BUILD*"):
      if any(nested.parent.rglob("*.py")):
        raise trees.Refusal(
          f"{nested} takes its files out of //{package}:all. Remove it."
        )
    old = starlark.BuildFile(folder.path / "BUILD")
    if not _LOAD.search(old.text):
      raise trees.Refusal(
        f"{old.path} does not load //tensorflow:tensorflow.bzl. Restore the "
        "load statement."
      )
    text, package_changes = _rewrite_build_file(old, package, folders)
    if text != old.text:
      files[old.path] = text
      changes += package_changes or [f"tidy    //{package}:BUILD"]
  return files, changes


def _check_no_cycle(library: sources.Folder) -> None:
  """Refuses imports that would make the library's targets depend in a cycle."""
  # For each target and each of its dependencies, one import that causes it.
  causes: Dict[str, Dict[str, str]] = {}
  for module in library.modules.values():
    deps = causes.setdefault(module.target, {})
    for other in library.resolve_imports(module, module.relative_imports):
      if other.target != module.target:
        deps.setdefault(other.target, f"{module.path} imports {other.path}")
  in_cycle = [
    cause
    for target, deps in causes.items()
    for dep, cause in deps.items()
    if target in labels.find_reachable(dep, causes.__getitem__)
  ]
  if in_cycle:
    raise trees.Refusal(
      "Each folder of _src is one Bazel library, and these imports make a "
      "cycle of libraries. Move code so that the imports go one way.\n  "
      + "\n  ".join(in_cycle)
    )


def _rewrite_build_file(
  old: starlark.BuildFile, package: str, folders: Folders
) -> Tuple[str, List[str]]:
  """Returns one BUILD file's new text, and a line per changed target.

  Hand-written statements stay on top. The generated targets follow, by name.
  """
  targets = sources.group_by_target(folders[package].modules.values())
  head, old_texts = _split_statements(old, package, targets)
  old_names = _match_old_targets(old, old_texts, targets)

  changes = []
  for name in sorted(old_texts.keys() - old_names.values()):
    lost = _list_hand_set_attributes(old.targets[name])
    note = f", with its {', '.join(lost)}" if lost else ""
    changes.append(f"remove  //{package}:{name}{note}")

  calls = []
  for name, files in targets.items():
    old_name = old_names.get(name, "")
    text = _write_target(
      files, old.targets.get(old_name), old_texts.get(old_name), package
    )
    deps = _find_deps(files, package, folders)
    calls.append(starlark.set_attribute(text, "deps", deps))
    if not old_name:
      changes.append(f"add     //{package}:{name}")
    elif old_name != name:
      changes.append(f"rename  //{package}:{old_name} to :{name}")
    elif calls[-1] != old_texts[name]:
      changes.append(f"update  //{package}:{name}")

  text = "\n".join([*head, *calls])
  used = [f'"{m}"' for m in _MACROS if re.search(rf"^{m}\(", text, re.M)]
  if used:
    load = f'load("//tensorflow:tensorflow.bzl", {", ".join(used)})'
    text = _LOAD.sub(load, text)
  return text, changes


def _split_statements(
  old: starlark.BuildFile, package: str, targets: Targets
) -> Tuple[List[str], Dict[str, str]]:
  """Returns the hand-written statements, and each generated target's text.

  `:tf_headroom` counts as hand-written, except that its `deps` are refreshed.
  """
  head, generated = [], {}
  for target, text in old.split_statements():
    if target and (package, target.name) == (_LIBRARY, trees.WHOLE_LIBRARY):
      deps = [f":{n}" for n in targets if not targets[n][0].is_test_only]
      text = starlark.set_attribute(text, "deps", deps)
    elif target and target.macro in _MACROS:
      generated[target.name] = text
      continue
    if target and target.name in targets:
      raise trees.Refusal(
        f"{old.path} has a {target.macro} named {target.name}, which is the "
        f"name of the target for {targets[target.name][0].path}. Rename the "
        "target or the file."
      )
    head.append(text)
  return head, generated


def _match_old_targets(
  old: starlark.BuildFile, old_texts: Dict[str, str], targets: Targets
) -> Dict[str, str]:
  """Maps each target's name to the old target whose attributes it inherits.

  A target inherits from the old target with the same file, or else with the
  same name, or else with a file of the same stem, which has evidently moved.
  """
  files = {n: f[0] for n, f in targets.items() if not f[0].in_folder_library}
  old_paths = {}
  for name in old_texts:
    srcs = old.targets[name].get_strings("srcs")
    if len(srcs) == 1:
      old_paths[name] = srcs[0]

  by_path = {path: name for name, path in old_paths.items()}
  matches = {n: by_path[f.path] for n, f in files.items() if f.path in by_path}
  for name in targets:
    if name in old_texts and name not in matches.values():
      matches.setdefault(name, name)

  gone = {
    name: posixpath.basename(path)
    for name, path in old_paths.items()
    if name not in matches.values()
  }
  added = {n: f"{f.stem}.py" for n, f in files.items() if n not in matches}
  for old_name, file_name in gone.items():
    origins = [name for name in gone if gone[name] == file_name]
    destinations = [name for name in added if added[name] == file_name]
    if len(origins) == len(destinations) == 1:
      matches[destinations[0]] = old_name
    elif destinations and _list_hand_set_attributes(old.targets[old_name]):
      paths = " or ".join(files[name].path for name in destinations)
      raise trees.Refusal(
        f"{old_paths[old_name]} is gone, and several files have its name, so "
        f"it is unclear whether it moved to {paths}. In {old.path}, write the "
        f"new path into the srcs of :{old_name}, or delete that target."
      )
  return matches


def _list_hand_set_attributes(target: starlark.Target) -> List[str]:
  return sorted(target.attributes.keys() - {"name", "srcs", "deps"})


def _write_target(
  files: List[sources.Source],
  old_target: Optional[starlark.Target],
  old_text: Optional[str],
  package: str,
) -> str:
  """Returns a target's text, with all attributes up to date except `deps`."""
  first = files[0]
  macro = "py_test" if first.is_test else "py_library"
  if old_target and not old_target.macro.endswith(macro):
    raise trees.Refusal(
      f"{package}/BUILD makes {first.path} a {old_target.macro}. Make it a "
      f"{macro}: a file is a test if its name ends in _test.py."
    )
  text = old_text or starlark.format_call(macro, {"name": first.target})
  text = starlark.set_attribute(text, "name", first.target)
  text = starlark.set_attribute(text, "srcs", [file.path for file in files])
  if package != _LIBRARY:
    return text

  # Every test of the library builds ops, so each one also gets a GPU target.
  text = re.sub(r"^py_test\(", "cuda_py_test(", text, flags=re.M)
  # Only the modules at the top of the library are public.
  if not first.folders and not first.is_test_only:
    if not (old_target and "visibility" in old_target.attributes):
      return starlark.set_attribute(text, "visibility", _PUBLIC)
  elif old_target and old_target.get_literal("visibility") == _PUBLIC:
    return starlark.set_attribute(text, "visibility", None)
  return text


def _find_deps(
  files: List[sources.Source], package: str, folders: Folders
) -> List[str]:
  """Returns the sorted `deps` of the target that holds these files."""
  found = set()
  for file in files:
    modules = folders[package].resolve_imports(file, file.relative_imports)
    found.update(f"//{package}:{module.target}" for module in modules)
    for alternatives in file.absolute_imports:
      found |= _resolve_absolute_import(alternatives[0], file, package, folders)
  found.discard(f"//{package}:{files[0].target}")
  short = [label.replace(f"//{package}:", ":") for label in found]
  return sorted(short, key=starlark.get_label_sort_key)


def _resolve_absolute_import(
  name: str, importer: sources.Source, package: str, folders: Folders
) -> Set[str]:
  """Returns the labels that an import needs: none for the standard library."""
  top, _, rest = name.partition(".")
  if top == trees.WHOLE_LIBRARY:
    library = folders[_LIBRARY]
    if "." not in rest and not library.find_module(rest):
      return {f"//{_LIBRARY}:{trees.WHOLE_LIBRARY}"}
    modules = library.resolve_imports(importer, [rest])
    return {f"//{_LIBRARY}:{module.target}" for module in modules}

  # The library imports its own files only relatively. So `import keras` there
  # means the installed package, even if a folder has the same name.
  if package != _LIBRARY:
    # The search starts in the script's own folder, as Python's does.
    places = [(package, ".".join((*importer.folders, name)))]
    if top == "examples":  # They run as modules, from the repository's root.
      places.append((top, rest))
    for place, dotted in places:
      module = folders[place].find_module(dotted)
      if module:
        return {f"//{place}:{module.target}"}

  label = labels.find_installed_label(name)
  return {label} if label else set()
