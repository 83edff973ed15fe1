"""Proves, op by op, which parts of a program keep its examples apart.

This is an abstract interpreter. The inputs are per-example along a given
axis. Each op's rule derives the facts of its outputs, and a `Step` that says
how to run the op on a micro-batch. An op that has no rule, or whose rule fails,
must run on the whole batch. Nothing is matched against known losses, and the
backward pass is read like any other part of the program.

The time is linear in the number of ops. Loops, and programs that yield a hint,
are read a few times.
"""

import functools
import operator
from typing import (
  Dict,
  FrozenSet,
  List,
  Mapping,
  NamedTuple,
  Optional,
  Sequence,
  Set,
  Tuple,
)

from tensorflow.python.framework import dtypes

from ..compat import tf_functions
from ..graph import op_types
from . import (
  assumed,
  container_rules,
  control_rules,
  dims,
  facts,
  index_rules,
  map_rules,
  math_rules,
  nn_rules,
  rules,
  shape_rules,
  size_rules,
  symbols,
)
from .dims import Dim, MaybeDim, Symbol
from .facts import Batch, Fact, Layout, Origin, Unproved
from .program import Node, Program, Value
from .steps import Form, Step

# Importing these modules has registered their rules.
_RULE_MODULES = container_rules, index_rules, nn_rules, shape_rules
_MAX_ATTEMPTS = 4


class Options(NamedTuple):
  """The settings of a proof.

  Attributes:
    assumed_types: The op types that the user says keep examples apart.
    allows_derived_batches: Whether the number of rows that a micro-batch has of
      some tensor may depend on data, which XLA cannot compile.
    is_for_splitting: Whether the steps will be copied into loops. Otherwise the
      proof of a branch or a loop goes on after an op that fails, and such an op
      may read a sum over the examples.
    scalars: Given values of unknown rank that are known to be scalars.
  """

  assumed_types: FrozenSet[str] = frozenset()
  allows_derived_batches: bool = True
  is_for_splitting: bool = True
  scalars: FrozenSet[Value] = frozenset()


class Proof(NamedTuple):
  """What has been proved about a program.

  Attributes:
    program: The program.
    steps: A step for each node and each needed symbol, in topological order.
    steps_by_node: The last step of each node, also in branches and loops.
    facts: The fact of each value.
    first_sizes: The sizes that a run must check; see `symbols.Hints`.
  """

  program: Program
  steps: List[Step]
  steps_by_node: Dict[Node, Step]
  facts: Dict[Value, Fact]
  first_sizes: Dict[Value, Dim]


def make_batch(first_input: Value, static_size: Optional[int]) -> Batch:
  """Returns the batch of some inputs of a program."""
  if static_size is not None:
    return Batch(Dim(static_size))
  return Batch(dims.of_symbol(Symbol(first_input, 0)))


def prove(
  program: Program,
  layouts: Mapping[Value, Layout],
  devices: Mapping[str, Batch],
  options: Options,
) -> Proof:
  """Proves a program.

  Args:
    program: The program.
    layouts: The layout of each input that has examples.
    devices: The batch of those inputs, under the device of each replica.
    options: The settings.
  """
  hints = symbols.Hints()
  for _ in range(_MAX_ATTEMPTS):
    num_hints, first_sizes = hints.count(), dict(hints.first_sizes)
    prover = _Prover(symbols.Symbols(dict(devices), hints), options)
    steps = prover.prove_program(program, layouts)
    if hints.count() == num_hints:
      break
  return Proof(program, steps, prover.steps_by_node, prover.facts, first_sizes)


class _Prover:
  """One attempt at a proof. It is the `rules.Context` of every rule."""

  def __init__(self, table: symbols.Symbols, options: Options) -> None:
    self.facts: Dict[Value, Fact] = {}
    self.steps_by_node: Dict[Node, Step] = {}
    self.containers: Dict[object, Fact] = {}
    self.sliced_entries: Dict[Node, Layout] = {}
    self.is_inner = False
    self._symbols, self._options = table, options
    self._depth = 0
    self._may_guess_inside, self._has_guessed_inside = True, False
    self._node: Optional[Node] = None
    self._given_up: Dict[Node, Unproved] = {}
    self._symbol_steps: Dict[Symbol, Step] = {}
    # A model may state the size of a batch axis that the inputs leave unknown.
    self._stated_sizes: Set[Optional[int]] = set()

  def prove_program(
    self, program: Program, layouts: Mapping[Value, Layout]
  ) -> List[Step]:
    """Returns the steps. With v1 loops, it repeats until the facts settle."""
    back_edges = [
      node.outputs[0]
      for node in program.nodes
      if node.type in op_types.NEXT_ITERATION
    ]

    def read_state() -> object:
      return [self.facts.get(x) for x in back_edges], dict(self.containers)

    for _ in range(control_rules.MAX_ROUNDS):
      state, num_sliced = read_state(), len(self.sliced_entries)
      steps = self._prove_once(program, layouts)
      if len(self.sliced_entries) > num_sliced:
        # What was derived from the whole initial values no longer holds.
        self._forget_loops(back_edges)
        self._given_up.clear()
      elif read_state() == state:
        return steps
    self._forget_loops(back_edges)
    for node in program.nodes:
      if node.is_inside or op_types.uses_v1_container(node.type):
        self._given_up[node] = Unproved(
          "is in a loop whose facts do not settle"
        )
    return self._prove_once(program, layouts)

  def _forget_loops(self, back_edges: Sequence[Value]) -> None:
    self.containers.clear()
    for value in back_edges:
      self.facts.pop(value, None)

  def _prove_once(
    self, program: Program, layouts: Mapping[Value, Layout]
  ) -> List[Step]:
    for value in program.inputs:
      fact = Fact(layout=layouts.get(value), origin=Origin.BATCH)
      self.facts[value] = self._symbols.bind(value, fact, False)
    self._symbol_steps.clear()
    steps: List[Step] = []
    for node in program.nodes:
      step = self._prove_node(node)
      if step.form in (Form.SIZES, Form.FILL):
        steps += self._read_symbols_for(step)
      elif node.type == "AddN" and not node.is_inside:
        steps += self._add_parts_first(step)
      steps.append(step)
    return steps

  def prove_body(
    self, body: Program, inputs: Sequence[Fact]
  ) -> Tuple[List[Step], List[Fact]]:
    outer_state = self.is_inner, self._node
    self._depth += 1
    try:
      for value, fact in zip(body.inputs, inputs):
        self.facts[value] = self._symbols.bind(value, fact, True)
      steps = list(map(self._prove_node, body.nodes))
    finally:
      self._depth -= 1
      self.is_inner, self._node = outer_state
    return steps, [facts.forget_inner(self.facts[x]) for x in body.outputs]

  # One node.

  def _prove_node(self, node: Node) -> Step:
    self._node, self.is_inner = node, bool(self._depth) or node.is_inside
    inputs = list(map(self._find_fact, node.inputs))
    call = rules.Call(node, list(inputs), self)
    failure = None
    try:
      call = self._try_rule(call, inputs)
    except Unproved as error:
      failure = error
      self._fall_back_to_whole(call, inputs, error)
    step = self.steps_by_node[node] = call.step
    is_reader = step.form is Form.SIZES or step.form is Form.FILL
    self._note_activations(step, inputs)
    origin, is_uniform = _find_origin(node, inputs), _is_uniform(step, inputs)
    for value, fact in zip(node.outputs, call.outputs):
      fact = _add_traits(value, fact, step, origin)
      fact = fact._replace(is_uniform=is_uniform and fact.layout is not None)
      fact = self._symbols.bind(value, fact, bool(self._depth))
      if fact.layout and value.tensor.shape.ndims == len(fact.shape or ()):
        self._stated_sizes.add(value.tensor.shape.as_list()[fact.layout.axis])
      if step.batch is None and not (self.is_inner or value.is_inside):
        fact = self._find_examples(value, fact, inputs, failure)
      self.facts[value] = fact
      for i, item in enumerate(fact.items or ()):
        if item and item.symbols and item.symbols[0].value is value:
          if item.symbols[0].is_item:
            size_rules.describe_new_item(call, i, item.symbols[0])
    if not (self.is_inner or is_reader or step.batch) and self._are_sizes(node):
      step.form = Form.SIZES
    return step

  def _find_fact(self, value: Value) -> Fact:
    if value not in self.facts:
      if value.node is not None:
        return Fact()  # It is the back edge of a v1 loop.
      fact = _describe_given(value)
      if value in self._options.scalars:
        fact = fact._replace(shape=())
      self.facts[value] = self._symbols.bind(value, fact, False)
    return self.facts[value]

  def _try_rule(self, call: rules.Call, inputs: List[Fact]) -> rules.Call:
    """Returns the call that holds the op's proof, or raises `Unproved`."""
    try:
      self._apply_rule(call)
    except Unproved:
      if self._depth or not (call.node.bodies and self._has_guessed_inside):
        raise
      # What seemed to be noise for each example may be noise for a weight.
      call, self._may_guess_inside = (
        rules.Call(call.node, list(inputs), self),
        False,
      )
      self._apply_rule(call)
    finally:
      if not self._depth:
        self._may_guess_inside, self._has_guessed_inside = True, False
    self._check_step(call, inputs)
    return call

  def _apply_rule(self, call: rules.Call) -> None:
    node = call.node
    if node in self._given_up:
      raise self._given_up[node]
    if control_rules.apply_declaration(call):
      return
    if control_rules.check_in_micro_batch(call):
      return
    if node.is_seed_access or map_rules.apply_to_mapped_lists(call):
      return
    if node.type == "ReadVariableOp" and call.inputs[0].contents:
      call.outputs = list(call.inputs[0].contents[:1])
      return
    summed = []
    if self.is_inner:
      summed = math_rules.find_summed_inputs(node, call.inputs)
    if summed:
      self._continue_sum(call, summed)
      return
    if _has_fixed_seed(call):
      rules.RULES[node.type](call)
      raise Unproved("must give the very numbers of its constant seed")
    has_rows = node.type == "Range" or any(x.layout for x in call.inputs)
    if not has_rows and size_rules.fold(call):
      return
    if node.bodies and not (
      node.draws or any(x.find_batch() for x in call.inputs)
    ):
      raise facts.NoRule("has no per-example input")
    if node.type in rules.RULES:
      try:
        rules.RULES[node.type](call)
      except Unproved:
        if not (has_rows and size_rules.add_items(call)):
          raise
        call.step = Step(node)
        call.outputs = [x.as_whole() for x in call.outputs]
      if has_rows:
        size_rules.add_items(call)
    elif assumed.is_assumed(node, self._options.assumed_types):
      assumed.apply_assumption(call)
    else:
      raise facts.NoRule("has no rule")

  def _continue_sum(self, call: rules.Call, summed: Sequence[int]) -> None:
    """Proves a linear op in a loop, whose result is a part of a sum as well."""
    inputs, call.inputs = call.inputs, [x.as_whole() for x in call.inputs]
    rules.RULES[call.node.type](call)
    facts.require(call.step.batch is None)
    call.inputs = inputs
    for i in summed:
      call.take_part(i)
    call.update(partial=facts.SUM, owner=call.step.batch, is_zero=False)

  def _check_step(self, call: rules.Call, inputs: Sequence[Fact]) -> None:
    """Checks what no single rule may overlook."""
    step, node = call.step, call.node
    if step.form in (Form.SIZES, Form.FILL):
      return
    for i, fact in enumerate(inputs):
      is_taken = step.layouts[i] is not None or i in step.parts
      if not is_taken and self._exists_only_in_parts(fact):
        raise facts.NeedsWhole("needs a value for the whole batch")
      batch = fact.find_batch()
      if is_taken and batch and step.batch and i in step.parts:
        facts.require(batch.root is step.batch.root)
    is_assumed = assumed.is_assumed(node, self._options.assumed_types)
    if (step.batch or self.is_inner) and not (node.bodies or is_assumed):
      # Each op with a rule is known, even if it is in no list of pure ops.
      is_known = node.type in rules.RULES and not (node.writes or node.draws)
      facts.require(node.is_repeatable or is_known, "has an effect")
    for fact in call.outputs:
      sizes = [
        x for x in fact.shape or () if x and any(s.batch for s in x.symbols)
      ]
      if fact.find_batch() and len(sizes) > bool(fact.layout):
        raise facts.Mixes("combines each example with others")

  def _exists_only_in_parts(self, fact: Fact) -> bool:
    is_sum = fact.partial and not self._options.is_for_splitting
    if fact.find_batch() is None or is_sum:
      return False
    if self.is_inner or fact.is_opaque or fact.contents:
      return True
    return fact.is_activation and not fact.partial

  def _fall_back_to_whole(
    self, call: rules.Call, inputs: Sequence[Fact], error: Unproved
  ) -> None:
    node, attrs = call.node, call.step.attrs
    call.inputs, call.step = list(inputs), Step(node)
    call.step.attrs = attrs
    is_cut = isinstance(error, facts.Mixes) and node.marker
    shapes = [None if node.bodies else x.shape for x in call.outputs]
    call.outputs = [
      Fact(shape, x.layout if is_cut else None)
      for shape, x in zip(shapes, call.outputs)
    ]
    for fact in inputs:
      if fact.container is not None and op_types.uses_v1_container(node.type):
        self.containers[fact.container] = Fact()
    if node.type in op_types.MERGE:
      self._given_up[node] = error
    has_parts = any(map(self._exists_only_in_parts, inputs))
    is_stuck = self.is_inner and (
      not node.is_repeatable or node in self._given_up
    )
    if node.bodies and node.draws:  # A plain copy would not replay its draws.
      is_stuck = True
    if has_parts or is_stuck or op_types.uses_v1_container(node.type):
      error.node = error.node or node
      if self._depth and self._options.is_for_splitting:
        raise error
      call.step.failure = error
    elif any(x.layout and Origin.BATCH in x.origin for x in inputs):
      error.node = error.node or node
      call.step.failure = error

  def _note_activations(self, step: Step, inputs: Sequence[Fact]) -> None:
    if step.form in (Form.SIZES, Form.FILL):
      return
    has_data = any(
      Origin.BATCH in x.origin and (x.layout or x.is_opaque or x.contents)
      for x in inputs
    )
    has_data = has_data and any(
      x.dtype.is_floating or x.dtype.is_complex or x.dtype == dtypes.variant
      for x in step.outputs
    )
    step.applies_weights = has_data and any(
      x.origin & ~Origin.CHANCE == Origin.WEIGHTS for x in inputs
    )
    if step.batch is not None:
      step.is_activation = (
        self.is_inner
        or step.applies_weights
        or any(
          x.is_activation and (layout or i in step.parts)
          for i, (x, layout) in enumerate(zip(inputs, step.layouts))
        )
      )
    elif not self.is_inner:
      # An activation that must be joined for this op is at hand for later ones.
      for value, fact in zip(step.inputs, inputs):
        if fact.layout and fact.is_activation and step.failure:
          self.facts[value] = fact._replace(is_activation=False)
          step.joins.append(value)

  def _find_examples(
    self,
    value: Value,
    fact: Fact,
    inputs: Sequence[Fact],
    failure: Optional[Unproved],
  ) -> Fact:
    """Gives an output that is computed whole a layout, if it has examples."""
    has_rows = any(x.layout and Origin.BATCH in x.origin for x in inputs)
    node = value.node
    assert node
    is_sizes = fact.items and (not has_rows or node.type in op_types.SHAPE_OPS)
    if fact.layout or not fact.shape or is_sizes or fact.container:
      return fact
    layout = self._symbols.guess_layout(value, fact.shape, has_rows)
    if layout is not None:
      return fact._replace(layout=layout, guess=value)
    # An op such as `RaggedTensorToTensor` may well have a row for each example.
    size = fact.shape[0]
    is_own_size = size and size.symbols and size.symbols[0].value is value
    is_unknown = (
      isinstance(failure, facts.NoRule)
      or node.bodies
      or node.type == "Reshape"
      or op_types.joins_tensor_list(node.type)
    )
    if is_own_size and is_unknown and Origin.BATCH in fact.origin:
      if self._options.allows_derived_batches:
        parent = self._symbols.find_replica_batch(value)
        layout = Layout(self._symbols.derive_batch(value, parent), 0)
    return fact._replace(layout=layout)

  # Steps that the program does not have.

  def _are_sizes(self, node: Node) -> bool:
    """Whether a node's outputs can be made of the symbols of earlier values."""
    outputs = [self.facts[x] for x in node.outputs]
    if node.type == "Const" or not outputs or not node.is_pure or node.checks:
      return False
    return node.type not in op_types.V1_CONTROL_FLOW and all(
      x.items is not None
      and x.layout is None
      and all(
        s.is_size and s.value.node is not node
        for item in x.items
        if item
        for s in item.symbols
      )
      for x in outputs
    )

  def _read_symbols_for(self, step: Step) -> List[Step]:
    """Makes a step take symbols, and returns the new steps that read those."""
    sizes: List[MaybeDim] = []
    for value in step.outputs:
      fact = self.facts[value]
      sizes += (fact.shape if step.form is Form.FILL else fact.items) or ()
    step.symbols = symbols.list_symbols(sizes)
    new_symbols = [x for x in step.symbols if x not in self._symbol_steps]
    for symbol in new_symbols:
      self._symbol_steps[symbol] = self._make_symbol_step(symbol, step.node)
    inputs = [self._symbol_steps[x].outputs[0] for x in step.symbols]
    step.replace_inputs(step.form, inputs)
    return [self._symbol_steps[x] for x in new_symbols]

  def _make_symbol_step(self, symbol: Symbol, reader: Node) -> Step:
    step, source = Step(reader), self.facts[symbol.value]
    step.replace_inputs(Form.SYMBOL, [symbol.value])
    step.symbols, step.outputs = [symbol], [Value(None, dtypes.int32)]
    self.facts[step.outputs[0]] = Fact(())
    if source.layout and not (symbol.is_item or symbol.batch):
      step.batch, step.layouts = source.layout.batch, [source.layout]
      step.is_activation = source.is_activation
    return step

  def _add_parts_first(self, step: Step) -> List[Step]:
    """Splits off the terms of a sum that micro-batches can add up themselves.

    A weight that is used in each step of an unrolled RNN, and has a penalty
    too, then needs one running sum and not one for each use.
    """
    parts = [x for x in step.inputs if self.facts[x].partial == facts.SUM]
    if step.form is not Form.COPY or not 1 < len(parts) < len(step.inputs):
      return []
    if step.batch is not None:
      return []
    first, output = Step(step.node), step.outputs[0]
    first.replace_inputs(Form.ADD, parts)
    first.outputs = [Value(output.tensor)]
    self.facts[first.outputs[0]] = self.facts[output]
    others = [x for x in step.inputs if x not in parts]
    step.replace_inputs(Form.ADD, first.outputs + others)
    return [first]

  # The rest of `rules.Context`.

  def guess_layout(
    self, value: Value, sizes: Sequence[MaybeDim]
  ) -> Optional[Layout]:
    # In a loop, a wrong guess could not be undone by using the tensor whole.
    is_random = bool(self._node and op_types.is_random(self._node.type))
    is_guess_inside = self.is_inner and is_random and self._may_guess_inside
    self._has_guessed_inside |= is_guess_inside
    return self._symbols.guess_layout(
      value, sizes, is_guess_inside or not self.is_inner
    )

  def derive_batch(self, where: Node, parent: Batch) -> Optional[Batch]:
    if self.is_inner or not self._options.allows_derived_batches:
      return None
    return self._symbols.derive_batch(where.outputs[0], parent, where)

  def note_meeting(self, fact: Fact, axis: int, layout: Layout) -> None:
    self._symbols.note_meeting(fact, axis, layout)

  def counts_examples(self, size: MaybeDim) -> bool:
    number = dims.as_int(size)
    is_stated = number is not None and number in self._stated_sizes
    return is_stated or self._symbols.counts_examples(size)

  def has_fact(self, value: Value) -> bool:
    return value in self.facts

  def slice_entry(self, enter: Node, layout: Layout) -> None:
    self.sliced_entries.setdefault(enter, layout)


def _describe_given(value: Value) -> Fact:
  """Takes any variable or float tensor from outside the trace for a weight."""
  if value.dtype != dtypes.resource:
    return Fact(
      origin=Origin.WEIGHTS if value.dtype.is_floating else Origin.CHANCE
    )
  # In the functions of TensorFlow 1.15, a variable loses its static shape.
  sizes = tf_functions.variable_shape(value.tensor)
  shape = (
    None if sizes is None else tuple(x if x is None else Dim(x) for x in sizes)
  )
  return Fact(origin=Origin.WEIGHTS, contents=(Fact(shape),))


def _find_origin(node: Node, inputs: Sequence[Fact]) -> Origin:
  if node.type in op_types.READS_ONLY_SHAPE:
    return Origin.NOTHING
  origin = functools.reduce(
    operator.or_, (x.origin for x in inputs), Origin.NOTHING
  )
  is_random = node.draws or op_types.is_random(node.type)
  return origin | Origin.CHANCE if is_random else origin


def _has_fixed_seed(call: rules.Call) -> bool:
  """Whether an op with a rule draws the same numbers in every step."""
  node = call.node
  is_stateless = op_types.is_random(node.type) and not node.draws
  if not (is_stateless and node.type in rules.RULES):
    return False
  return not call.inputs[op_types.find_seed_inputs(node.type)[0]].origin


def _is_uniform(step: Step, inputs: Sequence[Fact]) -> bool:
  """Whether a step gives every example the same values."""
  if step.form is Form.FILL:
    return True
  node = step.node
  if step.batch is None or step.parts or node.bodies or node.is_inside:
    return False
  return not op_types.is_random(node.type) and all(
    layout is None or (fact.is_uniform and layout.matches(fact.layout))
    for fact, layout in zip(inputs, step.layouts)
  )


def _add_traits(value: Value, fact: Fact, step: Step, origin: Origin) -> Fact:
  """Adds what follows from the op's inputs, whatever its rule."""
  is_forwarded = step.node.bodies or step.node.type in op_types.SWITCH
  origin = fact.origin if is_forwarded and fact.origin else fact.origin | origin
  if Origin.WEIGHTS in origin and (
    value.dtype.is_integer or value.dtype.is_bool
  ):
    origin = origin & ~Origin.WEIGHTS | Origin.CHANCE
  is_activation = fact.find_batch() is not None and (
    fact.is_activation or step.is_activation
  )
  return fact._replace(origin=origin, is_activation=is_activation)
