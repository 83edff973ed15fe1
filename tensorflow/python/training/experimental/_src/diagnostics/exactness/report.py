"""The result of `check_accumulation`."""

from typing import Dict, Optional, Sequence

_VERDICTS = {True: "Exact", False: "Not exact", None: "Undecided"}
_MAX_CAUSES_SHOWN = 3


class Report:
  """Prints as the verdict, the cause and the remedy.

  A report counts as true only if `exact` is True.

  Attributes:
    exact: True, False, or None if the check cannot tell.
    errors: By variable name, the norm of the accumulated gradient's error,
      divided by the norm of the whole batch's gradient. It is the largest of
      several cuts, and is missing if the sample could not be run in parts.
    causes: The names of the ops that are at fault, or that leave the check
      undecided.
  """

  def __init__(
    self,
    exact: Optional[bool],
    errors: Dict[str, float],
    explanation: str = "",
    remedy: str = "",
    causes: Sequence[str] = (),
  ) -> None:
    self.exact = exact
    self.errors = errors
    self.causes = list(causes)
    self._explanation = explanation
    self._remedy = remedy

  def __bool__(self) -> bool:
    return self.exact is True

  def __repr__(self) -> str:
    lines = [f"{_VERDICTS[self.exact]}: {self._explanation}"]
    if self.errors:
      name = max(self.errors, key=self.errors.__getitem__)
      error = self.errors[name]
      error_text = f"{error:.0%}" if error >= 0.01 else f"{error:.0e}"
      lines.append(f"Largest error: {error_text}, in the gradient of {name}.")
    if self.causes:
      causes_text = ", ".join(self.causes[:_MAX_CAUSES_SHOWN])
      if len(self.causes) > _MAX_CAUSES_SHOWN:
        causes_text += f" and {len(self.causes) - _MAX_CAUSES_SHOWN} more"
      lines.append(f"Cause: {causes_text}.")
    if self._remedy:
      lines.append(f"Remedy: {self._remedy}")
    return "\n".join(lines)
