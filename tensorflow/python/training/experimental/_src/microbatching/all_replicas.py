"""Traces the calls of all local replicas together, as one function.

Replicas meet in an all-reduce or an `all_gather`, which they can do only if
they are traced into one graph. So each replica hands its call to the main
thread, which runs them all again, inside the trace.
"""

from typing import Any, Callable, List

from ..compat import tf_compat, tf_tracing
from ..compat.type_aliases import Tensor
from . import splitting, tracing


class _Call:
  """One replica's function, its part of the batch, and its result."""

  def __init__(
    self, fn: Callable[[List[Tensor]], Any], shard: tracing.Shard
  ) -> None:
    self.shard = shard
    self.inputs = shard.tensors
    self.result: Any = None
    self._fn = fn

  def run(self) -> None:
    self.result = self._fn(self.inputs)


def split(
  fn: Callable[[List[Tensor]], Any],
  shard: tracing.Shard,
  options: splitting.Options,
  only_if_needed: bool = False,
) -> Any:
  """Returns what `fn(shard.tensors)` would, computed in micro-batches.

  Args:
    fn: This replica's function.
    shard: This replica's part of the batch.
    options: How to split. Those of the first replica hold for all.
    only_if_needed: Whether to simply call `fn` if every replica's part is known
      to fit in one micro-batch.
  """

  def split_calls(calls: List[_Call], run_all: Callable[[], object]) -> None:
    shards = [call.shard for call in calls]
    if only_if_needed and splitting.needs_no_split(shards, options.micro_size):
      run_all()
      return

    def run_traced(inputs: List[List[Tensor]]) -> List[object]:
      for call, tensors in zip(calls, inputs):
        call.inputs = tensors
      run_all()
      return [call.result for call in calls]

    for call, result in zip(calls, splitting.run(run_traced, shards, options)):
      call.result = result

  @tf_tracing.skip_autograph
  def split_all(strategy: Any, calls: Any) -> None:
    run = tf_tracing.skip_autograph(lambda call: call.run())
    split_calls(
      list(strategy.experimental_local_results(calls)),
      lambda: strategy.extended.call_for_each_replica(run, (calls,)),
    )

  own_call = _Call(fn, shard)
  if tf_tracing.can_meet_other_replicas():
    tf_compat.distribute.get_replica_context().merge_call(
      split_all, (own_call,)
    )
  else:
    split_calls([own_call], own_call.run)
  return own_call.result
