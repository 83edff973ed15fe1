"""The list of slow targets sums shards, and keeps environments apart."""

import json
import pathlib
import tempfile
import unittest

import slowest_tests


def result(label, milliseconds):
  return {
    "id": {"testResult": {"label": label}},
    "testResult": {"testAttemptDurationMillis": str(milliseconds)},
  }


class SlowestTestsTest(unittest.TestCase):
  def test_shards_add_up(self):
    events = {
      "newest": [
        {"id": {"started": {}}},
        result("//:sharded", 4000),
        result("//:single", 7000),
        result("//:sharded", 5000),
      ],
      "1.15": [result("//:single", 8000)],
    }
    with tempfile.TemporaryDirectory() as folder:
      for name, listed in events.items():
        text = "\n".join(map(json.dumps, listed))
        pathlib.Path(folder, name).write_text(text)
      lines = slowest_tests.format_slowest(pathlib.Path(folder))
    self.assertEqual(
      [line.strip() for line in lines],
      [
        "9 s  //:sharded on newest",
        "8 s  //:single on 1.15",
        "7 s  //:single on newest",
      ],
    )


if __name__ == "__main__":
  unittest.main()
