"""Where a step stands, and what moves it on."""

from __future__ import annotations

import enum


class Phase(enum.Enum):
    IDLE = "no step is open"
    TRACED = "the step's calls go onto the tape"
    POSTPONED = "backward passes wait for those of the other cards"
    IN_FLIGHT = "a traced backward pass is queued, and can be redone if it fails"
    FAST_PATH = "the step repeats an earlier one, untraced"
    AHEAD = "a backward pass on the fast path is queued, and nothing has waited for it"


class Event(enum.Enum):
    TRACE = "a call is traced"
    FOLLOW = "a step begins on the fast path"
    POSTPONE = "a backward pass is put off"
    QUEUE = "the step's last backward pass is queued"
    RESUME = "a pass that was put off or left in flight is taken up"
    WAIT = "the engine has finished all that it had"
    END = "the step is over, or has been interrupted"


# An event that is not listed leaves the phase as it is.
TRANSITIONS = {
    Phase.IDLE: {Event.TRACE: Phase.TRACED, Event.FOLLOW: Phase.FAST_PATH, Event.POSTPONE: Phase.POSTPONED},
    Phase.TRACED: {Event.POSTPONE: Phase.POSTPONED, Event.QUEUE: Phase.IN_FLIGHT, Event.END: Phase.IDLE},
    Phase.POSTPONED: {Event.RESUME: Phase.TRACED, Event.END: Phase.IDLE},
    Phase.IN_FLIGHT: {Event.RESUME: Phase.TRACED, Event.END: Phase.IDLE},
    Phase.FAST_PATH: {
        Event.TRACE: Phase.TRACED,
        Event.POSTPONE: Phase.POSTPONED,
        Event.QUEUE: Phase.AHEAD,
        Event.END: Phase.IDLE,
    },
    Phase.AHEAD: {
        Event.TRACE: Phase.TRACED,
        Event.POSTPONE: Phase.POSTPONED,
        Event.WAIT: Phase.IDLE,
        Event.END: Phase.IDLE,
    },
}


class StepState:
    """The phase of the open step, and what else lasts only until its end."""

    def __init__(self) -> None:
        self.phase = Phase.IDLE
        self.calls: list[tuple[int, str]] = []  # the blocks that have been traced, and on which device
        self.was_seeded = False

    def on(self, event: Event) -> None:
        self.phase = TRANSITIONS[self.phase].get(event, self.phase)
        if event is Event.END:
            self.calls, self.was_seeded = [], False
