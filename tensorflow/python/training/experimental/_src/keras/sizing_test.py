"""The search for a size, on a meter whose answers are known."""

import types

from absl.testing import absltest, parameterized
from tensorflow.python.framework import errors

from . import meter, sizing
from .meter import Setting

HELD, TRAINED, BUDGET = 1000, 300, 11_000


class FakeMeter:
  """An example takes `per_example` bytes, or a quarter if it is recomputed."""

  device, num_local_replicas, is_training = "CPU:0", 1, True
  refusal = "Freeze batch norm."
  gauge = types.SimpleNamespace(resident_bytes=None, remembers_peak=False)

  def __init__(self, per_example, batch_size=1000, **changes):
    self.per_example, self.batch_size = per_example, batch_size
    self.can_split, self.is_compiled, self.limit = True, False, float("inf")
    self.seen_share, self.peaks = 0.7, []
    vars(self).update(changes)
    self.costs = types.SimpleNamespace(
      estimate_example=lambda recomputes: (
        self.seen_share * self._cost(recomputes)
      ),
      estimate_whole=lambda size: 0,
    )

  def _cost(self, recomputes):
    return self.per_example / (4 if recomputes else 1)

  def count_peak(self, setting, size):
    # The weights' gradients hide the activations of a few examples.
    temporaries = max(size * self._cost(setting.recomputes), TRAINED)
    return HELD + temporaries + TRAINED * (setting.size is not None)

  def measure(self, setting, size):
    self.peaks.append(self.count_peak(setting, size))
    if self.peaks[-1] > self.limit:
      raise errors.ResourceExhaustedError(None, None, "Out of memory.")
    return max(self.peaks) if self.gauge.remembers_peak else self.peaks[-1]

  def list_held(self):
    return [("variables", HELD), (meter.BATCH, 0)]

  def count_held(self):
    return HELD

  def count_trained(self):
    return TRAINED

  are_logits_notable = is_state_notable = lambda *_: False

  prepare = prepare_whole = warm_up = make_report = lambda *_: None


def choose(fake):
  return sizing.choose(fake, BUDGET, recomputes=False).setting


class SizingTest(parameterized.TestCase):
  @parameterized.product(
    per_example=[9, 40, 333, 2500], is_compiled=[False, True]
  )
  def test_it_fills_the_budget_and_runs_nothing_larger(
    self, per_example, is_compiled
  ):
    fake = FakeMeter(per_example, 5000, is_compiled=is_compiled)
    setting = choose(fake)
    self.assertFalse(setting.recomputes)
    self.assertBetween(
      fake.count_peak(setting, setting.size), 0.7 * BUDGET, BUDGET
    )
    if is_compiled:
      self.assertLessEqual(len(fake.peaks), 4)
    else:
      self.assertLessEqual(max(fake.peaks), BUDGET)

  @parameterized.parameters(False, True)
  def test_it_does_no_more_than_is_needed(self, is_compiled):
    for options, want in [
      (dict(per_example=5), Setting(None, False)),
      (dict(per_example=5, can_split=False), Setting(None, False)),
      (dict(per_example=20, can_split=False), Setting(None, True)),
      (dict(per_example=20_000), Setting(1, True)),
    ]:
      self.assertEqual(
        choose(FakeMeter(is_compiled=is_compiled, **options)), want
      )

  def test_a_pool_that_keeps_a_trials_memory_hides_no_smaller_size(self):
    fake = FakeMeter(10, 5000)
    fake.gauge = types.SimpleNamespace(resident_bytes=None, remembers_peak=True)
    linear = fake.count_peak
    fake.count_peak = lambda setting, n: linear(setting, n) + n * n // 600
    setting = choose(fake)
    self.assertGreater(fake.peaks[-1], HELD + 0.8 * (BUDGET - HELD))
    self.assertBetween(fake.count_peak(setting, setting.size), 8800, 9000)
    self.assertLess(len(fake.peaks), 7)

  def test_an_allocation_that_fails_lowers_the_size(self):
    fake = FakeMeter(10, limit=5000)
    setting = choose(fake)
    self.assertBetween(fake.count_peak(setting, setting.size), 4500, 5000)

  def test_what_does_not_fit_is_never_run(self):
    for options, message in [
      (dict(per_example=90_000), "one example.*even with recomputation"),
      (
        dict(per_example=90, can_split=False),
        "a batch of 1000.*Freeze batch norm",
      ),
    ]:
      fake = FakeMeter(**options)
      with self.assertRaisesRegex(ValueError, message):
        choose(fake)
      self.assertEmpty(fake.peaks)


if __name__ == "__main__":
  absltest.main()
