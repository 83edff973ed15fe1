"""The result of a proof for one op: how to run that op on a micro-batch."""

import enum
from typing import Dict, List, NamedTuple, Optional, Set, Tuple

from ..compat import tf_functions
from .dims import Symbol
from .facts import Batch, Layout, Pointer, Unproved
from .program import Node, Program, Value


class Form(enum.Enum):
  """How a step computes its outputs."""

  # By a copy of its op.
  COPY = enum.auto()
  # By the same op, with no regard to the whole batch; see `declarations`.
  VERBATIM = enum.auto()
  # Its outputs are sizes, and are made of the symbols in their facts.
  SIZES = enum.auto()
  # It is `zeros_like` or `ones_like`, and makes the shape from symbols.
  FILL = enum.auto()
  # It reads the one symbol in `Step.symbols` from its input.
  SYMBOL = enum.auto()
  # It is a loop with one iteration for each example; see `map_rules`.
  MAP = enum.auto()
  # It adds up its inputs.
  ADD = enum.auto()


class SizeArgument(NamedTuple):
  """The items of an input, such as a shape, that count a batch's examples.

  Attributes:
    indices: The flat indices of those items.
    batch: The batch, to whose micro-batch the items are scaled. If it is None,
      they are set to -1, which stands for an unknown size.
  """

  indices: Tuple[int, ...]
  batch: Optional[Batch]


class Body(NamedTuple):
  """A branch or a loop's body, and the layout of each of its results."""

  program: Program
  steps: List["Step"]
  output_layouts: List[Optional[Layout]]


class Step:
  """One node of a program, with what has been proved about it.

  Attributes:
    node: The node.
    form: How the outputs are computed.
    inputs: The values that they are computed from.
    outputs: The outputs.
    batch: The batch on whose micro-batches the step can run, or None.
    failure: Why it cannot, if it reads per-example data all the same.
    joins: The activations that are joined for the whole batch on that account.
    layouts: For each input, the layout by which a micro-batch takes its slice.
      With None it takes the whole batch's value.
    parts: The indices of the inputs without a layout of which a micro-batch
      takes its own value, such as its part of a sum.
    size_arguments: The inputs that are adapted to the micro-batch, by index.
    size_results: The outputs that hold a micro-batch's sizes, and are scaled up
      to those of the whole batch, by index.
    index_arguments: The inputs that hold positions in the whole batch, and are
      shifted to positions in the micro-batch, by index.
    attrs: The attributes in which a copy differs from the op.
    bodies: The proofs of the functions that the op runs.
    counters: The indices of a `MAP`'s variables that count its iterations.
    symbols: The symbols that `inputs` hold, unless the form is a copy.
    applies_weights: Whether it combines per-example data with weights.
    is_activation: Whether it computes or reads an activation.
  """

  def __init__(self, node: Node, form: Form = Form.COPY) -> None:
    self.node = node
    self.form = form
    self.inputs: List[Value] = list(node.inputs)
    self.outputs: List[Value] = node.outputs
    self.batch: Optional[Batch] = None
    self.failure: Optional[Unproved] = None
    self.joins: List[Value] = []
    self.layouts: List[Optional[Layout]] = [None] * len(node.inputs)
    self.parts: Set[int] = set()
    self.size_arguments: Dict[int, SizeArgument] = {}
    self.size_results: Dict[int, SizeArgument] = {}
    self.index_arguments: Dict[int, Pointer] = {}
    self.attrs: tf_functions.Attributes = {}
    self.bodies: List[Body] = []
    self.counters: List[int] = []
    self.symbols: List[Symbol] = []
    self.applies_weights = False
    self.is_activation = False

  @property
  def runs_its_op(self) -> bool:
    return self.form in (Form.COPY, Form.VERBATIM, Form.MAP)

  def replace_inputs(self, form: Form, inputs: List[Value]) -> None:
    self.form, self.inputs = form, inputs
    self.layouts = [None] * len(inputs)

  def __repr__(self) -> str:
    return f"Step({self.node}, {self.form.name})"
