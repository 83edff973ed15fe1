"""Runs a Keras model's own step in micro-batches.

The whole step is handed to `microbatching/splitting.py`: its losses, masks,
metrics, tapes and updates are just ops there. So nothing here depends on how
the step is written.
"""

import contextlib
import functools
import re
from typing import Callable, FrozenSet, List, NamedTuple, Optional

from tensorflow.python.util import nest

from ..compat.type_aliases import Nest, Tensor
from ..graph import placement
from ..microbatching import all_replicas, batches, planning, splitting, tracing
from ..microbatching.copying import Size
from . import batch_norm, compat

Step = Callable[[Nest], object]

_REMEDY = (
  "For the same weights, use `hr.keras.enable_recomputation` alone, or freeze "
  "the layer if it is a batch norm. To let batch norm normalize each "
  'micro-batch by itself, pass batch_norm="per_micro_batch".'
)


class Options(NamedTuple):
  """The arguments of `enable_microbatching` but for the size."""

  batch_norm: str = "refuse"
  assumed_types: FrozenSet[str] = frozenset()


def run(
  model: compat.Model,
  step: Step,
  data: Nest,
  size: Size,
  options: Options,
  log: Callable[[str], None],
  note_plan: Callable[[planning.Plan, bool], None],
) -> object:
  """Returns what `step(data)` would return, and has the same effects.

  `log` and `note_plan` are those of `splitting.Options`.
  """
  leaves = nest.flatten(data, expand_composites=True)
  shard = _make_shard(data, size)

  def run_step(inputs: List[Tensor]) -> object:
    stand_ins = dict(zip(map(id, shard.tensors), inputs))
    own_leaves = [stand_ins.get(id(x), x) for x in leaves]
    is_separate = options.batch_norm == "per_micro_batch"
    with (
      batch_norm.per_micro_batch(model)
      if is_separate
      else contextlib.nullcontext()
    ):
      return step(
        nest.pack_sequence_as(data, own_leaves, expand_composites=True)
      )

  split_options = splitting.Options(
    size,
    options.assumed_types,
    _REMEDY,
    log,
    functools.partial(_find_layer, model),
    note_plan=note_plan,
  )
  return all_replicas.split(run_step, shard, split_options, only_if_needed=True)


def _make_shard(data: Nest, micro_size: Size) -> tracing.Shard:
  # A sparse or ragged input stays whole, up to the first op that is dense.
  cut = [
    x
    for x in nest.flatten(data)
    if isinstance(x, Tensor) and x.shape.ndims != 0
  ]
  if not cut:
    raise ValueError(
      "Micro-batching needs a dense input or target, with a row for each "
      "example. Pad one of the sparse or ragged tensors."
    )
  cut_ids = set(map(id, cut))
  leaves = nest.flatten(data, expand_composites=True)
  uncut = [x for x in leaves if isinstance(x, Tensor) and id(x) not in cut_ids]
  size = batches.Batch(cut, micro_size).size
  return tracing.Shard(
    cut + uncut, size, placement.current_device(), len(uncut)
  )


def _find_layer(model: compat.Model, op_name: str) -> Optional[str]:
  """Names the innermost layer among the name scopes of an op."""
  names = {layer.name for layer in compat.list_layers(model)} - {model.name}
  for scope in reversed(op_name.split("/")[:-1]):
    # A scope gets a number if its name is taken.
    for name in (scope, re.sub(r"_\d+$", "", scope)):
      if name in names:
        return name
  return None
