"""Which calls are traced: those of fitted nets, and while there are any, all others on their kind of device."""

from __future__ import annotations

import os
import sys
import weakref
from typing import Any, Callable, Sequence

import mxnet as mx
from mxnet.gluon import Block
from mxnet.ndarray import NDArray

from ..internals import blocks, nesting
from ..tracing.deferred import alias_of
from .fitting import Fitting

_LOADERS = os.path.join(os.path.dirname(mx.__file__), "gluon", "data", "")


def _is_loading() -> bool:
    """Whether this thread is inside a dataset or a DataLoader."""
    frame: Any = sys._getframe(2)
    while frame is not None and not frame.f_code.co_filename.startswith(_LOADERS):
        frame = frame.f_back
    return frame is not None


class Coverage:
    def __init__(self) -> None:
        self.nets: weakref.WeakValueDictionary[int, Fitting] = weakref.WeakValueDictionary()  # by the net's id
        self.is_total = False  # every block is fitted, with a Trainer or without
        self.find: Callable[[Block], None] = lambda block: None  # is shown recorded calls of blocks that are no nets
        self.blocks: weakref.WeakSet[Block] = weakref.WeakSet()  # all that have been traced
        self._owners: weakref.WeakValueDictionary[int, Fitting] = weakref.WeakValueDictionary()  # by any block's id
        self._has_weights: weakref.WeakKeyDictionary[Block, bool] = weakref.WeakKeyDictionary()
        self._pid = os.getpid()

    def fittings(self) -> Sequence[Fitting]:
        return list(self.nets.values())

    def note_nets(self) -> None:
        self._owners = weakref.WeakValueDictionary({id(block): net for net in self.fittings() for block in net.blocks})
        self._owners.update(self.nets)
        self.blocks.update(block for net in self.fittings() for block in net.blocks)

    def covers(self, block: Block, args: Sequence[Any], is_outermost: bool) -> Fitting | bool | None:
        """The block's fitting, True if it is traced without one, or None."""
        arrays = [each for each in nesting.leaves(args) if isinstance(each, NDArray)]
        if not arrays or (is_outermost and (self._pid != os.getpid() or _is_loading())):
            return None
        is_recording = mx.autograd.is_recording()
        if self.is_total and is_recording and id(block) not in self.nets:
            self.find(block)
        fitting = self._owners.get(id(block))
        if fitting is not None and (is_recording or fitting.options.splits):
            return fitting
        if not is_outermost or not (self.is_total or any(each.options.splits for each in self.fittings())):
            return None
        if block not in self._has_weights:
            self._has_weights[block] = bool(block.collect_params().keys())
            self.blocks.update(blocks.walk(block))
        if any(map(alias_of, arrays)):
            return True
        # A block without weights, outside `record`, is a transform.
        return ((self._has_weights[block] or is_recording) and self._is_fitted(arrays[0].ctx)) or None

    def covers_bare(self, ctx: mx.Context) -> bool:
        """Whether operators under `record` are traced before any block is called."""
        return self.is_total and self._pid == os.getpid() and self._is_fitted(ctx)

    def _is_fitted(self, ctx: mx.Context) -> bool:
        """A block on the host is left alone while a card is being fitted, and the other way round."""
        kinds = {each.device_type for fitting in self.fittings() for each in blocks.devices_of_net(fitting.blocks)}
        return not kinds or ctx.device_type[:3] in kinds
