"""`pthrs diff`."""

from __future__ import annotations

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from typing import Any

import pthrs

from . import options, outline
from .output import Report, Row, Screen, counted, number_text

SUMMARY = "compare two checkpoints"
OPERANDS = "OLD NEW"
DESCRIPTION = """\
List the tensors that were added, removed or changed, and exit with 1 if there are any. An
element differs if |new - old| > atol + rtol * |old|. NaN equals NaN."""
EXAMPLES = (
    "last.ckpt model.pth --root auto",
    "last.ckpt model.pth --old-root state_dict --atol 1e-6",
    "last.ckpt last.ckpt --values --exclude 'optimizer.*'",
)

_MARKS = {"removed": ("-", "red"), "added": ("+", "green"), "changed": ("~", "")}


def _tolerance(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a finite number from 0 up, not {text!r}")


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", help=options.SOURCE_HELP)
    add("new", metavar="NEW", help="another, in any format")
    for flag, kind in (("--atol", "absolute"), ("--rtol", "relative")):
        add(flag, type=_tolerance, default=0.0, metavar="X", help=f"{kind} tolerance; default: 0")
    add("--ignore-dtype", action="store_true", help="compare only shapes and values")
    text = (
        "compare what was saved beside the tensors too, such as the epoch and settings; "
        "default: if both have such values, and there is no --root or --names"
    )
    add("--values", action=BooleanOptionalAction, help=text)
    options.add_selection(parser)
    options.add_opening(parser)
    add = parser.add_argument_group("opening one of the two").add_argument
    for side in ("old", "new"):
        add(f"--{side}-root", metavar="PREFIX", help=f"--root for {side.upper()} alone")
        add(f"--{side}-member", metavar="NAME", help=f"--member for {side.upper()} alone")
        add(f"--{side}-variant", metavar="NAME", help=f"--variant for {side.upper()} alone")


def _open(args: Namespace, side: str) -> pthrs.Checkpoint:
    own = {key: getattr(args, f"{side}_{key}") for key in ("root", "member", "variant")}
    return options.open_source(getattr(args, side), args, **own)


def run(args: Namespace, screen: Screen) -> Report:
    if args.old == args.new == "-":
        raise ValueError("only one of the two checkpoints can come from standard input")
    values = args.values
    if values is None and (args.root or args.old_root or args.new_root):
        values = False
    with _open(args, "old") as old, _open(args, "new") as new:
        result = pthrs.diff(
            old,
            new,
            atol=args.atol,
            rtol=args.rtol,
            ignore_dtype=args.ignore_dtype,
            values=values,
            threads=args.threads,
            progress=True,
            **options.selection(args),
        )
    data = {
        "added": [{"name": each.name, **_described(each)} for each in result.added],
        "removed": [{"name": each.name, **_described(each)} for each in result.removed],
        "changed": [
            vars(each) | {"old": _described(each.old), "new": _described(each.new)}
            for each in result.changed
        ],
        "unchanged": result.unchanged,
        "max_difference": result.max_difference,
    }
    if args.json:
        data["values"] = [
            vars(each) | {"old": _as_data(each.old), "new": _as_data(each.new)}
            for each in result.values
        ]
    return Report(data, _lines(screen, result, bool(values or result.values)), not result.same)


def _described(tensor: pthrs.TensorInfo) -> dict[str, Any]:
    return {"shape": tensor.shape, "dtype": tensor.dtype}


def _as_data(value: Any) -> Any:
    return outline.as_data(outline.Outliner(1, None).outline(value))


def _lines(screen: Screen, result: pthrs.DiffResult, values: bool) -> Iterator[str]:
    rows = [
        _row(change, tensor.name, "", f"{tensor.dtype} {list(tensor.shape)}")
        for change, tensors in (("removed", result.removed), ("added", result.added))
        for tensor in tensors
    ]
    rows += [
        _row("changed", tensor.name, number_text(tensor.max_difference), _change(tensor))
        for tensor in result.changed
    ]
    rows += [_row(value.change, value.name, "", _value_change(value)) for value in result.values]
    if rows:
        yield from screen.table(("  name", "largest", "change"), "<><", rows)
        yield ""
    counts = [f"{len(getattr(result, key)):,} {key}" for key in ("added", "removed", "changed")]
    text = f"{', '.join(counts) if rows else 'No differences'}, {result.unchanged:,} unchanged"
    if result.max_difference:
        text += f"; the largest difference is {number_text(result.max_difference)}"
    if values:
        text += f"; {counted(len(result.values), 'difference')} beside the tensors"
    yield from screen.paragraph(text)


def _row(change: str, name: str, *cells: str) -> Row:
    sign, style = _MARKS[change]
    return Row((f"{sign} {name}", *cells), "", style)


def _change(tensor: pthrs.DiffResult.Tensor) -> str:
    old, new = tensor.old, tensor.new
    texts = {
        "shape": f"{list(old.shape)} -> {list(new.shape)}",
        "dtype": f"{old.dtype} -> {new.dtype}",
        "values": "only one has values"
        if tensor.differing is None
        else f"{tensor.differing:,} of {math.prod(old.shape):,} values",
    }
    return ", ".join(texts[aspect] for aspect in tensor.changes)


def _value_change(value: pthrs.DiffResult.Value) -> str:
    sides = {"removed": [value.old], "added": [value.new], "changed": [value.old, value.new]}
    return " -> ".join(map(outline.brief, sides[value.change]))
