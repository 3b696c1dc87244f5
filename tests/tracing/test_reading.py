"""To a script that reads it, a deferred array is an NDArray."""

import copy
import io
import pickle
import tempfile

import mxnet as mx
import numpy as np
from mxnet import autograd, nd
from mxnet.gluon import nn

from tests.support import differential
from tests.support.differential import CLASSES, ROWS, idiom
from tests.support.nets import cross_entropy


def forward(s):
    with autograd.record():
        out = s.net(s.x)
        return out, cross_entropy(out, s.y)


@idiom
def test_the_usual_loop(s):
    s.step(s.loss())


@idiom
def test_reading_before_backward(s):
    out, loss = forward(s)
    s.see(loss.mean().asscalar(), out, loss)
    s.step(loss)


@idiom
def test_reading_inside_record(s):
    with autograd.record():
        out = s.net(s.x)
        loss = cross_entropy(out / out.abs().max().asscalar(), s.y)
        loss = loss * 2 if loss.sum() > 0 else loss
    s.step(loss)


@idiom
def test_reading_between_backward_and_the_update(s):
    out, loss = forward(s)
    loss.backward()
    s.see(out, loss.sum(), s.net[0].weight.grad())
    s.step()


@idiom
def test_reading_after_the_update(s):
    out, loss = forward(s)
    s.step(loss)
    s.see(out.argmax(axis=1), out, loss)


@idiom
def test_reading_steps_later(s):
    kept = s.once(lambda: [])
    out, loss = forward(s)
    with autograd.record():
        kept.append((out, loss, out.tile((1, 3000))))
    s.step(loss)
    s.see(*kept[0] + kept[1] if s.number == 2 else ())


@idiom
def test_reading_in_some_steps_only(s):
    out, loss = forward(s)
    s.see(*[out] * (s.number == 1))
    s.step(loss)


@idiom
def test_a_running_total(s):
    totals = s.once(lambda: [0, nd.zeros(1)])
    loss = s.loss()
    s.step(loss)
    totals[0] += loss.mean()
    totals[1] += loss.mean()
    s.see(*totals if s.number == 2 else ())


@idiom
def test_attributes(s):
    out, loss = forward(s)
    s.see(out.shape, out.size, out.ndim, len(out), out.dtype, str(out.context), out.stype, out.grad, out.writable)
    s.see(isinstance(out, nd.NDArray), type(out) == nd.NDArray, out.__class__.__name__, out.T.shape)  # noqa: E721
    s.step(loss)


@idiom
def test_printing(s):
    out, loss = forward(s)
    s.see(repr(out.argmax(axis=1)), str(out.sign()), f"{loss.mean().asscalar():.2f}")
    s.step(loss)


@idiom
def test_basic_indexing(s):
    with autograd.record():
        out = s.net(s.x)
        taken = [out[2], out[-1], out[3:9], out[:, 1], out[::2], out[::-1], out[1, 2], out[..., 1:3], out[None, 2:4]]
        taken += [out[:], out[np.int64(3)], out[2:100], out[-3:], out[4, 1:], out[2:4][1], out[:, None], out[...]]
        loss = nd.add_n(*((each * each).sum() * (at + 1) / 50 for at, each in enumerate(taken)))
    s.step(loss)
    s.see(*taken)


@idiom
def test_advanced_indexing(s):
    with autograd.record():
        out = s.net(s.x)
        taken = [out[[1, 3, 3]], out[nd.arange(ROWS), s.y], out[np.array([0, 2]), 1:], out[:, [0, 2]]]
        taken += [out[out.argmax(axis=0)], s.x[out.argmin(axis=0)]]
        loss = nd.add_n(*((each * each).sum() for each in taken))
    s.step(loss)
    s.see(*taken)


@idiom
def test_bad_indices_and_shapes_raise_as_usual(s):
    out, loss = forward(s)
    for kind, action in [
        (IndexError, lambda: out[ROWS]),
        (IndexError, lambda: out[0, CLASSES]),
        (IndexError, lambda: out[0, 0, 0]),
        (mx.MXNetError, lambda: out.reshape(ROWS, CLASSES + 1)),
        (ValueError, out.asscalar),
        (ValueError, lambda: bool(out)),
    ]:
        with s.raises(kind):
            action()
    s.step(loss)


@idiom
def test_iterating_over_rows(s):
    with autograd.record():
        loss = sum(row.square().sum() for row in s.net(s.x))
    s.step(loss)


@idiom
def test_reshapes(s):
    with autograd.record():
        out = s.net(s.x)
        shaped = [out.reshape(-1), out.reshape((0, 2, -1)), out.reshape(shape=(-3,)), out.reshape(-4, 2, 7, -2)]
        shaped += [out.reshape((-1, 0), reverse=True), out.flatten(), out.expand_dims(1).squeeze()]
        shaped += [out.expand_dims(0, inplace=True), out.flatten(inplace=True), out.reshape_like(out.T)]
        shaped += [out[:, :1].broadcast_to((ROWS, 3)), *out.split(2, axis=1), *nd.split_v2(out, (3, 9))]
        loss = nd.add_n(*(each.sin().sum() / 9 for each in shaped))
    s.step(loss)
    s.see(*shaped)


@idiom
def test_arithmetic_and_comparisons(s):
    with autograd.record():
        out = s.net(s.x)
        made = [-out, 2 - out, 2 / (out**2 + 1), 2**out, abs(out), out % 3, out * (out > 0), out * (out != out[0])]
        made += [nd.maximum(out, 0.1), nd.minimum(0, out), out.clip(-0.2, 0.2), out * np.float32(2), out.norm()]
        loss = nd.add_n(*(each.sum() / 9 for each in made))
    s.step(loss)
    s.see(*made)


@idiom
def test_casts(s):
    with autograd.record():
        out = s.net(s.x)
        loss = cross_entropy(out.astype("float64"), s.y.astype("float64")).astype(np.float32, copy=False)
    s.step(loss)
    s.see(out.argmax(axis=1).astype("int32"), (out > 0).astype("uint8"), (out > 0).astype(bool))


@idiom
def test_metrics(s):
    metrics = s.once(lambda: mx.metric.create(["acc", "ce", mx.metric.TopKAccuracy(2), mx.metric.Perplexity(None)]))
    mean = s.once(lambda: mx.metric.Loss())
    out, loss = forward(s)
    s.step(loss)
    metrics.update([s.y], [out.softmax()])
    mean.update(0, loss)
    s.see(np.array([*metrics.get()[1], mean.get()[1]]))


@idiom
def test_saving(s):
    out, loss = forward(s)
    with tempfile.NamedTemporaryFile() as file:
        nd.save(file.name, {"out": out, "row": out[1]})
        s.see(*nd.load(file.name).values())
    s.step(loss)


@idiom
def test_pickling_and_copying(s):
    out, loss = forward(s)
    s.see(pickle.loads(pickle.dumps(out)), copy.deepcopy(loss), copy.copy(out), out.copy(), nd.array(out))
    s.step(loss)
    pickle.dump(out * 2, file := io.BytesIO())
    s.see(pickle.loads(file.getvalue()))


@idiom
def test_copying_the_net_in_mid_step(s):
    loss = s.loss()
    twin = copy.deepcopy(s.net[0].weight.data())
    with tempfile.NamedTemporaryFile() as file:
        s.net.save_parameters(file.name)
        s.step(loss)
        s.see(nd.load(file.name)["0.weight"], twin)


@idiom
def test_a_loss_on_another_device(s):
    with autograd.record():
        out = s.net(s.x).as_in_context(mx.cpu(1))
        loss = cross_entropy(out, s.y.copyto(mx.cpu(1)))
    s.step(loss)
    s.see(str(loss.context), loss, out.copyto(mx.cpu(0)), out.as_in_context(mx.Context("cpu_shared")))


@idiom
def test_dlpack(s):
    out, loss = forward(s)
    s.see(nd.from_dlpack(out.to_dlpack_for_read()))
    s.step(loss)


@idiom
def test_waiting(s):
    out, loss = forward(s)
    out.wait_to_read()
    nd.waitall()
    s.step(loss)
    nd.waitall()
    s.see(out)


@idiom(is_planned=False)
def test_validation_between_steps(s):
    s.step(s.loss())
    outs = [s.net(s.x * scale) for scale in range(12)]
    s.step(s.loss())
    s.see(*outs)


@idiom(is_planned=False)
def test_a_forward_pass_that_is_dropped(s):
    s.loss()
    s.step(s.loss())
    s.see(s.loss())


@idiom
def test_a_sparse_copy_of_an_output(s):
    out, loss = forward(s)
    s.see(out.relu().tostype("csr").data, out.tostype("default"))
    s.step(loss)


@idiom
def test_an_output_through_a_store(s):
    loss = s.loss()
    store = mx.kv.create("local")
    store.init(0, loss)
    store.push(0, [loss, loss * 2])
    out = nd.zeros(ROWS)
    store.pull(0, out)
    s.step(loss)
    s.see(out)


@idiom
def test_an_output_into_an_executor(s):
    loss = s.loss()
    e = (mx.sym.var("a") * 2).bind(mx.cpu(), {"a": loss})
    s.see(e.forward()[0])
    s.step(loss)


def test_operators_on_a_large_output_are_fitted_after_it_has_been_read():
    def step(s):
        out = s.trained(lambda: nn.Dense(1 << 15), memory_limit="12MiB")(s.x)
        s.see(out)
        s.see((out.tile((1, 8)) ** 2).sum(axis=1))

    script = differential.fitted(step, "hybrid", {}, steps=1)
    differential.assert_same(script, differential.plain(step, "hybrid", 1), differential.TOLERANCE)
    assert 0 < max(shapes[0][0] for name, shapes in script.ran if name == "tile") < ROWS
