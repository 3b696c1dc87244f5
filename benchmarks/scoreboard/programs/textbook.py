"""Trains a net of Dive into Deep Learning with the function that the `d2l` package has for it, and saves the net."""

import argparse

import numpy as onp
from d2l import mxnet as d2l
from mxnet import gluon, init, np, npx

BATCHES = 5  # d2l plots five times an epoch, and fails on fewer


def _batches(args, *columns):
    """Each column is a function from the number of rows to their values."""
    arrays = [np.array(draw(args.batch_size * BATCHES), "float32") for draw in columns]
    return d2l.load_array(arrays, args.batch_size, is_train=False)


def _integers(low, high, *shape):
    return lambda rows: onp.random.randint(low, high, (rows, *shape))


def _pictures(args, channels):
    return _batches(args, lambda rows: onp.random.rand(rows, channels, args.size, args.size), _integers(0, 10))


def train_ch6(args):
    net, data = d2l.resnet18(10), _pictures(args, 1)
    d2l.train_ch6(net, data, data, args.epochs, args.lr, d2l.try_gpu())
    return net


def train_ch13(args):
    net, data, devices = d2l.resnet18(10), _pictures(args, 3), d2l.try_all_gpus()
    net.initialize(init.Xavier(), devices)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": args.lr})
    d2l.train_ch13(net, data, data, gluon.loss.SoftmaxCrossEntropyLoss(), trainer, args.epochs, devices)
    return net


def train_ch8(args):
    vocab = d2l.Vocab([*"time traveller", *map(str, range(args.words))])
    net, text = d2l.RNNModel(gluon.rnn.LSTM(256), len(vocab)), _integers(0, len(vocab), args.size)
    d2l.train_ch8(net, _batches(args, text, text), vocab, args.lr, args.epochs, d2l.try_gpu())
    return net


class Decoder(d2l.Decoder):
    """A GRU that starts from the encoder's state. The package has no decoder of its own."""

    def __init__(self, words, width, layers):
        super().__init__()
        self.embedding, self.rnn = gluon.nn.Embedding(words, width), gluon.rnn.GRU(width, layers)
        self.logits = gluon.nn.Dense(words, flatten=False)

    def init_state(self, encoded, *_):
        return encoded[1]

    def forward(self, targets, state):
        hidden, state = self.rnn(self.embedding(targets).swapaxes(0, 1), state)
        return self.logits(hidden).swapaxes(0, 1), state


def train_seq2seq(args):
    net = d2l.EncoderDecoder(d2l.Seq2SeqEncoder(args.words, 32, 32, 2), Decoder(args.words, 32, 2))
    sentences = _integers(0, args.words, args.size), _integers(3, args.size)
    d2l.train_seq2seq(net, _batches(args, *sentences, *sentences), args.lr, args.epochs, {"<bos>": 1}, d2l.try_gpu())
    return net


def main():
    functions = {each.__name__: each for each in (train_ch6, train_ch8, train_ch13, train_seq2seq)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("function", choices=functions)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--size", type=int, required=True, help="a picture's side, or a sentence's length")
    parser.add_argument("--words", type=int, default=10_000)
    args = parser.parse_args()
    npx.set_np()
    functions[args.function](args).save_parameters("net.params")


if __name__ == "__main__":
    main()
