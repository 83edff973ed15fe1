"""Rules for the containers in which loops and branches keep tensors.

Those are TensorLists and Optionals, and v1's TensorArrays and stacks. All the
items of one container share one fact.
"""

from typing import Optional

from . import dims, facts, steps
from .facts import Fact, Mixes, require
from .rules import Call, rule

_UNWRITTEN = Fact(is_zero=True)


def _store(call: Call, index: int, stored: Optional[Fact]) -> Fact:
  """Returns the fact of a container's items, once an input is among them."""
  item = call.inputs[index]
  if item.partial and not call.context.is_inner:
    item = item.as_whole()
  elif stored and stored.layout and not stored.layout.matches(item.layout):
    call.take(index, stored.layout)
    item = item._replace(layout=stored.layout, items=None)
  else:
    call.take_as_it_is(index)
  item = facts.forget_inner(item)
  return item if stored is None else facts.join(stored, item)


def _unstack(call: Call, index: int) -> None:
  """Replaces the fact of an input by that of its rows, and takes the input."""
  fact = call.inputs[index]
  layout = fact.layout
  if layout and layout.axis == 0:
    if fact.is_activation:
      raise Mixes("loops over the examples")
    layout = None
  if layout:
    call.take(index, layout)
  call.inputs[index] = Fact(
    shape=call.shape(index)[1:],
    layout=layout and layout.at(layout.axis - 1),
    origin=fact.origin,
  )


def _store_rows(call: Call, index: int, stored: Optional[Fact]) -> Fact:
  fact = call.inputs[index]
  _unstack(call, index)
  item = facts.forget_inner(call.inputs[index])
  call.inputs[index] = fact
  return item if stored is None else facts.join(stored, item)


def _load(call: Call, item: Fact, is_stacked: bool, index: int = 0) -> None:
  if is_stacked:
    item = item._replace(
      shape=None if item.shape is None else (None, *item.shape),
      layout=item.layout and item.layout.at(item.layout.axis + 1),
      items=None,
    )
  call.outputs[index] = item


# TensorLists.


def _find_items(call: Call) -> Optional[Fact]:
  """Takes the list that is the first input, and returns its items' fact."""
  contents = call.inputs[0].contents
  is_known = contents is not None and not call.inputs[0].is_by_branch
  require(is_known, "takes a list whose items are not known")
  call.take_as_it_is(0)
  return contents[0] if contents else None


def _relax_shape(call: Call, index: int) -> None:
  """Lets a list take a micro-batch's items, whatever shape it was promised."""
  if call.inputs[index].is_opaque:
    call.take_as_it_is(index)
    return
  items = call.items(index) if call.shape(index) else ()
  indices = [i for i, x in enumerate(items) if call.context.counts_examples(x)]
  if indices:
    call.step.size_arguments[index] = steps.SizeArgument(tuple(indices), None)


def _scale_shape(call: Call, index: int, item: Optional[Fact]) -> None:
  """Adapts the shape that a list gives the items that were never written."""
  if call.inputs[index].is_opaque:
    call.take_as_it_is(index)
  elif item and item.layout and call.shape(index):
    axis = item.layout.axis
    if call.items(index)[axis] != dims.MINUS_ONE:
      require(call.sizes(index)[axis])
      call.scale(index, [axis], item.layout.batch)


@rule("EmptyTensorList TensorListReserve")
def _make_list(call: Call) -> None:
  _relax_shape(call, 0)
  call.outputs[0] = Fact((), contents=())


@rule("TensorListFromTensor TensorListScatter TensorListScatterV2")
def _make_list_of_rows(call: Call) -> None:
  _relax_shape(call, 1 if call.node.type == "TensorListFromTensor" else 2)
  call.outputs[0] = Fact((), contents=(_store_rows(call, 0, None),))


@rule("TensorListScatterIntoExistingList")
def _scatter_into_list(call: Call) -> None:
  call.outputs[0] = Fact(
    (), contents=(_store_rows(call, 1, _find_items(call)),)
  )


@rule("TensorListPushBack TensorListSetItem")
def _set_item(call: Call) -> None:
  item = _store(call, len(call.inputs) - 1, _find_items(call))
  call.outputs[0] = Fact((), contents=(item,))


@rule("TensorListGather TensorListGetItem TensorListPopBack TensorListStack")
def _get_items(call: Call) -> None:
  item = _find_items(call)
  _scale_shape(call, len(call.inputs) - 1, item)
  is_stacked = call.node.type.endswith(("Gather", "Stack"))
  _load(call, item or _UNWRITTEN, is_stacked, len(call.outputs) - 1)
  if len(call.outputs) > 1:
    call.outputs[0] = call.inputs[0]


@rule("TensorListResize")
def _resize_list(call: Call) -> None:
  _find_items(call)
  call.outputs[0] = call.inputs[0]


@rule("TensorListLength")
def _count_items(call: Call) -> None:
  _find_items(call)


@rule("TensorListElementShape")
def _read_item_shape(call: Call) -> None:
  _find_items(call)
  batch = call.inputs[0].find_batch()
  call.update(is_opaque=batch is not None, owner=batch)


# Optionals, in which a branch hands its activations to its gradient.


@rule("OptionalNone OptionalFromValue")
def _make_optional(call: Call) -> None:
  contents = [_store(call, i, None) for i in range(len(call.inputs))]
  call.outputs[0] = Fact((), contents=tuple(contents))


@rule("OptionalGetValue")
def _get_optional(call: Call) -> None:
  _find_items(call)
  call.outputs = list(
    call.inputs[0].contents or [_UNWRITTEN] * len(call.outputs)
  )


# v1's containers are resources, so the prover keeps the fact of their items.


def _find_key(call: Call) -> object:
  key = call.inputs[0].container
  require(key is not None, "takes a container whose items are not known")
  item = call.context.containers.get(key)
  call.step.batch = item and item.find_batch()
  return key


@rule("StackV2 TensorArrayV3")
def _make_container(call: Call) -> None:
  call.outputs = [Fact(container=call.node)] * len(call.outputs)


@rule("TensorArrayGradV3")
def _find_gradient_container(call: Call) -> None:
  key = _find_key(call), call.attr("source")
  call.outputs = [Fact(container=key)] * 2


@rule("StackPushV2 TensorArrayScatterV3 TensorArrayWriteV3")
def _write_to_container(call: Call) -> None:
  key, containers = _find_key(call), call.context.containers
  if call.node.type == "StackPushV2":
    containers[key] = _store(call, 1, containers.get(key))
    call.outputs[0] = call.inputs[1]
    return
  is_stacked = "Scatter" in call.node.type
  # An array of gradients takes the shape of its items from the forward array.
  forward = containers.get(key[0]) if isinstance(key, tuple) else None
  if forward and forward.layout and not call.inputs[2].find_batch():
    layout = forward.layout.at(forward.layout.axis + is_stacked)
    call.take(2, layout)
    call.inputs[2] = call.inputs[2]._replace(layout=layout, items=None)
  item = (_store_rows if is_stacked else _store)(call, 2, containers.get(key))
  require(
    not (item.layout and forward and not forward.layout),
    "writes the examples' gradients for an array that holds no examples",
  )
  containers[key] = item
  call.outputs[0] = Fact(container=key)


@rule("StackPopV2 TensorArrayGatherV3 TensorArrayReadV3")
def _read_from_container(call: Call) -> None:
  item = call.context.containers.get(_find_key(call), _UNWRITTEN)
  _load(call, item, is_stacked="Gather" in call.node.type)


@rule("TensorArraySizeV3")
def _count_container_items(call: Call) -> None:
  _find_key(call)
