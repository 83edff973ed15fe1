"""A user's sample of inputs, which stands in for the input pipeline."""

import re
from typing import Dict, Iterable, Mapping, NamedTuple, Optional, Sequence, Set

import numpy as np

from ..compat.type_aliases import FeedDict, Graph, Operation, Tensor

_INPUTS = re.compile(r"Iterator|QueueDequeue|Unstage|ReaderRead")
_EXCHANGES = re.compile(r"Collective|Horovod|Nccl")


class Sample(NamedTuple):
  """The user's inputs, checked.

  Attributes:
    arrays: Those with a row for each example.
    others: The rest.
    size: The number of examples.
    is_fixed: Whether the graph takes only batches of that size.
  """

  arrays: Dict[Tensor, np.ndarray]
  others: Dict[Tensor, object]
  size: int
  is_fixed: bool


def check_sample(
  graph: Graph, sample: FeedDict, feed_dict: Optional[FeedDict]
) -> Sample:
  if not isinstance(sample, Mapping) or not sample:
    raise ValueError(
      f"`sample` must map each per-example tensor to an array, got {sample!r}."
    )
  arrays = {k: np.asarray(v) for k, v in _by_tensor(graph, sample).items()}
  sizes = {len(x) if x.ndim else 0 for x in arrays.values()}
  static = {x.shape.as_list()[0] for x in arrays if x.shape.ndims} - {None}
  if len(sizes | static) > 1 or 0 in sizes:
    shapes = {k.name: (str(k.shape), v.shape) for k, v in arrays.items()}
    raise ValueError(
      "The arrays of `sample` must have one row for each example, as many as "
      f"their tensors take, got {shapes}. Put other inputs in `feed_dict`."
    )
  size, others = sizes.pop(), _by_tensor(graph, feed_dict or {})
  for tensor, value in others.items():
    is_open = tensor.shape.ndims and tensor.shape.as_list()[0] is None
    if tensor in arrays or (is_open and np.asarray(value).shape[:1] == (size,)):
      raise ValueError(
        f"{tensor.name} seems to have a row for each example, so it belongs in "
        "`sample` alone. If it has not, use a sample of another size."
      )
  return Sample(arrays, others, size, bool(static))


def _by_tensor(graph: Graph, feeds: FeedDict) -> Dict[Tensor, object]:
  found: Dict[Tensor, object] = {}
  for key, value in feeds.items():
    if isinstance(key, tuple):
      found.update(_by_tensor(graph, dict(zip(key, value))))  # type: ignore[call-overload]
    elif isinstance(key, (str, Tensor)):
      found[graph.as_graph_element(key, allow_operation=False)] = value
    else:
      raise ValueError(
        f"Only dense tensors can be fed from a sample, got {key!r}. Feed what "
        "it is made from, such as serialized examples or padded ids."
      )
  return found


def ops_run(
  roots: Iterable[Operation], fed: Iterable[Tensor]
) -> Set[Operation]:
  """The ops that a Session runs for `roots`, if it is fed these tensors."""
  names = {tensor.name for tensor in fed}

  def is_given(op: Operation) -> bool:
    return op.type.startswith("Placeholder") and op.outputs[0].name in names

  found = set(roots)
  pending = list(found)
  while pending:
    op = pending.pop()
    sources = {x.op for x in op.inputs if x.name not in names}
    sources.update(x for x in op.control_inputs if not is_given(x))
    pending += sources - found
    found |= sources
  return found


def check_self_contained(
  needed: Sequence[Operation], fed: Iterable[Tensor]
) -> None:
  """Refuses ops that would take input, or wait for another process."""
  read = {x.name for op in needed for x in op.inputs} - {x.name for x in fed}
  for op in reversed(needed):
    if op.type == "Placeholder" or _INPUTS.search(op.type):
      name = next((x.name for x in op.outputs if x.name in read), op.name)
      raise ValueError(
        f"The gradients need the input {name}. Put it in `sample` if it has a "
        "row for each example, and else in `feed_dict`."
      )
    if _EXCHANGES.search(op.type):
      raise ValueError(
        f"The gradients need {op.name}, which waits for other replicas. Use "
        "the model as it is built for one device."
      )
