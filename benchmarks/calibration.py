"""The simulated card's clock against a real V100: its modelled work, over the time that MXNet publishes.

The figures are from docs/static_site/src/pages/api/faq/perf.md at MXNet's tag 1.9.1, where they were taken with
MXNet 1.2.0.rc1 and cuDNN 7.0.5. The clock's constants come from ResNet-50's training alone. No wall clock is read, so
load does not disturb the result.
"""

import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.gluon.model_zoo import vision
from tabulate import tabulate

from tests.support import card

V100_MIB = 32_000
BATCHES = (1, 8, 32, 128)
PICTURES_A_SECOND = {
    ("training", "resnet50_v2", 224): (34.54, 174.81, 298.51, 363.69),
    ("training", "inceptionv3", 299): (21.83, 118.43, 214.48, 253.68),
    ("predicting", "resnet152_v2", 224): (61.38, 294.19, 451.82, 511.79),
    ("predicting", "vgg16", 224): (205.16, 420.26, 708.43, 703.30),
}


def modelled_seconds(job, name, side):
    """The work of one step, at each batch size."""
    with mx.gpu():
        net = vision.get_model(name)
        net.initialize(mx.init.Zero())
        net.hybridize()
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9})

        def step(batch):
            before, x = card.busy_seconds().compute, nd.empty((batch, 3, side, side))
            if job == "training":
                with autograd.record():
                    out = net(x)
                out.backward()
                trainer.step(batch)
            else:
                net(x)
            nd.waitall()
            return card.busy_seconds().compute - before

        step(1)  # the first step also initialises the parameters and the momentum
        return [step(batch) for batch in BATCHES]


def main():
    settings = {**card.CLOCKED, "MXNET_USE_FUSION": 0}  # MXNet 1.2 had no fusion
    rows = []
    for (job, name, side), rates in PICTURES_A_SECOND.items():
        modelled = card.on_card(modelled_seconds, job, name, side, mib=V100_MIB, env=settings)
        ratios = [seconds * rate / batch for seconds, rate, batch in zip(modelled, rates, BATCHES)]
        rows.append([f"{name}, {job}", *ratios])
    headers = ["Modelled time over the real card's", *(f"Batch {batch}" for batch in BATCHES)]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
