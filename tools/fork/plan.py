"""Plans and checks the changes to a TensorFlow tree, and then applies them."""

import contextlib
import os
import pathlib
import re
from typing import Dict, List, Optional, Set, Tuple

from . import builds, labels, modules, starlark, trees

# The new text of each file, or None if the file is to be removed.
Changes = Dict[pathlib.Path, Optional[str]]

# The modules that some version of TensorFlow ships in the library's folder.
_STOCK = {
  "loss_scale",
  "loss_scale_optimizer",
  "loss_scaling_gradient_tape",
  "mixed_precision",
  "mixed_precision_global_state",
}


def plan_changes(
  source: pathlib.Path, tree: trees.Tree
) -> Tuple[Changes, List[str]]:
  """Returns the changes that import the library at `source`, and notes."""
  library = modules.Library(source)
  files = [*library.modules.values(), *library.packages]
  present = {
    path: trees.read_text(path) for path in sorted(tree.folder.rglob("*.py"))
  }
  _check_files(tree, {module.path for module in files}, present)
  _check_imports(tree, library)
  texts = {
    m.path: modules.adapt_to_fork(m, tree.folder / m.path) for m in files
  }
  # Every file of an earlier import is removed, unless it is written again.
  wanted: Changes = {p: None for p in present if trees.has_stamp(present[p])}
  wanted.update((tree.folder / path, text) for path, text in texts.items())
  notes = []
  if tree.is_source:
    project_build = starlark.BuildFile(source / "BUILD")
    build_texts, notes = builds.plan_build_files(
      tree, library, project_build, texts
    )
    wanted.update(build_texts)
  else:
    notes.append("This is an installed copy, so no BUILD file is written.")
  if library.left_out:
    listed = ", ".join(library.left_out)
    notes.append(
      f"These test files need the package tf_headroom and stay out: {listed}."
    )
  changes = {
    path: text
    for path, text in wanted.items()
    if not path.exists() or trees.read_text(path) != text
  }
  for path in changes:
    tree.check_writable(path)
  return changes, notes + _check_history(tree, changes)


def apply_changes(changes: Changes) -> None:
  """Writes and removes the files.

  All texts go to temporary files first, so a full disk leaves the tree as it
  was. The temporary files then replace the old files, which are never written
  to, because an old file may be a link into another tree.
  """
  staged = {
    path: path.with_name(f".{path.name}.{os.getpid()}")
    for path, text in changes.items()
    if text is not None
  }
  # Folders that end up empty are removed at the end, the deepest first.
  folders = sorted({f for path in changes for f in path.parents}, reverse=True)
  try:
    for path, temporary in staged.items():
      path.parent.mkdir(parents=True, exist_ok=True)
      is_crlf = path.exists() and b"\r\n" in path.read_bytes()
      text = changes[path].replace("\n", "\r\n" if is_crlf else "\n")
      temporary.write_bytes(text.encode())
    for path in changes:
      if path in staged:
        staged[path].replace(path)
      else:
        path.unlink()
  finally:
    for temporary in filter(pathlib.Path.exists, staged.values()):
      temporary.unlink()
    for folder in folders:
      with contextlib.suppress(OSError):
        folder.rmdir()


def _check_files(
  tree: trees.Tree, library_paths: Set[str], present: Dict[pathlib.Path, str]
) -> None:
  """Refuses edits to an earlier import, and files that are in the way."""
  build = tree.folder / "BUILD"
  written = {
    path: text for path, text in present.items() if trees.has_stamp(text)
  }
  if build.exists() and trees.has_stamp(trees.read_text(build)):
    written[build] = builds.find_generated_section(trees.read_text(build))
  edited = [
    str(path) for path in written if not trees.matches_stamp(written[path])
  ]
  if edited:
    raise trees.Refusal(
      f"These files were edited after the last import: {', '.join(edited)}. "
      "Make those changes in tf-headroom, and undo them here."
    )
  packages = {path.parent for path in tree.folder.glob("*/**/BUILD*")}
  for package in sorted(packages):
    if any(package in (tree.folder / path).parents for path in library_paths):
      raise trees.Refusal(
        f"{package} is a package of the fork's own, and the library has a "
        "folder of that name. Rename the fork's folder."
      )
  for path in sorted(present.keys() - written.keys()):
    name = path.relative_to(tree.folder).as_posix()
    is_stock = re.sub(r"(_test)?\.py$", "", name) in _STOCK
    if name in library_paths and not is_stock:
      raise trees.Refusal(
        f"{path} is the fork's own, and the library has a file of that name. "
        "Rename the fork's file."
      )
    is_new_package = tree.is_source and not build.exists()
    is_built = name in (*library_paths, "__init__.py") or packages & set(
      path.parents
    )
    if is_new_package and not is_built:
      raise trees.Refusal(
        f"{path} would drop out of the build, since its folder becomes a "
        "package. Move it out, import, and then give it a target in that "
        "folder's new BUILD file."
      )


def _check_imports(tree: trees.Tree, library: modules.Library) -> None:
  """Refuses a tree that lacks a TensorFlow module that the library imports."""

  def has_module(module: str) -> bool:
    *folders, name = module.split(".")[1:]
    is_generated = name.startswith("gen_") or name.endswith("_pb2")
    if tree.is_source and is_generated:
      return True
    folder = tree.code.joinpath(*folders)
    places = folder / f"{name}.py", folder / name, folder.with_suffix(".py")
    return any(place.exists() for place in places)

  for module in library.modules.values():
    for alternatives in sorted(module.absolute_imports):
      is_needed = (
        labels.is_tensorflow_internal(alternatives[0])
        and not module.is_test_only
      )
      if is_needed and not any(map(has_module, alternatives)):
        raise trees.Refusal(
          f"{module.path} needs {' or '.join(alternatives)}, which this tree "
          "lacks. Use a supported TensorFlow, or port tf_compat.py to this one."
        )


def _check_history(tree: trees.Tree, changes: Changes) -> List[str]:
  """Refuses to replace uncommitted edits, and returns notes for the user."""
  fork_files = [
    path
    for path in changes
    if path.exists() and not trees.has_stamp(trees.read_text(path))
  ]
  edited = tree.find_uncommitted(fork_files) if fork_files else []
  if edited is None:
    return [
      "This tree has no git history, so local edits to the files that are "
      "replaced cannot be seen."
    ]
  if edited:
    raise trees.Refusal(
      f"These files have uncommitted edits: {', '.join(edited)}. Commit or "
      "undo the edits."
    )
  return []
