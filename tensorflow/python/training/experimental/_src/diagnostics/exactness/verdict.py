"""Decides whether a loss accumulates exactly, with the optimizer's arguments.

The graph is read as the optimizer reads it. What that refuses is not exact, and
what it proves is. The rest must hold on several uneven cuts of the sample.
"""

from typing import Dict, List, Optional, Sequence

import numpy as np
from tensorflow.python.framework import dtypes
from tensorflow.python.framework import errors as errors_lib

from ...accumulation import exactness
from ...compat.type_aliases import GradAndVar, Operation, Tensor
from ...gradients import gradient_ops
from ...graph import op_types, traversal, variable_access
from ...reduction import reading as reading_lib
from ...reduction import steps, terms
from ...reduction.reading import Form
from .. import samples
from . import cuts, graph_clone, runner
from .report import Report

# The most that rounding is taken to change a gradient by.
_TOLERANCES = {
  dtypes.bfloat16: 5e-2,
  dtypes.float16: 1e-2,
  dtypes.float32: 1e-4,
  dtypes.float64: 1e-9,
}
# An error with no known cause must be this many times that.
_SIGNIFICANCE = 10
_VARY_SAMPLE = (
  "Use a larger sample, whose examples differ in length and in labels."
)


class Check:
  """The state of one call of `check_accumulation`, which has the arguments."""

  def __init__(
    self,
    clone: graph_clone.GraphClone,
    grads_and_vars: Sequence[GradAndVar],
    sample: samples.Sample,
    weight: Optional[Tensor],
    reduction: str,
  ) -> None:
    """The user's graph must be the default one."""
    self._clone, self._grads_and_vars = clone, grads_and_vars
    self._sample, self._weight, self._reduction = sample, weight, reduction
    self._gradients = [gradient for gradient, _ in grads_and_vars]
    self._reading = reading_lib.read(
      self._gradients,
      may_be_sum=reduction != "auto",
      batch=list(sample.arrays),
      other_feeds=list(sample.other_feeds),
    )
    try:
      counts = clone.build_counts(weight, self._reading.divisor)
    except ValueError:  # The optimizer asks for a `weight` then.
      if weight is None:
        raise
      counts = clone.clone_of(weight), clone.clone_of(weight)
    self._runner = runner.Runner(clone, sample, grads_and_vars, counts)
    self._tolerance = max(
      _TOLERANCES.get(x.dtype.base_dtype, 0)
      for op in self._reading.operations
      for x in op.outputs
    )
    self._errors: Dict[str, float] = {}

  def run(self) -> Report:
    """Runs the batches that the verdict needs, and returns the report."""
    obstacle = self._measure_errors()
    report = self._check_graph()
    if report is not None:
      return report
    is_proved = self._weight is None and not (
      self._reading.unknown or self._reading.form is Form.NO_BATCH
    )
    if obstacle is not None and (obstacle.exact is False or not is_proved):
      return obstacle
    if max(self._errors.values(), default=0) > self._tolerance:
      return self._diagnose()
    if is_proved:
      return self._report(True, self._describe_proof())
    report = self._check_sample_suffices()
    if report is not None:
      return report
    return self._report(
      True,
      "micro-batches give the whole batch's gradients on several uneven cuts.",
    )

  # What the graph shows.

  def _check_graph(self) -> Optional[Report]:
    """Returns a report if the graph shows that the arguments are not exact."""
    reading, has_weight = self._reading, self._weight is not None
    refusal = exactness.find_refusal(
      reading,
      self._gradients,
      self._reduction,
      has_weight,
      exactness.SESSION_API,
    )
    if refusal is not None:
      return self._report(
        False, f"{refusal.cause}.", refusal.remedy, refusal.op_names
      )
    is_sum = reading.form is Form.SUM and not (
      reading.is_divided or reading.unknown
    )
    if is_sum and self._reduction == "mean":
      return self._report(
        False,
        "the loss is summed over the batch, but micro-batches are averaged.",
        'Pass `reduction="sum"` and no `weight`, here and to the optimizer.',
        reading.op_names,
      )
    is_mean = reading.form is Form.MEAN or (
      reading.form is Form.STATIC_MEAN and reading.static_size
    )
    if is_mean and self._reduction == "sum" and not has_weight:
      return self._report(
        False,
        "the loss is a mean, but micro-batches are summed.",
        "Leave out `reduction`, here and in the optimizer.",
        [reading.divisor.op_name] if reading.divisor else [],
      )
    return None

  def _describe_proof(self) -> str:
    proof = "the graph shows that no example affects another"
    if self._reading.divisor is not None:
      return f"{proof}. Each micro-batch is weighed by {self._reading.divisor}."
    if self._has_constant_divisor():
      return (
        f"{proof}. The large batch's sum is taken to be divided by "
        f"{self._reading.constant} times the number of micro-batches."
      )
    return f"{proof}."

  def _has_constant_divisor(self) -> bool:
    """Whether a sum over any number of examples is divided by a constant."""
    is_averaged = self._reduction != "sum" and not self._sample.is_fixed
    return is_averaged and self._reading.form is Form.STATIC_MEAN

  # What the runs show.

  def _measure_errors(self) -> Optional[Report]:
    """Records each gradient's largest error, or returns what prevents that."""
    if self._clone.unfrozen:
      return self._report(
        None,
        "the model has randomness or a table that the check cannot hold still.",
        "Feed the results of these ops, or build the model without them.",
        self._clone.unfrozen,
      )
    if self._sample.size < 2:
      return self._report(
        None,
        "one example shows nothing.",
        f"{_VARY_SAMPLE} For that, build the model with a batch size of None.",
      )
    all_cuts = cuts.list_cuts(self._sample)
    # An error on the sample as it is given is the caller's, and is raised.
    report = self._check_repeatable(range(self._sample.size))
    if report is not None:
      return report
    try:
      errors = np.max(list(map(self._measure_cut, all_cuts)), 0)
    except errors_lib.InvalidArgumentError as error:
      return self._report(
        None,
        "the model does not run on a part of the sample.",
        "Use a sample whose sequences all have one length, and give each "
        "per-example input in it.",
        [error.node_def.name] if error.node_def else [],
      )
    if not np.isfinite(errors).all():
      return self._report(
        None,
        "on a part of the sample, a gradient is not finite, or the weight is 0 "
        "or not finite.",
        "Use a sample with tokens in each example, or a lower loss scale.",
      )
    self._record_errors(errors)
    return None

  def _measure_cut(self, cut: cuts.Cut) -> List[float]:
    expected = self._accumulate(cut.reference)
    if self._has_constant_divisor():
      expected = runner.weighted_sum([1 / len(cut.micro_batches)], [expected])
    return self._compare(self._accumulate(cut.micro_batches), expected)

  def _accumulate(self, batches: Sequence[cuts.Batch]) -> runner.Sketches:
    """Returns the gradients that the optimizer would apply."""
    results = list(map(self._runner.find_result, batches))
    weights = np.array([x.weight for x in results])
    if self._reduction != "sum":
      if self._weight is None and self._reading.form is Form.OTHER:
        weights = np.array(list(map(len, batches)))
      elif self._weight is None:
        weights = np.array([x.divisor for x in results])
      weights = weights / (weights.sum() or np.nan)
    return runner.weighted_sum(weights.tolist(), [x.gradients for x in results])

  def _compare(
    self, actual: runner.Sketches, expected: runner.Sketches
  ) -> List[float]:
    sizes = [v.shape.num_elements() for _, v in self._grads_and_vars]
    return runner.relative_errors(actual, expected, sizes)

  def _record_errors(self, errors: Sequence[float]) -> None:
    names = [variable.name for _, variable in self._grads_and_vars]
    self._errors = dict(zip(names, map(float, errors)))

  def _check_repeatable(self, batch: cuts.Batch) -> Optional[Report]:
    """Returns a report if one batch gives other gradients the second time."""
    first = self._runner.find_result(batch).gradients
    self._clone.reset_variables()
    if (
      max(self._compare(self._runner.run(batch).gradients, first))
      > self._tolerance
    ):
      return self._report(
        None,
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
    errors = self._compare(self._runner.run(batch).gradients, first)
    if not max(errors) > self._tolerance:
      return None
    self._record_errors(errors)
    return self._report(
      False,
      "each run writes a variable that the next one's gradients depend on.",
      "Write it once per update, in `on_update`.",
      [op.name for op in writers],
    )

  def _diagnose(self) -> Report:
    """Returns the report on gradients that differ, though none is refused."""
    error, unknown = max(self._errors.values()), self._reading.unknown
    if self._weight is not None and not self._is_weight_the_divisor():
      return self._report(
        False,
        "`weight` is not in proportion to the loss's divisor.",
        "Leave out `weight`, here and in the optimizer, which then reads it.",
        [self._weight.op.name],
      )
    if unknown is None and error < _SIGNIFICANCE * self._tolerance:
      return self._report(
        None,
        f"the gradients differ by {error:.0e}, and no op is seen to cause it. "
        "It may be rounding.",
        "Check the model in a wider type, or on a CPU.",
      )
    index = list(self._errors.values()).index(error)
    worst = gradient_ops.values(self._gradients[index])
    return self._report(
      False,
      "micro-batches give other gradients than the whole batch."
      + (f" The likely cause is that {unknown}." if unknown else ""),
      "Use `hr.microbatch_gradients`, which is exact for any loss.",
      [terms.find_name(unknown.node) if unknown else worst.op.name],
    )

  def _list_batches(self) -> List[cuts.Batch]:
    return [
      x for cut in cuts.list_cuts(self._sample) for x in cut.micro_batches
    ]

  def _is_weight_the_divisor(self) -> bool:
    results = list(map(self._runner.find_result, self._list_batches()))
    return _are_in_proportion(
      [x.weight for x in results], [x.divisor for x in results]
    )

  def _check_sample_suffices(self) -> Optional[Report]:
    """Returns a report if other examples or draws might have shown an error."""
    batches, unknown = self._list_batches(), self._reading.unknown
    results = list(map(self._runner.find_result, batches))
    count = self._find_count_of_data()
    weights = [x.weight for x in results]
    if count and _are_in_proportion(weights, list(map(len, batches))):
      return self._report(
        None,
        "each example has the same count, which would hide a wrong `weight`.",
        f"{_VARY_SAMPLE} Or leave out `weight`.",
        [count],
      )
    if unknown is None and self._reading.form is not Form.NO_BATCH:
      return None
    for i, (gradient, variable) in enumerate(self._grads_and_vars):
      if not any(x.gradients[i].any() for x in results):
        return self._report(
          None,
          f"the gradient of {variable.name} is 0 on this sample, so that part "
          "of the model has not been checked.",
          "Use a sample that reaches it, or leave it out of `grads_and_vars`.",
          [gradient_ops.values(gradient).op.name],
        )
    if unknown is None:
      return None
    causes = [terms.find_name(unknown.node)]
    if unknown.reason != steps.NO_RULE and _is_steered_by_chance(
      unknown.node.op
    ):
      return self._report(
        None,
        "random numbers may mix examples, as in mixup.",
        "Mix in the input pipeline, or feed those numbers.",
        causes,
      )
    if self._tolerance > _TOLERANCES[dtypes.float32]:
      return self._report(
        None,
        f"{unknown}, and rounding to 16 bits could hide a small error.",
        "Check the model in float32.",
        causes,
      )
    return None

  def _find_count_of_data(self) -> str:
    """Names `weight` or else the divisor, if it counts more than sizes."""
    if self._weight is None:
      return ""
    fed = {id(x) for x in self._sample.arrays}

    def list_sources(x: Tensor) -> Sequence[Tensor]:
      is_end = id(x) in fed or x.op.type in op_types.READS_ONLY_SHAPE
      return () if is_end else x.op.inputs

    if fed & set(map(id, traversal.walk([self._weight], list_sources, key=id))):
      return self._weight.op.name
    divisor = self._reading.divisor
    return divisor.op_name if divisor and divisor.counts_data else ""

  def _report(
    self,
    exact: Optional[bool],
    explanation: str,
    remedy: str = "",
    causes: Sequence[str] = (),
  ) -> Report:
    return Report(exact, self._errors, explanation, remedy, causes)


def _are_in_proportion(a: Sequence[float], b: Sequence[float]) -> bool:
  return np.allclose(np.multiply(a, sum(b)), np.multiply(b, sum(a)), 1e-3, 0)


def _is_steered_by_chance(op: Operation) -> bool:
  """Whether an op's indices or condition come from numbers that are frozen."""
  sources = [x.op for x in op.inputs if not x.dtype.is_floating]

  def list_sources(op: Operation) -> List[Operation]:
    is_shape = op.type in op_types.READS_ONLY_SHAPE
    return [] if is_shape else [x.op for x in op.inputs]

  return any(
    op_types.is_random_float(x.type) or "RandomUniformInt" in x.type
    for x in traversal.walk(sources, list_sources)
  )
