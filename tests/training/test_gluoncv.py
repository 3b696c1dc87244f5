"""GluonCV's families at small sizes, each in the loop of its training script, against plain Gluon."""

import contextlib
import functools
import threading
from collections import OrderedDict
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from gluoncv import loss as losses
from gluoncv import model_zoo
from gluoncv.model_zoo.center_net import CenterNet
from gluoncv.model_zoo.center_net.deconv_resnet import DeconvResnet
from gluoncv.model_zoo.center_net.target_generator import CenterNetTargetGenerator
from gluoncv.model_zoo.rcnn.faster_rcnn.data_parallel import ForwardBackwardTask
from gluoncv.model_zoo.ssd.target import SSDTargetGenerator
from gluoncv.model_zoo.yolo.yolo_target import YOLOV3PrefetchTargetGenerator
from gluoncv.utils.parallel import DataParallelCriterion, DataParallelModel, Parallel
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import autofit
from tests.support import nets
from tests.support.isolation import isolated

pytestmark = pytest.mark.filterwarnings("ignore:Parameter .* is already initialized", "ignore:Cannot decide type")

ROWS, CLASSES = 5, ("a", "b", "c")
DEVICES = [mx.cpu(0), mx.cpu(1)]
SPLITS = pytest.mark.parametrize("micro_batch, mode", [(1, "hybrid"), (3, "imperative")])


def frozen(build, mode):
    """With BatchNorm frozen and dropout off, nothing excuses a difference."""
    symbolic = mx.sym.BatchNorm
    with mock.patch.object(mx.sym, "BatchNorm", lambda *a, **k: symbolic(*a, **{**k, "use_global_stats": True})):
        mx.random.seed(0)
        net = build()

    def freeze(block):
        if isinstance(block, nn.BatchNorm):
            block._kwargs["use_global_stats"] = True
        if isinstance(block, nn.Dropout):
            block._rate = 0

    net.apply(freeze)
    net.collect_params(".*(gamma|moving_var)").setattr("init", mx.init.One())  # SSD's symbols bring no initializers
    net.collect_params(".*(beta|moving_mean)").setattr("init", mx.init.Zero())
    net.initialize(mx.init.Xavier(magnitude=4))
    return nets.in_mode(net, mode)


def gradients(net):
    return {param.name: sum(each.asnumpy() for each in param.list_grad()) for param in nets.trained(net)}


def assert_close(got, want):
    """Each array on its own, since the last layers' gradients would drown the first layers'."""
    assert got.keys() == want.keys()
    for name, expected in want.items():
        assert got[name].shape == expected.shape, name
        assert np.linalg.norm(got[name] - expected) <= 1e-4 * np.linalg.norm(expected), name


def seen_by(loop, net):
    """A step's outputs and gradients. The gradients are then spoiled, so that the next step has to write its own."""
    seen = {f"output {at}": each.asnumpy() for at, each in enumerate(loop())}
    seen.update(gradients(net))
    assert np.mean([each.any() for each in seen.values()]) > 0.7
    for param in nets.trained(net):
        for each in param.list_grad():
            each *= 2
    return seen


def assert_split_equals_whole(net, loop, micro_batch):
    want = seen_by(loop, net)
    with autofit.Trainer(net, "sgd", micro_batch=micro_batch) as trainer:
        assert_close(seen_by(loop, net), want)
    assert trainer.plan.micro_batch == micro_batch < trainer.plan.batch


def pictures(size, rows=ROWS):
    return nets.numbers(rows, 3, size, size)


def objects(size, rows=ROWS):
    """Boxes and classes (rows, 3, 5). Their number varies, or a wrong normalisation would go unseen."""
    dice = np.random.RandomState(0)
    corners = dice.uniform(0, 0.4 * size, (rows, 3, 2))
    sides = dice.uniform(0.3 * size, 0.55 * size, (rows, 3, 2))
    labels = np.concatenate([corners, corners + sides, dice.randint(len(CLASSES), size=(rows, 3, 1))], axis=2)
    for row in range(rows):
        labels[row, 1 + row % 3 :] = -1
    return nd.array(labels)


@SPLITS
def test_classification_with_an_unrecorded_teacher(micro_batch, mode):
    net, teacher = (frozen(model_zoo.cifar_resnet20_v1, mode) for _ in range(2))
    x, y, loss_fn = pictures(16), nets.labels(10, ROWS), losses.DistillationSoftmaxCrossEntropyLoss(temperature=4)

    def loop():
        taught = nd.softmax(teacher(-x) / 4)
        with autograd.record():
            loss = loss_fn(scores := net(x), y, taught)
        loss.backward()
        return scores, loss

    assert_split_equals_whole(net, loop, micro_batch)


def ssd():
    layout = {"sizes": [10, 20, 35, 55], "ratios": [[1, 2, 0.5]] * 3, "steps": [8, 16, 32], "classes": CLASSES}
    return model_zoo.SSD("mobilenet0.25", 64, ["relu10_fwd", "relu22_fwd"], [32], **layout)


def ssd_loop(net):
    x, labels, generator = pictures(64), objects(64), SSDTargetGenerator(negative_mining_ratio=-1)

    def loop():
        with autograd.record():
            classes, boxes, anchors = net(x)
            with autograd.pause():
                each = [generator(anchors, None, row[None, :, :4], row[None, :, 4:]) for row in labels]
                targets = [nd.concat(*(found[kind] for found in each), dim=0) for kind in (0, 1)]
            loss, _, _ = losses.SSDMultiBoxLoss()([classes], [boxes], *([each] for each in targets))
            autograd.backward(loss)
        return classes, boxes, anchors, *loss

    return loop


@SPLITS
def test_ssd_with_shared_anchors_and_a_loss_over_all_positives(micro_batch, mode):
    net = frozen(ssd, mode)
    assert_split_equals_whole(net, ssd_loop(net), micro_batch)


def test_ssd_validates_between_epochs():
    net = frozen(ssd, "static")

    def epoch():
        net.hybridize(static_alloc=True, static_shape=True)
        seen = seen_by(ssd_loop(net), net)
        net.set_nms(nms_thresh=0.45, nms_topk=20, post_nms=10)
        net.hybridize(static_alloc=True, static_shape=True)
        return {**seen, "scores": net(pictures(64))[1].asnumpy()}

    want = epoch()
    with autofit.Trainer(net, "sgd", micro_batch=3):
        for _ in range(2):
            assert_close(epoch(), want)


def yolo():
    base = model_zoo.get_mobilenet(0.25).features
    anchors = [[5, 7, 8, 15], [15, 20, 30, 22], [35, 35, 50, 40]]
    return model_zoo.YOLOV3([base[:33], base[33:69], base[69:-2]], [16, 16, 16], anchors, [8, 16, 32], CLASSES)


def yolo_loop(net, size):
    x, labels = pictures(size), objects(size)
    with autograd.train_mode():
        _, anchors, offsets, maps, *_ = net(x[:1])
    boxes, generator = labels[:, :, :4], YOLOV3PrefetchTargetGenerator(len(CLASSES))
    targets = generator(x[:1], maps, anchors, offsets, boxes, labels[:, :, 4:], None)

    def loop():
        with autograd.record():
            parts = net(x, boxes, *targets)
            autograd.backward([sum(parts)])
        return parts

    return loop


@SPLITS
def test_yolov3_with_its_losses_inside_and_changing_sizes(micro_batch, mode):
    net = frozen(yolo, "imperative")
    loops = {size: yolo_loop(net, size) for size in (64, 96, 32)}
    nets.in_mode(net, mode)
    want = {size: seen_by(loop, net) for size, loop in loops.items()}
    with autofit.Trainer(net, "sgd", micro_batch=micro_batch) as trainer:
        for size in (64, 96, 32, 64):
            assert_close(seen_by(loops[size], net), want[size])
            assert trainer.plan.micro_batch == micro_batch


def center_net():
    base = DeconvResnet("resnet18_v1b", (16, 16, 16), (4, 4, 4), pretrained_base=False)
    heads = {"heatmap": {"num_output": len(CLASSES), "bias": -2.19}, "wh": {"num_output": 2}, "reg": {"num_output": 2}}
    return CenterNet(base, OrderedDict(heads), CLASSES, head_conv_channel=8)


@SPLITS
def test_centernet_with_three_counts(micro_batch, mode):
    net, x, generator = frozen(center_net, mode), pictures(32), CenterNetTargetGenerator(len(CLASSES), 8, 8)
    present = [row[row[:, 4] >= 0] for row in objects(8).asnumpy()]
    heat, *rest = (nd.stack(*each) for each in zip(*(generator(row[:, :4], row[:, 4:]) for row in present)))

    def loop():
        with autograd.record():
            maps = net(x)
            loss = losses.HeatmapFocalLoss(from_logits=True)(maps[0], heat)
            loss = loss + losses.MaskedL1Loss(0.1)(maps[1], *rest[:2]) + losses.MaskedL1Loss()(maps[2], *rest[2:])
            autograd.backward([loss])
        assert isinstance(maps, tuple if mode == "imperative" else list)
        return *maps, loss

    assert_split_equals_whole(net, loop, micro_batch)


@SPLITS
def test_pose(micro_batch, mode):
    net = frozen(lambda: model_zoo.SimplePoseResNet("resnet18_v1b", num_deconv_filters=(16, 16, 16)), mode)
    x, joints, visible = pictures(32), nets.numbers(ROWS, 17, 8, 8), nets.labels(2, ROWS, 17, 1, 1)

    def loop():
        with autograd.record():
            loss = gluon.loss.L2Loss()(maps := net(x), joints, visible)
        loss.backward()
        return maps, loss

    assert_split_equals_whole(net, loop, micro_batch)


@pytest.mark.parametrize(
    "micro_batch, mode, devices, threads",
    [(1, "hybrid", 1, False), (3, "imperative", 2, False), (3, "hybrid", 2, True)],
)
def test_segmentation_through_data_parallel_model(micro_batch, mode, devices, threads):
    rows = ROWS * devices + devices - 1
    net = frozen(lambda: model_zoo.FastSCNN(len(CLASSES), aux=True, height=64, width=64), mode)
    x, masks = pictures(64, rows), nets.labels(len(CLASSES), rows, 64, 64)
    for row in range(rows):
        masks[row, : 1 + 5 * row] = -1
    net(x[:1])
    model = DataParallelModel(net, DEVICES[:devices], threads)
    criterion = DataParallelCriterion(losses.MixSoftmaxCrossEntropyLoss(aux=True), DEVICES[:devices], threads)

    def loop():
        with autograd.record(True):
            outputs = model(x)
            shares = criterion(outputs, masks)
            nd.waitall()
            autograd.backward(shares)
        return [*(each for output in outputs for each in output), *shares]

    assert_split_equals_whole(net, loop, micro_batch)


class Segments(nn.HybridBlock):
    """As GluonCV's segment networks for action recognition: a video's frames come as neighbouring rows."""

    def __init__(self, frames):
        super().__init__()
        self.frames, self.body = frames, nets.conv()

    def hybrid_forward(self, F, x):
        return self.body(x).reshape((-1, self.frames, 10)).mean(axis=1)


@SPLITS
@pytest.mark.parametrize("frames", [2, 3])
def test_action_recognition_keeps_a_videos_frames_together(frames, micro_batch, mode):
    net, x = frozen(lambda: Segments(frames), mode), pictures(8, ROWS * frames)

    def loop():
        return [nets.backward(net, x, nets.labels(10, ROWS))]

    assert_split_equals_whole(net, loop, micro_batch)


class Critic(nn.HybridBlock):
    """WGAN's, which takes the mean over the batch itself."""

    def __init__(self):
        super().__init__()
        self.body = nets.stack(nn.Conv2D(8, 4, 2, 1), nn.BatchNorm(), nn.LeakyReLU(0.2), nn.Conv2D(1, 4))

    def hybrid_forward(self, F, x):
        return F.reshape(F.mean(self.body(x), axis=0), (1,))


def generator():
    return nets.stack(nn.Conv2DTranspose(8, 4), nn.BatchNorm(), nn.Activation("relu"), nn.Conv2DTranspose(3, 4, 2, 1))


def translator():
    return nets.stack(nn.Conv2D(8, 3, padding=1), nn.InstanceNorm(), nn.Activation("relu"), nn.Conv2D(3, 3, padding=1))


def wgan(players, trainers):
    maker, critic = players
    real, noise = pictures(8), nets.numbers(ROWS, 6, 1, 1)
    with autograd.record():
        loss = critic(real) - critic(maker(noise).detach())
        loss.backward()
    trainers[1].step(1)
    for param in nets.trained(critic):
        param.set_data(param.data().clip(-0.3, 0.3))
    with autograd.record():
        critic(maker(noise)).backward()
    trainers[0].step(1)


def cycle_gan(players, trainers):
    (there, back, *critics), (a, b) = players, nets.numbers(2, ROWS, 3, 8, 8)
    l1, l2 = gluon.loss.L1Loss(), gluon.loss.L2Loss()
    with autograd.record():
        fakes = there(a), back(b)
        loss = 10 * (l1(back(fakes[0]), a) + l1(there(fakes[1]), b)) + 5 * (l1(there(b), b) + l1(back(a), a))
        for critic, fake in zip(critics, fakes):
            loss = loss + l2(verdict := critic(fake), nd.ones_like(verdict))
        loss.backward()
    for trainer in trainers[:2]:
        trainer.step(ROWS)
    for critic, trainer, real, fake in zip(critics, trainers[2:], (b, a), fakes):
        with autograd.record():
            verdicts = critic(real), critic(fake.detach())
            (l2(verdicts[0], nd.ones_like(verdicts[0])) + l2(verdicts[1], nd.zeros_like(verdicts[1]))).backward()
        trainer.step(ROWS)


@SPLITS
@pytest.mark.parametrize("step, builds", [(wgan, [generator, Critic]), (cycle_gan, [translator] * 4)])
def test_gans_with_a_trainer_for_each_net(step, builds, micro_batch, mode):
    def play(make_trainer):
        players = [frozen(build, mode) for build in builds]
        trainers = [make_trainer(net, "sgd", {"learning_rate": 0.01}) for net in players]
        mx.random.seed(1)
        for _ in range(2):
            step(players, trainers)
        return players, trainers

    plain, _ = play(lambda net, *settings: gluon.Trainer(net.collect_params(), *settings))
    fitted, trainers = play(functools.partial(autofit.Trainer, micro_batch=micro_batch))
    for got, want, trainer in zip(fitted, plain, trainers):
        assert trainer.plan.micro_batch == micro_batch
        assert nets.error(nets.gradient(got), nets.gradient(want)) < 1e-4
        assert nets.error(nets.weights(got), nets.weights(want)) < 1e-6


def faster_rcnn():
    base = model_zoo.get_mobilenet(0.25).features
    proposals = {"rpn_channel": 16, "rpn_train_pre_nms": 100, "rpn_train_post_nms": 30, "rpn_min_size": 4}
    layout = {"scales": (2, 4), "roi_size": (4, 4), "num_sample": 16, "max_num_gt": 3, "per_device_batch_size": 2}
    return model_zoo.FasterRCNN(
        base[:69], base[69:-2], CLASSES, train_patterns=".*dense|.*rpn|.*conv", **proposals, **layout
    )


def evenly(F):
    """In place of the draws by which Faster R-CNN samples its regions."""
    return lambda low, high, shape: F.arange(shape[0]) / shape[0]


def train_faster_rcnn(mode, size=128, **options):
    """Two steps in GluonCV's worker threads. Returns the last one's gradients, and the plan."""
    net = frozen(faster_rcnn, mode)
    net(pictures(size, 1))  # the weights are drawn on this thread, from its seed
    net.hybridize(mode != "imperative")
    net.collect_params().setattr("grad_req", "null")
    params, settings = net.collect_train_params(), ("sgd", {"learning_rate": 1e-3})
    params.setattr("grad_req", "write")
    trainer = autofit.Trainer(net, *settings, params=params, **options) if options else gluon.Trainer(params, *settings)
    criteria = [gluon.loss.SigmoidBinaryCrossEntropyLoss(), gluon.loss.HuberLoss(), nets.cross_entropy]
    task = ForwardBackwardTask(net, trainer, *criteria, gluon.loss.HuberLoss(), mix_ratio=1.0, amp_enabled=False)
    anchors = 6 * (size // 16) ** 2
    targets = nets.labels(3, 2, anchors) - 1, nets.numbers(2, anchors, 4), nets.labels(2, 2, anchors, 4)
    workers = Parallel(1, task, serial_init=False)
    with contextlib.ExitStack() as stack:
        stack.callback(workers.__del__)
        for F in (nd, mx.sym):
            stack.enter_context(mock.patch.object(F.random, "uniform", evenly(F)))
        for _ in range(2):
            workers.put((pictures(size, 2), objects(size, 2), *targets))
            workers.get()
            trainer.step(2)
    return gradients(net), getattr(trainer, "plan", None)


def stranded_by_its_worker(**options):
    deaths = []
    threading.excepthook = lambda death: deaths.append(str(death.exc_value))
    with pytest.raises(KeyboardInterrupt):
        train_faster_rcnn("imperative", **options)
    return deaths


class TestFasterRCNN:
    @pytest.mark.parametrize("mode, recompute", [("imperative", False), ("hybrid", True)])
    def test_it_trains_whole(self, mode, recompute):
        got, plan = isolated(train_faster_rcnn, mode, recompute=recompute)
        assert (len(plan.sizes), plan.recompute) == (1, recompute)
        assert_close(got, isolated(train_faster_rcnn, mode)[0])

    @pytest.mark.parametrize("mode", ["imperative", "hybrid"])
    def test_it_is_split_around_its_sampling(self, mode):
        got, plan = isolated(train_faster_rcnn, mode, micro_batch=1)
        assert plan.sizes == (1, 1)
        assert_close(got, isolated(train_faster_rcnn, mode)[0])

    def test_a_refusal_in_the_worker_does_not_leave_the_script_hanging(self):
        (death,) = isolated(stranded_by_its_worker, size=256, memory_limit="2MiB", recompute=False, seconds=60)
        assert "memory_limit" in death
