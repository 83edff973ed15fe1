"""Gradient checkpointing: gradients that recompute most activations."""

import contextlib
from typing import Iterator, List, Optional, Sequence

from tensorflow.python.ops import gradients_impl

from ._src.compat import tf_compat
from ._src.compat.type_aliases import Gradient
from ._src.graph import variable_access
from ._src.recompute import recomputation, scopes


@tf_compat.no_autograph
def recompute_gradients(
  ys: recomputation.Tensors,
  xs: recomputation.Tensors,
  grad_ys: Optional[recomputation.Tensors] = None,
  *,
  checkpoints: recomputation.Checkpoints = "auto",
  memory_budget: Optional[int] = None,
) -> List[Optional[Gradient]]:
  """Like `tf.gradients`, but keeps few activations for the backward pass.

  This is gradient checkpointing: the other activations are computed again when
  they are needed. Random and stateful ops run only once, and any tensor that
  cannot be recomputed safely is kept. A recomputed tensor can no longer be fed.

  >>> w = tf.constant(2.0)
  >>> y = tf.square(tf.square(w))
  >>> with tf.Session() as session:
  ...   print(session.run(hr.recompute_gradients(y, w)[0]))
  32.0

  Args:
    ys: A tensor or a list of tensors to differentiate.
    xs: The tensor or variable, or a list of them, whose gradients are wanted.
    grad_ys: As in `tf.gradients`.
    checkpoints: "auto", or a list of the tensors to keep. "auto" chooses by
      size; in a graph that has a `recompute_scope` it recomputes just the
      tensors of those scopes.
    memory_budget: The bytes of activations that may wait for the backward pass
      at once. As little as possible is recomputed to fit. None saves as much
      as possible.

  Returns:
    A list with the gradient of each of `xs`, as `tf.gradients` gives it.

  Raises:
    ValueError: If an option is invalid, or if the budget cannot be met or the
      static shapes do not tell whether it is.
    RuntimeError: If executing eagerly.
  """
  sources: Sequence = xs if isinstance(xs, (list, tuple)) else [xs]
  backward = recomputation.begin(ys, checkpoints, memory_budget)
  with backward.graph.as_default():
    # An optimizer gates too. Otherwise the update of a reference variable could
    # run before the gradient of a layer's input has read the old value.
    has_references = any(map(variable_access.is_reference, sources))
    gradients = gradients_impl.gradients(
      ys, sources, grad_ys, gate_gradients=has_references
    )
  return backward.finish(gradients, sources)


@contextlib.contextmanager
def recompute_scope() -> Iterator[None]:
  """Marks the tensors that are made inside the block for recomputation.

  It takes effect in `recompute_gradients` and `RecomputingOptimizer`, with
  `checkpoints="auto"`. The tensors of one scope are recomputed together, so
  give each block its own. A nested scope is part of the outer one. Names of
  ops and variables do not change.

  >>> w = tf.constant(2.0)
  >>> with hr.recompute_scope():
  ...   h = tf.square(w)
  >>> with tf.Session() as session:
  ...   print(session.run(hr.recompute_gradients(tf.square(h), w)[0]))
  32.0

  Raises:
    RuntimeError: If executing eagerly.
  """
  recomputation.require_graph()
  with scopes.record_scope():
    yield
