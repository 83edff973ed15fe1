"""Checks tables of tiny functions against the rules of the analysis.

A table is a list of pairs: the op types that a function exercises, and the
function. The names of its parameters choose its arguments from `ACTIVATIONS`,
`DATA` and `WEIGHTS`, and "table" is a lookup table. All the functions are split
at once, since that is much faster.
"""

import inspect

import numpy as np
import tensorflow.compat.v1 as tf

from . import splitting_testlib

# The micro-batches have 3, 3 and 1 examples.
SIZE, MICRO_SIZE = 7, 3
_RANDOM = np.random.RandomState(0)


def _draw(*shape, dtype=np.float64):
  return _RANDOM.uniform(0.1, 0.9, shape).astype(dtype)


# Each of these is multiplied by a variable before a function gets it.
ACTIVATIONS = {
  "v": _draw(SIZE),
  "x": _draw(SIZE, 4),
  "y": _draw(SIZE, 4),
  "f": _draw(SIZE, 4, dtype=np.float32),
  "q": _draw(SIZE, SIZE),  # Its width equals the batch's size by chance.
  "s": _draw(SIZE, 3, 4),
  "m": _draw(SIZE, 3, 3) + 3 * np.eye(3),
  "image": _draw(SIZE, 4, 4, 3, dtype=np.float32),
  "volume": _draw(SIZE, 3, 3, 3, 2, dtype=np.float32),
}
DATA = {
  "ids": _RANDOM.randint(0, 3, [SIZE, 2]).astype(np.int32),
  "label": _RANDOM.randint(0, 3, [SIZE]).astype(np.int32),
  # It selects nothing from the second micro-batch.
  "keep": np.array([1, 0, 1, 0, 0, 0, 1], bool),
  "mask": _draw(SIZE, 3) > 0.4,
}
WEIGHTS = {
  "w": _draw(4, 4),
  "b": _draw(4),
  "gain": _draw(3, dtype=np.float32),
  "kernel": _draw(2, 2, 3, 2, dtype=np.float32),
  "cube": _draw(2, 2, 2, 2, 2, dtype=np.float32),
}
# These ops read no activation, so they need only occur in the trace.
_READ_NO_ACTIVATION = set(
  """
  BroadcastGradientArgs Const Fill OnesLike Range Rank ReadVariableOp Shape
  ShapeN Size Where ZerosLike
  """.split()
)
_IS_NEWEST = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 20)


def list_types(*tables):
  return {x for table in tables for types, _ in table for x in types.split()}


def _list_parameters(fn):
  parameters = inspect.signature(fn).parameters.values()
  return [x.name for x in parameters if x.default is x.empty]


def _apply(fn, inputs, variables):
  """Returns a function's outputs, and the gradients of a loss of them."""
  names = _list_parameters(fn)
  arguments = {**variables, **inputs}
  for name in set(names) & set(ACTIVATIONS):
    arguments[name] = inputs[name] * variables[name]
  outputs = tf.nest.flatten(fn(*[arguments[x] for x in names]))
  losses = [tf.sin(x) for x in outputs if x.dtype.is_floating]
  sources = [variables[x] for x in names if x in ACTIVATIONS or x in WEIGHTS]
  try:
    gradients = tf.gradients(losses, sources) if losses else []
  except LookupError:  # TensorFlow has no gradient for one of the ops.
    gradients = []
  return outputs + [tf.convert_to_tensor(x) for x in gradients if x is not None]


def _make_table():
  """Returns a lookup table that is filled along with the variables."""
  pairs = tf.lookup.KeyValueTensorInitializer([0, 1], [5, 6])
  table = tf.lookup.StaticHashTable(pairs, -1)
  with tf.control_dependencies([table.initializer]):
    tf.Variable(tf.identity(0), use_resource=True)
  return table


def run_table(table, is_static):
  """Returns the plan, and for each case its types, steps and two results."""
  # A case is left out if this TensorFlow lacks its first op.
  table = [
    (types.split(), fn)
    for types, fn in table
    if not types or hasattr(tf.raw_ops, types.split()[0])
  ]
  used = {name for _, fn in table for name in _list_parameters(fn)}
  arrays = {k: x for k, x in {**ACTIVATIONS, **DATA}.items() if k in used}
  values = {k: 1 - x[0] / 50 for k, x in ACTIVATIONS.items()}
  values.update(WEIGHTS)

  def apply_all(*tensors):
    results = []
    for i, (_, fn) in enumerate(table):
      with tf.name_scope(f"case{i}"):
        results.append(_apply(fn, dict(zip(arrays, tensors)), variables))
    return results

  with tf.Graph().as_default():
    variables = {
      name: tf.Variable(value, use_resource=True)
      for name, value in values.items()
      if name in used
    }
    if "table" in used:
      variables["table"] = _make_table()
    got, want, plan = splitting_testlib.run_both_ways(
      apply_all, list(arrays.values()), MICRO_SIZE, is_static
    )
  steps = [
    [x for x in plan.flow.proof.steps if f"case{i}/" in x.node.name]
    for i in range(len(table))
  ]
  return plan, list(zip([types for types, _ in table], steps, got, want))


def _list_looped_steps(plan):
  loops = [loop for stage in plan.stages for loop in stage.loops]
  return {x for loop in loops for x in loop.steps if x.batch}


class TestCase(tf.test.TestCase):
  def assertSplits(self, table, is_static, passes=1, is_random=False):
    """Asserts that the named ops run on micro-batches, to the same results."""
    plan, cases = run_table(table, is_static)
    self.assertEqual(splitting_testlib.list_stuck_ops(plan), [])
    looped = _list_looped_steps(plan)
    for i, (types, steps, got, want) in enumerate(cases):
      message = f"case {i}: {types}"
      self._assertSameResults(got, want, message, is_random)
      traced = {x.node.type for x in steps}
      # Older releases build some functions and gradients of other ops.
      expected = set(types) if _IS_NEWEST else set(types) & traced
      found = {
        x.node.type
        for x in steps
        if x in looped and (x.is_activation or is_random)
      }
      found |= traced & _READ_NO_ACTIVATION
      self.assertEmpty(expected - found, message)
    self.assertLessEqual(splitting_testlib.count_passes(plan), passes)

  def assertRunsWhole(self, table, is_static):
    """Asserts that the named ops are not proved, and give the same results."""
    plan, cases = run_table(table, is_static)
    looped = _list_looped_steps(plan)
    for i, (types, steps, got, want) in enumerate(cases):
      message = f"case {i}: {types}"
      self._assertSameResults(got, want, message)
      whole = {x.node.type for x in steps if x.failure and x not in looped}
      traced = {x.node.type for x in steps}
      expected = set(types) if _IS_NEWEST else set(types) & traced
      self.assertEmpty(expected - whole, message)

  def _assertSameResults(self, got, want, message, only_shapes=False):
    self.assertEqual(len(got), len(want), message)
    for a, b in zip(map(np.asarray, got), map(np.asarray, want)):
      self.assertEqual(a.shape, b.shape, message)
      if only_shapes:
        continue
      if a.dtype.kind in "fc":
        tolerance = 1e-4 if a.dtype in (np.float32, np.complex64) else 1e-9
        self.assertFalse(np.isnan(b).any(), message)
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=message)
      else:
        np.testing.assert_array_equal(a, b, message)
