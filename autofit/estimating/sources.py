"""Nets by what a user types: a model zoo's name, an exported symbol file, or `module:function`."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import importlib.util
import json
import os
import re
import stat
import sys
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import mxnet as mx
from mxnet.gluon import Block, SymbolBlock
from mxnet.gluon.model_zoo import vision

from ..errors import UsageError
from ..graph.nodes import Shape
from ..internals.downloads import downloads_refused
from ..sizes import MIB, format_size
from .graph import brief

LARGEST_FILE = 64 * MIB
_EXTENTS = {
    "cifar": (32, 32),
    "inceptionv3": (299, 299),
    "ssd_300": (300, 300),
    "yolo3": (416, 416),
    "fcn|psp|deeplab|icnet|danet": (480, 480),
    "ssd_512|center_net": (512, 512),
    "fastscnn": (1024, 1024),
    "c3d|p3d|r2plus1d": (16, 112, 112),
    "i3d": (32, 224, 224),
}
_BOXES = 20  # in an image
_FUNCTION = re.compile(r"([\w.]+|.+\.py):[\w.]+")
_EXPORT = "Give the -symbol.json file that `net.export` writes."


class Source(NamedTuple):
    net: Block
    shape: Shape | None = None  # of the usual input, for a model from a zoo
    takes_names: bool = True  # a symbol file's net takes its inputs in the order in which they were named


def load(name: str, options: Mapping[str, Any], input_names: Sequence[str | None]) -> Source:
    if _FUNCTION.fullmatch(name):
        return Source(_build(name, _imported(name), options))
    if os.path.isfile(name) or os.sep in name or name.lower().endswith((".json", ".params", ".py", ".onnx")):
        if options:
            raise UsageError(f"A symbol file takes no arguments: leave out {', '.join(options)}.")
        return Source(_read_symbol(Path(name), input_names), takes_names=False)
    return _from_zoo(name.lower(), options)


def _build(name: str, function: Any, options: Mapping[str, Any]) -> Block:
    try:
        with downloads_refused(name):
            net = function(**options)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Building {name} failed: {brief(error)}. Check its arguments.") from error
    if not isinstance(net, Block):
        raise UsageError(f"{name} returned {type(net).__name__}: it must return a Gluon block.")
    return net


def _imported(name: str) -> Any:
    module, _, path = name.rpartition(":")
    folder = os.getcwd()  # as `python -m` has it
    if module.endswith(".py"):
        folder, module = str(Path(module).resolve().parent), Path(module).stem
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        with downloads_refused(name):
            found = importlib.import_module(module)
        for attribute in path.split("."):
            found = getattr(found, attribute)
    except UsageError:
        raise
    except SystemExit as error:
        raise UsageError(
            f'Importing {module} ends the program: put its work under `if __name__ == "__main__"`.'
        ) from error
    except Exception as error:
        raise UsageError(
            f"Cannot load {name}: {brief(error)}. Give module:function or path/file.py:function."
        ) from error
    return found


def load_loss(name: str) -> Callable[..., Any]:
    """A class in `gluon.loss`, or `module:function`. A block's class is built with its defaults."""
    known = [each for each in mx.gluon.loss.__all__ if each != "Loss"]
    if not _FUNCTION.fullmatch(name) and name not in known:
        raise UsageError(f"No loss is named {name[:200]!r}: give module:function, or one of {', '.join(known)}.")
    found = getattr(mx.gluon.loss, name) if name in known else _imported(name)
    return _build(name, found, {}) if isinstance(found, type) else found


def targets_of(net: Block, image: Shape) -> list[Shape]:
    """The further inputs of a zoo's YOLO, which computes its loss itself and so takes its targets in training."""
    if type(net).__name__ != "YOLOV3" or len(image) != 4:
        return []
    anchors = 3 * sum(-(-image[2] // stride) * -(-image[3] // stride) for stride in (8, 16, 32))
    return [(image[0], _BOXES, 4), *((image[0], anchors, width) for width in (1, 2, 2, 2, len(net.classes)))]


def _usual_shape(name: str) -> Shape:
    return (1, 3, *next((extent for pattern, extent in _EXTENTS.items() if re.match(pattern, name)), (224, 224)))


def _from_zoo(name: str, options: Mapping[str, Any]) -> Source:
    # Gluon lists its names only in the error for an unknown one.
    try:
        vision.get_model("")
    except ValueError as error:
        names = str(error).split("\n\t")[1:]
    if name in names:
        return Source(_build(name, lambda **given: vision.get_model(name, **given), options), _usual_shape(name))
    has_gluoncv = importlib.util.find_spec("gluoncv") is not None
    if has_gluoncv:
        from gluoncv import model_zoo

        names += model_zoo.get_model_list()
    if name not in names:
        nearest = ", ".join(difflib.get_close_matches(name[:200], set(names), n=4, cutoff=0))
        hint = "" if has_gluoncv else " For more models, install gluoncv."
        raise UsageError(f"No model is named {name[:200]!r}. The nearest names are {nearest}.{hint}")

    if "rcnn" in name:
        raise UsageError(
            f"{name} is built for one batch size, so its memory has no curve to estimate. Estimate its backbone, "
            "such as resnet50_v1b, for a lower bound."
        )

    def build(**given: Any) -> Block:
        with contextlib.suppress(Exception):  # a model without a backbone objects to this argument, in its own way
            return model_zoo.get_model(name, **{"pretrained": False, "pretrained_base": False, **given})
        return model_zoo.get_model(name, **{"pretrained": False, **given})

    return Source(_build(name, build, options), _usual_shape(name))


def _read_json(path: Path) -> Any:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{path} is not a file. {_EXPORT}")
        if status.st_size > LARGEST_FILE:
            sizes = f"{format_size(status.st_size)}, and the limit is {format_size(LARGEST_FILE)}"
            raise UsageError(f"{path} is too large for a symbol file: it has {sizes}. {_EXPORT}")
        return json.loads(path.read_bytes())
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. {_EXPORT}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged or is not JSON ({brief(error)}). {_EXPORT}") from error


def _is_graph(parsed: Any) -> bool:
    """MXNet follows a graph's links unchecked, and a bad one ends the process."""
    try:
        nodes = parsed["nodes"]
        links = [(link, number) for number, node in enumerate(nodes) for link in node["inputs"]]
        links += [(link, len(nodes)) for link in parsed["heads"]]
        return (
            bool(parsed["heads"])
            and all(0 <= link[0] < reader and link[1] >= 0 for link, reader in links)
            and all(nodes[number]["op"] == "null" for number in parsed["arg_nodes"])
            and not any(link[1] for link, _ in links if nodes[link[0]]["op"] == "null")
        )
    except (TypeError, LookupError):
        return False


def _without_loss_layers(parsed: dict[str, Any]) -> dict[str, Any]:
    """A graph from the Module API ends in its loss, which reads the labels. An estimate brings its own."""

    def scores(head: list[int]) -> list[int]:
        node = parsed["nodes"][head[0]]
        return node["inputs"][0] if str(node.get("op")).endswith("Output") and node["inputs"] else head

    return {**parsed, "heads": [scores(head) for head in parsed["heads"]]}


def _read_symbol(path: Path, input_names: Sequence[str | None]) -> Block:
    parsed = _read_json(path)
    if not _is_graph(parsed):
        raise UsageError(f"{path} is JSON, but not a sound MXNet graph. {_EXPORT}")
    try:
        symbol = mx.sym.load_json(json.dumps(_without_loss_layers(parsed), ensure_ascii=False))
        arguments = symbol.list_arguments()
        names = sorted(
            (name for name in arguments if re.fullmatch(r"data\d*", name)), key=lambda name: (len(name), name)
        )
        names = names or arguments[:1]
        if any(input_names):
            names = [name for name in input_names if name is not None and name in arguments]
        net = SymbolBlock(symbol, [mx.sym.var(name) for name in names or arguments[:1]])
    except Exception as error:  # MXNet's errors come in many types
        raise UsageError(f"MXNet cannot load {path} ({brief(error)}). {_EXPORT}") from error
    if any(input_names) and len(names) != len(input_names):
        raise UsageError(f"Name each input of {path}, or none. Its variables begin with {', '.join(arguments[:8])}.")
    if len(names) != len(input_names):
        raise UsageError(f"{path} takes the inputs {', '.join(names)}: give one --shape for each.")
    return net
