"""Lists the output of an op that worked in place as a buffer of its own.

An op takes over its input's memory only if no other op still holds that input.
So what it did in the traced run, it may not do in the next.
"""

import re
from typing import Dict, List, Sequence

from . import traces

# Each output is the buffer of the first input.
VIEWS = re.compile(
  r"(Ref)?(Bitcast|EnsureShape|Enter|Exit|ExpandDims|Identity|Inplace.*|Merge"
  r"|NextIteration|PlaceholderWithDefault|PreventGradient|Reshape|Squeeze"
  r"|StopGradient|Switch)"
)
# If an output of these lies in an input, they have not written to it.
_SHARING = re.compile(
  r"BroadcastTo|Cast|IdentityN|Pack|Slice|SplitV?|StridedSlice|Sum|Tile|Unpack"
  r"|_Arg|_Recv|_Retval|(Stateless)?(If|While|Case)|(Stack|Tensor(Array|List)).*"
)


def listed_apart(traced: traces.Timeline) -> traces.Timeline:
  """`traced`, with each buffer cut at the steps that overwrote it."""
  found: List[traces.Buffer] = []
  last: Dict[traces.Buffer, traces.Buffer] = {}
  for buffer in traced.found:
    found += _contents(buffer) if buffer.is_new else [buffer]
    last[buffer] = found[-1]
  found.sort(key=lambda buffer: buffer.maker.end)
  by_name = {name: x and last[x] for name, x in traced.by_name.items()}
  return traces.Timeline(found, by_name, traced.steps)


def _contents(buffer: traces.Buffer) -> List[traces.Buffer]:
  """`buffer` until it is first overwritten, and one more for each new value."""
  end, adopted = buffer.end, buffer.adopted
  readers, buffer.readers = list(dict.fromkeys(buffer.readers)), []
  parts = [buffer]
  for i, step in enumerate(readers):
    old = parts[-1]
    old.readers.append(step)
    if buffer in step.outputs and _overwrites(step, readers[i + 1 :]):
      new = traces.Buffer(step, buffer.device, buffer.size, step.end)
      new.reuses = old
      new.end, new.adopted = max(end, step.end), adopted
      old.end = step.end
      parts.append(new)
  return parts


def _overwrites(step: traces.Step, later: Sequence[traces.Step]) -> bool:
  """Whether it may write, and no `later` reader takes the value before it."""
  if VIEWS.fullmatch(step.type) or _SHARING.fullmatch(step.type):
    return False
  after = {step}
  for reader in later:
    if not after.isdisjoint(reader.parents):
      after.add(reader)
    elif not VIEWS.fullmatch(reader.type):
      return False
  return True
