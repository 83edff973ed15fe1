"""Follows small integer tensors, such as shapes and axes, item by item.

Models and gradient functions compute the shapes that they pass to `reshape`,
`tile` and the like. Only by following that arithmetic can a later rule see
which item is the batch's size.
"""

import operator
from typing import Any, Callable, Dict, List, Optional

import numpy as np
from tensorflow.python.framework import tensor_util

from . import dims
from .dims import Dim, MaybeDim
from .facts import Fact, Unproved, require
from .rules import Call, rule
from .steps import Form, SizeArgument

# An integer tensor with more items than this is taken for data.
MAX_ITEMS = 32

# Each function maps a call to an array of sizes, or to one for each output.
_FOLDERS: Dict[str, Callable[[Call], Any]] = {}


def _folds(op_types: str) -> Callable[[Callable[[Call], Any]], Any]:
  def register(function: Callable[[Call], Any]) -> Callable[[Call], Any]:
    _FOLDERS.update(dict.fromkeys(op_types.split(), function))
    return function

  return register


def fold(call: Call) -> bool:
  """Sets the items of the outputs, and tells whether that was possible."""
  folder = _FOLDERS.get(call.node.type)
  if folder is None or any(x.items is None or x.partial for x in call.inputs):
    return False
  if not all(x.dtype.is_integer for x in call.node.outputs):
    return False
  try:
    results = folder(call)
  except (Unproved, IndexError, ValueError):  # The op fails the run, if any.
    return False
  results = results if isinstance(results, list) else [results]
  arrays = [x if isinstance(x, np.ndarray) else _pack([x], ()) for x in results]
  if any(x.size > MAX_ITEMS for x in arrays):
    return False
  call.outputs = [
    Fact(tuple(map(Dim, x.shape)), items=tuple(x.ravel())) for x in arrays
  ]
  return True


def add_items(call: Call) -> bool:
  """Like `fold`, but keeps the layouts that the op's own rule has found."""
  outputs = call.outputs
  if not fold(call):
    return False
  call.outputs = [
    old._replace(shape=new.shape, items=new.items)
    for old, new in zip(outputs, call.outputs)
  ]
  return True


def _pack(items: Any, shape: Any = (-1,)) -> np.ndarray:
  array = np.empty(len(items), object)
  for i, item in enumerate(items):
    array[i] = item
  return array.reshape(shape)


def _array(call: Call, index: int) -> np.ndarray:
  return _pack(call.items(index), [dims.as_int(x) for x in call.shape(index)])


def _int_array(call: Call, index: int) -> np.ndarray:
  return np.array(call.ints(index), int).reshape(_array(call, index).shape)


def _of_ints(numbers: Any) -> np.ndarray:
  return _pack([Dim(int(x)) for x in np.ravel(numbers)], np.shape(numbers))


# Where sizes come from.


@rule("Const")
def _constant(call: Call) -> None:
  value, proto = call.node.outputs[0], call.node.attrs["value"].tensor
  if value.dtype.is_floating and value.dtype.size > 1:
    listed = [*proto.float_val, *proto.double_val, *proto.half_val]
    call.update(is_zero=not (any(listed) or proto.tensor_content.strip(b"\0")))
  elif has_items(value.dtype, value.tensor.shape.as_list()):
    call.update(items=tuple(_of_ints(tensor_util.MakeNdarray(proto)).ravel()))


def has_items(dtype: Any, shape: List[Optional[int]]) -> bool:
  """Whether a tensor is small enough to be followed item by item."""
  is_index = dtype.base_dtype.name in ("int32", "int64")
  if not is_index or None in shape:
    return False
  return bool(np.prod([x or 0 for x in shape]) <= MAX_ITEMS)


@rule("Shape ShapeN Size Rank")
def _read_shape(call: Call) -> None:
  for i, fact in enumerate(call.inputs):
    shape = call.shape(i)
    if call.node.type == "Rank":
      call.outputs[i] = Fact((), items=(Dim(len(shape)),))
    elif call.node.type == "Size":
      call.outputs[i] = Fact((), items=(dims.product(shape),))
    else:
      call.outputs[i] = Fact((Dim(len(shape)),), items=shape)
    if not call.context.is_inner:
      continue
    # Symbols cannot be read here, so the micro-batch's shape is scaled up.
    if fact.layout:
      call.take(i, fact.layout)
      index = 0 if call.node.type == "Size" else fact.layout.axis
      if call.node.type != "Rank":
        call.step.size_results[i] = SizeArgument((index,), fact.layout.batch)
    elif fact.partial:
      call.take_part(i)
  if not call.context.is_inner:
    call.step.form = Form.SIZES


@rule("BroadcastGradientArgs")
def _find_broadcast_axes(call: Call) -> None:
  shapes = [call.items(0), call.items(1)]
  rank = max(map(len, shapes))
  padded = [(dims.ONE,) * (rank - len(x)) + x for x in shapes]
  for i, (own, other) in enumerate([padded, padded[::-1]]):
    sure = {a for a in range(rank) if own[a] == dims.ONE}
    possible = {
      a
      for a in range(rank)
      if dims.as_int(own[a]) is None
      and dims.may_be_one(own[a])
      and other[a] not in (dims.ONE, own[a])
      and not _count_one_batch(own[a], other[a])
    }
    call.update(i, broadcast_axes=(frozenset(sure), frozenset(possible)))


def _count_one_batch(a: MaybeDim, b: MaybeDim) -> bool:
  """Whether both sizes are multiples of one batch of the inputs.

  One of them can then be 1 only if that batch is not split at all.
  """
  batches = [{x.batch for x in (d.symbols if d else ())} for d in (a, b)]
  return any(x and x.parent is None for x in batches[0] & batches[1])


# Arithmetic.


def _floor_divide(a: Dim, b: Dim) -> MaybeDim:
  # Gradient functions divide by `maximum(size, 1)`. If that size is 0, then the
  # quotient is used on empty tensors only.
  is_guard = len(b.symbols) == b.factor == 1 and b.symbols[0].guards
  return dims.divide(a, b.symbols[0].guards if is_guard else b)


_ARITHMETIC: Dict[str, Any] = {
  "Add": (operator.add, dims.add),
  "AddV2": (operator.add, dims.add),
  "Sub": (operator.sub, dims.subtract),
  "Mul": (operator.mul, dims.multiply),
  "FloorDiv": (operator.floordiv, _floor_divide),
  "FloorMod": (operator.mod, lambda a, b: dims.divide(a, b) and dims.ZERO),
  "Maximum": (max, lambda a, b: a if b in (a, dims.ZERO) else None),
  "Minimum": (min, lambda a, b: a if a == b else None),
}


@_folds(" ".join(_ARITHMETIC))
def _compute(call: Call) -> Any:
  on_numbers, on_sizes = _ARITHMETIC[call.node.type]

  def compute(a: Dim, b: Dim) -> MaybeDim:
    if a.symbols or b.symbols:  # Other integers than sizes may overflow.
      return on_sizes(a, b) if a.is_size() and b.is_size() else None
    require(b.factor or not call.node.type.startswith("Floor"))
    number = on_numbers(a.factor, b.factor)
    return Dim(number) if abs(number) < 2**31 else None

  a, b = np.broadcast_arrays(_array(call, 0), _array(call, 1))
  return _pack(list(map(compute, a.ravel(), b.ravel())), a.shape)


def describe_new_item(call: Call, index: int, symbol: dims.Symbol) -> None:
  """Notes what is known of an item that `fold` could not express."""
  if call.node.type in _ARITHMETIC and all(x.items for x in call.inputs):
    arrays = np.broadcast_arrays(_array(call, 0), _array(call, 1))
    a, b = (x.ravel()[index] for x in arrays)
    symbol.is_size = a.is_size() and b.is_size() and call.node.type != "Sub"
    if call.node.type == "Maximum" and b == dims.ONE and a.is_size():
      symbol.guards = a


@_folds("Prod")
def _multiply_items(call: Call) -> Any:
  if not call.ints(1):
    return _array(call, 0)
  require(call.rank(0) == 1 and call.ints(1) in ([0], [-1]))
  return _pack([dims.product(call.sizes(0))], [1] * call.attr("keep_dims"))


@_folds("Neg")
def _negate(call: Call) -> Any:
  negated = [
    dims.multiply(x, dims.MINUS_ONE) if _fits_int32(x) else None
    for x in call.items(0)
  ]
  return _pack(negated, _array(call, 0).shape)


def _fits_int32(x: MaybeDim) -> bool:
  return (
    x is not None and (x.is_size() or not x.symbols) and abs(x.factor) < 2**31
  )


@_folds("Cast")
def _cast(call: Call) -> Any:
  require(call.node.outputs[0].dtype.name in ("int32", "int64"))
  fitting = [x if _fits_int32(x) else None for x in call.items(0)]
  return _pack(fitting, _array(call, 0).shape)


@_folds("Range")
def _range(call: Call) -> Any:
  numbers = range(*[call.ints(i)[0] for i in range(3)])
  require(len(numbers) <= MAX_ITEMS)
  return _of_ints(list(numbers))


@_folds("InvertPermutation")
def _invert_permutation(call: Call) -> Any:
  return _of_ints(np.argsort(call.ints(0)))


@_folds("ListDiff")
def _list_difference(call: Call) -> Any:
  numbers = call.ints(0)
  kept = [i for i, x in enumerate(numbers) if x not in call.ints(1)]
  return [_of_ints([numbers[i] for i in kept]), _of_ints(kept)]


@_folds("ConcatOffset")
def _find_concat_offsets(call: Call) -> Any:
  rank = len(call.items(1))
  axis, offsets = call.axis_argument(0, rank), []
  offset: MaybeDim = dims.ZERO
  for i in range(1, len(call.inputs)):
    offsets.append([offset if a == axis else dims.ZERO for a in range(rank)])
    offset = dims.add(offset, call.items(i)[axis])
  return list(map(_pack, offsets))


# Moving items about.


@_folds("Identity Snapshot StopGradient")
def _keep(call: Call) -> Any:
  return _array(call, 0)


@_folds("Reshape")
def _reshape(call: Call) -> Any:
  return _array(call, 0).reshape(call.ints(1))


@_folds("ExpandDims")
def _expand(call: Call) -> Any:
  return np.expand_dims(_array(call, 0), call.ints(1)[0])


@_folds("Squeeze")
def _squeeze(call: Call) -> Any:
  return np.squeeze(_array(call, 0), tuple(call.attr("squeeze_dims")) or None)


@_folds("Transpose")
def _transpose(call: Call) -> Any:
  return _array(call, 0).transpose(call.ints(1))


@_folds("Pack")
def _stack(call: Call) -> Any:
  arrays = [_array(call, i) for i in range(len(call.inputs))]
  return np.stack(arrays, call.attr("axis"))


@_folds("Unpack")
def _unstack(call: Call) -> Any:
  return list(np.moveaxis(_array(call, 0), call.attr("axis"), 0))


@_folds("Split")
def _split_evenly(call: Call) -> Any:
  return np.split(_array(call, 1), len(call.outputs), call.ints(0)[0])


@_folds("SplitV")
def _split(call: Call) -> Any:
  array, sizes, (axis,) = _array(call, 0), call.ints(1), call.ints(2)
  rest = array.shape[axis] - sum(x for x in sizes if x >= 0)
  ends = np.cumsum([rest if x < 0 else x for x in sizes])
  return np.split(array, ends[:-1], axis)


@_folds("ReverseV2")
def _reverse(call: Call) -> Any:
  return np.flip(_array(call, 0), tuple(call.ints(1)))


@_folds("ConcatV2")
def _concatenate(call: Call) -> Any:
  arrays = [_array(call, i) for i in range(len(call.inputs) - 1)]
  return np.concatenate(arrays, call.ints(-1)[0])


@_folds("Fill")
def _fill(call: Call) -> Any:
  count = int(np.prod(call.ints(0)))
  require(count <= MAX_ITEMS)
  return _pack(call.items(1) * count, call.ints(0))


@_folds("ZerosLike OnesLike")
def _fill_like(call: Call) -> Any:
  number = int(call.node.type == "OnesLike")
  return _of_ints(np.full(_array(call, 0).shape, number))


@_folds("GatherV2")
def _gather(call: Call) -> Any:
  require(not call.attr("batch_dims") and min(call.ints(1), default=0) >= 0)
  return np.take(_array(call, 0), _int_array(call, 1), call.ints(2)[0])


@_folds("DynamicStitch")
def _stitch(call: Call) -> Any:
  count = len(call.inputs) // 2
  found: Dict[int, MaybeDim] = {}
  for i in range(count):
    require(call.shape(i) == call.shape(count + i))
    found.update(zip(call.ints(i), call.items(count + i)))
  return _pack([found.get(i) for i in range(max(found, default=-1) + 1)])


@_folds("Slice")
def _slice(call: Call) -> Any:
  bounds = zip(call.ints(1), call.ints(2))
  slices = [slice(x, None if size < 0 else x + size) for x, size in bounds]
  return _array(call, 0)[tuple(slices)]


@_folds("StridedSlice")
def _strided_slice(call: Call) -> Any:
  def has(mask: str, i: int) -> bool:
    return bool(call.attr(mask + "_mask") >> i & 1)

  indices: List[Any] = []
  for i, (begin, end, step) in enumerate(zip(*map(call.ints, [1, 2, 3]))):
    if has("ellipsis", i) or has("new_axis", i):
      indices.append(Ellipsis if has("ellipsis", i) else None)
    elif has("shrink_axis", i):
      indices.append(begin)
    else:
      first = None if has("begin", i) else begin
      indices.append(slice(first, None if has("end", i) else end, step))
  return _array(call, 0)[tuple(indices)]
