"""How far to step back after an allocation has failed, and when to grow again."""

from __future__ import annotations

_FIRST_PATIENCE = 8  # steps


class Ceiling:
    """The most bytes that a plan may need, whatever the budget says."""

    def __init__(self) -> None:
        self.nbytes: int | None = None
        self._failed_at = 0
        self._patience = _FIRST_PATIENCE
        self._calm_steps = 0
        self._has_grown = False

    def note_failure(self, need: int) -> None:
        self.nbytes, self._failed_at, self._calm_steps = need // 2, max(need, self._failed_at), 0
        if self._has_grown:  # growing back was a mistake, and each failure leaks
            self._patience *= 8
            self._has_grown = False

    def note_step(self) -> bool:
        """True if the ceiling rises with it."""
        self._calm_steps += 1
        if self.nbytes is None or self._calm_steps <= self._patience:
            return False
        self.nbytes = 2 * self.nbytes + 1 if 2 * self.nbytes + 1 < self._failed_at else None
        self._calm_steps, self._has_grown = 0, True
        return True
