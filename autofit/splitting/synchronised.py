"""SyncBatchNorm as ordinary operators, which can be split, recomputed and offloaded like any other.

Like MXNet's, it takes the mean of the devices' means and mean squares, whatever their rows.
"""

from __future__ import annotations

from typing import Any, Sequence

from ..graph.nodes import Node, Operator, Spec, Value
from ..graph.operators.own import STATISTICS
from ..graph.traits import flowing_inputs


class Synchronised:
    """One for a graph, so that peers share each device's moments."""

    def __init__(self) -> None:
        self._moments: dict[Value, list[Value]] = {}

    def nodes_for(self, node: Node, inputs: Sequence[Value]) -> list[Node]:
        """The peers' data follow the node's own five inputs."""
        x, gamma, beta, _, _, *others = inputs
        channels, made = gamma.spec, []

        def add(name: str, reads: Sequence[Value], spec: Spec = channels, **attrs: Any) -> Value:
            made.append(Node(Operator(name, attrs), tuple(reads), (), node.recording, node.training, node.block))
            made[-1].origin, made[-1].outputs = node.origin, (Value(spec, made[-1], bool(flowing_inputs(made[-1]))),)
            return made[-1].outputs[0]

        def averaged(values: Sequence[Value]) -> Value:
            here = [each if each.spec == channels else add("_copyto", [each]) for each in values]
            return add("_div_scalar", [add("add_n", here, num_args=len(here))], scalar=len(here))

        def spread(value: Value) -> Value:
            shape = tuple(size if axis == 1 else 1 for axis, size in enumerate(x.shape))
            return add("Reshape", [value], channels._replace(shape=shape), shape=shape)

        everywhere = sorted((x, *others), key=lambda data: data.spec.device)
        for data in (each for each in everywhere if each not in self._moments):
            powers, spec = (data, add("square", [data], data.spec)), channels._replace(device=data.spec.device)
            self._moments[data] = [add("mean", [power], spec, axis=1, exclude=True) for power in powers]
        mean, square = map(averaged, zip(*(self._moments[data] for data in everywhere)))
        variance = add("elemwise_sub", [square, add("square", [mean])])
        inverse = add("rsqrt", [add("_plus_scalar", [variance], scalar=node.op.get("eps", 1e-3))])
        add(STATISTICS, [mean, inverse])
        scale = inverse if node.op.get("fix_gamma", True) else add("elemwise_mul", [gamma, inverse])
        shift = add("elemwise_sub", [beta, add("elemwise_mul", [mean, scale])])
        results = [add("broadcast_add", [add("broadcast_mul", [x, spread(scale)], x.spec), spread(shift)], x.spec)]
        results += [add("_copy", [each]) for each in (mean, variance)[: len(node.outputs) - 1]]
        for result, output in zip(results, node.outputs):
            result.origin = output.origin
        return made
