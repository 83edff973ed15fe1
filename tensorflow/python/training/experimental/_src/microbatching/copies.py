"""Checks that a function's second call stands for its first, and no more."""

import collections
from typing import Any, Counter, Dict, List, NamedTuple, Set

from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops
from tensorflow.python.util import nest

from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import GradsAndVars, MaybeOp, Nest, Operation, Tensor
from ..gradients import gradient_ops
from ..graph import traversal, variable_access
from ..utils import warn

_UPDATE_OPS = ops.GraphKeys.UPDATE_OPS
_VARIABLES = ("VarHandleOp", "VariableV2")
_JOINS = ("AddN", "ConcatV2", "Pack")
# A loop, or a variable's first use, adds or spares these.
_PLUMBING = (
  "Cast",
  "Const",
  "Enter",
  "Identity",
  "ReadVariableOp",
  "Switch",
  "Placeholder",
  *_VARIABLES,
)


class Copy(NamedTuple):
  """One call of a user's function.

  Attributes:
    name: The argument that the function was given as.
    start: All the call's ops were made after this one.
    micro_batch: What it was given.
    result: A nest of tensors.
    pairs: The gradients, if they were built.
    collected: What it added to collections, and was taken back.
  """

  name: str
  start: Operation
  micro_batch: Nest
  result: Any
  pairs: GradsAndVars
  collected: Dict[str, List[Any]]

  def outputs(self) -> List[Tensor]:
    return nest.flatten(self.result)

  def updates(self) -> List[MaybeOp]:
    return self.collected.get(_UPDATE_OPS, [])


def with_moving_statistics(copy: Copy) -> Copy:
  """Counts what moves a Keras layer's statistics among the `UPDATE_OPS`."""
  # What the call put into another collection is the user's to run, or not.
  kept = [item for items in copy.collected.values() for item in items]
  roots: List[Any] = [getattr(x, "op", x) for x in (*copy.outputs(), *kept)]
  running = traversal.ancestors(roots)
  more = []
  for variable in ops.get_collection(ops.GraphKeys.GLOBAL_VARIABLES):
    first = tf_variables.components(variable)[0]
    if first.trainable:
      continue
    idle = [
      op
      for op in variable_access.writers_since(copy.start, first)
      if op not in running
    ]
    if "moving_" in variable.name:
      # A lowered `If` runs only what its outputs need.
      exits = [_exit_of(op, copy.start) for op in idle]
      more += [
        array_ops.identity(x.outputs[0]) if x.outputs else x for x in exits
      ]
    elif idle:
      warn.once(
        f"`{copy.name}` builds an op that writes {variable.name}, and nothing "
        "runs it. To run it once per micro-batch, add it to `UPDATE_OPS`."
      )
  if not more:
    return copy
  return copy._replace(
    collected={**copy.collected, _UPDATE_OPS: copy.updates() + more}
  )


def _exit_of(op: Operation, outside: Operation) -> Operation:
  """`op`, or the op by which the `cond` that holds it ends."""
  pending = [op]
  for each in pending:
    if tf_graphs.control_flow_context(each) is tf_graphs.control_flow_context(
      outside
    ):
      return each
    pending += [user for x in each.outputs for user in x.consumers()]
    pending += tf_graphs.control_outputs(each)
  return outside


def check_alike(first: Copy, second: Copy) -> None:
  for (old, variable), (new, _) in zip(first.pairs, second.pairs):
    if _kind(old) != _kind(new):
      raise _differs(
        first,
        f"the gradient of {variable.name} is {_kind(new)}, not {_kind(old)}",
      )
  then, now = _counts(first), _counts(second)
  # A key may hold a name scope, as that of tf-slim's end points does.
  if sorted(then.values()) != sorted(now.values()) or (
    then[_UPDATE_OPS] != now[_UPDATE_OPS]
  ):
    raise _differs(
      first, f"it added {dict(now)} to collections, and not {dict(then)}"
    )
  then_made, now_made = (
    [x.dtype.name for x in each.outputs()] for each in (first, second)
  )
  if then_made != now_made:
    raise _differs(first, f"it returned {now_made}, and not {then_made}")


def check_replaced(first: Copy, results: List[Tensor]) -> None:
  """Checks that the loop reads all the first copy's variables, and not it."""
  needed = traversal.ancestors(tensor.op for tensor in results)
  for op in traversal.ancestors(x.op for x in first.outputs()) - needed:
    if op.type in _VARIABLES:
      raise _differs(first, f"it did not use {op.name}")
  if any(t.op in needed for t in nest.flatten(first.micro_batch)):
    raise _differs(first, "it used a tensor of the first call's micro-batch")


def check_no_leak(first: Copy, second: Copy) -> None:
  """The first call's tensor may be used in place of a new one, not beside."""
  old, new = _behind(first.outputs()), _behind(second.outputs())
  then, now = _census(old), _census(new)
  if any(kind.endswith(("If", "While")) for kind in then - now):
    return  # The loop has v1 control flow, whose ops stand in the open.
  surplus = now - then
  for op in sorted(old & new, key=tf_graphs.op_id):
    is_of_call = op.graph is first.start.graph and (
      tf_graphs.op_id(op) > tf_graphs.op_id(first.start)
    )
    if is_of_call and surplus[op.type]:
      raise _differs(
        first, f"it used the first call's {op.name} beside its own"
      )
  for kind in filter(surplus.get, _JOINS):
    raise _differs(
      first, f"its {kind} ops had {now[kind]} inputs, and not {then[kind]}"
    )


def _behind(outputs: List[Tensor]) -> Set[Operation]:
  """The ops whose floats reach `outputs`, from around their graph too."""
  captures = getattr(outputs[0].graph, "captures", ())
  outer = {id(inner): x for x, inner in captures}
  found: Set[Operation] = set()
  pending = list(outputs)
  while pending:
    x = pending.pop()
    op = outer.get(id(x), x).op if x.dtype.is_floating else None
    if op is not None and op not in found:
      found.add(op)
      pending += op.inputs
  return found


def _census(each: Set[Operation]) -> Counter[str]:
  types = (
    op.type for op in each for _ in (op.inputs if op.type in _JOINS else [op])
  )
  return collections.Counter(x for x in types if not x.endswith(_PLUMBING))


def _counts(copy: Copy) -> Counter[str]:
  counts = {key: len(items) for key, items in copy.collected.items()}
  counts.pop(ops.GraphKeys.SUMMARIES, None)
  return collections.Counter(counts)


def _kind(gradient: object) -> str:
  if gradient is None:
    return "None"
  return "sparse" if gradient_ops.is_sparse(gradient) else "dense"


def _differs(copy: Copy, how: str) -> ValueError:
  return ValueError(
    f"`{copy.name}` is built twice or more, and the second time {how}. Make "
    "its variables and lookups beforehand or with `tf.get_variable`, collect "
    "only each call's own losses and updates, and keep no tensor between "
    "calls."
  )
