"""Trains a recurrent word model on the State of the Union speeches, or on your text, under a memory limit.

The logits, one for each token and word, are the bulk of the memory. The loop is Gluon's usual one: the logits and the
loss are split with the net, so the micro-batch follows the size of the vocabulary.
"""

import math
from pathlib import Path

import mxnet as mx
from common import running, text
from mxnet import autograd, gluon
from mxnet.gluon import nn, rnn

import autofit

EVALUATION_COLUMNS = 10


class WordModel(nn.HybridBlock):
    """From words (T, B) and a state to logits (T * B, vocab) and the next state. Both ends share one matrix."""

    def __init__(self, vocab, width=128, layers=1, cell="lstm", dropout=0.0):
        super().__init__()
        self.width = width
        with self.name_scope():
            self.encoder = nn.Embedding(vocab, width, weight_initializer=mx.init.Uniform(0.1))
            self.rnn = {"lstm": rnn.LSTM, "gru": rnn.GRU}[cell](width, layers, input_size=width)
            self.decoder = nn.Dense(vocab, in_units=width, params=self.encoder.params)
            self.dropout = nn.Dropout(dropout)

    def begin_state(self, batch_size, ctx=None):
        return self.rnn.begin_state(batch_size, ctx=ctx)

    def hybrid_forward(self, F, words, state):
        outputs, state = self.rnn(self.dropout(self.encoder(words)), state)
        return self.decoder(self.dropout(outputs).reshape((-1, self.width))), state


def token_losses(net):
    """The function to train: from words, targets (T, B) and a state to a loss for each token and the next state."""
    loss_fn = gluon.loss.SoftmaxCrossEntropyLoss()

    def losses(words, targets, state):
        logits, state = net(words, state)
        return loss_fn(logits, targets.reshape(-1)), state

    return losses


def perplexity(net, numbers, length, ctx):
    losses, state = token_losses(net), net.begin_state(EVALUATION_COLUMNS, ctx)
    total = count = 0
    for words, targets in text.windows(numbers, EVALUATION_COLUMNS, length):
        loss, state = losses(mx.nd.array(words, ctx), mx.nd.array(targets, ctx), state)
        total, count = total + loss.sum().asscalar(), count + loss.size
    return math.exp(total / count)


def parse(argv):
    parser = running.options(
        __doc__, data="a text file, or a folder of .txt files", memory_limit="192MiB", batch_size=64, steps=200, lr=0.01
    )
    parser.add_argument("--encoding", default="utf-8", help="of the files of --data")
    parser.add_argument(
        "--vocab", type=running.positive, default=10_000, help="how many of the commonest words to keep"
    )
    parser.add_argument("--cell", choices=["lstm", "gru"], default="lstm", help="the recurrent layer")
    parser.add_argument("--width", type=running.positive, default=128, help="of the embedding and the state")
    parser.add_argument("--layers", type=running.positive, default=1, help="number of recurrent layers")
    parser.add_argument("--length", type=running.positive, default=35, help="time steps in a batch")
    parser.add_argument("--dropout", type=float, default=0.2, help="before and after the recurrent layers")
    parser.add_argument("--clip", type=float, default=0.25, help="largest norm of the mean gradient")
    parser.add_argument(
        "--held-out", type=running.positive, default=20_000, help="last tokens to test on; a tenth at most"
    )
    parser.add_argument("--export", metavar="PREFIX", help="write PREFIX-symbol.json, -0000.params and -words.txt")
    return parser.parse_args(argv)


def train(args, words, numbers):
    ctx = running.start(args)
    boundary = len(numbers) - min(args.held_out, len(numbers) // 10)
    batches = text.windows(numbers[:boundary], args.batch_size, args.length)
    text.windows(numbers[boundary:], EVALUATION_COLUMNS, args.length)  # too little text shows now, not after training

    net = WordModel(len(words), args.width, args.layers, args.cell, args.dropout)
    net.initialize(mx.init.Xavier(), ctx)
    net.hybridize()
    losses = token_losses(net)
    if args.plain:
        trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": args.lr})
    else:
        trainer = autofit.Trainer(net, "adam", {"learning_rate": args.lr}, memory_limit=args.memory_limit)

    bar = running.progress(batches, args.steps)
    for step, batch in enumerate(bar):
        if step % len(batches) == 0:
            state = net.begin_state(args.batch_size, ctx)
        inputs, targets = (mx.nd.array(each, ctx) for each in batch)
        state = [each.detach() for each in state]
        with autograd.record():
            loss, state = losses(inputs, targets, state)
        loss.backward()
        gluon.utils.clip_global_norm([param.grad() for param in net.collect_params().values()], args.clip * loss.size)
        trainer.step(loss.size)
        bar.set_postfix(loss=f"{loss.mean().asscalar():.3f}")

    if args.export:
        Path(args.export).parent.mkdir(parents=True, exist_ok=True)
        net.export(args.export)
        Path(f"{args.export}-words.txt").write_text("\n".join(words) + "\n", "utf-8")
    return running.report(trainer, loss, "perplexity", perplexity(net, numbers[boundary:], args.length, ctx))


def main(argv=None):
    args = parse(argv)
    return train(args, *text.numbered(text.read_tokens(args.data, args.encoding), args.vocab))


if __name__ == "__main__":
    main()
