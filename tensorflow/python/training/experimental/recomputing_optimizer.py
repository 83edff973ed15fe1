"""An optimizer that recomputes activations instead of keeping them."""

from typing import Callable, Optional, Tuple

from tensorflow.python.training import optimizer

from ._src.compat.type_aliases import (
  GradsAndVars,
  Loss,
  LossScalePolicy,
  LossScaleSpec,
)
from ._src.optimizers import wrapper
from ._src.recompute import recomputation


class RecomputingOptimizer(wrapper.Wrapper):
  """Adds gradient checkpointing to an optimizer.

  The gradients stay the same, but most activations are recomputed in the
  backward pass, as with `recompute_gradients`.

  >>> w = tf.Variable(1.0)
  >>> sgd = tf.train.GradientDescentOptimizer(0.25)
  >>> train_op = hr.RecomputingOptimizer(sgd).minimize(tf.square(w * w))
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   session.run(train_op)
  ...   print(session.run(w))
  0.0

  Args:
    opt: The `tf.compat.v1.train.Optimizer` to wrap.
    checkpoints: "auto", or a list of the tensors to keep.
    memory_budget: The bytes of activations that may wait for the backward pass
      at once. None saves as much memory as possible.
  """

  def __init__(
    self,
    opt: optimizer.Optimizer,
    *,
    checkpoints: recomputation.Checkpoints = "auto",
    memory_budget: Optional[int] = None,
  ) -> None:
    super().__init__(opt)
    recomputation.check_options(checkpoints, memory_budget)
    self._checkpoints = checkpoints
    self._budget = memory_budget

  def _without_loss_scale(
    self,
  ) -> Tuple[optimizer.Optimizer, Optional[LossScalePolicy]]:
    inner, scale = wrapper.without_loss_scale(self.inner_optimizer)
    if scale is None:
      return self, None
    return self._copy_around(inner), scale

  def _with_loss_scale(
    self, loss_scale: LossScaleSpec
  ) -> Optional[wrapper.Wrapper]:
    inner = wrapper.with_loss_scale(self.inner_optimizer, loss_scale)
    return None if inner is None else self._copy_around(inner)

  def _copy_around(self, inner: optimizer.Optimizer) -> wrapper.Wrapper:
    """Returns a wrapper with the same options around another optimizer."""
    return type(self)(
      inner, checkpoints=self._checkpoints, memory_budget=self._budget
    )

  def _differentiate(
    self, inner: Callable[[Loss], GradsAndVars], loss: Loss
  ) -> GradsAndVars:
    if callable(loss):
      raise ValueError(
        "RecomputingOptimizer rewires a graph, so `loss` must be a tensor, in "
        "a Session's graph or a tf.function, and not a function."
      )
    backward = recomputation.begin(loss, self._checkpoints, self._budget)
    with backward.graph.as_default():
      pairs = list(inner(loss))
    variables = [variable for _, variable in pairs]
    gradients = backward.finish([g for g, _ in pairs], variables)
    return list(zip(gradients, variables))
