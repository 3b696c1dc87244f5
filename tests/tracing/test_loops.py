"""Loops with several nets, calls, devices and threads, and loops that are interrupted."""

import concurrent.futures

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from tests.support.differential import CLASSES, FEATURES, ROWS, deep_mlp, idiom
from tests.support.nets import cross_entropy, labels, numbers, stack


def on_a_thread(function, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@idiom
def test_chained_nets(s):
    head = s.trained(lambda: deep_mlp())
    with autograd.record():
        loss = cross_entropy(head(s.net(s.x).tanh()), s.y)
    s.step(loss)


@idiom
def test_a_teacher(s):
    teacher = s.once(lambda: s.ready(deep_mlp()))
    target = teacher(s.x).softmax()
    with autograd.record():
        loss = -(s.net(s.x).log_softmax() * target).sum(axis=1)
    s.step(loss)
    for mean, param in zip(teacher.collect_params().values(), s.net.collect_params().values()):
        mean.set_data(0.5 * mean.data() + 0.5 * param.data())
    s.see(target)


@idiom
def test_a_gan(s):
    generator = s.trained(lambda: stack(deep_mlp(), nn.Dense(FEATURES)))
    critic = s.trained(lambda: stack(deep_mlp(), nn.Dense(1)))
    judge, real = gluon.loss.SigmoidBCELoss(), nd.ones(ROWS)
    with autograd.record():
        fake = generator(nd.random.normal(shape=(ROWS, 3)))
        first = judge(critic(s.x), real) + judge(critic(fake.detach()), real * 0)
        first.backward()
    s.trainers[1].step(ROWS)
    with autograd.record():
        second = judge(critic(fake), real)
        second.backward()
    s.trainers[0].step(ROWS)
    s.see(first, second, fake)


@idiom
def test_a_cycle(s):
    there, back = s.net, s.trained(lambda: stack(deep_mlp(), nn.Dense(FEATURES)))
    with autograd.record():
        loss = (back(there(s.x)) - s.x).abs().mean(axis=1) + there(back(numbers(ROWS, CLASSES))).square().mean(axis=1)
    s.step(loss)


@idiom
def test_calls_of_several_sizes_in_one_record(s):
    with autograd.record():
        loss = s.net(s.x).square().sum() + s.net(s.x[:9]).sum() * s.net(s.x[:1]).tanh().sum()
    s.step(loss)


@idiom
def test_children_called_directly(s):
    with autograd.record():
        loss = cross_entropy(s.net(s.x) + s.net[2:](s.net[1](s.net[0](s.x)) * 2), s.y)
    s.step(loss)


@idiom(steps=6)
def test_a_batch_that_changes_its_size(s):
    rows = [ROWS, ROWS, 3, 1, ROWS, 11][s.number]
    s.x, s.y = s.x[:rows], s.y[:rows]
    s.step(s.loss())


@idiom(steps=4)
def test_a_loss_that_changes_after_the_net_has_run(s):
    with autograd.record():
        out = s.net(s.x)
        loss = cross_entropy(out, s.y) if s.number < 2 else out.square().mean(axis=1)
    s.step(loss)


@idiom
def test_a_number_on_a_schedule(s):
    with autograd.record():
        out = s.net(s.x) / (1 + s.number) + nd.LeakyReLU(s.net(s.x), slope=0.1 + s.number / 7)
        loss = cross_entropy(out.clip(-0.3 - s.number / 9, 2.5) ** (1 + s.number % 2), s.y).mean() * (s.number + 0.5)
        loss = loss + out.softmax(temperature=s.number + 0.5).square().sum() / (s.number + 2)
    s.step(loss)


@idiom
def test_hybridizing_again(s):
    s.net.hybridize(s.number != 1)
    loss = s.loss()
    s.net.hybridize(s.number == 1)
    s.step(loss)


@idiom
def test_two_devices(s):
    devices = [mx.cpu(0), mx.cpu(1)]
    net = s.once(lambda: s.ready(deep_mlp(), devices))
    s.once(lambda: s.fit(net))
    with autograd.record():
        losses = [cross_entropy(net((s.x + at).copyto(ctx)), s.y.copyto(ctx)) for at, ctx in enumerate(devices)]
    if s.number == 1:
        autograd.backward(losses)
    for loss in losses if s.number != 1 else ():
        loss.backward()
    s.step()
    s.see(*losses)


@idiom
def test_a_thread_for_each_device(s):
    devices = [mx.cpu(0), mx.cpu(1)]
    net = s.once(lambda: s.ready(deep_mlp(), devices))
    s.once(lambda: [s.fit(net), net(s.x).asnumpy()])

    def work(ctx):
        with autograd.record():
            loss = cross_entropy(net(s.x.copyto(ctx) + ctx.device_id), s.y.copyto(ctx))
        loss.backward()
        return loss

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        losses = list(pool.map(work, devices))
    s.step()
    s.see(*losses)


@idiom
def test_forward_on_a_thread_and_backward_on_another(s):
    s.net(s.x)
    s.step(on_a_thread(s.loss))


@idiom
def test_reading_on_a_thread(s):
    loss = s.loss()
    s.see(on_a_thread(lambda: (loss * 2).asnumpy()))
    s.step(loss)
    s.see(on_a_thread(loss.asnumpy))


def loaded(s, **options):
    rows = gluon.data.ArrayDataset(labels(255, 2 * ROWS, 2, 3, 1).astype("uint8"), labels(CLASSES, 2 * ROWS))
    vision = gluon.data.vision.transforms
    transform = vision.Compose([vision.ToTensor(), vision.Normalize(0.5, 0.2)])
    s.net(s.x)
    for s.x, s.y in gluon.data.DataLoader(rows.transform_first(transform), ROWS, **options):
        s.x = s.x.as_in_context(mx.cpu())
        loss = s.loss()
        s.step(loss)
        s.see(loss)


@idiom
def test_a_loader_with_transforms(s):
    loaded(s)


@idiom(modes=["hybrid"], steps=1)
def test_a_loader_with_threads(s):
    loaded(s, num_workers=1, thread_pool=True)


@idiom(modes=["hybrid"], steps=1)
def test_a_loader_with_workers(s):
    loaded(s, num_workers=1)


@idiom
def test_an_exception_inside_the_net(s):
    class Fails(gluon.Block):
        def __init__(self):
            super().__init__()
            self.body = deep_mlp()

        def forward(self, x, fails=False):
            out = self.body(x)
            return {False: out}[fails]

    net = s.trained(lambda: Fails())
    with s.raises(KeyError), autograd.record():
        net(s.x * 2, True)
    s.step(s.loss(net))


@idiom
def test_a_shape_error_and_then_carrying_on(s):
    with autograd.record():
        out = s.net(s.x)
        with s.raises(mx.MXNetError):
            nd.dot(out, out)
        with s.raises(mx.MXNetError):
            out + nd.ones((3, 3))
        with s.raises(mx.MXNetError):
            out + out.astype("float64")
        loss = cross_entropy(out, s.y)
    s.step(loss)
    with s.raises(mx.MXNetError):
        s.net(nd.ones((ROWS, FEATURES + 1)))


@idiom
def test_a_step_skipped_for_its_loss(s):
    loss = s.loss()
    if np.isfinite(loss.sum().asscalar()) and s.number != 1:
        s.step(loss)


def close(s):
    if s.options is not None:
        s.trainers[0].close()


@idiom(is_planned=False)
def test_closing_between_forward_and_the_loss(s):
    with autograd.record():
        out = s.net(s.x)
        if s.number == 1:
            close(s)
        loss = cross_entropy(out, s.y)
    s.step(loss)
    s.see(out)


@idiom(is_planned=False)
def test_closing_before_a_late_read(s):
    with autograd.record():
        wide = s.net(s.x).tile((1, 3000))
        loss = wide.square().mean(axis=1)
    loss.backward()
    close(s)
    s.step()
    s.x[:] = 0
    s.see(wide * 2, wide[3], wide)


class Around(gluon.Block):
    def __init__(self, before):
        super().__init__()
        self.body, self.before = deep_mlp(), before

    def forward(self, x):
        return self.body(self.before(x))


@idiom
def test_noise_on_the_input_inside_the_net(s):
    s.step(s.loss(s.trained(lambda: Around(lambda x: x + nd.random.normal_like(x)))))


@idiom
def test_a_net_that_reads_its_input(s):
    s.step(s.loss(s.trained(lambda: Around(lambda x: nd.array(x.asnumpy() * 2) / x.max().asscalar()))))


@idiom
def test_attach_grad_on_the_argument_inside_the_net(s):
    def mark(x):
        x.attach_grad()
        s.inner = x
        return x

    s.step(s.loss(s.trained(lambda: Around(mark))))
    s.see(s.inner.grad, s.x.grad)


@idiom(modes=["imperative"])
def test_hooks_keep_outputs(s):
    kept = s.once(lambda: [])
    s.once(lambda: s.net[1].register_forward_hook(lambda b, i, o: kept.append((i[0], o))))
    s.step(s.loss())
    s.see(*kept[0], *kept[-1])


@idiom
def test_the_same_operators_wired_in_another_way(s):
    with autograd.record():
        a, b = s.net(s.x), s.net(s.x * 2)
        loss = (a - b * 2 if s.number % 2 else b - a * 2).square() * (a if s.number else b)
    s.step(loss)


@idiom
def test_slices_that_move(s):
    with autograd.record():
        out = s.net(s.x)
        loss = (
            out[:, s.number].square()
            + out[s.number : s.number + 3].sum()
            + out.slice_axis(1, s.number, s.number + 1).sum()
        )
    s.step(loss)


@idiom(modes=["imperative"])
def test_a_net_that_fills_the_containers_that_it_is_given(s):
    class Fills(gluon.Block):
        def __init__(self):
            super().__init__()
            self.body = deep_mlp()

        def forward(self, batch, features):
            features.append(self.body(batch["inputs"][0].reshape(ROWS, -1)))
            batch["inputs"].insert(0, features[0].tanh())
            batch["is_done"] = True

    batch, features = {"inputs": [s.x]}, []
    with autograd.record():
        s.trained(lambda: Fills())(batch, features)
        loss = cross_entropy(features[0] + batch["inputs"][0], s.y)
    s.step(loss)
    s.see(batch["is_done"], batch["inputs"][1] is s.x)


@idiom(steps=4)
def test_a_number_that_is_given_in_some_steps_only(s):
    with autograd.record():
        loss = cross_entropy(s.net(s.x).softmax(**{"temperature": 0.3} if s.number % 2 else {}), s.y)
    s.step(loss)


@idiom(modes=["hybrid"], strategies=["fits", "split"], steps=1)
def test_a_loader_of_outputs(s):
    s.step(s.loss())
    for workers in (1, 0):
        rows = gluon.data.ArrayDataset(s.net(s.x * workers).tanh(), s.net(s.x + workers)[:, 0])
        s.see(*(each for batch in gluon.data.DataLoader(rows, 8, num_workers=workers) for each in batch))


@idiom(modes=["imperative"])
def test_a_batch_in_shared_memory(s):
    s.net(s.x)
    s.x, s.y = (each.as_in_context(mx.Context("cpu_shared")) for each in (s.x, s.y))
    loss = s.loss()
    s.step(loss)
    s.see(loss, str(loss.context))
