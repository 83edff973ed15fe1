"""Searches for the axis on which each input has its examples.

Usually that is the first. But an input may be time-major, or have no examples
at all, as a table of class weights does. So if the first assumption does not
give a proof, others are tried. An op mixes examples only if it does so under
every assumption that fits the graph.
"""

import copy
import math
from typing import (
  Callable,
  Dict,
  Iterator,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Tuple,
)

from ..analysis import dims, prover
from ..analysis.dims import Dim, Symbol
from ..analysis.facts import Batch, Layout
from ..analysis.program import Node, Value
from ..graph import op_types, traversal
from . import steps, terms
from .interpreter import Interpreter
from .subgraph import Subgraph
from .terms import Count, Factor, Finding, Findings, Kind, State

# For each input that is no scalar, the axis of its examples, or None.
Axes = Dict[Value, Optional[int]]

# The search tries this many assumptions at least and at most. Between the two,
# it ends once it has read this many ops.
_MIN_TRIES, _MAX_TRIES, _MAX_OPS = 4, 32, 50_000
_ASSUMED_SIZE = 64


class Attempt(NamedTuple):
  """The result of one assumption.

  Attributes:
    axes: The assumption.
    interpreter: The reading of the program.
    outputs: The states of the gradients.
  """

  axes: Axes
  interpreter: Interpreter
  outputs: List[State]


class Score(NamedTuple):
  """How well an assumption fits.

  Attributes:
    findings: The findings about the gradients.
    fits: Whether the gradients have a form that a window takes.
  """

  findings: Findings
  fits: bool


def interpret(subgraph: Subgraph, axes: Axes) -> Attempt:
  """Proves and reads the gradients, for examples along these axes."""
  cut = {x: axis for x, axis in axes.items() if axis is not None}
  first, size = next(iter(cut)), _find_static_size(axes)
  batch = Batch(
    dims.of_symbol(Symbol(first, cut[first])) if size is None else Dim(size)
  )
  program = copy.copy(subgraph.program)
  program.inputs = list(cut)
  layouts = {
    x: Layout(batch, a) for x, a in cut.items() if x.tensor.shape.ndims
  }
  options = prover.Options(is_for_splitting=False, scalars=subgraph.scalars)
  proof = prover.prove(program, layouts, {"": batch}, options)
  shared = [x for x in axes if x not in cut]
  is_doubtful = any(_read_size(x, 0) is None for x in shared)
  inputs = {
    x: terms.of_kind(Kind.ROWS if x in cut else Kind.SHARED)
    if x in axes
    else terms.SIMPLE._replace(as_count=Count(x, Factor(terms.FED, x)))
    for x in subgraph.inputs
  }
  for node in program.nodes:
    for value in node.inputs:
      if value in cut and value not in layouts:
        finding = Finding(node, f"reads `{value.tensor.name}`, of unknown rank")
        inputs[value] = inputs[value].add_findings(Findings(unknown=finding))
  assumption = steps.Assumption(batch, is_doubtful)
  interpreter = Interpreter(proof, assumption, inputs)
  return Attempt(axes, interpreter, interpreter.run())


def search(
  subgraph: Subgraph, score: Callable[[Attempt], Score], is_batch_major: bool
) -> Optional[Attempt]:
  """Returns the attempt that fits best, or None if there is no batch.

  Args:
    subgraph: The gradients' computation.
    score: Judges an attempt.
    is_batch_major: Whether to keep the first assumption that the shapes allow.
  """
  inputs = [x for x in subgraph.inputs if x not in subgraph.scalars]
  num_tries = _MAX_OPS // (len(subgraph.program.nodes) + 1)
  num_tries = max(_MIN_TRIES, min(num_tries, _MAX_TRIES))
  pending = list(_list_first_assumptions(inputs))
  tried: List[Axes] = []
  best: Optional[Attempt] = None
  best_findings = terms.NO_FINDINGS
  while pending and len(tried) < num_tries:
    axes = pending.pop(0)
    if axes in tried or all(x is None for x in axes.values()):
      continue
    tried.append(axes)
    attempt = interpret(subgraph, axes)
    findings, fits = score(attempt)
    if not findings.misread:
      if is_batch_major or (fits and _settles(findings, len(tried) == 1)):
        return attempt
      if best is None or _explains_more(findings, best_findings):
        best, best_findings = attempt, findings
    first = terms.first_finding(*findings)
    if first is not None and (best is attempt or best is None):
      pending = pending + list(_list_changes(axes, first.node))
  return best


def _settles(findings: Findings, is_usual: bool) -> bool:
  """Whether an assumption leaves no doubt that other axes could remove."""
  if findings.unknown is None or findings.unknown.reason == steps.NO_RULE:
    return True
  reasons = steps.UNPROVED, steps.OTHER_SIZE
  return is_usual and findings.unknown.reason not in reasons


def _explains_more(new: Findings, old: Findings) -> bool:
  """The longer an assumption explains the forward pass, the likelier it is.

  But a doubt about the examples' axis does not outweigh a proof of mixing.
  """
  new_first, old_first = terms.first_finding(*new), terms.first_finding(*old)
  if old_first is None or new_first is None:
    return old_first is not None and old_first is not old.mixing
  is_other_doubt = new_first.reason in (steps.NO_RULE, steps.UNCLEAR_PATH)
  if old_first is old.mixing and not (new.mixing or is_other_doubt):
    return False
  return new_first.node.position > old_first.node.position


def describe_surprise(axes: Axes) -> str:
  """Describes an assumption that an input's shape does not suggest, if any."""
  for value, axis in axes.items():
    if axis:
      return f"`{value.tensor.name}` has its examples on axis {axis}"
    if axis is None and _read_size(value, 0) is None:
      return f"`{value.tensor.name}` has no axis of examples"
  return ""


def _list_first_assumptions(inputs: Sequence[Value]) -> Iterator[Axes]:
  """Yields the first axes for each size, and then the second axes."""
  by_size = sorted(inputs, key=_estimate_items, reverse=True)
  for value in by_size:
    size = _read_size(value, 0)
    yield {x: 0 if _read_size(x, 0) in (size, None) else None for x in inputs}
  ranked = [x for x in by_size if (x.tensor.shape.ndims or 0) > 1]
  if ranked and _read_size(ranked[0], 1) != 1:
    size = _read_size(ranked[0], 1)
    yield {x: _find_axis(x, size, [1, 0]) for x in inputs}


def _list_changes(axes: Axes, node: Node) -> Iterator[Axes]:
  """Yields the assumptions that differ in one of the inputs behind an op."""

  def list_sources(value: Value) -> List[Value]:
    return value.node.inputs if value.node else []

  behind = set(traversal.walk(node.inputs, list_sources))
  for value in [x for x in axes if x in behind] or axes:
    for axis in range(value.tensor.shape.ndims or 0):
      size = _read_size(value, axis)
      if axis != axes[value] and size != 1:
        others = {
          x: None if old is None else _find_axis(x, size, [old, 1, 0])
          for x, old in axes.items()
        }
        yield {**(axes if size is None else others), value: axis}
    # An iterator gives all its tensors a row for each example.
    is_fed = not op_types.starts_batch(value.tensor.op.type)
    if is_fed and _read_size(value, 0) is None:
      yield {**axes, value: None}


def _find_axis(
  value: Value, size: Optional[int], candidates: Sequence[int]
) -> Optional[int]:
  """Returns the first of some axes that may have this size."""
  rank = value.tensor.shape.ndims or 1
  fitting = (
    x for x in candidates if x < rank and _read_size(value, x) in (size, None)
  )
  return next(fitting, None)


def _find_static_size(axes: Axes) -> Optional[int]:
  sizes = (_read_size(x, axis) for x, axis in axes.items() if axis is not None)
  return next(filter(None, sizes), None)


def _read_size(value: Value, axis: int) -> Optional[int]:
  shape = value.tensor.shape
  return None if shape.ndims is None else shape.as_list()[axis]


def _estimate_items(value: Value) -> Tuple[bool, float]:
  shape = value.tensor.shape
  sizes = [None] if shape.ndims is None else shape.as_list()
  logarithm = sum(math.log(x or _ASSUMED_SIZE) for x in sizes)
  return sizes[0] is None and len(sizes) > 1, logarithm
