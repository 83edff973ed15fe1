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

Scalar = Union[float, Tensor]
TensorLike = Union[Tensor, np.ndarray, float, Sequence["TensorLike"]]
# Tensors in nested lists, tuples and dicts, as `tf.nest` takes them.
Nest = Union[TensorLike, None, Sequence["Nest"], Mapping[str, "Nest"]]

# An op or a tensor that is run for its side effect. It is None if there is
# nothing to run, or if the op has run eagerly.
MaybeOp = Union[Operation, Tensor, None]
MaybeOps = Union[MaybeOp, Sequence["MaybeOps"]]

Gradient = Union[Tensor, IndexedSlices]
GradAndVar = Tuple[Gradient, Variable]
# The gradient is None if the loss does not depend on the variable.
MaybeGradAndVar = Tuple[Optional[Gradient], Variable]
GradsAndVars = List[MaybeGradAndVar]
# A function that changes gradients before an update, such as by clipping them.
Transform = Callable[[GradsAndVars], Iterable[MaybeGradAndVar]]
Loss = Union[Tensor, Callable[[], Tensor]]
VarList = Optional[Sequence[Variable]]

# The keys are tensors, their names, or tuples of these.
FeedDict = Mapping[Any, object]


class LossScalePolicy(Protocol):
  """A `LossScale` of this library or of TensorFlow."""

  def __call__(self) -> Tensor: ...

  def update(
    self, grads: Sequence[Optional[Gradient]]
  ) -> Tuple[MaybeOp, Union[bool, Tensor]]: ...

  def get_config(self) -> Dict[str, Any]: ...


# A `loss_scale` argument: a `LossScale`, a fixed number, or "dynamic".
LossScaleSpec = Union[LossScalePolicy, float, str]


class Session(Protocol):
  """A `Session` or a `MonitoredSession`."""

  graph: Graph

  def run(
    self,
    fetches: object,
    feed_dict: Optional[FeedDict] = None,
    **options: object,
  ) -> Any: ...

  def list_devices(self) -> List[Any]: ...
