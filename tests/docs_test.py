"""Every Python block of the manual runs, and its links lead somewhere."""

import os
import pathlib
import re
import subprocess
import sys

from absl.testing import absltest, parameterized
import reference
import tensorflow as tf

import tf_headroom as hr

ROOT = pathlib.Path(os.path.abspath(__file__)).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These pages need other people's models, and have tests of their own.
TESTED_ELSEWHERE = {"language_models.md"}


def code_of(page, of_keras=False):
  """The page's blocks that use `hr.keras`, which runs eagerly, or the rest."""
  if page.name in TESTED_ELSEWHERE:
    return ""
  blocks = re.findall(
    r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M
  )
  return "\n".join(x for x in blocks if ("hr.keras" in x) == of_keras)


class DocsTest(parameterized.TestCase):
  @parameterized.named_parameters((p.stem, p) for p in PAGES if code_of(p))
  def test_examples_run(self, page):
    self.assertRuns(code_of(page))

  @parameterized.named_parameters(
    (p.stem, p) for p in PAGES if code_of(p, of_keras=True)
  )
  def test_keras_examples_run(self, page):
    if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 15):
      self.skipTest("hr.keras needs Keras 2.15 or later.")
    self.assertRuns(code_of(page, of_keras=True))

  def assertRuns(self, code):
    result = subprocess.run(
      [sys.executable, "-c", code],
      cwd=self.create_tempdir().full_path,
      capture_output=True,
      text=True,
      timeout=300,
    )
    self.assertEqual(result.returncode, 0, result.stderr[-4000:])

  def test_links_between_pages(self):
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]:
      for link in re.findall(r"\]\(([\w/.]+\.md)", page.read_text("utf-8")):
        self.assertTrue((page.parent / link).exists(), f"{page.name}: {link}")

  def test_the_readme_lists_every_page(self):
    for page in PAGES[1:]:
      self.assertIn(f"(docs/{page.name})", PAGES[0].read_text("utf-8"))

  def test_the_reference_is_made_from_the_docstrings(self):
    written = (ROOT / "docs/reference.md").read_text("utf-8")
    self.assertMultiLineEqual(written, reference.page(), "See reference.py.")
    for name in hr.__all__:
      self.assertIn(f"## {name}", written)


if __name__ == "__main__":
  absltest.main()
