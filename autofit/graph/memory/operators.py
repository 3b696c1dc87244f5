"""What an operator's backward pass reads, and how long its forward pass takes. Both follow its `FGradient`."""

from __future__ import annotations

import functools
import math
import re

from ..nodes import Node

RESHAPES = frozenset(["Reshape", "Flatten", "expand_dims", "squeeze", "reshape_like", "_copy", "BlockGrad"])

_READS_NOTHING = re.compile(
    r"(elemwise|broadcast)_(add|sub)|_(plus|r?minus|mul|div)_scalar|add_n|stack|SliceChannel|slice.*|Reshape|Flatten|"
    r"transpose|SwapAxis|expand_dims|squeeze|_copy|Cast|amp_(multi)?cast|BlockGrad|Dropout|sum|mean|Pad|negative|"
    r"(zeros|ones|reshape)_like|broadcast_(to|axis|like)|UpSampling|repeat|tile|reverse|diag|Crop|"
    r"_contrib_(AdaptiveAvgPooling2D|BilinearResize2D|div_sqrt_dim)|_split_v2|CTCLoss|depth_to_space|space_to_depth|im2col|col2im"
)
_READS_ONLY_OUTPUT = re.compile(
    r"relu|sigmoid|tanh|exp|sqrt|(log_)?softmax|softmin|L2Normalization|SoftmaxActivation|_rpower_scalar|cbrt|"
    r"tan|erfinv|topk|sort|_contrib_box_nms"
)
_READS_ONLY_INPUTS = re.compile(
    r"Convolution|Deconvolution|FullyConnected|BatchNorm|_contrib_SyncBatchNorm|(Layer|Group|Instance)Norm|Concat|_rnn_param_concat|"
    r"(batch_)?dot|_linalg_gemm2?|(elemwise|broadcast)_(mul|div|power|maximum|minimum|mod|hypot)|_(maximum|minimum|power)|"
    r"_(power|maximum|minimum|rdiv|r?mod)_scalar|square|abs|log(2|10|1p)?|expm1|rsqrt|reciprocal|erf|sin|cos|clip|"
    r"smooth_l1|softsign|softmax_cross_entropy|_contrib_interleaved_matmul_.*|LRN|_moments|_coefficients"
)
_READS_SOME_INPUTS = {
    **dict.fromkeys(["where", "Embedding"], slice(1)),
    **dict.fromkeys(["take", "pick", "gather_nd", "SequenceMask", "SequenceLast", "SequenceReverse"], slice(1, None)),
    **dict.fromkeys(["ROIPooling", "_contrib_ROIAlign"], slice(1, None)),
}
_PRODUCTS_PER_ELEMENT_MOVED = 30  # elementwise operators wait for memory; matrix products do not


@functools.lru_cache(maxsize=None)
def _reads(name: str) -> tuple[slice, bool]:
    if name == "SoftmaxOutput" or name.endswith("RegressionOutput"):
        return slice(1, None), True
    if name in _READS_SOME_INPUTS:
        return _READS_SOME_INPUTS[name], False
    if _READS_NOTHING.fullmatch(name):
        return slice(0), False
    if _READS_ONLY_OUTPUT.fullmatch(name):
        return slice(0), True
    return slice(None), not _READS_ONLY_INPUTS.fullmatch(name)


def saved_inputs(node: Node) -> list[int]:
    """The positions of the inputs that backward reads, on any backend."""
    if node.op.name == "Activation" and node.op.attrs.get("act_type") == "relu":
        return []
    return list(range(len(node.inputs))[_reads(node.op.name)[0]])


def saves_outputs(node: Node) -> bool:
    return _reads(node.op.name)[1]


def work(node: Node) -> float:
    """Forward time, in multiplications. It only steers choices: no result depends on it."""
    name, shapes = node.op.name, [value.shape for value in node.inputs]
    elements, products = sum(math.prod(value.shape) for value in node.outputs), 0
    if name in ("Convolution", "FullyConnected"):
        products = elements * math.prod(shapes[1][1:])
    elif name == "Deconvolution":
        products = math.prod(shapes[0]) * math.prod(shapes[1][1:])
    elif name == "RNN":
        products = math.prod(shapes[0][:2]) * math.prod(shapes[1])
    elif name in ("dot", "batch_dot", "_linalg_gemm2"):
        products = elements * shapes[0][-1]
    return products + _PRODUCTS_PER_ELEMENT_MOVED * elements
