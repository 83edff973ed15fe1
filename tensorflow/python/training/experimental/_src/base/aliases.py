"""The types that the library's signatures are written in."""

from typing import (
  TYPE_CHECKING,
  Any,
  Callable,
  Dict,
  Iterable,
  List,
  Mapping,
  Optional,
  Sequence,
  Tuple,
  Union,
)

import numpy as np

from .tf_compat import DType as DType
from .tf_compat import Graph as Graph
from .tf_compat import IndexedSlices as IndexedSlices
from .tf_compat import Operation as Operation
from .tf_compat import Tensor as Tensor
from .tf_compat import TensorShape as TensorShape
from .tf_compat import Variable as Variable

if TYPE_CHECKING:
  from typing import Protocol
else:
  Protocol = object  # Python 3.7 has none, and only a type checker needs it.

Number = Union[float, Tensor]
TensorLike = Union[Tensor, np.ndarray, float, Sequence["TensorLike"]]
Nest = Union[TensorLike, None, Sequence["Nest"], Mapping[str, "Nest"]]

# What is run for its effect. An op that ran eagerly leaves None.
Effect = Union[Operation, Tensor, None]
Effects = Union[Effect, Sequence["Effects"]]

Gradient = Union[Tensor, IndexedSlices]
Pair = Tuple[Gradient, Variable]
MaybePair = Tuple[Optional[Gradient], Variable]
Pairs = List[MaybePair]
Transform = Callable[[Pairs], Iterable[MaybePair]]
Loss = Union[Tensor, Callable[[], Tensor]]
VarList = Optional[Sequence[Variable]]


class Policy(Protocol):
  """A `LossScale`, ours or stock."""

  def __call__(self) -> Tensor: ...

  def update(
    self, grads: Sequence[Optional[Gradient]]
  ) -> Tuple[Effect, Union[bool, Tensor]]: ...

  def get_config(self) -> Dict[str, Any]: ...


# A policy, or a number or "dynamic", which stands for one.
PolicyLike = Union[Policy, float, str]


# Its keys are tensors, their names, or tuples of these.
Feeds = Mapping[Any, object]


class Session(Protocol):
  """A `Session` or a `MonitoredSession`."""

  graph: Graph

  def run(
    self, fetches: object, feed_dict: Optional[Feeds] = None, **options: object
  ) -> Any: ...

  def list_devices(self) -> List[Any]: ...
