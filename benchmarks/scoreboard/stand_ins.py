"""In the script's process: what it gets in place of downloads, long loops and chance. Every run gets the same."""

import itertools
import os
import random
import sys

import mxnet as mx
import numpy as np
import requests
from mxnet import gluon
from PIL import Image

_ANY_PICTURE = 1, 3, 299, 299  # Inception takes no other size


def wrap(owner, name):
    """Replaces a method by the decorated function, which gets the original as its first argument."""

    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return replace


def seed():
    for generator in (random, np.random, mx.random):
        generator.seed(0)


def stay_offline():
    """Made-up data passes for the real files, and an empty file of weights loads as random ones."""
    requests.Session.request = lambda _, method, url, **__: sys.exit(f"The script wants to download {url}")
    gluon.data.vision.datasets.check_sha1 = gluon.contrib.data.text.check_sha1 = lambda *_: True
    for name in ("mxnet.gluon.model_zoo.model_store", "gluoncv.model_zoo.model_store"):
        if name in sys.modules:
            sys.modules[name].get_model_file = lambda *_, **__: os.devnull

    @wrap(gluon.Block, "load_parameters")
    def _(load, net, filename, ctx=None, *args, **kwargs):
        if os.path.getsize(filename):
            return load(net, filename, ctx, *args, **kwargs)
        net.initialize(mx.init.Xavier(), ctx, force_reinit=True)
        net.infer_shape(mx.nd.empty(_ANY_PICTURE))  # loaded weights would have their shapes
        net._clear_cached_op()
        for param in net.collect_params().values():
            param._finish_deferred_init()
        for shift in net.collect_params(".*beta").values():
            shift.set_data(mx.nd.ones(shift.shape))  # at 0, a deep random net amplifies rounding far more

    @wrap(gluon.ParameterDict, "load")
    def _(load, params, filename, ctx=None, *args, **kwargs):
        if os.path.getsize(filename):
            return load(params, filename, ctx, *args, **kwargs)
        params.initialize(mx.init.Xavier(), ctx)


def restore_old_names():
    Image.ANTIALIAS = Image.LANCZOS  # gone in Pillow 10
    if zoo := sys.modules.get("gluoncv.model_zoo.model_zoo"):  # a broken function of the same name hides this one
        module = sys.modules["gluoncv.model_zoo.rcnn.faster_rcnn.faster_rcnn"]
        zoo._models["custom_faster_rcnn_fpn"] = module.custom_faster_rcnn_fpn


def shorten_epochs(batches):
    wrap(gluon.data.DataLoader, "__iter__")(lambda each, loader: itertools.islice(each(loader), batches))
    wrap(gluon.data.DataLoader, "__len__")(lambda length, loader: min(length(loader), batches))


def read_zeros():
    """At the real size the card copies no large array, and the script would read whatever the host's memory held."""
    largest = float(os.environ["SIMGPU_VALUES_MIB"]) * 2**20

    @wrap(mx.nd.NDArray, "asnumpy")
    def _(read, array):
        values = read(array)
        is_void = values.nbytes > largest and array.context.device_type == "gpu"
        return np.zeros(values.shape, values.dtype) if is_void else values

    # Detections may also come by way of the host, and this metric makes a list as long as the largest class.
    if metrics := sys.modules.get("gluoncv.utils.metrics.voc_detection"):

        @wrap(metrics.VOCMApMetric, "update")
        def _(update, metric, boxes, classes, *rest):
            classes = classes if isinstance(classes, list) else [classes]
            update(metric, boxes, [mx.nd.zeros(each.asnumpy().shape) for each in classes], *rest)


def drop_nothing():
    wrap(gluon.nn.Dropout, "__init__")(lambda init, layer, rate, *args, **kwargs: init(layer, 0, *args, **kwargs))


def reverse_rows():
    """Changes the order of every sum over the batch, and nothing else."""

    def flipped(batch):
        if isinstance(batch, dict):
            return {name: flipped(each) for name, each in batch.items()}
        if isinstance(batch, mx.np.ndarray):
            return mx.np.flip(batch, 0)
        return batch.flip(0) if isinstance(batch, mx.nd.NDArray) else type(batch)(map(flipped, batch))

    wrap(gluon.data.DataLoader, "__iter__")(lambda each, loader: map(flipped, each(loader)))
    for name in ("getdata", "getlabel"):
        wrap(mx.io.MXDataIter, name)(lambda get, records: flipped(get(records)))


def perturb_weights(seed):
    """Moves each initial weight by about one rounding error: 1e-7 of itself, or 1e-3 in float16."""
    noise, waiting = np.random.RandomState(seed), set()

    def perturb(param):
        values = param.list_data()[0].asnumpy()
        factors = 1 + np.finfo(values.dtype).eps * noise.standard_normal(values.shape)
        array = mx.np.array if mx.is_np_array() else mx.nd.array
        param.set_data(array(values * factors, dtype=values.dtype))

    @wrap(gluon.Trainer, "__init__")
    def _(init, trainer, *args, **kwargs):
        init(trainer, *args, **kwargs)
        for param in trainer._params:
            if param.grad_req != "null":
                waiting.add(param) if param._data is None else perturb(param)

    @wrap(gluon.Parameter, "_init_impl")
    def _(init, param, *args):
        init(param, *args)
        if param in waiting:
            waiting.remove(param)
            perturb(param)
