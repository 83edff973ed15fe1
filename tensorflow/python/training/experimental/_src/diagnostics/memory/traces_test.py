"""Peaks of traces that are written by hand, and the rows that explain them."""

import os
from unittest import mock

import tensorflow.compat.v1 as tf

from . import malloc, name_tree, report

CPU, GPU = (f"/job:a/replica:0/task:0/device:{x}:0" for x in ("CPU", "GPU"))


def trace(*nodes):
  """From (device, op, allocator, [(microsecond, bytes), ...]) tuples."""
  metadata = tf.RunMetadata()
  for device, name, allocator, records in nodes:
    stats = metadata.step_stats.dev_stats.add(device=device)
    memory = stats.node_stats.add(node_name=name).memory.add()
    memory.allocator_name = allocator
    for time, size in records:
      memory.allocation_records.add(alloc_micros=time, alloc_bytes=size)
  return metadata


def read(*nodes):
  return report.of(trace(*nodes), None)


class TracesTest(tf.test.TestCase):
  def test_the_peak_is_what_is_held_at_once(self):
    found = read(
      (CPU, "a", "cpu", [(1, 100), (5, -100)]),
      (CPU, "b", "cpu", [(3, 20), (9, -20)]),
      (CPU, "c", "cpu", [(7, 90), (8, -90)]),
    )
    self.assertEqual(found.peak_bytes, {CPU: 120})
    self.assertEqual(found.largest, {CPU: [("a", 100), ("b", 20)]})

  def test_within_a_microsecond_releases_come_first(self):
    found = read(
      (CPU, "b", "cpu", [(2, 70), (2, -70)]),
      (CPU, "a", "cpu", [(1, 50), (2, -50)]),
    )
    self.assertEqual(found.peak_bytes, {CPU: 70})

  def test_a_release_never_overtakes_its_own_allocation(self):
    found = read((CPU, "a", "cpu", [(3, 7), (3, -7)]))
    self.assertEqual(found.peak_bytes, {CPU: 7})

  def test_a_gpus_ops_use_the_hosts_memory_too(self):
    found = read(
      (GPU, "a", "GPU_0_bfc", [(1, 64)]), (GPU, "a", "gpu_host_bfc", [(1, 4)])
    )
    self.assertEqual(found.peak_bytes, {GPU: 64, CPU: 4})

  def test_xla_is_noticed(self):
    found = trace((CPU, "a", "cpu", []))
    self.assertTrue(report.of(found, None).complete)
    found.step_stats.dev_stats[0].node_stats[0].timeline_label = "a = _XlaRun()"
    self.assertFalse(report.of(found, None).complete)


class NameTreeTest(tf.test.TestCase):
  def test_layers_and_passes_count_together(self):
    sizes = [("head/MatMul", 30)]
    for i in range(12):
      sizes += [
        (f"net/layer_{i}/attention/Softmax", 4),
        (f"gradients_1/net/layer_{i}/attention/Softmax_grad", 2),
        (f"recompute/net/layer_{i}/dense/Tanh", 3),
      ]
    self.assertEqual(
      name_tree.rows(sizes),
      [
        ("net/layer_*/attention/Softmax", 72),
        ("net/layer_*/dense/Tanh", 36),
        ("head/MatMul", 30),
      ],
    )

  def test_a_scope_of_many_small_ops_stays_whole(self):
    sizes = [("net/" + "x" * n, 1) for n in range(1, 101)] + [("head", 20)]
    self.assertEqual(name_tree.rows(sizes), [("net", 100), ("head", 20)])


class MallocTest(tf.test.TestCase):
  def thresholds(self, libc="glibc", **environment):
    """The mmap thresholds that are set around a traced run."""
    with mock.patch.dict(os.environ, environment, clear=True):
      with mock.patch("platform.libc_ver", return_value=(libc, "")):
        with mock.patch("ctypes.CDLL") as library:
          malloc.map_large_blocks()
          malloc.keep_large_blocks()
    calls = [call[0] for call in library().mallopt.call_args_list]
    return [value for option, value in calls if option == -3]

  def test_the_threshold_falls_for_the_run(self):
    self.assertEqual(self.thresholds(), [2**17, 2**25])

  def test_the_users_choice_and_other_libraries_are_left_alone(self):
    self.assertEmpty(self.thresholds(MALLOC_MMAP_THRESHOLD_="4096"))
    tunable = "glibc.malloc.mmap_threshold=4096"
    self.assertEmpty(self.thresholds(GLIBC_TUNABLES=tunable))
    self.assertEmpty(self.thresholds(libc=""))


if __name__ == "__main__":
  tf.test.main()
