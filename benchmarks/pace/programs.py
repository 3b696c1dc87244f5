"""The programs, each with the cards that it runs on."""

from functools import partial
from typing import Callable, NamedTuple, Optional, Sequence

from . import loops, models


class ByHand(NamedTuple):
    label: str
    loop: Callable


class Case(NamedTuple):
    share: float  # of plain Gluon's need, which the card leaves for arrays
    target: Optional[float] = None  # the most that a steady step may take, over plain Gluon's
    by_hand: Optional[ByHand] = None
    lane_target: Optional[float] = None  # the most that it may take, over the longest of its work and its transfers


class Program(NamedTuple):
    build: Callable[[int], models.Model]
    rows: int  # or for a batch of one, the length of that
    cases: Sequence[Case] = (Case(1.1), Case(0.5), Case(0.25))


def parts(count):
    return ByHand(f"{count} parts", partial(loops.accumulating, parts=count))


def checkpoints(count):
    return ByHand(f"{count} checkpoints", partial(loops.checkpointing, checkpoints=count))


PROGRAMS = {
    "resnet50": Program(
        partial(models.classifier, "resnet50_v1"),
        128,
        [Case(1.1, 1.03), Case(0.5, 1.45, checkpoints(8)), Case(0.25, 3.0), Case(0.125, 7.0)],
    ),
    "resnet50_in_float16": Program(
        partial(models.classifier, "resnet50_v1", dtype="float16"), 128, [Case(1.1, 1.05), Case(0.5, 1.7)]
    ),
    "resnet50_with_frozen_batchnorm": Program(
        partial(models.frozen_classifier, "resnet50_v1"), 128, [Case(0.25, 1.55, parts(8)), Case(0.125, 2.1, parts(16))]
    ),
    "bert_base": Program(
        models.bert_base, 48, [Case(1.1, 1.03), Case(0.5, 1.13, parts(3)), Case(0.25, 2.4, parts(16))]
    ),
    "word_model": Program(models.word_model, 128, [Case(1.1, 1.05), Case(0.5, 1.2, parts(3))]),
    "inception_v3": Program(partial(models.classifier, "inceptionv3", side=299), 128),
    "densenet121": Program(partial(models.classifier, "densenet121"), 64),
    "mobilenet": Program(partial(models.classifier, "mobilenet1.0"), 128),
    "ssd": Program(models.ssd, 32),
    "unet": Program(models.unet, 2048, [Case(1 / 8), Case(1 / 32)]),
    "unet_on_a_volume": Program(models.unet_on_a_volume, 160, [Case(1 / 8)]),
    "resnet50_on_a_slide": Program(models.slide, 4096, [Case(1 / 8, 3.0), Case(1 / 32)]),
    "long_text": Program(models.long_text, 12_288, [Case(1 / 32, 2.5)]),
    "long_recording": Program(models.long_recording, 50_000, [Case(1 / 5, 2.0)]),
    "large_vocabulary": Program(
        partial(models.word_model, vocabulary=400_000),
        20,
        [Case(1 / 4, lane_target=1.3), Case(1 / 16, lane_target=1.3)],
    ),
    "deep_transformer": Program(models.deep_transformer, 4, [Case(1 / 8, lane_target=1.3)]),
}
