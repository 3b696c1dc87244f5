"""autofit's own operators, which the tracer and the rewrites put into graphs."""

from __future__ import annotations

from typing import Iterator

from ..kernels import mkldnn
from ..nodes import Node
from .cutting import Axes, aligned, all_but, ndim
from .record import INPUTS, NONE, Record

ALIAS = "_alias"  # an array, as the block that it was given to sees it
STATISTICS = "_statistics"  # shows a mean and an inverse deviation to the running statistics
MOMENTS = "_moments"  # each channel's mean and mean square, in float64
COEFFICIENTS = "_coefficients"  # from those, gamma and beta: the inputs with which a frozen BatchNorm does the same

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
}
