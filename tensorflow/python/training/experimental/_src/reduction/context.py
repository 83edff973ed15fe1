"""What the rules share while they read one program."""

from typing import Dict, Iterable, Set

from ..analysis import dims, prover
from ..analysis.facts import Fact
from ..analysis.program import Node, Value
from ..graph import op_types
from . import steps, terms
from .numbering import Numbering
from .sizes import Sizes
from .terms import Count, Division, Factor, Finding, Findings, Kind, Terms

NONLINEAR = "is not linear in a value that depends on the whole batch"
SHARES_TOTAL = "combines each example with a sum over the whole batch"
TAKES_EXTREME = "takes a maximum or a minimum over the batch"


class Stuck(Exception):
  """An op's output cannot be written as terms. The argument is `Findings`."""


def refuse(node: Node, reason: str, operands: Iterable[Terms]) -> None:
  """Raises `Stuck`. Scattered rows may yet be apart, and so prove nothing."""
  kinds = {term.kind for each in operands for term in each}
  if Kind.SCATTERED in kinds and Kind.TOTAL not in kinds:
    raise Stuck(Findings(unknown=Finding(node, steps.UNPROVED)))
  raise Stuck(Findings(mixing=Finding(node, reason)))


class Context:
  """The proof that the rules read, and what they record.

  Attributes:
    proof: The program's proof.
    assumption: What the proof has taken for the batch.
    static_size: That batch's size, if it is static.
    sizes: Knows which sizes count the batch.
    numbering: Knows which counts are in proportion.
    divisions: For each factor that counts the batch, the ops that divide by it.
    guards: The comparisons of counts of the batch.
    spreads: The ops that hand the gradient of a sum to each example.
    batch_spreads: Those of them that make the axis of a static batch.
    has_fallback: Whether a guard gives another gradient if a count is 0.
    is_inside: Whether the current op is in a branch or a loop.
    is_in_loop: Whether it is in a loop.
    is_trusted: Whether the library vouches for the current op. Such an op is
      taken to be linear, and to keep the examples apart.
  """

  def __init__(
    self,
    proof: prover.Proof,
    assumption: steps.Assumption,
    sizes: Sizes,
    numbering: Numbering,
  ) -> None:
    self.proof, self.assumption = proof, assumption
    self.static_size = assumption.static_size
    self.sizes, self.numbering = sizes, numbering
    self.divisions: Dict[Factor, Dict[Node, Division]] = {}
    self.guards: Dict[Node, terms.Guard] = {}
    self.spreads: Dict[Node, None] = {}
    self.batch_spreads: Set[Node] = set()
    self.has_fallback = False
    self.is_inside = self.is_in_loop = self.is_trusted = False

  def fact(self, value: Value) -> Fact:
    return self.proof.facts.get(value, Fact())

  def is_scalar(self, value: Value) -> bool:
    return value.tensor.shape.num_elements() == 1 or (
      self.fact(value).shape is not None
      and dims.product(self.fact(value).shape or ()) == dims.ONE
    )

  def find_factor(self, count: Count) -> Factor:
    return count.factor or Factor(
      terms.SUM, self.numbering.number_sum(count.value)
    )

  def record_division(self, node: Node, factor: Factor, count: Count) -> None:
    source = node.inputs[0].node
    is_mean = source is not None and source.type in op_types.BROADCASTS
    is_safe = bool(
      node.type == "DivNoNan"
      or count.floor
      or (count.nonzero and count.nonzero.dtype.name != "float16")
      or (factor.kind == terms.SIZE and (is_mean or node.type == "Mean"))
    )
    self.divisions.setdefault(factor, {})[node] = Division(node, count, is_safe)
