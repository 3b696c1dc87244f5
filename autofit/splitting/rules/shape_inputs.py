"""Dropping inputs that are read only for their shape, so that they need not exist, in part or whole."""

from __future__ import annotations

from typing import Any, Callable

from ...graph.nodes import Node, Operator, Spec, Value


def without_shape_inputs(node: Node) -> tuple[Operator, tuple[Value, ...]] | None:
    """An equivalent operator with the shape spelled out, and its inputs. None if there is none, or no need."""
    if node.op.name not in REWRITES:
        return None
    kept, rewrite = REWRITES[node.op.name]
    result, inputs = node.outputs[0].spec, node.inputs[:kept]
    # In attributes, an empty shape and a length of 0 mean other things.
    if not result.shape or 0 in result.shape:
        return None
    if any(value.spec.stype != "default" for value in (*inputs, *node.outputs)):
        return None
    op = rewrite(node.op, result)
    return None if op is None else (op, inputs)


def _made(name: str, result: Spec, **attrs: Any) -> Operator | None:
    if result.dtype.kind not in "fiu":  # not all of these operators can make bool or bfloat16
        return None
    return Operator(name, {**attrs, "dtype": result.dtype.name, "ctx": result.device})


def _full(op: Operator, result: Spec) -> Operator | None:
    return _made("_full", result, shape=result.shape, value=op.attrs["fill_value"])


def _arange(op: Operator, result: Spec) -> Operator | None:
    start, step, repeat = op.get("start", 0), op.get("step", 1), op.get("repeat", 1)
    if not all(isinstance(each, (int, float)) for each in (start, step, repeat)):
        return None
    if len(result.shape) > 1 or not step or repeat < 1 or result.shape[0] % repeat:
        return None
    stop = start + step * (result.shape[0] // repeat - 0.5)  # half a step short, so rounding adds no element
    return _made("_arange", result, start=start, stop=stop, step=step, repeat=repeat)


def _bilinear_resize(op: Operator, result: Spec) -> Operator | None:
    if op.get("mode") != "like":
        return None
    attrs = {key: value for key, value in op.attrs.items() if not key.startswith("scale_")}
    return Operator(op.name, {**attrs, "mode": "size", "height": result.shape[2], "width": result.shape[3]})


# How many inputs stay, and the operator that takes them.
REWRITES: dict[str, tuple[int, Callable[[Operator, Spec], Operator | None]]] = {
    "reshape_like": (1, lambda op, result: Operator("Reshape", {"shape": result.shape})),
    "broadcast_like": (1, lambda op, result: Operator("broadcast_to", {"shape": result.shape})),
    "slice_like": (1, lambda op, result: Operator("slice", {"begin": (0,) * len(result.shape), "end": result.shape})),
    "_contrib_BilinearResize2D": (1, _bilinear_resize),
    "zeros_like": (0, lambda op, result: _made("_zeros", result, shape=result.shape)),
    "ones_like": (0, lambda op, result: _made("_ones", result, shape=result.shape)),
    "_npi_full_like": (0, _full),
    "_contrib_arange_like": (0, _arange),
}
