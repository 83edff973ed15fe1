"""Runs each batch of `fit` or `evaluate` with a setting that fits its shapes.

A traced step never sees the sizes of a real batch. So the batches are taken
from the iterator here, in Python, and each is handed to the function that Keras
has made for its setting.
"""

import contextlib
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple

import numpy as np
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.util import nest

from ..compat.type_aliases import Nest
from ..diagnostics import heap_trimmer
from . import compat
from .meter import Setting
from .sizing import Choice

Shapes = List[Tuple[int, ...]]


class _OneBatch(NamedTuple):
  """Stands in for an iterator, both for `next` and for a `for` loop."""

  data: Nest

  def __next__(self) -> Nest:
    return self.data


class Settings:
  """The settings that have been chosen for one step of a model.

  Attributes:
    current: The setting of the batch that is being run, or None.
  """

  def __init__(
    self,
    choose: Callable[[Nest], Choice],
    fallback: Optional["Settings"] = None,
  ) -> None:
    """A batch that fits a setting of `fallback` needs no search."""
    self.current: Optional[Setting] = None
    self._choose, self._fallback = choose, fallback
    self._chosen: List[Tuple[Shapes, Choice]] = []

  def find(self, data: Nest, shapes: Shapes) -> Choice:
    """Returns the choice for a batch that was no smaller, or a new one."""
    choice = self._look_up(shapes)
    if choice is None and self._fallback is not None:
      choice = self._fallback._look_up(shapes)
    if choice is None:
      choice = self._choose(data)
      self._chosen.append((shapes, choice))
    return choice

  def forget(self) -> None:
    self._chosen.clear()

  def _look_up(self, shapes: Shapes) -> Optional[Choice]:
    # An entry is added only if no earlier one covers its batch.
    return next(
      (x for known, x in self._chosen if _is_within(shapes, known)), None
    )


def _is_within(shapes: Shapes, limits: Shapes) -> bool:
  return len(shapes) == len(limits) and all(
    len(shape) == len(limit) and all(a <= b for a, b in zip(shape, limit))
    for shape, limit in zip(shapes, limits)
  )


def make_maker(
  model: compat.Model, kind: str, settings: Settings
) -> Callable[..., Any]:
  """Returns what replaces `make_train_function` or `make_test_function`.

  Args:
    model: The model.
    kind: "train" or "test".
    settings: The settings of that step.
  """
  make_original, name = (
    getattr(model, f"make_{kind}_function"),
    kind + "_function",
  )

  def make(force: bool = False) -> Any:
    if force or getattr(model, name) is None:
      functions: Dict[Setting, Any] = {}

      def run_batch(data: Nest) -> object:
        setting, _, limit = _agree_with_workers(
          model.distribute_strategy,
          lambda: settings.find(data, list_shapes(model, data)),
        )
        if setting not in functions:
          functions[setting] = compat.make_single_step(
            model, name, make_original
          )
        with contextlib.ExitStack() as cleanups:
          settings.current = setting
          cleanups.callback(setattr, settings, "current", None)
          if limit is not None:
            cleanups.callback(
              heap_trimmer.HeapTrimmer(allowed_bytes=limit).close
            )
          return functions[setting](_OneBatch(data))

      def run(iterator: Any) -> object:
        logs = run_batch(next(iterator))
        for _, data in zip(
          range(compat.steps_per_execution(model) - 1), iterator
        ):
          logs = run_batch(data)
        return logs

      vars(model)[name] = run
    return getattr(model, name)

  return make


def _agree_with_workers(strategy: Any, choose: Callable[[], Choice]) -> Choice:
  """Returns this worker's choice, with the setting that fits on all workers.

  Workers pair their collective ops by their order, so all must run the same
  function. If one worker has no setting, all raise, so that none waits forever.
  """
  num_replicas = strategy.num_replicas_in_sync
  if num_replicas == 1 or num_replicas == len(strategy.extended.worker_devices):
    return choose()

  def gather(size: float, recomputes: bool) -> np.ndarray:
    row = ops.convert_to_tensor([[size, float(recomputes)]], dtypes.float32)
    rows = strategy.experimental_distribute_values_from_function(lambda _: row)
    return strategy.gather(rows, axis=0).numpy().T

  try:
    choice = choose()
  except ValueError:
    gather(0, False)
    raise
  own = choice.setting
  sizes, recomputes = gather(
    own.size if isinstance(own.size, int) else np.inf, own.recomputes
  )
  if not sizes.min():
    raise ValueError(
      "Another worker found no micro-batch size for its batch. Read its own "
      "error for the cause and the remedy."
    )
  size = None if np.isinf(sizes.min()) else int(sizes.min())
  return choice._replace(setting=Setting(size, bool(recomputes.any())))


def list_shapes(model: compat.Model, data: Nest) -> Shapes:
  """Returns the shapes that the fullest local replica gets."""
  shapes = []
  for leaf in nest.flatten(data):
    copies = model.distribute_strategy.experimental_local_results(leaf)
    parts = [nest.flatten(x, expand_composites=True) for x in copies]
    for each in zip(*parts):
      shapes.append(
        tuple(map(max, zip(*(getattr(x, "shape", ()) for x in each))))
      )
  return shapes
