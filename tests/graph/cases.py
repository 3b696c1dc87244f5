"""Single operators and whole nets on which the memory model is judged: a block's builder, and its inputs' shapes."""

import functools

from mxnet import gluon, nd
from mxnet.gluon import nn, rnn

from benchmarks import estimate_nets as zoo
from tests.support import nets

MAPS, TOKENS = (16, 32, 32, 32), (32, 64, 256)  # 2 MiB each


class Between(gluon.Block):
    """A function between two operators that save nothing, so that all that is held is its own."""

    def __init__(self, function, shape, first=None):
        super().__init__()
        self.function, self.first, self.x = function, first, self.params.get("x", shape=shape)

    def forward(self):
        x = self.x.data() * 2
        return nd.sum(self.function(x if self.first is None else self.first(x)))


def _op(function, shape=TOKENS):
    return (lambda: Between(function, shape),)


def _layer(build, shape=MAPS):
    return (lambda: Between(build(), shape),)


def _after_convolution(function):
    return (lambda: Between(function, MAPS, nn.Conv2D(32, 1)),)


def _ints(x, *shape):
    return nd.ones(shape, x.context)


_UNARY = "relu sigmoid tanh exp log sqrt rsqrt square abs erf softmax log_softmax softsign expm1 tan L2Normalization"
_ALONG_AN_AXIS = "sum mean max prod norm sort"
OPERATORS = {
    **{name: _op(getattr(nd, name)) for name in _UNARY.split()},
    **{name: _op(functools.partial(getattr(nd, name), axis=1)) for name in _ALONG_AN_AXIS.split()},
    **{f"Activation, {kind}": _layer(functools.partial(nn.Activation, kind)) for kind in ("relu", "tanh", "softrelu")},
    **{each.__name__: _layer(each) for each in (nn.GELU, nn.PReLU, nn.SELU, nn.Swish, nn.InstanceNorm, nn.LayerNorm)},
    **{each.__name__: _layer(each) for each in (nn.BatchNorm, nn.MaxPool2D, nn.AvgPool2D, nn.GlobalMaxPool2D)},
    "GroupNorm": _layer(lambda: nn.GroupNorm(4)),
    "Dropout": _layer(lambda: nn.Dropout(0.5)),
    "Dropout, along an axis": _layer(lambda: nn.Dropout(0.5, axes=(1,))),
    "Dropout of nothing": _op(lambda x: nd.Dropout(x, p=0)),
    "Dense": _layer(lambda: nn.Dense(2048, flatten=False), TOKENS),
    "Dense, wide": _layer(lambda: nn.Dense(2048), (8, 2048)),
    "Conv2D": _layer(lambda: nn.Conv2D(64, 3, padding=1)),
    "Conv2D, 1x1 with a stride": _layer(lambda: nn.Conv2D(64, 1, 2)),
    "Conv2D, odd": _layer(lambda: nn.Conv2D(21, 3, padding=1), (4, 30, 64, 64)),
    "Conv2D, dilated": _layer(lambda: nn.Conv2D(32, 3, padding=4, dilation=4)),
    "Conv2D, dilated past the image": _layer(lambda: nn.Conv2D(256, 3, padding=4, dilation=4), (16, 256, 3, 3)),
    "Conv2D, depthwise": _layer(lambda: nn.Conv2D(32, 3, padding=1, groups=32)),
    "Conv2D, grouped": _layer(lambda: nn.Conv2D(32, 3, padding=1, groups=8)),
    "Conv2D, colours": _layer(lambda: nn.Conv2D(32, 7, 2, 3), (4, 3, 128, 128)),
    "Conv2D, to colours": _layer(lambda: nn.Conv2D(3, 9, 1, 4), (2, 32, 64, 64)),
    "Conv1D": _layer(lambda: nn.Conv1D(64, 3), TOKENS),
    "Conv3D": _layer(lambda: nn.Conv3D(16, 3), (2, 16, 16, 32, 32)),
    "Conv2DTranspose": _layer(lambda: nn.Conv2DTranspose(16, 4, 2, 1)),
    "Conv2DTranspose, odd": _layer(lambda: nn.Conv2DTranspose(21, 8, 4, 2, use_bias=False), (4, 21, 32, 32)),
    "Embedding": _op(lambda x: nd.Embedding(_ints(x, 64, 128), x, 5000, 64), (5000, 64)),
    "broadcast_add": _op(lambda x: x + nd.mean(x, axis=1, keepdims=True)),
    "broadcast_sub, outer": _op(lambda x: x.expand_dims(0) - x.expand_dims(1), (128, 64)),
    "broadcast_mul": _op(lambda x: x * nd.mean(x, axis=1, keepdims=True)),
    "broadcast_div": _op(lambda x: x / nd.mean(x, axis=2, keepdims=True)),
    "broadcast_to": _op(lambda x: x.broadcast_to((64, 64, 256)), (64, 1, 256)),
    "a mask": _op(lambda x: (x + 1) * (x > 0)),
    "where": _op(lambda x: nd.where(x > 0, x + 1, x - 1)),
    "clip": _op(lambda x: nd.clip(x, 0, 1)),
    "topk": _op(lambda x: nd.topk(x, k=100, ret_typ="value")),
    "topk, a mask": _op(lambda x: x * nd.topk(x, k=100, ret_typ="mask")),
    "argsort": _op(lambda x: x * nd.argsort(x, axis=1)),
    "pick": _op(lambda x: nd.pick(x, _ints(x, 32, 64))),
    "take": _op(lambda x: nd.take(x, _ints(x, 64))),
    "take, inner": _op(lambda x: nd.take(x, _ints(x, 64), axis=1)),
    "gather_nd": _op(lambda x: nd.gather_nd(x, _ints(x, 2, 4096))),
    "batch_dot": _op(lambda x: nd.batch_dot(x, x + 1, transpose_a=True)),
    "dot": _op(lambda x: nd.dot(x, x + 1, transpose_b=True), (1024, 256)),
    "transpose": _op(lambda x: x.transpose((0, 2, 1))),
    "concat": _op(lambda x: nd.concat(x + 1, x - 1, dim=1)),
    "stack": _op(lambda x: nd.stack(x + 1, x - 1)),
    "split": _op(lambda x: nd.split(x, 4, axis=1)[0]),
    "slices": _op(lambda x: nd.concat(*(nd.slice_axis(x, 1, at, at + 1) for at in range(16)))),
    "tile": _op(lambda x: nd.tile(x, (1, 2, 1))),
    "repeat": _op(lambda x: nd.repeat(x, 2, 1)),
    "pad": _op(lambda x: nd.pad(x, "reflect", (0, 0, 0, 0, 2, 2, 2, 2)), MAPS),
    "cast": _op(lambda x: x.astype("float64").astype("float32")),
    "moments": _op(lambda x: nd.moments(x, axes=(1,))[1]),
    "LRN": _op(lambda x: nd.LRN(x, nsize=5), MAPS),
    "UpSampling": _op(lambda x: nd.UpSampling(x, scale=2, sample_type="nearest"), MAPS),
    "BilinearResize2D": _op(lambda x: nd.contrib.BilinearResize2D(x, height=64, width=64), MAPS),
    "ROIPooling": _op(lambda x: nd.ROIPooling(x, _ints(x, 256, 5), (7, 7), 1), MAPS),
    "ROIAlign": _op(lambda x: nd.contrib.ROIAlign(x, _ints(x, 256, 5), (7, 7), 1), MAPS),
    "SequenceMask": _op(lambda x: nd.SequenceMask(x, _ints(x, 64), True)),
    "SoftmaxOutput": _op(lambda x: nd.SoftmaxOutput(x, _ints(x, 32, 256), multi_output=True)),
    "softmax_cross_entropy": _op(lambda x: nd.softmax_cross_entropy(x, _ints(x, 1024)), (1024, 512)),
    "CTCLoss": _op(lambda x: nd.CTCLoss(x, _ints(x, 64, 10))),
    "box_nms": _op(lambda x: nd.contrib.box_nms(x, topk=10), (8, 10000, 6)),
    "SyncBatchNorm": _layer(lambda: gluon.contrib.nn.SyncBatchNorm(num_devices=1)),
    "blocks, reshaped": _after_convolution(lambda x: nd.tanh(x.reshape((0, 0, -1)))),
    "blocks, transposed": _after_convolution(lambda x: x.transpose((0, 2, 3, 1))),
    "blocks, scaled": _after_convolution(lambda x: x * nd.sigmoid(x)),
    "blocks, joined": _after_convolution(lambda x: nd.concat(x, nd.relu(x))),
    "blocks, added": _after_convolution(lambda x: nd.elemwise_add(x, nd.Activation(x, "relu"))),
    "blocks, softmax": _after_convolution(lambda x: nd.log_softmax(x, axis=1)),
    "blocks, sliced": _after_convolution(lambda x: nd.slice(x, (None, 0), (None, 16))),
}


class WithLoss(gluon.Block):
    def __init__(self, net, hybridize=False):
        super().__init__()
        self.net, self.loss = net, gluon.loss.SoftmaxCrossEntropyLoss()
        net.hybridize(hybridize)

    def forward(self, x):
        scores = self.net(x)
        return self.loss(scores, nd.zeros(scores.shape[:-1], x.context))


def _net(build, *shape):
    return lambda hybridize=False: WithLoss(build(), hybridize), shape


def _words(width):
    return nets.stack(nn.Embedding(1000, width), rnn.LSTM(width, 2), nn.Dense(1000, flatten=False))


NETS = {
    "conv": _net(nets.conv, 16, 3, 48, 48),
    "conv, live": _net(lambda: nets.conv(live=True), 16, 3, 48, 48),
    "conv, one row": _net(lambda: nets.conv(live=True), 1, 3, 96, 96),
    "mlp": _net(nets.mlp, 16, 256, 32),
    "lstm": _net(nets.lstm, 16, 100),
    "wide output": _net(lambda: nets.stack(nn.Dense(64, "relu"), nn.Dense(20000)), 128, 32),
    "words, 32": _net(lambda: _words(32), 35, 32),
    "words, 200": _net(lambda: _words(200), 35, 8),
    "words, 650": _net(lambda: _words(650), 35, 2),
    "transformer": _net(zoo.transformer, 8, 64),
    "conv, GroupNorm": _net(zoo.group_norm, 16, 3, 32, 32),
    "autoencoder": _net(zoo.autoencoder, 8, 3, 64, 64),
    "U-Net": _net(zoo.UNet, 16, 3, 32, 32),
    "MobileNet": _net(zoo.gluon("mobilenetv2_0.5"), 4, 3, 64, 64),
    "ResNet-18, two rows": _net(zoo.gluon("resnet18_v1"), 2, 3, 64, 64),
    "unrolled LSTM": _net(lambda: zoo.Unrolled(rnn.LSTMCell, 20), 64, 20),
    "unrolled GRU": _net(lambda: zoo.Unrolled(rnn.GRUCell, 20), 64, 20),
}
