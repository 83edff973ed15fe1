"""The planner, against a search of every possible set of cuts."""

import functools
import itertools
import types

from absl.testing import absltest, parameterized
import numpy as np

from . import plan as plan_lib
from .activations import Activation

LENGTH = 11


@functools.lru_cache(maxsize=None)
def forward_pass(seed):
  """A chain of unequal tensors, with skip connections for odd seeds."""
  random = np.random.RandomState(seed)
  activations = []
  for position in range(LENGTH):
    tensor = types.SimpleNamespace(op=types.SimpleNamespace(type="Tanh"))
    x = Activation(tensor, position, random.choice([1, 2, 3, 8]))
    x.num_bytes, x.is_saved = int(x.num_elements), True
    if activations:
      activations[-1].consumers.append(x)
    if seed % 2 and position > 2 and random.rand() < 0.3:
      activations[position - 3].consumers.append(x)
    activations.append(x)
  return activations


def replayed_peak(activations, plan, early=False):
  """Plays the backward pass through, and counts the bytes that wait.

  With `early`, a segment comes back while the tensor after it is still held,
  as the search assumes.
  """
  in_memory = set(activations) - set(itertools.chain(*plan))
  ends = {activations[min(s[-1].position + early, LENGTH - 1)]: s for s in plan}
  peak = sum(x.num_bytes for x in in_memory)
  for x in reversed(activations):
    in_memory.update(ends.get(x, []))
    peak = max(peak, sum(x.num_bytes for x in in_memory))
    in_memory.remove(x)
  return peak


@functools.lru_cache(maxsize=None)
def all_plans(seed):
  """Lists the distinct plans that any set of cuts gives."""
  plans = {}
  for count in range(LENGTH + 1):
    for cuts in itertools.combinations(range(LENGTH), count):
      plan = plan_lib.plan_from_cuts(forward_pass(seed), cuts)
      plans[tuple(map(tuple, plan))] = plan
  return list(plans.values())


def work(plan):
  return sum(x.num_bytes for x in itertools.chain(*plan))


def reach(plan):
  """How far into the forward pass a plan recomputes."""
  return plan[-1][-1].position + 1 if plan else 0


class PlanTest(parameterized.TestCase):
  @parameterized.parameters(range(12))
  def test_the_peak_is_that_of_a_replay(self, seed):
    activations = forward_pass(seed)
    for plan in all_plans(seed):
      self.assertEqual(
        plan_lib.peak_bytes(activations, plan), replayed_peak(activations, plan)
      )

  @parameterized.parameters(range(12))
  def test_no_cuts_need_less_memory(self, seed):
    activations = forward_pass(seed)
    least = min(
      replayed_peak(activations, plan, True) for plan in all_plans(seed)
    )
    chosen = plan_lib.search_plan(activations, None)
    self.assertLessEqual(replayed_peak(activations, chosen), least)

  @parameterized.parameters(range(12))
  def test_a_budget_is_met_with_the_work_of_a_shortest_plan(self, seed):
    activations = forward_pass(seed)
    plans = [(replayed_peak(activations, p, True), p) for p in all_plans(seed)]
    total = sum(x.num_bytes for x in activations)
    for budget in range(min(peak for peak, _ in plans), total + 1):
      chosen = plan_lib.search_plan(activations, budget)
      self.assertLessEqual(replayed_peak(activations, chosen), budget)
      fitting = [plan for peak, plan in plans if peak <= budget]
      least = min(map(reach, fitting))
      shortest = [plan for plan in fitting if reach(plan) == least]
      self.assertLessEqual(work(chosen), max(map(work, shortest)))


if __name__ == "__main__":
  absltest.main()
