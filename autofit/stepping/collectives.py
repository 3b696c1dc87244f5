"""SyncBatchNorm: which calls on different devices belong together.

MXNet's operator blocks until its peers on all other devices have started, in forward and again in backward. So all of
them run eagerly, or none does. In a plan each also reads its peers' inputs, which joins the devices' graphs, and
one backward pass serves them all.
"""

from __future__ import annotations

import threading
import weakref
from typing import Iterable

from ..graph import traits
from ..tracing.expansion import expand, facts_of
from ..tracing.tape import Call, State
from .work import Backward, as_one

_PATIENCE = 30  # seconds for which a thread waits for the other devices' threads


class Collective:
    def __init__(self, size: int) -> None:
        self.size = size
        self.members: dict[str, weakref.ref[Call]] = {}  # by device
        self.is_joined = False
        self.has_begun_backward = False  # eagerly, on some device

    @property
    def calls(self) -> list[Call]:
        return [call for _, member in sorted(self.members.items()) if (call := member()) is not None]

    @property
    def is_complete(self) -> bool:
        return len(self.members) == self.size

    def join_graphs(self) -> None:
        self.is_joined = True
        operators = ([each for each in expand(call) if _is_peer(each)] for call in self.calls)
        for peers in zip(*operators):
            data = [peer.inputs[0] for peer in peers]
            for at, peer in enumerate(peers):
                peer.read_also(data[:at] + data[at + 1 :])


def _is_peer(call: Call) -> bool:
    return traits.is_synchronised(call.op, call.training)


def lacks_peers(calls: Iterable[Call]) -> bool:
    """Of single operators."""
    return any(_is_peer(call) and len(call.inputs) != 4 + call.op.get("ndev") for call in calls)


class Collectives:
    def __init__(self) -> None:
        self._of: weakref.WeakKeyDictionary[Call, Collective] = weakref.WeakKeyDictionary()
        self._open: dict[tuple[str, int], list[Collective]] = {}
        self._changed, self._patience = threading.Condition(), _PATIENCE
        self.early: list[Backward] = []  # passes that wait for the other devices'

    def note(self, call: Call) -> bool:
        """False if it meets no other."""
        if (key := facts_of(call).collective) is None:
            return False
        device, waiting = call.specs[0].device, [each for each in self._open.get(key, ()) if each.calls]
        collective = next((each for each in waiting if device not in each.members), None) or Collective(key[1])
        collective.members[device], self._of[call] = weakref.ref(call), collective
        self._open[key] = [each for each in dict.fromkeys((*waiting, collective)) if not each.is_complete]
        self.announce()
        return True

    def of(self, calls: Iterable[Call]) -> list[Collective]:
        return list(dict.fromkeys(filter(None, map(self._of.get, calls)))) if self._of else []

    def are_kept_waiting(self, pending: Iterable[Call]) -> bool:
        """Whether a peer of one of these has started eagerly."""
        return any(call.state is State.RUN for collective in self.of(pending) for call in collective.calls)

    def join_graphs(self, calls: Iterable[Call]) -> None:
        for collective in self.of(calls):
            if len(collective.calls) == collective.size and not collective.is_joined:
                collective.join_graphs()

    def for_all_devices(self, backward: Backward) -> Backward | None:
        """Together with the passes that came before it. None while a device's is still to come."""
        if not self.of(backward.calls):
            return backward
        self.early.append(backward)
        calls = {call for each in self.early for call in each.calls}
        if not all(collective.is_complete and calls.issuperset(collective.calls) for collective in self.of(calls)):
            return None
        passes, self.early = self.early, []
        return as_one(passes)

    def announce(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_for_other_threads(self) -> None:
        """Outside the dispatcher's lock. If they never come, one thread drives all devices, and does not wait again."""
        if self._of and threading.current_thread() is not threading.main_thread():
            with self._changed:
                if not self._changed.wait_for(lambda: not any([self.early, *self._open.values()]), self._patience):
                    self._patience = 0
