"""An optimizer that recomputes activations instead of keeping them."""

from typing import Any, Callable, Optional

from tensorflow.python.training import optimizer

from . import recompute
from ._src.gradients import gradient_ops
from ._src.optimizers import wrapper


class RecomputingOptimizer(wrapper.Wrapper):
  """Gives `opt` its usual gradients, with the memory of `recompute_gradients`.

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
    memory_budget: Bytes of activations to fit into, or None.
  """

  def __init__(
    self,
    opt: optimizer.Optimizer,
    *,
    checkpoints: Any = "auto",
    memory_budget: Optional[int] = None,
  ) -> None:
    super().__init__(opt)
    recompute.check_options(checkpoints, memory_budget)
    self._options = {"checkpoints": checkpoints, "memory_budget": memory_budget}

  def _around(self, opt: optimizer.Optimizer) -> wrapper.Wrapper:
    return type(self)(opt, **self._options)

  def _differentiate(
    self, inner: Callable[[Any], gradient_ops.Pairs], loss: Any
  ) -> gradient_ops.Pairs:
    if callable(loss):
      raise ValueError(
        "RecomputingOptimizer rewires a graph, so `loss` must be a tensor, in "
        "a Session's graph or a tf.function, and not a function."
      )
    return recompute.with_recomputation(
      lambda: inner(loss), loss, **self._options
    )
