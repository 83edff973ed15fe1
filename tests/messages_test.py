"""Each message gives a remedy, or docs/errors.md says more about it."""

import ast
import os
import pathlib
import re

from absl.testing import absltest
from source_testlib import MODULES, TREES, nodes

PAGE = pathlib.Path(os.path.abspath(__file__)).parents[1] / "docs/errors.md"
# Beside the exceptions' classes, these calls carry a message to the user.
SPEAKERS = re.compile(
  r"\w*Error|warn|warning|once|assert_op|prevent_gradient"
  r"|temporary_variable|ScalarRule"
)
IMPERATIVES = """
  add assign batch build call check choose clear compile compute decorate do
  draw drop feed find get give have install keep leave let list make move pad
  pass put raise read remove rename return run set summarize take train turn
  upgrade use wrap write
""".split()
# A message gives a remedy if it says what a value must be, or gives an order.
REMEDY = re.compile(
  r"\b(must|takes|needs|can only|only from)\b"
  rf"|(^|[.:;,] (so |Otherwise )?)(?i:{'|'.join(IMPERATIVES)})\b"
)
# These only pass on a cause, or repeat stock TensorFlow's words.
NEEDS_NO_REMEDY = re.compile(
  "It returned a variable|cannot be read as a number|is already disabled"
  "|The weights are not affected"
)
VALUE = "\0"  # Stands for what is filled in.


def text_of(node, known):
  """The words that an expression may give; `known` maps names to values."""
  if type(node).__name__ in ("Str", "Constant"):  # Python 3.7, later.
    value = ast.literal_eval(node)
    return value if isinstance(value, str) else VALUE
  if isinstance(node, ast.Name):
    rest = {name: known[name] for name in known if name != node.id}
    return "".join(text_of(x, rest) for x in known.get(node.id, [])) or VALUE
  if isinstance(node, ast.FormattedValue):
    return text_of(node.value, known)
  if isinstance(node, ast.Call) and getattr(node.func, "attr", "") != "format":
    return VALUE
  return "".join(text_of(child, known) for child in ast.iter_child_nodes(node))


def assignments(statements):
  found = {}
  for node in statements:
    if isinstance(node, (ast.Assign, ast.AugAssign)):
      target = node.targets[0] if isinstance(node, ast.Assign) else node.target
      found.setdefault(getattr(target, "id", None), []).append(node)
  return found


def messages():
  """Maps each place that raises or warns to its words."""
  found = {}
  for module in MODULES:
    constants = assignments(TREES[module].body)
    for scope in [TREES[module], *nodes(module, ast.FunctionDef)]:
      inner = assignments(ast.walk(scope)).get("message", [])
      for call in ast.walk(scope):
        function = getattr(call, "func", None)
        name = getattr(function, "id", getattr(function, "attr", ""))
        if isinstance(call, ast.Call) and SPEAKERS.fullmatch(name):
          known = {k: [x.value for x in v] for k, v in constants.items()}
          known["message"] = [x.value for x in inner if x.lineno < call.lineno]
          parts = [*call.args, *call.keywords]
          words = "".join(text_of(part, known) for part in parts)
          found[f"{module}:{call.lineno}"] = words
  # What has next to no words only passes its caller's on.
  return {k: v for k, v in found.items() if len(v.replace(VALUE, "")) > 8}


def phrases():
  """The phrases of the first column, in which `…` is what is filled in."""
  ours = PAGE.read_text("utf-8").partition("## From TensorFlow")[0]
  cells = re.findall(r"^\| (?!The message says)(.*?) \|", ours, re.M)
  return [p.replace("…", VALUE) for cell in cells for p in cell.split("<br>")]


class MessagesTest(absltest.TestCase):
  def test_every_message_gives_a_remedy_or_is_listed(self):
    found, listed = messages(), phrases()
    self.assertGreater(len(found), 100)
    self.assertEmpty(
      {
        place: words
        for place, words in found.items()
        if not REMEDY.search(words.replace(VALUE, ""))
        and not NEEDS_NO_REMEDY.search(words)
        and not any(phrase in words for phrase in listed)
      }
    )

  def test_every_phrase_is_of_a_message_and_of_few(self):
    found, listed = set(messages().values()), phrases()
    self.assertGreater(len(listed), 10)
    counts = {p: sum(p in words for words in found) for p in listed}
    self.assertEmpty({k: n for k, n in counts.items() if not 1 <= n <= 4})


if __name__ == "__main__":
  absltest.main()
