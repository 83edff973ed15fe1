"""Lets a user's function be built several times with one set of variables.

In a Session's graph, a function that makes variables would make new ones each
time that the library builds it: a loss in a dry run and again in a loop, or an
optimizer's update for a full window and again for a flush.
"""

import collections
import contextlib
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Optional

from tensorflow.python.framework import tensor_util
from tensorflow.python.ops import variable_scope

from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import Tensor, Variable


class SharedVariables:
  """Gives later builds of a function the variables that the first one made.

  This is like `tf.make_template`, except that it adds no variable scope, and
  also shares the variables that are made by `tf.Variable`.
  """

  def __init__(self) -> None:
    self._first_scope: Any = None
    self._first_scope_counts: Dict[str, int] = {}
    # The first build's variables by their requested name, in order of creation.
    self._variables: Dict[Optional[str], List[Variable]] = (
      collections.defaultdict(list)
    )

  def building(self) -> ContextManager[Any]:
    """Returns the scope in which to build the function, each time."""
    if not tf_graphs.in_session_graph():
      return contextlib.nullcontext()
    if self._first_scope is not None:
      return self._reuse_variables()
    self._first_scope = variable_scope.get_variable_scope()
    self._first_scope_counts = dict(tf_variables.scope_counts())
    return variable_scope.variable_creator_scope_v1(self._create_and_record)

  def _create_and_record(
    self, next_creator: Callable[..., Variable], **kwargs: Any
  ) -> Variable:
    # A tensor from inside a `cond` cannot initialize a variable; its value can.
    initial = kwargs["initial_value"]
    if isinstance(initial, Tensor) and tf_graphs.current_control_flow():
      value = tensor_util.constant_value(initial)
      kwargs["initial_value"] = initial if value is None else value
    variable = next_creator(**kwargs)
    self._variables[kwargs["name"]].append(variable)
    return variable

  @contextlib.contextmanager
  def _reuse_variables(self) -> Iterator[None]:
    requests: Dict[Optional[str], int] = collections.Counter()

    def reuse(next_creator: Callable[..., Variable], **kwargs: Any) -> Variable:
      name = kwargs["name"]
      requests[name] += 1
      if requests[name] > len(self._variables[name]):
        raise _different_variables_error(name)
      return self._variables[name][requests[name] - 1]

    with variable_scope.variable_scope(
      self._first_scope,
      reuse=variable_scope.AUTO_REUSE,
      auxiliary_name_scope=False,
    ):
      # Scopes with a default name must get the numbers that they first got.
      # Leaving the variable scope puts the current counts back.
      tf_variables.scope_counts().clear()
      tf_variables.scope_counts().update(self._first_scope_counts)
      with variable_scope.variable_creator_scope_v1(reuse):
        yield
    for name, count in requests.items():
      if count != len(self._variables[name]):
        raise _different_variables_error(name)


def _different_variables_error(name: Optional[str]) -> ValueError:
  return ValueError(
    "A function that is built twice (`loss_fn`, or an update for its flush) "
    f"made different variables named {name!r} each time. Make them beforehand, "
    "or with `tf.get_variable`."
  )
