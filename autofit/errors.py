"""What autofit raises and warns. Every message names the cause and the remedy."""


class AutofitError(Exception):
    """The base of all autofit's errors."""


class UsageError(AutofitError, ValueError, TypeError):
    """An argument, option or file is not one that autofit can use."""


class BatchError(AutofitError, ValueError):
    """The inputs do not form one batch."""


class SplitError(AutofitError):
    """The batch must be split or recomputed, and that would not give its gradient."""


class ReplayError(AutofitError):
    """The script has overwritten an array that the backward pass needs."""


class DoesNotFitError(AutofitError, MemoryError):
    """No plan meets the budget. Nothing was allocated in vain."""


class OutOfMemoryError(AutofitError, MemoryError):
    """An allocation failed where autofit cannot redo the work."""


class AutofitWarning(UserWarning):
    """Training goes on, but not quite as the script is written."""
