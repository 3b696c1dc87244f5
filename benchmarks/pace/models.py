"""Each model at its real size, for a batch of so many rows. The data are zeros, since a clocked card has no values."""

from typing import Callable, NamedTuple, Optional

from mxnet import gluon, nd
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from tests.support.nets import cross_entropy

from . import nets

MOMENTUM = "sgd", {"learning_rate": 0.01, "momentum": 0.9}
SSD_ANCHORS = 6132  # in a picture of 512 by 512


class Model(NamedTuple):
    net: gluon.Block
    x: nd.NDArray
    loss: Callable  # of the net's output
    optimizer: tuple = MOMENTUM  # its name and its settings
    max_norm: Optional[float] = None  # of all gradients together


def classifier(name, rows, side=224, dtype="float32"):
    net, labels = vision.get_model(name), nd.zeros(rows)
    net.cast(dtype)
    x = nd.zeros((rows, 3, side, side), dtype=dtype)
    return Model(net, x, lambda out: cross_entropy(out.astype("float32", copy=False), labels))


def frozen_classifier(name, rows, side=224):
    """Its BatchNorm uses the running statistics, as in fine-tuning."""

    def freeze(block):
        if isinstance(block, nn.BatchNorm):
            block._kwargs["use_global_stats"] = True

    model = classifier(name, rows, side)
    model.net.apply(freeze)
    return model


def bert_base(rows):
    net, labels = nets.transformer(30_000, 768, layers=12, heads=12), nd.zeros(rows)
    return Model(net, nd.zeros((256, rows)), lambda out: cross_entropy(out.mean(axis=0), labels), ("adam", {}))


def deep_transformer(rows):
    net, labels = nets.transformer(30_000, 1024, layers=24, heads=16), nd.zeros(rows)
    return Model(net, nd.zeros((128, rows)), lambda out: cross_entropy(out.mean(axis=0), labels), ("adam", {}), 1.0)


def word_model(rows, vocabulary=33_000):
    net, words = nets.WordModel(vocabulary, 650, dropout=0.5), nd.zeros((35, rows))
    return Model(net, words, lambda out: cross_entropy(out, words.reshape(-1)).mean(), ("sgd", {}), max_norm=0.25)


def ssd(rows):
    # GluonCV takes seconds to import, which the other models are spared.
    from gluoncv import loss, model_zoo

    net, x = model_zoo.get_model("ssd_512_resnet50_v1_voc", pretrained_base=False), nd.zeros((rows, 3, 512, 512))
    classes, boxes = nd.zeros((rows, SSD_ANCHORS)), nd.zeros((rows, SSD_ANCHORS, 4))
    # The card reads no positive anchor, and without a least number of negatives the loss would then skip its work.
    multibox = loss.SSDMultiBoxLoss(min_hard_negatives=1)
    return Model(net, x, lambda out: multibox(out[0], out[1], classes, boxes)[0][0])


# A batch of one


def _segmenter(net, *sides):
    labels, loss = nd.zeros((1, *sides)), gluon.loss.SoftmaxCrossEntropyLoss(axis=1)
    return Model(net, nd.zeros((1, 1, *sides)), lambda out: loss(out, labels))


def unet(height, width=2048):
    return _segmenter(nets.UNet(64, 4, nn.BatchNorm), height, width)


def unet_on_a_volume(side):
    return _segmenter(nets.UNet(32, 3, nn.InstanceNorm, dims=3), side, side, side)


def slide(side):
    return frozen_classifier("resnet50_v1", 1, side)


def long_text(tokens):
    net, words = nets.transformer(1000, 512, layers=6, heads=8), nd.zeros((tokens, 1))
    return Model(net, words, lambda out: cross_entropy(out.reshape((-3, 0)), words.reshape(-1)), ("adam", {}))


def long_recording(steps):
    net, words = nets.WordModel(100, 512, dropout=0, layers=3), nd.zeros((steps, 1))
    return Model(net, words, lambda out: cross_entropy(out, words.reshape(-1)).mean(), max_norm=0.25)
