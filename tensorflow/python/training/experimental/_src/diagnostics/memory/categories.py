"""Tells what each buffer of a traced run is for.

Grappler renames, fuses and inlines ops, so a buffer is known by where it comes
from and who reads it. Only the backward pass is known by its name scope.
"""

import re
from typing import Dict, Iterable, Set

from ...compat import tf_variables
from ...compat.type_aliases import Variable
from ...graph import name_scopes
from . import persistent_buffers, traces

VARIABLES = "variables"
SLOTS = "optimizer slots"
SUMS = "gradient sums"
CONSTANTS = "constants and fed values"
INITIAL = "initial values, unless the variables were restored"
SAVED = "saved activations"
GRADIENTS = "gradients and the backward pass"
UPDATE = "temporaries of the update"
RECEIVED = "received from other devices"
OTHER = "other temporaries"


# The type of a step of the update that was foreseen, and not run.
FORESEEN = "foreseen"

BACKWARD = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/|_grad/")
RECOMPUTED = re.compile(r"(^|/)recompute(_\d+)?/")
# The ends of a window's names; see docs/checkpoints.md.
_SUM = re.compile(r"/(sum|rows|ids)(_\d+)?(/replica_\d+)?$")
_CARRIERS = ("Identity", "IdentityN", "If", "StatelessIf", "While", "_Retval")


class Categorizer:
  """The purposes of one run's buffers."""

  def __init__(
    self, each: Iterable[traces.Buffer], trained: Iterable[Variable]
  ) -> None:
    """`each` lists a buffer after those that it was made from."""
    self._trained: Set[str] = {
      copy.name.rpartition(":")[0]
      for variable in trained
      for copy in tf_variables.components(variable)
    }
    self._origins: Dict[traces.Buffer, str] = {}
    for buffer in each:
      self._origins[buffer] = self._origin(buffer)

  def of(self, buffer: traces.Buffer, moment: float) -> str:
    """What `buffer` holds at `moment`. Ops that work in place change that."""
    origin = self._origins[buffer]
    if not buffer.is_new or buffer.is_received:
      return origin
    before = [step for step in buffer.readers if step.end <= moment]
    if any(
      name_scopes.RUNNING_SUM in step.name for step in (buffer.maker, *before)
    ):
      return SUMS
    if origin != OTHER:
      return origin
    if any(BACKWARD.search(step.name) for step in buffer.readers):
      return SAVED
    is_stored = buffer.adopted < float("inf")
    updates = is_stored or any(map(self._updates, buffer.readers))
    return UPDATE if updates else OTHER

  def _origin(self, buffer: traces.Buffer) -> str:
    maker = buffer.maker
    if maker.type == persistent_buffers.INITIAL_VALUE:
      return INITIAL
    if buffer.is_received:
      return RECEIVED
    if not buffer.is_new:
      is_variable = maker.type in traces.VARIABLE_OPS
      return self._of_variable(maker.name) if is_variable else CONSTANTS
    if BACKWARD.search(maker.name):
      return GRADIENTS
    if RECOMPUTED.search(maker.name):
      return SAVED
    return UPDATE if self._updates(maker) else OTHER

  def _updates(self, step: traces.Step) -> bool:
    if step.type == FORESEEN:
      return True
    later = (SLOTS, SUMS, GRADIENTS, UPDATE)
    sources = (
      source
      for buffer in step.inputs
      for source in (buffer.maker.inputs if buffer.is_received else [buffer])
    )
    return step.type not in _CARRIERS and any(
      self._origins.get(buffer) in later for buffer in sources
    )

  def _of_variable(self, name: str) -> str:
    """A slot's name holds that of a trained variable, and so does a sum's."""
    parts = name.split("/")
    within = {
      "/".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j)
    }
    if name in self._trained or within.isdisjoint(self._trained):
      return VARIABLES
    return SUMS if _SUM.search(name) else SLOTS
