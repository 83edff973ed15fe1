"""Decides, from runs on a sample's halves, whether a loss accumulates.

If the graph takes any batch size, the halves' gradients are accumulated and
compared with the whole's. If not, they must obey the rule in `causes`, and the
ops must show that the loss is a mean.
"""

import re
from typing import Dict, List, Mapping, Optional, Sequence

import numpy as np
from tensorflow.python.framework import errors as errors_lib

from ...compat.type_aliases import GradAndVar, Operation, Tensor
from ...gradients import gradient_ops
from ...graph import variable_access
from .. import samples
from . import causes as causes_lib
from . import graph_clone, runner
from . import structure as structure_lib
from .report import Report

Weights = Mapping[str, float]  # By batch.

_SPLITS = 8  # How many ways to halve the sample are tried.
_CLEARLY = 10  # An error with no cause in the forward pass must stand out so.
_BATCH_NORM = re.compile(r"batch_?norm|(^|/)moments", re.IGNORECASE)
_VARY = "Use a larger sample, whose examples differ in length and in labels."
_OPEN_SIZE = "For the check, build the model with a batch size of None."


class Check:
  """One call of `check_accumulation`."""

  def __init__(
    self,
    twin: graph_clone.GraphClone,
    loss: Tensor,
    pairs: Sequence[GradAndVar],
    sample: samples.Sample,
    weight: Optional[Tensor],
    reduction: str,
  ) -> None:
    self._twin, self._loss, self._pairs = twin, loss, pairs
    self._sample, self._reduction = sample, reduction
    self._weight = (
      None if weight is None else structure_lib.Count(weight, False)
    )
    self._structure = structure_lib.Structure(twin, loss, sample)
    self._trials = runner.Runner(twin, sample, pairs)
    self._search = causes_lib.Search(self._structure, self._trials)
    self._tolerance = self._structure.tolerance
    self._sizes = [variable.shape.num_elements() for _, variable in pairs]
    self._batches = (
      list(causes_lib.SIGNS) if sample.is_fixed else ["ab", "a", "b"]
    )
    self._errors: Dict[str, float] = {}

  def report(self) -> Report:
    if self._twin.restless:
      return self._undecided(
        "the model has randomness or a table that the check cannot hold still.",
        "Feed the results of these ops, or build the model without them.",
        self._twin.restless,
      )
    if self._sample.size < 2:
      return self._undecided(
        "one example shows nothing.", f"{_VARY} {_OPEN_SIZE}"
      )
    unvaried = self._split()
    runs = list(map(self._trials.gradients, self._batches))
    if not all(np.isfinite(x).all() for run in runs for x in run):
      return self._undecided(
        "a gradient is not finite on a half of the sample.",
        "Use a sample with tokens in each example, or a lower loss scale.",
      )
    unsteady = self._unsteady()
    if unsteady is not None:
      return unsteady
    weights = self._values(self._weight)
    errors = self._compare(weights, self._reduction)
    self._errors = {v.name: x for (_, v), x in zip(self._pairs, errors)}
    if not np.isfinite(errors).all():
      return self._undecided("the weight is 0 or not finite.", _VARY)
    if max(errors) > self._tolerance:
      return self._diagnosis(weights, errors)
    doubt = self._doubt(unvaried, runs)
    return self._exact() if doubt is None else doubt

  def _split(self) -> List[structure_lib.Count]:
    """Halves the sample so that its counts differ; returns any that do not."""
    counts, random = self._structure.counts, np.random.RandomState(0)
    tensors = [count.tensor for count in counts]
    best = None
    for _ in range(_SPLITS):
      runs = [self._trials.folded(batch, tensors) for batch in ("aa", "bb")]
      same, empty = [], 0
      for count, (size, a), (other, b) in zip(counts, *runs):
        values = (size, other) if count.is_size else (a, b)
        same += [count] if np.allclose(*values, 1e-3, 0) else []
        empty += not all(map(np.any, values))
      if best is None or (empty, len(same)) < best[0]:
        best = (empty, len(same)), self._trials.order, same
      if best[0] == (0, 0):
        break
      self._trials.order = random.permutation(self._sample.size)
    assert best is not None
    _, self._trials.order, unvaried = best
    return unvaried

  def _values(self, count: Optional[structure_lib.Count]) -> Weights:
    """A count, taken as the weight, in each batch."""
    found = {}
    for batch in {*self._batches, *causes_lib.SIGNS}:
      found[batch] = 1.0
      if count is not None:
        [(size, sums)] = self._trials.folded(batch, [count.tensor])
        found[batch] = float(size if count.is_size else sums.sum())
    return found

  def _between(self, got: runner.Sketches, want: runner.Sketches) -> float:
    return max(runner.errors(got, want, self._sizes))

  def _compare(self, weights: Weights, reduction: str) -> List[float]:
    def total(*batches: str) -> runner.Sketches:
      divisor = (
        sum(map(weights.__getitem__, batches)) if reduction == "mean" else 1
      )
      return runner.combined(
        *(
          (weights[b] / (divisor or np.nan), self._trials.gradients(b))
          for b in batches
        )
      )

    if self._sample.is_fixed:
      return runner.errors(total("aa", "bb"), total("ab", "ba"), self._sizes)
    return runner.errors(total("a", "b"), total("ab"), self._sizes)

  def _unsteady(self) -> Optional[Report]:
    """The report, if one batch gives other gradients the second time."""
    first = self._trials.gradients("ab")
    self._twin.reset()
    if (
      not self._between(self._trials.gradients_again("ab"), first)
      <= self._tolerance
    ):
      return self._undecided(
        "two runs on one batch give different gradients.",
        "Feed the results of any `py_func`, or op with state of its own.",
        [op.name for op in self._twin.ops if "PyFunc" in op.type],
      )
    writers = [
      op for op in self._twin.ops if variable_access.handles_written_by([op])
    ]
    if not writers:
      return None
    errors = runner.errors(
      self._trials.gradients_again("ab"), first, self._sizes
    )
    if max(errors) <= self._tolerance:
      return None
    self._errors = {v.name: x for (_, v), x in zip(self._pairs, errors)}
    return self._inexact(
      "each run writes a variable that the next one's gradients depend on.",
      "Write it once per update, in `on_update`.",
      writers,
    )

  def _doubt(
    self,
    unvaried: Sequence[structure_lib.Count],
    runs: Sequence[runner.Sketches],
  ) -> Optional[Report]:
    """The report, if something may be wrong that these runs could not show."""
    if unvaried:
      return self._undecided(
        "the loss uses a count that is the same for both halves of the sample, "
        "which would hide a mean over tokens.",
        f"{_VARY} If the count is random, feed what it counts.",
        [count.tensor.op.name for count in unvaried],
      )
    weights = self._values(self._weight)
    if self._structure.hidden and weights["aa"] == weights["bb"]:
      return self._undecided(
        "a `cond`, a loop or a function may divide by a count, and the check "
        "cannot see whether the sample varies it.",
        "Compute the loss outside it, or pass that count as `weight`.",
        [op.name for op in self._structure.hidden],
      )
    for (gradient, variable), each in zip(self._pairs, zip(*runs)):
      if not any(x.any() for x in each):
        return self._undecided(
          f"the gradient of {variable.name} is 0 on this sample, so that part "
          "of the model has not been checked.",
          "Use a sample that reaches it, or leave it out of `grads_and_vars`.",
          [gradient_ops.values(gradient).op.name],
        )
    if self._structure.by_chance:
      return self._undecided(
        "random numbers may mix examples, as in mixup.",
        "Mix in the input pipeline, or feed those numbers.",
        [op.name for op in self._structure.by_chance],
      )
    kind = self._reduction if self._weight is None else "mean"
    unlike = self._structure.unlike(self._loss, kind)
    if unlike is not None and self._structure.is_half:
      return self._undecided(
        f"the ops do not show that the loss is a {kind}, and rounding to 16 "
        "bits could hide a small error.",
        "Check the model in float32.",
        [unlike.name],
      )
    if not self._sample.is_fixed:
      return None
    if unlike is not None:
      return self._undecided(
        "no example affects another, but the batch size is fixed, and the ops "
        f"do not show that the loss is a {kind}.",
        _OPEN_SIZE,
        [unlike.name],
      )
    moved = [self._trials.gradients(batch) for batch in ("ba", "rb")]
    if max(self._between(x, runs[0]) for x in moved) > self._tolerance:
      return self._undecided(
        "the gradients depend on the order of the examples.",
        f"Put every per-example input in `sample`. {_OPEN_SIZE}",
      )
    return None

  def _diagnosis(self, weights: Weights, errors: Sequence[float]) -> Report:
    mixing = self._search.mixing([self._loss], weights)
    right = self._right_arguments()
    if right is not None:
      fallback = self._loss if self._weight is None else self._weight.tensor
      return self._inexact(
        "the loss is divided otherwise than `weight` and `reduction` say.",
        f"Pass {right}, here and to the optimizer.",
        mixing or self._growing() or [fallback.op],
      )
    if mixing:
      return self._inexact(
        "examples affect one another.", _remedy(mixing), mixing
      )
    gradients = self._trials.gradients
    noise = self._between(gradients("ba"), gradients("ab"))
    if max(errors) > _CLEARLY * max(self._tolerance, noise):
      if self._has_two_kinds_of_terms():
        return self._inexact(
          "one part of the loss is summed over the batch, and another is not.",
          'Make each term a mean, and leave `reduction="mean"`.',
          self._growing() or [self._loss.op],
        )
      late = self._mixing_in_gradients(weights, errors)
      if late:
        return self._inexact(
          "the loss is fine, but its gradient is not a mean over examples.",
          "Move a clip, or other work on the gradients, into `transform`. "
          f"Otherwise: {_remedy(late)}",
          late,
        )
    return self._undecided(
      f"the gradients differ by {max(errors):.0e}, and no op is seen to cause "
      "it. It may be rounding.",
      "Check the model in a wider type, or on a CPU.",
    )

  def _right_arguments(self) -> Optional[str]:
    """Those with which the loss would accumulate exactly, if there are any."""
    options = [
      (None, kind, words)
      for kind, words in [
        ("mean", 'no `weight` but the batch size, and `reduction="mean"`'),
        ("sum", '`reduction="sum"` and no `weight`'),
      ]
      # At a fixed size, only the ops tell a sum from a mean.
      if not (
        self._sample.is_fixed and self._structure.unlike(self._loss, kind)
      )
    ]
    options += [
      (count, "mean", f"`weight={count}`")  # type: ignore[misc]
      for count in self._structure.counts
      if count.is_size or count.tensor.shape.ndims == 0
    ]
    for count, reduction, words in options:
      if max(self._compare(self._values(count), reduction)) <= self._tolerance:
        return words
    return None

  def _growing(self) -> List[Operation]:
    is_moot = self._sample.is_fixed or self._reduction == "sum"
    return [] if is_moot else self._search.growing(self._loss)

  def _has_two_kinds_of_terms(self) -> bool:
    """Whether each copy of the examples adds the same to the gradient."""
    if self._sample.is_fixed:
      return False
    once, twice, thrice = map(self._trials.gradients, ("a", "aa", "aaa"))
    line = runner.combined((2, twice), (-1, once))
    is_flat = self._between(once, twice) <= self._tolerance
    return (
      not is_flat and self._between(line, thrice) <= _CLEARLY * self._tolerance
    )

  def _mixing_in_gradients(
    self, weights: Weights, errors: Sequence[float]
  ) -> List[Operation]:
    gradient, _ = self._pairs[int(np.argmax(errors))]
    try:
      return self._search.mixing([gradient_ops.values(gradient)], weights)
    except errors_lib.InvalidArgumentError:  # A branch's gradient was dead.
      return []

  def _exact(self) -> Report:
    return Report(
      True, self._errors, "micro-batches give the whole batch's gradients."
    )

  def _inexact(
    self, finding: str, remedy: str, causes: Sequence[Operation]
  ) -> Report:
    return Report(
      False, self._errors, finding, remedy, [op.name for op in causes]
    )

  def _undecided(
    self, finding: str, remedy: str, causes: Sequence[str] = ()
  ) -> Report:
    return Report(None, self._errors, finding, remedy, causes)


def _remedy(causes: Sequence[Operation]) -> str:
  if any(_BATCH_NORM.search(f"{op.name} {op.type}") for op in causes):
    return (
      "Batch norm must see the whole batch: use `hr.RecomputingOptimizer` with "
      "no accumulation. Or freeze it, or use group or layer norm."
    )
  return (
    "Use `hr.two_pass_gradients`, with these ops in its `loss_fn`; or use "
    "`hr.RecomputingOptimizer` on the whole batch."
  )
