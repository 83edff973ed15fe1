"""The name scopes by which the library recognizes the parts of a graph."""

import re

from tensorflow.python.eager import context
from tensorflow.python.framework import ops

# The scope of the gradient sums that a loop over micro-batches carries.
RUNNING_SUM = "running_sum"
# The scope of the copies of forward ops that recomputation adds.
RECOMPUTE = "recompute"
# The library vouches that a window may take the ops in this scope as they are.
PER_MICRO_BATCH = "per_micro_batch"
# The name of a weight's copy on the host, and of the ops that fill and free it.
STAND_IN = "offloaded_stand_in"

# These patterns find a scope in an op's name. A repeated scope gets a number.
BACKWARD_PATTERN = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")
PER_MICRO_BATCH_PATTERN = re.compile(rf"(^|/){PER_MICRO_BATCH}(_\d+)?/")
RECOMPUTE_PATTERN = re.compile(rf"(^|/){RECOMPUTE}(_\d+)?/")


def is_stand_in(op_name: str) -> bool:
  return op_name.rpartition("/")[2].startswith(STAND_IN)


def current_scope() -> str:
  """Returns the current name scope, in a form that can be entered again."""
  if context.executing_eagerly():
    return ""
  scope = ops.get_default_graph().get_name_scope()
  return scope + "/" if scope else ""
