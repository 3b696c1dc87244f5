"""In the script's process under `--dry-run`: plans the first step, tells the launcher, and ends the process."""

from __future__ import annotations

import os
import sys
import traceback
from types import CodeType
from typing import Iterator, NoReturn, Sequence

from .. import session
from ..history import notes
from ..session import Session
from ..stepping.prospects import Prospect
from ..stepping.work import Backward
from ..tracing.tape import Invocation, Tensor, calls_behind
from ..tracing.threads import thread
from .curves import Point

_SIGNS_OF_TRAINING = {"Trainer", "backward"}
_LIBRARIES = "autofit", "mxnet"


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _has_code_for_training() -> bool:
    """In the script, or in a function of another module that is running now."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (each for each in frames if each.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES)
    return any(not _SIGNS_OF_TRAINING.isdisjoint(_names(each.f_code)) for each in own)


def _end(prospects: Sequence[Prospect]) -> NoReturn:
    """None of the script's handlers runs, since one might save."""
    for each in prospects:
        points = [
            Point(plan.budget, plan.strategy, plan.slowdown, plan.offloaded, plan.is_untouched) for plan in each.curve
        ]
        notes.note("prospect", each.title, each.text, each.budget, each.is_on_a_card, points)
    notes.note("rehearsed")
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    os._exit(0)


class Rehearsal:
    def __init__(self, session: Session) -> None:
        self._dispatcher = session.dispatcher
        self._first_read: dict[str, Invocation] = {}  # by the name of the net

    def before_backward(self, backward: Backward) -> None:
        _end(self._dispatcher.prospects((), backward))

    def before_read(self, tensors: Sequence[Tensor]) -> None:
        """A script that trains may first call its net once, for its shapes or its anchors."""
        calls = calls_behind(tensors, lambda each: not each.is_leaf)
        nets = {call.entry[0] for call in calls if call.entry and not call.entry[0].is_bare}
        has_weights = any(tensor.param is not None for call in calls for tensor in call.inputs)
        if thread.blocks or not (nets and has_weights) or any(each.recording for each in nets):
            return
        if (launch := notes.current()) is None or "trainer" in launch.events:
            return
        is_repeated = any([self._first_read.setdefault(each.name, each) is not each for each in nets])  # noqa: C419
        if is_repeated or not _has_code_for_training():
            _end(self._dispatcher.prospects(tensors, None))


def rehearse() -> None:
    current = session.current()
    current.dispatcher.watcher = Rehearsal(current)
