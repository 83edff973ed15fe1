"""Puts our steps in place of a model's `train_step` and `test_step`.

They are attributes of the instance that Keras does not track, so the model's
class, its config and its files stay stock.
"""

import functools
from typing import Callable, Dict, List, NamedTuple, Optional

from tensorflow.python.eager import backprop, context
from tensorflow.python.platform import tf_logging
from tensorflow.python.util import nest

from ..compat import tf_graphs, tf_tracing
from ..compat.type_aliases import Nest, Tensor
from ..recompute import recomputation
from . import compat, hooks, patches, split_step

_NAMES = ("train_step", "test_step")


class Options(NamedTuple):
  """What is enabled for a model."""

  splitting: Optional[split_step.Options] = None
  recomputes: bool = False
  memory_budget: Optional[int] = None


def enable(model: compat.Model, **changes: object) -> None:
  """Changes some of the model's `Options`."""
  current = vars(model).get("train_step")
  options = getattr(current, "headroom_options", Options())
  disable(model)
  for name in _NAMES:
    vars(model)[name] = _replacement(model, name, options._replace(**changes))  # type: ignore[arg-type]


def disable(model: compat.Model) -> None:
  for name in _NAMES:
    before = getattr(vars(model).get(name), "headroom_replaced", None)
    if before is not None:
      del vars(model)[name]
      vars(model).update(before)
  compat.forget_traces(model)


def _replacement(
  model: compat.Model, name: str, options: Options
) -> Callable[[Nest], object]:
  stock = getattr(model, name)

  def step(data: Nest) -> object:
    is_needed = options.splitting is not None or name == "train_step"
    if not is_needed:
      return stock(data)
    if context.executing_eagerly():
      raise RuntimeError(
        "Micro-batching and recomputation work on the traced step, and this one"
        " runs eagerly. Compile with run_eagerly=False, or call "
        "`hr.keras.disable(model)` to debug."
      )
    inlined = tf_tracing.inline_function(stock)
    backward = _Backward(options, data)
    if options.splitting is not None:
      return split_step.run(
        model, inlined, data, options.splitting, backward.on_gradient
      )
    with hooks.differentiating(backward):
      logs = inlined(data)
    if not backward.was_used and model.trainable_weights:
      tf_logging.warning(
        "Nothing is recomputed, since `train_step` itself asks no "
        "`tf.GradientTape` for the gradient by a variable."
      )
    return logs

  before: Dict[str, object] = {
    k: v for k, v in vars(model).items() if k == name
  }
  vars(step).update(headroom_options=options, headroom_replaced=before)
  return tf_tracing.skip_autograph(step)


class _Backward:
  """Builds the backward passes of one trace, with recomputation if it is on."""

  def __init__(self, options: Options, data: Nest) -> None:
    self._options = options
    self._data = [x for x in nest.flatten(data) if x is not None]
    self._passes = 0
    self.was_used = False

  def on_gradient(
    self,
    stock: compat.Stock,
    tape: backprop.GradientTape,
    target: Tensor,
    sources: object,
    *args: object,
    **kwargs: object,
  ) -> object:
    flat = nest.flatten(sources)
    differentiate = functools.partial(stock, tape, target)
    with patches.directed_to(None):
      if not (self._options.recomputes and any(map(compat.is_variable, flat))):
        return differentiate(sources, *args, **kwargs)
      self.was_used = True
      backward = recomputation.begin(target, memory_budget=self._budget())
      gradients = backward.finish(
        differentiate(flat, *args, **kwargs), list(map(compat.raw, flat))
      )
    return nest.pack_sequence_as(sources, gradients)

  def _budget(self) -> Optional[int]:
    """None, which saves the most, where Keras leaves a size open."""
    options = self._options
    if options.memory_budget is None:
      return None
    self._passes += 1
    # All micro-batches but the last, which is traced first, have one size.
    is_looped = options.splitting is not None and self._passes > 1
    shapes: List[bool] = [
      tf_graphs.is_symbolic(x) and x.shape[int(is_looped) :].is_fully_defined()
      for x in self._data
    ]
    if all(shapes):
      return options.memory_budget
    if is_looped or options.splitting is None:
      tf_logging.warning(
        "`memory_budget` cannot be checked for batches of unknown shape, so as "
        "much as possible is recomputed. Batch a `tf.data.Dataset` with "
        "drop_remainder=True, and pad to one length."
      )
    return None
