"""In the script's process: measures the run, and at its exit writes `probe.json` and `values.npz`."""

import atexit
import json
import os
import sys
import threading
import time
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon

from tests.support import card

from . import stand_ins

_GRACE_SECONDS = 10


def _is_statistic(param):
    return param.name.endswith(("running_mean", "running_var", "moving_mean", "moving_var"))


def _flat(arrays):
    return np.concatenate([np.zeros(0, "float32"), *(each.asnumpy().ravel() for each in arrays)])


class Values:
    """Each trainer's first gradient, how far its weights have moved in the end, and the running statistics."""

    def __init__(self):
        self._seen, self._weights, self._statistics, self._initial, self._gradients = set(), [], [], [], []

    def before_update(self, trainer):
        if id(trainer) not in self._seen:
            self._seen.add(id(trainer))
            params = [each for each in trainer._params if each._data is not None]
            weights = [each for each in params if each.grad_req != "null"]
            self._weights += weights
            self._statistics += filter(_is_statistic, params)
            self._initial.append(_flat(each.list_data()[0] for each in weights))
            self._gradients.append(_flat(each.list_grad()[0] for each in weights))

    def save(self, path):
        np.savez(
            path,
            gradient=np.concatenate(self._gradients),
            weights=_flat(each.list_data()[0] for each in self._weights) - np.concatenate(self._initial),
            statistics=_flat(
                each.list_data()[0].copyto(mx.cpu()) - each.name.endswith("var") for each in self._statistics
            ),
        )


class Stopwatch:
    """The seconds of each step, by whom it updates: from the first recording until the card has finished the update.

    So loading a batch is left out, which would hide the cost of a plan behind that of the script's augmentation.
    """

    def __init__(self):
        self._started, self._seconds = None, {}

    def start(self):
        self._started = self._started or time.perf_counter()

    def stop(self, owner):
        mx.nd.waitall()
        if self._started:
            self._seconds.setdefault(owner, []).append(time.perf_counter() - self._started)
        self._started = None

    def steps(self):
        return list(self._seconds.values())


def _latest_plans():
    session = sys.modules.get("autofit.session")
    running = session and session.running()
    return list(running.runtime.reporter.plans.items()) if running else []


def _described(plans):
    from benchmarks.batchnorm.training import kind_of

    def kind(plan):
        return "as written" if plan.reason == "the whole batch fits" else kind_of(plan)

    return [{"net": net, "kind": kind(plan), "is_exact": plan.is_exact, "line": plan.one_line()} for net, plan in plans]


def _end_after_failure():
    """The worker threads of GluonCV's `Parallel` would keep a script that has failed alive for ever."""

    @stand_ins.wrap(sys, "excepthook")
    def _(report, *error):
        report(*error)
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [1])
        timer.daemon = True
        timer.start()


def start(folder, started, batches, has_values, noise_seed):
    _end_after_failure()
    stand_ins.seed()
    stand_ins.stay_offline()
    stand_ins.restore_old_names()
    stand_ins.shorten_epochs(batches)
    if has_values:
        stand_ins.drop_nothing()
        os.environ["MXNET_GPU_MEM_POOL_TYPE"] = "Unpooled"  # Faster R-CNN has set its own
    else:
        stand_ins.read_zeros()
    if noise_seed is not None:
        stand_ins.perturb_weights(noise_seed)
        stand_ins.reverse_rows()
    found, plans, values, stopwatch = {"updates": 0}, {}, Values(), Stopwatch()

    @stand_ins.wrap(mx.autograd, "record")
    def _(record, *args, **kwargs):
        stopwatch.start()
        return record(*args, **kwargs)

    @stand_ins.wrap(gluon.Trainer, "step")
    def _(step, trainer, *args, **kwargs):
        if has_values:
            values.before_update(trainer)
        stopwatch.start()  # a second Trainer may follow the first without another recording
        step(trainer, *args, **kwargs)
        stopwatch.stop(id(trainer))
        if not found["updates"]:
            found.update(first_update=time.time() - started, first_update_cpu=time.process_time())
        found["updates"] += 1
        plans.update(dict.fromkeys(_latest_plans()))

    scores = []
    if "sockeye.translate" in sys.modules:

        @stand_ins.wrap(sys.modules["sockeye.inference"].Translator, "translate")
        def _(translate, translator, *args, **kwargs):
            stopwatch.start()
            outputs = translate(translator, *args, **kwargs)
            stopwatch.stop(id(translator))
            scores.extend(each.score for each in outputs)
            return outputs

    @atexit.register
    def _():
        plans.update(dict.fromkeys(_latest_plans()))
        figures = card.read()
        found.update(driver_peak=figures.peak, refusals=figures.refusals, cpu=time.process_time())
        found["steps"] = stopwatch.steps()
        found["plans"] = _described(plans) if plans else []
        Path(folder, "probe.json").write_text(json.dumps(found))
        if has_values and found["updates"]:
            values.save(Path(folder, "values.npz"))
        elif has_values and scores:
            np.savez(Path(folder, "values.npz"), scores=scores)
