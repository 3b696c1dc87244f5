"""Trains a U-Net on one large picture that it makes, under a limit far below its need, and segments a second one.

The picture shows discs and rings in noise, like cells on a slide. In the result discs are red, and rings blue.
"""

import argparse

import mxnet as mx
import numpy as np
from common import running
from mxnet import autograd, gluon
from mxnet.gluon import nn
from PIL import Image, ImageDraw
from tqdm import trange

import autofit

COLOURS = np.array([(0, 0, 0), (255, 40, 40), (40, 120, 255)])  # of the background, the discs and the rings
STRIDE, AREA_OF_A_CELL = 4, 2500  # pixels


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--size", type=running.positive, default=1024, help="of the pictures, in pixels a side")
    parser.add_argument("--memory-limit", default="96MiB", help="the most that training may hold")
    parser.add_argument("--plain", action="store_true", help="use gluon.Trainer, which knows no limit")
    parser.add_argument("--steps", type=running.positive, default=40, help="number of updates")
    parser.add_argument("--out", default="segmented.png", help="where to save the result")
    parser.add_argument("--gpu", type=int, help="number of the GPU to train on, in place of the CPU")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the pictures")
    args = parser.parse_args(argv)
    if args.size % STRIDE:
        parser.error(f"--size must be a multiple of {STRIDE}, the U-Net's stride")
    if not args.out.lower().endswith(".png"):
        parser.error("--out must end in .png")
    return args


def slide(size):
    """The pixels, and the class of each."""
    shades, classes = (Image.new("L", (size, size)) for _ in range(2))
    for _ in range(max(2, size * size // AREA_OF_A_CELL)):
        (left, top), width, kind = np.random.randint(size, size=2), np.random.randint(12, 22), np.random.randint(1, 3)
        box = left, top, left + width, top + width
        ImageDraw.Draw(shades).ellipse(box, fill=160 if kind == 1 else 0, outline=160, width=3)
        ImageDraw.Draw(classes).ellipse(box, fill=int(kind))
    noisy = np.asarray(shades) + np.random.normal(48, 32, (size, size))
    return noisy.clip(0, 255).astype(np.uint8), np.asarray(classes)


def convolutions(channels):
    block = nn.HybridSequential()
    for _ in range(2):
        block.add(nn.Conv2D(channels, 3, padding=1, use_bias=False), nn.BatchNorm(momentum=0.7), nn.Activation("relu"))
    return block


class UNet(nn.HybridBlock):
    def __init__(self, widths=(8, 16, 32)):
        super().__init__()
        self.downs, self.ups, self.last = nn.HybridSequential(), nn.HybridSequential(), nn.Conv2D(len(COLOURS), 1)
        self.downs.add(*map(convolutions, widths))
        self.ups.add(*map(convolutions, widths[-2::-1]))

    def hybrid_forward(self, F, x):
        skips = []
        for down in self.downs:
            skips.append(x := down(F.Pooling(x, kernel=(2, 2), stride=(2, 2)) if skips else x))
        for up, skip in zip(self.ups, skips[-2::-1]):
            x = up(F.concat(skip, F.UpSampling(x, scale=2, sample_type="nearest")))
        return self.last(x)


def main(argv=None):
    args = parse(argv)
    ctx = running.start(args)
    net, loss_fn = UNet(), gluon.loss.SoftmaxCrossEntropyLoss(axis=1)
    net.initialize(mx.init.Xavier(), ctx)
    net.hybridize()
    if args.plain:
        trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})
    else:
        trainer = autofit.Trainer(net, "adam", {"learning_rate": 0.02}, memory_limit=args.memory_limit)

    pixels, classes = slide(args.size)
    x, y = mx.nd.array(pixels[None, None] / 255, ctx), mx.nd.array(classes[None], ctx)
    for _ in (bar := trange(args.steps, unit="step")):
        with autograd.record():
            loss = loss_fn(net(x), y)
        loss.backward()
        trainer.step(1)
        bar.set_postfix(loss=f"{loss.asscalar():.3f}")

    pixels, classes = slide(args.size)
    x[:] = pixels[None, None] / 255
    found = net(x).argmax(axis=1).asnumpy()[0].astype(int)
    Image.fromarray(((pixels[..., None] + COLOURS[found]) // 2).astype(np.uint8)).save(args.out)
    print(f"Saved {args.out}")
    overlaps = [
        ((found == each) & (classes == each)).sum() / ((found == each) | (classes == each)).sum() for each in (1, 2)
    ]
    return running.report(trainer, loss, "mean IoU of discs and rings", np.mean(overlaps))


if __name__ == "__main__":
    main()
