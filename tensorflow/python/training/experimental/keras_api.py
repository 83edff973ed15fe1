"""`hr.keras`: micro-batching, recomputation and accumulation for Keras's `fit`.

It supports Keras 3 on TensorFlow, `tf_keras` and Keras 2.15. Importing this
module imports no Keras.
"""

from typing import Optional, Sequence, TypeVar, Union

from ._src.analysis import assumed
from ._src.compat.type_aliases import Nest
from ._src.diagnostics.memory import report
from ._src.keras import compat, split_step, steps
from ._src.recompute import recomputation
from ._src.utils import arguments
from .keras_optimizer import AccumulatingOptimizer

__all__ = [
  "AccumulatingOptimizer",
  "disable",
  "enable_microbatching",
  "enable_recomputation",
  "measure_peak_memory",
]

_Model = TypeVar("_Model", bound=compat.Model)


def enable_microbatching(
  model: _Model,
  micro_batch_size: Union[int, str],
  *,
  memory_budget: Optional[int] = None,
  batch_norm: str = "refuse",
  assume_per_example: Sequence[str] = (),
) -> _Model:
  """Makes `fit` work through each batch in micro-batches, to the same weights.

  That holds for any loss, metric and `train_step`. A loss that couples
  examples, such as a contrastive one, takes two passes. `evaluate`, validation,
  `train_on_batch` and `test_on_batch` are split too.

  >>> dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
  >>> model = hr.keras.enable_microbatching(keras.Sequential([dense]), 2)
  >>> model.compile(keras.optimizers.SGD(0.5), "mse")
  >>> x, y = np.ones([3, 1]), np.array([1.0, 2.0, 6.0])
  >>> history = model.fit(x, y, batch_size=3, verbose=0)
  >>> print(model.get_weights()[0].round(5))
  [[3.]]

  Args:
    model: A Keras model, compiled or not. It is changed in place.
    micro_batch_size: How many examples a replica works on at a time. With
      "auto" it is the most that fit, which is measured at the first step and
      logged. If not even one fits, or batch norm keeps the batch whole,
      activations are recomputed too.
    memory_budget: For "auto", the bytes that one device's tensors may take,
      variables included. None is what the device has free.
    batch_norm: "refuse" raises an error if batch norm in training mode keeps
      most of the model whole. "per_micro_batch" lets it normalize each
      micro-batch by itself, and moves its statistics once per batch, by the
      moments of the whole batch.
    assume_per_example: Op types for which the library has no rule, such as a
      custom op's, and that treat each row of their first axis by itself.

  Returns:
    `model`.
  """
  compat.keras_of(model, "model", "model")
  if micro_batch_size != steps.AUTO:
    micro_batch_size = arguments.check_positive_int(
      "micro_batch_size", micro_batch_size, ' or "auto"'
    )
  if memory_budget is not None:
    memory_budget = arguments.check_positive_int(
      "memory_budget", memory_budget, " (bytes)"
    )
    if micro_batch_size != steps.AUTO:
      raise ValueError('`memory_budget` needs the size "auto". Pass that.')
  splitting = split_step.Options(
    arguments.check_choice(
      "batch_norm", batch_norm, "refuse", "per_micro_batch"
    ),
    assumed.check_op_types(assume_per_example),
  )
  steps.enable(
    model,
    size=micro_batch_size,
    memory_budget=memory_budget,
    splitting=splitting,
  )
  return model


def enable_recomputation(
  model: _Model, *, memory_budget: Optional[int] = None
) -> _Model:
  """Makes `fit` recompute activations in the backward pass, to save memory.

  This is gradient checkpointing. The weights stay the same, with dropout and
  batch norm too. It can be combined with micro-batching.

  >>> layers = [keras.layers.Dense(4, activation="tanh") for _ in range(9)]
  >>> model = hr.keras.enable_recomputation(keras.Sequential(layers))
  >>> model.compile("sgd", "mse")
  >>> print(float(model.train_on_batch(np.zeros([2, 4]), np.ones([2, 4]))))
  1.0

  Args:
    model: A Keras model, compiled or not. It is changed in place.
    memory_budget: The bytes that activations may take. Only as much is
      recomputed as that needs. None saves the most memory.

  Returns:
    `model`.
  """
  compat.keras_of(model, "model", "model")
  recomputation.check_options("auto", memory_budget)
  steps.enable(model, recomputes=True, activation_budget=memory_budget)
  return model


def measure_peak_memory(
  model: compat.Model, x: Nest, y: Nest = None, sample_weight: Nest = None
) -> report.PeakMemory:
  """Reports the most memory that a training step on one batch holds.

  The step is the one that `fit` would run, with any micro-batches and
  recomputation. No weight, slot or metric changes. Under XLA nothing runs,
  since the compiler knows the answer.

  >>> model = keras.Sequential([keras.layers.Dense(1024)])
  >>> model.compile("sgd", "mse")
  >>> x, y = np.ones([8, 1024], "f"), np.ones([8, 1024], "f")
  >>> report = hr.keras.measure_peak_memory(model, x, y)
  >>> max(report.total_bytes.values()) > 4 * 2**20
  True

  Args:
    model: A compiled Keras model.
    x: One replica's batch of inputs, as `train_on_batch` takes it.
    y: Their targets, if any.
    sample_weight: Their weights, if any.

  Returns:
    A report like that of `hr.measure_peak_memory`. `largest` lists the largest
    activations, and `results` is None.
  """
  keras = compat.keras_of(model, "model", "model")
  if getattr(model, "optimizer", None) is None:
    raise ValueError("The model has no optimizer. Call `compile` first.")
  data = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
  return steps.measure(model, compat.convert_arrays(data, keras))


def disable(model: _Model) -> _Model:
  """Undoes `enable_microbatching` and `enable_recomputation`; returns `model`.

  >>> model = hr.keras.enable_recomputation(keras.Sequential())
  >>> hr.keras.disable(model).train_step.__name__
  'train_step'
  """
  compat.keras_of(model, "model", "model")
  steps.disable(model)
  return model
