"""The two services that need no Trainer: recomputation, and the check."""

from __future__ import annotations

from typing import Any, Callable

from mxnet.gluon import Block

from .membership import Membership, require_net
from .verification import Report, verification


def recompute(net: Block, memory_limit: int | float | str | None = None) -> Block:
    """Makes the net keep a few activations and compute the rest again in backward. Works with any trainer.

    With a limit, as little is recomputed as meets it. Without, the cuts are those that save the most memory for one
    extra forward pass. Returns the net, whose parameters, saved files and `export` are unchanged.
    """
    require_net(net, "autofit.recompute(net)")
    options = {"recompute": True} if memory_limit is None else {"memory_limit": memory_limit}
    earlier = vars(net).get("_autofit_recompute")
    vars(net)["_autofit_recompute"] = Membership(net, None, **options)
    if earlier:
        earlier.close()
    return net


def verify(net: Block, *inputs: Any, loss: Callable[..., Any] | None = None, batch_axis: Any = None) -> Report:
    """Checks how MXNet adds to each gradient, and runs the rows whole and in parts. The net is left as it was.

    `loss` takes the net's result, and as many of the last inputs as it needs for labels. Without it the outputs get a
    made-up gradient. All the given rows run at once if the device can hold them, so give few.
    The report has a row for each trained parameter, prints as a table, and is true if nothing is wrong.
    """
    require_net(net, "autofit.verify(net, x)")
    return verification(net, inputs, loss, batch_axis)
