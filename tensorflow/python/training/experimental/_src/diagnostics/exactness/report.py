"""What `check_accumulation` returns."""

from typing import Dict, Optional, Sequence

_VERDICTS = {True: "Exact", False: "Not exact", None: "Undecided"}
_MOST_SHOWN = 3


class Report:
  """Print it for the verdict, the cause and the remedy.

  It is true only if `exact` is.

  Attributes:
    exact: True, False, or None if the check cannot tell.
    errors: By variable name, the norm of the accumulated gradient's error over
      that of the whole batch's gradient.
    causes: The names of the ops at fault, or that leave it undecided.
  """

  def __init__(
    self,
    exact: Optional[bool],
    errors: Dict[str, float],
    finding: str = "",
    remedy: str = "",
    causes: Sequence[str] = (),
  ) -> None:
    self.exact = exact
    self.errors = errors
    self.causes = list(causes)
    self._finding = finding
    self._remedy = remedy

  def __bool__(self) -> bool:
    return self.exact is True

  def __repr__(self) -> str:
    lines = [f"{_VERDICTS[self.exact]}: {self._finding}"]
    if self.exact is not None:
      name = max(self.errors, key=self.errors.__getitem__)
      error = self.errors[name]
      shown = f"{error:.0%}" if error >= 0.01 else f"{error:.0e}"
      lines.append(f"Largest error: {shown}, in the gradient of {name}.")
    if self.causes:
      more = len(self.causes) - _MOST_SHOWN
      listed = ", ".join(self.causes[:_MOST_SHOWN])
      lines.append(
        f"Cause: {listed}" + (f" and {more} more." if more > 0 else ".")
      )
    if self._remedy:
      lines.append(f"Remedy: {self._remedy}")
    return "\n".join(lines)
