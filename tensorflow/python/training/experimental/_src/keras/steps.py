"""Wraps a model's `train_step` and `test_step`, to split or to recompute them.

The wrappers are attributes of the instance that Keras does not track. So the
model's class, its config and its saved files stay as they were.
"""

import functools
from typing import Any, Callable, NamedTuple, Optional

from tensorflow.python.eager import backprop, context
from tensorflow.python.platform import tf_logging
from tensorflow.python.util import nest

from ..compat import tf_graphs, tf_tracing
from ..compat.type_aliases import Nest, Tensor
from ..recompute import recomputation
from . import compat, patches, split_step

_STEP_NAMES = ("train_step", "test_step")


class Options(NamedTuple):
  """The features that are enabled for a model."""

  splitting: Optional[split_step.Options] = None
  recomputes: bool = False
  memory_budget: Optional[int] = None


def enable(model: compat.Model, **changes: Any) -> None:
  """Changes some of the model's `Options`, and keeps the others."""
  current_step = vars(model).get("train_step")
  options = getattr(current_step, "headroom_options", Options())
  disable(model)
  for name in _STEP_NAMES:
    vars(model)[name] = _wrap_step(model, name, options._replace(**changes))


def disable(model: compat.Model) -> None:
  """Gives the model its own steps back."""
  for name in _STEP_NAMES:
    replaced = getattr(vars(model).get(name), "headroom_replaced", None)
    if replaced is not None:
      del vars(model)[name]
      vars(model).update(replaced)
  compat.clear_traces(model)


def _wrap_step(
  model: compat.Model, name: str, options: Options
) -> Callable[[Nest], object]:
  original_step = getattr(model, name)

  def step(data: Nest) -> object:
    if options.splitting is None and name == "test_step":
      return original_step(data)  # It has no backward pass to recompute for.
    if context.executing_eagerly():
      raise RuntimeError(
        "Micro-batching and recomputation work on the traced step, and this one"
        " runs eagerly. Compile with run_eagerly=False, or call "
        "`hr.keras.disable(model)` to debug."
      )
    traced_step = tf_tracing.inline_function(original_step)
    if options.recomputes and name == "train_step":
      traced_step = functools.partial(
        _run_recomputed, model, traced_step, options
      )
    if options.splitting is None:
      return traced_step(data)
    return split_step.run(model, traced_step, data, options.splitting)

  # If the instance had a step of its own, `disable` must put that back.
  replaced = {name: vars(model)[name]} if name in vars(model) else {}
  vars(step).update(headroom_options=options, headroom_replaced=replaced)
  return tf_tracing.skip_autograph(step)


def _run_recomputed(
  model: compat.Model, step: split_step.Step, options: Options, data: Nest
) -> object:
  """Runs a step whose tapes recompute activations when they differentiate."""
  passes = []

  def differentiate(
    original: compat.OriginalFn,
    tape: backprop.GradientTape,
    target: Tensor,
    sources: object,
    *args: object,
    **kwargs: object,
  ) -> object:
    flat_sources = nest.flatten(sources)
    if not any(map(compat.is_variable, flat_sources)):
      return original(tape, target, sources, *args, **kwargs)
    budget = _choose_budget(options, data)
    passes.append(recomputation.begin(target, memory_budget=budget))
    gradients = passes[-1].finish(
      original(tape, target, flat_sources, *args, **kwargs),
      list(map(compat.unwrap_variable, flat_sources)),
    )
    return nest.pack_sequence_as(sources, gradients)

  with patches.intercept(backprop.GradientTape, "gradient", differentiate):
    logs = step(data)
  if not passes and model.trainable_weights:
    tf_logging.warning(
      "Nothing is recomputed. In `train_step` itself, take the gradients of "
      "the variables from a `tf.GradientTape`."
    )
  return logs


def _choose_budget(options: Options, data: Nest) -> Optional[int]:
  """Returns the user's budget, or None if the inputs' sizes are unknown.

  With None, as much as possible is recomputed.
  """
  # Micro-batches have a known size even if the batch has none.
  first_axis = 0 if options.splitting is None else 1
  if options.memory_budget is None or all(
    tf_graphs.is_symbolic(x) and x.shape[first_axis:].is_fully_defined()
    for x in nest.flatten(data)
    if x is not None
  ):
    return options.memory_budget
  tf_logging.warning(
    "`memory_budget` cannot be checked for batches of unknown shape, so as "
    "much as possible is recomputed. Batch a `tf.data.Dataset` with "
    "drop_remainder=True, and pad to one length."
  )
  return None
