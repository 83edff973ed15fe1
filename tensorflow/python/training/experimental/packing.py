"""Packs short sequences into full rows, so that little work goes on padding."""

import functools
import numbers
from typing import Any, Callable, Dict, List, Mapping, Tuple, Union

import numpy as np
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.framework import dtypes, ops, tensor_spec
from tensorflow.python.ops import array_ops, check_ops, math_ops

from ._src.compat import tf_compat
from ._src.compat.type_aliases import DType, Tensor, TensorLike
from ._src.utils import arguments

_Fields = Dict[str, Tensor]
_Pads = Dict[str, np.ndarray]
# The open row followed by the buffer's sequences, and that row's used cells.
_State = Tuple[_Fields, Tensor]


def pack_sequences(
  max_length: int, *, pad_id: int = 0, split: bool = False
) -> Callable[[dataset_ops.DatasetV2], dataset_ops.DatasetV2]:
  """Returns a transformation, for `dataset.apply`, that packs sequences.

  An input element is a vector of integer tokens, or a dict of vectors of one
  length that has `"tokens"`. An output element is a dict of vectors of
  `max_length`: the input's fields, `"positions"` (from 0 in each sequence) and
  `"segment_ids"` (from 1 in each row; 0 marks padding). Empty sequences are
  dropped. Sequences are reordered within a buffer of at most 1,024, and the
  same input always gives the same rows. An error in the input costs only the
  element that raised it, if the reader goes on.

  >>> data = tf.data.Dataset.from_tensor_slices([3, 4, 2]).map(tf.range)
  >>> data = data.apply(hr.pack_sequences(5, pad_id=-1)).batch(2)
  >>> with tf.Session() as session:
  ...   rows = session.run(tf.data.make_one_shot_iterator(data).get_next())
  >>> rows["tokens"].tolist()
  [[0, 1, 2, 0, 1], [0, 1, 2, 3, -1]]
  >>> rows["segment_ids"].tolist()
  [[1, 1, 1, 2, 2], [1, 1, 1, 1, 0]]

  Args:
    max_length: The length of a row.
    pad_id: What pads `"tokens"`. Other fields are padded with zeros.
    split: Whether a sequence longer than a row is cut into chunks, each of
      which becomes a sequence of its own. If not, reading it raises an
      `InvalidArgumentError`.
  """
  max_length = arguments.check_positive_int("max_length", max_length)
  if not isinstance(pad_id, numbers.Integral) or isinstance(pad_id, bool):
    raise ValueError(f"`pad_id` must be an integer, got {pad_id!r}.")
  _check_bool("split", split)
  # A longer row has more lengths of gap, so it needs more sequences to match.
  buffer_size = min(max(2 * max_length, 256), 1024)
  buffer_size = min(buffer_size, 1 + 2**28 // max_length)  # Offsets are int32.

  def pack(dataset: dataset_ops.DatasetV2) -> dataset_ops.DatasetV2:
    types = _field_types(dataset.element_spec, pad_id)
    pads = {key: _zeros([], dtype) for key, dtype in types.items()}
    pads["tokens"] += np.array(pad_id, pads["tokens"].dtype)
    pads["positions"] = _zeros([], dtypes.int32)

    chunks = dataset.map(_as_written(_cut, max_length, split)).unbatch()
    # The scan does the buffering, since a batch would drop what it holds at a
    # bad record. These stages name the keys of an iterator's checkpoint.
    singles = chunks.padded_batch(1, ({key: [None] for key in types}, []))
    # An empty batch tells the scan that the input has ended.
    end = {key: _zeros([0, 0], dtype) for key, dtype in types.items()}
    singles = singles.concatenate(
      dataset_ops.Dataset.from_tensors((end, _zeros([0], dtypes.int32)))
    )
    open_row = {key: np.full([max_length], pad) for key, pad in pads.items()}
    step = _as_written(_take, max_length, buffer_size, pads)
    return tf_compat.scan_dataset(singles, (open_row, 0), step).unbatch()

  return pack


def packed_attention_mask(
  segment_ids: TensorLike, causal: bool = True
) -> Tensor:
  """Returns which keys each query of a packed row may attend to.

  A token sees its own sequence alone. Padding sees only itself, so no softmax
  is empty and masking with -Inf gives no NaN.

  >>> with tf.Session() as session:
  ...   mask = session.run(hr.packed_attention_mask([1, 1, 2, 0]))
  >>> mask.astype(int).tolist()
  [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]

  Args:
    segment_ids: Integers of shape `[..., length]`; 0 marks padding.
    causal: Whether a token is kept from seeing later ones.

  Returns:
    Booleans of shape `[..., query, key]`, true where attention is allowed.
  """
  _check_bool("causal", causal)
  with ops.name_scope("packed_attention_mask"):
    ids = ops.convert_to_tensor(segment_ids)
    if not ids.dtype.is_integer or ids.shape.ndims == 0:
      raise ValueError(
        "`segment_ids` must be integers of shape [..., length], got "
        f"{ids.dtype.name} of shape {ids.shape}."
      )
    ids = math_ops.cast(ids, dtypes.int64)
    queries, keys = ids[..., :, None], ids[..., None, :]
    column = math_ops.range(array_ops.shape(ids)[-1])
    row = column[:, None]
    mask = math_ops.equal(queries, keys) & math_ops.not_equal(queries, 0)
    if causal:
      mask &= column <= row
    return mask | math_ops.equal(column, row)


def _check_bool(name: str, value: object) -> None:
  if not isinstance(value, (bool, np.bool_)):
    raise ValueError(f"`{name}` must be True or False, got {value!r}.")


def _as_written(
  function: Callable[..., object], *args: object
) -> Callable[..., object]:
  """Binds `args`, and keeps AutoGraph from rewriting the function."""
  return tf_compat.no_autograph()(functools.partial(function, *args))


def _zeros(shape: List[int], dtype: DType) -> np.ndarray:
  if dtype == dtypes.string:
    return np.full(shape, b"", object)
  return np.zeros(shape, dtype.as_numpy_dtype)


def _field_types(spec: Any, pad_id: int) -> Dict[str, DType]:
  """Returns each field's type, if such elements can be packed."""
  specs = spec if isinstance(spec, Mapping) else {"tokens": spec}
  are_vectors = all(
    isinstance(s, tensor_spec.TensorSpec) and s.shape.ndims in (None, 1)
    for s in specs.values()
  )
  if not are_vectors or "tokens" not in specs:
    raise ValueError(
      "pack_sequences takes a dataset of token vectors, or of dicts of dense "
      "vectors with the key 'tokens'. Map the elements to that form, and batch "
      f"after packing. Got {spec}."
    )
  for key in ("positions", "segment_ids"):
    if key in specs:
      raise ValueError(f"pack_sequences writes {key!r}; rename that field.")
  dtype = specs["tokens"].dtype
  if not dtype.is_integer:
    raise ValueError(f"Tokens must be integer ids, got {dtype.name}.")
  if not dtype.min <= pad_id <= dtype.max:
    raise ValueError(
      f"`pad_id` {pad_id} does not fit the tokens' type, {dtype.name}. Choose "
      "another, or cast the tokens."
    )
  return {key: s.dtype for key, s in specs.items()}


def _cut(
  max_length: int, split: bool, element: Union[Tensor, _Fields]
) -> Tuple[_Fields, Tensor]:
  """Returns one element as a batch of chunks (none if empty), and lengths."""
  fields = element if isinstance(element, Mapping) else {"tokens": element}
  fields = {k: check_ops.ensure_shape(v, [None]) for k, v in fields.items()}
  length = array_ops.size(fields["tokens"])
  checks = []
  for key in sorted(set(fields) - {"tokens"}):
    size = array_ops.size(fields[key])
    message = [f"pack_sequences: give {key!r} one value per token. It has"]
    message += [size, "values, and 'tokens' has", length]
    checks.append(tf_compat.assert_op(math_ops.equal(size, length), message))
  if not split:
    message = ["pack_sequences: a sequence has length", length]
    message += [f"but max_length is {max_length}. Raise it or pass split=True."]
    checks.append(tf_compat.assert_op(length <= max_length, message))
  with ops.control_dependencies(checks):
    starts = math_ops.range(0, length, max_length)
  columns = math_ops.range(math_ops.minimum(length, max_length))
  # The last chunk is filled up with repeats, which its length leaves out.
  index = math_ops.minimum(starts[:, None] + columns, length - 1)
  chunks = {key: array_ops.gather(v, index) for key, v in fields.items()}
  return chunks, math_ops.minimum(length - starts, max_length)


def _place(
  lengths: Tensor, cursor: Tensor, max_length: int
) -> Tuple[Tensor, Tensor]:
  """Lays sequences out from `cursor`, along rows that are put end to end.

  A row takes sequences in their order of arrival until it is nearly full, then
  one or two that fill it exactly. That packs tighter than longest-first best
  fit, and does not sort the rows by length.

  Returns:
    Where each sequence starts, and where the last one ends.
  """
  to_int = functools.partial(math_ops.cast, dtype=dtypes.int32)
  count, total = array_ops.size(lengths), math_ops.reduce_sum(lengths)
  index = math_ops.range(count)
  reserve = 2 * total // math_ops.maximum(count, 1)
  exact_fit = array_ops.one_hot(0, max_length + 1, dtype=dtypes.int32)

  def place_some(
    todo: Tensor, starts: Tensor, cursor: Tensor
  ) -> Tuple[Tensor, ...]:
    shortest = math_ops.reduce_min(lengths + (1 - todo) * max_length)
    room = max_length - math_ops.floormod(cursor, max_length)
    cursor += room * to_int(shortest > room)
    room = max_length - math_ops.floormod(cursor, max_length)

    # The earliest ones, all at once, while room for two typical ones is left.
    left = lengths * todo
    ends = math_ops.cumsum(left)
    early = todo * to_int(ends <= room - reserve)
    starts += early * (cursor + ends - left)
    taken = math_ops.reduce_sum(early * left)
    todo -= early

    # Then one more: the longest that fills the row alone or with a partner,
    # else the earliest that leaves a usable gap, else the longest that fits.
    gap = room - taken - lengths
    counts = math_ops.unsorted_segment_sum(todo, lengths, max_length + 1)
    partners = array_ops.gather(counts + exact_fit, math_ops.maximum(gap, 0))
    fills = partners > to_int(math_ops.equal(gap, lengths))
    otherwise = math_ops.maximum(lengths, max_length * to_int(gap >= shortest))
    score = math_ops.maximum(to_int(fills) * (max_length + lengths), otherwise)
    fits = todo * to_int(gap >= 0)
    rank = fits * (score * count - index)
    best = fits * to_int(math_ops.equal(rank, math_ops.reduce_max(rank)))
    starts += best * (cursor + taken)
    cursor += taken + math_ops.reduce_sum(best * lengths)
    return todo - best, starts, cursor

  return tf_compat.while_loop(
    lambda todo, *_: math_ops.reduce_sum(todo) > 0,
    place_some,
    (array_ops.ones_like(lengths), array_ops.zeros_like(lengths), cursor),
    parallel_iterations=1,
  )[1:]


def _take(
  max_length: int,
  buffer_size: int,
  pads: _Pads,
  state: _State,
  batch: Tuple[_Fields, Tensor],
) -> Tuple[_State, _Fields]:
  """Adds a sequence to the buffer; packs it when full, and at the end."""
  (held, used), (fields, lengths) = state, batch
  length = math_ops.reduce_sum(lengths)
  new = {k: array_ops.reshape(v, [-1])[:length] for k, v in fields.items()}
  new["positions"] = math_ops.range(length)
  held = {key: array_ops.concat([held[key], new[key]], 0) for key in held}
  is_first = math_ops.equal(held["positions"][max_length:], 0)
  count = math_ops.reduce_sum(math_ops.cast(is_first, dtypes.int32))
  is_end = math_ops.equal(length, 0)

  def wait() -> Tuple[_State, _Fields]:
    kinds = {**held, "segment_ids": used}
    none = {k: _zeros([0, max_length], v.dtype) for k, v in kinds.items()}
    return (held, used), {
      k: ops.convert_to_tensor(v, kinds[k].dtype) for k, v in none.items()
    }

  return tf_compat.cond(
    is_end | (count >= buffer_size),
    lambda: _pack_buffer(max_length, pads, (held, used), is_end),
    wait,
  )


def _pack_buffer(
  max_length: int, pads: _Pads, state: _State, is_end: Tensor
) -> Tuple[_State, _Fields]:
  """Returns the row that stays open for the next buffer, and the full rows."""
  held, used = state
  positions = held["positions"][max_length:]
  sequence = (
    math_ops.cumsum(math_ops.cast(math_ops.equal(positions, 0), dtypes.int32))
    - 1
  )
  lengths = math_ops.segment_sum(array_ops.ones_like(positions), sequence)
  starts, end = _place(lengths, used, max_length)

  # Each cell of the rows reads from [padding, the open row, the buffer].
  kept = math_ops.range(used)
  tokens = max_length + math_ops.range(array_ops.size(positions))
  cells = array_ops.gather(starts, sequence) + positions
  full = end // max_length
  source = array_ops.scatter_nd(
    array_ops.concat([kept, cells], 0)[:, None],
    array_ops.concat([kept, tokens], 0) + 1,
    [(full + 1) * max_length],
  )
  source = array_ops.reshape(source, [-1, max_length])
  rows = {
    key: array_ops.gather(array_ops.concat([pads[key][None], x], 0), source)
    for key, x in held.items()
  }
  used = math_ops.floormod(end, max_length)
  state = {key: values[-1] for key, values in rows.items()}, used

  is_real = math_ops.cast(source > 0, dtypes.int32)
  is_first = math_ops.cast(math_ops.equal(rows["positions"], 0), dtypes.int32)
  rows["segment_ids"] = math_ops.cumsum(is_first, axis=1) * is_real
  ready = full + math_ops.cast(is_end & (used > 0), dtypes.int32)
  return state, {key: values[:ready] for key, values in rows.items()}
