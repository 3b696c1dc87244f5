"""A long run holds steady memory, by the allocator's count, whatever the script does between its epochs."""

import gc
import weakref

import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from autofit import session
from benchmarks.programs.measuring import Gauge
from tests.support import memcap
from tests.support.isolation import isolated
from tests.support.memcap import MIB
from tests.support.nets import backward, labels, numbers, ready, stack
from tests.support.sampling import pairs
from tests.support.scenarios import quiet

EPOCHS, SETTLED = 11, 4  # MXNet takes turns among four workspaces, and the last of them has grown by then
LIMITS = {"as written": 200 * MIB, "by a plan": 20 * MIB}


def tagger():
    """1 MiB of weights, and 30 MiB for a step."""
    hidden = (nn.Dense(64, "tanh", flatten=False) for _ in range(3))
    return stack(nn.Embedding(4096, 64), *hidden, nn.HybridLambda(lambda F, x: x.mean(axis=1)))


class Script:
    def __init__(self):
        self.length = 256
        self.build()

    def build(self):
        self.net = ready(tagger, "hybrid")
        self.trainer = gluon.Trainer(self.net.collect_params(), "adam")

    def epoch(self):
        x = labels(4096, 64, self.length)
        for _ in range(2):
            backward(self.net, x, labels(10, 64))
            self.trainer.step(64)
        self.net(x).argmax(axis=1).asnumpy()


def hybridizes_again(script, epoch):
    script.net.hybridize(static_alloc=epoch % 2 == 0)


def changes_shape(script, epoch):
    script.length = 256 - epoch


def builds_a_new_net(script, epoch):
    script.build()


def makes_a_new_trainer(script, epoch):
    script.trainer = gluon.Trainer(script.net.collect_params(), "adam")


def long_run(between, limit):
    """What is alive after each epoch, the peak, and the last plan."""
    quiet()
    gauge, alive = Gauge(False), []
    with autofit.enable(memory_limit=limit):
        script = Script()
        for epoch in range(EPOCHS):
            between(script, epoch)
            gc.collect()  # Gluon's blocks are in cycles
            script.epoch()
            nd.waitall()
            alive.append(memcap.live())
        return alive, gauge.peak, session.running().runtime.reporter.plans[f"HybridSequential ({script.net.name})"]


@pytest.mark.parametrize(
    ("between", "way"), pairs([hybridizes_again, changes_shape, builds_a_new_net, makes_a_new_trainer], LIMITS)
)
def test_a_long_run_holds_steady_memory(between, way):
    alive, peak, plan = isolated(long_run, between, LIMITS[way])
    assert (len(plan.sizes) > 1) == (way == "by a plan")
    assert peak <= LIMITS[way]
    # One copy of the weights left behind in each epoch would add 5 MiB.
    assert max(alive[-2:]) < max(alive[SETTLED : SETTLED + 2]) + 1.5 * MIB


def with_a_teacher_at_first(limit):
    """Gives whether the teacher is gone, what its going freed, and the student's plans with it and without."""
    quiet()
    student, teacher = (
        ready(tagger, "hybrid"),
        ready(lambda: stack(*(nn.Dense(units) for units in (*[512] * 8, 64))), "hybrid"),
    )
    trainer, x, plans = autofit.Trainer(student, "sgd", memory_limit=limit), labels(4096, 64, 256), []

    def step(aim):
        with autograd.record():
            loss = (student(x) - aim).square().mean(axis=1)
        loss.backward()
        trainer.step(64)
        nd.waitall()
        plans.append(trainer.plan)

    step(teacher(numbers(64, 512)))
    before, reference = memcap.live(), weakref.ref(teacher[0].weight)
    del teacher
    gc.collect()
    nd.waitall()
    freed = before - memcap.live()
    step(0)
    return reference() is None, freed, plans


def test_a_dropped_teacher_is_freed_and_its_room_is_used():
    is_gone, freed, (before, after) = isolated(with_a_teacher_at_first, 32 * MIB)
    assert is_gone and freed > 15 * MIB
    assert after.micro_batch > before.micro_batch
