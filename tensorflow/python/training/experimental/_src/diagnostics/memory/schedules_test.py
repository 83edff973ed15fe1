"""The worst order of small graphs, and the model of the BFC allocator."""

import itertools
import random

import tensorflow.compat.v1 as tf

from . import antichain, bfc_model, schedules, search, timeline

CPU, GPU = (f"/job:a/replica:0/task:0/device:{x}:0" for x in ("CPU", "GPU"))
MIB = 2**20


class Graph:
  """Ops that each make one buffer, in the order of their creation."""

  def __init__(self):
    self.buffers = []

  def add(
    self, size, *inputs, kind="Op", after=(), device=CPU, overwrites=None
  ):
    time = 10.0 * len(self.buffers)
    parents = [buffer.producer for buffer in (*inputs, *after)]
    step = timeline.OpRun(
      f"op_{len(self.buffers)}", kind, time + 1, inputs, parents
    )
    made = timeline.Buffer(step, device, size, time)
    made.end, made.overwrites = step.end, overwrites
    for buffer in inputs:
      buffer.readers.append(step)
      buffer.end = step.end
    self.buffers.append(made)
    return made

  def worst(self):
    return sum(
      buffer.size for buffer in schedules.Schedules(self.buffers).worst_peak()
    )


def highest_of_all_states(buffers):
  """Each op is waiting (0), running (1) or finished (2)."""
  steps, most = [buffer.producer for buffer in buffers], 0
  for each in itertools.product(range(3), repeat=len(steps)):
    state = dict(zip(steps, each))
    if all(state[x] == 2 for s in steps if state[s] for x in s.parents):
      held = [
        b.size
        for b in buffers
        if state[b.producer]
        and any(state[x] < 2 for x in (b.producer, *b.readers))
      ]
      most = max(most, sum(held))
  return most


def peak_of(events):
  held, most = set(), 0
  for buffer, is_allocation, source in events:
    held -= {buffer, source}
    if is_allocation:
      held.add(buffer)
    most = max(most, sum(each.size for each in held))
  return most


class SchedulesTest(tf.test.TestCase):
  def test_no_state_of_a_random_graph_holds_more(self):
    for seed in range(40):
      generator, graph = random.Random(seed), Graph()
      for count in range(7):
        inputs = generator.sample(graph.buffers, min(count, seed % 2 + 1))
        graph.add(generator.randint(1, 99), *inputs)
      highest = highest_of_all_states(graph.buffers)
      self.assertGreaterEqual(graph.worst(), highest)
      events = schedules.Schedules(graph.buffers).random_events(seed)
      self.assertLessEqual(peak_of(events), highest)

  def test_it_is_reached_if_no_buffer_has_two_readers(self):
    for seed in range(40):
      generator, graph, unread = random.Random(seed), Graph(), []
      for _ in range(7):
        generator.shuffle(unread)
        count = generator.randrange(3)
        inputs, unread = unread[:count], unread[count:]
        after = generator.sample(graph.buffers, min(len(graph.buffers), 1))
        unread.append(graph.add(generator.randint(1, 99), *inputs, after=after))
      highest = highest_of_all_states(graph.buffers)
      self.assertEqual(graph.worst(), highest)
      events = schedules.Schedules(graph.buffers).worst_events()
      self.assertEqual(peak_of(events), highest)

  def test_a_late_reader_keeps_an_op_from_working_in_place(self):
    for is_awaited, expected in (True, 101), (False, 201):
      graph = Graph()
      x = graph.add(100)
      loss = graph.add(1, x)
      graph.add(100, x, after=[loss] if is_awaited else [], overwrites=x)
      self.assertEqual(graph.worst(), expected)
      events = schedules.Schedules(graph.buffers).worst_events()
      self.assertEqual(peak_of(events), expected)

  def test_the_iterations_of_a_loop_do_not_overlap(self):
    graph = Graph()
    counter = graph.add(0, kind="Enter")
    for _ in range(3):
      merge = graph.add(0, counter, kind="Merge")
      graph.add(1, graph.add(100, after=[merge]))
      counter = graph.add(0, merge, kind="NextIteration")
    self.assertEqual(graph.worst(), 101)

  def test_a_reader_that_no_iteration_waits_for_may_fall_behind(self):
    for parallel_iterations, is_awaited, expected in [
      (1, False, 100),
      (4, True, 100),
      (4, False, 500),
    ]:
      graph = Graph()
      carried = graph.add(0, kind="Enter")
      carried.producer.loops = (parallel_iterations,)
      for _ in range(9):
        merge = graph.add(0, carried, kind="Merge")
        made = graph.add(100, after=[merge])
        reader = graph.add(0, made)
        last = reader if is_awaited else made
        carried = graph.add(0, after=[last], kind="NextIteration")
        for name, buffer in zip("abcd", (merge, made, reader, carried)):
          buffer.producer.name = name
      self.assertEqual(graph.worst(), expected)

  def test_a_list_holds_its_elements_until_it_is_gathered(self):
    graph = Graph()
    element = graph.add(100)
    stored = graph.add(0, element, kind="TensorListSetItem")
    element.end = graph.add(100, stored, kind="TensorListStack").end
    self.assertEqual(graph.worst(), 200)

  def test_an_op_that_no_loop_waits_for_may_run_after_it(self):
    graph = Graph()
    x = graph.add(100)
    graph.add(0, x)
    back_edge = graph.add(0, after=[x], kind="NextIteration")
    graph.add(50, graph.add(0, back_edge, kind="Merge"))
    self.assertEqual(graph.worst(), 150)

  def test_a_loop_still_holds_its_input_when_its_result_is_read(self):
    graph = Graph()
    x = graph.add(100)
    back_edge = graph.add(
      0, graph.add(0, x, kind="Enter"), kind="NextIteration"
    )
    result = graph.add(0, graph.add(0, back_edge, kind="Merge"), kind="Exit")
    x.end = result.end
    graph.add(60, graph.add(50, result))
    self.assertEqual(graph.worst(), 150)

  def test_the_heaviest_antichain_of_a_random_order(self):
    for seed in range(100):
      generator, before = random.Random(seed), []
      for i in range(9):
        bits = 0
        for j in range(i):
          bits |= (1 << j | before[j]) * (generator.random() < 0.25)
        before.append(bits)
      weights = [generator.randrange(20) for _ in before]
      totals = {
        chosen: sum(weights[i] for i in chosen)
        for count in range(10)
        for chosen in itertools.combinations(range(9), count)
        if not any(before[i] >> j & 1 for i in chosen for j in chosen)
      }
      found = tuple(antichain.find_heaviest(weights, before))
      self.assertEqual(totals[found], max(totals.values()))


class BudgetedDevicesTest(tf.test.TestCase):
  def peak_bytes(self, graph, device, variable_bytes):
    step = timeline.OpRun("w", "VarHandleOp", 0)
    variable = timeline.Buffer(step, device, variable_bytes)
    buffers = [variable, *graph.buffers]
    by_device = search.make_schedules(buffers)
    return search.find_worst_peak(buffers, by_device).total_bytes

  def test_an_idle_accelerator_does_not_hide_the_host(self):
    graph = Graph()
    graph.add(100)
    graph.add(1, kind=timeline.ESTIMATED_UPDATE, device=GPU)
    self.assertEqual(self.peak_bytes(graph, CPU, 1000), 1100)
    self.assertEqual(self.peak_bytes(graph, GPU, 10), 100)

  def test_beside_a_working_one_the_host_counts_without_its_variables(self):
    graph = Graph()
    graph.add(50, device=GPU)
    self.assertEqual(self.peak_bytes(graph, CPU, 1000), 50)
    graph.add(100)
    self.assertEqual(self.peak_bytes(graph, CPU, 1000), 100)


def serves(limit, first_region, *script):
  """Sizes are in MiB. A negative one frees the oldest buffer of that size."""
  live, events = [], []
  for mib in script:
    if mib > 0:
      live.append(timeline.Buffer(timeline.OpRun("", "", 0), "", mib * MIB))
      events.append(timeline.AllocatorEvent(live[-1], True))
    else:
      freed = next(buffer for buffer in live if buffer.size == -mib * MIB)
      live.remove(freed)
      events.append(timeline.AllocatorEvent(freed, False))
  return bfc_model.Pool(limit * MIB, first_region * MIB).replay(events)


class PoolTest(tf.test.TestCase):
  def test_a_tensor_needs_one_chunk_and_free_neighbours_merge(self):
    self.assertFalse(serves(16, 16, 4, 3, 4, -4, 6))
    self.assertTrue(serves(16, 16, 4, 3, 4, -4, -3, 6))

  def test_a_chunk_under_twice_the_request_is_not_split(self):
    self.assertFalse(serves(16, 16, 9, 1))
    self.assertTrue(serves(16, 16, 8, 1))

  def test_regions_are_never_joined(self):
    self.assertFalse(serves(14, 2, 2, 4, 8, -2, -4, -8, 9))
    self.assertTrue(serves(14, 2, 9))

  def test_a_check_replays_the_buffers_at_their_present_sizes(self):
    graph = Graph()
    activation = graph.add(3 * MIB)
    graph.add(MIB, activation)
    weights = timeline.Buffer(timeline.OpRun("w", "VarHandleOp", 0), CPU, MIB)
    check = bfc_model.FragmentationCheck(16 * MIB)
    check.add_probe(schedules.Schedules([weights, *graph.buffers]))
    self.assertTrue(check.can_train())
    # That makes 16 MiB in all, but the first regions are too small for it.
    activation.size = 14 * MIB
    self.assertFalse(check.can_train())


if __name__ == "__main__":
  tf.test.main()
