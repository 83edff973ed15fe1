"""Finds the variables that a branch or a loop uses only to seed random ops.

Keras 3's dropout reads such a variable and writes its successor. A write cannot
be repeated for each micro-batch and pass. But the variable's value has no
meaning, so a micro-batch may draw a number in place of each read, and leave the
variable alone.
"""

import collections
from typing import Any, Dict, List

from ..graph import op_types, traversal


def mark_seed_accesses(body: Any) -> None:
  """Marks such reads and writes in a `program.Program` as random draws."""
  accesses: Dict[Any, List[Any]] = collections.defaultdict(list)
  readers: Dict[Any, List[Any]] = collections.defaultdict(list)
  for node in body.nodes:
    for resource in node.reads | node.writes:
      accesses[resource].append(node)
    for value in node.inputs:
      readers[value].append(node)

  def list_readers(node: Any) -> List[Any]:
    if op_types.is_random(node.type):
      return []
    return [x for value in node.outputs for x in readers[value]]

  for nodes in accesses.values():
    reads = [x for x in nodes if x.type in op_types.READS_SEED]
    writes = [x for x in nodes if x.type == "AssignVariableOp"]
    if len(reads + writes) < len(nodes) or not any(x.writes for x in nodes):
      continue
    later = set(traversal.walk(reads, list_readers))
    draws = {x for x in later if op_types.is_random(x.type)}
    arithmetic = later.difference(draws, writes)
    computed = {value for x in arithmetic for value in x.outputs}
    other_arguments = [
      value
      for x in draws
      for i, value in enumerate(x.inputs)
      if x.draws or i not in op_types.find_seed_inputs(x.type)
    ]
    if (
      draws
      and later.issuperset(writes)
      and all(map(_reads_generator, reads))
      and all(x.is_pure and not x.bodies for x in arithmetic.difference(reads))
      and computed.isdisjoint([*body.outputs, *other_arguments])
    ):
      for node in nodes:
        node.reads, node.writes = set(), set()
        node.is_seed_access = node.is_repeatable = node.draws = True


def _reads_generator(node: Any) -> bool:
  """Whether a read gives a whole seed. A step counter has other uses too."""
  state = node.outputs[0]
  is_seed = state.dtype.is_integer and state.tensor.shape == [2]
  return is_seed or node.type == "RngReadAndSkip"
