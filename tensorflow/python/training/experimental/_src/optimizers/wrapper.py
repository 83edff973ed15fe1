"""The base of our optimizer wrappers, which passes every call inward."""

import functools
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
  TypeVar,
  cast,
)

from tensorflow.python.eager import context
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
from ..graph import fills
from ..utils import warn
from . import subclassing

F = TypeVar("F", bound=Callable)
_GRADIENT_DEFAULTS = {
  "gate_gradients": optimizer.Optimizer.GATE_OP,
  "aggregation_method": None,
  "colocate_gradients_with_ops": False,
  "grad_loss": None,
}


class MinimizeMetadata(NamedTuple):
  """A note on the pairs that `minimize` made, which nobody can feed."""

  loss: Optional[Tensor]


def warn_on_none_weight(method: F) -> F:
  """Warns of an explicit `weight=None`, which an unknown dimension gives."""

  @functools.wraps(method)
  def checked(self: "Wrapper", *args: object, **kwargs: object) -> object:
    is_none = kwargs.get("weight", 0) is None
    if is_none and not context.executing_eagerly() and accumulates(self):
      warn.once(
        "`weight` is None, so all micro-batches count alike. If it is "
        "`x.shape[0]`, which is unknown, pass `tf.shape(x)[0]`."
      )
    return method(self, *args, **kwargs)

  return cast(F, checked)


class Traits(NamedTuple):
  """What one optimizer does by itself, apart from those that it wraps.

  Attributes:
    windows: If it accumulates, its record of them; otherwise None.
    scales_loss: Whether it has a loss scale.
    skips_by: If it is a loss-scale optimizer, its policy.
    accumulates: Whether its window may hold more than one micro-batch.
    record_drop: If it has a window, what counts the pairs that never reach it.
    applies_as: The class of ours whose `apply_gradients` it has or overrides.
    policy: If it has a window, what gives this graph's loss scale, if any.
  """

  windows: object = None
  scales_loss: bool = False
  skips_by: Optional[LossScalePolicy] = None
  accumulates: bool = False
  record_drop: Optional[Callable[[GradsAndVars], MaybeOp]] = None
  applies_as: Optional[type] = None
  policy: Optional[Callable[[], Optional[LossScalePolicy]]] = None


class Wrapper(optimizer.Optimizer):
  """An optimizer around another, with the slots of that one and no others.

  A subclass says what it does by overriding the methods with an underscore,
  which keeps them out of the public surface. The rest of the library asks
  through the functions of this module.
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
    return Traits(applies_as=Wrapper)

  def _with_loss_scale(self, loss_scale: LossScaleSpec) -> Optional["Wrapper"]:
    """A wrapper like this one with a scale of its own, if it can have one."""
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
    """As stock. Gradients come unscaled, and if scaled, in float32 or wider."""
    compute = self._optimizer.compute_gradients
    options = _for_signature(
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
  @warn_on_none_weight
  def apply_gradients(
    self,
    grads_and_vars: Iterable[MaybeGradAndVar],
    global_step: Optional[Variable] = None,
    name: Optional[str] = None,
    *,
    weight: Optional[Scalar] = None,
    **keywords: object,
  ) -> MaybeOp:
    """As stock; `weight` and other keywords go to the optimizer inside."""
    check_takes_weight(self._optimizer, weight)
    extra = with_weight(keywords, weight)
    with fills.fill_initial_values():
      return self._optimizer.apply_gradients(
        grads_and_vars, global_step=global_step, name=name, **extra
      )

  @tf_compat.no_autograph
  @warn_on_none_weight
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
    """As stock; `weight` is how many items `loss` is the mean of.

    Other keywords go to `apply_gradients`.
    """
    pairs = self.compute_gradients(
      loss,
      var_list=var_list,
      gate_gradients=gate_gradients,
      aggregation_method=aggregation_method,
      colocate_gradients_with_ops=colocate_gradients_with_ops,
      grad_loss=grad_loss,
    )
    if _reaches_window_unseen(self):
      pairs = subclassing.attach_metadata(
        pairs, MinimizeMetadata(loss if isinstance(loss, Tensor) else None)
      )
    extra = with_weight(keywords, weight)
    return self.apply_gradients(pairs, global_step, name, **extra)

  def get_slot(self, var: Variable, name: str) -> Optional[Variable]:
    """The inner optimizer's slot."""
    return self._optimizer.get_slot(tf_variables.unwrap_variable(var), name)

  def get_slot_names(self) -> List[str]:
    # A Checkpoint asks every optimizer, and refuses a slot that two list. It
    # asks as a user does, so only the caller's name tells the two apart.
    if call_stack.find_locals(call_stack.LIST_SLOTS_TO_SAVE) is not None:
      return []
    return self._optimizer.get_slot_names()

  def variables(self) -> List[Variable]:
    return list(self._optimizer.variables())


def _reaches_window_unseen(opt: optimizer.Optimizer) -> bool:
  """Whether only our code gets the pairs, which an override might feed."""
  for layer in walk_optimizers(opt):
    base = traits_of(layer).applies_as
    if base is None or not subclassing.inherits_method(
      layer, base, "apply_gradients"
    ):
      return False
    if traits_of(layer).windows is not None:
      return True
  return False


def find_gradient_override(opt: optimizer.Optimizer) -> Optional[str]:
  """A class in the stack `opt` with a `compute_gradients` of its own."""
  for layer in walk_optimizers(opt):
    bases = optimizer.Optimizer, Wrapper
    if not any(
      subclassing.inherits_method(layer, c, "compute_gradients") for c in bases
    ):
      return type(layer).__name__
  return None


def with_weight(keywords: Dict[str, object], weight: Optional[Scalar]) -> Any:
  return keywords if weight is None else dict(keywords, weight=weight)


def _for_signature(method: Callable, **options: object) -> Dict[str, object]:
  """`options`, without those that `method` lacks and are at their defaults."""
  taken = inspect.signature(method).parameters
  if any(each.kind is each.VAR_KEYWORD for each in taken.values()):
    return options
  return {
    name: value
    for name, value in options.items()
    if name in taken or value is not _GRADIENT_DEFAULTS.get(name)
  }


def check_optimizer(opt: object) -> None:
  if not isinstance(opt, optimizer.Optimizer):
    raise ValueError(
      f'"opt" must be an instance of Optimizer, but got: {type(opt)}. Pass a '
      "tf.compat.v1.train optimizer. For a Keras optimizer, use "
      "`hr.keras.AccumulatingOptimizer`."
    )


def check_takes_weight(
  opt: optimizer.Optimizer, weight: Optional[Scalar]
) -> None:
  if weight is not None and find_accumulator(opt) is None:
    raise ValueError(
      "`weight` weighs micro-batches within a window, and this stack has "
      "none. Wrap an AccumulatingOptimizer, or leave `weight` out."
    )


def traits_of(opt: object) -> Traits:
  """What `opt` does: a wrapper of ours, the stock one, or anything else."""
  if isinstance(opt, Wrapper):
    return opt._traits()
  parts = tf_optimizers.unwrap_stock_scale_optimizer(opt)
  return Traits() if parts is None else Traits(None, True, parts[1])


def walk_optimizers(opt: optimizer.Optimizer) -> Iterator[optimizer.Optimizer]:
  """Yields `opt` and every optimizer that it wraps, outermost first."""
  found = [opt]
  for layer in found:
    yield layer
    for value in vars(layer).values():
      known = any(value is other for other in found)
      if isinstance(value, optimizer.Optimizer) and not known:
        found.append(value)


def find_accumulator(opt: object) -> Optional[optimizer.Optimizer]:
  """The `AccumulatingOptimizer` in the stack `opt`, if there is one."""
  if not isinstance(opt, optimizer.Optimizer):
    return None
  return next(
    (o for o in walk_optimizers(opt) if traits_of(o).windows is not None), None
  )


def accumulates(opt: object) -> bool:
  """Whether the stack `opt` sums several micro-batches."""
  return traits_of(find_accumulator(opt)).accumulates


def with_loss_scale(
  opt: object, loss_scale: LossScaleSpec
) -> Optional[Wrapper]:
  """An optimizer like `opt` with a scale of its own, if it can have one."""
  return opt._with_loss_scale(loss_scale) if isinstance(opt, Wrapper) else None


def without_loss_scale(
  opt: optimizer.Optimizer,
) -> Tuple[optimizer.Optimizer, Optional[LossScalePolicy]]:
  """The stack `opt` without its loss-scale optimizer, and that one's policy.

  A subclass of a loss-scale optimizer stays, since its overrides would be lost.
  """
  if isinstance(opt, Wrapper):
    return opt._without_loss_scale()
  is_plain = type(opt).__name__ == tf_optimizers.STOCK_SCALE_OPTIMIZER
  return (is_plain and tf_optimizers.unwrap_stock_scale_optimizer(opt)) or (
    opt,
    None,
  )
