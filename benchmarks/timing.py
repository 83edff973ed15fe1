"""Interleaved timing, so that a machine's drift hits all contenders alike."""

import random
import time
from typing import Callable, Dict, List, Sequence

import numpy as np


def interleave(
  contenders: Dict[str, Callable[[], object]], rounds: int, warm_up: int = 2
) -> Dict[str, np.ndarray]:
  """Runs each contender once per round, in shuffled order; returns seconds."""
  names = list(contenders)
  seconds: Dict[str, List[float]] = {name: [] for name in names}
  order = random.Random(0)
  for _ in range(warm_up + rounds):
    for name in order.sample(names, len(names)):
      start = time.perf_counter()
      contenders[name]()
      seconds[name].append(time.perf_counter() - start)
  return {name: np.array(seconds[name][warm_up:]) for name in names}


def ratio(seconds: np.ndarray, baseline: np.ndarray) -> str:
  """The median of the per-round ratios, with its quartiles."""
  low, median, high = np.percentile(seconds / baseline, [25, 50, 75])
  return f"{median:.2f} ({low:.2f}-{high:.2f})"


def print_table(header: Sequence[str], rows: Sequence[Sequence]) -> None:
  """Prints a Markdown table."""
  for row in [header, ["---"] * len(header), *rows]:
    print("| " + " | ".join(map(str, row)) + " |")
  print(flush=True)
