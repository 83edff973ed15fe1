"""Tells whether some gradients accumulate exactly, and with which weight.

1. `subgraph.py` finds the gradients' ops and inputs.
2. `axes.py` chooses the inputs' axes of examples, and has the prover show which
   ops keep the examples apart.
3. `interpreter.py` follows each sum and count over the batch to the gradients.
4. This module compares the gradients' terms with the form of a mean.
5. `divisors.py` builds the mean's divisor.

The backward pass is read, and not the loss. So it does not matter who has
differentiated it, and a clip or a custom gradient is seen like any other op.
"""

import enum
from typing import Collection, List, NamedTuple, Optional, Sequence, Set

from ..analysis.facts import Batch, Fact
from ..analysis.program import Node
from ..compat.type_aliases import Gradient, Operation, Tensor
from ..gradients import gradient_ops, postprocessing
from ..graph import op_types
from . import axes, constants, steps, terms
from .context import TAKES_EXTREME
from .divisors import Divisor
from .subgraph import Subgraph
from .terms import Division, Finding, Findings, Kind, Powers, Term

_SCALES_PENALTY = "scales a penalty on the weights by a count of the batch"
_TESTS_TOTAL = "tests a sum over the whole batch that is not the loss's divisor"


class Form(enum.Enum):
  """How the gradients reduce over the batch."""

  # All inputs are scalars, and the loss reduces nothing.
  ONE_EXAMPLE = enum.auto()
  # No input is seen to have an axis of examples.
  NO_BATCH = enum.auto()
  SUM = enum.auto()
  # A mean with a constant divisor, as a static batch size gives.
  STATIC_MEAN = enum.auto()
  MEAN = enum.auto()
  # They are of none of these forms.
  OTHER = enum.auto()


class Cause(enum.Enum):
  """Why gradients cannot be accumulated exactly."""

  MIXING = enum.auto()
  TEST_OF_SUM = enum.auto()
  CLIPPING = enum.auto()
  DIVISORS = enum.auto()


class Reading(NamedTuple):
  """What the graph shows about some gradients.

  Attributes:
    form: How they reduce.
    operations: The ops that compute them.
    cause: For `Form.OTHER`, the kind of the cause.
    description: For `Form.OTHER` the cause, and for `Form.SUM` the summing op,
      as a clause with no capital letter or full stop.
    op_names: The names of the ops in that description.
    unknown: The first op that could not be proved either way, if any.
    divisor: For `Form.MEAN`, the divisor.
    constant: For `Form.STATIC_MEAN`, the divisor.
    is_divided: For `Form.SUM`, whether a constant or a fed number divides it.
    static_size: The batch's size, if it is static.
    has_penalty: Whether a term of a gradient does not depend on the examples.
    surprise: What was assumed of an input that seems to have examples on its
      first axis, but is not taken to. It is a clause too.
  """

  form: Form
  operations: Set[Operation]
  cause: Optional[Cause] = None
  description: str = ""
  op_names: Sequence[str] = ()
  unknown: Optional[Finding] = None
  divisor: Optional[Divisor] = None
  constant: Optional[int] = None
  is_divided: bool = False
  static_size: Optional[int] = None
  has_penalty: bool = False
  surprise: str = ""


def read(
  gradients: Sequence[Gradient],
  may_be_sum: bool,
  known_sizes: Collection[int] = (),
  is_batch_major: bool = False,
  batch: Optional[Sequence[Tensor]] = None,
  other_feeds: Sequence[Tensor] = (),
) -> Reading:
  """Reads the graph of some gradients.

  Args:
    gradients: Gradients that are tensors of a graph, or have such values.
    may_be_sum: Whether the user expects that they may be sums.
    known_sizes: The static batch sizes of earlier traces of the same step. A
      short last batch may be divided by the usual size.
    is_batch_major: Whether an input with examples has them on its first axis.
    batch: The tensors that have examples on their first axis, if known.
    other_feeds: With `batch`, the other tensors that are fed.
  """
  values = list(map(gradient_ops.values, gradients))
  subgraph = Subgraph(values, None if batch is None else [*batch, *other_feeds])
  is_sparse = list(map(gradient_ops.is_sparse, gradients))

  def classify(attempt: axes.Attempt) -> "_Classifier":
    return _Classifier(subgraph, attempt, is_sparse, known_sizes)

  def score(attempt: axes.Attempt) -> axes.Score:
    classifier = classify(attempt)
    form = classifier.read().form
    fits = form is not Form.OTHER and (may_be_sum or form is not Form.SUM)
    return axes.Score(classifier.findings, fits)

  attempt = None
  if batch is not None:
    ids = set(map(id, batch))
    chosen: axes.Axes = {
      x: 0 if id(x.tensor) in ids else None
      for x in subgraph.inputs
      if x not in subgraph.scalars
    }
    if 0 in chosen.values():
      attempt = axes.interpret(subgraph, chosen)
  elif _has_backward_pass(subgraph):
    attempt = axes.search(subgraph, score, is_batch_major)
  reading = Reading(Form.NO_BATCH, subgraph.operations)
  if attempt is not None:
    reading = classify(attempt).read()
  elif _has_backward_pass(subgraph) and not any(
    x.bodies or x.type in op_types.BROADCASTS for x in subgraph.program.nodes
  ):
    reading = reading._replace(form=Form.ONE_EXAMPLE)
  return _check_postprocessing(reading, gradients)


def _has_backward_pass(subgraph: Subgraph) -> bool:
  """False for gradients that are fed, or are arguments of a function."""
  return any(
    steps.is_backward(x) or x.reads or x.bodies or x.type in op_types.BROADCASTS
    for x in subgraph.program.nodes
  )


def _check_postprocessing(
  reading: Reading, gradients: Sequence[Gradient]
) -> Reading:
  """Finds noise and clips by the ops' names, since the terms may hide them."""
  is_proved = reading.form in (Form.MEAN, Form.STATIC_MEAN, Form.SUM) and not (
    reading.unknown or reading.static_size == 1
  )
  later_ops = postprocessing.ops_after_backward_pass(gradients)
  culprit = None if is_proved else postprocessing.find_nonlinear_op(later_ops)
  reason = (
    "clips each micro-batch's gradient, or changes it in another way that "
    "is not linear"
  )
  if culprit is None:
    culprit = postprocessing.find_noise(later_ops)
    reason = (
      "adds noise to each micro-batch's gradient, which a mean would weaken"
    )
  if culprit is None:
    return reading
  if reading.cause and not any(op.name in reading.op_names for op in later_ops):
    return reading  # The loss has a fault of its own, which comes first.
  return reading._replace(
    form=Form.OTHER,
    cause=Cause.CLIPPING,
    description=f"the op `{culprit.name}` ({culprit.type}) {reason}",
    op_names=[culprit.name],
  )


class _Classifier:
  """Compares the terms of one attempt with the form of a mean.

  Attributes:
    findings: The findings about all the gradients.
  """

  def __init__(
    self,
    subgraph: Subgraph,
    attempt: axes.Attempt,
    is_sparse: Sequence[bool],
    known_sizes: Collection[int],
  ) -> None:
    self._subgraph, self._attempt = subgraph, attempt
    self._interpreter = attempt.interpreter
    self._size = attempt.interpreter.assumption.static_size
    self._sizes = [*filter(None, [self._size]), *known_sizes]
    self._terms = {t for x in attempt.outputs for t in x.terms}
    self.findings = terms.join_findings(
      [
        *(x.findings for x in attempt.outputs),
        *map(self._judge_output, range(len(is_sparse)), is_sparse),
      ]
    )

  def _judge_output(self, index: int, is_sparse: bool) -> Findings:
    value, state = (
      self._subgraph.program.outputs[index],
      self._attempt.outputs[index],
    )
    fact = self._interpreter.proof.facts.get(value, Fact())
    node = value.node or self._subgraph.program.nodes[0]
    if fact.layout and fact.guess is None and state.kind is Kind.ROWS:
      if not is_sparse and self._size != 1:
        return Findings(misread=Finding(node, "gives a weight examples"))
    if state.role is terms.Role.EXTREME and state.source:
      return Findings(mixing=Finding(state.source, TAKES_EXTREME))
    if any(x.kind is Kind.SHARED for x in state.terms):
      finding = Finding(node, steps.OTHER_SIZE)
      if self._interpreter.assumption.is_doubtful:
        return Findings(misread=finding)
      return Findings(unknown=finding)
    return terms.NO_FINDINGS

  def read(self) -> Reading:
    reading = Reading(
      Form.OTHER,
      self._subgraph.operations,
      unknown=self.findings.unknown,
      static_size=self._size,
      has_penalty=any(x.kind < Kind.ROWS for x in self._terms),
      surprise=axes.describe_surprise(self._attempt.axes),
    )
    if self.findings.mixing:
      return _fail(reading, Cause.MIXING, self.findings.mixing)
    data = {x for x in self._terms if x.kind >= Kind.ROWS}
    for term in self._terms:
      failure = self._check_powers(term)
      if failure:
        return _fail(reading, Cause.MIXING, failure)
    if not data:
      return reading._replace(form=Form.NO_BATCH)
    divisors = {x.batch_powers for x in data}
    guard = self._find_false_guard(divisors)
    if guard is not None:
      return _fail(
        reading, Cause.TEST_OF_SUM, Finding(guard.node, _TESTS_TOTAL)
      )
    if divisors == {terms.NO_POWERS}:
      return self._read_constants(reading, [x.powers for x in data])
    divisions = [self._list_divisions(x) for x in divisors if x]
    if len(divisors) > 1:
      return self._fail_divisors(reading, [x[0] for x in divisions])
    return self._read_mean(reading, divisions[0])

  def _find_false_guard(self, divisors: Set[Powers]) -> Optional[terms.Guard]:
    """Finds a test of a count that may be 0 although the weight is not."""
    context = self._interpreter.context
    number = context.numbering.number_nonzeros
    divided = {number(x.key) for powers in divisors for x, _ in powers}
    for guard in context.guards.values():
      key = context.find_factor(guard.compared).key
      if not (isinstance(key, Batch) or number(key) in divided):
        return guard
    return None

  def _check_powers(self, term: Term) -> Optional[Finding]:
    """Returns a finding unless a term has at most one count, as a divisor."""
    powers = term.batch_powers
    if term.kind < Kind.ROWS and constants.is_over_size(
      term.powers, self._size
    ):
      return Finding(self._subgraph.program.nodes[-1], _SCALES_PENALTY)
    if not powers or (
      term.kind >= Kind.ROWS and [exponent for _, exponent in powers] == [-1]
    ):
      return None
    divisions = self._list_divisions(powers)
    nodes = [x.node for x in divisions] or self._subgraph.program.nodes[-1:]
    if term.kind < Kind.ROWS:
      reason = _SCALES_PENALTY
    else:
      reason = "is part of a product of several sums or counts over the batch"
    return Finding(nodes[0], reason)

  def _list_divisions(self, powers: Powers) -> List[Division]:
    recorded = self._interpreter.context.divisions
    found = [
      x for factor, _ in powers for x in recorded.get(factor, {}).values()
    ]
    return sorted(found, key=lambda x: x.node.position)

  def _read_mean(self, reading: Reading, divisions: List[Division]) -> Reading:
    in_loop = next((x for x in divisions if x.divisor.is_in_loop), None)
    if in_loop is not None:
      reason = "divides by another count in each iteration of a loop"
      return _fail(reading, Cause.DIVISORS, Finding(in_loop.node, reason))
    # A mean over examples and one over all positions differ by the length.
    by_rank = {
      len(x.divisor.size.symbols): x for x in divisions if x.divisor.size
    }
    if len(by_rank) > 1:
      return self._fail_divisors(reading, list(by_rank.values()))
    divisor = Divisor(self._subgraph, self._interpreter, divisions)
    return reading._replace(form=Form.MEAN, divisor=divisor)

  def _fail_divisors(
    self, reading: Reading, divisions: Sequence[Division]
  ) -> Reading:
    nodes = sorted((x.node for x in divisions), key=lambda x: x.position)[:2]
    if len(nodes) > 1:
      reason = f"and {terms.describe(nodes[1])} divide by different counts"
    else:
      reason = (
        "divides one part of the loss by a count, and another part is a sum or "
        "is divided by a constant"
      )
    reading = _fail(reading, Cause.DIVISORS, Finding(nodes[0], reason))
    return reading._replace(op_names=list(map(terms.find_name, nodes)))

  def _read_constants(self, reading: Reading, each: List[Powers]) -> Reading:
    """Reads terms that no size or sum of the batch divides."""
    counts = [constants.find_constant_count(x, self._sizes) or 0 for x in each]
    if all(counts):
      return reading._replace(form=Form.STATIC_MEAN, constant=min(counts))
    common = frozenset.intersection(*each)
    fed = frozenset(x for x in common if x[0].kind == terms.FED and x[1] < 0)
    divisions = self._list_divisions(fed)
    # A float may be a temperature, and not a count.
    if len(fed) == 1 and divisions[0].divisor.value.dtype.is_integer:
      return self._read_mean(reading, divisions)
    node = self._find_summing_op()
    return reading._replace(
      form=Form.SUM,
      is_divided=bool(fed or constants.list_divisors(common)),
      description="an op" if node is None else terms.describe(node),
      op_names=[] if node is None else [terms.find_name(node)],
    )

  def _find_summing_op(self) -> Optional[Node]:
    spreads = list(self._interpreter.context.spreads)
    sums = [x for x in spreads if "Mean" not in terms.describe(x)]
    return next(iter(sums or spreads), None)


def _fail(reading: Reading, cause: Cause, finding: Finding) -> Reading:
  return reading._replace(
    cause=cause,
    description=str(finding),
    op_names=[terms.find_name(finding.node)],
  )
