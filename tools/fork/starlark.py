"""Reads and writes BUILD files, without evaluating them.

Python's parser reads the files, so only plain calls, lists and variables are
understood.
"""

import ast
import fnmatch
import io
import itertools
import json
import pathlib
import re
import tokenize
from typing import Any, Dict, Iterator, List, Optional, Tuple

from . import trees


class Target:
  """A call in a BUILD file that has a `name` argument."""

  def __init__(self, call: ast.Call, build: "BuildFile") -> None:
    self.macro, self.line = call.func.id, call.lineno
    self.attributes = {k.arg: k.value for k in call.keywords}
    self._build = build
    self.name = self.get_literal("name")

  def get_literal(self, attribute: str) -> Any:
    """Returns the attribute's value, or None if it is absent or computed."""
    try:
      return ast.literal_eval(self.attributes[attribute])
    except (KeyError, ValueError):
      return None

  def get_strings(self, attribute: str) -> List[str]:
    """Returns every string that the attribute holds in any configuration."""
    return self._build.collect_strings(self.attributes.get(attribute))

  def has_source(self, source: str) -> bool:
    """Returns whether `srcs` names this file, or has a glob that matches it."""
    for node in ast.walk(self.attributes.get("srcs", ast.Pass())):
      if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "glob":
        parts = dict(zip(("include", "exclude"), node.args))
        parts.update((k.arg, k.value) for k in node.keywords)
        included, excluded = (
          any(
            _matches_glob(source, p)
            for p in self._build.collect_strings(parts.get(key))
          )
          for key in ("include", "exclude")
        )
        if included:
          return not excluded
    return source in (name.lstrip(":") for name in self.get_strings("srcs"))


class BuildFile:
  """The targets of one BUILD file. A missing file has no targets."""

  def __init__(self, path: pathlib.Path) -> None:
    self.path = path
    self.text = trees.read_text(path) if path.is_file() else ""
    self.targets: Dict[str, Target] = {}
    # For each loaded name, the .bzl file and the name in that file.
    self.loads: Dict[str, Tuple[str, str]] = {}
    self.default_visibility: List[str] = []
    self._variables: Dict[str, List[str]] = {}
    try:
      statements = ast.parse(self.text).body
    except SyntaxError as error:
      raise trees.Refusal(
        f"{path} cannot be parsed: {error}. Correct it."
      ) from None
    for statement in statements:
      value = getattr(statement, "value", None)
      if isinstance(statement, ast.Assign):
        name = getattr(statement.targets[0], "id", "")
        self._variables[name] = self.collect_strings(value)
        if getattr(getattr(value, "func", None), "id", "").endswith("_friends"):
          # The `*_friends()` macros of TensorFlow return a visibility, which
          # in the open-source tree admits all of TensorFlow.
          self._variables[name] = ["//tensorflow:__subpackages__"]
      elif isinstance(value, ast.Call) and isinstance(value.func, ast.Name):
        self._record_call(value)

  def _record_call(self, call: ast.Call) -> None:
    target = Target(call, self)
    if target.macro == "load":
      file, *names = map(ast.literal_eval, call.args)
      self.loads.update((name, (file, name)) for name in names)
      self.loads.update(
        (k, (file, target.get_literal(k))) for k in target.attributes
      )
    elif target.macro == "package":
      self.default_visibility = target.get_strings("default_visibility")
    elif target.name:
      self.targets[target.name] = target

  def collect_strings(self, expression: Optional[ast.AST]) -> List[str]:
    """Returns the strings in an expression and in the variables it reads."""
    found = []
    for node in ast.walk(expression or ast.Pass()):
      if isinstance(node, ast.Name):
        found += self._variables.get(node.id, [])
      elif type(node).__name__ in ("Str", "Constant"):  # Str is Python 3.7's.
        found.append(ast.literal_eval(node))
    return [value for value in found if isinstance(value, str)]

  def replace_targets(self, replacements: Dict[str, str]) -> str:
    """Returns the file's text with targets replaced, or removed if by ""."""
    lines = io.StringIO(self.text).readlines()
    ends = list(_find_statement_ends(self.text))
    for name, text in replacements.items():
      first = self.targets[name].line
      last = min(end for end in ends if end >= first)
      if not text and lines[last : last + 1] == ["\n"]:
        last += 1
      # Empty strings pad the list, so that later line numbers stay valid.
      lines[first - 1 : last] = [text] + [""] * (last - first)
    return "".join(lines)

  def split_statements(self) -> Iterator[Tuple[Optional[Target], str]]:
    """Yields each statement's target or None, and its text with comments."""
    lines = io.StringIO(self.text).readlines()
    start = 0
    for end in [*_find_statement_ends(self.text), len(lines)]:
      text = "".join(lines[start:end]).strip("\n")
      inside = [t for t in self.targets.values() if start < t.line <= end]
      if text:
        yield (inside[0] if inside else None), text + "\n"
      start = end


def format_call(macro: str, attributes: Dict[str, Any]) -> str:
  """Formats a call as buildifier does. A list item "#..." is a comment."""
  lines = "".join(
    _format_attribute(key, value) for key, value in attributes.items()
  )
  return f"{macro}(\n{lines})\n"


def set_attribute(text: str, key: str, value: Any) -> str:
  """Returns the text of a call with one attribute set and the rest kept.

  A new attribute goes last, but before `deps`. An empty value removes the
  attribute.
  """
  spans, closing = _locate_attributes(text)
  if key not in spans and not value:
    return text
  if key in spans:
    start, end = spans[key]
  else:
    start = end = spans["deps"][0] if "deps" in spans else closing
  before, after = text[:start].rstrip(" "), text[end:].lstrip(" ")
  last = max(stop for _, stop in spans.values())
  if start == closing and text[last - 1] != ",":
    before = before[:last] + "," + before[last:]
  if not before.endswith("\n"):
    before += "\n"
  if after.startswith("#"):  # The attribute's line ends with a comment.
    line = _format_attribute(key, value).rstrip() or "  "
    return f"{before}{line}  {after}"
  after = after[1:] if after.startswith("\n") else after
  indent = "" if after.startswith((")", " ", "\n")) else "    "
  return before + _format_attribute(key, value) + indent + after


def get_label_sort_key(label: str) -> Tuple[int, List[str]]:
  """Returns the key by which buildifier sorts a list of labels."""
  return ":/@".index(label[0]), re.split("[.:]", label)


def _format_attribute(key: str, value: Any) -> str:
  if value is None or value == []:
    return ""
  if isinstance(value, list) and (len(value) > 1 or value[0][0] == "#"):
    items = [x if x[0] == "#" else f"{json.dumps(x)}," for x in value]
    listed = "".join(f"        {item}\n" for item in items)
    return f"    {key} = [\n{listed}    ],\n"
  text = value if isinstance(value, bool) else json.dumps(value)
  return f"    {key} = {text},\n"


def _locate_attributes(text: str) -> Tuple[Dict[str, Tuple[int, int]], int]:
  """Returns each attribute's span with its comma, and the offset of ")"."""
  lines = io.StringIO(text).readlines()
  offsets = [0, 0, *itertools.accumulate(map(len, lines))]
  spans: Dict[str, Tuple[int, int]] = {}
  depth, key = 0, ""
  for token in tokenize.generate_tokens(io.StringIO(text).readline):
    if token.type in (tokenize.COMMENT, tokenize.NL):
      continue
    start, end = (offsets[row] + col for row, col in (token.start, token.end))
    if depth == 1 and token.string == ")":
      break
    if depth:
      key = key or token.string
      spans[key] = spans.get(key, (start,))[0], end
    if depth == 1 and token.string == ",":
      key = ""
    depth += token.string in ("(", "[", "{")
    depth -= token.string in (")", "]", "}")
  return spans, start


def _matches_glob(path: str, pattern: str) -> bool:
  if "**" not in pattern and path.count("/") != pattern.count("/"):
    return False
  return fnmatch.fnmatchcase(path, pattern.replace("**/", "*"))


def _find_statement_ends(text: str) -> Iterator[int]:
  """Yields the number of the last line of each statement."""
  for token in tokenize.generate_tokens(io.StringIO(text).readline):
    if token.type == tokenize.NEWLINE:
      yield token.start[0]
