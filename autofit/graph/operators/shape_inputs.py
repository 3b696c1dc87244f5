"""Dropping inputs that are read only for their shape, so that they need not exist, in part or whole."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from ..nodes import Node, Operator, Spec, Value


class WithoutShapeInput(NamedTuple):
    kept: int  # inputs
    spell_out: Callable[[Operator, Spec], Operator | None]  # from the result's spec, the operator that takes those

    def of(self, node: Node) -> tuple[Operator, tuple[Value, ...]] | None:
        """An equivalent operator, and its inputs. None if there is none, or no need."""
        result, inputs = node.outputs[0].spec, node.inputs[: self.kept]
        # In attributes, an empty shape and a length of 0 mean other things.
        if not result.shape or 0 in result.shape:
            return None
        if any(value.spec.stype != "default" for value in (*inputs, *node.outputs)):
            return None
        op = self.spell_out(node.op, result)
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


def _crop(op: Operator, result: Spec) -> Operator | None:
    if op.get("center_crop"):  # which depends on the input's shape
        return None
    begin = (0, 0, *op.get("offset", (0, 0)))
    return Operator("slice", {"begin": begin, "end": tuple(map(sum, zip(begin, result.shape)))})


RESHAPE = WithoutShapeInput(1, lambda op, result: Operator("Reshape", {"shape": result.shape}))
BROADCAST = WithoutShapeInput(1, lambda op, result: Operator("broadcast_to", {"shape": result.shape}))
SLICE = WithoutShapeInput(
    1, lambda op, result: Operator("slice", {"begin": (0,) * len(result.shape), "end": result.shape})
)
RESIZE, CROP = WithoutShapeInput(1, _bilinear_resize), WithoutShapeInput(1, _crop)
ZEROS = WithoutShapeInput(0, lambda op, result: _made("_zeros", result, shape=result.shape))
ONES = WithoutShapeInput(0, lambda op, result: _made("_ones", result, shape=result.shape))
FULL, ARANGE = WithoutShapeInput(0, _full), WithoutShapeInput(0, _arange)
