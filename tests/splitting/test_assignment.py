"""Where the rows lie in inputs and outputs is read off the graph."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn

import autofit
from autofit.internals.nesting import flatten

from ..support import ran
from ..support.nets import error, gradient, numbers, ready


class Recurrent(gluon.Block):
    def __init__(self, finish):
        super().__init__()
        self.lstm, self.finish = rnn.LSTM(5, 2, input_size=3), finish

    def forward(self, x, *rest):
        return self.finish(self.lstm, x, *rest)


def with_state(lstm, x, state):
    out, state = lstm(x, state)
    return out.reshape((-1, 5)), state


CASES = {
    "time-major": lambda lstm, x: lstm(x),
    "time and batch folded": lambda lstm, x: lstm(x).reshape((-1, 5)),
    "batch and time folded": lambda lstm, x: lstm(x).swapaxes(0, 1).reshape((-1, 5)),
    "batch last": lambda lstm, x: lstm(x).transpose((2, 0, 1)),
    "anchors": lambda lstm, x: (lstm(x)[-1], nd.arange(8).reshape((1, 2, 4))),
    "shared and trained": lambda lstm, x: [lstm(x), lstm.l0_i2h_bias.data() + 1],
    "sum": lambda lstm, x: (lstm(x) ** 2).sum(),
    "mean": lambda lstm, x: (lstm(x) ** 2).mean(),
    "mean over rows alone": lambda lstm, x: lstm(x).mean(axis=1),
    "with indices": lambda lstm, x: (lstm(x), lstm(x).argmax(axis=2).astype("int32")),
}


def results(net, *args):
    with autograd.record():
        outputs = flatten(net(*args))[0]
        loss = sum(((out + numbers(*out.shape)) ** 2).sum() for out in outputs if out.dtype == np.float32)
    loss.backward()
    return [gradient(net), *(out.asnumpy() for out in outputs)]


def assert_split_is_exact(build, *args, rows, **options):
    want, net = results(ready(build), *args), ready(build)
    with autofit.Trainer(net, "sgd", micro_batch=2, **options) as trainer, ran.shapes() as seen:
        got = results(net, *args)
        assert all(shapes[0][1] <= 2 for name, shapes in seen if name == "RNN") and seen
        assert (trainer.plan.batch, trainer.plan.micro_batch) == (rows, 2)
    assert [each.shape for each in got] == [each.shape for each in want]
    assert max(map(error, got, want)) < 1e-5


@pytest.mark.parametrize("steps", [4, 7], ids=["other steps", "as many steps as rows"])
@pytest.mark.parametrize("case", CASES)
def test_outputs_are_joined_as_they_lie(case, steps):
    assert_split_is_exact(lambda: Recurrent(CASES[case]), numbers(steps, 7, 3), rows=7)


@pytest.mark.parametrize("steps, rows", [(4, 7), (5, 5), (2, 5), (1, 5)])
@pytest.mark.parametrize("batch_axis", [None, 1, (1, [1, 1])])
def test_recurrent_state(steps, rows, batch_axis):
    state = [numbers(2, rows, 5, seed=seed) for seed in (1, 2)]
    assert_split_is_exact(
        lambda: Recurrent(with_state), numbers(steps, rows, 3), state, rows=rows, batch_axis=batch_axis
    )


@pytest.mark.parametrize("batch_axis", [None, (1, None)])
def test_a_shared_input_that_happens_to_have_as_many_rows(batch_axis):
    def build():
        return Recurrent(lambda lstm, x, table: nd.dot(lstm(x)[-1], table.T))

    assert_split_is_exact(build, numbers(4, 7, 3), numbers(7, 5), rows=7, batch_axis=batch_axis)


def test_a_wrong_given_axis_is_still_exact():
    def build():
        return Recurrent(CASES["time-major"])

    x = numbers(6, 6, 3)
    want, net = results(ready(build), x), ready(build)
    with autofit.Trainer(net, "sgd", micro_batch=2, batch_axis=0), ran.shapes() as seen:
        assert max(map(error, results(net, x), want)) < 1e-5
    assert {shapes[0] for name, shapes in seen if name == "RNN"} == {(6, 2, 3)}  # time is never cut


def test_a_mean_weighted_by_the_data():
    def build():
        return Recurrent(lambda lstm, x: (lstm(x)[:, :, :3] * (x > 0)).sum() / (x > 0).sum())

    assert_split_is_exact(build, numbers(9, 8, 3), rows=8)


def test_a_net_that_cannot_run_one_row():
    def build():
        return Recurrent(lambda lstm, x: nd.softmax(nd.squeeze(lstm(x)[-1]), axis=1))

    assert_split_is_exact(build, numbers(4, 8, 3), rows=8)


def test_sparse_rows():
    class Linear(gluon.Block):
        def __init__(self):
            super().__init__()
            self.w = self.params.get("w", shape=(9, 3))

        def forward(self, x):
            return nd.sparse.dot(x, self.w.data())

    assert_split_is_exact(Linear, nd.relu(numbers(7, 9)).tostype("csr"), rows=7)


def test_numpy_style_arrays():
    mx.npx.set_np()
    try:
        x, gradients = mx.np.array(np.random.RandomState(0).randn(7, 3), "float32"), []
        for size in (None, 3):
            net = ready(lambda: nn.Dense(2))
            with autofit.Trainer(net, "sgd", micro_batch=size) as trainer:
                with autograd.record():
                    loss = mx.np.square(net(x)).sum()
                loss.backward()
                gradients.append(gradient(net))
                trainer.step(7)
    finally:
        mx.npx.reset_np()
    assert error(*gradients) < 1e-6


ONE_ODD_ROW = nd.array([0, 0, 0, 1, 0, 0, 0]).reshape((1, -1, 1))  # the check's first sample misses it
HIDDEN = {
    "sum": lambda lstm, x, mask: (lstm(x) * mask).sum(),
    "mean": lambda lstm, x, mask: (lstm(x) * mask).mean(),
    "time and batch folded": lambda lstm, x, mask: (lstm(x) * mask).reshape((-1, 5)),
    "batch and time folded": lambda lstm, x, mask: (lstm(x) * mask).swapaxes(0, 1).reshape((-1, 5)),
}


@pytest.mark.parametrize("blank_batches", [0, 3])
@pytest.mark.parametrize("case", HIDDEN)
def test_rows_that_leave_the_layout_open_decide_nothing(case, blank_batches):
    plain, net = (ready(lambda: Recurrent(HIDDEN[case])) for _ in range(2))
    x = numbers(4, 7, 3)
    with autofit.Trainer(net, "sgd", micro_batch=2):
        for _ in range(blank_batches):
            results(net, x, 0 * ONE_ODD_ROW)
        assert max(map(error, results(net, x, ONE_ODD_ROW), results(plain, x, ONE_ODD_ROW))) < 1e-5


def test_time_major_rows_of_four_axes():
    assert_split_is_exact(lambda: Recurrent(lambda lstm, x: lstm(x.sum(axis=3))), numbers(4, 7, 3, 2), rows=7)


def test_folded_targets():
    def build():
        return Recurrent(lambda lstm, x, y: nd.pick(lstm(x).reshape((-1, 5)), y))

    assert_split_is_exact(build, numbers(4, 7, 3), nd.arange(28) % 5, rows=7)


@pytest.mark.parametrize("normalization", ["null", "batch", "valid"])
@pytest.mark.parametrize(
    "shape, how", [((7, 3), {"multi_output": True}), ((7, 5), {"preserve_shape": True}), ((7,), {}), ((7, 5, 3), {})]
)
def test_softmax_output_is_split_with_the_whole_batchs_divisor(normalization, shape, how):
    label = nd.arange(np.prod(shape)).reshape(shape) ** 2 % 3 - 1

    def run(net):
        with autograd.record():
            scores = net(numbers(7, 5, 4) if len(shape) > 1 else numbers(7, 4))
            out = nd.SoftmaxOutput(scores, label, normalization=normalization, use_ignore=True, grad_scale=3, **how)
        out.backward()
        return gradient(net)

    want, net = run(ready(lambda: nn.Dense(3, flatten=False))), ready(lambda: nn.Dense(3, flatten=False))
    with autofit.Trainer(net, "sgd", micro_batch=2), ran.shapes() as seen:
        assert error(run(net), want) < 1e-6
    assert ran.rows(seen, "SoftmaxOutput") == {2, 1}
