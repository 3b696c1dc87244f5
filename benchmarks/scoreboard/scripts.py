"""The scripts, and their arguments at the real size and at the small one."""

from typing import Callable, NamedTuple, Optional

from . import data


class Size(NamedTuple):
    batch: int
    arguments: str = ""
    batches: int = 2  # in an epoch
    samples: int = 0  # in each split of the data, where that is more than the batches need
    write_data: Optional[Callable] = None  # in place of the script's


class Script(NamedTuple):
    checkout: str
    path: str
    write_data: Callable
    arguments: str  # `{batch}` and `{epochs}` are filled in
    real: Size
    small: Size
    imports: tuple = ()  # beyond autofit's `examples` extra


def _gluoncv(path, *args, **kwargs):
    return Script("gluoncv", f"scripts/{path}", *args, **kwargs)


def _mxnet(path, *args):
    return Script("mxnet", f"example/gluon/{path}", *args)


_CLASSIFIER = "--num-gpus 1 --mode hybrid --batch-size {batch} --num-epochs {epochs}"
_DETECTOR = "--gpus 0 -j 0 --batch-size {batch} --epochs {epochs}"
_SMALL_PYRAMID = (
    "--image-short 1088 --image-max-size 1900 --anchor-alloc-size 512,512 "
    "--num-fpn-filters 64 --rpn-channel 64 --rcnn-num-samples 256 "
    "--num-box-head-conv-filters 64 --num_box_head_dense_filters 64"
)


def _imagenet(arguments, small):
    real, small = Size(128, "--model resnet50_v1"), Size(32, small, batches=1)
    path = "classification/imagenet/train_imagenet.py"
    return _gluoncv(path, data.imagenet, f"{_CLASSIFIER} --use-rec -j 1 {arguments}", real, small)


def _segmentation(model):
    arguments = f"--model {model} --dataset pascal_voc --aux --ngpus 1 --workers 0"
    arguments += " --batch-size {batch} --test-batch-size {batch} --epochs {epochs}"
    # The last epoch of three, since a schedule of one step has a rate of 0.
    small = Size(12, "--base-size 140 --crop-size 128 --epochs 3 --start_epoch 2", batches=1)
    return _gluoncv("segmentation/train.py", data.voc, arguments, Size(16), small)


def _with_a_pyramid(path, small):
    arguments = f"{_DETECTOR} --kv-store device --dataset coco --use-fpn --log-interval 1 --val-interval 2"
    small = Size(1, f"--network resnet18_v1b --momentum 0 custom-model {small}", batches=2)
    return _gluoncv(path, data.instances, arguments, Size(1, batches=3), small, imports=("pycocotools",))


def _word_model(vocabulary, small_batch, batch=64):
    arguments = "--cuda --tied --batch_size {batch} --epochs {epochs}"
    small = Size(small_batch, "--emsize 32 --nhid 32 --dropout 0")
    return _mxnet("word_language_model/train.py", data.words(vocabulary), arguments, Size(batch), small)


def _forecaster(name, real, small):
    arguments = f"{name} --batch-size {{batch}} --epochs {{epochs}}"
    return Script("programs", "forecasting.py", data.series, arguments, real, small, ("gluonts",))


def _textbook(function, rate, real, small):
    arguments = f"{function} --lr {rate} --batch-size {{batch}} --epochs {{epochs}}"
    real, small = (Size(*each, batches=5) for each in (real, small))
    return Script("programs", "textbook.py", data.nothing, arguments, real, small, ("d2l", "IPython"))


_SMALL_TRANSFORMER = (
    "--num-layers 2 --transformer-model-size 64 --transformer-feed-forward-num-hidden 256 "
    "--transformer-dropout-attention 0 --transformer-dropout-act 0 --transformer-dropout-prepost 0"
)

SCRIPTS = {
    "cifar10": _gluoncv(
        "classification/cifar/train_cifar10.py",
        data.cifar(),
        f"{_CLASSIFIER} -j 0",
        Size(128, "--model cifar_resnet110_v1"),
        Size(64, "--model cifar_resnet20_v1"),
    ),
    "imagenet": _imagenet("", "--model mobilenetv2_0.25 --use-pretrained --input-size 128"),
    "imagenet-float16": _imagenet(
        "--dtype float16 --label-smoothing --mixup", "--model cifar_resnet20_v1 --input-size 64"
    ),
    "ssd": _gluoncv(
        "detection/ssd/train_ssd.py", data.voc, _DETECTOR, Size(32), Size(8, "--network mobilenet0.25", batches=1)
    ),
    "yolo3": _gluoncv(
        "detection/yolo/train_yolo3.py",
        data.voc,
        f"{_DETECTOR} --no-random-shape --save-interval 1",
        Size(16),
        Size(16, "--network mobilenet0.25 --data-shape 224", batches=1),
    ),
    "centernet": _gluoncv(
        "detection/center_net/train_center_net.py",
        data.voc,
        _DETECTOR,
        Size(32),
        Size(24, "--data-shape 192", batches=1),
    ),
    "faster-rcnn": _gluoncv(
        "detection/faster_rcnn/train_faster_rcnn.py",
        data.voc,
        f"{_DETECTOR} --kv-store device",
        Size(1),
        Size(1, batches=1),
    ),
    "faster-rcnn-fpn": _with_a_pyramid("detection/faster_rcnn/train_faster_rcnn.py", _SMALL_PYRAMID),
    "mask-rcnn-fpn": _with_a_pyramid("instance/mask_rcnn/train_mask_rcnn.py", _SMALL_PYRAMID),
    "fcn": _segmentation("fcn"),
    "deeplab": _segmentation("deeplab"),
    "simple-pose": _gluoncv(
        "pose/simple_pose/train_simple_pose.py",
        data.keypoints,
        f"{_CLASSIFIER} -j 0 --num-joints 17 --lr 0.001 --use-pretrained-base",
        Size(32, "--model simple_pose_resnet50_v1b"),
        Size(24, "--model simple_pose_resnet18_v1b", batches=1),
        imports=("pycocotools",),
    ),
    "wgan": _gluoncv(
        "gan/wgan/train_wgan.py",
        data.cifar("data"),
        "--cuda --dataset cifar10 --dataroot data --workers 0 --batchSize {batch} --niter {epochs}",
        Size(64),
        Size(64, "--ngf 16 --ndf 16"),
        imports=("mxboard",),
    ),
    "cyclegan": _gluoncv(
        "gan/cycle_gan/train_cgan.py",
        data.pictures("data/trainA", "data/trainB"),
        "--dataroot data --workers 0 --batchSize {batch} --niter {epochs} --niter_decay 0",
        Size(1),
        Size(4, "--ngf 8 --ndf 8 --loadSize 72 --fineSize 64"),
        imports=("mxboard",),
    ),
    "action-recognition": _gluoncv(
        "action-recognition/train_recognizer.py",
        data.clips,
        f"{_CLASSIFIER} -j 0 --model r2plus1d_resnet18_kinetics400 --lr 0.001 --dataset custom --data-dir . "
        "--val-data-dir . --train-list clips.txt --val-list clips.txt --new-height 128 --new-width 171",
        Size(16, "--input-size 112 --new-length 16"),
        Size(8, "--input-size 48 --new-length 4", batches=1),
        imports=("mxboard",),
    ),
    "depth": _gluoncv(
        "depth/train.py",
        data.kitti,
        "--model_zoo monodepth2_resnet18_kitti_mono_640x192 --num_workers 0 "
        "--model_zoo_pose monodepth2_resnet18_posenet_kitti_mono_640x192 --batch_size {batch} --num_epochs {epochs}",
        Size(12),
        Size(8, "--height 96 --width 160 --disable_automasking", batches=1),  # the masks break ties by noise
    ),
    "tracking": _gluoncv(
        "tracking/siamrpn/train.py",
        data.tracks,
        "--ngpus 1 -j 0 --warmup-epochs 0 --batch-size {batch} --epochs {epochs}",
        Size(128),
        Size(8),
    ),
    "words-10k": _word_model(10_000, 64),
    "words-33k": _word_model(33_000, 20),
    "words-250k": _word_model(250_000, 8),
    "words-1m": _word_model(1_000_000, 2, batch=32),  # the logits of 64 would be more than MXNet can index
    "dcgan": _mxnet(
        "dc_gan/dcgan.py",
        data.cifar("data"),
        "--cuda --batch-size {batch} --nepoch {epochs} --inception_score=",
        Size(64),
        Size(64, "--ngf 16 --ndf 16"),
    ),
    "style-transfer": _mxnet(
        "style_transfer/main.py",
        data.styles,
        "train --batch-size {batch} --epochs {epochs}",
        Size(4),
        Size(8, "--ngf 16 --image-size 64 --style-size 64"),
    ),
    "super-resolution": _mxnet(
        "super_resolution/super_resolution.py",
        data.bsds,
        "--use-gpu --batch_size {batch} --epochs {epochs}",
        Size(4, samples=100),
        Size(8, "--test_batch_size 8"),
    ),
    "sockeye-train": Script(
        "programs",
        "sockeye_train.py",
        data.sentences(32_000),
        f"{data.SOCKEYE_FILES} --disable-device-locking --batch-type sentence --batch-size {{batch}} "
        "--max-num-epochs {epochs}",
        Size(128),
        Size(64, _SMALL_TRANSFORMER, write_data=data.sentences(4000)),
        ("sockeye",),
    ),
    "sockeye-translate": Script(
        "programs",
        "sockeye_translate.py",
        data.translator(32_000),
        "--models model --input text --output translations.txt --disable-device-locking "
        "--batch-size {batch} --chunk-size {batch}",
        Size(128, batches=4),
        Size(64, "--max-output-length 8", write_data=data.translator(4000, _SMALL_TRANSFORMER)),
        ("sockeye",),
    ),
    "gluonts-deepar": _forecaster("deepar", Size(1024, "--context 24"), Size(512, "--context 24 --no-dropout")),
    "gluonts-mqcnn": _forecaster("mqcnn", Size(256, "--context 168"), Size(64, "--context 48")),
    "gluonts-transformer": _forecaster(
        "transformer", Size(256, "--context 168"), Size(128, "--context 48 --no-dropout")
    ),
    "d2l-ch6": _textbook("train_ch6", 0.05, (256, "--size 96"), (24, "--size 16")),
    "d2l-ch8": _textbook("train_ch8", 1, (256, "--size 35"), (128, "--size 35 --words 2000")),
    "d2l-ch13": _textbook("train_ch13", 0.001, (256, "--size 32"), (24, "--size 16")),
    "d2l-seq2seq": _textbook("train_seq2seq", 0.005, (256, "--size 35"), (128, "--size 20 --words 2000")),
}
