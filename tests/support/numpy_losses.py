"""The losses of `losses.py` as they are written under `npx.set_np()`."""

import numpy as onp
from mxnet import gluon, np, npx

from tests.support.differential import ROWS


def cross_entropy(out, y):
    return -npx.pick(npx.log_softmax(out), y)


def per_row(out, y):
    return cross_entropy(out, y) * (ROWS / len(y))


def mean(out, y):
    return gluon.loss.SoftmaxCELoss()(out, y).mean() * ROWS


def top_k(out, y):
    loss = per_row(out, y)
    return loss * npx.topk(loss.detach(), k=len(y) // 3, ret_typ="mask")


def mean_over_valid(out, y):
    valid = (y != 1).astype("float32")
    return (cross_entropy(out, y) * valid).sum() / valid.sum() * ROWS


def count_from_the_output(out, y):
    return cross_entropy(out, y).sum() / np.maximum((out > 0).astype("float32").sum() / out.shape[1], 1) * 4


def mixup(out, y):
    share, order = onp.random.beta(2, 2), np.array(onp.random.permutation(len(y)), dtype="int32")
    return share * per_row(out, y) + (1 - share) * per_row(out * 0.5 + out[order] * 0.5, y[::-1])


def label_smoothing(out, y):
    smooth = npx.one_hot(y, out.shape[1], on_value=0.9, off_value=0.1 / out.shape[1])
    return gluon.loss.SoftmaxCELoss(sparse_label=False)(out, smooth) * (ROWS / len(y))


def softmax_output(out, y):
    """This interface has no such operator, so its scripts index the chances."""
    return -np.log(npx.softmax(out)[np.arange(len(y)), y]) * (ROWS / len(y))


def centred(out, y):
    return per_row(out - out.mean(axis=0, keepdims=True), y)
