"""The operators that plans really run."""

import contextlib
from unittest import mock

from autofit.execution.machine import Machine


@contextlib.contextmanager
def shapes():
    """Gives a list that gets the name and the input shapes of each. What runs as written does not appear."""
    seen, apply, once = [], Machine._apply, Machine.forward_once

    def noting(machine, step, node, inputs):
        seen.append((node.op.name, [array.shape for array in inputs]))
        return apply(machine, step, node, inputs)

    def noting_once(machine, step):
        if step.is_first and step.reads:
            seen.append((step.stage.nodes[0].op.name, [value.shape for value in step.stage.nodes[0].inputs]))
        return once(machine, step)

    with mock.patch.object(Machine, "_apply", noting), mock.patch.object(Machine, "forward_once", noting_once):
        yield seen


def rows(seen, operator):
    """The lengths of the first input that this operator has had."""
    return {shapes[0][0] for name, shapes in seen if name == operator}
