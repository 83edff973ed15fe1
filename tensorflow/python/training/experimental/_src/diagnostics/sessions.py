"""Bypasses the hooks of a user's session, and reads and restores variables."""

import contextlib
from typing import Container, Iterator, Sequence

import numpy as np

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Session, Tensor
from ..graph import op_types


def check_session(session: object) -> None:
  if not callable(getattr(session, "run", None)):
    raise TypeError(
      f"`session` must be a Session or a MonitoredSession, got {session!r}. "
      "Pass the session as the first argument."
    )


def unwrap_session(session: Session) -> Session:
  """Returns the plain session inside a `MonitoredSession`, or `session`."""
  run_step_fn = getattr(session, "run_step_fn", None)
  if run_step_fn is None:
    return session
  return run_step_fn(lambda step_context: step_context.session)


def find_variable_read(variable_op: Operation) -> Tensor:
  """Returns an existing read of a variable, as the graph may be finalized."""
  if variable_op.type == "VarHandleOp":
    # TensorFlow creates a ReadVariableOp with every handle.
    return _find_oldest_consumer(variable_op, ["ReadVariableOp"]).outputs[0]
  return variable_op.outputs[0]


@contextlib.contextmanager
def preserve_variables(
  session: Session, variable_ops: Sequence[Operation]
) -> Iterator[None]:
  """Gives the variables their earlier values back when the block ends."""
  initializers = [
    _find_oldest_consumer(op, op_types.ASSIGN) for op in variable_ops
  ]
  # These are copies, since a fetched array may be the variable's own buffer.
  values = [np.array(session.run(find_variable_read(x))) for x in variable_ops]
  try:
    yield
  finally:
    for initializer, value in zip(initializers, values):
      session.run(initializer, {initializer.inputs[1]: value})


def _find_oldest_consumer(op: Operation, types: Container[str]) -> Operation:
  consumers = (x for x in op.outputs[0].consumers() if x.type in types)
  return min(consumers, key=tf_graphs.op_id)
