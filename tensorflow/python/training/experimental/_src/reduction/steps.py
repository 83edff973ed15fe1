"""Turns the prover's result for one op into a window's findings.

The prover asks whether an op can be cut into micro-batches, with the whole
batch at hand for the others. A window never has the whole batch. So it must
tell an op that is proved to mix examples from one that is merely not proved.
"""

from typing import NamedTuple, Optional, Sequence

from ..analysis import facts, prover
from ..analysis.facts import Fact, Origin
from ..analysis.program import Node
from ..analysis.steps import Form, Step
from ..graph import name_scopes, op_types
from .terms import NO_FINDINGS, Finding, Findings, Kind, Role, State

NO_RULE = "has no rule"
UNPROVED = "is not proved to keep the examples apart"
UNCLEAR_PATH = "takes a path that may depend on the batch as a whole"
LONGEST_LENGTH = (
  "finds the batch's longest length, so that padding counts unless it is masked"
)
OTHER_SIZE = "has a term from an input of another size than the batch"


class Assumption(NamedTuple):
  """What a proof has taken for the batch.

  Attributes:
    batch: The batch.
    is_doubtful: Whether an input that is taken to have no axis of examples
      could have one, by its shape.
  """

  batch: facts.Batch
  is_doubtful: bool

  @property
  def static_size(self) -> Optional[int]:
    return self.batch.size.factor if self.batch.is_static else None


def is_backward(node: Node) -> bool:
  return bool(name_scopes.BACKWARD_PATTERN.search(node.name))


def judge(
  proof: prover.Proof,
  assumption: Assumption,
  node: Node,
  inputs: Sequence[State],
) -> Findings:
  """Returns the findings about how an op treats the axis of the examples."""
  step = proof.steps_by_node.get(node)
  if step is None or step.form not in (Form.COPY, Form.VERBATIM):
    return NO_FINDINGS
  known = [proof.facts.get(x, Fact()) for x in node.inputs]
  rows = [
    i
    for i, (fact, state) in enumerate(zip(known, inputs))
    if fact.layout and state.kind is Kind.ROWS and Origin.BATCH in fact.origin
  ]
  if step.failure and (rows or step.failure.node is not node):
    return _judge_failure(assumption, step, known, inputs, step.failure)
  if not rows:
    return NO_FINDINGS
  if any(_is_taken_otherwise(proof, step, i) for i in rows):
    mixes = facts.Mixes("combines each example with others")
    return _judge_failure(assumption, step, known, inputs, mixes)
  if any(x.findings.unknown for x in inputs):
    return NO_FINDINGS  # The layouts may be guesses.
  for i, state in enumerate(inputs):
    if step.layouts[i] and i not in rows:
      findings = _judge_lined_up(assumption, step, i, known[i], state)
      if findings is not NO_FINDINGS:
        return findings
  return NO_FINDINGS


def _is_taken_otherwise(proof: prover.Proof, step: Step, index: int) -> bool:
  """Whether an op uses per-example data whole, or along another axis."""
  node = step.node
  fact, taken = proof.facts[node.inputs[index]], step.layouts[index]
  assert fact.layout
  if fact.layout.matches(taken) or fact.guess is not None:
    return False
  if taken is not None:
    # Each use of one mask selects rows of its own.
    is_selected = taken.batch.parent and fact.layout.batch.parent
    return not (is_selected and taken.axis == fact.layout.axis)
  if node.type in op_types.RUNS_WHOLE_ROW_BY_ROW:
    return proof.facts[node.outputs[0]].layout is None
  is_table = index == 0 and node.type in op_types.GATHERS
  return not (is_table and proof.facts[node.inputs[1]].pointer)


def _judge_failure(
  assumption: Assumption,
  step: Step,
  known: Sequence[Fact],
  inputs: Sequence[State],
  failure: facts.Unproved,
) -> Findings:
  node, size = step.node, assumption.static_size
  if isinstance(failure, facts.NoRule):
    return Findings(unknown=Finding(node, NO_RULE))
  if node.type in op_types.COLLECTS_ROWS:
    return NO_FINDINGS  # Its result is `Kind.SCATTERED`.
  if size == 1 and is_backward(node):
    # The gradient of a broadcast sums over every axis of size 1.
    return NO_FINDINGS
  is_mixing = type(failure) is facts.Mixes
  if is_mixing and op_types.slides_window(node.type):
    return Findings(misread=Finding(node, str(failure)))
  batches = {x.layout.batch for x in known if x.layout}
  may_be_guess = any(x.findings.unknown for x in inputs) and (
    size is not None or is_backward(node)
  )
  has_guess = size is not None and any(
    fact.layout and not state.has_data for fact, state in zip(known, inputs)
  )
  if (
    not is_mixing
    or may_be_guess
    or has_guess
    or len(batches) > 1
    or node.bodies
    or op_types.may_only_move_rows(node.type)
    or (size == 1 and node.type == "StridedSlice")
  ):
    return Findings(unknown=Finding(node, UNPROVED))
  return Findings(mixing=Finding(node, str(failure)))


def _judge_lined_up(
  assumption: Assumption, step: Step, index: int, fact: Fact, state: State
) -> Findings:
  """Judges an input without data, of which each example gets its own part."""
  node = step.node
  if node.bodies or node.type in op_types.V1_CONTROL_FLOW:
    return NO_FINDINGS
  is_own_axis = fact.layout and fact.layout.matches(step.layouts[index])
  if (
    state.role is Role.POSITIONS
    and is_own_axis
    and index not in step.index_arguments
  ):
    if op_types.may_only_move_rows(node.type):
      return Findings(unknown=Finding(node, UNPROVED))
    if any(not x.dtype.is_integer for x in node.outputs):
      reason = "uses each example's position in the batch"
      return Findings(mixing=Finding(node, reason))
  if Origin.BATCH in fact.origin and state.has_data:
    return NO_FINDINGS
  is_random = fact.layout and Origin.CHANCE in fact.origin
  may_differ = not (fact.is_uniform or fact.is_zero or is_random)
  if (state.kind is Kind.SHARED and fact.layout is None) or (
    assumption.is_doubtful and may_differ and not node.is_inside
  ):
    return Findings(misread=Finding(node, "has a row for each example"))
  return NO_FINDINGS
