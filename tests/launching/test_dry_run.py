"""`autofit run --dry-run`: each row of its table is tried by a real run."""

import os
import re
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

from ..support import simgpu
from .test_run import run, script  # noqa: F401

IN_THE_REPOSITORY = {"PYTHONPATH": str(Path(__file__).parents[2])}
NET = """
    from mxnet import autograd, gluon, nd
    from tests.support import nets
    net, x, y = nets.ready(nets.conv, "hybrid"), nets.numbers(32, 3, 48, 48), nets.labels(10, 32)
"""
TRAINING = """
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    try:
        with autograd.record():
            loss = nets.cross_entropy(net(x), y)
        {before}
        loss.backward()
        trainer.step(32)
    finally:
        net.save_parameters("saved")
"""


def table(output):
    rows = re.findall(r"^ *(\d+)MiB +(.+?) +([\d.]+) x +\d.*$", output, re.MULTILINE)
    return [(int(limit), strategy, float(slowdown)) for limit, strategy, slowdown in rows]


@pytest.fixture
def started(script, tmp_path):  # noqa: F811
    return lambda *parts, flags: run(*flags.split(), script(*parts), env=IN_THE_REPOSITORY, cwd=tmp_path)


def test_it_shows_the_plan_and_the_limits_and_saves_nothing(started, tmp_path):
    training = TRAINING.format(before="")
    done = started(NET, training, flags="--dry-run --memory-limit 16MiB --plot curve.svg")
    assert done.returncode == 0 and not (tmp_path / "saved").exists(), done.stderr
    assert re.search(r"strategy: +micro-batches\n.*budget: +16 MiB\n.*group 1: ", done.stdout, re.DOTALL)
    assert "untouched" in "".join(ElementTree.parse(tmp_path / "curve.svg").getroot().itertext())
    least, *_, untouched = rows = table(done.stdout)
    assert rows == sorted(rows) and least[2] > untouched[2] == 1 and untouched[1] == "untouched"
    assert "DoesNotFitError" in started(NET, training, flags=f"--memory-limit {least[0] - 2}MiB").stderr
    assert started(NET, training, flags=f"--memory-limit {least[0]}MiB").returncode == 0
    assert "the whole batch fits\n" in started(NET, training, flags=f"--memory-limit {untouched[0]}MiB").stderr


@pytest.mark.parametrize("before", ["", "print(loss.mean().asscalar())"], ids=["at once", "after a read"])
def test_it_says_why_nothing_fits(started, before):
    done = started(NET, TRAINING.format(before=before), flags="--dry-run --memory-limit 1MiB")
    assert done.returncode == 0 and "No plan fits." in done.stdout, done.stderr
    offered = int(re.search(r"--memory-limit (\d+)MiB", done.stdout)[1])
    assert abs(offered - table(done.stdout)[0][0]) <= 1


@pytest.mark.parametrize(
    "read", ["net(x).argmax(axis=1).asnumpy()", "net(x).wait_to_read()", "o = net(x); nd.waitall()"]
)
def test_a_script_that_only_predicts_ends_at_its_first_read(started, read):
    done = started(NET, f"{read}\nprint('went on')", flags="--dry-run --memory-limit 12MiB")
    assert done.returncode == 0 and "went on" not in done.stdout, done.stderr
    assert re.search(r"strategy: +micro-batches", done.stdout) and table(done.stdout)[-1][1] == "untouched"


def test_a_first_call_for_shapes_is_not_taken_for_prediction(started):
    done = started(NET, "net(x[:1]).asnumpy()\n", TRAINING.format(before=""), flags="--dry-run")
    assert re.search(r"batch: +32\n", done.stdout) and "the whole batch fits" in done.stdout, done.stderr


def test_a_script_that_could_train_and_does_not_ends_at_its_second_batch(started):
    predicting = """
        def train():
            gluon.Trainer(net.collect_params(), "sgd")
        for batch in range(5):
            net(x).asnumpy()
            print("batch", batch)
    """
    done = started(NET, predicting, flags="--dry-run")
    assert (
        done.returncode == 0
        and re.findall(r"^batch \d", done.stdout, re.MULTILINE) == ["batch 0"]
        and table(done.stdout)
    )


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [("--plot a.png", "add --dry-run"), ("--dry-run --plot a.doc", ".png"), ("--dry-run --plot no/a.png", "folder")],
)
def test_a_plot_that_cannot_be_made_is_refused_before_the_script_runs(started, flags, complaint):
    done = started("print('ran')", flags=flags)
    assert done.returncode == 1 and complaint in done.stderr and not done.stdout


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [
        ("raise ValueError", "the script did not finish, before its first update."),
        ("trainer.step(32); sys.exit(3)", "the script did not finish, after its first update."),
        ("pass", "no Trainer made an update."),
    ],
)
def test_a_run_that_made_no_model_is_not_called_exact(started, ending, verdict):
    begun = 'trainer = gluon.Trainer(net.collect_params(), "sgd")\nnets.backward(net, x, y)\n'
    assert started(NET, begun, ending, flags="").stderr.splitlines()[-1] == f"autofit run: {verdict}"


def test_two_like_cards_are_shown_once(script):  # noqa: F811
    on_two_cards = """
        import mxnet as mx
        from tests.support import nets
        cards, net = [mx.gpu(0), mx.gpu(1)], nets.conv()
        net.initialize(ctx=cards)
        with mx.autograd.record():
            losses = [net(mx.nd.ones((32, 3, 48, 48), card)).sum() for card in cards]
        mx.autograd.backward(losses)
    """
    env = {**simgpu.environment(), "SIMGPU_CARDS": "2"}
    env["PYTHONPATH"] = os.pathsep.join([env["PYTHONPATH"], IN_THE_REPOSITORY["PYTHONPATH"]])
    done = run("--dry-run", "--memory-limit", "40MiB", script(on_two_cards), env=env)
    assert re.search(r"gpu\(\d\) and gpu\(\d\)\n", done.stdout) and done.stdout.count("on the host") == 1, done.stderr
