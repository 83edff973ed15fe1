"""The restore policy and its readers, on windows that are made by hand."""

from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from ..distribute import replicas
from ..testing import training_testlib as lib
from . import by_object, format_1, keras_files, restoring, window_variables

UNIT = format_1.UNWEIGHTED_UNIT


def make_window(weights, is_saved=True, weighting_modes=()):
  """Returns the variables of a window that has a sum for each of `weights`."""
  variables = window_variables.WindowVariables(
    "Window", replicas.Replicas([""]), is_saved, set(weighting_modes)
  )
  for weight in weights:
    variables.create_per_replica(
      weight, "sum", lambda: tf.zeros([]), [], None, "", weight.name[:-2]
    )
  variables.create_scalar("weight", tf.float64, "")
  for name in "begun", "micro_step", "consecutive_skips":
    variables.create_scalar(name, tf.int64, "")
  for name in "updates", "skipped_updates":
    variables.create_lasting_counter(name, "")
  variables.open_window.build_restore_ops()
  return variables


def make_weight(name):
  return tf.Variable(0.0, name=name, use_resource=True)


class TestCase(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.warning = self.enter(mock.patch.object(restoring, "logging")).warning


class PolicyTest(TestCase):
  @parameterized.parameters(
    # Whether this program's micro-batches are weighted, and the total weight of
    # three stored ones.
    ([], 7, True),
    ([], 3 * UNIT, True),
    ([True, False], 3 * UNIT, True),
    ([True], 7, True),
    ([True], 3, True),
    ([True], 3 * UNIT, False),
    ([False], 3 * UNIT, True),
    ([False], 3, True),
    ([False], 7, False),
  )
  def test_the_weighting_must_match(self, weighting_modes, total_weight, want):
    self.enter(lib.graph())
    window = restoring.OpenWindow(True, set(weighting_modes))
    self.assertEqual(window.can_restore(True, 3, total_weight), want)

  def test_an_incomplete_or_unsaved_window_is_never_restored(self):
    self.enter(lib.graph())
    self.assertFalse(restoring.OpenWindow(True, set()).can_restore(False, 3, 3))
    self.assertFalse(restoring.OpenWindow(False, set()).can_restore(True, 3, 3))

  def test_a_saved_window_is_one_optional_group(self):
    graph = self.enter(lib.graph())
    weights = [make_weight("w")]
    saved = make_window(weights).open_window
    make_window(weights, is_saved=False)
    groups = restoring.optional_groups(graph)
    # Each window has two lasting counters, which may be absent one by one.
    self.assertEqual([len(group) for group in groups], [1, 1, 1, 1, 5])
    self.assertIs(groups[-1], saved.variables)


class SaverPolicyTest(TestCase):
  """`keep_or_drop`, on a window in which every variable is 2."""

  def start(self, is_saved=True):
    self.enter(lib.graph())
    self.window = make_window([make_weight("w")], is_saved).open_window
    self.session = self.enter(lib.start())
    for variable in self.window.variables:
      variable.load(2, self.session)

  def is_kept(self, path, *patterns):
    """Whether the window outlasts a restore of the variables that match."""
    names = {v.name for x in patterns for v in tf.global_variables(x)}
    self.window.keep_or_drop(self.session, path, names)
    values = set(self.session.run(self.window.variables))
    self.assertIn(values, [{0}, {2}])
    return values == {2}

  @parameterized.parameters(
    (["w:", "Window/"], True),
    (["Window/"], True),
    (["Window/updates"], True),
    ([], True),
    (["w:", "Window/w/sum"], False),
    (["Window/micro_step"], False),
    (["w:"], False),
  )
  def test_what_was_restored_decides(self, patterns, want):
    self.start()
    self.assertEqual(self.is_kept("file", *patterns), want)
    self.assertEqual(self.warning.called, patterns == ["w:"])

  def test_an_unsaved_window_is_dropped_by_any_restore(self):
    self.start(is_saved=False)
    self.assertFalse(self.is_kept("file"))

  def test_the_weights_of_the_recorded_file_keep_the_window(self):
    self.start()
    self.window.record_weights_file(self.session, "file")
    self.assertTrue(self.is_kept("file", "w:"))
    self.assertFalse(self.is_kept("another file", "w:"))

  def test_training_makes_the_record_stale(self):
    self.start()
    self.window.record_weights_file(self.session, "file")
    self.window.scalars["updates"].load(1, self.session)
    self.assertFalse(self.is_kept("file", "w:"))

  def test_a_window_restored_alone_accepts_the_weights_that_follow(self):
    self.start()
    self.assertTrue(self.is_kept("window's file", "Window/"))
    self.assertTrue(self.is_kept("weights' file", "w:"))


class ByObjectTest(TestCase):
  @parameterized.parameters(
    (*case, restore_first)
    # The checkpoint has sums for "a" and "b", and all its values are 2.
    for case in [
      ("ab", {"weighting_modes": [True]}, 2),
      ("a", {}, 2),
      ("ac", {}, 0),
      ("ab", {"is_saved": False}, 0),
    ]
    for restore_first in (False, True)
  )
  def test_whole_or_dropped(self, summed, options, want, restore_first):
    def make_checkpoint():
      weights = {name: make_weight(name) for name in "abc"}
      return tf.train.Checkpoint(owner=by_object.WindowTrackable(), **weights)

    def add_window(checkpoint, names, value, **options):
      weights = [getattr(checkpoint, name) for name in names]
      variables = make_window(weights, **options)
      for variable in variables.all_variables:
        variable.assign(value)
      by_object.track_window(checkpoint.owner, variables)
      return variables.open_window

    self.enter(context.eager_mode())
    first, second = make_checkpoint(), make_checkpoint()
    add_window(first, "ab", 2)
    path = first.save(self.path())
    if restore_first:
      second.restore(path).expect_partial()
      counters = by_object.pending_counters(second.owner)
      self.assertEqual(counters, dict.fromkeys(format_1.PROGRESS_COUNTERS, 2))
    window = add_window(second, summed, 9, **options)
    if not restore_first:
      second.restore(path).expect_partial()
    self.assertEqual({float(v.numpy()) for v in window.variables}, {want})
    self.assertEqual(window.scalars["updates"].numpy(), 2)
    self.assertEqual(self.warning.called, want == 0)


class KerasFilesTest(TestCase):
  ARRAYS = {
    "window_updates": 5,
    "window_skipped_updates": 1,
    "window_consecutive_skips": 1,
    "window_begun": 2,
    "window_micro_step": 2,
    "window_weight": np.float64(7),
    "sum_3": np.float32(4),
  }

  def setUp(self):
    super().setUp()
    self.enter(context.eager_mode())
    self.weight = make_weight("w")
    self.sums = mock.Mock()

  def restore(self, index=3, **options):
    """Restores `ARRAYS` into a new window, and returns what that one saves."""
    window = make_window([self.weight], **options).open_window
    pending = keras_files.PendingWindow({"0": 0.1, **self.ARRAYS})
    pending.restore(
      window, {index: self.weight}, self.sums.clear, self.sums.fill
    )
    self.assertEmpty(pending.arrays)
    self.sums.clear.assert_called_once()
    return keras_files.save_window(
      window, [index], lambda: self.sums.fill.call_args[0]
    )

  def test_a_window_is_saved_as_it_was_loaded(self):
    self.assertEqual(self.restore(weighting_modes=[True]), self.ARRAYS)
    self.warning.assert_not_called()

  @parameterized.parameters({"weighting_modes": [False]}, {"is_saved": False})
  def test_a_dropped_window_leaves_the_lasting_counters(self, **options):
    self.assertEqual(self.restore(**options), dict([*self.ARRAYS.items()][:3]))
    self.sums.fill.assert_not_called()
    self.warning.assert_called_once()

  def test_sums_for_other_variables_are_refused(self):
    with self.assertRaisesRegex(ValueError, "other trainable variables"):
      self.restore(index=2)
    self.sums.clear.assert_not_called()


class Format1Test(lib.TestCase):
  def test_the_graph_detects_and_removes_the_offset(self):
    self.enter(context.eager_mode())
    weights = tf.constant([3 * UNIT, 3, 7], tf.float64)
    self.assertAllEqual(
      format_1.has_unweighted_offset(weights, 3), [True, False, False]
    )
    for require_unweighted, last in (False, 7), (True, np.nan):
      self.assertAllEqual(
        format_1.remove_offset(weights, 3, require_unweighted, is_read=False),
        [3, 3, last],
      )

  @parameterized.parameters(
    (["beta1_power"], ["cond_1/beta1_power"], True),
    (["a/cond/beta2_power"], ["a/beta2_power"], True),
    (
      ["beta1_power", "beta1_power_1"],
      ["cond_9/beta1_power", "cond_10/beta1_power"],
      True,
    ),
    (["beta1_power"], ["beta1_power_1"], False),
    (["a/beta1_power"], ["b/cond/beta1_power"], False),
    (["beta1_power"], ["cond/beta1_power", "cond_1/beta1_power"], False),
    (
      ["beta1_power", "beta1_power_1"],
      ["cond/beta1_power", "beta1_power"],
      False,
    ),
  )
  def test_adam_powers_are_paired_if_unambiguous(self, wanted, stored, paired):
    self.assertEqual(
      format_1.find_renamed_adam_powers(wanted, stored[::-1]),
      dict(zip(wanted, stored)) if paired else {},
    )


if __name__ == "__main__":
  tf.test.main()
