"""One step of each family of the zoo, narrowed until it can be computed, at a half and a fifth of plain's peak."""

import functools

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from tests.support import nets
from tests.support.isolation import Crashed

from .training import Model, failure, is_within, kind_of, row, run

CLASSES, OBJECTS = ("a", "b", "c"), 3
SHARES = {"half": 0.5, "fifth": 0.2}


def _ready(net):
    net.collect_params(".*(gamma|moving_var)").setattr("init", mx.init.One())  # SSD's symbols bring no initializers
    net.collect_params(".*(beta|moving_mean)").setattr("init", mx.init.Zero())
    net.initialize(mx.init.Xavier(magnitude=4), force_reinit=True)
    return nets.in_mode(net, "static")


def _pictures(rows, side):
    return np.random.default_rng(0).standard_normal((rows, 3, side, side), np.float32)


def _objects(rows, side):
    """Boxes and classes. Their number varies, or a wrong normalisation would go unseen."""
    dice = np.random.RandomState(0)
    corners, sides = (dice.uniform(low * side, high * side, (rows, OBJECTS, 2)) for low, high in ((0, 0.4), (0.2, 0.5)))
    found = np.concatenate([corners, corners + sides, dice.randint(len(CLASSES), size=(rows, OBJECTS, 1))], axis=2)
    for at in range(rows):
        found[at, 1 + at % OBJECTS :] = -1
    return found.astype("float32")


def cross_entropy(net, x, y):
    return nets.cross_entropy(net(x), y)


def _classifier(net, rows=64, side=64):
    return Model(_ready(net), [(_pictures(rows, side), np.arange(rows, dtype="float32") % 10)], cross_entropy)


def resnet_v1():
    return _classifier(vision.ResNetV1(vision.BottleneckV1, [2, 2, 2], [16, 32, 64, 128], 10, thumbnail=True), side=40)


def resnet_v2():
    return _classifier(vision.ResNetV2(vision.BasicBlockV2, [3, 3, 3], [16, 16, 32, 64], 10, thumbnail=True), side=40)


def mobilenet():
    return _classifier(vision.mobilenet0_25(classes=10), side=128)


def densenet():
    net = vision.DenseNet(16, 8, [4, 4, 4], classes=10)  # its last pooling takes 7 by 7
    return _classifier(net, side=112)


def ssd(rows=48, side=128):
    from gluoncv import loss, model_zoo
    from gluoncv.model_zoo.ssd.target import SSDTargetGenerator

    layout = {"sizes": [20, 40, 70, 110], "ratios": [[1, 2, 0.5]] * 3, "steps": [8, 16, 32], "classes": CLASSES}
    net = _ready(model_zoo.SSD("mobilenet0.25", side, ["relu10_fwd", "relu22_fwd"], [32], **layout))
    with autograd.train_mode(), mx.cpu():
        twin = _ready(model_zoo.SSD("mobilenet0.25", side, ["relu10_fwd", "relu22_fwd"], [32], **layout))
        anchors, generator = twin(nd.ones((2, 3, side, side)))[2], SSDTargetGenerator(negative_mining_ratio=-1)
        each = [generator(anchors, None, one[None, :, :4], one[None, :, 4:]) for one in nd.array(_objects(rows, side))]
        targets = [np.concatenate([found[kind].asnumpy() for found in each]) for kind in (0, 1)]

    def loss_of(net, x, classes, boxes):
        return loss.SSDMultiBoxLoss()(*([each] for each in (*net(x)[:2], classes, boxes)))[0][0]

    return Model(net, [(_pictures(rows, side), *targets)], loss_of)


def yolo_v3(rows=48, side=128):
    from gluoncv import model_zoo
    from gluoncv.model_zoo.yolo.yolo_target import YOLOV3PrefetchTargetGenerator

    def build():
        base, anchors = model_zoo.get_mobilenet(0.25).features, [[10, 14, 16, 30], [30, 40, 60, 44], [70, 70, 99, 80]]
        return _ready(model_zoo.YOLOV3([base[:33], base[33:69], base[69:-2]], [16] * 3, anchors, [8, 16, 32], CLASSES))

    objects = _objects(rows, side)
    with autograd.train_mode(), mx.cpu():
        x, generator = nd.ones((1, 3, side, side)), YOLOV3PrefetchTargetGenerator(len(CLASSES))
        _, anchors, offsets, maps, *_ = build()(x)
        found = generator(x, maps, anchors, offsets, nd.array(objects[:, :, :4]), nd.array(objects[:, :, 4:]), None)
        targets = [each.asnumpy() for each in found]
    return Model(build(), [(_pictures(rows, side), objects[:, :, :4], *targets)], lambda net, *args: sum(net(*args)))


class _Fcn(gluon.HybridBlock):
    """GluonCV's, whose class insists on a backbone of 2,048 channels, on a narrow one."""

    def __init__(self, side):
        from gluoncv.model_zoo.fcn import _FCNHead

        super().__init__()
        features = vision.ResNetV1(vision.BottleneckV1, [3, 3], [32, 64, 128]).features
        self.early, self.late, self.side = features[:-2], features[-2], side
        self.head, self.aux = _FCNHead(128, len(CLASSES)), _FCNHead(64, len(CLASSES))
        for layer in (*self.head.block, *self.aux.block):
            if isinstance(layer, nn.Dropout):  # reversed rows would meet another mask
                layer._rate = 0

    def hybrid_forward(self, F, x):
        early = self.early(x)
        scores = self.head(self.late(early)), self.aux(early)
        return tuple(F.contrib.BilinearResize2D(each, height=self.side, width=self.side) for each in scores)


def fcn(rows=48, side=96):
    from gluoncv.loss import MixSoftmaxCrossEntropyLoss

    masks = np.random.RandomState(0).randint(-1, len(CLASSES), (rows, side, side)).astype("float32")
    loss = MixSoftmaxCrossEntropyLoss(aux=True)
    return Model(_ready(_Fcn(side)), [(_pictures(rows, side), masks)], lambda net, x, y: loss(*net(x), y))


NETS = {build.__name__: build for build in (resnet_v1, resnet_v2, mobilenet, densenet, ssd, yolo_v3, fcn)}


def _report(name, device):
    build = NETS[name]
    plain, reverse = run(build, device), run(build, device, is_reversed=True)
    floors = [nets.error(reverse.gradient, plain.gradient), nets.error(reverse.statistics, plain.statistics)]
    for label, share in SHARES.items():
        room = int(share * plain.peak)
        report = functools.partial(row, name, device, f"{plain.peak >> 20}", f"{label}, {room >> 20}")
        try:
            found = run(build, device, room)
        except (AssertionError, Crashed) as error:
            report(failure(error))
            yield False
            continue
        errors = nets.error(found.gradient, plain.gradient), nets.error(found.statistics, plain.statistics)
        has_fitted = not found.refusals and (found.peak <= room or device == "card")
        holds = found.plan.is_exact and has_fitted and all(map(is_within, errors, floors))
        distances = (f"{error:.1e} ({floor:.1e})" for error, floor in zip(errors, floors))
        report(found.peak >> 20, kind_of(found.plan), *distances, found.refusals, "yes" if holds else "NO")
        yield holds


def main(*words):
    devices = [word for word in words if word in ("cpu", "card")] or ["cpu", "card"]
    names = [word for word in words if word not in devices] or NETS
    results = "Plan", "Gradient (floor)", "Statistics (floor)", "Refused", "Holds"
    row("Net", "Device", "Plain, MiB", "Room, MiB", "Peak, MiB", *results, is_header=True)
    verdicts = [holds for device in devices for name in names for holds in _report(name, device)]
    return not all(verdicts)
