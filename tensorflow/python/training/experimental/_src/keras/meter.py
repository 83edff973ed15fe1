"""Measures the memory of a Keras step on one batch, without training.

Under XLA the compiler is asked. Otherwise a copy of the step runs that writes
nothing. It takes only as many rows of the batch as two micro-batches have; the
tensors that exist for the whole batch are estimated from their shapes.
"""

import collections
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple

from tensorflow.python.eager import def_function
from tensorflow.python.framework import dtypes, errors, ops, tensor_spec
from tensorflow.python.util import nest

from ..compat import tf_functions, tf_tracing, tf_variables
from ..compat.type_aliases import Nest, Variable
from ..diagnostics.memory import (
  categories,
  compiled,
  devices,
  dry_function,
  gauges,
  report,
  step_costs,
)
from ..graph import placement, tensor_sizes
from ..microbatching import planning
from ..microbatching.copying import Size
from . import compat

BATCH = "the batch"
_OPTIMIZER = "optimizer slots and gradient sums"
_TEMPORARIES = "activations, gradients and other temporaries"
# A softmax loss holds about this many tensors of its logits' size.
_COPIES_OF_LOGITS = 3
_NOTABLE_SHARE = 1 / 3
CHUNK_LOGITS = (
  "The logits are much of the peak. Compute the loss with "
  "`hr.chunked_softmax_cross_entropy`."
)
OFFLOAD = (
  "The optimizer's state is much of the peak. Keep it on the host, with "
  '`hr.keras.AccumulatingOptimizer(optimizer, steps, offload="all")`.'
)


class Setting(NamedTuple):
  """How a step runs. A size of None leaves the batch whole."""

  size: Optional[Size]
  recomputes: bool


# Traces the step on some data. The last argument is given the plan of a split,
# and whether that saves memory.
Trace = Callable[[Nest, Setting, Callable[[planning.Plan, bool], None]], object]


class Meter:
  """Measures one step of a model, for the batch of one replica.

  Attributes:
    batch_size: The number of its examples.
    is_training: Whether the step has a backward pass.
    is_compiled: Whether XLA compiles the step.
    device: The device that is measured.
    num_local_replicas: The number of replicas in this process.
    gauge: Measures the device, after `warm_up`.
    costs: The estimates from the step's shapes, once it has been split.
    can_split: Whether micro-batches save memory, as far as is known.
    refusal: If they do not, the cause and the remedy.
  """

  def __init__(
    self, model: compat.Model, trace: Trace, data: Nest, is_training: bool
  ) -> None:
    self._model, self._trace, self.is_training = model, trace, is_training
    self._strategy = model.distribute_strategy
    self._data = nest.map_structure(self._take_local, data)
    self.num_local_replicas = 1
    if self._strategy.num_replicas_in_sync > 1:
      self.num_local_replicas = len(self._strategy.extended.worker_devices)
    self._variables: Dict[int, Variable] = {}
    self._dry_steps: Dict[Tuple[bool, bool], Callable[[int], object]] = {}
    # A tensor with another first dimension is shared by all the examples.
    sizes = compat.list_first_dimensions(self._data)
    self._takes_any_size = len(set(sizes)) <= 1
    self.batch_size = max(sizes, key=lambda x: (sizes.count(x), x), default=1)
    self.is_compiled = (
      bool(model.jit_compile) and self._strategy.num_replicas_in_sync == 1
    )
    self.costs: Optional[step_costs.Costs] = None
    self.can_split, self.refusal = True, ""
    self.gauge: gauges.Gauge

  @property
  def device(self) -> str:
    # An optimizer with `offload` may keep more on the host than that.
    sizes = self._sum_by_device(self._model.weights or self._list_variables())
    return max(
      sizes, key=sizes.__getitem__, default=ops.convert_to_tensor(0.0).device
    )

  def _take_local(self, leaf: Any) -> Any:
    leaf = self._strategy.experimental_local_results(leaf)[0]
    return compat.convert_input(leaf)

  def prepare(self, recomputes: bool) -> None:
    """Traces the split step, which sets `costs` and `can_split`.

    The model's and the optimizer's variables exist afterwards.
    """
    try:
      if self.is_compiled:
        self._trace_function(recomputes, True)
      else:
        self._find_dry_step(recomputes, True)
    except Exception as error:
      # A fault of the step itself will show again in `prepare_whole`.
      self.can_split, self.refusal = False, str(error).strip()

  def prepare_whole(self, recomputes: bool) -> None:
    """Like `prepare`, for a step that cannot be split."""
    if self.is_compiled:
      self._trace_function(recomputes, False)
    else:
      self._find_dry_step(recomputes, False)

  def list_held(self) -> List[Tuple[str, int]]:
    """Returns the (label, bytes) pairs of what exists between two steps."""
    device = self.device
    total = self._sum_by_device(self._list_variables())[device]
    own = self._sum_by_device(self._model.weights)[device]
    leaves = nest.flatten(self._data, expand_composites=True)
    batch = sum(_count_bytes(x) for x in leaves if x is not None)
    return [
      (categories.VARIABLES, own),
      (_OPTIMIZER, total - own),
      (BATCH, batch),
    ]

  def count_held(self) -> int:
    return sum(size for _, size in self.list_held())

  def count_trained(self) -> int:
    return self._sum_by_device(self._model.trainable_weights)[self.device]

  def measure(self, setting: Setting, num_examples: int) -> int:
    """Returns a step's peak in bytes, with the variables and the batch.

    Args:
      setting: How the step runs.
      num_examples: Without a split, how many of the examples the step takes.
    """
    if self.is_compiled:
      return self._ask_compiler(setting)
    is_split = setting.size is not None
    size = setting.size if isinstance(setting.size, int) else num_examples
    run = self._find_dry_step(setting.recomputes, is_split)
    growth = self.gauge.measure_growth(lambda: run(size))
    if devices.is_cpu(self.device):  # The replicas share the process's memory.
      growth //= self.num_local_replicas
    if is_split and self.costs:
      growth += self.costs.estimate_whole(self.batch_size)
      growth -= self.costs.estimate_whole(self._count_rows(size, is_split))
    return self.count_held() + growth

  def warm_up(self, setting: Setting) -> None:
    """Runs one example, since a first run also optimizes the graph."""
    if not self.is_compiled:
      self._find_dry_step(setting.recomputes, setting.size is not None)(1)
    self.gauge = gauges.Gauge(self.device)

  def report_on(self, setting: Setting) -> report.PeakMemory:
    """Measures a step on the whole batch."""
    size = self.batch_size
    if isinstance(setting.size, int):
      size = min(setting.size, size)
    self.prepare(setting.recomputes)
    if size == self.batch_size or not self.can_split:
      size, setting = self.batch_size, setting._replace(size=None)
      self.prepare_whole(setting.recomputes)
    self.warm_up(setting)
    return self.make_report(self.measure(setting, size), size)

  def make_report(self, peak: int, num_examples: int) -> report.PeakMemory:
    """Describes a peak at which `num_examples` are in flight."""
    device, rows = self.device, self.list_held()
    temporaries = max(peak - self.count_held(), 0)
    rows = sorted([*rows, (_TEMPORARIES, temporaries)], key=lambda x: -x[1])
    lines = [f"{report.format_bytes(peak)}  at the peak on {device}"]
    lines += report.format_rows([x for x in rows if x[1]], peak)
    largest = [
      (name, size * num_examples)
      for name, size in (self.costs.largest if self.costs else [])
    ]
    if self.are_logits_notable(temporaries, num_examples):
      lines.append(CHUNK_LOGITS)
    if self.is_state_notable(peak):
      lines.append(OFFLOAD)
    return report.PeakMemory(
      None,
      {device: peak},
      {device: temporaries},
      {device: largest},
      True,
      ["\n".join(lines)],
    )

  def are_logits_notable(self, temporaries: int, num_examples: int) -> bool:
    logits = self.costs.logits * num_examples if self.costs else 0
    return _COPIES_OF_LOGITS * logits > _NOTABLE_SHARE * temporaries

  def is_state_notable(self, peak: float) -> bool:
    """Whether offloading the optimizer's state would lower the peak much."""
    state = dict(self.list_held())[_OPTIMIZER]
    return state > _NOTABLE_SHARE * peak and not placement.is_host(self.device)

  def _ask_compiler(self, setting: Setting) -> int:
    step = def_function.function(
      tf_tracing.skip_autograph(
        lambda data: self._trace(data, setting, self._note_plan)
      ),
      jit_compile=True,
    )
    with self._strategy.scope():
      return compiled.count_bytes(step, self._data)

  def _note_plan(self, plan: planning.Plan, saves_memory: bool) -> None:
    self.costs = self.costs or step_costs.Costs(plan)
    self.can_split = saves_memory

  def _count_rows(self, size: int, is_split: bool) -> int:
    rows = size * (1 + is_split) if self._takes_any_size else self.batch_size
    return min(rows, self.batch_size)

  def _find_dry_step(
    self, recomputes: bool, is_split: bool
  ) -> Callable[[int], object]:
    """Returns a function that runs the step at a size, and writes nothing."""
    if (recomputes, is_split) not in self._dry_steps:
      dry_step = dry_function.remove_writes(
        self._trace_function(recomputes, is_split),
        self._strategy.num_replicas_in_sync,
      )

      def run(size: int) -> object:
        data = self._data
        if self._takes_any_size:
          data = compat.take_rows(data, self._count_rows(size, is_split))
        leaves = nest.flatten([data, ops.convert_to_tensor(size)], True)
        try:
          return dry_step(*(x for x in leaves if x is not None))
        except errors.InvalidArgumentError:
          if not self._takes_any_size:
            raise
        # The step may hold a constant of the batch's size, as `tf.eye` makes.
        self._takes_any_size = False
        self._dry_steps.clear()
        return self._find_dry_step(recomputes, is_split)(size)

      self._dry_steps[recomputes, is_split] = run
    return self._dry_steps[recomputes, is_split]

  def _trace_function(self, recomputes: bool, is_split: bool) -> Any:
    """Traces the step for any number of rows or, if that fails, for all."""

    @tf_tracing.skip_autograph
    def step(data: Nest, size: Size) -> object:
      setting = Setting(size if is_split else None, recomputes)
      run = tf_tracing.skip_autograph(
        lambda: self._trace(data, setting, self._note_plan)
      )
      logs = self._strategy.run(run)
      return self._strategy.experimental_local_results(logs)

    specs = nest.map_structure(
      lambda x: tf_functions.describe_batch(x, self._takes_any_size), self._data
    )
    try:
      with self._strategy.scope():
        traced = def_function.function(step).get_concrete_function(
          specs, tensor_spec.TensorSpec([], dtypes.int32)
        )
    except (TypeError, ValueError):
      if not (self._takes_any_size and (self.can_split or not is_split)):
        raise
      self._takes_any_size = False  # The step may read `x.shape[0]`.
      return self._trace_function(recomputes, is_split)
    self._variables.update((id(x), x) for x in traced.variables)
    return traced

  def _list_variables(self) -> List[Variable]:
    return [*self._variables.values(), *self._model.weights]

  def _sum_by_device(self, variables: List[Variable]) -> Dict[str, int]:
    copies = {
      id(copy): copy
      for variable in variables
      for copy in tf_variables.components(compat.unwrap_variable(variable))
    }
    sizes: Dict[str, int] = collections.Counter()
    for copy in copies.values():
      sizes[copy.device] += _count_bytes(copy)
    return sizes


def _count_bytes(tensor: Any) -> int:
  return tensor_sizes.static_bytes(tensor.shape, tensor.dtype) or 0
