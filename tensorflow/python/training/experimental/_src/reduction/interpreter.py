"""Gives each tensor of a proved program a `terms.State`.

This module follows the states through branches, loops and their containers.
`arithmetic.py` has the rules for the other ops.
"""

import functools
from typing import Dict, Hashable, List, Mapping, Sequence

from tensorflow.python.framework import dtypes

from ..analysis import program, prover
from ..analysis.program import Node, Program, Value
from ..analysis.steps import Form
from ..compat.type_aliases import Tensor
from ..graph import name_scopes, op_types, traversal
from . import arithmetic, guard_rules, steps, terms
from .context import Context
from .numbering import Numbering
from .sizes import Sizes
from .terms import ABSENT, Finding, Findings, Kind, Role, State, Term

# States only lose detail from one round to the next, so few rounds are needed.
_MAX_ROUNDS = 12


class Interpreter:
  """One reading of a program, under one assumption about its batch.

  Attributes:
    proof: The program's proof.
    assumption: What the proof has taken for the batch.
    states: The state of each value.
    outer_values: For each input of a branch, and each that a loop leaves as it
      is, the value that is passed in.
    context: What the rules have recorded, such as the divisions by counts.
  """

  def __init__(
    self,
    proof: prover.Proof,
    assumption: steps.Assumption,
    inputs: Mapping[Value, State],
  ) -> None:
    self.proof, self.assumption = proof, assumption
    self.states = dict(inputs)
    self.outer_values: Dict[Value, Value] = {}
    numbering = Numbering(proof.facts, self.outer_values)
    sizes = Sizes(proof, self.states, numbering)
    self.context = Context(proof, assumption, sizes, numbering)
    self._containers: Dict[Hashable, State] = {}
    self._loop_depth = 0

  def run(self) -> List[State]:
    """Returns the states of the program's outputs."""
    whole = self.proof.program
    back_edges = [
      x.outputs[0] for x in whole.nodes if x.type in op_types.NEXT_ITERATION
    ]

    def read_carry() -> object:
      return list(map(self._find, back_edges)), dict(self._containers)

    for _ in range(_MAX_ROUNDS):
      carry = read_carry()
      outputs = self._run_body(whole, [])
      if carry == read_carry():
        break
    return outputs

  def _find(self, value: Value) -> State:
    if value in self.states:
      return self.states[value]
    if value.node is not None:
      return ABSENT  # It is the back edge of a v1 loop.
    is_scalar = value.tensor.shape.ndims == 0 and value.dtype != dtypes.resource
    return terms.SIMPLE if is_scalar else terms.FIXED

  def _run_body(self, body: Program, inputs: Sequence[State]) -> List[State]:
    self.states.update(zip(body.inputs, inputs))
    for node in body.nodes:
      if node.outputs:
        self.context.is_inside = (
          node.is_inside or body is not self.proof.program
        )
        self.states.update(zip(node.outputs, self._run_node(node)))
    return list(map(self._find, body.outputs))

  def _run_node(self, node: Node) -> List[State]:
    inputs = list(map(self._find, node.inputs))
    if node.marker or node.type == "IdentityN":
      return inputs
    step = self.proof.steps_by_node.get(node)
    is_trusted = bool(
      node.block
      or name_scopes.PER_MICRO_BATCH_PATTERN.search(node.name)
      or (step and step.form is Form.MAP)
    )
    self.context.is_trusted = is_trusted
    self.context.is_in_loop = bool(self._loop_depth or node.frames)
    if node.bodies and is_trusted:
      return self._pass_over(node, inputs)
    outputs = self._compute(node, inputs)
    if is_trusted or node.type in op_types.READS_ONLY_SHAPE:
      return outputs
    findings = steps.judge(self.proof, self.assumption, node, inputs)
    if findings is terms.NO_FINDINGS:
      return outputs
    return [x.add_findings(findings) if x.terms else x for x in outputs]

  def _compute(self, node: Node, inputs: List[State]) -> List[State]:
    op_type, count = node.type, len(node.outputs)
    if op_type in op_types.SWITCH:
      return self._switch(node, inputs)
    if op_type in op_types.MERGE:
      return [_join_all(inputs), terms.FIXED]
    if op_type in op_types.FORWARDS_FIRST_INPUT:
      return inputs[:1]
    if op_type in op_types.WHILE:
      return self._run_loop(node, inputs)
    if node.bodies:
      return self._run_branches(node, inputs)
    if op_types.uses_v1_container(op_type):
      return self._use_v1_container(node, inputs)
    if op_type in op_types.DESCRIBES_LIST:
      return [terms.FIXED] * count
    if op_types.uses_v2_container(op_type):
      items = [
        inputs[i] for i in op_types.find_stored_inputs(op_type, len(inputs))
      ]
      return [_join_all(items)] * count
    return arithmetic.compute(self.context, node, inputs)

  def _pass_over(self, node: Node, inputs: Sequence[State]) -> List[State]:
    """Takes a branch or a loop for linear in each input that has factors."""
    powers = {t.powers for x in inputs for t in x.terms if t.powers}
    kind = min(max(x.kind for x in inputs), Kind.ROWS)
    state = State(frozenset(Term(kind, x) for x in powers or [terms.NO_POWERS]))
    return [state.add_findings(*(x.findings for x in inputs))] * len(
      node.outputs
    )

  # Branches.

  def _judge_predicate(self, node: Node, predicate: State) -> Findings:
    """Returns the findings for every result that a predicate chooses."""
    is_in_loop = self._loop_depth or node.frames or node.type in op_types.WHILE
    is_unclear = predicate.has_data or predicate.role is Role.SIZES
    if is_unclear or (predicate.role is Role.EXTREME and not is_in_loop):
      unknown = Findings(unknown=Finding(node, steps.UNCLEAR_PATH))
      return terms.join_findings([predicate.findings, unknown])
    if predicate.source and not _is_in_dynamic_rnn(predicate.source):
      unknown = Findings(
        unknown=Finding(predicate.source, steps.LONGEST_LENGTH)
      )
      return terms.join_findings([predicate.findings, unknown])
    return predicate.findings

  def _switch(self, node: Node, inputs: Sequence[State]) -> List[State]:
    data, predicate = inputs
    truth = guard_rules.find_usual_truth(predicate)
    findings = self._judge_predicate(node, predicate)
    data = data.add_findings(findings) if data.terms else data
    if truth is None or node.inputs[0] is node.inputs[1]:
      return [data, data]
    if (
      steps.is_backward(node)
      and data.terms
      and node.outputs[0].dtype.is_floating
    ):
      self.context.has_fallback |= _reaches_merge(
        node.outputs[not truth].tensor
      )
    return [ABSENT, data] if truth else [data, ABSENT]

  def _run_branches(self, node: Node, inputs: List[State]) -> List[State]:
    first = program.count_selectors(node)
    truth = guard_rules.find_usual_truth(inputs[0]) if first else None
    is_gradient = all("_grad" in name for name in node.function_names)
    results = []
    for i, body in enumerate(node.bodies):
      self.outer_values.update(zip(body.inputs, node.inputs[first:]))
      arguments = [
        x.branches[i]
        if is_gradient and len(x.branches) == len(node.bodies)
        else x
        for x in inputs[first:]
      ]
      is_taken = truth is None or truth == (i == 0)
      if is_taken:
        results.append(self._run_body(body, arguments))
      else:
        results.append([ABSENT] * len(node.outputs))
        self.context.has_fallback |= is_gradient and not all(
          map(_is_zero, body.outputs)
        )
    findings = (
      self._judge_predicate(node, inputs[0]) if first else terms.NO_FINDINGS
    )
    outputs = []
    for value, each in zip(node.outputs, zip(*results)):
      joined = _join_all(each).add_findings(findings)
      if value.dtype == dtypes.variant and first:
        joined = joined._replace(branches=each)
      outputs.append(joined)
    return outputs

  # Loops.

  def _run_loop(self, node: Node, inputs: List[State]) -> List[State]:
    condition, body = node.bodies
    self.outer_values.update(
      (body.inputs[i], node.inputs[i]) for i in body.invariants
    )
    carry = inputs
    self._loop_depth += 1
    for _ in range(_MAX_ROUNDS):
      joined = list(map(terms.join, carry, self._run_body(body, carry)))
      if joined == carry:
        break
      carry = joined
    (predicate,) = self._run_body(condition, carry)
    self._loop_depth -= 1
    findings = self._judge_predicate(node, predicate)
    return [x.add_findings(findings) for x in carry]

  def _use_v1_container(self, node: Node, inputs: List[State]) -> List[State]:
    """Keeps one state for all items. A TensorArray's flow gets `ABSENT`."""
    count, key = len(node.outputs), inputs[0].container
    if node.type in op_types.MAKES_V1_CONTAINER:
      is_gradient = "source" in node.attrs
      key = (key, node.attrs["source"].s) if is_gradient else node
      return [ABSENT._replace(container=key), ABSENT][:count]
    items = self._containers.get(key, ABSENT)
    stored = op_types.find_stored_inputs(node.type, len(inputs))
    if not stored:
      is_size = "Size" in node.type
      return [terms.FIXED if is_size else items, terms.FIXED][:count]
    findings = steps.judge(self.proof, self.assumption, node, inputs)
    item = inputs[stored[0]].add_findings(findings)
    # The last round's state of a stack replaces that of the earlier rounds.
    is_stack = node.type.startswith("Stack")
    self._containers[key] = item if is_stack else terms.join(items, item)
    return [item if is_stack else ABSENT]


def _is_in_dynamic_rnn(extreme: Node) -> bool:
  """Whether a maximum bounds `dynamic_rnn`'s loop, which masks each step."""
  source = extreme.inputs[0].node
  return source is not None and "CheckSeqLen" in source.name


def _is_zero(value: Value) -> bool:
  """Whether a branch's result is a gradient that the branch does not have."""
  node = program.skip_copies(value).node
  return not value.dtype.is_floating or (
    node is not None and node.type in op_types.MAKES_ZEROS
  )


def _reaches_merge(tensor: Tensor) -> bool:
  """Whether a v1 branch hands on a value that is computed from a tensor."""

  def list_results(x: Tensor) -> List[Tensor]:
    if x.op.type in op_types.MERGE:
      return []
    readers = [
      op for op in x.consumers() if op.type not in op_types.READS_ONLY_SHAPE
    ]
    return [y for op in readers for y in op.outputs]

  results = traversal.walk([tensor], list_results, key=id)
  return any(x.op.type in op_types.MERGE for x in results)


def _join_all(states: Sequence[State]) -> State:
  return functools.reduce(terms.join, states, ABSENT)
