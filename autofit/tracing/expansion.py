"""What a call on the tape does, whether it is one operator or a compiled graph of many."""

from __future__ import annotations

from typing import Any, Sequence

from ..graph import traits
from ..graph.nodes import Operator
from ..graph.operators import record_of
from ..internals import invoking
from .tape import Call, Tensor
from .templates import Facts, collective_of

OUTPUT = Operator("_copy")
_PLAIN = Facts(False, False, False, None, ())


def facts_of(call: Call) -> Facts:
    if call.body is not None:
        return call.body.template.facts[call.training]
    op, training = call.op, call.training
    if call.is_random:
        return _PLAIN._replace(is_random=True, draws=traits.draws(op, training))
    if not traits.is_live_batchnorm(op, training):
        return _PLAIN
    return _PLAIN._replace(collective=collective_of(op, training), statistics=(3, 4))


def state_of(call: Call) -> Sequence[Tensor]:
    """The running statistics that it reads, whether it moves them or not."""
    return (
        [call.inputs[at] for at in call.body.template.states] if call.body else call.inputs[record_of(call.op).writes]
    )


def expand(call: Call) -> Sequence[Call]:
    """The call's single operators. Each output of a compiled graph gets a copy of its own, which runs as a view."""
    if call.body is None:
        return [call]
    if call.inner:
        return call.inner
    _, template, specs, flows, _ = call.body
    given, made = iter(call.inputs), []
    inner: list[Call] = []

    def add(op: Operator, inputs: list[Tensor], outputs: Sequence[Tensor | None], its_specs: Any, name: str) -> None:
        each = Call(op, inputs, call.recording, call.training)
        each.serial, each.block, each.line = (call.serial[0], len(inner)), name, call.line
        each.is_random = traits.is_random(op, call.training)
        each.set_outputs(outputs, its_specs)
        for tensor in filter(None, outputs):
            tensor.producer = each
        inner.append(each)

    for (op, sources, name), its_specs, flow in zip(template.steps, specs, flows):
        if op is None:
            made.append([next(given)])
            continue
        if not sources:
            op = invoking.placed(op, its_specs[0])
        made.append([Tensor(spec) for spec in its_specs])
        for tensor in made[-1]:
            tensor.requires_grad = flow
        add(op, [made[number][index] for number, index in sources], made[-1], its_specs, name)
    for output, (number, index) in zip(call.outputs, template.heads):
        if output is not None and output.call is call:
            add(OUTPUT, [made[number][index]], [output], [output.spec], call.block)
    call.inner = inner
    return inner
