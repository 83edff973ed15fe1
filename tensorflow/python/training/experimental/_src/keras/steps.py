"""Wraps a model's `train_step` and `test_step`, to split or to recompute them.

The wrappers are attributes of the instance that Keras does not track. So the
model's class, its config and its saved files stay as they were.
"""

import functools
import types
from typing import Any, Callable, Dict, NamedTuple, Optional, Union

from tensorflow.python.eager import backprop, context
from tensorflow.python.platform import tf_logging
from tensorflow.python.util import nest

from ..compat import patches, tf_graphs, tf_tracing
from ..compat.type_aliases import Nest, Tensor
from ..diagnostics.memory import report
from ..microbatching import planning
from ..recompute import recomputation
from ..utils import warn
from . import compat, dispatch, meter, sizing, split_step
from .meter import Setting

AUTO = "auto"
_WRAPPED_NAMES = (
  "compile",
  "train_step",
  "test_step",
  "make_train_function",
  "make_test_function",
)


class Options(NamedTuple):
  """The features that are enabled for a model.

  Attributes:
    size: The size of a micro-batch, `AUTO`, or None for no split.
    memory_budget: For `AUTO`, the bytes that a step may take.
    splitting: How to split.
    recomputes: Whether activations are recomputed at any size.
    activation_budget: The `memory_budget` of `enable_recomputation`.
  """

  size: Union[int, str, None] = None
  memory_budget: Optional[int] = None
  splitting: split_step.Options = split_step.Options()
  recomputes: bool = False
  activation_budget: Optional[int] = None


def enable(model: compat.Model, **changes: Any) -> None:
  """Changes some of the model's `Options`, and keeps the others."""
  current = _find_train_step(model)
  disable(model)
  options, log = current.options._replace(**changes), warn.Log()
  train = _Step(model, "train", options, log)
  test = _Step(model, "test", options, log, train.settings)
  if options.size == AUTO:
    _wrap(model, "compile", _forget_at_compile(model.compile, train, test))
  for step in train, test:
    _wrap(model, step.kind + "_step", step.run, step)
    if options.size == AUTO:
      maker = dispatch.make_maker(model, step.kind, step.settings)
      _wrap(model, f"make_{step.kind}_function", maker)


def disable(model: compat.Model) -> None:
  """Gives the model its own steps back."""
  _unwrap(model)
  compat.clear_traces(model)


def _unwrap(model: compat.Model) -> None:
  for name in _WRAPPED_NAMES:
    wrapper = _find_wrapper(model, name)
    if wrapper is not None:
      del vars(model)[name]
      vars(model).update(wrapper.replaced)


def measure(model: compat.Model, data: Nest) -> report.PeakMemory:
  """Reports on the model's training step, as it is enabled now."""
  return _find_train_step(model).measure(data)


class _Wrapper(NamedTuple):
  """A method that this module has given to a model.

  Attributes:
    function: The function that is bound to the model.
    replaced: The instance's own earlier method, if it had one, by its name.
    step: The step that the method runs, if it is one.
  """

  function: Callable[..., Any]
  replaced: Dict[str, object]
  step: Optional["_Step"]


def _wrap(
  model: compat.Model,
  name: str,
  replacement: Callable[..., Any],
  step: Optional["_Step"] = None,
) -> None:
  def method(instance: compat.Model, *args: object, **kwargs: object) -> Any:
    if instance is model:
      return replacement(*args, **kwargs)
    # A deep copy has bound this method anew, and must not train the original.
    _unwrap(instance)
    return getattr(instance, name)(*args, **kwargs)

  function = tf_tracing.skip_autograph(method)
  replaced = {name: vars(model)[name]} if name in vars(model) else {}
  vars(function)["headroom_wrapper"] = _Wrapper(function, replaced, step)
  vars(model)[name] = types.MethodType(function, model)


def _find_wrapper(model: compat.Model, name: str) -> Optional[_Wrapper]:
  """Returns the model's method of that name, if it is one of this module's."""
  function = getattr(vars(model).get(name), "__func__", None)
  wrapper = getattr(function, "headroom_wrapper", None)
  # A user's `functools.wraps` copies that attribute to another function.
  return wrapper if wrapper and wrapper.function is function else None


def _forget_at_compile(
  compile_model: Callable[..., Any], *steps: "_Step"
) -> Callable[..., Any]:
  """Other trainable weights, losses or optimizers need a new search."""

  def compile_anew(*args: object, **kwargs: object) -> Any:
    for step in steps:
      step.settings.forget()
    return compile_model(*args, **kwargs)

  return compile_anew


def _find_train_step(model: compat.Model) -> "_Step":
  wrapper = _find_wrapper(model, "train_step")
  if wrapper and wrapper.step and wrapper.step.model is model:
    return wrapper.step
  return _Step(model, "train", Options(), warn.Log())


class _Step:
  """A model's own `train_step` or `test_step`, and how it is to run."""

  def __init__(
    self,
    model: compat.Model,
    kind: str,
    options: Options,
    log: warn.Log,
    training_settings: Optional[dispatch.Settings] = None,
  ) -> None:
    self.kind, self.options = kind, options
    self.settings = dispatch.Settings(self._choose, training_settings)
    self.model, self._log = model, log
    self._original = getattr(model, kind + "_step")

  def run(self, data: Nest) -> object:
    if self.options.size is None and self.kind == "test":
      return self._original(data)  # It has no backward pass to recompute for.
    _check_traced(context.executing_eagerly())
    return self._trace(data, self._find_setting(), lambda *_: None)

  def measure(self, data: Nest) -> report.PeakMemory:
    step_meter, size = self._make_meter(data), self.options.size
    setting = Setting(
      size if isinstance(size, int) else None, self.options.recomputes
    )
    if size == AUTO:
      shapes = dispatch.list_shapes(self.model, data)
      setting = self.settings.find(data, shapes).setting
    return step_meter.report_on(setting)

  def _find_setting(self) -> Setting:
    size = self.options.size
    if not isinstance(size, str):
      return Setting(size, self.options.recomputes)
    if self.settings.current is None:
      raise ValueError(
        'The size "auto" is chosen by `fit`, `evaluate` and their `_on_batch` '
        "forms. To call the step yourself, pass a number as the size."
      )
    return self.settings.current

  def _make_meter(self, data: Nest) -> meter.Meter:
    _check_traced(self.model.run_eagerly)
    return meter.Meter(self.model, self._trace, data, self.kind == "train")

  def _choose(self, data: Nest) -> sizing.Choice:
    recomputes = self.options.recomputes and self.kind == "train"
    budget = self.options.memory_budget
    choice = sizing.choose(self._make_meter(data), budget, recomputes)
    tf_logging.info("%s", choice.description)
    return choice

  def _trace(
    self,
    data: Nest,
    setting: Setting,
    note_plan: Callable[[planning.Plan, bool], None],
  ) -> object:
    model, options = self.model, self.options
    step = tf_tracing.inline_function(self._original)
    if setting.recomputes and self.kind == "train":
      choose_budget = functools.partial(
        _choose_budget, options.activation_budget, setting.size is not None
      )
      step = functools.partial(_run_recomputed, model, step, choose_budget)
    if setting.size is None:
      return step(data)
    return split_step.run(
      model,
      step,
      data,
      setting.size,
      options.splitting,
      self._log.info_once,
      note_plan,
    )


def _check_traced(runs_eagerly: bool) -> None:
  if runs_eagerly:
    raise RuntimeError(
      "Micro-batching and recomputation work on the traced step, and this one"
      " runs eagerly. Compile with run_eagerly=False, or call "
      "`hr.keras.disable(model)` to debug."
    )


def _run_recomputed(
  model: compat.Model,
  step: split_step.Step,
  choose_budget: Callable[[Nest], Optional[int]],
  data: Nest,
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
    budget = choose_budget(data)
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


def _choose_budget(
  budget: Optional[int], is_split: bool, data: Nest
) -> Optional[int]:
  """Returns the user's budget, or None if the inputs' sizes are unknown.

  With None, as much as possible is recomputed.
  """
  # Micro-batches have a known size even if the batch has none.
  first_axis = int(is_split)
  if budget is None or all(
    tf_graphs.is_symbolic(x) and x.shape[first_axis:].is_fully_defined()
    for x in nest.flatten(data)
    if x is not None
  ):
    return budget
  tf_logging.warning(
    "`memory_budget` cannot be checked for batches of unknown shape, so as "
    "much as possible is recomputed. Batch a `tf.data.Dataset` with "
    "drop_remainder=True, and pad to one length."
  )
  return None
