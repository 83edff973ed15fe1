"""The worst order of small graphs, against a search of every state."""

import itertools
import random

import tensorflow.compat.v1 as tf

from . import antichain, categories, peak_demand, schedules, traces

CPU, GPU = (f"/job:a/replica:0/task:0/device:{x}:0" for x in ("CPU", "GPU"))


class Graph:
  """Steps that each make one buffer, in the order of their creation."""

  def __init__(self):
    self.buffers = []

  def add(self, size, *inputs, kind="Op", after=(), device=CPU, reuses=None):
    time = 10.0 * len(self.buffers)
    parents = [buffer.maker for buffer in (*inputs, *after)]
    step = traces.Step(
      f"op_{len(self.buffers)}", kind, time + 1, inputs, parents
    )
    made = traces.Buffer(step, device, size, time)
    made.end, made.reuses = step.end, reuses
    for buffer in inputs:
      buffer.readers.append(step)
      buffer.end = step.end
    self.buffers.append(made)
    return made

  def worst(self):
    return sum(buffer.size for buffer in schedules.Orders(self.buffers).worst())


def highest_of_all_states(buffers):
  """Each step is waiting (0), running (1) or finished (2)."""
  steps, most = [buffer.maker for buffer in buffers], 0
  for each in itertools.product(range(3), repeat=len(steps)):
    state = dict(zip(steps, each))
    if all(state[x] == 2 for s in steps if state[s] for x in s.parents):
      held = [
        b.size
        for b in buffers
        if state[b.maker] and any(state[x] < 2 for x in (b.maker, *b.readers))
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


class OrdersTest(tf.test.TestCase):
  def test_no_state_of_a_random_graph_holds_more(self):
    for seed in range(40):
      generator, graph = random.Random(seed), Graph()
      for count in range(7):
        inputs = generator.sample(graph.buffers, min(count, seed % 2 + 1))
        graph.add(generator.randint(1, 99), *inputs)
      highest = highest_of_all_states(graph.buffers)
      self.assertGreaterEqual(graph.worst(), highest)
      events = schedules.Orders(graph.buffers).random_events(seed)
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
      events = schedules.Orders(graph.buffers).worst_events()
      self.assertEqual(peak_of(events), highest)

  def test_a_late_reader_keeps_an_op_from_working_in_place(self):
    for is_awaited, expected in (True, 101), (False, 201):
      graph = Graph()
      x = graph.add(100)
      loss = graph.add(1, x)
      graph.add(100, x, after=[loss] * is_awaited, reuses=x)
      self.assertEqual(graph.worst(), expected)
      events = schedules.Orders(graph.buffers).worst_events()
      self.assertEqual(peak_of(events), expected)

  def test_the_turns_of_a_loop_do_not_overlap(self):
    graph = Graph()
    counter = graph.add(0, kind="Enter")
    for _ in range(3):
      merge = graph.add(0, counter, kind="Merge")
      graph.add(1, graph.add(100, after=[merge]))
      counter = graph.add(0, merge, kind="NextIteration")
    self.assertEqual(graph.worst(), 101)

  def test_a_reader_that_no_turn_waits_for_may_fall_behind(self):
    for turns_at_once, is_awaited, expected in [
      (1, False, 100),
      (4, True, 100),
      (4, False, 500),
    ]:
      graph = Graph()
      carried = graph.add(0, kind="Enter")
      carried.maker.loops = (turns_at_once,)
      for _ in range(9):
        merge = graph.add(0, carried, kind="Merge")
        made = graph.add(100, after=[merge])
        reader = graph.add(0, made)
        last = reader if is_awaited else made
        carried = graph.add(0, after=[last], kind="NextIteration")
        for name, buffer in zip("abcd", (merge, made, reader, carried)):
          buffer.maker.name = name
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
      found = tuple(antichain.heaviest(weights, before))
      self.assertEqual(totals[found], max(totals.values()))


class BudgetedDevicesTest(tf.test.TestCase):
  def need(self, graph, device, variable_bytes):
    step = traces.Step("w", "VarHandleOp", 0)
    variable = traces.Buffer(step, device, variable_bytes)
    return peak_demand.Needs([variable, *graph.buffers]).in_any_order().total

  def test_an_idle_accelerator_does_not_hide_the_host(self):
    graph = Graph()
    graph.add(100)
    graph.add(1, kind=categories.FORESEEN, device=GPU)
    self.assertEqual(self.need(graph, CPU, 1000), 1100)
    self.assertEqual(self.need(graph, GPU, 10), 100)

  def test_beside_a_working_one_the_host_counts_without_its_variables(self):
    graph = Graph()
    graph.add(50, device=GPU)
    self.assertEqual(self.need(graph, CPU, 1000), 50)
    graph.add(100)
    self.assertEqual(self.need(graph, CPU, 1000), 100)


if __name__ == "__main__":
  tf.test.main()
