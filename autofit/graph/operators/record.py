"""All that autofit knows of one operator."""

from __future__ import annotations

import enum
from typing import Any, Callable, NamedTuple, Sequence

from ..kernels import workspaces
from ..kernels.backend import Backend
from ..kernels.mkldnn import Primitive
from ..kernels.recurrent import Reserve
from ..nodes import Node, Operator
from .cutting import Rule
from .shape_inputs import WithoutShapeInput

# Of a node's inputs.
ALL, NONE, FIRST, REST = slice(None), slice(0), slice(1), slice(1, None)


class Effect(enum.Enum):
    """What running an operator does besides computing its outputs."""

    PURE = enum.auto()
    MASKS = enum.auto()  # it draws a mask, which can be kept for another run
    DROPS_INSIDE = enum.auto()  # it draws masks that cannot be kept, so each row runs once
    SAMPLES = enum.auto()  # it draws, and runs at the script's line
    WRITES = enum.auto()  # it changes an input, or reads its output, and runs at the script's line
    HAS_STATE = enum.auto()  # its passes may move state of its own, which a plan cannot take over
    UNKNOWN = enum.auto()  # it may do any of these


class Saves(NamedTuple):
    """What the backward pass reads, by the operator's `FGradient`."""

    inputs: slice
    outputs: bool = False


NOTHING, INPUTS, OUTPUTS, EVERYTHING = Saves(NONE), Saves(ALL), Saves(NONE, True), Saves(ALL, True)


def never(_: Any) -> bool:
    return False


def always(_: Any) -> bool:
    return True


class Record(NamedTuple):
    """The defaults are those of a pure operator that is never cut. A function stands where attributes decide."""

    # Effects
    effect: Effect | Callable[[Operator, bool], Effect] = Effect.PURE  # the flag is for training
    writes: slice = NONE
    is_in_place: bool = False  # its result is right only in the memory of its first input
    has_statistics: bool = False  # a BatchNorm: in training it normalises by its rows, and moves inputs 3 and 4

    # Gradients
    gradient: slice | Callable[[Operator], slice] = ALL  # the inputs that get any but zeros
    saves: Saves | Callable[[Operator], Saves] = EVERYTHING
    is_affine: Callable[[Sequence[bool]], bool] = never  # in the inputs that are flagged
    is_loss_layer: bool = False  # it makes up a gradient, whatever arrives at its output
    hands_gradient_on: bool = False  # with no backward operator of its own
    is_wrong_in_place: Callable[[Operator], bool] = never  # its backward pass overwrites what it has yet to read
    misreads_views: Callable[[Operator], bool] = never  # on a view, forward skips MKLDNN, whose backward then errs
    misreads_blocks: bool = False  # MKLDNN's backward pass is wrong unless the gradient arrives in the plain layout

    # Cuts
    cut: Rule | None = None
    region: Rule | None = None  # further cuts, within one sample, which tell nothing of where a batch's rows lie
    columns: Rule | None = None  # further cuts still, through its weight
    is_update: bool = (
        False  # an optimizer's, element by element: of a weight, from a gradient, and of the state after those
    )
    fills: bool = False  # it has no inputs but a shape, and makes each element by itself
    without_shape_input: WithoutShapeInput | None = None
    numbers: tuple[str, ...] = ()  # attributes that change no shape, so that one plan serves any value
    takes_any_picture: bool = False  # its weights do not depend on the size of the picture

    # Memory
    is_reshape: bool = False  # a plan runs it as a view
    overwrites: bool = False  # in a compiled graph its output may take the buffer of its first input
    grows: bool = False  # its output may dwarf its inputs
    workspace: workspaces.Workspace = workspaces.NONE
    is_tuned: bool = False  # cuDNN picks its algorithm by timing, and with that its workspace
    hidden: Callable[[Node], int] | None = None  # the bytes of outputs that only backward reads
    has_hidden_gradient: bool = False  # MXNet makes zeros for those too
    reserve: Callable[[Node, Backend, bool], Reserve] | None = None
    mkldnn: Primitive | Callable[[Operator], Primitive | None] | None = None
    reads_sparse: Callable[[Operator], bool] = never  # beside a dense input, and gives a dense output
    sparse_gradient: Callable[[Node], int | None] | None = None  # the bytes of its second input's, if that is sparse
    gives_sparse: bool = False  # also from dense inputs

    # Work
    runs_alone: bool = False  # a plan keeps it out of compiled graphs
    gathers: bool = False  # it reads no more of its inputs than it writes
    products: Callable[[Node], int] | None = None  # multiplications in forward, beside one visit to each output
    launches: Callable[[Node], int] | None = None  # of kernels on a card, beyond the first

    def but(self, **changes: Any) -> Record:
        return self._replace(**changes)


def spelled(pattern: str, names: str) -> str:
    """A key for several operators, as in `spelled("{0} _npi_{0}", "sin cos")`."""
    return " ".join(map(pattern.format, names.split()))


def like_the_output(node: Node) -> int:
    return node.outputs[0].nbytes
