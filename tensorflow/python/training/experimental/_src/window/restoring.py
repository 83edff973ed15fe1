"""Tells `Saver` which variables of a graph a checkpoint need not hold."""

from typing import List, Sequence, Tuple

from ..base import tf_compat
from ..base.aliases import Graph, Variable

# Not strings, so that a MetaGraph leaves these collections out.
_MAY_BE_ABSENT = ("tf_headroom", "may_be_absent")
_UNSAVED = ("tf_headroom", "unsaved")


def allow_absent(each: Sequence[Variable]) -> None:
  """Lets `Saver` start each of these variables fresh, one by one."""
  for variable in each:
    _register(_MAY_BE_ABSENT, [variable])


def add_window(variables: List[Variable], saved: bool) -> None:
  """Registers an open window's variables. The list may still grow."""
  _register(_MAY_BE_ABSENT if saved else _UNSAVED, variables)


def groups_that_may_be_absent(graph: Graph) -> List[List[Variable]]:
  """Lists of variables; each list is restored whole or not at all."""
  return graph.get_collection(_MAY_BE_ABSENT)


def unsaved_windows(graph: Graph) -> List[List[Variable]]:
  """The variables of each window that no checkpoint holds."""
  return graph.get_collection(_UNSAVED)


def _register(key: Tuple[str, str], group: List[Variable]) -> None:
  graph = tf_compat.outer_graph()
  if graph is not None:
    graph.get_collection_ref(key).append(group)
