"""Computes the BUILD files of a TensorFlow source tree that gets the library.

The library's files are grouped into the same targets as in this project, but
the targets use the macros and the labels of the TensorFlow tree.
"""

import pathlib
import posixpath
import re
from typing import Any, Dict, List, Set, Tuple

from . import labels, modules, sources, starlark, trees

# Forks hold this line from earlier imports, so its wording must not change.
_BEGIN = "# From here to the checksum, import_into_fork writes the targets.\n"
_SECTION = re.compile(
  f"^{re.escape(_BEGIN)}(?s:.*?){trees.STAMP_LINE.pattern}", re.MULTILINE
)
_LABEL_PREFIX = f"//{trees.PACKAGE}:"
_WHOLE_LIBRARY_LABEL = _LABEL_PREFIX + trees.WHOLE_LIBRARY
_WHEEL_PACKAGE = "tensorflow/tools/pip_package"
# TensorFlow's macros differ between versions. For each kind of target, this
# names a stock target that serves as the template: its macro is copied.
_TEMPLATES = {
  "py_library": "loss_scale",
  "py_test": "loss_scale_test",
  "cuda_py_test": "mixed_precision_test",
}
Templates = Dict[str, starlark.Target]  # By kind of target.


def find_generated_section(text: str) -> str:
  """Returns the part of a BUILD file that an earlier import wrote, or ""."""
  match = _SECTION.search(text)
  return match[0] if match else ""


def plan_build_files(
  tree: trees.Tree,
  library: modules.Library,
  project_build: starlark.BuildFile,
  texts: Dict[str, str],
) -> Tuple[Dict[pathlib.Path, str], List[str]]:
  """Returns the new text of each BUILD file, and notes for the user.

  Args:
    tree: A TensorFlow source tree.
    library: The modules that the tree gets.
    project_build: The library's BUILD file in this project, which gives each
      test's size, shard count and tags.
    texts: Each file's text in the fork, by its path below the library's folder.
  """
  index = labels.Index(tree)
  # On 1.15 this is tensorflow/python. Later the folder is a package itself.
  old_package = index.find_package_of(trees.PACKAGE + "/loss_scale.py")
  is_same_package = old_package == trees.PACKAGE
  old = index.read_package(old_package)
  if not old.targets.keys() >= set(_TEMPLATES.values()):
    raise trees.Refusal(
      f"{old.path} lacks one of the targets {', '.join(_TEMPLATES.values())}, "
      "which show this tree's macros. Restore the missing target."
    )
  templates = {kind: old.targets[name] for kind, name in _TEMPLATES.items()}
  replaced = _find_replaced_targets(old, old_package, library)
  deps = _find_deps(index, library, texts, old_package, replaced)

  calls = []
  for name, files in library.targets.items():
    visibility = []
    if is_same_package and name in old.targets:
      visibility = old.targets[name].get_strings("visibility")
    calls.append(
      _format_target(files, deps[name], visibility, templates, project_build)
    )
  calls.append(_format_whole_library(library, templates))
  section = trees.add_stamp(_BEGIN + "\n" + "\n".join(calls) + "\n")

  # TensorFlow's own targets depend on the stock libraries. So a stock library
  # whose label changes becomes an alias. Other replaced targets are removed.
  replacements = {}
  for name, module in replaced.items():
    if module.is_test or (is_same_package and name == module.target):
      replacements[name] = ""
    else:
      replacements[name] = _format_alias(old.targets[name], module.target)

  old_section = find_generated_section(old.text)
  if old_section:
    builds = {old.path: old.text.replace(old_section, section)}
  elif is_same_package:
    kept = old.replace_targets(replacements).rstrip("\n")
    builds = {old.path: f"{kept}\n\n{section}"}
  else:
    builds = {
      tree.folder / "BUILD": _format_header(old, templates) + section,
      old.path: old.replace_targets(replacements),
    }

  wheel = index.read_package(_WHEEL_PACKAGE)
  wheel_text = _add_library_to_wheel(wheel.text)
  if _WHOLE_LIBRARY_LABEL not in wheel_text:
    return builds, [
      f"{_WHEEL_PACKAGE}/BUILD does not list :loss_scale. To put the whole "
      f"library into the wheel, have the wheel depend on "
      f"{_WHOLE_LIBRARY_LABEL}."
    ]
  return {**builds, wheel.path: wheel_text}, []


def _find_replaced_targets(
  old: starlark.BuildFile, old_package: str, library: modules.Library
) -> Dict[str, sources.Source]:
  """Finds the fork's targets whose only source is a file of the library.

  Returns:
    The library's file, by the name of the fork's target. The targets of an
    earlier import are left out, since their whole section is rewritten.
  """
  prefix = posixpath.relpath(trees.PACKAGE, old_package)
  by_source = {
    posixpath.normpath(f"{prefix}/{module.path}"): module
    for module in library.modules.values()
  }
  taken_names = {*library.targets, trees.WHOLE_LIBRARY}
  old_section = find_generated_section(old.text)
  replaced = {}
  for name, target in old.targets.items():
    if f'name = "{name}"' in old_section:
      continue
    srcs = target.get_literal("srcs") or []
    if len(srcs) == 1 and srcs[0].lstrip(":") in by_source:
      replaced[name] = by_source[srcs[0].lstrip(":")]
    elif old_package == trees.PACKAGE and name in taken_names:
      raise trees.Refusal(
        f"{old.path} has a target of its own named {name}, and so has the "
        "library. Rename the fork's target."
      )
  return replaced


def _find_deps(
  index: labels.Index,
  library: modules.Library,
  texts: Dict[str, str],
  old_package: str,
  replaced: Dict[str, sources.Source],
) -> Dict[str, List[str]]:
  """Returns each target's `deps`, with a comment for each omitted dependency.

  Some of TensorFlow's targets depend on the library, so a dependency on them
  can make a cycle. Such a dependency is omitted. It is given instead to the
  targets that use the affected target and are outside the cycle. Otherwise one
  stock module that uses a `_src` folder would take the dependency away from
  every other user of that folder.
  """
  edges = {
    f"//{old_package}:{name}": {_LABEL_PREFIX + module.target}
    for name, module in replaced.items()
  }
  for name, files in library.targets.items():
    edges[_LABEL_PREFIX + name] = {
      _LABEL_PREFIX + other.target
      for file in files
      for other in library.imports_of[file.dotted]
      if other.target != name
    }

  def get_deps(label: str) -> Set[str]:
    return edges[label] if label in edges else set(index.list_deps(label))

  def depends_on(label: str, other: str) -> bool:
    return other in labels.find_reachable(label, get_deps)

  comments, omitted = {}, []
  for name, files in library.targets.items():
    label = _LABEL_PREFIX + name
    wanted, comments[name] = _resolve_absolute_imports(
      files, index, library, texts
    )
    for dep in sorted(wanted - {label}):
      if depends_on(dep, label):
        comments[name].add(f"# {dep} is omitted: it depends on this target.")
        omitted.append((label, dep))
      else:
        edges[label].add(dep)

  library_labels = {_LABEL_PREFIX + name for name in library.targets}
  for label, dep in omitted:
    used_by_dep = library_labels & labels.find_reachable(dep, get_deps)
    in_cycle = {other for other in used_by_dep if depends_on(other, label)}
    for user in library_labels - used_by_dep:
      if edges[user] & in_cycle:  # Indirect users inherit `dep` from these.
        edges[user].add(dep)

  deps = {}
  for name in library.targets:
    short = [d.replace(_LABEL_PREFIX, ":") for d in edges[_LABEL_PREFIX + name]]
    short.sort(key=starlark.get_label_sort_key)
    deps[name] = sorted(comments[name]) + short
  return deps


def _resolve_absolute_imports(
  files: List[sources.Source],
  index: labels.Index,
  library: modules.Library,
  texts: Dict[str, str],
) -> Tuple[Set[str], Set[str]]:
  """Returns the labels that the files import, and comments on missing ones."""
  imports = set()
  for file in files:
    imports |= file.absolute_imports
    if "import tf_export\n" in texts[file.path]:  # The importer added it.
      imports.add(("tensorflow.python.util.tf_export",))
  package_prefix = trees.PACKAGE.replace("/", ".") + "."
  found, comments = set(), set()
  for alternatives in imports:
    name = alternatives[0]
    if name.startswith(package_prefix):
      # A test imports a stock module, which the library's module replaces.
      module = library.modules.get(name[len(package_prefix) :])
      if module:
        found.add(_LABEL_PREFIX + module.target)
        continue
    offered = set(filter(None, map(index.find_label, alternatives)))
    found |= offered
    if not offered and labels.is_tensorflow_internal(name):
      comments.add(f"# No target that is visible here provides {name}.")
  return found, comments


def _format_target(
  files: List[sources.Source],
  deps: List[str],
  visibility: List[str],
  templates: Templates,
  project_build: starlark.BuildFile,
) -> str:
  """Returns the call that defines the target of these files in the fork."""
  first, name = files[0], files[0].target
  attributes: Dict[str, Any] = {"name": name, "srcs": [f.path for f in files]}
  kind = "py_test" if first.is_test else "py_library"
  project_target = project_build.targets.get(name)
  if first.is_test and project_target:
    if project_target.macro == "cuda_py_test":
      kind = "cuda_py_test"
    for key in ("size", "shard_count", "tags"):
      attributes[key] = project_target.get_literal(key)
  elif first.is_test_only and not first.is_test:
    attributes["testonly"] = True
  # A template target keeps its macro, because the next import reads it again.
  by_name = {template.name: template for template in templates.values()}
  template = by_name.get(name, templates[kind])
  for key in ("python_version", "srcs_version"):
    attributes[key] = template.get_literal(key)
  attributes["visibility"] = visibility
  if "additional_deps" in template.attributes:  # As 1.15's cuda_py_test has.
    attributes["additional_deps"] = deps
  else:
    attributes["deps"] = deps
  return starlark.format_call(template.macro, attributes)


def _format_whole_library(
  library: modules.Library, templates: Templates
) -> str:
  """Returns the call that defines `:tf_headroom`, which excludes all tests."""
  targets = library.targets
  attributes = {
    "name": trees.WHOLE_LIBRARY,
    "srcs": [file.path for file in library.packages if not file.is_test_only],
    "deps": [f":{n}" for n in targets if not targets[n][0].is_test_only],
  }
  return starlark.format_call(templates["py_library"].macro, attributes)


def _format_alias(target: starlark.Target, new_name: str) -> str:
  return starlark.format_call(
    "alias",
    {
      "name": target.name,
      "actual": _LABEL_PREFIX + new_name,
      "visibility": target.get_strings("visibility"),
    },
  )


def _format_header(old: starlark.BuildFile, templates: Templates) -> str:
  """Returns the start of a new BUILD file, which loads macros as `old` does."""
  lines = []
  for macro in sorted({template.macro for template in templates.values()}):
    if macro in old.loads:
      file, name = old.loads[macro]
      renaming = "" if name == macro else f"{macro} = "
      lines.append(f'load("{file}", {renaming}"{name}")\n')
  settings = {
    "default_visibility": ["//tensorflow:internal"],
    "licenses": ["notice"],
  }
  package = starlark.format_call("package", settings)
  return "".join(lines) + "\n" + package + "\n"


def _add_library_to_wheel(wheel_text: str) -> str:
  """Adds `:tf_headroom` after `:loss_scale` in the wheel's BUILD file."""
  if _WHOLE_LIBRARY_LABEL in wheel_text:
    return wheel_text
  return re.sub(
    r'^( *)"//tensorflow/python[\w/]*:loss_scale",\n',
    rf'\g<0>\1"{_WHOLE_LIBRARY_LABEL}",\n',
    wheel_text,
    flags=re.MULTILINE,
  )
