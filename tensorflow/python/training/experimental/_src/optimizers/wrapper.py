"""The base class of the optimizer wrappers, and queries on a stack of them.

A stack is an optimizer with all the optimizers that it wraps, which may come
from any library. A window is the micro-batches that an `AccumulatingOptimizer`
adds up to one update.
"""

import inspect
from typing import (
  Any,
  Callable,
  Dict,
  Iterable,
  Iterator,
  List,
  NamedTuple,
  Optional,
  Tuple,
)

from tensorflow.python.training import optimizer

from ..compat import (
  call_stack,
  tf_checkpoints,
  tf_compat,
  tf_optimizers,
  tf_variables,
)
from ..compat.type_aliases import (
  GradsAndVars,
  Loss,
  LossScalePolicy,
  LossScaleSpec,
  MaybeGradAndVar,
  MaybeOp,
  Scalar,
  Tensor,
  Variable,
  VarList,
)
from ..graph import fills, traversal
from . import subclassing

_COMPUTE_GRADIENTS_DEFAULTS = {
  "gate_gradients": optimizer.Optimizer.GATE_OP,
  "aggregation_method": None,
  "colocate_gradients_with_ops": False,
  "grad_loss": None,
}


class MinimizeMetadata(NamedTuple):
  """Marks pairs that `minimize` made, so that no user can feed their gradients.

  Attributes:
    loss: The loss, unless it was given as a function.
  """

  loss: Optional[Tensor]


class Traits(NamedTuple):
  """The features of one optimizer itself, apart from the ones that it wraps.

  Attributes:
    graph_states: The per-graph state of an `AccumulatingOptimizer`, or None.
    scales_loss: Whether the optimizer has a loss scale.
    skip_policy: The `LossScale` by which a loss-scale optimizer skips updates.
    accumulates: Whether its window may hold more than one micro-batch.
    record_drop: For an `AccumulatingOptimizer`, a function that counts a
      micro-batch which an outer optimizer has skipped.
    base_class: The library's class whose `apply_gradients` the optimizer
      inherits or overrides.
  """

  graph_states: object = None
  scales_loss: bool = False
  skip_policy: Optional[LossScalePolicy] = None
  accumulates: bool = False
  record_drop: Optional[Callable[[GradsAndVars], MaybeOp]] = None
  base_class: Optional[type] = None


class Wrapper(optimizer.Optimizer):
  """An optimizer around another, which has only the inner optimizer's slots.

  By default every call is passed on to the inner optimizer. A subclass
  overrides the methods with an underscore, which keeps them out of the public
  API. The rest of the library calls them through the functions of this module.
  """

  def __init__(
    self, opt: optimizer.Optimizer, name: Optional[str] = None
  ) -> None:
    check_optimizer(opt)
    super().__init__(tf_optimizers.uses_locking(opt), name or opt.get_name())
    self._optimizer = opt
    tf_checkpoints.track(self, opt, "base_optimizer")

  @property
  def inner_optimizer(self) -> optimizer.Optimizer:
    """The optimizer that this one wraps."""
    return self._optimizer

  def _traits(self) -> Traits:
    return Traits(base_class=Wrapper)

  def _with_loss_scale(self, loss_scale: LossScaleSpec) -> Optional["Wrapper"]:
    """See the function `with_loss_scale`."""
    return None

  def _without_loss_scale(
    self,
  ) -> Tuple[optimizer.Optimizer, Optional[LossScalePolicy]]:
    """See the function `without_loss_scale`."""
    return self, None

  @tf_compat.no_autograph
  def compute_gradients(
    self,
    loss: Loss,
    var_list: VarList = None,
    gate_gradients: int = optimizer.Optimizer.GATE_OP,
    aggregation_method: Optional[int] = None,
    colocate_gradients_with_ops: bool = False,
    grad_loss: Optional[Tensor] = None,
    **keywords: object,
  ) -> GradsAndVars:
    """Computes gradients, as `tf.compat.v1.train.Optimizer`'s method does.

    With a loss scale, they are returned unscaled, in float32 or wider.
    """
    compute = self._optimizer.compute_gradients
    options = _drop_unsupported_defaults(
      compute,
      var_list=var_list,
      gate_gradients=gate_gradients,
      aggregation_method=aggregation_method,
      colocate_gradients_with_ops=colocate_gradients_with_ops,
      grad_loss=grad_loss,
    )
    return self._differentiate(
      lambda changed_loss: compute(changed_loss, **options, **keywords), loss
    )

  def _differentiate(
    self, inner: Callable[[Loss], GradsAndVars], loss: Loss
  ) -> GradsAndVars:
    """Returns the gradients of `loss`; `inner` maps a loss to gradients."""
    return inner(loss)

  @tf_compat.no_autograph
  def apply_gradients(
    self,
    grads_and_vars: Iterable[MaybeGradAndVar],
    global_step: Optional[Variable] = None,
    name: Optional[str] = None,
    *,
    weight: Optional[Scalar] = None,
    **keywords: object,
  ) -> MaybeOp:
    """Applies gradients, as `tf.compat.v1.train.Optimizer`'s method does.

    `weight` and other keywords go to the inner optimizer.
    """
    check_takes_weight(self._optimizer, weight)
    extra = with_weight(keywords, weight)
    with fills.fill_initial_values():
      return self._optimizer.apply_gradients(
        grads_and_vars, global_step=global_step, name=name, **extra
      )

  @tf_compat.no_autograph
  def minimize(
    self,
    loss: Loss,
    global_step: Optional[Variable] = None,
    var_list: VarList = None,
    gate_gradients: int = optimizer.Optimizer.GATE_OP,
    aggregation_method: Optional[int] = None,
    colocate_gradients_with_ops: bool = False,
    name: Optional[str] = None,
    grad_loss: Optional[Tensor] = None,
    *,
    weight: Optional[Scalar] = None,
    **keywords: object,
  ) -> MaybeOp:
    """Calls `compute_gradients` and then `apply_gradients`.

    `weight` and other keywords go to `apply_gradients`.
    """
    pairs = self.compute_gradients(
      loss,
      var_list=var_list,
      gate_gradients=gate_gradients,
      aggregation_method=aggregation_method,
      colocate_gradients_with_ops=colocate_gradients_with_ops,
      grad_loss=grad_loss,
    )
    if _reaches_window_without_override(self):
      pairs = subclassing.attach_metadata(
        pairs, MinimizeMetadata(loss if isinstance(loss, Tensor) else None)
      )
    extra = with_weight(keywords, weight)
    return self.apply_gradients(pairs, global_step, name, **extra)

  def get_slot(self, var: Variable, name: str) -> Optional[Variable]:
    """Returns the inner optimizer's slot."""
    return self._optimizer.get_slot(tf_variables.unwrap_variable(var), name)

  def get_slot_names(self) -> List[str]:
    # A Checkpoint asks every optimizer, and refuses a slot that two list. It
    # asks as a user does, so only the caller's name tells the two apart.
    if call_stack.find_locals(call_stack.LIST_SLOTS_TO_SAVE) is not None:
      return []
    return self._optimizer.get_slot_names()

  def variables(self) -> List[Variable]:
    return list(self._optimizer.variables())


def _reaches_window_without_override(opt: optimizer.Optimizer) -> bool:
  """Whether the window gets the pairs before any user code could feed them."""
  for layer in walk_optimizers(opt):
    traits = traits_of(layer)
    if traits.base_class is None or not subclassing.inherits_method(
      layer, traits.base_class, "apply_gradients"
    ):
      return False
    if traits.graph_states is not None:
      return True
  return False


def find_gradient_override(opt: optimizer.Optimizer) -> Optional[str]:
  """Names a class in the stack `opt` that overrides `compute_gradients`."""
  for layer in walk_optimizers(opt):
    if not any(
      subclassing.inherits_method(layer, base, "compute_gradients")
      for base in (optimizer.Optimizer, Wrapper)
    ):
      return type(layer).__name__
  return None


def with_weight(keywords: Dict[str, object], weight: Optional[Scalar]) -> Any:
  """Returns `keywords`, with `weight` among them unless it is None."""
  return keywords if weight is None else dict(keywords, weight=weight)


def _drop_unsupported_defaults(
  method: Callable, **options: object
) -> Dict[str, object]:
  """Removes each option that `method` does not take, if it has its default."""
  parameters = inspect.signature(method).parameters
  if any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
    return options
  return {
    name: value
    for name, value in options.items()
    if name in parameters or value is not _COMPUTE_GRADIENTS_DEFAULTS.get(name)
  }


def check_optimizer(opt: object) -> None:
  """Raises a ValueError unless `opt` is a v1 optimizer."""
  if not isinstance(opt, optimizer.Optimizer):
    raise ValueError(
      f'"opt" must be an instance of Optimizer, but got: {type(opt)}. Pass a '
      "tf.compat.v1.train optimizer. For a Keras optimizer, use "
      "`hr.keras.AccumulatingOptimizer`."
    )


def check_takes_weight(
  opt: optimizer.Optimizer, weight: Optional[Scalar]
) -> None:
  """Refuses a `weight` for a stack that has no `AccumulatingOptimizer`."""
  if weight is not None and find_accumulator(opt) is None:
    raise ValueError(
      "`weight` weighs micro-batches within a window, and this stack has "
      "none. Wrap an AccumulatingOptimizer, or leave `weight` out."
    )


def traits_of(opt: object) -> Traits:
  """Returns the traits of a `Wrapper`, a stock optimizer or anything else."""
  if isinstance(opt, Wrapper):
    return opt._traits()
  unwrapped = tf_optimizers.unwrap_stock_scale_optimizer(opt)
  if unwrapped is None:
    return Traits()
  _, policy = unwrapped
  return Traits(scales_loss=True, skip_policy=policy)


def walk_optimizers(opt: optimizer.Optimizer) -> Iterator[optimizer.Optimizer]:
  """Yields `opt` and every optimizer that it wraps, outermost first."""

  def inner_optimizers(outer: optimizer.Optimizer) -> List[optimizer.Optimizer]:
    attributes = vars(outer).values()
    return [x for x in attributes if isinstance(x, optimizer.Optimizer)]

  return traversal.walk([opt], inner_optimizers, key=id)


def find_accumulator(opt: object) -> Optional[optimizer.Optimizer]:
  """Returns the `AccumulatingOptimizer` in the stack `opt`, if there is one."""
  if not isinstance(opt, optimizer.Optimizer):
    return None
  return next(
    (o for o in walk_optimizers(opt) if traits_of(o).graph_states is not None),
    None,
  )


def accumulates(opt: object) -> bool:
  """Whether the stack `opt` sums several micro-batches."""
  return traits_of(find_accumulator(opt)).accumulates


def with_loss_scale(
  opt: object, loss_scale: LossScaleSpec
) -> Optional[Wrapper]:
  """Returns a copy of `opt` with that loss scale, or None if it takes none."""
  return opt._with_loss_scale(loss_scale) if isinstance(opt, Wrapper) else None


def without_loss_scale(
  opt: optimizer.Optimizer,
) -> Tuple[optimizer.Optimizer, Optional[LossScalePolicy]]:
  """Returns the stack without its loss-scale optimizer, and the policy or None.

  A subclass of a loss-scale optimizer stays, since its overrides would be lost.
  """
  if isinstance(opt, Wrapper):
    return opt._without_loss_scale()
  if type(opt).__name__ != tf_optimizers.STOCK_SCALE_OPTIMIZER:
    return opt, None
  return tf_optimizers.unwrap_stock_scale_optimizer(opt) or (opt, None)
