"""`pthrs diff`."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from typing import Any

from pthrs import Checkpoint, TensorInfo

from .._inspect import blocks
from . import options
from .difference import Difference
from .output import Report, Row, Screen, number_text

SUMMARY = "compare the tensors of two checkpoints"
OPERANDS = "OLD NEW"
DESCRIPTION = """\
List the tensors that were added, removed or changed, and exit with 1 if there are any. An
element differs if |new - old| > atol + rtol * |old|. NaN equals NaN."""
EXAMPLES = (
    "last.ckpt model.pth --root auto",
    "last.ckpt model.pth --old-root state_dict --atol 1e-6",
)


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
    options.add_selection(parser)
    options.add_opening(parser)
    add = parser.add_argument_group("opening one of the two").add_argument
    for side in ("old", "new"):
        add(f"--{side}-root", metavar="PREFIX", help=f"--root for {side.upper()} alone")
        add(f"--{side}-member", metavar="NAME", help=f"--member for {side.upper()} alone")
        add(f"--{side}-variant", metavar="NAME", help=f"--variant for {side.upper()} alone")


def _open(args: Namespace, side: str) -> Checkpoint:
    own = {key: getattr(args, f"{side}_{key}") for key in ("root", "member", "variant")}
    return options.open_source(getattr(args, side), args, **own)


def run(args: Namespace, screen: Screen) -> Report:
    if args.old == args.new == "-":
        raise ValueError("only one of the two checkpoints can come from standard input")
    with _open(args, "old") as old, _open(args, "new") as new:
        data = _compare(args, old, new)
    finding = any(data[key] for key in ("added", "removed", "changed"))
    return Report(data, _lines(screen, data), finding)


def _described(tensor: TensorInfo) -> dict[str, Any]:
    return {"shape": tensor.shape, "dtype": tensor.dtype}


def _compare(args: Namespace, old: Checkpoint, new: Checkpoint) -> dict[str, Any]:
    names = options.selected(args, old, new)
    common = {n: (old.tensors[n], new.tensors[n]) for n in names if n in old and n in new}
    comparable = [name for name, (a, b) in common.items() if a.shape == b.shape]
    first = blocks.representatives([old, new], comparable)
    differences = {name: Difference(args.atol, args.rtol) for name in first.values()}
    blocks.scan(
        [old, new], list(differences), lambda name, a, b: differences[name].add(a, b), args.threads
    )

    changed = []
    for name, (a, b) in common.items():
        measured = name in first and not a.problem and not b.problem
        difference = differences[first[name]] if measured else None
        aspects = {
            "shape": a.shape != b.shape,
            "dtype": a.dtype != b.dtype and not args.ignore_dtype,
            "values": difference.count if difference else bool(a.problem) != bool(b.problem),
        }
        if any(aspects.values()):
            changed.append(
                {
                    "name": name,
                    "changes": [aspect for aspect, differs in aspects.items() if differs],
                    "old": _described(a),
                    "new": _described(b),
                    "differing": difference.count if difference else None,
                    "max_difference": difference.largest if difference else None,
                }
            )
    gaps = [difference.largest for difference in differences.values()]
    return {
        "added": [{"name": n, **_described(new.tensors[n])} for n in names if n not in old],
        "removed": [{"name": n, **_described(old.tensors[n])} for n in names if n not in new],
        "changed": changed,
        "unchanged": len(common) - len(changed),
        "max_difference": math.nan if any(map(math.isnan, gaps)) else max(gaps, default=None),
    }


def _lines(screen: Screen, data: dict[str, Any]) -> Iterator[str]:
    rows = [
        Row((f"{sign} {entry['name']}", "", f"{entry['dtype']} {list(entry['shape'])}"), "", style)
        for key, sign, style in (("removed", "-", "red"), ("added", "+", "green"))
        for entry in data[key]
    ]
    rows += [
        Row((f"~ {entry['name']}", number_text(entry["max_difference"]), _change(entry)))
        for entry in data["changed"]
    ]
    if rows:
        yield from screen.table(("  name", "largest", "change"), "<><", rows)
        yield ""
    counts = [f"{len(data[key]):,} {key}" for key in ("added", "removed", "changed")]
    text = f"{', '.join(counts) if rows else 'No differences'}, {data['unchanged']:,} unchanged"
    if data["max_difference"]:
        text += f"; the largest difference is {number_text(data['max_difference'])}"
    yield from screen.paragraph(text)


def _change(entry: dict[str, Any]) -> str:
    old, new = entry["old"], entry["new"]
    texts = {
        "shape": f"{list(old['shape'])} -> {list(new['shape'])}",
        "dtype": f"{old['dtype']} -> {new['dtype']}",
        "values": "only one has values"
        if entry["differing"] is None
        else f"{entry['differing']:,} of {math.prod(old['shape']):,} values",
    }
    return ", ".join(texts[aspect] for aspect in entry["changes"])
