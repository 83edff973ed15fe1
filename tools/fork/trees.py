"""Inspects the TensorFlow tree that gets the library, and finds local edits.

Every imported file ends with a stamp: a comment that holds the file's checksum.
A later import uses the stamp to recognize the file and to detect edits to it.
"""

import hashlib
import os
import pathlib
import re
import subprocess
from typing import List, Optional

PACKAGE = "tensorflow/python/training/experimental"
WHOLE_LIBRARY = "tf_headroom"  # The Python package, and its Bazel target.
# Every supported TensorFlow has these files under tensorflow/python/.
_LANDMARKS = "framework/ops.py", "training/experimental/loss_scale.py"
# Forks hold this line from earlier imports, so its wording must not change.
_STAMP = "# Imported from tf-headroom; make changes there. Checksum: "
STAMP_LINE = re.compile(f"^{re.escape(_STAMP)}\\w+$\n?", re.MULTILINE)


class Refusal(Exception):
  """An error for the user, whose message gives the cause and the remedy."""


class Tree:
  """A TensorFlow source tree, or a copy of an installed TensorFlow.

  Attributes:
    root: The folder that holds `tensorflow/`.
    code: The folder `tensorflow/`, or `tensorflow_core/` in an installed 1.15.
    folder: The folder that gets the library.
    is_source: Whether the tree has BUILD files.
  """

  def __init__(self, root: pathlib.Path) -> None:
    self.root = root
    for name in ("tensorflow", "tensorflow_core"):
      self.code = root / name
      if all((self.code / "python" / path).is_file() for path in _LANDMARKS):
        break
    else:
      raise Refusal(
        f"{root} is not TensorFlow 1.15 or later: it must have "
        f"{' and '.join(_LANDMARKS)} under tensorflow/python/. Pass the folder "
        "that holds tensorflow/."
      )
    self.folder = self.code / "python/training/experimental"
    self.is_source = (self.code / "python/BUILD").is_file()

  def check_writable(self, path: pathlib.Path) -> None:
    """Refuses a path that is read-only, or that a link puts elsewhere."""
    folder = next(filter(os.path.lexists, path.parents))
    real = folder.resolve()
    if self.root.resolve() not in real.parents:
      raise Refusal(
        f"{folder} leads out of {self.root}, to {real}. Replace the link "
        "by a copy."
      )
    if not real.is_dir():
      raise Refusal(f"{folder} stands where a folder must go. Rename it.")
    if not os.access(real, os.W_OK | os.X_OK):
      raise Refusal(f"{real} cannot be written to. Use a copy that you own.")

  def find_uncommitted(self, paths: List[pathlib.Path]) -> Optional[List[str]]:
    """Returns the paths that differ from HEAD, or None outside git."""
    try:
      if not self._run_git(
        "ls-files", "--", self.code / "python" / _LANDMARKS[0]
      ):
        return None
      status = self._run_git("status", "--porcelain", "--ignored", "--", *paths)
    except (OSError, subprocess.CalledProcessError) as error:
      if not (self.root / ".git").exists():
        return None
      detail = getattr(error, "stderr", None) or str(error)
      raise Refusal(
        f"git cannot tell whether {self.root} has local edits: "
        f"{detail.strip()}\nMake `git status` work there."
      ) from None
    return [line[3:] for line in status.splitlines()]

  def _run_git(self, *arguments: object) -> str:
    # Inside a git hook, these variables would point git at another repository.
    hook_variables = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"
    return subprocess.run(
      ["git", "--no-optional-locks", *map(str, arguments)],
      cwd=self.root,
      env={k: v for k, v in os.environ.items() if k not in hook_variables},
      capture_output=True,
      text=True,
      check=True,
    ).stdout


def read_text(path: pathlib.Path) -> str:
  try:
    return path.read_text(encoding="utf-8")
  except UnicodeDecodeError:
    raise Refusal(f"{path} is not UTF-8 text. Convert it.") from None


def add_stamp(text: str) -> str:
  """Appends a comment with the text's checksum, which reveals later edits."""
  return f"{text}{_STAMP}{hashlib.sha256(text.encode()).hexdigest()[:16]}\n"


def has_stamp(text: str) -> bool:
  return bool(STAMP_LINE.search(text))


def matches_stamp(text: str) -> bool:
  """Returns whether a stamped text is unchanged since it was stamped."""
  return add_stamp(STAMP_LINE.sub("", text)) == text
