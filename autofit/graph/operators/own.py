"""autofit's own operators, which the tracer and the rewrites put into graphs."""

from __future__ import annotations

from typing import Iterator

from ..kernels import mkldnn, workspaces
from ..nodes import Node
from .cutting import Axes, aligned, all_but, in_place, ndim
from .record import FIRST, INPUTS, NONE, NOTHING, REST, Record, Saves

ALIAS = "_alias"  # an array, as the block that it was given to sees it
STATISTICS = "_statistics"  # shows a mean and an inverse deviation to the running statistics
MOMENTS = "_moments"  # each channel's mean and mean square, in float64
COEFFICIENTS = "_coefficients"  # from those, gamma and beta: the inputs with which a frozen BatchNorm does the same
LOGSUMEXP = "_logsumexp"  # along one axis, which stays at length 1
PICK = "_pick"  # along one axis, which stays at length 1. A third input numbers the columns, so those can be cut
LOOKUP = "_lookup"  # an Embedding whose table resides on the host. Its second input has one row, and stands for that

# An attribute of a BatchNorm whose backward pass has another mode than its forward pass. MXNet skips such names.
BACKWARD_TRAINS = "__backward_trains__"
AFTER_LAYER = "__after_layer__"  # of a Dropout that has been taken out of a fused RNN
DIVIDEND = "_dividend"  # of a SoftmaxOutput whose gradient is scaled by this over its third input


def _all_but_the_channels(node: Node) -> Iterator[Axes]:
    return (Axes([axis], [], "mean") for axis in all_but(node, node.op.axis(ndim(node))))


RECORDS = {
    ALIAS: Record(),
    STATISTICS: Record(gradient=NONE, runs_alone=True),
    MOMENTS: Record(
        saves=INPUTS,
        region=aligned(_all_but_the_channels),
        mkldnn=mkldnn.MOMENTS,
        hidden=lambda node: node.inputs[0].nbytes,
        runs_alone=True,
    ),
    COEFFICIENTS: Record(saves=INPUTS, runs_alone=True),
    LOGSUMEXP: Record(
        saves=NOTHING,
        cut=aligned(lambda node: in_place(node, all_but(node, node.op.axis(ndim(node))))),
        region=aligned(lambda node: [Axes([node.op.axis(ndim(node))], [], LOGSUMEXP)]),
        hidden=lambda node: 2 * node.inputs[0].nbytes,
        workspace=workspaces.BOTH,
    ),
    PICK: Record(
        gradient=FIRST,
        saves=Saves(REST),
        region=aligned(lambda node: [Axes([node.op.axis(ndim(node)), None, 0], [], "sum")]),
        gathers=True,
    ),
    LOOKUP: Record(
        gradient=REST,
        saves=NOTHING,
        cut=aligned(lambda node: in_place(node, all_but(node))),
        hidden=lambda node: 2 * node.outputs[0].nbytes,  # the rows and their gradient last until the step ends
        runs_alone=True,
    ),
}
