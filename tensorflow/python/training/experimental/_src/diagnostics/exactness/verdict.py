"""Decides, from runs on a sample's halves, whether a loss accumulates exactly.

If the graph takes any batch size, the halves' gradients are accumulated and
compared with those of the whole sample. If the size is fixed, the gradients
must be additive (see `causes.py`), and the ops must show that the loss is a
mean. `runner.py` explains the batches' names, such as "ab".

A *count* is a number that the data give and that the loss may divide by, such
as the number of tokens.
"""

import re
from typing import Dict, List, Mapping, Optional, Sequence, Tuple

import numpy as np
from tensorflow.python.framework import errors as errors_lib

from ...compat.type_aliases import GradAndVar, Operation, Tensor
from ...gradients import gradient_ops
from ...graph import variable_access
from .. import samples
from . import causes as causes_lib
from . import graph_clone, runner
from .report import Report
from .structure import Count, Structure

Weights = Mapping[str, float]  # The weight of each batch, by the batch's name.

_MAX_SPLITS = 8  # This many ways to halve the sample are tried.
# An error with no cause in the forward pass must be this many times the noise.
_SIGNIFICANCE = 10
_BATCH_NORM = re.compile(r"batch_?norm|(^|/)moments", re.IGNORECASE)
_VARY_SAMPLE = (
  "Use a larger sample, whose examples differ in length and in labels."
)
_UNFIX_SIZE = "For the check, build the model with a batch size of None."


class Check:
  """The state of one call of `check_accumulation`, which has the arguments."""

  def __init__(
    self,
    clone: graph_clone.GraphClone,
    loss: Tensor,
    grads_and_vars: Sequence[GradAndVar],
    sample: samples.Sample,
    weight: Optional[Tensor],
    reduction: str,
  ) -> None:
    self._clone, self._loss, self._grads_and_vars = clone, loss, grads_and_vars
    self._sample, self._reduction = sample, reduction
    self._weight = None if weight is None else Count(weight, is_size=False)
    self._structure = Structure(clone, loss, sample)
    self._runner = runner.Runner(clone, sample, grads_and_vars)
    self._cause_finder = causes_lib.CauseFinder(self._structure, self._runner)
    self._tolerance = self._structure.tolerance
    self._variable_sizes = [v.shape.num_elements() for _, v in grads_and_vars]
    self._batches = (
      list(causes_lib.BATCH_SIGNS) if sample.is_fixed else ["ab", "a", "b"]
    )
    self._errors_by_name: Dict[str, float] = {}

  def run(self) -> Report:
    """Runs the batches that the verdict needs, and returns the report."""
    if self._clone.unfrozen:
      return self._report_undecided(
        "the model has randomness or a table that the check cannot hold still.",
        "Feed the results of these ops, or build the model without them.",
        self._clone.unfrozen,
      )
    if self._sample.size < 2:
      return self._report_undecided(
        "one example shows nothing.", f"{_VARY_SAMPLE} {_UNFIX_SIZE}"
      )
    equal_counts = self._choose_halves()
    runs = list(map(self._runner.gradients, self._batches))
    if not all(np.isfinite(sketch).all() for run in runs for sketch in run):
      return self._report_undecided(
        "a gradient is not finite on a half of the sample.",
        "Use a sample with tokens in each example, or a lower loss scale.",
      )
    report = self._check_repeatable()
    if report is not None:
      return report

    weights = self._evaluate_weights(self._weight)
    errors = self._accumulation_errors(weights, self._reduction)
    self._record_errors(errors)
    if not np.isfinite(errors).all():
      return self._report_undecided(
        "the weight is 0 or not finite.", _VARY_SAMPLE
      )
    if max(errors) > self._tolerance:
      return self._diagnose(weights, errors)

    # The gradients agree, but something may be wrong that they cannot show.
    report = self._check_sample_suffices(equal_counts, weights, runs)
    if report is None:
      report = self._check_ops_confirm_result()
    if report is None:
      explanation = "micro-batches give the whole batch's gradients."
      report = Report(True, self._errors_by_name, explanation)
    return report

  def _choose_halves(self) -> List[Count]:
    """Halves the sample so that its counts differ. Returns any that do not."""
    random = np.random.RandomState(0)
    splits = []
    for _ in range(_MAX_SPLITS):
      num_empty, equal_counts = self._compare_counts_of_halves()
      penalty = num_empty, len(equal_counts)
      splits.append((penalty, self._runner.permutation, equal_counts))
      if not any(penalty):
        break
      self._runner.permutation = random.permutation(self._sample.size)
    _, self._runner.permutation, equal_counts = min(splits, key=lambda x: x[0])
    return equal_counts

  def _compare_counts_of_halves(self) -> Tuple[int, List[Count]]:
    """Returns how many counts are 0 in a half, and those equal in both."""
    counts = self._structure.counts
    tensors = [count.tensor for count in counts]
    runs = [self._runner.run_checksums(x, tensors) for x in ("aa", "bb")]
    num_empty, equal_counts = 0, []
    for count, (size_a, sums_a), (size_b, sums_b) in zip(counts, *runs):
      a, b = (size_a, size_b) if count.is_size else (sums_a, sums_b)
      if np.allclose(a, b, rtol=1e-3, atol=0):
        equal_counts.append(count)
      if not (np.any(a) and np.any(b)):
        num_empty += 1
    return num_empty, equal_counts

  def _evaluate_weights(self, count: Optional[Count]) -> Weights:
    """Returns the value of `count` in each batch, or 1 if it is None."""
    weights = dict.fromkeys([*self._batches, *causes_lib.BATCH_SIGNS], 1.0)
    if count is not None:
      for batch in weights:
        [(size, sums)] = self._runner.run_checksums(batch, [count.tensor])
        weights[batch] = float(size if count.is_size else sums.sum())
    return weights

  def _errors(
    self, actual: runner.Sketches, expected: runner.Sketches
  ) -> List[float]:
    return runner.relative_errors(actual, expected, self._variable_sizes)

  def _record_errors(self, errors: Sequence[float]) -> None:
    names = [variable.name for _, variable in self._grads_and_vars]
    self._errors_by_name = dict(zip(names, errors))

  def _accumulation_errors(
    self, weights: Weights, reduction: str
  ) -> List[float]:
    """Returns each gradient's error, if it is accumulated in this way."""

    def accumulate(*batches: str) -> runner.Sketches:
      divisor = sum(weights[x] for x in batches) if reduction == "mean" else 1
      return runner.weighted_sum(
        [weights[batch] / (divisor or np.nan) for batch in batches],
        [self._runner.gradients(batch) for batch in batches],
      )

    if self._sample.is_fixed:
      return self._errors(accumulate("aa", "bb"), accumulate("ab", "ba"))
    return self._errors(accumulate("a", "b"), accumulate("ab"))

  def _check_repeatable(self) -> Optional[Report]:
    """Returns a report if one batch gives other gradients the second time."""
    first = self._runner.gradients("ab")
    self._clone.reset_variables()
    error = max(self._errors(self._runner.run_gradients("ab"), first))
    if np.isnan(error) or error > self._tolerance:
      return self._report_undecided(
        "two runs on one batch give different gradients.",
        "Feed the results of any `py_func`, or op with state of its own.",
        [op.name for op in self._clone.ops if "PyFunc" in op.type],
      )
    writers = [
      op for op in self._clone.ops if variable_access.handles_written_by([op])
    ]
    if not writers:
      return None
    # This run sees the variables as the previous one has written them.
    errors = self._errors(self._runner.run_gradients("ab"), first)
    if max(errors) <= self._tolerance:
      return None
    self._record_errors(errors)
    return self._report_inexact(
      "each run writes a variable that the next one's gradients depend on.",
      "Write it once per update, in `on_update`.",
      writers,
    )

  def _check_sample_suffices(
    self,
    equal_counts: Sequence[Count],
    weights: Weights,
    runs: Sequence[runner.Sketches],
  ) -> Optional[Report]:
    """Returns a report if another sample might have shown an error."""
    if equal_counts:
      return self._report_undecided(
        "the loss uses a count that is the same for both halves of the sample, "
        "which would hide a mean over tokens.",
        f"{_VARY_SAMPLE} If the count is random, feed what it counts.",
        [count.tensor.op.name for count in equal_counts],
      )
    if self._structure.hidden and weights["aa"] == weights["bb"]:
      return self._report_undecided(
        "a `cond`, a loop or a function may divide by a count, and the check "
        "cannot see whether the sample varies it.",
        "Compute the loss outside it, or pass that count as `weight`.",
        [op.name for op in self._structure.hidden],
      )
    for (gradient, variable), sketches in zip(self._grads_and_vars, zip(*runs)):
      if not any(sketch.any() for sketch in sketches):
        return self._report_undecided(
          f"the gradient of {variable.name} is 0 on this sample, so that part "
          "of the model has not been checked.",
          "Use a sample that reaches it, or leave it out of `grads_and_vars`.",
          [gradient_ops.values(gradient).op.name],
        )
    return None

  def _check_ops_confirm_result(self) -> Optional[Report]:
    """Returns a report if frozen draws, 16 bits or a fixed size leave doubt."""
    if self._structure.by_chance:
      return self._report_undecided(
        "random numbers may mix examples, as in mixup.",
        "Mix in the input pipeline, or feed those numbers.",
        [op.name for op in self._structure.by_chance],
      )
    reduction = self._reduction if self._weight is None else "mean"
    unexplained_op = self._structure.unlike(self._loss, reduction)
    if unexplained_op is not None and self._structure.is_half:
      return self._report_undecided(
        f"the ops do not show that the loss is a {reduction}, and rounding to "
        "16 bits could hide a small error.",
        "Check the model in float32.",
        [unexplained_op.name],
      )
    if not self._sample.is_fixed:
      return None
    if unexplained_op is not None:
      return self._report_undecided(
        "no example affects another, but the batch size is fixed, and the ops "
        f"do not show that the loss is a {reduction}.",
        _UNFIX_SIZE,
        [unexplained_op.name],
      )
    if max(map(self._reordering_error, ("ba", "rb"))) > self._tolerance:
      return self._report_undecided(
        "the gradients depend on the order of the examples.",
        f"Put every per-example input in `sample`. {_UNFIX_SIZE}",
      )
    return None

  def _reordering_error(self, batch: str) -> float:
    """Returns how far the gradients move if the sample has another order."""
    gradients = self._runner.gradients
    return max(self._errors(gradients(batch), gradients("ab")))

  def _diagnose(self, weights: Weights, errors: Sequence[float]) -> Report:
    """Returns the report on gradients that do not accumulate exactly."""
    mixing_ops = self._cause_finder.find_mixing_ops(self._loss, weights)
    arguments = self._find_exact_arguments()
    if arguments is not None:
      fallback = self._loss if self._weight is None else self._weight.tensor
      return self._report_inexact(
        "the loss is divided otherwise than `weight` and `reduction` say.",
        f"Pass {arguments}, here and to the optimizer.",
        mixing_ops or self._find_summing_ops() or [fallback.op],
      )
    if mixing_ops:
      return self._report_inexact(
        "examples affect one another.", _suggest_remedy(mixing_ops), mixing_ops
      )
    noise = max(self._tolerance, self._reordering_error("ba"))
    if max(errors) > _SIGNIFICANCE * noise:
      if self._has_both_sum_and_mean():
        return self._report_inexact(
          "one part of the loss is summed over the batch, and another is not.",
          'Make each term a mean, and leave `reduction="mean"`.',
          self._find_summing_ops() or [self._loss.op],
        )
      mixing_ops = self._find_mixing_in_backward_pass(weights, errors)
      if mixing_ops:
        return self._report_inexact(
          "the loss is fine, but its gradient is not a mean over examples.",
          "Move a clip, or other work on the gradients, into `transform`. "
          f"Otherwise: {_suggest_remedy(mixing_ops)}",
          mixing_ops,
        )
    return self._report_undecided(
      f"the gradients differ by {max(errors):.0e}, and no op is seen to cause "
      "it. It may be rounding.",
      "Check the model in a wider type, or on a CPU.",
    )

  def _find_exact_arguments(self) -> Optional[str]:
    """Describes a `weight` and a `reduction` that would be exact, if any."""
    candidates: List[Tuple[Optional[Count], str, str]] = []
    for reduction, description in [
      ("mean", 'no `weight` but the batch size, and `reduction="mean"`'),
      ("sum", '`reduction="sum"` and no `weight`'),
    ]:
      # At a fixed size, only the ops tell a sum from a mean.
      is_fixed = self._sample.is_fixed
      if not (is_fixed and self._structure.unlike(self._loss, reduction)):
        candidates.append((None, reduction, description))
    for count in self._structure.counts:
      if count.is_size or count.tensor.shape.ndims == 0:
        candidates.append((count, "mean", f"`weight={count}`"))
    for weight, reduction, description in candidates:
      weights = self._evaluate_weights(weight)
      if max(self._accumulation_errors(weights, reduction)) <= self._tolerance:
        return description
    return None

  def _find_summing_ops(self) -> List[Operation]:
    if self._sample.is_fixed or self._reduction == "sum":
      return []
    return self._cause_finder.find_summing_ops(self._loss)

  def _has_both_sum_and_mean(self) -> bool:
    """Whether each further copy of the examples adds the same gradient."""
    if self._sample.is_fixed:
      return False
    once, twice, thrice = map(self._runner.gradients, ("a", "aa", "aaa"))
    if max(self._errors(once, twice)) <= self._tolerance:
      return False
    extrapolated = runner.weighted_sum([2, -1], [twice, once])
    error = max(self._errors(extrapolated, thrice))
    return error <= _SIGNIFICANCE * self._tolerance

  def _find_mixing_in_backward_pass(
    self, weights: Weights, errors: Sequence[float]
  ) -> List[Operation]:
    worst_gradient, _ = self._grads_and_vars[int(np.argmax(errors))]
    values = gradient_ops.values(worst_gradient)
    try:
      return self._cause_finder.find_mixing_ops(values, weights)
    except errors_lib.InvalidArgumentError:  # A branch's gradient was dead.
      return []

  def _report_inexact(
    self, explanation: str, remedy: str, causes: Sequence[Operation]
  ) -> Report:
    names = [op.name for op in causes]
    return Report(False, self._errors_by_name, explanation, remedy, names)

  def _report_undecided(
    self, explanation: str, remedy: str, causes: Sequence[str] = ()
  ) -> Report:
    return Report(None, self._errors_by_name, explanation, remedy, causes)


def _suggest_remedy(mixing_ops: Sequence[Operation]) -> str:
  if any(_BATCH_NORM.search(f"{op.name} {op.type}") for op in mixing_ops):
    return (
      "Batch norm must see the whole batch: use `hr.RecomputingOptimizer` with "
      "no accumulation. Or freeze it, or use group or layer norm."
    )
  return (
    "Use `hr.two_pass_gradients`, with these ops in its `loss_fn`; or use "
    "`hr.RecomputingOptimizer` on the whole batch."
  )
