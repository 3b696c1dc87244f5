"""Losses of each kind, in the `nd` interface. Each takes logits and labels."""

import numpy as np
from mxnet import gluon, nd

from tests.support.differential import ROWS
from tests.support.nets import cross_entropy


def per_row(out, y):
    return cross_entropy(out, y) * (ROWS / len(y))


def mean(out, y):
    return cross_entropy(out, y).mean() * ROWS


def top_k(out, y):
    loss = per_row(out, y)
    return loss * nd.topk(loss.detach(), k=len(y) // 3, ret_typ="mask")


def mean_over_valid(out, y):
    valid = y != 1
    return (cross_entropy(out, y) * valid).sum() / valid.sum() * ROWS


def count_from_the_output(out, y):
    return cross_entropy(out, y).sum() / nd.maximum((out > 0).sum() / out.shape[1], 1) * 4


def mixup(out, y):
    share, order = np.random.beta(2, 2), nd.array(np.random.permutation(len(y)))
    return share * per_row(out, y) + (1 - share) * per_row(out * 0.5 + out.take(order) * 0.5, y[::-1])


def label_smoothing(out, y):
    smooth = y.one_hot(out.shape[1], on_value=0.9, off_value=0.1 / out.shape[1])
    return gluon.loss.SoftmaxCELoss(sparse_label=False)(out, smooth) * (ROWS / len(y))


def softmax_output(out, y):
    return nd.SoftmaxOutput(out, y, grad_scale=ROWS, use_ignore=True, ignore_label=1, normalization="valid")


def centred(out, y):
    return per_row(out - out.mean(axis=0, keepdims=True), y)
