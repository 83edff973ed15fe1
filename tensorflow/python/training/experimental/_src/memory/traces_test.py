"""Peaks of traces that are written by hand."""

import tensorflow.compat.v1 as tf

from . import traces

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


class TracesTest(tf.test.TestCase):
  def test_the_peak_is_what_is_held_at_once(self):
    found = trace(
      (CPU, "a", "cpu", [(1, 100), (5, -100)]),
      (CPU, "b", "cpu", [(3, 20), (9, -20)]),
      (CPU, "c", "cpu", [(7, 90), (8, -90)]),
    )
    self.assertEqual(traces.peaks(found), {CPU: 120})
    self.assertEqual(
      traces.events_up_to_peak(found), {CPU: [("a", 100), ("b", 20)]}
    )

  def test_within_a_microsecond_releases_come_first(self):
    found = trace(
      (CPU, "b", "cpu", [(2, 70), (2, -70)]),
      (CPU, "a", "cpu", [(1, 50), (2, -50)]),
    )
    self.assertEqual(traces.peaks(found), {CPU: 70})

  def test_a_release_never_overtakes_its_own_allocation(self):
    found = trace((CPU, "a", "cpu", [(3, 7), (3, -7)]))
    self.assertEqual(traces.peaks(found), {CPU: 7})

  def test_a_gpus_ops_use_the_hosts_memory_too(self):
    found = trace(
      (GPU, "a", "GPU_0_bfc", [(1, 64)]), (GPU, "a", "gpu_host_bfc", [(1, 4)])
    )
    self.assertEqual(traces.peaks(found), {GPU: 64, CPU: 4})

  def test_xla_is_noticed(self):
    found = trace((CPU, "a", "cpu", []))
    self.assertFalse(traces.ran_xla(found))
    found.step_stats.dev_stats[0].node_stats[0].timeline_label = "a = _XlaRun()"
    self.assertTrue(traces.ran_xla(found))


if __name__ == "__main__":
  tf.test.main()
