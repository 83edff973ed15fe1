"""Explains the result of `find_micro_batch_size`, and suggests remedies."""

from typing import List, Sequence

from ...compat.type_aliases import Operation, Variable
from ...graph import op_types, placement
from . import categories, report, search, timeline

# A category with this share of the peak is worth a remedy.
_NOTABLE_SHARE = 0.1
_REMEDIES = {
  categories.ACTIVATIONS: "Recompute activations, with a RecomputingOptimizer.",
  categories.SLOTS: "Use an optimizer with fewer slots, or train a part.",
  categories.GRADIENT_SUMS: (
    "Train a part of the variables, since each has a sum."
  ),
  categories.INITIAL_VALUES: (
    "Wrap the optimizer in an AccumulatingOptimizer or a RecomputingOptimizer, "
    "whose slots keep no initial value."
  ),
  categories.UPDATE: (
    "Wrap the optimizer in an AccumulatingOptimizer, which updates a few "
    "variables at a time, and clip in its `transform`."
  ),
}
# On an accelerator, these come before the others.
_OFFLOADS = {
  categories.SLOTS: (
    'Keep the slots on the host: pass an AccumulatingOptimizer offload="slots".'
  ),
  categories.GRADIENT_SUMS: 'Keep the sums there too: pass offload="all".',
}
_SHORTEN_EXAMPLES = "Use shorter examples, or compute in float16."
_CHUNK_LOGITS = "Never hold all the logits: use chunked_softmax_cross_entropy."
_SHRINK_MODEL = (
  "The variables alone do not fit. Use a smaller model, or more devices."
)
_GROWS_WITH_EXAMPLES = (
  categories.ACTIVATIONS,
  categories.GRADIENTS,
  categories.OTHER,
)


class Plan:
  """The result of `find_micro_batch_size`.

  Printing it shows the size, a breakdown of the memory and, if nothing fits,
  what would help.

  Attributes:
    size: The largest micro-batch that fits; 0 if not even one example does.
    peak_bytes: The worst-case peak of a training step at that size, or at size
      1 if nothing fits.
    usual_peak_bytes: The peak in the order of ops that was observed.
  """

  def __init__(
    self,
    result: search.Result,
    budget: int,
    trained_variables: Sequence[Variable],
    probed_ops: Sequence[Operation],
  ) -> None:
    self.size = result.size
    self.peak_bytes = result.peak.total_bytes
    usual_peak = search.find_recorded_peak(result.buffers)
    self.usual_peak_bytes = usual_peak.total_bytes
    categorizer = categories.Categorizer(result.buffers, trained_variables)
    lines = [
      self._make_headline(budget),
      report.format_table(result.peak, categorizer),
    ]
    if not self.size:
      remedies = _suggest_remedies(result.peak, categorizer, budget, probed_ops)
      lines += ["What would help:", *("- " + remedy for remedy in remedies)]
    self._text = "\n".join(lines)

  def __repr__(self) -> str:
    return self._text

  def _make_headline(self, budget: int) -> str:
    budget_text = report.format_bytes(budget).strip()
    if self.size:
      return f"A micro-batch of {self.size} fits in {budget_text}."
    if self.peak_bytes <= budget:
      return (
        f"Not even one example fits in {budget_text}. The allocator's pool has "
        "no chunks for all its tensors."
      )
    if self.usual_peak_bytes <= budget:
      return (
        f"Not even one example is sure to fit in {budget_text}. It takes "
        f"{report.format_bytes(self.usual_peak_bytes).strip()} in the order of "
        "ops that was traced, and more in the worst order."
      )
    return f"Not even one example fits in {budget_text}."


def _suggest_remedies(
  peak: timeline.Peak,
  categorizer: categories.Categorizer,
  budget: int,
  probed_ops: Sequence[Operation],
) -> List[str]:
  by_category = dict(report.sum_by_category(peak, categorizer))
  if by_category.get(categories.VARIABLES, 0) > budget:
    return [_SHRINK_MODEL]
  already_applied = set()
  if categories.GRADIENT_SUMS in by_category:
    already_applied.add(categories.UPDATE)
  if any(categories.is_recomputed(op.name) for op in probed_ops):
    already_applied.add(categories.ACTIVATIONS)

  notable_bytes = _NOTABLE_SHARE * peak.total_bytes
  remedies = []
  if sum(x.size for x in peak.buffers if _holds_logits(x)) >= notable_bytes:
    remedies.append(_CHUNK_LOGITS)
  if not all(placement.is_host(x.device) for x in peak.buffers):
    remedies += [
      remedy
      for category, remedy in _OFFLOADS.items()
      if by_category.get(category, 0) >= notable_bytes
    ]
  for category, size in by_category.items():
    has_remedy = category in _REMEDIES and category not in already_applied
    if has_remedy and size >= notable_bytes:
      remedies.append(_REMEDIES[category])
  example_bytes = sum(by_category.get(x, 0) for x in _GROWS_WITH_EXAMPLES)
  if not remedies or example_bytes >= notable_bytes:
    remedies.append(_SHORTEN_EXAMPLES)
  return remedies


def _holds_logits(buffer: timeline.Buffer) -> bool:
  """Whether a softmax loss that is not chunked makes or reads the buffer."""
  return any(
    op_types.is_softmax_loss(user.type) and "chunked_loss" not in user.name
    for user in (buffer.producer, *buffer.readers)
  )
