"""Made-up data in the formats that the scripts read: coloured boxes on smooth noise, and random words.

Each function fills `home`, which is both the script's home folder and its working folder, with `count` samples a split.
"""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from mxnet import recordio
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 500, 375
_DATASETS = ".mxnet/datasets"
_CLASSES = {1: "aeroplane", 2: "bicycle", 3: "bird", 4: "boat"}  # Pascal VOC's first
_JOINTS = 17
SOCKEYE_FILES = (
    "-s text -t text -vs validation -vt validation -o model --decode-and-evaluate 0 "
    "--source-vocab vocabulary --target-vocab vocabulary"
)


def _at(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _scene(seed):
    """A picture, and the class and corners of each box in it."""
    rng = np.random.RandomState(seed)
    picture = Image.fromarray(rng.randint(0, 256, (24, 32, 3), "uint8")).resize((WIDTH, HEIGHT), Image.BILINEAR)
    boxes = []
    for _ in range(rng.randint(1, 4)):
        left, top, width, height = rng.randint((10, 10, 80, 80), (240, 170, 250, 200)).tolist()
        boxes.append((rng.randint(1, len(_CLASSES) + 1), (left, top, left + width, top + height)))
        ImageDraw.Draw(picture).rectangle(boxes[-1][1], tuple(rng.randint(0, 256, 3).tolist()))
    return picture, boxes


def pictures(*folders):
    def write(home, count):
        for number, folder in enumerate(folders):
            for at in range(count):
                _scene(number * count + at)[0].save(_at(home / folder / f"{at}.jpg"))

    return write


bsds = pictures(f"{_DATASETS}/BSDS500/images/train", f"{_DATASETS}/BSDS500/images/test")


def imagenet(home, count):
    for number, split in enumerate(("train", "val")):
        stem = _at(home / _DATASETS / "imagenet/rec" / split)
        records = recordio.MXIndexedRecordIO(f"{stem}.idx", f"{stem}.rec", "w")
        for at in range(count):
            header = recordio.IRHeader(flag=0, label=at % 1000, id=at, id2=0)
            records.write_idx(at, recordio.pack_img(header, np.array(_scene(number * count + at)[0]), quality=75))
        records.close()


def styles(home, count):
    pictures("dataset/all")(home, count)
    pictures("images/styles")(home, 1)
    _at(home / "models/mxvgg.params").touch()


def cifar(folder=f"{_DATASETS}/cifar10"):
    def write(home, count):
        rng = np.random.RandomState(0)
        for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
            records = rng.randint(0, 256, (count, 1 + 3 * 32 * 32), "uint8")
            records[:, 0] %= 10
            records.tofile(_at(home / folder / f"{name}.bin"))

    return write


def _annotation(boxes):
    def tags(**fields):
        return "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())

    objects = (
        tags(object=tags(name=_CLASSES[kind], difficult=0, bndbox=tags(xmin=x0, ymin=y0, xmax=x1, ymax=y1)))
        for kind, (x0, y0, x1, y1) in boxes
    )
    return tags(annotation=tags(size=tags(width=WIDTH, height=HEIGHT)) + "".join(objects))


def voc(home, count):
    root = home / _DATASETS / "voc/VOC2012"
    for at in range(count):
        (picture, boxes), mask = _scene(at), Image.new("L", (WIDTH, HEIGHT))
        for kind, corners in boxes:
            ImageDraw.Draw(mask).rectangle(corners, kind, outline=255, width=5)  # 255 is ignored by the loss
        picture.save(_at(root / f"JPEGImages/{at}.jpg"))
        mask.save(_at(root / f"SegmentationClass/{at}.png"))
        _at(root / f"Annotations/{at}.xml").write_text(_annotation(boxes))
    for split in ("Main/trainval", "Main/test", "Segmentation/trainval", "Segmentation/val"):
        _at(root / f"ImageSets/{split}.txt").write_text("".join(f"{at}\n" for at in range(count)))
    root.with_name("VOC2007").symlink_to(root)


def keypoints(home, count):
    root, rng, images, people = home / _DATASETS / "coco", np.random.RandomState(0), [], []
    for at in range(count):
        picture, [(_, (x0, y0, x1, y1)), *_] = _scene(at)
        picture.save(_at(root / f"train2017/{at}.jpg"))
        images.append({"id": at, "coco_url": f"train2017/{at}.jpg", "width": WIDTH, "height": HEIGHT})
        joints = rng.randint((x0, y0, 0), (x1, y1, 3), (_JOINTS, 3)).ravel().tolist()
        box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
        people.append({"id": at, "image_id": at, "category_id": 1, "iscrowd": 0, "keypoints": joints, **box})
    content = {"images": images, "annotations": people, "categories": [{"id": 1, "name": "person"}]}
    _at(root / "annotations/person_keypoints_train2017.json").write_text(json.dumps(content))


def instances(home, count):
    """COCO's, in pictures of changing size."""
    from gluoncv.data import COCODetection

    root = home / _DATASETS / "coco"
    categories = [{"id": at, "name": name} for at, name in enumerate(COCODetection.CLASSES, 1)]
    for split in ("train2017", "val2017"):
        images, objects = [], []
        for at in range(count):
            (picture, boxes), width = _scene(at), WIDTH + 70 * (at % 3)
            picture.crop((0, 0, width, HEIGHT)).save(_at(root / split / f"{at}.jpg"))
            images.append({"id": at, "coco_url": f"{split}/{at}.jpg", "width": width, "height": HEIGHT})
            for kind, (x0, y0, x1, y1) in boxes:
                box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": 0}
                outline = [[x0, y0, x1, y0, x1, y1, x0, y1]]
                objects.append(
                    {"id": len(objects), "image_id": at, "category_id": kind, "segmentation": outline, **box}
                )
        content = {"info": {}, "images": images, "annotations": objects, "categories": categories}
        _at(root / f"annotations/instances_{split}.json").write_text(json.dumps(content))


def clips(home, count, frames=20, videos=8):
    for at in range(videos * frames):
        _scene(at)[0].resize((171, 128)).save(_at(home / f"{at // frames}/img_{at % frames + 1:05d}.jpg"))
    (home / "clips.txt").write_text("".join(f"{at % videos} {frames} {at % 101}\n" for at in range(count)))


def kitti(home, count):
    """One drive without laser scans, so validation predicts one batch and scores nothing."""
    root = home / _DATASETS / "kitti"
    for at in range(count + 2):
        _scene(at)[0].save(_at(root / f"kitti_data/drive/image_02/data/{at:010d}.jpg"))
    for split in ("train", "val"):
        lines = "".join(f"drive {at + 1} l\n" for at in range(count))
        _at(root / f"splits/eigen_zhou/{split}_files.txt").write_text(lines)


def tracks(home, count):
    """Each of SiamRPN's four sources has the same videos, of one frame each."""
    root, videos = home / _DATASETS / "tracking", {}
    for at in range(count):
        picture, [(_, corners), *_] = _scene(at)
        picture.resize((511, 511)).save(_at(root / f"vid/crop511/{at}/000000.00.x.jpg"))
        videos[at] = {"00": {"000000": corners}}
    for name in ("train", "train2017"):
        (root / f"vid/{name}.json").write_text(json.dumps(videos))
    for source in ("Youtube_bb", "coco", "det"):
        (root / source).symlink_to(root / "vid")


def series(home, count, hours=1000):
    rng, daily = np.random.RandomState(0), np.sin(np.arange(hours) * 2 * np.pi / 24)
    targets = (rng.uniform(1, 10) * (2 + daily + 0.2 * rng.randn(hours)) for _ in range(count // 2))
    lines = (json.dumps({"start": "2020-01-01 00:00", "target": each.round(2).tolist()}) for each in targets)
    (home / "series.json").write_text("\n".join(lines))


def nothing(home, count):
    """For a script that makes up its own data."""


def sentences(vocabulary, length=31):
    """A text that is its own translation, with Sockeye's vocabulary. Its sentences fill one bucket."""

    def write(home, count):
        rows = np.random.RandomState(0).zipf(1.2, (count, length)) % vocabulary
        lines = [" ".join(f"w{each}" for each in row) + "\n" for row in rows]
        (home / "text").write_text("".join(lines))
        (home / "validation").write_text("".join(lines[: count // 2]))
        tokens = "<pad>", "<unk>", "<s>", "</s>", *(f"w{each}" for each in range(vocabulary))
        (home / "vocabulary").write_text(json.dumps({token: at for at, token in enumerate(tokens)}))

    return write


def translator(vocabulary, arguments=""):
    """The text, and a model that Sockeye has trained on the CPU for one update."""

    @functools.lru_cache(maxsize=None)
    def trained():
        folder = tempfile.TemporaryDirectory()
        sentences(vocabulary)(Path(folder.name), 2)
        command = f"-m sockeye.train {SOCKEYE_FILES} {arguments} --use-cpu --optimizer sgd --max-updates 1"
        command += " --batch-type sentence --batch-size 1 --batch-sentences-multiple-of 1"
        subprocess.run([sys.executable, *command.split(), "--quiet"], cwd=folder.name, check=True)
        return folder

    def write(home, count):
        sentences(vocabulary)(home, count)
        (home / "model").symlink_to(Path(trained().name, "model"))

    return write


def words(vocabulary, length=35):
    """A sample is a run of `length` words. The training text also has each word once."""

    def write(home, count):
        rng = np.random.RandomState(0)
        for split in ("train", "valid", "test"):
            tokens = rng.zipf(1.2, (count + 1) * length) % vocabulary
            if split == "train":
                tokens = rng.permutation(np.concatenate([tokens, np.arange(vocabulary)]))
            _at(home / f"data/wiki.{split}.tokens").write_text(" ".join(f"w{each}" for each in tokens))

    return write
