"""The operators that plans really run."""

import contextlib
from unittest import mock

from autofit.execution.executor import Executor


@contextlib.contextmanager
def before_each(action):
    """Calls `action` with each node that is about to be queued, whether it is compiled or not."""
    forward, once = Executor._forward, Executor._forward_once

    def noting(executor, step, *rest):
        for node in step.nodes:
            action(node)
        return forward(executor, step, *rest)

    def noting_once(executor, step, *rest):
        if step.is_first and step.reads:
            action(step.stage.nodes[0])
        return once(executor, step, *rest)

    with mock.patch.object(Executor, "_forward", noting), mock.patch.object(Executor, "_forward_once", noting_once):
        yield


@contextlib.contextmanager
def shapes():
    """Gives a list that gets the name and the input shapes of each. What runs eagerly does not appear."""
    seen = []
    with before_each(lambda node: seen.append((node.op.name, [value.shape for value in node.inputs]))):
        yield seen


def rows(seen, operator):
    """The lengths of the first input that this operator has had."""
    return {shapes[0][0] for name, shapes in seen if name == operator}
