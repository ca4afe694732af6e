"""`pthrs diff`."""

from __future__ import annotations

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pthrs

from . import options, outline
from .output import Report, Row, Screen, counted, number_text

SUMMARY = "compare two checkpoints"
OPERANDS = "OLD NEW"
DESCRIPTION = """\
List the tensors and other saved values that were added, removed or changed, and exit with 1 if
there are any. A tensor's element differs if |new - old| > atol + rtol * |old|. NaN equals NaN."""
EXAMPLES = (
    "last.ckpt model.pth --root auto",
    "last.ckpt model.pth --old-root state_dict --atol 1e-6",
    "last.ckpt last.ckpt --exclude optimizer",
)

_SIGNS = {"removed": "-", "added": "+", "changed": "~"}
_STYLES = {"removed": "red", "added": "green", "changed": ""}
#: The flags that can be given for one of the two checkpoints, with the names of their values.
_ONE_SIDED_FLAGS = {"root": "PREFIX", "member": "NAME", "variant": "NAME"}


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"expected a finite number from 0 up, not {text!r}")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help=options.SOURCE_HELP)
    parser.add_argument("new", metavar="NEW", help="another, in any format")
    for flag, kind in (("--atol", "absolute"), ("--rtol", "relative")):
        parser.add_argument(
            flag, type=_tolerance, default=0.0, metavar="X", help=f"{kind} tolerance; default: 0"
        )
    parser.add_argument(
        "--ignore-dtype", action="store_true", help="compare only shapes and values"
    )
    parser.add_argument(
        "--values",
        action=BooleanOptionalAction,
        help="compare what was saved beside the tensors too, such as the epoch and settings; "
        "default: if both have such values, and there is no --root or --names",
    )
    options.add_selection(parser)
    options.add_opening(parser)
    group = parser.add_argument_group("opening one of the two")
    for side in ("old", "new"):
        for flag, metavar in _ONE_SIDED_FLAGS.items():
            group.add_argument(
                f"--{side}-{flag}", metavar=metavar, help=f"--{flag} for {side.upper()} alone"
            )


def run(args: Namespace, screen: Screen) -> Report:
    if args.old == args.new == "-":
        raise ValueError("only one of the two checkpoints can come from standard input")
    with _open(args, "old") as old, _open(args, "new") as new:
        result = pthrs.diff(
            old,
            new,
            atol=args.atol,
            rtol=args.rtol,
            ignore_dtype=args.ignore_dtype,
            values=args.values,
            threads=args.threads,
            progress=True,
            **options.selection(args),
        )
    lines = _lines(screen, result, values_asked=bool(args.values))
    return Report(_data(result) if args.json else None, lines, finding=not result.same)


def _open(args: Namespace, side: str) -> pthrs.Checkpoint:
    overrides = {flag: getattr(args, f"{side}_{flag}") for flag in _ONE_SIDED_FLAGS}
    return options.open_source(getattr(args, side), args, **overrides)


def _data(result: pthrs.DiffResult) -> dict[str, Any]:
    return {
        "added": [{"name": tensor.name, **_described(tensor)} for tensor in result.added],
        "removed": [{"name": tensor.name, **_described(tensor)} for tensor in result.removed],
        "changed": [
            vars(tensor) | {"old": _described(tensor.old), "new": _described(tensor.new)}
            for tensor in result.changed
        ],
        "unchanged": result.unchanged,
        "max_difference": result.max_difference,
        "values": [
            vars(value) | {"old": _value_data(value.old), "new": _value_data(value.new)}
            for value in result.values
        ],
    }


def _described(tensor: pthrs.TensorInfo) -> dict[str, Any]:
    return {"shape": tensor.shape, "dtype": tensor.dtype}


def _value_data(value: Any) -> Any:
    return outline.as_data(outline.outline_of(value, depth=1, items=None))


def _lines(screen: Screen, result: pthrs.DiffResult, *, values_asked: bool) -> Iterator[str]:
    if result.same:
        summary = "No differences"
    else:
        yield from screen.table(("  name", "largest", "change"), "<><", _rows(result))
        yield ""
        summary = (
            f"{len(result.added):,} added, {len(result.removed):,} removed, "
            f"{len(result.changed):,} changed"
        )
    summary += f", {result.unchanged:,} unchanged"
    if result.max_difference:
        summary += f"; the largest difference is {number_text(result.max_difference)}"
    if values_asked or result.values:
        summary += f"; {counted(len(result.values), 'difference')} beside the tensors"
    yield from screen.paragraph(summary)


def _rows(result: pthrs.DiffResult) -> Iterator[Row]:
    for change, tensors in (("removed", result.removed), ("added", result.added)):
        for tensor in tensors:
            yield _row(change, tensor.name, f"{tensor.dtype} {list(tensor.shape)}")
    for changed in result.changed:
        largest = number_text(changed.max_difference)
        yield _row("changed", changed.name, _tensor_change(changed), largest)
    for value in result.values:
        yield _row(value.change, value.name, _value_change(value))


def _row(change: str, name: str, description: str, largest: str = "") -> Row:
    return Row((f"{_SIGNS[change]} {name}", largest, description), style=_STYLES[change])


def _tensor_change(tensor: pthrs.DiffResult.Tensor) -> str:
    texts = []
    if "shape" in tensor.changes:
        texts.append(f"{list(tensor.old.shape)} -> {list(tensor.new.shape)}")
    if "dtype" in tensor.changes:
        texts.append(f"{tensor.old.dtype} -> {tensor.new.dtype}")
    if tensor.differing:
        texts.append(f"{tensor.differing:,} of {tensor.old.numel:,} values")
    elif "values" in tensor.changes:
        texts.append("only one has values")
    return ", ".join(texts)


def _value_change(value: pthrs.DiffResult.Value) -> str:
    if value.change == "changed":
        return f"{outline.brief(value.old)} -> {outline.brief(value.new)}"
    return outline.brief(value.old if value.change == "removed" else value.new)
