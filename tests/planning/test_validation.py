"""Each check refuses a program that a faulty search might make."""

from dataclasses import replace

import pytest

import autofit
from autofit.graph.nodes import Operator
from autofit.graph.rows import Rows
from autofit.planning.micro_batches import MicroBatches
from autofit.planning.planner import Planner
from autofit.planning.program import Action
from autofit.planning.scheduling import schedule
from autofit.planning.strategies import Checkpoint, Whole
from autofit.planning.validation import validate
from autofit.splitting.assignment import assign_rows
from tests.support import nets

from .test_planner import SETTING, chain


def program_of(graph, *stages):
    program = schedule(graph, stages, SETTING)
    assert program.need > 0
    return program


def in_parts(graph, sizes=(4, 4), **changed):
    splits = assign_rows(graph).splits
    splits[graph.nodes[1]] = splits[graph.nodes[1]]._replace(**changed)
    return program_of(graph, MicroBatches(graph.nodes, splits, sizes))


def recomputed(graph):
    return program_of(graph, Checkpoint(graph.nodes[:2]), Whole(graph.nodes[2:]))


def with_operator(name, **attrs):
    graph = chain(8, [16, 16])
    graph.nodes[1].op = Operator(name, attrs)
    return graph


def with_steps(change):
    program = recomputed(chain(8, [16, 16]))
    return replace(program, steps=change(list(program.steps)))


def offloading_an_input():
    program = recomputed(chain(8, [16, 16]))
    return replace(program, config=replace(SETTING, offloaded=set(program.graph.entries)))


def without_its_target():
    program = recomputed(chain(8, [16, 16]))
    return replace(program, graph=replace(program.graph, targets=program.graph.nodes[0].outputs))


FAULTS = {
    "statistics from a part alone": lambda: in_parts(chain(8, [16], batchnorm=True)),
    "do not cover its rows once": lambda: in_parts(chain(8, [16]), (4, 3)),
    "reads more of": lambda: in_parts(chain(8, [16]), inputs=(Rows(1, 1, 8),), outputs=(Rows(1, 1, 8),)),
    "shuffle may run twice": lambda: recomputed(with_operator("_shuffle")),
    "of_a_plugin may run twice": lambda: recomputed(with_operator("_of_a_plugin")),
    "effects of adam_update": lambda: program_of(graph := with_operator("adam_update"), Whole(graph.nodes)),
    "in no stage": lambda: program_of(graph := chain(8, [16, 16]), Whole(graph.nodes[1:])),
    "read before it exists": lambda: with_steps(lambda steps: steps[1:]),
    "lacks a share": lambda: with_steps(lambda steps: steps[:-1]),
    "twice": lambda: with_steps(lambda steps: steps + steps[-1:]),
    "before it is complete": lambda: with_steps(lambda steps: [steps[0], steps[2], steps[1]]),
    "script's array": offloading_an_input,
    "not kept": without_its_target,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_program_is_refused(fault):
    with pytest.raises(autofit.SplitError, match=fault):
        validate(FAULTS[fault](), None)


def test_sound_programs_pass_within_their_room():
    for program in (in_parts(chain(8, [16])), recomputed(chain(8, [16, 16], batchnorm=True))):
        assert Action.REPLAY in {step.action for step in program.steps}
        validate(program, program.need)
        with pytest.raises(autofit.SplitError, match="passes the room"):
            validate(program, program.need - 1)
    validate(FAULTS["statistics from a part alone"](), None, may_split_batchnorm=True)


def test_nothing_runs_of_a_search_that_forgets_batchnorm(monkeypatch):
    begin = Planner.__init__
    monkeypatch.setattr(
        Planner, "__init__", lambda self, *args: begin(self, *args[:2], replace(args[2], batchnorm="per_micro_batch"))
    )
    net = nets.ready(lambda: nets.conv(live=True))
    with autofit.Trainer(net, "sgd", micro_batch=2), pytest.raises(autofit.SplitError, match="from a part alone"):
        nets.backward(net, nets.numbers(4, 3, 4, 4), nets.labels(10, 4))
    assert not nets.gradient(net).any()
