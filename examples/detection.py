"""Trains GluonCV's SSD to find digits on canvases, or your objects, with a batch that exceeds the memory limit.

The loss divides by the number of positive anchors in the whole batch, which summing micro-batches by hand gets wrong.
"""

import mxnet as mx
from common import digits, folders, running
from gluoncv.loss import SSDMultiBoxLoss
from gluoncv.model_zoo.ssd import SSD
from gluoncv.model_zoo.ssd.target import SSDTargetGenerator
from gluoncv.utils.metrics import VOCMApMetric
from mxnet import autograd, gluon

import autofit


def parse(argv):
    parser = running.options(
        __doc__,
        data="a folder with JPEGImages/ and Annotations/, as Pascal VOC has",
        memory_limit="80MiB",
        batch_size=32,
        steps=300,
        lr=0.01,
    )
    running.add_image_options(parser, size=96)
    return parser.parse_args(argv)


def build(classes, size, ctx):
    net = SSD(
        "mobilenet0.25",
        size,
        features=["relu10_fwd", "relu22_fwd"],
        num_filters=[128],
        sizes=[share * size for share in (0.15, 0.35, 0.6, 0.9)],
        ratios=[[1, 2, 0.5]] * 3,
        steps=[8, 16, 32],
        classes=classes,
        ctx=ctx,
    )
    # SSD's symbolic BatchNorms bring no initializers, and would start with variances below zero.
    net.collect_params(".*(gamma|moving_var)").setattr("init", mx.init.One())
    net.collect_params(".*(beta|moving_mean)").setattr("init", mx.init.Zero())
    net.initialize(mx.init.Xavier(), ctx)
    net.hybridize()
    return net


def targets(generator, anchors, labels):
    """Each anchor's class and box. The generator takes one picture at a time."""
    each = [generator(anchors, None, rows[None, :, :4], rows[None, :, 4:]) for rows in labels]
    return [mx.nd.concat(*(found[kind] for found in each), dim=0) for kind in (0, 1)]


def mean_average_precision(net, batches, ctx):
    metric = VOCMApMetric()
    for images, labels in batches:
        classes, scores, boxes = net(images.as_in_context(ctx))
        metric.update(boxes, classes, scores, labels[:, :, :4], labels[:, :, 4:])
    return metric.get()[1]


def main(argv=None):
    args = parse(argv)
    ctx = running.start(args)
    pictures = folders.for_detection(args.data, args.size) if args.data else digits.for_detection(args.size)
    training, held_out = pictures.loaders(args.batch_size)

    net = build(pictures.classes, args.size, ctx)
    generator, loss_fn = SSDTargetGenerator(negative_mining_ratio=-1), SSDMultiBoxLoss()
    settings = {"learning_rate": args.lr, "lr_scheduler": running.cosine_schedule(args)}
    if args.plain:
        trainer = gluon.Trainer(net.collect_params(), "adam", settings)
    else:
        trainer = autofit.Trainer(net, "adam", settings, memory_limit=args.memory_limit, batchnorm=args.batchnorm)

    bar = running.progress(training, args.steps)
    for images, labels in bar:
        with autograd.record():
            classes, boxes, anchors = net(images.as_in_context(ctx))
            with autograd.pause():
                wanted = targets(generator, anchors, labels.as_in_context(ctx))
            (loss,), _, _ = loss_fn(classes, boxes, *wanted)
        loss.backward()
        trainer.step(1)
        bar.set_postfix(loss=f"{loss.sum().asscalar():.3f}")

    net.hybridize()  # SSD's graph for detecting is not its graph for training
    return running.report(trainer, loss, "mAP", mean_average_precision(net, held_out, ctx))


if __name__ == "__main__":
    main()
