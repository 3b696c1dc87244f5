"""MXNet's own switch for recomputation does nothing for Gluon, but makes cuDNN's BatchNorm skip its statistics."""

import os

_VARIABLE = "MXNET_BACKWARD_DO_MIRROR"
_is_hidden = False


def take_over() -> bool:
    """Whether the user has set the switch. From now on MXNet sees it off."""
    global _is_hidden
    value = os.environ.get(_VARIABLE, "")
    _is_hidden = _is_hidden if value == "0" else value.strip().lower() not in ("", "false")
    if _is_hidden:
        os.environ[_VARIABLE] = "0"
    return _is_hidden


def restore() -> None:
    global _is_hidden
    if take_over():
        os.environ[_VARIABLE] = "1"
    _is_hidden = False
