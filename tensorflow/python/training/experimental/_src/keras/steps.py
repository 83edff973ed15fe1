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
from . import compat, hooks, patches, split_step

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
    inlined_step = tf_tracing.inline_function(original_step)
    backward = _BackwardPasses(options, data)
    if options.splitting is not None:
      return split_step.run(
        model, inlined_step, data, options.splitting, backward.on_gradient
      )
    with hooks.intercept_gradients(backward):
      logs = inlined_step(data)
    if not backward.has_recomputed and model.trainable_weights:
      tf_logging.warning(
        "Nothing is recomputed. In `train_step` itself, take the gradients of "
        "the variables from a `tf.GradientTape`."
      )
    return logs

  # If the instance had a step of its own, `disable` must put that back.
  replaced = {name: vars(model)[name]} if name in vars(model) else {}
  vars(step).update(headroom_options=options, headroom_replaced=replaced)
  return tf_tracing.skip_autograph(step)


class _BackwardPasses:
  """Builds the backward passes of one trace, with recomputation if it is on."""

  def __init__(self, options: Options, data: Nest) -> None:
    self._options = options
    self._inputs = [x for x in nest.flatten(data) if x is not None]
    self.has_recomputed = False

  def on_gradient(
    self,
    original: compat.OriginalFn,
    tape: backprop.GradientTape,
    target: Tensor,
    sources: object,
    *args: object,
    **kwargs: object,
  ) -> object:
    flat_sources = nest.flatten(sources)
    has_variables = any(map(compat.is_variable, flat_sources))
    differentiate = functools.partial(original, tape, target)
    with patches.direct_calls_to(None):
      if not (self._options.recomputes and has_variables):
        return differentiate(sources, *args, **kwargs)
      budget = self._choose_budget(is_first_pass=not self.has_recomputed)
      self.has_recomputed = True
      backward = recomputation.begin(target, memory_budget=budget)
      gradients = backward.finish(
        differentiate(flat_sources, *args, **kwargs),
        list(map(compat.unwrap_variable, flat_sources)),
      )
    return nest.pack_sequence_as(sources, gradients)

  def _choose_budget(self, is_first_pass: bool) -> Optional[int]:
    """Returns the user's budget, or None if the inputs' sizes are unknown.

    With None, as much as possible is recomputed.
    """
    options = self._options
    if options.memory_budget is None:
      return None
    # The last micro-batch is traced first. The others, which are in the loop,
    # have a known size even if the batch has none.
    is_in_loop = options.splitting is not None and not is_first_pass
    first_axis = 1 if is_in_loop else 0
    if all(
      tf_graphs.is_symbolic(x) and x.shape[first_axis:].is_fully_defined()
      for x in self._inputs
    ):
      return options.memory_budget
    if is_in_loop or options.splitting is None:
      tf_logging.warning(
        "`memory_budget` cannot be checked for batches of unknown shape, so as "
        "much as possible is recomputed. Batch a `tf.data.Dataset` with "
        "drop_remainder=True, and pad to one length."
      )
    return None
