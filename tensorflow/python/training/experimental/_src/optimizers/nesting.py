"""Inspects a stack of optimizers, and refuses the stacks that train wrongly.

A stack is an optimizer with all the optimizers that it wraps. A window is the
micro-batches that an `AccumulatingOptimizer` adds up to one update.
"""

from typing import Iterator

from tensorflow.python.training import optimizer

from ..compat import call_stack, tf_compat, tf_optimizers
from ..compat.type_aliases import Variable
from . import wrapper


def is_scale_optimizer(opt: object) -> bool:
  """Whether `opt` is a loss-scale optimizer, this library's or stock."""
  return wrapper.traits_of(opt).skip_policy is not None


def running_optimizers() -> Iterator[optimizer.Optimizer]:
  """Yields the optimizers whose methods are running now, innermost first.

  Nothing else tells an optimizer who wraps it.
  """
  return call_stack.running_instances(optimizer.Optimizer)


def under_scale_optimizer() -> bool:
  """Whether a loss-scale optimizer is among `running_optimizers()`."""
  return any(map(is_scale_optimizer, running_optimizers()))


def scales_loss(opt: optimizer.Optimizer) -> bool:
  """Whether any optimizer in the stack `opt` has a loss scale."""
  return any(
    wrapper.traits_of(layer).scales_loss
    for layer in wrapper.walk_optimizers(opt)
  )


def two_scales_error() -> ValueError:
  """Returns the error for a stack that would scale the loss twice."""
  return ValueError(
    "This stack of optimizers has two loss scales. Keep one: `loss_scale=` of "
    "the AccumulatingOptimizer, or one MixedPrecisionLossScaleOptimizer."
  )


def check_beside_window(opt: optimizer.Optimizer) -> None:
  """Refuses an optimizer that cannot wrap a window, nor be wrapped by one."""
  if type(opt).__module__.startswith("horovod"):
    raise ValueError(
      "Horovod's DistributedOptimizer averages every micro-batch and ignores "
      "`weight`, so it cannot be stacked with AccumulatingOptimizer. Drop it "
      "and pass `all_reduce=lambda ts: [hvd.allreduce(t, op=hvd.Sum) for t in "
      "ts]`."
    )
  if tf_compat.is_instance_by_name(opt, "SyncReplicasOptimizer"):
    raise ValueError(
      "SyncReplicasOptimizer takes every run for an update, so it cannot be "
      "stacked with AccumulatingOptimizer. Raise its `replicas_to_aggregate` "
      "instead, or use MultiWorkerMirroredStrategy or `all_reduce=`."
    )
  if tf_compat.is_instance_by_name(opt, "CrossShardOptimizer"):
    raise ValueError(
      "AccumulatingOptimizer has not been run on a TPU, so CrossShardOptimizer "
      "is refused. Train on CPUs or GPUs."
    )


def _has_foreign_dynamic_scale(opt: optimizer.Optimizer) -> bool:
  """Whether another library's optimizer keeps a loss scale in a variable."""
  return any(
    isinstance(value, Variable)
    for name, attribute in vars(opt).items()
    if "loss_scal" in name  # Both "loss_scale" and "loss_scaling" are in use.
    for value in (attribute, *getattr(attribute, "__dict__", {}).values())
  )


def check_inside_window(opt: optimizer.Optimizer) -> None:
  """Refuses a stack that an `AccumulatingOptimizer` cannot wrap."""
  for layer in wrapper.walk_optimizers(opt):
    check_beside_window(layer)
    if wrapper.traits_of(layer).graph_states is not None:
      raise ValueError(
        "`opt` already accumulates. Use one AccumulatingOptimizer, with the "
        "product of the two `steps`."
      )
    if is_scale_optimizer(layer) or _has_foreign_dynamic_scale(layer):
      raise ValueError(
        f"`opt` hides a loss-scale optimizer, {type(layer).__name__}, where it "
        "would never see an overflow. Remove it, and pass `loss_scale=` to "
        "AccumulatingOptimizer."
      )
    if tf_optimizers.reduces_gradients_itself(layer):
      raise ValueError(
        "DynamicEmbeddingOptimizer(synchronous=True) reduces over Horovod by "
        "itself, so it cannot be accumulated. Use synchronous=False, in one "
        "process."
      )
