"""Chooses a micro-batch's weight, and refuses what no weight can make exact.

`reduction/reading.py` tells what the graph shows. This module decides what
follows from that for the user's arguments, and puts it into words.
"""

from typing import NamedTuple, Optional, Sequence, Set, Union

from ..compat import tf_graphs
from ..compat.type_aliases import GradAndVar, Gradient, Scalar
from ..gradients import gradient_ops
from ..gradients.weighting import ReadWeight
from ..graph import equivalents
from ..reduction import reading as reading_lib
from ..reduction.reading import Cause, Form, Reading
from ..utils import warn
from . import extra_writes
from . import settings as settings_lib

_ON_PURPOSE = "To take each micro-batch as it is, pass `exact=False`."
_BATCH_NORM_WORDS = "batchnorm", "batch_norm", "moments"


class Api(NamedTuple):
  """What differs between Keras and `tf.compat.v1.train`.

  Attributes:
    micro_batches: The name of the tool that splits a step.
    recomputation: The name of the tool for gradient checkpointing.
    is_batch_major: Whether inputs have their examples on the first axis.
    has_on_update: Whether the optimizer takes `on_update`.
  """

  micro_batches: str
  recomputation: str
  is_batch_major: bool
  has_on_update: bool


SESSION_API = Api(
  "hr.microbatch_gradients",
  "hr.RecomputingOptimizer",
  is_batch_major=False,
  has_on_update=True,
)
KERAS_API = Api(
  "hr.keras.enable_microbatching",
  "hr.keras.enable_recomputation",
  is_batch_major=True,
  has_on_update=False,
)


class Refusal(NamedTuple):
  """Why a window would not give the large batch's weights.

  Attributes:
    cause: A clause, with no capital letter or full stop.
    remedy: Whole sentences.
    op_names: The names of the ops that `cause` speaks of.
  """

  cause: str
  remedy: str
  op_names: Sequence[str]

  def make_error(self) -> ValueError:
    return ValueError(
      f"Accumulating must give the large batch's weights, but {self.cause}. "
      f"{self.remedy}"
    )


class Weigher:
  """Reads the gradients that one optimizer gets, each time they are traced.

  Attributes:
    static_size: The static size of the last micro-batch, if it has one.
  """

  def __init__(self, api: Api) -> None:
    self._api = api
    self.static_size: Optional[int] = None
    self._static_sizes: Set[int] = set()
    self._log = warn.Log()

  def choose_weight(
    self,
    settings: settings_lib.Settings,
    pairs: Sequence[GradAndVar],
    weight: Optional[Scalar],
  ) -> Union[Scalar, ReadWeight, None]:
    """Returns the micro-batch's weight; None if all count equally.

    Args:
      settings: The window's options.
      pairs: The gradients that the window is about to get.
      weight: The user's `weight`, which is obeyed.

    Raises:
      ValueError: If the gradients are seen not to accumulate exactly.
    """
    if not (settings.checks_exactness and pairs):
      return weight
    gradients = [gradient for gradient, _ in pairs]
    needs_weight = weight is None and settings.takes_mean
    if not all(
      tf_graphs.is_symbolic(gradient_ops.values(x)) for x in gradients
    ):
      if needs_weight:
        self._warn_of_equal_weights("there is no graph to read in eager code")
      return weight
    mean_weight = _find_mean_weight(gradients)
    if mean_weight is not None:
      return ReadWeight(mean_weight, True) if needs_weight else weight
    reading = reading_lib.read(
      gradients,
      settings.reduction != "auto",
      self._static_sizes,
      self._api.is_batch_major,
    )
    refusal = find_refusal(
      reading, gradients, settings.reduction, weight is not None, self._api
    )
    if refusal is not None:
      raise refusal.make_error()
    self.static_size = reading.static_size
    self._static_sizes.update(filter(None, [reading.static_size]))
    self._warn_of_doubts(reading)
    return self._read_weight(reading) if needs_weight else weight

  def _read_weight(self, reading: Reading) -> Optional[ReadWeight]:
    if reading.divisor is not None:
      weight = reading.divisor.build()
      self._log.info_once(f"Each micro-batch is weighed by {reading.divisor}.")
      return weight
    if reading.form is Form.NO_BATCH:
      self._warn_of_equal_weights(
        "no input of the gradients is seen to have an axis of examples"
      )
    elif reading.form is Form.ONE_EXAMPLE:
      self._log.info_once("Micro-batches count equally, as one example each.")
    elif reading.form is Form.SUM:
      self._log.info_once(
        "Micro-batches count equally, since the loss is a sum."
      )
    elif tf_graphs.in_session_graph():
      self._log.info_once(
        "Micro-batches count equally, since each one's sum is divided by the "
        f"constant {reading.constant}."
      )
    else:  # Another trace of this function may have another size.
      self._log.info_once("Each micro-batch is weighed by its number of items.")
      return ReadWeight(reading.constant or 1, True)
    return None

  def _warn_of_equal_weights(self, reason: str) -> None:
    self._log.once(
      f"Micro-batches count equally, and nothing is checked, since {reason}. "
      "If they differ in their examples or tokens, pass that number as "
      "`weight`."
    )

  def _warn_of_doubts(self, reading: Reading) -> None:
    if reading.unknown is not None:
      self._log.once(
        f"Accumulation may not be exact, since {reading.unknown}. It is exact "
        "if no example affects another there. Check that with "
        "`hr.check_accumulation`.",
        key="unknown",
      )
    elif reading.surprise:
      self._log.once(
        f"Accumulation is exact if {reading.surprise}, as the graph suggests. "
        "If that input has examples on its first axis, use "
        f"`{self._api.micro_batches}`."
      )


def find_refusal(
  reading: Reading,
  gradients: Sequence[Gradient],
  reduction: str,
  has_weight: bool,
  api: Api,
) -> Optional[Refusal]:
  """Returns the reason why a window with these arguments is not exact."""
  if reading.form is Form.OTHER:
    remedy = f"{_suggest_remedy(reading, api)} {_ON_PURPOSE}"
    return Refusal(reading.description, remedy, reading.op_names)
  writer = extra_writes.find_state_update(gradients, reading.static_size)
  if writer is not None:
    remedy = f"Use `{api.micro_batches}`"
    if api.has_on_update:
      remedy += ", or change it once per update, in `on_update`"
    return Refusal(
      f"the op `{writer.name}` ({writer.type}) changes a variable with each "
      "micro-batch, and the next one's gradients depend on it",
      f"{remedy}. {_ON_PURPOSE}",
      [writer.name],
    )
  if reading.form is not Form.SUM:
    return None
  # With an op that is not proved, the mean's divisor may have gone unseen.
  may_be_mean = (has_weight or reading.unknown) and reading.is_divided
  may_be_mean = may_be_mean or (reading.unknown and not reading.op_names)
  if reduction == "auto" and not may_be_mean:
    return Refusal(
      f"the loss is summed over the batch by {reading.description}, and no "
      "count of the batch is seen to divide it",
      'For the large batch\'s sum, pass `reduction="sum"`. To average the '
      'micro-batches, pass `reduction="mean"`.'
      + " If its divisor is a count, pass that as `weight`."
      * reading.is_divided,
      reading.op_names,
    )
  if reduction == "sum" and reading.has_penalty and not has_weight:
    return Refusal(
      "the loss adds a penalty on the weights to a sum over the batch, so each "
      "micro-batch would add that penalty again",
      "Add the penalty's gradient in `transform`, or use "
      f"`{api.micro_batches}`. {_ON_PURPOSE}",
      reading.op_names,
    )
  return None


def _suggest_remedy(reading: Reading, api: Api) -> str:
  if reading.cause is Cause.CLIPPING:
    return "Pass that work as `transform`, which runs once per update."
  if reading.cause is Cause.TEST_OF_SUM:
    return (
      "If that test only skips a term that would be 0, remove it. Otherwise "
      f"use `{api.micro_batches}`, which is exact for any loss."
    )
  if any(x in reading.description.lower() for x in _BATCH_NORM_WORDS):
    return (
      f"Batch norm must see the whole batch: use `{api.recomputation}` with "
      "no accumulation, freeze the layer, or use group or layer norm."
    )
  return f"Use `{api.micro_batches}`, which is exact for any loss."


def _find_mean_weight(gradients: Sequence[Gradient]) -> Optional[Scalar]:
  """Returns the weight of gradients that a loop has averaged by weights."""
  weights = [
    equivalents.find_mean_weight(gradient_ops.values(x)) for x in gradients
  ]
  return weights[0] if all(x is weights[0] for x in weights) else None
