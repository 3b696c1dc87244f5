"""SyncBatchNorm: which calls on different devices belong together.

MXNet's operator blocks until its twins on all other devices have started, in forward and again in backward. So all of
them run as written, or none does. In a plan each also reads its twins' inputs, which joins the devices' graphs, and
one backward pass serves them all.
"""

from __future__ import annotations

import threading
import weakref
from typing import Iterable

from ..graph import traits
from ..tracing.tape import Call, State
from ..tracing.templates import expand, facts_of
from .work import Backward, as_one

_PATIENCE = 30  # seconds for which a thread waits for the other devices' threads


class Meeting:
    def __init__(self, size: int) -> None:
        self.size = size
        self.members: dict[str, weakref.ref[Call]] = {}  # by device
        self.is_joined = False
        self.has_begun_backward = False  # as written, on some device

    @property
    def calls(self) -> list[Call]:
        return [call for _, member in sorted(self.members.items()) if (call := member()) is not None]

    @property
    def is_complete(self) -> bool:
        return len(self.members) == self.size

    def join_graphs(self) -> None:
        self.is_joined = True
        operators = ([each for each in expand(call) if _is_twin(each)] for call in self.calls)
        for twins in zip(*operators):
            data = [twin.inputs[0] for twin in twins]
            for at, twin in enumerate(twins):
                twin.read_also(data[:at] + data[at + 1 :])


def _is_twin(call: Call) -> bool:
    return traits.is_synchronised(call.op, call.training)


def lacks_twins(calls: Iterable[Call]) -> bool:
    """Of single operators."""
    return any(_is_twin(call) and len(call.inputs) != 4 + call.op.get("ndev") for call in calls)


class Meetings:
    def __init__(self) -> None:
        self._of: weakref.WeakKeyDictionary[Call, Meeting] = weakref.WeakKeyDictionary()
        self._open: dict[tuple[str, int], list[Meeting]] = {}
        self._changed, self._patience = threading.Condition(), _PATIENCE
        self.early: list[Backward] = []  # passes that wait for the other devices'

    def note(self, call: Call) -> bool:
        """False if it meets no other."""
        if (key := facts_of(call).meeting) is None:
            return False
        device, waiting = call.specs[0].device, [each for each in self._open.get(key, ()) if each.calls]
        meeting = next((each for each in waiting if device not in each.members), None) or Meeting(key[1])
        meeting.members[device], self._of[call] = weakref.ref(call), meeting
        self._open[key] = [each for each in dict.fromkeys((*waiting, meeting)) if not each.is_complete]
        self.announce()
        return True

    def of(self, calls: Iterable[Call]) -> list[Meeting]:
        return list(dict.fromkeys(filter(None, map(self._of.get, calls)))) if self._of else []

    def are_kept_waiting(self, pending: Iterable[Call]) -> bool:
        """Whether a twin of one of these has started as written."""
        return any(call.state is State.RUN for meeting in self.of(pending) for call in meeting.calls)

    def join_graphs(self, calls: Iterable[Call]) -> None:
        for meeting in self.of(calls):
            if len(meeting.calls) == meeting.size and not meeting.is_joined:
                meeting.join_graphs()

    def for_all_devices(self, backward: Backward) -> Backward | None:
        """Together with the passes that came before it. None while a device's is still to come."""
        if not self.of(backward.calls):
            return backward
        self.early.append(backward)
        calls = {call for each in self.early for call in each.calls}
        if not all(meeting.is_complete and calls.issuperset(meeting.calls) for meeting in self.of(calls)):
            return None
        passes, self.early = self.early, []
        return as_one(passes)

    def announce(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_for_other_threads(self) -> None:
        """Outside the engine's lock. If they never come, one thread drives all devices, and does not wait again."""
        if self._of and threading.current_thread() is not threading.main_thread():
            with self._changed:
                if not self._changed.wait_for(lambda: not any([self.early, *self._open.values()]), self._patience):
                    self._patience = 0
