"""What a Split promises, checked against MXNet."""

import mxnet as mx
import numpy as np

from autofit.graph import traits
from autofit.graph.rows import Interval, Rows
from autofit.internals.calling import invoke


def every_cut(shape):
    for axis, length in enumerate(shape):
        for outer in range(1, length):
            yield from (Rows(axis, outer, count) for count in range(2, length + 1) if length % (outer * count) == 0)


def cut(array, rows, start, stop):
    if rows is None:
        return array
    factored = array.reshape(*array.shape[: rows.axis], rows.outer, rows.count, -1)
    return factored[..., start:stop, :].reshape(rows.of_part(array.shape, stop - start))


def unequal_parts(count, rng):
    """One of them has a single row."""
    larger = rng.randint(count // 2, count)
    bounds = np.cumsum([0, *rng.permutation([size for size in (1, larger, count - 1 - larger) if size])]).tolist()
    return list(zip(bounds, bounds[1:]))


def draw_heads(node, rng):
    return [rng.uniform(0.5, 1.5, value.shape).astype(value.spec.dtype) for value in node.outputs]


def run(node, op, arrays, heads):
    """The outputs, and by position the gradients of the inputs to which the node hands one."""
    inputs = [mx.nd.array(array, dtype=array.dtype) for array in arrays]
    flowing = [at for at in traits.flowing_inputs(node) if at < len(inputs)]
    for at in flowing:
        inputs[at].attach_grad()
    with mx.autograd.record(train_mode=node.training):
        outputs = invoke(op, inputs)
    values = [output.asnumpy() for output in outputs]
    if flowing:
        heads = [mx.nd.array(head, dtype=head.dtype) for head in heads]
        mx.autograd.backward(outputs, heads, train_mode=node.training)
    return values, {at: inputs[at].grad.asnumpy() for at in flowing}


def assert_close(actual, expected, what):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    assert np.isfinite(expected).all(), what
    assert np.allclose(actual, expected, rtol=1e-4, atol=2e-5), f"{what}:\n{actual}\nagainst\n{expected}"


def check_split(node, split, arrays, heads, whole, rng):
    """`whole` is what `run` gives for those arrays and heads."""
    values, gradients = whole
    total, sums = 0, {at: 0 for at in gradients if split.inputs[at] is None}
    for start, stop in unequal_parts(split.count, rng):
        what = f"rows {start}:{stop} of {split}"
        op, specs = split.of_part(node, split.reach(Interval(start, stop)))
        weight = (stop - start) / split.count if split.reduction == "mean" else 1
        own_heads = [cut(head, rows, start, stop) for head, rows in zip(heads, split.outputs)]
        own_inputs = [cut(array, rows, start, stop) for array, rows in zip(arrays, split.inputs)]
        own_values, own_gradients = run(node, op, own_inputs, own_heads or [np.asarray(heads[0] * weight)])
        assert [(each.shape, each.dtype) for each in own_values] == [spec[:2] for spec in specs], what
        if split.reduction:
            total += weight * own_values[0]
        for own, value, rows in zip(own_values, values, split.outputs):
            assert_close(own, cut(value, rows, start, stop), f"output, {what}")
        for at, own in own_gradients.items():
            if at in sums:
                sums[at] += own
            else:
                assert_close(own, cut(gradients[at], split.inputs[at], start, stop), f"gradient {at}, {what}")
    if split.reduction:
        assert_close(np.asarray(total, values[0].dtype), values[0], f"{split.reduction}, {split}")
    for at, gradient in sums.items():
        assert_close(np.asarray(gradient, gradients[at].dtype), gradients[at], f"summed gradient {at}, {split}")
