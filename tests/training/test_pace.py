"""`benchmarks.pace` runs, on a small model. Nothing here depends on its times."""

import sys

import pytest
from mxnet import nd
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from benchmarks.pace import __main__ as pace
from benchmarks.pace.measuring import Run, Step, run
from benchmarks.pace.models import Model
from benchmarks.pace.programs import Case, Program, checkpoints, parts
from tests.support.nets import cross_entropy, stack


def mlp(rows):
    net, labels = stack(*(nn.Dense(256, "tanh") for _ in range(8))), nd.zeros(rows)
    return Model(net, nd.zeros((rows, 16)), lambda out: cross_entropy(out, labels))


def resnet(rows):
    net = vision.ResNetV1(vision.BasicBlockV1, [12], [16, 16], classes=10)
    return Model(net, nd.zeros((rows, 3, 64, 64)), lambda out: out.sum())


@pytest.fixture
def table(monkeypatch, capsys):
    """Runs the command on the MLP with one case, and returns whether it fails and its row."""

    def of(case):
        monkeypatch.setitem(pace.PROGRAMS, "mlp", Program(mlp, 32_768, [case]))
        monkeypatch.setattr(sys, "argv", ["pace", "mlp", "--steps", "2"])
        monkeypatch.setattr(pace, "MOST_MISPREDICTED", float("inf"))  # which would depend on the times
        fails = pace.main()
        headers, _, row = ([cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines())
        return fails, dict(zip(headers, row))

    return of


def test_a_row_compares_autofit_and_the_loop_by_hand_with_plain_gluon(table):
    fails, row = table(Case(0.5, by_hand=parts(4)))
    assert not fails and row["Refused"] == "0" and row["Target"] == "", row
    assert (
        float(row["Step over plain"]) > 0 and float(row["Expected"]) > 1 and row["By hand"].endswith(" with 4 parts")
    ), row


def test_a_card_that_is_too_small_is_a_fault(table):
    fails, row = table(Case(-0.02))  # even the libraries' share is cut
    assert fails and row["Faults"] and row["Step over plain"] == "", row


def test_checkpoints_by_hand_trade_work_for_memory():
    program = Program(resnet, 256)
    plain, by_hand = run(program, 2), run(program, 2, loop=checkpoints(10).loop)
    assert by_hand.need < plain.need and by_hand.steady.busy_seconds > plain.steady.busy_seconds


@pytest.mark.parametrize(("seconds", "steady"), [([9, 1], 1), ([9, 8, 7, 1, 3, 2], 2)])
def test_only_the_last_steps_are_steady(seconds, steady):
    assert Run([Step(each, 0, 0, 0) for each in seconds], 0, 0, 0, None).steady.seconds == steady
