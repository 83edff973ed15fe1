"""The planner, against a search of every possible set of cuts."""

import itertools
import types

from absl.testing import absltest, parameterized
import numpy as np

from . import activations
from . import plan as plan_lib

LENGTH = 11


def forward_pass(seed):
  """A chain of unequal tensors, with skip connections for odd seeds."""
  random = np.random.RandomState(seed)
  every = []
  for position in range(LENGTH):
    tensor = types.SimpleNamespace(op=types.SimpleNamespace(type="Tanh"))
    a = activations.Activation(tensor, position, random.choice([1, 2, 3, 8]))
    a.size, a.saved = int(a.elements), True
    if every:
      every[-1].readers.append(a)
    if seed % 2 and position > 2 and random.rand() < 0.3:
      every[position - 3].readers.append(a)
    every.append(a)
  return every


def replayed_peak(every, plan, early=False):
  """Plays the backward pass through, and counts the bytes that wait.

  With `early`, a segment comes back while the tensor after it is still held,
  which is what the search reckons with.
  """
  held = set(every) - set(itertools.chain(*plan))
  ends = {every[min(s[-1].position + early, LENGTH - 1)]: s for s in plan}
  peak = sum(a.size for a in held)
  for a in reversed(every):
    held.update(ends.get(a, []))
    peak = max(peak, sum(x.size for x in held))
    held.remove(a)
  return peak


def all_plans(every):
  for count in range(LENGTH + 1):
    for cuts in itertools.combinations(range(LENGTH), count):
      yield plan_lib.between(every, cuts)


def work(plan):
  return sum(a.size for a in itertools.chain(*plan))


def reach(plan):
  """How far into the forward pass a plan recomputes."""
  return plan[-1][-1].position + 1 if plan else 0


class PlanTest(parameterized.TestCase):
  @parameterized.parameters(range(12))
  def test_the_peak_is_that_of_a_replay(self, seed):
    every = forward_pass(seed)
    for plan in all_plans(every):
      self.assertEqual(plan_lib.peak(every, plan), replayed_peak(every, plan))

  @parameterized.parameters(range(12))
  def test_no_cuts_need_less_memory(self, seed):
    every = forward_pass(seed)
    least = min(replayed_peak(every, plan, True) for plan in all_plans(every))
    chosen = plan_lib.automatic(every, None)
    self.assertLessEqual(replayed_peak(every, chosen), least)

  @parameterized.parameters(range(12))
  def test_a_budget_is_met_with_the_work_of_a_shortest_plan(self, seed):
    every = forward_pass(seed)
    plans = [(replayed_peak(every, p, True), p) for p in all_plans(every)]
    total = sum(a.size for a in every)
    for budget in range(min(peak for peak, _ in plans), total + 1):
      chosen = plan_lib.automatic(every, budget)
      self.assertLessEqual(replayed_peak(every, chosen), budget)
      fitting = [plan for peak, plan in plans if peak <= budget]
      least = min(map(reach, fitting))
      shortest = [plan for plan in fitting if reach(plan) == least]
      self.assertLessEqual(work(chosen), max(map(work, shortest)))


if __name__ == "__main__":
  absltest.main()
