"""TensorFlow's private means to trace a function and to take it apart."""

from typing import Any, Callable, Dict, List, Sequence, TypeVar

from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import backprop, def_function, wrap_function
from tensorflow.python.framework import func_graph, op_def_library
from tensorflow.python.util import nest

from .aliases import Graph, Operation, Tensor

F = TypeVar("F", bound=Callable[..., object])


def unconverted(fn: F) -> F:
  """AutoGraph leaves `fn` alone but, unlike with `do_not_convert`, stays on."""
  vars(fn)["autograph_info__"] = None
  return fn


def inlined(fn: Callable[..., Any]) -> Callable[..., Any]:
  """`fn`, to be traced into the caller's graph even if it is a `tf.function`.

  AutoGraph converts it if it would have, had our code not stood in between.
  """
  if isinstance(fn, def_function.Function):
    return autograph.convert(recursive=True)(fn.python_function)
  status = ag_ctx.control_status_ctx()
  return autograph.tf_convert(fn, status, convert_by_default=False)


def trace(fn: Callable[..., object], specs: Sequence[object]) -> Graph:
  """A graph that holds the ops of `fn`, and never runs."""

  def call(*arguments: Tensor) -> List[Tensor]:
    fn(*arguments)
    return []

  return func_graph.func_graph_from_py_func(
    "rehearsal", call, None, None, specs, add_control_dependencies=False
  )


def pruned(
  graph: Graph, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Callable[..., List[Tensor]]:
  """A function of only those ops of a `trace` that `outputs` need."""
  holder = wrap_function.VariableHolder()
  whole = wrap_function.WrappedFunction(graph, holder)
  return whole.prune(list(inputs), list(outputs))


def with_inputs(op: Operation, inputs: Sequence[Tensor]) -> Tensor:
  """The output of an op like `op` on other inputs. A tape records it."""
  attrs = {a.name: op.get_attr(a.name) for a in op.op_def.attr}
  keywords: Dict[str, object] = dict(attrs)
  rest = list(inputs)
  for argument in op.op_def.input_arg:
    keywords.pop(argument.type_attr, None)  # The inputs tell these.
    keywords.pop(argument.number_attr, None)
    if argument.number_attr:
      count = attrs[argument.number_attr]
      keywords[argument.name], rest = rest[:count], rest[count:]
    else:
      keywords[argument.name] = rest.pop(0)
  output = nest.flatten(op_def_library.apply_op(op.type, **keywords))[0]
  flat = tuple(item for pair in attrs.items() for item in pair)
  backprop.record_gradient(op.type, list(inputs), flat, [output])
  return output


def is_recording(tape: Any) -> bool:
  return tape._recording
