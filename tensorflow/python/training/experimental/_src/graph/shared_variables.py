"""Lets user code be built more than once, and meet the same variables."""

import collections
import contextlib
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Optional

from tensorflow.python.framework import tensor_util
from tensorflow.python.ops import variable_scope

from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import Tensor, Variable


class SharedVariables:
  """Hands later copies of some ops the variables that the first one made.

  Unlike `tf.make_template`, it adds no scope and covers `tf.Variable`.
  """

  def __init__(self) -> None:
    self._scope: Any = None
    self._counts: Dict[str, int] = {}
    self._made: Dict[Optional[str], List[Variable]] = collections.defaultdict(
      list
    )

  def building(self) -> ContextManager[Any]:
    """The scope to build each copy in."""
    if not tf_graphs.in_session_graph():
      return contextlib.nullcontext()
    if self._scope is not None:
      return self._replaying()
    self._scope = variable_scope.get_variable_scope()
    self._counts = dict(tf_variables.scope_counts())
    return variable_scope.variable_creator_scope_v1(self._record)

  def _record(self, create: Callable[..., Variable], **kwargs: Any) -> Variable:
    # A tensor from inside a cond cannot initialise a variable; its value can.
    initial = kwargs["initial_value"]
    if isinstance(initial, Tensor) and tf_graphs.current_control_flow():
      known = tensor_util.constant_value(initial)
      kwargs["initial_value"] = initial if known is None else known
    variable = create(**kwargs)
    self._made[kwargs["name"]].append(variable)
    return variable

  @contextlib.contextmanager
  def _replaying(self) -> Iterator[None]:
    taken: Dict[Optional[str], int] = collections.Counter()

    def replay(create: Callable[..., Variable], **kwargs: Any) -> Variable:
      name = kwargs["name"]
      taken[name] += 1
      if taken[name] > len(self._made[name]):
        raise _unshared_error(name)
      return self._made[name][taken[name] - 1]

    with variable_scope.variable_scope(
      self._scope, reuse=variable_scope.AUTO_REUSE, auxiliary_name_scope=False
    ):
      # Default scope names repeat. Leaving the scope undoes this.
      tf_variables.scope_counts().clear()
      tf_variables.scope_counts().update(self._counts)
      with variable_scope.variable_creator_scope_v1(replay):
        yield
    for name, count in taken.items():
      if count != len(self._made[name]):
        raise _unshared_error(name)


def _unshared_error(name: Optional[str]) -> ValueError:
  return ValueError(
    "A function that is built twice (`loss_fn`, or an update for its flush) "
    f"made different variables named {name!r} each time. Make them beforehand, "
    "or with `tf.get_variable`."
  )
