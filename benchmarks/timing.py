"""Times several functions in interleaved rounds, and prints result tables.

Interleaving makes a change in the machine's speed affect all functions alike.
"""

import random
import time
from typing import Callable, Dict, Hashable, List, Mapping, Sequence, TypeVar

import numpy as np

Name = TypeVar("Name", bound=Hashable)


def time_interleaved(
  functions: Mapping[Name, Callable[[], object]], rounds: int, warm_up: int = 2
) -> Dict[Name, np.ndarray]:
  """Calls each function once per round, in shuffled order.

  Returns the seconds of each call by the function's name, without the first
  `warm_up` rounds.
  """
  names = list(functions)
  seconds: Dict[Name, List[float]] = {name: [] for name in names}
  order = random.Random(0)
  for _ in range(warm_up + rounds):
    for name in order.sample(names, len(names)):
      start = time.perf_counter()
      functions[name]()
      seconds[name].append(time.perf_counter() - start)
  return {name: np.array(seconds[name][warm_up:]) for name in names}


def format_ratio(seconds: np.ndarray, baseline: np.ndarray) -> str:
  """Formats the median of the per-round time ratios, with the quartiles."""
  low, median, high = np.percentile(seconds / baseline, [25, 50, 75])
  return f"{median:.2f} ({low:.2f}-{high:.2f})"


def print_table(header: Sequence[str], rows: Sequence[Sequence]) -> None:
  """Prints a Markdown table."""
  for row in [header, ["---"] * len(header), *rows]:
    print("| " + " | ".join(map(str, row)) + " |")
  print(flush=True)
