"""Packs short sequences into full rows, so that little work goes on padding.

The packing is made of graph ops alone, so that the dataset can be serialized
and its iterator saved. A `scan` collects sequences in a buffer. When the buffer
is full, its sequences are laid out in rows. The full rows are emitted, and the
last row stays open for the next buffer.
"""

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
_PadValues = Dict[str, np.ndarray]
# The state of the scan. Each field is a vector that holds the open row and then
# the buffered sequences, end to end. The scalar counts the open row's tokens.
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
    pad_id: The value that pads `"tokens"`. Other fields are padded with zeros.
    split: Whether a sequence longer than a row is cut into chunks, each of
      which becomes a sequence of its own. If not, reading it raises an
      `InvalidArgumentError`.
  """
  max_length = arguments.check_positive_int("max_length", max_length)
  if not isinstance(pad_id, numbers.Integral) or isinstance(pad_id, bool):
    raise ValueError(f"`pad_id` must be an integer, got {pad_id!r}.")
  arguments.check_bool("split", split)
  # A longer row has more lengths of gap, so it needs more sequences to match.
  buffer_size = min(max(2 * max_length, 256), 1024)
  buffer_size = min(buffer_size, 1 + 2**28 // max_length)  # Offsets are int32.

  def pack(dataset: dataset_ops.DatasetV2) -> dataset_ops.DatasetV2:
    types = _check_element_spec(dataset.element_spec, pad_id)
    pad_values = {key: _zeros([], dtype) for key, dtype in types.items()}
    pad_values["tokens"] += np.array(pad_id, pad_values["tokens"].dtype)
    pad_values["positions"] = _zeros([], dtypes.int32)

    chunks = dataset.map(
      _bind_without_autograph(_cut_into_chunks, max_length, split)
    ).unbatch()
    # The scan does the buffering, since a batch would drop what it holds at a
    # bad record. Changing these stages breaks saved iterators.
    singles = chunks.padded_batch(1, ({key: [None] for key in types}, []))
    # An empty batch tells the scan that the input has ended.
    end_marker = {key: _zeros([0, 0], dtype) for key, dtype in types.items()}
    singles = singles.concatenate(
      dataset_ops.Dataset.from_tensors((end_marker, _zeros([0], dtypes.int32)))
    )
    open_row = {
      key: np.full([max_length], pad) for key, pad in pad_values.items()
    }
    step = _bind_without_autograph(
      _add_to_buffer, max_length, buffer_size, pad_values
    )
    return tf_compat.scan_dataset(singles, (open_row, 0), step).unbatch()

  return pack


def packed_attention_mask(
  segment_ids: TensorLike, causal: bool = True
) -> Tensor:
  """Returns the mask of the keys that each query of a packed row may attend to.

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
  arguments.check_bool("causal", causal)
  with ops.name_scope("packed_attention_mask"):
    ids = ops.convert_to_tensor(segment_ids)
    if not ids.dtype.is_integer or ids.shape.ndims == 0:
      raise ValueError(
        "`segment_ids` must be integers of shape [..., length], got "
        f"{ids.dtype.name} of shape {ids.shape}."
      )
    ids = math_ops.cast(ids, dtypes.int64)
    query_ids, key_ids = ids[..., :, None], ids[..., None, :]
    key_positions = math_ops.range(array_ops.shape(ids)[-1])
    query_positions = key_positions[:, None]
    mask = math_ops.equal(query_ids, key_ids) & math_ops.not_equal(query_ids, 0)
    if causal:
      mask &= key_positions <= query_positions
    return mask | math_ops.equal(key_positions, query_positions)


def _bind_without_autograph(
  function: Callable[..., object], *args: object
) -> Callable[..., object]:
  """Binds the first arguments, and keeps AutoGraph from converting the code."""
  return tf_compat.no_autograph()(functools.partial(function, *args))


def _zeros(shape: List[int], dtype: DType) -> np.ndarray:
  if dtype == dtypes.string:
    return np.full(shape, b"", object)
  return np.zeros(shape, dtype.as_numpy_dtype)


def _check_element_spec(spec: Any, pad_id: int) -> Dict[str, DType]:
  """Returns each field's type, and refuses elements that cannot be packed."""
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


def _cut_into_chunks(
  max_length: int, split: bool, element: Union[Tensor, _Fields]
) -> Tuple[_Fields, Tensor]:
  """Cuts a sequence into chunks that fit a row; an empty one gives no chunk.

  Returns:
    A matrix for each field, with a chunk in each row, and the chunks' lengths.
  """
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


def _place_sequences(
  lengths: Tensor, cursor: Tensor, max_length: int
) -> Tuple[Tensor, Tensor]:
  """Chooses an offset for each sequence, in rows that are put end to end.

  A row takes sequences in their order of arrival until it is nearly full, then
  one or two that fill it exactly. That packs tighter than longest-first best
  fit, and does not sort the rows by length.

  Args:
    lengths: The length of each sequence.
    cursor: The first free offset.
    max_length: The length of a row.

  Returns:
    The offset of each sequence, and the first free offset after them.
  """
  # Masks are int32 here, so that a product selects.
  to_int = functools.partial(math_ops.cast, dtype=dtypes.int32)
  count, total_length = array_ops.size(lengths), math_ops.reduce_sum(lengths)
  arrival_order = math_ops.range(count)
  two_mean_lengths = 2 * total_length // math_ops.maximum(count, 1)
  # A gap of 0 needs no partner, so it counts as always having one.
  zero_gap = array_ops.one_hot(0, max_length + 1, dtype=dtypes.int32)

  def place_next(
    unplaced: Tensor, offsets: Tensor, cursor: Tensor
  ) -> Tuple[Tensor, ...]:
    # Start a new row if no sequence fits into the current one.
    shortest = math_ops.reduce_min(lengths + (1 - unplaced) * max_length)
    room = max_length - math_ops.floormod(cursor, max_length)
    cursor += room * to_int(shortest > room)
    room = max_length - math_ops.floormod(cursor, max_length)

    # Place the earliest sequences at once, while room for two more is left.
    unplaced_lengths = lengths * unplaced
    ends = math_ops.cumsum(unplaced_lengths)
    is_early = unplaced * to_int(ends <= room - two_mean_lengths)
    offsets += is_early * (cursor + ends - unplaced_lengths)
    early_length = math_ops.reduce_sum(is_early * unplaced_lengths)
    unplaced -= is_early

    # Then place one more: the longest that fills the row, alone or with a
    # partner; or else the earliest that leaves a gap that another one fits; or
    # else the longest that fits.
    gaps = room - early_length - lengths
    histogram = math_ops.unsorted_segment_sum(unplaced, lengths, max_length + 1)
    partners = array_ops.gather(histogram + zero_gap, math_ops.maximum(gaps, 0))
    # A sequence cannot be its own partner.
    fills_row = partners > to_int(math_ops.equal(gaps, lengths))
    fallback_score = math_ops.maximum(
      lengths, max_length * to_int(gaps >= shortest)
    )
    score = math_ops.maximum(
      to_int(fills_row) * (max_length + lengths), fallback_score
    )
    fits = unplaced * to_int(gaps >= 0)
    rank = fits * (score * count - arrival_order)
    is_best = fits * to_int(math_ops.equal(rank, math_ops.reduce_max(rank)))
    offsets += is_best * (cursor + early_length)
    cursor += early_length + math_ops.reduce_sum(is_best * lengths)
    return unplaced - is_best, offsets, cursor

  _, offsets, cursor = tf_compat.while_loop(
    lambda unplaced, *_: math_ops.reduce_sum(unplaced) > 0,
    place_next,
    (array_ops.ones_like(lengths), array_ops.zeros_like(lengths), cursor),
    parallel_iterations=1,
  )
  return offsets, cursor


def _add_to_buffer(
  max_length: int,
  buffer_size: int,
  pad_values: _PadValues,
  state: _State,
  batch: Tuple[_Fields, Tensor],
) -> Tuple[_State, _Fields]:
  """Buffers a sequence, and packs the buffer if it is full or the input ends.

  Returns:
    The scan's next state, and a batch of finished rows, which may be empty.
  """
  (buffer, open_length), (fields, lengths) = state, batch
  length = math_ops.reduce_sum(lengths)
  sequence = {k: array_ops.reshape(v, [-1])[:length] for k, v in fields.items()}
  sequence["positions"] = math_ops.range(length)
  buffer = {k: array_ops.concat([buffer[k], sequence[k]], 0) for k in buffer}
  is_first = math_ops.equal(buffer["positions"][max_length:], 0)
  num_sequences = math_ops.reduce_sum(math_ops.cast(is_first, dtypes.int32))
  is_end = math_ops.equal(length, 0)
  state = buffer, open_length

  def emit_no_rows() -> Tuple[_State, _Fields]:
    types = {key: values.dtype for key, values in buffer.items()}
    types["segment_ids"] = dtypes.int32
    return state, {
      key: ops.convert_to_tensor(_zeros([0, max_length], dtype), dtype)
      for key, dtype in types.items()
    }

  return tf_compat.cond(
    is_end | (num_sequences >= buffer_size),
    lambda: _pack_buffer(max_length, pad_values, state, is_end),
    emit_no_rows,
  )


def _pack_buffer(
  max_length: int, pad_values: _PadValues, state: _State, is_end: Tensor
) -> Tuple[_State, _Fields]:
  """Returns the row that stays open for the next buffer, and the full rows."""
  buffer, open_length = state
  positions = buffer["positions"][max_length:]
  is_first = math_ops.cast(math_ops.equal(positions, 0), dtypes.int32)
  sequence_ids = math_ops.cumsum(is_first) - 1
  lengths = math_ops.segment_sum(array_ops.ones_like(positions), sequence_ids)
  offsets, end = _place_sequences(lengths, open_length, max_length)

  # Each cell of the rows gets an index into [a pad value, the whole buffer], so
  # the cells that no token is scattered to read the pad value.
  open_cells = math_ops.range(open_length)
  token_indices = max_length + math_ops.range(array_ops.size(positions))
  token_cells = array_ops.gather(offsets, sequence_ids) + positions
  num_full_rows = end // max_length
  indices = array_ops.scatter_nd(
    array_ops.concat([open_cells, token_cells], 0)[:, None],
    array_ops.concat([open_cells, token_indices], 0) + 1,
    [(num_full_rows + 1) * max_length],
  )
  indices = array_ops.reshape(indices, [-1, max_length])
  rows = {
    k: array_ops.gather(array_ops.concat([pad_values[k][None], v], 0), indices)
    for k, v in buffer.items()
  }
  open_length = math_ops.floormod(end, max_length)
  state = {key: values[-1] for key, values in rows.items()}, open_length

  is_token = math_ops.cast(indices > 0, dtypes.int32)
  is_first = math_ops.cast(math_ops.equal(rows["positions"], 0), dtypes.int32)
  rows["segment_ids"] = math_ops.cumsum(is_first, axis=1) * is_token
  emits_open_row = is_end & (open_length > 0)
  num_rows = num_full_rows + math_ops.cast(emits_open_row, dtypes.int32)
  return state, {key: values[:num_rows] for key, values in rows.items()}
