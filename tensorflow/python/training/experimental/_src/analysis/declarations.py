"""Lets the library's own code tell the analysis what the ops do not show.

A *block* is a piece of graph that is to run on each micro-batch as if that were
the whole batch, such as the chunked loss's loop. The analysis does not look
inside. It believes the block's author about what comes out.

Outside a trace that will be split, these functions add no ops.
"""

import contextlib
from typing import Iterator, List, Sequence

from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops

from ..compat import tf_functions
from ..compat.type_aliases import IndexedSlices, Tensor
from ..graph import split_traces
from . import program

# The roles of the `IdentityN` ops that mark tensors.
ENTRY, ROWS, SUM, SPARSE_SUM, CUT = "entry", "rows", "sum", "sparse_sum", "cut"


class Block:
  """One block. It may be entered again, as for its backward pass."""

  def __init__(self) -> None:
    self._name = str(ops.uid())
    self._is_declared = not context.executing_eagerly() and (
      split_traces.is_traced(ops.get_default_graph())
    )
    self._first_rows: List[Tensor] = []

  @contextlib.contextmanager
  def building(self, rows: Sequence[Tensor]) -> Iterator[List[Tensor]]:
    """Yields the per-example inputs `rows`, in the form that the block reads.

    Their examples must be along the first axis, and the block may use no other
    per-example tensor from outside.
    """
    if not self._is_declared:
      yield list(rows)
      return
    self._first_rows = self._first_rows or [rows[0]]
    with tf_functions.with_attribute(program.BLOCK_ATTRIBUTE, self._name):
      marked = _mark(ENTRY, [*self._first_rows, *rows])[1:]
      # No op of the block may take the whole batch's size for a constant.
      yield [
        array_ops.placeholder_with_default(x, [None, *x.shape.as_list()[1:]])
        for x in marked
      ]

  def declare_rows(self, output: Tensor) -> Tensor:
    """Takes an output out of the block that has the rows of its inputs."""
    if not self._is_declared:
      return output
    rows = _mark(ROWS, [*self._first_rows, output])[1]
    rows.set_shape(self._first_rows[0].shape[:1].concatenate(rows.shape[1:]))
    return rows

  def declare_sum(self, output: Tensor) -> Tensor:
    """Takes an output out of the block that adds up over micro-batches."""
    return _mark(SUM, [output])[0] if self._is_declared else output


def declare_mergeable(gradient: IndexedSlices) -> IndexedSlices:
  """Allows a sparse gradient's duplicate rows to be added up at any time."""
  values, indices = _mark(SPARSE_SUM, [gradient.values, gradient.indices])
  return IndexedSlices(values, indices, gradient.dense_shape)


def declare_cut(tensor: Tensor) -> Tensor:
  """Has a per-example tensor joined for the whole batch before it is used."""
  return _mark(CUT, [tensor])[0]


def _mark(role: str, tensors: Sequence[Tensor]) -> List[Tensor]:
  tensors = [ops.convert_to_tensor(x) for x in tensors]
  with tf_functions.with_attribute(program.MARKER_ATTRIBUTE, role):
    return array_ops.identity_n(tensors, name=role)
