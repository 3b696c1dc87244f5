"""Shows a word model split into micro-batches, and then trains `classification.py`, which gets the arguments."""

import classification
import mxnet as mx
from common import text
from mxnet import autograd, gluon
from word_model import WordModel

import autofit
from autofit.sizes import format_size

VOCABULARY, BATCH, LENGTH, STEPS, LIMIT = 10_000, 64, 35, 5, "96MiB"


def ready():
    mx.random.seed(0)
    net = WordModel(VOCABULARY)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def train(batches, memory_limit):
    """The plan, the true peak and the last loss. Without a limit the batch fits, and runs as in plain Gluon."""
    net, loss_fn = ready(), gluon.loss.SoftmaxCrossEntropyLoss()
    with autofit.Trainer(net, "adam", memory_limit=memory_limit, measure_peaks=True) as trainer:
        for words, targets in batches:
            with autograd.record():
                logits, _ = net(words, net.begin_state(BATCH))
                loss = loss_fn(logits, targets.reshape(-1))
            loss.backward()
            trainer.step(loss.size)
        return trainer.plan, max(step.measured_peak for step in trainer.profile.steps), loss.mean().asscalar()


def show_a_split():
    _, numbers = text.numbered(text.read_tokens(), VOCABULARY)
    batches = [[mx.nd.array(each) for each in batch] for batch in text.windows(numbers, BATCH, LENGTH)[:STEPS]]
    (plan, peak, loss), (_, plain_peak, plain_loss) = train(batches, LIMIT), train(batches, None)
    net = ready()
    report = autofit.verify(net, batches[0][0][:, :4], net.begin_state(4))
    print(f"A word model of {VOCABULARY:,} words, under a limit of {LIMIT}\n\n{plan}\n")
    print(f"True peak: {format_size(peak)}, against {format_size(plain_peak)} for the whole batch")
    print(f"Loss after {STEPS} steps: {loss:.5f}, against {plain_loss:.5f}\n\n{report}\n", flush=True)
    return plan, peak, plain_peak, report


if __name__ == "__main__":
    classification.parse(None)  # a bad argument shows at once
    show_a_split()
    classification.main()
