"""The training functions of the `d2l` package, on made-up data. Each program returns its weights before and after."""

import contextlib
import io
import os
import warnings

import mxnet as mx
import numpy as onp
from mxnet import autograd, gluon, np, npx
from mxnet.gluon import nn

import autofit

from . import memcap


class Batches:
    """Kept in numpy, so that only the batch in use is on the device."""

    def __init__(self, count, *columns):
        self._batches = list(zip(*(onp.split(column.astype("float32"), count) for column in columns)))

    def __len__(self):
        return len(self._batches)

    def __iter__(self):
        return ([np.array(each) for each in batch] for batch in self._batches)


def draw():
    return onp.random.RandomState(0)


def values(arrays):
    return onp.concatenate([each.asnumpy().ravel() for each in arrays])


@contextlib.contextmanager
def moving(net, found):
    """d2l initialises some nets inside its training function, so the first weights are read after the first call."""

    def weights():
        return values(param.data() for param in net.collect_params().values())

    def note_first(*_):
        found[:1] = found[:1] or [weights()]

    with net.register_forward_hook(note_first):
        yield
    found.append(weights())


def mlp(d2l, found):
    x = draw().randn(3 * 4096, 8)
    data = Batches(3, x, x[:, 0] > 0)
    net = nn.Sequential()
    net.add(nn.Dense(512, "relu"), nn.Dense(512, "relu"), nn.Dense(2))
    net.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.2})
    with moving(net, found):
        d2l.train_ch3(net, data, data, gluon.loss.SoftmaxCrossEntropyLoss(), 3, trainer)


def resnet(d2l, found):
    data = Batches(5, draw().randn(5 * 48, 1, 32, 32), draw().randint(10, size=5 * 48))
    net = nn.Sequential()
    net.add(nn.Conv2D(16, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"), d2l.Residual(16), d2l.Residual(16))
    net.add(d2l.Residual(32, use_1x1conv=True, strides=2), nn.GlobalAvgPool2D(), nn.Dense(10))
    with moving(net, found):
        d2l.train_ch6(net, data, data, 1, 0.01, mx.current_context())


def rnn_from_scratch(d2l, found):
    vocab = d2l.Vocab([*"time traveller", *map(chr, range(256, 1256))])
    text = draw().randint(len(vocab), size=(2 * 128, 21))

    def get_params(words, width, device):
        shapes = (words, width), (width, width), (width,), (width, words), (words,)
        params = [np.random.normal(scale=0.1, size=shape, ctx=device) for shape in shapes]
        for param in params:
            param.attach_grad()
        return params

    def rnn(inputs, state, params):
        (hidden,), outputs, (read, recur, shift, write, bias) = state, [], params
        for x in inputs:
            hidden = np.tanh(np.dot(x, read) + np.dot(hidden, recur) + shift)
            outputs.append(np.dot(hidden, write) + bias)
        return np.concatenate(outputs, axis=0), (hidden,)

    def begin(rows, width, device):
        return (np.zeros((rows, width), ctx=device),)

    net = d2l.RNNModelScratch(len(vocab), 64, mx.current_context(), get_params, begin, rnn)
    found.append(values(net.params))
    d2l.train_ch8(net, Batches(2, text[:, :-1], text[:, 1:]), vocab, 1, 2, mx.current_context())
    found.append(values(net.params))


def sequence_to_sequence(d2l, found):
    words, width, steps, rows = 300, 32, 12, 2 * 192

    class Decoder(d2l.AttentionDecoder):
        def __init__(self):
            super().__init__()
            self.attention, self.embedding = d2l.AdditiveAttention(width, 0), nn.Embedding(words, width)
            self.rnn, self.dense = gluon.rnn.GRU(width, 2), nn.Dense(words, flatten=False)

        def init_state(self, encoded, lengths):
            return encoded[0].swapaxes(0, 1), encoded[1], lengths

        def forward(self, targets, state):
            (keys, hidden, lengths), outputs, self.seen = state, [], []
            for word in self.embedding(targets).swapaxes(0, 1):
                context = self.attention(np.expand_dims(hidden[0][-1], axis=1), keys, keys, lengths)
                out, hidden = self.rnn(np.concatenate((context, word[:, None]), axis=-1).swapaxes(0, 1), hidden)
                outputs.append(out)
                self.seen.append(self.attention.attention_weights)
            return self.dense(np.concatenate(outputs, axis=0)).swapaxes(0, 1), (keys, hidden, lengths)

    rng = draw()
    sentences = (
        each for _ in range(2) for each in (rng.randint(words, size=(rows, steps)), rng.randint(3, steps, rows))
    )
    net = d2l.EncoderDecoder(d2l.Seq2SeqEncoder(words, width, width, 2), Decoder())
    with moving(net, found):
        d2l.train_seq2seq(net, Batches(2, *sentences), 0.005, 1, {"<bos>": 1}, mx.current_context())


def bert(d2l, found):
    words, steps, masked, rows, rng = 1000, 32, 5, 2 * 96, draw()
    columns = [rng.randint(words, size=(rows, steps)), rng.randint(2, size=(rows, steps)), rng.randint(8, steps, rows)]
    columns += [rng.randint(8, size=(rows, masked)), rng.randint(2, size=(rows, masked))]
    columns += [rng.randint(words, size=(rows, masked)), rng.randint(2, size=rows)]
    net = d2l.BERTModel(words, 64, 128, 2, 2, 0, max_len=steps)
    net.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})
    with moving(net, found):
        for batch in Batches(2, *columns):
            with autograd.record():
                of_words, _, losses = d2l._get_batch_loss_bert(
                    net, gluon.loss.SoftmaxCELoss(), words, *([each] for each in batch)
                )
            for loss in losses:
                loss.backward()
            trainer.step(1)
            assert float(of_words[0]) > 0


PROGRAMS = {each.__name__: each for each in (mlp, resnet, rnn_from_scratch, sequence_to_sequence, bert)}


def run(name, limit=None):
    """In a process of its own. Returns how the weights have moved, the true peak, and autofit's warnings."""
    os.environ.update(IPYTHONDIR=os.environ["XDG_CACHE_HOME"], MPLBACKEND="agg")
    from d2l import mxnet as d2l

    npx.set_np()
    mx.random.seed(1)
    found = []
    np.random.uniform(size=1).wait_to_read()
    before = memcap.live()
    memcap.reset_peak()
    with warnings.catch_warnings(record=True) as told, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always", autofit.AutofitWarning)
        with autofit.enable(memory_limit=limit) if limit else contextlib.nullcontext():
            PROGRAMS[name](d2l, found)
    messages = [str(each.message) for each in told if each.category is autofit.AutofitWarning]
    return found[1] - found[0], memcap.peak() - before, messages
