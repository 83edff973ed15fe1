"""Looks into a user's session, and leaves it as it was."""

import contextlib
from typing import Iterator, Sequence

import numpy as np

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Session, Tensor


def check_session(session: object) -> None:
  if not callable(getattr(session, "run", None)):
    raise TypeError(
      f"`session` must be a Session or a MonitoredSession, got {session!r}."
    )


def unwrap_session(session: Session) -> Session:
  """The plain session inside a `MonitoredSession`, or else `session`."""
  past_hooks = getattr(session, "run_step_fn", None)
  if past_hooks is None:
    return session
  return past_hooks(lambda step_context: step_context.session)


def find_variable_read(holder: Operation) -> Tensor:
  """A read of a `VarHandleOp` or a `VariableV2`, with no new op."""
  value = holder.outputs[0]
  if holder.type == "VarHandleOp":  # Each variable is made with a read.
    return _oldest_user(holder, "ReadVariableOp").outputs[0]
  return value


@contextlib.contextmanager
def preserve_variables(
  session: Session, holders: Sequence[Operation]
) -> Iterator[None]:
  """After the block, these variables have their values from before it."""
  writers = [_oldest_user(op, "Assign", "AssignVariableOp") for op in holders]
  # Copies, since a fetched array may be the variable's own buffer.
  values = [np.array(session.run(find_variable_read(op))) for op in holders]
  try:
    yield
  finally:
    for initializer, value in zip(writers, values):
      session.run(initializer, {initializer.inputs[1]: value})


def _oldest_user(holder: Operation, *types: str) -> Operation:
  users = (op for op in holder.outputs[0].consumers() if op.type in types)
  return min(users, key=tf_graphs.op_id)
