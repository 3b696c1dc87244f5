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


def start(folder, started, batches, has_values, is_perturbed):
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
    if is_perturbed:
        stand_ins.perturb_weights()
        stand_ins.reverse_rows()
    found, plans, values = {"updates": 0}, {}, Values()

    @stand_ins.wrap(gluon.Trainer, "step")
    def _(step, trainer, *args, **kwargs):
        if has_values:
            values.before_update(trainer)
        step(trainer, *args, **kwargs)
        if not found["updates"]:
            mx.nd.waitall()
            found.update(first_update=time.time() - started, first_update_cpu=time.process_time())
        found["updates"] += 1
        plans.update(dict.fromkeys(_latest_plans()))

    @atexit.register
    def _():
        plans.update(dict.fromkeys(_latest_plans()))
        figures = card.read()
        found.update(driver_peak=figures.peak, refusals=figures.refusals, cpu=time.process_time())
        found["plans"] = _described(plans) if plans else []
        Path(folder, "probe.json").write_text(json.dumps(found))
        if has_values and found["updates"]:
            values.save(Path(folder, "values.npz"))
