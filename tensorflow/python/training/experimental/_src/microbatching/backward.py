"""Chooses the variables to train, and builds a micro-batch's backward pass."""

from typing import List, Optional, Sequence

from tensorflow.python.ops import gradients_impl
from tensorflow.python.ops import variables as variables_lib
from tensorflow.python.training import optimizer as optimizer_lib
from tensorflow.python.util import nest

from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import GradsAndVars, Tensor, Variable, VarList
from ..graph import variable_access


def select_variables(
  var_list: VarList, targets: Sequence[Tensor]
) -> List[Variable]:
  """Returns the `tf.Variable`s to differentiate `targets` with respect to.

  Args:
    var_list: The user's list, whose Keras 3 variables are unwrapped. None means
      all trainable variables, or in a `tf.function` those that `targets` need.
    targets: The tensors that will be differentiated.
  """
  in_function = not tf_graphs.in_session_graph()
  if var_list is not None:
    variables = list(map(tf_variables.unwrap_variable, nest.flatten(var_list)))
  elif in_function:
    variables = tf_variables.drop_frozen_weights(
      variable_access.trainable_variables(
        variable_access.handles_needed_by(targets)
      )
    )
  else:
    variables = variables_lib.trainable_variables()
  if in_function:
    lost = variable_access.find_variable_outside_function(targets, variables)
    if lost is not None:
      raise ValueError(
        f"The batch, or a tensor from outside, is computed from {lost.name}, "
        "and in a tf.function that part of its gradient would be lost. Compute "
        "it inside the function that takes the micro-batch, or stop its "
        "gradient."
      )
  return variables


def compute_gradients(
  loss: Tensor,
  variables: Sequence[Variable],
  optimizer: Optional[optimizer_lib.Optimizer],
) -> GradsAndVars:
  """Differentiates `loss`, by means of `optimizer` if there is one."""
  if optimizer is not None:
    return list(optimizer.compute_gradients(loss, var_list=list(variables)))
  # As in an optimizer, gates keep a weight's gradient from being computed late,
  # which would keep its inputs in memory.
  grads = gradients_impl.gradients(loss, list(variables), gate_gradients=True)
  return list(zip(grads, variables))


def rewrap_variables(
  grads_and_vars: GradsAndVars, var_list: VarList
) -> GradsAndVars:
  """Pairs the gradients with the very objects that the user listed."""
  listed = [] if var_list is None else nest.flatten(var_list)
  wrappers = {id(tf_variables.unwrap_variable(v)): v for v in listed}
  return [(grad, wrappers.get(id(v), v)) for grad, v in grads_and_vars]
