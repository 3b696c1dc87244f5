"""Estimates against the allocator's true peak: `python -m benchmarks.estimates [--held-out] [--card] [NET ...]`.

Every figure comes from a fresh process. The truth is the most that plain Gluon holds through `posix_memalign` in a few
steps with Adam. That peak then serves as the limit for `max_batch`, whose answer is trained under a real cap.
On the simulated card the truth is the driver's count without a pool, and the cap is a card with that much room.
"""

import argparse
import statistics
import time
import warnings
from unittest import mock

import mxnet as mx
from tabulate import tabulate

import autofit
from autofit.internals.graphs import is_in_graph
from autofit.internals.nesting import flatten
from tests.support import card, memcap
from tests.support.isolation import isolated

from .estimate_nets import DEVELOPMENT, HELD_OUT

NETS = {**DEVELOPMENT, **HELD_OUT}
METHODS = ("measured", "shapes")
STEPS = 4
# MXNet's four workspaces take turns. Where a step's turns line up only some grow, until anything else takes a turn, as
# in a real run the log or the validation does.
STEPS_WITH_A_LOG = 3
CARD_MIB = 16_000
WITHOUT_VALUES = {"SIMGPU_VALUES_MIB": 0.01}


def _train(net, batch, rows):
    loss_fn, trainer = mx.gluon.loss.SoftmaxCrossEntropyLoss(), mx.gluon.Trainer(net.collect_params(), "adam")
    for step in range(STEPS + STEPS_WITH_A_LOG):
        if step >= STEPS:
            batch.mean()
        with mx.autograd.record():
            losses = [loss_fn(y, mx.nd.zeros(y.shape[:-1])) for y in flatten(net(batch))[0] if is_in_graph(y)]
        mx.autograd.backward(losses)
        trainer.step(rows)
        mx.nd.waitall()


def _infer(net, batch):
    for _ in range(STEPS):
        net(batch)
        mx.nd.waitall()
        time.sleep(0.05)  # the engine frees a pass's last arrays after the wait, in a race with the next pass


def true_peak(name, rows, training=True, recompute=False, cap=0):
    """None if an allocation is refused."""
    warnings.simplefilter("ignore")  # GluonCV's constructors
    memcap.set_cap(cap)
    net, batch = NETS[name].net(), NETS[name].batch(rows)
    try:
        if recompute:
            # autofit probes the allocator for room, with blocks that it never touches.
            with mock.patch("autofit.devices.cpu.Cpu.grants", return_value=True):
                _train(autofit.recompute(net), batch, rows)
        elif training:
            _train(net, batch, rows)
        else:
            _infer(net, batch)
    except mx.MXNetError:
        if not memcap.refusals():
            raise
    return None if memcap.refusals() else memcap.peak()


def estimated(name, method, limit, **options):
    warnings.simplefilter("ignore")
    case = NETS[name]
    found = autofit.estimate(case.net(), case.batch(2), optimizer="adam", method=method, **options)
    assert case.rows >= 16 * max(found.tried, default=0)
    return found.peak_bytes(case.rows), found.max_batch(limit)


def peak_on_card(name, rows, room=0):
    """Beyond CUDA's context and the libraries' handles. None if an allocation is refused."""
    warnings.simplefilter("ignore")
    with mx.gpu():
        if room:
            card.others_hold((CARD_MIB - card.FIXED_MIB) * memcap.MIB - room)
        try:
            _train(NETS[name].net(), NETS[name].batch(rows), rows)
        except mx.MXNetError:
            if not card.read().refusals:
                raise
    return None if card.read().refusals else card.read().peak - card.FIXED_MIB * memcap.MIB


def estimated_on_card(*args):
    with mx.gpu():
        return estimated(*args)


def judge_on_card(name, readings=1):
    """The truth is the least of the readings, since memory that the engine frees late only adds to a peak."""

    def run(function, *args, **env):
        return card.on_card(function, name, *args, mib=CARD_MIB, env={**WITHOUT_VALUES, **env})

    truth = min(run(peak_on_card, NETS[name].rows, MXNET_GPU_MEM_POOL_TYPE="Unpooled") for _ in range(readings))
    row = {"net": name, "batch": NETS[name].rows, "true MiB": round(truth / memcap.MIB)}
    for method in METHODS:
        peak, rows = run(estimated_on_card, method, truth)
        row[method] = peak / truth - 1
        row[f"max_batch, {method}"] = f"{rows}" + ("" if run(peak_on_card, rows, truth) else ", refused")
    return row


def _true_largest(name, limit, **options):
    """To 1%, rounded up."""
    rows = NETS[name].rows
    stride = max(1, rows // 100)
    while isolated(true_peak, name, rows + stride, seconds=900, **options) <= limit:
        rows += stride
    return rows + stride - 1


def judge(name, with_max_batch, **options):
    truth = isolated(true_peak, name, NETS[name].rows, seconds=900, **options)
    largest = _true_largest(name, truth, **options) if with_max_batch else None
    row, trains = {"net": name, "batch": NETS[name].rows, "true MiB": round(truth / memcap.MIB)}, {}
    for method in METHODS:
        peak, rows = isolated(estimated, name, method, truth, seconds=900, **options)
        row[method] = peak / truth - 1
        row[f"max_batch, {method}"] = rows
        if with_max_batch:
            if rows not in trains:
                trains[rows] = isolated(true_peak, name, rows, cap=truth, seconds=900, **options) is not None
            row[f"max_batch, {method}"] = f"{rows} of {largest}" + ("" if trains[rows] else ", refused")
    return row


def seconds_from_shapes(rows):
    estimate, net = autofit.estimate, mx.gluon.model_zoo.vision.resnet50_v1()
    net.hybridize()
    start = time.perf_counter()
    estimate(net, (rows, 3, 224, 224), method="shapes").peak_bytes(rows)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", metavar="NET")
    parser.add_argument("--held-out", action="store_true", help="the nets that had no part in making the method")
    parser.add_argument("--max-batch", action="store_true", help="also train the largest batch under a cap")
    parser.add_argument("--card", action="store_true", help="plain training on the simulated card")
    parser.add_argument("--inference", action="store_true")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--time", action="store_true", help="only time an estimate for ResNet-50 from shapes")
    args = parser.parse_args()
    if args.time:
        for size in (1, 32, 1024):
            seconds = statistics.median(isolated(seconds_from_shapes, size) for _ in range(5))
            print(f"batch size {size}: {seconds:.2f} s")
        return
    rows = []
    for name in args.nets or (HELD_OUT if args.held_out else DEVELOPMENT):
        options = {"training": not args.inference, "recompute": args.recompute}
        rows.append(judge_on_card(name) if args.card else judge(name, args.max_batch, **options))
        print(rows[-1], flush=True)
    print(tabulate(rows, "keys", "github", floatfmt="+.1%"))
    for method in METHODS:
        errors = [abs(row[method]) for row in rows]
        print(f"{method}: median {statistics.median(errors):.1%}, worst {max(errors):.1%}")


if __name__ == "__main__":
    main()
