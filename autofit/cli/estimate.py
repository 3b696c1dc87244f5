"""`autofit estimate`."""

from __future__ import annotations

import argparse
import ast
import contextlib
import faulthandler
import functools
import io
import itertools
import json
import math
import os
import re
import sys
import warnings
from typing import TYPE_CHECKING, Any, Sequence

from ..errors import AutofitError, UsageError
from ..sizes import format_size, parse_size

if TYPE_CHECKING:
    from ..estimating import Estimate

MOST_VARIANTS = 64
_USUAL_SIZES = (1, 8, 32, 128)


def _counts(text: str) -> tuple[int, ...]:
    parts = re.split(r"\s*[,x ]\s*", text.strip("()[], "))
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,30}", part) for part in parts):
        raise argparse.ArgumentTypeError(
            f"cannot read {text[:60]!r}: give whole numbers from 1 up, such as 1,3,224,224"
        )
    return tuple(map(int, parts))


def _named_shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    name, _, counts = text.rpartition("=")
    return name or None, _counts(counts)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("estimate", help="tell a model's memory before training")
    add = parser.add_argument
    add("model", help="a Gluon or GluonCV model's name, an exported -symbol.json, or module:function")
    add("arguments", nargs="*", metavar="NAME=VALUE", help="for the model; vocab=10000,50000 sweeps over the values")
    add("--shape", type=_named_shape, action="append", help="[NAME=]SHAPE with the batch axis, once for each input")
    add("--loss", help="a class in gluon.loss, or module:function of the net's result and the labels")
    add("--label", type=_counts, action="append", default=[], help="a label's shape, once for each that --loss takes")
    add("--batch-axis", type=int, action="append", help="once for all inputs, or once for each")
    add("--dtype", action="append", help="once for all inputs, or once for each (default: float32)")
    add("--nonzeros", type=int, action="append", help="the most non-zeros in a sparse input of that shape; 0 if dense")
    add("--batch-size", type=_counts, help="the sizes to report (default: 1,8,32,128)")
    add("--memory-limit", help="also report the largest batch within this, such as 8GiB, and each size's plan")
    add("--method", choices=("measured", "shapes"), help="default: measured, unless its trials would not fit")
    add("--optimizer", default="sgd", help="as gluon.Trainer names it (default: sgd)")
    add("--optimizer-param", action="append", default=[], metavar="NAME=VALUE", help="such as momentum=0.9")
    add("--inference", action="store_true", help="estimate a forward pass alone")
    add("--recompute", action="store_true", help="with activation recomputation")
    add("--keep-outputs", action="store_true", help="the loop holds the net's outputs during backward")
    add("--gpu", type=int, metavar="N", help="for this GPU instead of the CPU")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--plot", metavar="FILE", help="save a plot of memory against batch size (.png, .svg, .pdf)")
    parser.set_defaults(run=run)
    parser.parse_known_args = functools.partial(_with_late_arguments, parser.parse_known_args)


def _with_late_arguments(parse: Any, *args: Any) -> tuple[argparse.Namespace, list[str]]:
    """argparse takes NAME=VALUE only straight after the model, and users also put it after the options."""
    found, rest = parse(*args)
    late = [each for each in rest if re.match(r"\w+=", each)]
    found.arguments = [*found.arguments, *late]
    return found, [each for each in rest if each not in late]


def _values(text: str) -> list[Any]:
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
        return list(ast.literal_eval(f"[{text}]"))
    return [value for part in text.split(",") for value in _values(part)] if "," in text else [text]


def _variants(assignments: Sequence[str]) -> list[dict[str, Any]]:
    choices = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        if not (name.isidentifier() and text.strip(", ")):
            raise UsageError(f"Cannot read {assignment!r}: give NAME=VALUE, or NAME=VALUE,VALUE for a sweep.")
        choices[name] = _values(text)
    if (count := math.prod(map(len, choices.values()))) > MOST_VARIANTS:
        raise UsageError(f"The sweep has {count} variants, and the limit is {MOST_VARIANTS}. Give fewer values.")
    return [dict(zip(choices, values)) for values in itertools.product(*choices.values())]


def _one_or_each(values: list[Any] | None, default: Any = None) -> Any:
    return default if not values else values[0] if len(values) == 1 else values


def _estimate(args: argparse.Namespace, options: dict[str, Any], optimizer_params: dict[str, Any]) -> Estimate:
    from ..installation import require_mxnet

    mx = require_mxnet()
    from ..estimating import estimate
    from ..estimating.sources import load, load_loss, targets_of

    shapes = args.shape or []
    net, usual_shape, takes_names = load(args.model, options, [name for name, _ in shapes])
    if not shapes and not usual_shape:
        raise UsageError(f"The input of {args.model} is not known: give its shape, as in --shape 1,3,224,224.")
    if usual_shape:
        net.hybridize()
    args.shapes = [shape for _, shape in shapes] or [usual_shape]
    named = {name: shape for name, shape in shapes if name and takes_names}
    unnamed = [shape for name, shape in shapes if name not in named] if named else args.shapes
    wants_targets = usual_shape and len(args.shapes) == 1 and not named and not args.inference
    try:
        return estimate(
            net,
            *unnamed,
            *(targets_of(net, args.shapes[0]) if wants_targets else ()),
            optimizer=args.optimizer,
            optimizer_params=optimizer_params,
            method=args.method,
            training=not args.inference,
            recompute=args.recompute,
            keep_outputs=args.keep_outputs,
            batch_axis=_one_or_each(args.batch_axis),
            dtype=_one_or_each(args.dtype, "float32"),
            nonzeros=_one_or_each([count or None for count in args.nonzeros or ()]),
            ctx=mx.cpu() if args.gpu is None else mx.gpu(args.gpu),
            named=named,
            loss=load_loss(args.loss) if args.loss else None,
            labels=args.label,
        )
    except AutofitError as error:
        raise UsageError(f"{_label(args.model, options)}: {error}") from error


def _label(model: str, options: dict[str, Any]) -> str:
    return " ".join([model, *(f"{name}={value}" for name, value in options.items())])


def _comparison(labels: Sequence[str], estimates: Sequence[Estimate], sizes: Sequence[int], limit: int | None) -> str:
    from tabulate import tabulate  # slow to import, and `autofit run` loads this module too

    headers = ["peak at batch size", *(f"{size:,}" for size in sizes), *(["largest batch"] if limit else [])]
    rows = [
        [label, *(format_size(each.peak_bytes(size)) for size in sizes), *([each.max_batch(limit)] if limit else [])]
        for label, each in zip(labels, estimates)
    ]
    return tabulate(rows, headers, colalign=["left", *["right"] * (len(headers) - 1)])


def _report(args: argparse.Namespace) -> str:
    limit = None if args.memory_limit is None else parse_size(args.memory_limit)
    if args.label and not args.loss:
        raise UsageError("--label goes with --loss: give the loss that reads it, such as L2Loss.")
    variants = _variants(args.arguments)
    optimizer_params, *more = _variants(args.optimizer_param)
    if more:
        raise UsageError("--optimizer-param cannot be swept: give one value.")
    # Constructors print and warn, which must spoil neither the JSON nor an error's one line.
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        estimates = [_estimate(args, options, optimizer_params) for options in variants]
    labels = [_label(args.model, options) for options in variants]
    ceiling = min(each.batch_ceiling for each in estimates)
    sizes = args.batch_size or [size for size in _USUAL_SIZES if size <= max(1, ceiling)]
    if args.json:
        reports = [
            {"model": args.model, "arguments": options, "shapes": args.shapes, **each.to_dict(sizes, limit)}
            for options, each in zip(variants, estimates)
        ]
        text = json.dumps(reports, indent=2, default=repr)
    else:
        shapes = ", ".join(map(str, args.shapes))
        tables = [f"{label}, input {shapes}\n{each.table(sizes, limit)}" for label, each in zip(labels, estimates)]
        text = "\n\n\n".join(tables if len(tables) == 1 else [*tables, _comparison(labels, estimates, sizes, limit)])
    if args.plot:
        from ..estimating.plot import plot

        plot(dict(zip(labels, estimates)), args.plot, sizes, limit)
    return text


def _die_at_once_in_a_crash() -> None:
    """MXNet's handler of SIGSEGV calls `exit`, which can deadlock. It is not installed where there is one already."""
    faulthandler.enable(os.open(os.devnull, os.O_WRONLY))


def _report_unless_it_crashes(args: argparse.Namespace) -> str | None:
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
    from multiprocessing import get_context

    if "mxnet" in sys.modules:  # a fork would lose its threads and its cards
        return _report(args)
    pool = ProcessPoolExecutor(1, get_context("fork"), initializer=_die_at_once_in_a_crash)
    with contextlib.suppress(BrokenProcessPool), pool:
        return pool.submit(_report, args).result()
    return None


def run(args: argparse.Namespace) -> int:
    if (text := _report_unless_it_crashes(args)) is None and args.method is None:
        print("autofit: MXNet crashed in a trial run, so this estimate is from shapes alone.", file=sys.stderr)
        args.method = "shapes"
        text = _report_unless_it_crashes(args)
    if text is None and args.method == "measured":
        raise AutofitError(f"MXNet crashed in a trial run of {args.model}. Use --method shapes, which runs nothing.")
    if text is None:
        raise AutofitError(f"MXNet crashed while {args.model} was being built. Check that plain Gluon can build it.")
    print(text)
    return 0
