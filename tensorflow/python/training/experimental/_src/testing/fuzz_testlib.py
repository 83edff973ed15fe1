"""Makes seeded random models and losses, and runs them split and whole.

The ops are chosen with little regard to the examples' axis, and the sizes are
chosen to collide with the batch's. So many graphs mix examples in odd ways.
"""

import collections
import random

import numpy as np
import tensorflow.compat.v1 as tf

from . import splitting_testlib, training_testlib, window_testlib

F64 = tf.float64
_MAX_ITEMS = 600


class _Builder:
  """Builds one random function. Each `grow_*` method adds an op or a few."""

  def __init__(self, seed, weights, known_shapes):
    self._random = random.Random(seed)
    self._weights, self._num_weights = weights, 0
    # A first build with a static batch size fills this list for the others.
    self._known_shapes = known_shapes
    self._shapes, self._pool = {}, []

  def build(self, x, y, ids):
    self._ids = ids
    for tensor in y, x:
      self._add(tensor)
    self._add(self.grow_dense(self._pool[-1]))
    methods = [getattr(self, x) for x in dir(self) if x.startswith("grow_")]
    for _ in range(self._random.randint(2, 9)):
      tensor = self._pick()
      grown = self._random.choice(methods)(tensor)
      if grown is not None:
        self._add(grown)
    losses = [self._make_loss(x) for x in (self._pool[-1], self._pick())]
    return losses[0] + 0.3 * losses[1] if self._flip() else losses[0]

  def _add(self, tensor):
    if len(self._shapes) == len(self._known_shapes):
      self._known_shapes.append(tensor.shape.as_list())
    shape = self._known_shapes[len(self._shapes)]
    tensor = tf.identity(tensor)
    self._shapes[tensor.name] = shape
    if shape and 0 < np.prod(shape) <= _MAX_ITEMS and len(shape) < 5:
      self._pool.append(tensor)

  def _flip(self, chance=0.5):
    return self._random.random() < chance

  def _pick(self):
    return (
      self._pool[-1] if self._flip(0.7) else self._random.choice(self._pool)
    )

  def _shape(self, tensor):
    return self._shapes[tensor.name]

  def _size(self, tensor, axis):
    is_read = self._flip(0.8)
    return tf.shape(tensor)[axis] if is_read else self._shape(tensor)[axis]

  def _axis(self, tensor):
    rank = len(self._shape(tensor))
    axis = self._random.randrange(
      min(1, rank - 1) if self._flip(0.7) else 0, rank
    )
    return axis

  def _peer(self, tensor):
    peers = [x for x in self._pool if self._shape(x) == self._shape(tensor)]
    return self._random.choice(peers)

  def _weight(self, *shape):
    if self._num_weights == len(self._weights):
      values = np.random.RandomState(self._num_weights).randn(*shape) / 2
      self._weights.append(tf.Variable(values, dtype=F64))
    self._num_weights += 1
    return self._weights[self._num_weights - 1]

  def _width(self):
    return self._random.choice([1, 2, 3, 4, 6])

  def grow_dense(self, x):
    kernel = self._weight(self._shape(x)[-1], self._width())
    return tf.tanh(
      tf.tensordot(x, kernel, 1) + self._weight(int(kernel.shape[1]))
    )

  def grow_scale(self, x):
    axis, rank = self._axis(x), len(self._shape(x))
    return x * self._weight(self._shape(x)[axis], *[1] * (rank - axis - 1))

  def grow_embedding(self, x):
    return tf.gather(self._weight(4, self._width()), self._ids)

  def grow_elementwise(self, x):
    other = self._peer(x)
    return self._random.choice(
      [
        lambda: tf.sin(x) * other,
        lambda: tf.where(other > 0.1, x, other / 3),
        lambda: tf.nn.swish(x) - other,
        lambda: x / (2 + tf.cos(other)),
        lambda: x * tf.stop_gradient(other) + tf.ones_like(x),
      ]
    )()

  def grow_broadcast(self, x):
    other = self._random.choice(self._pool)
    pairs = zip(self._shape(x)[::-1], self._shape(other)[::-1])
    return (
      x + tf.sin(other) if all(1 in p or p[0] == p[1] for p in pairs) else None
    )

  def grow_reduce(self, x):
    reduce = self._random.choice(
      [tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_logsumexp]
    )
    return reduce(x, self._axis(x), keepdims=self._flip())

  def grow_center(self, x):
    return x - tf.sin(tf.reduce_mean(x, self._axis(x), keepdims=True))

  def grow_along(self, x):
    axis = self._axis(x)
    return self._random.choice(
      [
        lambda: tf.nn.softmax(x, axis),
        lambda: tf.cumsum(x, axis),
        lambda: tf.reverse(x, [axis]),
        lambda: tf.roll(x, 1, axis),
        lambda: tf.math.top_k(x, max(self._shape(x)[-1] // 2, 1))[0],
      ]
    )()

  def grow_transpose(self, x):
    order = list(range(len(self._shape(x))))
    self._random.shuffle(order)
    return tf.transpose(x, order)

  def grow_merge_axes(self, x):
    rank = len(self._shape(x))
    axis = self._random.randrange(rank)
    sizes = [self._size(x, a) for a in range(rank)]
    sizes[axis : axis + 2] = [
      -1 if self._flip() else tf.reduce_prod(sizes[axis : axis + 2])
    ]
    return tf.reshape(x, sizes)

  def grow_reshape_like(self, x):
    count = np.prod(self._shape(x))
    other = self._random.choice(
      [y for y in self._pool if np.prod(self._shape(y)) == count]
    )
    sizes = [self._size(other, a) for a in range(len(self._shape(other)))]
    return tf.reshape(x, sizes[::-1] if self._flip(0.3) else sizes)

  def grow_split_axis(self, x):
    axis, factor = self._axis(x), self._random.choice([2, 3])
    sizes = [self._size(x, a) for a in range(len(self._shape(x)))]
    if self._shape(x)[axis] % factor:
      return None
    sizes[axis : axis + 1] = [factor, -1] if self._flip() else [-1, factor]
    return tf.reshape(x, sizes)

  def grow_join(self, x):
    axis, parts = (
      self._random.randrange(len(self._shape(x))),
      [x, tf.cos(self._peer(x))],
    )
    return tf.concat(parts, axis) if self._flip() else tf.stack(parts, axis)

  def grow_split(self, x):
    axis = self._random.randrange(len(self._shape(x)))
    if self._shape(x)[axis] % 2:
      return None
    first, second = tf.split(x, 2, axis)
    return first * tf.cos(second)

  def grow_slice(self, x):
    axis = self._random.randrange(len(self._shape(x)))
    other = self._random.choice(self._pool)
    index = self._random.choice(
      [
        slice(0, None, 2),
        slice(1, None, 2),
        slice(1, None),
        slice(None, -1),
        slice(None, self._size(other, 0)),
        slice(self._size(other, 0), None),
        slice(None, None, -1),
        0,
        None,
      ]
    )
    return x[(*[slice(None)] * axis, index)]

  def grow_tile_or_pad(self, x):
    marks = np.eye(len(self._shape(x)), dtype=int)[
      self._random.randrange(len(self._shape(x)))
    ]
    if self._flip():
      return tf.tile(x, marks + 1)
    return tf.pad(x, np.outer(marks, [1, 0]), constant_values=0.5)

  def grow_product(self, x):
    if len(self._shape(x)) < 2:
      return None
    flag = self._flip()
    return tf.tanh(tf.matmul(x, self._peer(x), flag, not flag))

  def grow_by_size(self, x):
    other = self._random.choice(self._pool)
    axis = self._random.randrange(len(self._shape(other)))
    return x / tf.sqrt(tf.cast(self._size(other, axis), F64))

  def grow_by_position(self, x):
    positions = tf.cast(tf.range(self._size(x, 0)), F64)
    return x + tf.sin(
      tf.reshape(positions, [-1] + [1] * (len(self._shape(x)) - 1))
    )

  def grow_gather(self, x):
    if len(self._shape(x)) < 2 or self._shape(x)[0] != self._known_shapes[0][0]:
      return tf.gather(x, self._ids[:, 0] % self._shape(x)[0])
    length, examples = self._shape(x)[1], tf.range(self._size(x, 0))
    positions = self._ids[:, 0] % length
    return self._random.choice(
      [
        lambda: tf.gather(x, positions[:, None], batch_dims=1),
        lambda: tf.gather_nd(x, tf.stack([examples, positions], 1)),
        lambda: tf.gather(
          tf.reshape(x, [-1, *self._shape(x)[2:]]),
          examples * length + positions,
        ),
        lambda: tf.gather(x, (examples + 1) % self._size(x, 0)),
      ]
    )()

  def grow_custom_gradient(self, x):
    axis = self._axis(x)

    @tf.custom_gradient
    def identity(x):
      return tf.identity(
        x
      ), lambda g: g + tf.reduce_mean(g * x, axis, keepdims=True)

    return identity(x)

  def _make_inner_fn(self, x):
    """Returns a function that keeps the shape of `x`, to be a body."""
    weight, other = self._weight(self._shape(x)[-1]), self._peer(x)
    axis, kind = self._axis(x), self._random.randrange(4)
    return [
      lambda h: tf.tanh(h * weight + other),
      lambda h: tf.sin(h) * weight - tf.reduce_mean(h, axis, keepdims=True),
      lambda h: (
        tf.reshape(tf.cos(tf.reshape(h * weight, [-1])), tf.shape(h)) + other
      ),
      lambda h: h * weight / tf.cast(tf.shape(h)[0], F64) + other,
    ][kind]

  def grow_function(self, x):
    return tf.function(self._make_inner_fn(x), autograph=False)(x)

  def grow_cond(self, x):
    branches = self._make_inner_fn(x), self._make_inner_fn(x)
    source = self._random.choice([self._weight(1), self._ids, x])
    result = tf.cond(
      tf.reduce_sum(tf.cast(source, F64)) > 0.05,
      lambda: branches[0](x),
      (lambda: branches[1](x)) if self._flip(0.7) else lambda: tf.zeros_like(x),
    )
    result.set_shape(x.shape)
    return result

  def grow_loop(self, x):
    inner_fn = self._make_inner_fn(x)
    start = x if self._flip() else tf.zeros(tf.shape(x), F64)
    _, result = tf.while_loop(
      lambda i, _: i < 2,
      lambda i, h: (i + 1, inner_fn(h)),
      (0, start),
      (tf.TensorShape([]), tf.TensorShape([None] * len(self._shape(x)))),
    )
    result.set_shape(x.shape)
    return result

  def grow_scan(self, x):
    if len(self._shape(x)) < 2:
      return None
    order = [1, 0, *range(2, len(self._shape(x)))]
    weight = self._weight(1)
    items = tf.transpose(x, order) if self._flip(0.8) else x
    return tf.transpose(
      tf.scan(lambda h, item: tf.tanh(h * weight + item), items), order
    )

  def _make_loss(self, x):
    mask = tf.cast(self._peer(x) > 0.01, F64)
    squares = tf.square(x - 0.3)
    return self._random.choice(
      [
        lambda: tf.reduce_mean(squares),
        lambda: tf.reduce_mean(squares),
        lambda: tf.reduce_sum(squares),
        lambda: tf.reduce_sum(squares * mask) / (tf.reduce_sum(mask) + 1),
        lambda: tf.reduce_sum(tf.boolean_mask(squares, mask > 0)),
        lambda: tf.sqrt(tf.reduce_mean(squares) + 1),
        lambda: tf.reduce_logsumexp(squares),
        lambda: tf.math.reduce_variance(x),
        lambda: tf.cast(
          tf.losses.mean_squared_error(
            self._peer(x), x, mask, loss_collection=None
          ),
          F64,
        ),
      ]
    )()


def compare(seed):
  """Asserts that a random function gives the same results split and whole.

  The results are the loss and its gradients. For one seed in three they are
  also all other float tensors, so that each one that was proved is checked by
  itself.

  Returns:
    Counts of the passes and of the tensors that were computed in micro-batches.
  """
  chooser = random.Random(seed)
  size, micro_size = chooser.choice([(4, 3), (6, 2), (6, 4), (5, 2), (3, 1)])
  arrays = _make_arrays(seed, chooser, size)
  is_static, uses_v2, uses_tape = (chooser.random() < 0.5 for _ in range(3))
  known_shapes, weights = [], []

  def compute(*inputs):
    graph = tf.get_default_graph()
    start = len(graph.get_operations())
    if uses_tape and uses_v2:
      with tf.GradientTape() as tape:
        loss = _Builder(seed, weights, known_shapes).build(*inputs)
      gradients = tape.gradient(loss, weights)
    else:
      loss = _Builder(seed, weights, known_shapes).build(*inputs)
      gradients = tf.gradients(loss, weights, gate_gradients=uses_tape)
    results = [
      loss,
      *(tf.convert_to_tensor(x) for x in gradients if x is not None),
    ]
    if seed % 3 == 0 and uses_v2:
      outputs = [x for op in graph.get_operations()[start:] for x in op.outputs]
      results += [tf.identity(x) for x in outputs if _is_comparable(x)]
    return results

  with training_testlib.graph(True, uses_v2):
    _Builder(seed, weights, known_shapes).build(*map(tf.constant, arrays))
    got, want, plan = splitting_testlib.run_both_ways(
      compute, arrays, micro_size, is_static
    )
  # `tf.losses` computes in float32.
  has_float32 = any(x.dtype == tf.float32 for x in plan.flow.producers)
  tolerance = 1e-5 if has_float32 else 1e-9
  np.testing.assert_equal(len(got), len(want))
  for pair in zip(got, want):
    np.testing.assert_equal(*map(np.shape, pair))
    np.testing.assert_allclose(
      *pair, tolerance, tolerance, err_msg=f"seed {seed}"
    )
  loops = [loop for stage in plan.stages for loop in stage.loops]
  return collections.Counter(
    {
      f"{splitting_testlib.count_passes(plan)} passes": 1,
      "graphs": 1,
      "tensors from loops": sum(len(x.results) for x in loops),
    }
  )


def compare_in_window(seed):
  """Asserts that a window is exact if it takes a random function unwarned.

  With a static size, two ways to deal the same examples out must agree.

  Returns:
    A count of the outcome.
  """
  chooser = random.Random(seed)
  size = chooser.choice([4, 6])
  arrays = _make_arrays(seed, chooser, size)
  is_static, uses_v2 = (chooser.random() < 0.5 for _ in range(2))
  first, second = np.arange(size // 2), np.arange(size // 2, size)
  cuts = [[np.arange(size)], np.split(np.arange(size), [size - 1])]
  if is_static:
    cuts = [
      [np.r_[first, second], np.r_[second[::-1], first[::-1]]],
      [np.r_[first, first], np.r_[second, second]],
    ]
  known_shapes, weights = [], []
  with training_testlib.graph(True, uses_v2):
    _Builder(seed, weights, known_shapes).build(*map(tf.constant, arrays))
    inputs = tuple(
      tf.placeholder(x.dtype, [size if is_static else None, *x.shape[1:]])
      for x in arrays
    )
    loss = _Builder(seed, weights, known_shapes).build(*inputs)
    pairs = zip(tf.gradients(loss, weights), weights)
    pairs = [(tf.convert_to_tensor(g), v) for g, v in pairs if g is not None]
    with training_testlib.warnings() as warnings:
      try:
        weight = window_testlib.make_weigher(2)(pairs)
      except ValueError:
        return collections.Counter(["refused"])
    if warnings or not pairs:
      return collections.Counter(["warned"])
    fetches = [gradient for gradient, _ in pairs], weight
    with window_testlib.start() as session:
      try:
        runs = [
          [
            session.run(fetches, dict(zip(inputs, (x[i] for x in arrays))))
            for i in cut
          ]
          for cut in cuts
        ]
      except tf.errors.InvalidArgumentError:
        return collections.Counter(["takes one size only"])
  if any(np.isnan(weight) for run in runs for _, weight in run):
    return collections.Counter(["refused in a run"])
  for pair in zip(*map(window_testlib.average, runs)):
    np.testing.assert_allclose(*pair, 1e-5, 1e-5, err_msg=f"seed {seed}")
  return collections.Counter(["exact"])


def _make_arrays(seed, chooser, size):
  numbers = np.random.RandomState(seed)
  length, width = chooser.choice([2, 3, 4, 6]), chooser.choice([1, 2, 3, 4, 6])
  return [
    *numbers.randn(2, size, length, width),
    numbers.randint(4, size=[size, length], dtype=np.int32),
  ]


def _is_comparable(tensor):
  """Whether a split computation has a tensor in the form that the trace has."""
  op = tensor.op
  # The sum in a broadcast's gradient is given its axes back.
  is_reshaped = (
    op.type == "Sum" and op.inputs[1].op.type == "BroadcastGradientArgs"
  )
  return tensor.dtype == F64 and not is_reshaped


def main(argv):
  """Compares the seeds in `range(argv[1], argv[2])`, and prints counts."""
  seeds = range(*map(int, argv[1:]))
  for function in compare, compare_in_window:
    print(dict(sum(map(function, seeds), collections.Counter())))


if __name__ == "__main__":
  tf.app.run(main)
