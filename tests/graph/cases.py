"""Single operators and whole nets on which the memory model is judged: a block's builder, and its inputs' shapes."""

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


def _numpys_outer_difference(x):
    return (x.expand_dims(1).as_np_ndarray() - x.as_np_ndarray()).as_nd_ndarray()


OPERATORS = {
    "MaxPool2D": _layer(nn.MaxPool2D),
    "GroupNorm": _layer(lambda: nn.GroupNorm(4)),
    "Dropout": _layer(lambda: nn.Dropout(0.5)),
    "Conv2D, odd": _layer(lambda: nn.Conv2D(21, 3, padding=1), (4, 30, 64, 64)),
    "Conv2D, dilated past the image": _layer(lambda: nn.Conv2D(256, 3, padding=4, dilation=4), (16, 256, 3, 3)),
    "Conv2D, colours": _layer(lambda: nn.Conv2D(32, 7, 2, 3), (4, 3, 128, 128)),
    "Conv2DTranspose, odd": _layer(lambda: nn.Conv2DTranspose(21, 8, 4, 2, use_bias=False), (4, 21, 32, 32)),
    "broadcast_sub, outer": _op(lambda x: x.expand_dims(0) - x.expand_dims(1), (128, 64)),
    "numpy's subtract, outer": _op(_numpys_outer_difference, (128, 64)),
    "a mask": _op(lambda x: (x + 1) * (x > 0)),
    "topk": _op(lambda x: nd.topk(x, k=100, ret_typ="value")),
    "split": _op(lambda x: nd.split(x, 4, axis=1)[0]),
    "slices": _op(lambda x: nd.concat(*(nd.slice_axis(x, 1, at, at + 1) for at in range(16)))),
    "LRN": _op(lambda x: nd.LRN(x, nsize=5), MAPS),
    "CTCLoss": _op(lambda x: nd.CTCLoss(x, _ints(x, 64, 10))),
    "box_nms": _op(lambda x: nd.contrib.box_nms(x, topk=10), (8, 10000, 6)),
    "blocks, reshaped": _after_convolution(lambda x: nd.tanh(x.reshape((0, 0, -1)))),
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


def _with_its_own_loss():
    return nets.stack(nn.Dense(4000), nn.HybridLambda(lambda F, x: F.log_softmax(x).sum(axis=1)))


def _fine_tuned():
    net = nets.conv()
    net[:3].collect_params().setattr("grad_req", "null")
    return net


NETS = {
    "conv, live": _net(lambda: nets.conv(live=True), 16, 3, 48, 48),
    "conv, one row": _net(lambda: nets.conv(live=True), 1, 3, 96, 96),
    "conv, first layers frozen": _net(_fine_tuned, 16, 3, 48, 48),
    "wide output": _net(lambda: nets.stack(nn.Dense(64, "relu"), nn.Dense(20000)), 128, 32),
    "words, 32": _net(lambda: _words(32), 35, 32),
    "words, 200": _net(lambda: _words(200), 35, 8),
    "transformer": _net(zoo.transformer, 8, 64),
    "autoencoder": _net(zoo.autoencoder, 8, 3, 64, 64),
    "U-Net": _net(zoo.UNet, 16, 3, 32, 32),
    "its own loss": (lambda hybridize: nets.in_mode(_with_its_own_loss(), "hybrid"), (640, 32)),
    "MobileNet": _net(zoo.gluon("mobilenetv2_0.5"), 4, 3, 64, 64),
    "unrolled GRU": _net(lambda: zoo.Unrolled(rnn.GRUCell, 20), 64, 20),
}
