"""What `find_micro_batch_size` returns."""

from typing import List, Sequence

from ...compat.type_aliases import Operation
from . import categories, report, traces

# A purpose with this share of the peak is worth a remedy.
_NOTABLE = 0.1
_REMEDIES = {
  categories.SLOTS: "Use an optimizer with fewer slots, or train a part.",
  categories.SUMS: "Train a part of the variables, since each has a sum.",
  categories.INITIAL: (
    "Wrap the optimizer in an AccumulatingOptimizer or a RecomputingOptimizer, "
    "whose slots keep no initial value."
  ),
  categories.UPDATE: (
    "Wrap the optimizer in an AccumulatingOptimizer, which updates a few "
    "variables at a time, and clip in its `transform`."
  ),
}
_RECOMPUTE = "Recompute activations, with a RecomputingOptimizer."
_SHORTEN = "Use shorter examples, or compute in float16."
_CHUNK = "Never hold all the logits: use chunked_softmax_cross_entropy."
_SHRINK = (
  "The variables alone do not fit. Use a smaller model, or more devices."
)


class Plan:
  """Print it for the size, where the memory goes and, if none fits, remedies.

  Attributes:
    size: The largest micro-batch that fits; 0 if not even one example does.
    peak_bytes: A training step's peak at that size, or else with one example,
      in the worst order of its ops.
    usual_peak_bytes: The same in the order that the search saw.
  """

  def __init__(
    self,
    size: int,
    budget: int,
    peak: report.Peak,
    usual: int,
    probed: Sequence[Operation],
  ) -> None:
    self.size = size
    self.peak_bytes = peak.total
    self.usual_peak_bytes = usual
    room = report.readable(budget).strip()
    lines = [f"A micro-batch of {size} fits in {room}.", peak.table()]
    if not size:
      lines[0] = f"Not even one example fits in {room}."
      if peak.total <= budget:
        lines[0] += " The allocator's pool has no chunks for all its tensors."
      elif usual <= budget:
        lines[0] = (
          f"Not even one example is sure to fit in {room}. It takes "
          f"{report.readable(usual).strip()} in the order of ops that was "
          "traced, and more in the worst order."
        )
      remedies = _remedies(peak, budget, probed)
      lines += ["What would help:", *("- " + each for each in remedies)]
    self._text = "\n".join(lines)

  def __repr__(self) -> str:
    return self._text


def _remedies(
  peak: report.Peak, budget: int, probed: Sequence[Operation]
) -> List[str]:
  if dict(peak.by_purpose).get(categories.VARIABLES, 0) > budget:
    return [_SHRINK]
  notable = _NOTABLE * peak.total
  logits = sum(
    buffer.size
    for buffer in peak.held
    if any(_is_of_loss(step) for step in (buffer.maker, *buffer.readers))
  )
  recomputes = any(categories.RECOMPUTED.search(op.name) for op in probed)
  found = [_CHUNK] if logits >= notable else []
  sizes = dict(peak.by_purpose)
  if categories.SUMS in sizes:  # That is its remedy.
    sizes.pop(categories.UPDATE, None)
  for purpose, size in sizes.items():
    if size >= notable and purpose == categories.SAVED and not recomputes:
      found.append(_RECOMPUTE)
    elif size >= notable and purpose in _REMEDIES:
      found.append(_REMEDIES[purpose])
  activations = (categories.SAVED, categories.GRADIENTS, categories.OTHER)
  if (
    not found
    or sum(n for p, n in peak.by_purpose if p in activations) >= notable
  ):
    found.append(_SHORTEN)
  return found


def _is_of_loss(step: traces.Step) -> bool:
  is_softmax = step.type.endswith(
    ("SoftmaxCrossEntropyWithLogits", "LogSoftmax")
  )
  return is_softmax and "chunked_loss" not in step.name
