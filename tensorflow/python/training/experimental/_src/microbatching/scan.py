"""The one loop that works through a batch in parts, inside the graph.

It is like `jax.lax.scan`, except that the caller does not handle the carry. The
body only computes the terms of one part, such as a micro-batch's gradients. An
accumulator for each term says how the parts are combined; see `accumulators`.
"""

from typing import Any, Callable, List, Union

from tensorflow.python.util import nest

from ..compat.type_aliases import Tensor
from ..graph import control_flow


def scan(
  count: Union[int, Tensor],
  body: Callable[[Tensor], object],
  accumulators: object,
) -> Any:
  """Runs `body(index)` for each index below `count`, and combines the results.

  Iterations do not overlap, so only one of them holds memory at a time.

  Args:
    count: The number of iterations.
    body: Maps the index to a nest like `accumulators`, which holds the term for
      each accumulator in that accumulator's place.
    accumulators: A nest of `accumulators.Accumulator`.

  Returns:
    A nest like `accumulators`, with the final result of each accumulator.
  """
  flat_accumulators = nest.flatten(accumulators)

  def update(index: Tensor, carries: List[object]) -> List[object]:
    terms = nest.flatten_up_to(accumulators, body(index), check_types=False)
    return [
      accumulator.update(carry, term, index)
      for accumulator, carry, term in zip(flat_accumulators, carries, terms)
    ]

  def select_awaited(carries: List[object]) -> List[object]:
    return [x for x, a in zip(carries, flat_accumulators) if not a.is_optional]

  carries = [accumulator.init() for accumulator in flat_accumulators]
  carries = control_flow.fori_loop(count, update, carries, select_awaited)
  results = [
    accumulator.finalize(carry)
    for accumulator, carry in zip(flat_accumulators, carries)
  ]
  return nest.pack_sequence_as(accumulators, results)
