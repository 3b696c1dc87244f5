"""`register_op_hook` on a compiled graph that does not run eagerly.

The hook must see each operator once, with all rows, and at the script's line. So the graph runs forward there by a
plan, which writes every value to a file in parts. The values are then shown from that file, one after another.
"""

from __future__ import annotations

import mxnet as mx

from ..internals.monitors import Monitor
from ..tracing.expansion import OUTPUT, expand
from ..tracing.tape import Call
from .runner import Runner


def show(runner: Runner, call: Call, monitor: Monitor) -> None:
    operators = [each for each in expand(call) if each.op is not OUTPUT]
    made = [tensor for each in operators for tensor in each.living_outputs]
    values = runner.planned.run(made, is_streamed=True) if made else {}
    arrays = {tensor: mx.nd.from_numpy(array) for tensor, array in values.items()}
    for each in operators:
        for position, tensor in enumerate((*each.inputs, *each.outputs)):
            if tensor is not None and (monitor.sees_inputs or position >= len(each.inputs)):
                array = arrays[tensor] if tensor in arrays else runner.compute(tensor)
                monitor.show(each.block, each.op, len(each.inputs), position, array)
