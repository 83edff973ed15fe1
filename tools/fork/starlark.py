"""Reads and writes BUILD files, as far as plain calls and lists go."""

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
  """A call with a `name`, in a BUILD file."""

  def __init__(self, call: ast.Call, build: "BuildFile") -> None:
    self.macro, self.line = call.func.id, call.lineno
    self.attributes = {k.arg: k.value for k in call.keywords}
    self._build = build
    self.name = self.literal("name")

  def literal(self, attribute: str) -> Any:
    """The attribute's value; None if it is absent or computed."""
    try:
      return ast.literal_eval(self.attributes[attribute])
    except (KeyError, ValueError):
      return None

  def strings(self, attribute: str) -> List[str]:
    """Every string that the attribute may hold, in any configuration."""
    return self._build.strings(self.attributes.get(attribute))

  def holds(self, source: str) -> bool:
    """Whether `srcs` names this file, or has a glob that takes it."""
    for node in ast.walk(self.attributes.get("srcs", ast.Pass())):
      if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "glob":
        parts = dict(zip(("include", "exclude"), node.args))
        parts.update((k.arg, k.value) for k in node.keywords)
        included, excluded = (
          any(_matches(source, p) for p in self._build.strings(parts.get(key)))
          for key in ("include", "exclude")
        )
        if included:
          return not excluded
    return source in (name.lstrip(":") for name in self.strings("srcs"))


class BuildFile:
  """The targets of one BUILD file; one that is absent has none."""

  def __init__(self, path: pathlib.Path) -> None:
    self.path = path
    self.text = trees.read(path) if path.is_file() else ""
    self.targets: Dict[str, Target] = {}
    self.loads: Dict[str, Tuple[str, str]] = {}  # To (file, name there).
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
        self._variables[name] = self.strings(value)
        if getattr(getattr(value, "func", None), "id", "").endswith("_friends"):
          # A visibility from tensorflow.bzl, where all of TensorFlow is one.
          self._variables[name] = ["//tensorflow:__subpackages__"]
      elif isinstance(value, ast.Call) and isinstance(value.func, ast.Name):
        self._add(value)

  def _add(self, call: ast.Call) -> None:
    target = Target(call, self)
    if target.macro == "load":
      file, *names = map(ast.literal_eval, call.args)
      self.loads.update((name, (file, name)) for name in names)
      self.loads.update(
        (k, (file, target.literal(k))) for k in target.attributes
      )
    elif target.macro == "package":
      self.default_visibility = target.strings("default_visibility")
    elif target.name:
      self.targets[target.name] = target

  def strings(self, expression: Optional[ast.AST]) -> List[str]:
    found = []
    for node in ast.walk(expression or ast.Pass()):
      if isinstance(node, ast.Name):
        found += self._variables.get(node.id, [])
      elif type(node).__name__ in ("Str", "Constant"):  # Python 3.7, later.
        found.append(ast.literal_eval(node))
    return [value for value in found if isinstance(value, str)]

  def replacing(self, replacements: Dict[str, str]) -> str:
    """The file's text, with these targets replaced; "" removes one."""
    lines = io.StringIO(self.text).readlines()
    ends = list(_statement_ends(self.text))
    for name, text in replacements.items():
      first = self.targets[name].line
      last = min(end for end in ends if end >= first)
      if not text and lines[last : last + 1] == ["\n"]:
        last += 1
      lines[first - 1 : last] = [text] + [""] * (last - first)
    return "".join(lines)

  def statements(self) -> Iterator[Tuple[Optional[Target], str]]:
    """Each statement's target, if it is one, and text with its comments."""
    lines = io.StringIO(self.text).readlines()
    start = 0
    for end in [*_statement_ends(self.text), len(lines)]:
      text = "".join(lines[start:end]).strip("\n")
      inside = [t for t in self.targets.values() if start < t.line <= end]
      if text:
        yield (inside[0] if inside else None), text + "\n"
      start = end


def call(macro: str, attributes: Dict[str, Any]) -> str:
  """A call as buildifier lays it out. List items with "#" are comments."""
  lines = "".join(_attribute(key, value) for key, value in attributes.items())
  return f"{macro}(\n{lines})\n"


def with_attribute(text: str, key: str, value: Any) -> str:
  """The text of a call, with one attribute set and all else as it was.

  A new attribute goes last, but before `deps`. An empty one is removed.
  """
  spans, closing = _attribute_spans(text)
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
  if after.startswith("#"):  # A comment at the end of the attribute's line.
    return f"{before}{_attribute(key, value).rstrip() or '  '}  {after}"
  after = after[1:] if after.startswith("\n") else after
  indent = "" if after.startswith((")", " ", "\n")) else "    "
  return before + _attribute(key, value) + indent + after


def label_order(label: str) -> Tuple[int, List[str]]:
  """The key by which buildifier sorts a list of labels."""
  return ":/@".index(label[0]), re.split("[.:]", label)


def _attribute(key: str, value: Any) -> str:
  if value is None or value == []:
    return ""
  if isinstance(value, list) and (len(value) > 1 or value[0][0] == "#"):
    items = [x if x[0] == "#" else f"{json.dumps(x)}," for x in value]
    listed = "".join(f"        {item}\n" for item in items)
    return f"    {key} = [\n{listed}    ],\n"
  text = value if isinstance(value, bool) else json.dumps(value)
  return f"    {key} = {text},\n"


def _attribute_spans(text: str) -> Tuple[Dict[str, Tuple[int, int]], int]:
  """Where each attribute of a call lies, with its comma, and where ")" is."""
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


def _matches(path: str, pattern: str) -> bool:
  if "**" not in pattern and path.count("/") != pattern.count("/"):
    return False
  return fnmatch.fnmatchcase(path, pattern.replace("**/", "*"))


def _statement_ends(text: str) -> Iterator[int]:
  for token in tokenize.generate_tokens(io.StringIO(text).readline):
    if token.type == tokenize.NEWLINE:
      yield token.start[0]
