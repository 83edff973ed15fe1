"""What is known about how a tensor depends on the batch as a whole.

A tensor is a sum of *terms*. Each term is a product of a core, whose `Kind`
says how it depends on the examples, and of some *factors*, which are scalars
such as the batch's size. The backward pass of a mean, for one, is made of
per-example terms that have the factor `1 / size`.
"""

import enum
from typing import FrozenSet, Hashable, Iterable, NamedTuple, Optional, Tuple

from ..analysis.dims import MaybeDim
from ..analysis.program import Node, Value
from ..compat import tf_graphs


class Kind(enum.IntEnum):
  """How a term's core depends on the examples."""

  FIXED = 0  # It is computed from weights, constants and random numbers.
  SHARED = 1  # It also reads an input that has no axis of examples.
  ROWS = 2  # It is per-example, or the proof has lost track of it.
  # It has gathered the examples' rows, as a sparse gradient does. That may be a
  # sum over the batch, but it may also keep the examples apart.
  SCATTERED = 3
  TOTAL = 4  # It is a sum over the examples.


# The kinds of factors. The first two add up over micro-batches.
SIZE = "size"  # A number of examples or rows.
SUM = "sum"  # Any other sum over the examples.
FED = "fed"  # A scalar input.
CONSTANT = "constant"  # A number.
STATED_SIZE = "stated size"  # A number that a mean is known to divide by.
# This factor is 1. It notes over how many items of a static batch the gradient
# of a sum has been spread.
SPREAD = "spread"


class Factor(NamedTuple):
  """A scalar that terms are multiplied or divided by.

  Attributes:
    kind: One of the kinds above.
    key: Two factors of one kind that have equal keys are in proportion.
  """

  kind: str
  key: Hashable

  @property
  def counts_batch(self) -> bool:
    return self.kind in (SIZE, SUM)


Powers = FrozenSet[Tuple[Factor, int]]
NO_POWERS: Powers = frozenset()


def multiply_powers(a: Powers, b: Powers, sign: int = 1) -> Powers:
  """Returns `a * b ** sign`."""
  if not b:
    return a
  exponents = dict(a)
  for factor, exponent in b:
    # With a limit, the powers in a loop reach a fixed point.
    limit = 2 if factor.counts_batch else 1
    total = exponents.get(factor, 0) + sign * exponent
    exponents[factor] = max(-limit, min(total, limit))
  return frozenset(x for x in exponents.items() if x[1])


def power_of(kind: str, key: Hashable, exponent: int = 1) -> Powers:
  return frozenset([(Factor(kind, key), exponent)])


class Term(NamedTuple):
  kind: Kind
  powers: Powers = NO_POWERS

  @property
  def batch_powers(self) -> Powers:
    """The powers that differ between a micro-batch and the whole batch."""
    return frozenset(x for x in self.powers if x[0].counts_batch)

  @property
  def is_plain(self) -> bool:
    """Whether a micro-batch computes the values that the whole batch would."""
    return self.kind <= Kind.ROWS and not (self.powers and self.batch_powers)


Terms = FrozenSet[Term]


def scale(found: Terms, powers: Powers) -> Terms:
  if not powers:
    return found
  return frozenset(
    x._replace(powers=multiply_powers(x.powers, powers)) for x in found
  )


def raise_kinds(found: Terms, kind: Kind) -> Terms:
  if all(x.kind >= kind for x in found):
    return found
  return frozenset(x._replace(kind=max(x.kind, kind)) for x in found)


class Finding(NamedTuple):
  """An op, and the end of a sentence about it."""

  node: Node
  reason: str

  def __str__(self) -> str:
    return f"{describe(self.node)} {self.reason}"


def find_name(node: Node) -> str:
  """Names an op or, if it is in a backward pass, its forward op."""
  forward = tf_graphs.original_op(node.op)
  return node.name if forward is node.op else forward.name


def describe(node: Node) -> str:
  return f"the op `{find_name(node)}` ({tf_graphs.original_op(node.op).type})"


class Findings(NamedTuple):
  """The first op of each kind that a tensor's value is computed through.

  Attributes:
    mixing: It lets a micro-batch compute other values than the whole batch.
    unknown: It could not be proved either way.
    misread: It shows that the examples are not on the axes that were assumed.
  """

  mixing: Optional[Finding] = None
  unknown: Optional[Finding] = None
  misread: Optional[Finding] = None


NO_FINDINGS = Findings()


def join_findings(each: Iterable[Findings]) -> Findings:
  joined = NO_FINDINGS
  for findings in each:
    if joined is NO_FINDINGS:
      joined = findings
    elif findings is not NO_FINDINGS and findings != joined:
      joined = Findings(*map(first_finding, joined, findings))
  return joined


def first_finding(*each: Optional[Finding]) -> Optional[Finding]:
  found = [x for x in each if x is not None]
  return min(found, key=lambda x: x.node.position, default=None)


class Count(NamedTuple):
  """A scalar that adds up over micro-batches, perhaps with a guard against 0.

  Attributes:
    value: The scalar, without the guard.
    factor: The factor that it is, or None for a `SUM` that has no key yet.
    powers: The factors that it is multiplied by, as a mean is by `1 / size`.
    size: For a `SIZE`, its symbolic value.
    is_in_loop: Whether each iteration of a loop has its own.
    nonzero: The scalar after a guard has added, or raised it to, a tiny number.
    floor: The larger number to which a guard has raised it, or 0.
  """

  value: Value
  factor: Optional[Factor] = None
  powers: Powers = NO_POWERS
  size: MaybeDim = None
  is_in_loop: bool = False
  nonzero: Optional[Value] = None
  floor: float = 0


class Division(NamedTuple):
  """An op that divides by a count.

  Attributes:
    node: The op.
    divisor: The count.
    is_safe: Whether the gradients stay finite if the count is 0.
  """

  node: Node
  divisor: Count
  is_safe: bool


class Guard(NamedTuple):
  """A comparison that has been taken to fail only if its count is 0.

  Attributes:
    node: The comparison.
    compared: The count.
    threshold: The number that the count is compared with.
  """

  node: Node
  compared: Count
  threshold: float


class Role(enum.Enum):
  """What a tensor that is not differentiated tells about the batch."""

  SIZES = enum.auto()  # It is computed from the batch's size.
  POSITIONS = enum.auto()  # It holds each example's position in the batch.
  # It is computed from a maximum over the batch, such as the longest length.
  EXTREME = enum.auto()
  # It is true, or else false, unless a count is 0 or a value is not finite.
  USUALLY_TRUE = enum.auto()
  USUALLY_FALSE = enum.auto()


class State(NamedTuple):
  """What is known about one tensor.

  Attributes:
    terms: Its terms. Zeros have none.
    findings: The ops that stand in the way of a proof.
    is_simple: Whether it is made of constants and of scalars without data, as
      the gradient of a loss is until it meets the model.
    number: Its value, if it is a known scalar.
    as_count: Set if it is a scalar that can serve as a divisor.
    role: Its role, if any.
    source: For an `EXTREME`, the op that takes the maximum.
    sizes: For a vector of sizes that has been cast to floats, those sizes.
    container: For the handle of a v1 TensorArray or stack, its key.
    branches: For an Optional from a `cond`, the state in each branch.
  """

  terms: Terms
  findings: Findings = NO_FINDINGS
  is_simple: bool = False
  number: Optional[float] = None
  as_count: Optional[Count] = None
  role: Optional[Role] = None
  source: Optional[Node] = None
  sizes: Tuple[MaybeDim, ...] = ()
  container: Hashable = None
  branches: tuple = ()

  @property
  def kind(self) -> Kind:
    return max((x.kind for x in self.terms), default=Kind.FIXED)

  @property
  def has_data(self) -> bool:
    return self.kind >= Kind.ROWS

  @property
  def is_plain(self) -> bool:
    return all(x.is_plain for x in self.terms)

  def add_findings(self, *each: Findings) -> "State":
    joined = join_findings([self.findings, *each])
    return self if joined is self.findings else self._replace(findings=joined)


def of_kind(kind: Kind) -> State:
  return State(frozenset([Term(kind)]))


FIXED = of_kind(Kind.FIXED)
SIMPLE = FIXED._replace(is_simple=True)
ZERO = State(frozenset(), is_simple=True, number=0)
# The state of an empty list, and of a tensor in a branch that is not taken.
ABSENT = State(frozenset(), is_simple=True)


def join(a: State, b: State) -> State:
  """Returns what holds for a tensor of which either state may be true."""
  if a == b or b == ABSENT:
    return a
  if a == ABSENT:
    return b
  return State(
    a.terms | b.terms,
    join_findings([a.findings, b.findings]),
    a.is_simple and b.is_simple,
    role=a.role or b.role,
    source=a.source or b.source,
    container=a.container or b.container,
  )
