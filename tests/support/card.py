"""Runs a function on the simulated card, under MXNet's real GPU wheel. simgpu/README.md says what is modelled.

`read`, `busy_seconds`, `reset_peak` and `others_hold` work inside such a function.
"""

import collections
import ctypes
import functools
import os

from . import simgpu
from .isolation import Server

ADDRESS_SPACE = 60 << 30  # a card's memory is mapped whole, even where SIMGPU_VALUES_MIB leaves it untouched
FIXED_MIB = 326  # CUDA's context and the libraries' handles, which no plan can save
POOL_SHARE = 0.95  # MXNet's pool leaves the rest of a card alone
# Computing values would take longer than the modelled work. Without them MXNet can also fuse, as it does for users.
CLOCKED = {"SIMGPU_CLOCK": 1, "SIMGPU_VALUES_MIB": 0, "MXNET_USE_FUSION": 1}

Figures = collections.namedtuple("Figures", "held peak free refusals allocations searches")
Lanes = collections.namedtuple("Lanes", "compute to_card to_host")


@functools.lru_cache(maxsize=None)
def _driver():
    return ctypes.CDLL("libsimgpu.so")


def read(card=0):
    """The driver's figures. Bytes include the context; `searches` counts cuDNN's autotuning calls."""
    figures = (ctypes.c_size_t * len(Figures._fields))()
    _driver().simgpu_read(card, figures)
    return Figures(*figures)


def busy_seconds(card=0):
    """The modelled work that each lane has been given so far, which is none without SIMGPU_CLOCK=1."""
    of_lane = _driver().simgpu_busy_seconds
    of_lane.restype = ctypes.c_double
    return Lanes(*(of_lane(card, lane) for lane in range(len(Lanes._fields))))


def pinnings():
    """The calls of `cudaHostAlloc` so far."""
    return _driver().simgpu_pinnings()


def reset_peak(card=0):
    _driver().simgpu_reset_peak(card)


def others_hold(nbytes, card=0):
    """From now on other processes hold this much of the card."""
    _driver().simgpu_set_others(card, ctypes.c_size_t(int(nbytes)))


def card_with(room):
    """The size in MiB of a card that leaves so many bytes for arrays."""
    return int((room / 2**20 + FIXED_MIB) / POOL_SHARE)


@functools.lru_cache(maxsize=None)
def _server():
    return Server(simgpu.environment(), ADDRESS_SPACE, first_on_path=[str(simgpu.SITE)])


def _with_settings(settings, function, args, kwargs):
    os.environ.update({name: str(value) for name, value in settings.items()})
    try:
        return function(*args, **kwargs)
    finally:
        for card in range(int(settings["SIMGPU_CARDS"])):
            others_hold(0, card)  # the exit starts the engine's threads anew, and they need their handles


def on_card(function, *args, mib=2048, cards=1, env=None, seconds=240, cache=None, **kwargs):
    """As `isolated`, on so many cards of this size. `env` comes too late for what MXNet reads while it is imported."""
    settings = {"SIMGPU_MIB": mib, "SIMGPU_CARDS": cards, **(env or {})}
    return _server().run(_with_settings, (settings, function, args, kwargs), {}, seconds, cache)
