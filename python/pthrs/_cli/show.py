"""`pthrs show`."""

import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from pthrs import Checkpoint, TensorInfo

from .._base.dtypes import Array
from . import options, outline
from .output import Report, Screen

SUMMARY = "show the saved structure, or one tensor's values"
OPERANDS = "SOURCE [NAME]"
DESCRIPTION = """\
Show what was saved: the epoch, the configuration, the optimizer. Given a dotted name, show
that part of it, or that tensor's values."""
EXAMPLES = ("last.ckpt", "last.ckpt args --json", "model.pth embed.weight --index '0, :8'")

# What is shown unless a flag says otherwise, as text and as JSON.
_TEXT_DEPTH = 6
_TEXT_ITEMS = 20
_TEXT_VALUES = 64
_JSON_VALUES = 1 << 20


def _valid_index(text: str) -> str:
    try:
        _parse_index(text)
    except (ValueError, TypeError):
        raise ArgumentTypeError(f"expected an index such as '0, :8', not {text!r}") from None
    return text


def _parse_index(text: str) -> tuple[Any, ...]:
    return tuple(_parse_axis(axis.strip()) for axis in text.strip("[] ").split(","))


def _parse_axis(text: str) -> Any:
    if ":" in text:
        bounds = [int(bound) if bound.strip() else None for bound in text.split(":")]
        return slice(*bounds)
    return ... if text == "..." else int(text)


def _depth(text: str) -> int:
    depth = options.positive(text)
    if depth > outline.DEEPEST:
        raise ArgumentTypeError(f"the most is {outline.DEEPEST}; give a NAME to start further down")
    return depth


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument(
        "name", metavar="NAME", nargs="?", help="a tensor, or a dotted path in the structure"
    )
    parser.add_argument(
        "--index", type=_valid_index, help="a slice of the tensor, as in NumPy; ... for all of it"
    )
    parser.add_argument(
        "--depth",
        type=_depth,
        metavar="N",
        help=f"levels to show; default: {_TEXT_DEPTH}, or {outline.DEEPEST} with --json",
    )
    parser.add_argument(
        "--items",
        type=options.positive,
        metavar="N",
        help=f"entries to show of each container; default: {_TEXT_ITEMS}, or all with --json",
    )
    options.add_opening(parser, threads=False)


def run(args: Namespace, screen: Screen) -> Report:
    with options.open_source(args.source, args) as checkpoint:
        value = _find(checkpoint, args.name)
        if isinstance(value, TensorInfo) and value.name in checkpoint and (args.name or args.index):
            return _tensor_report(args, screen, checkpoint, value)
    if args.index:
        raise ValueError("--index needs the name of a tensor")
    depth = args.depth or (outline.DEEPEST if args.json else _TEXT_DEPTH)
    items = args.items or (None if args.json else _TEXT_ITEMS)
    tree = outline.outline_of(value, depth=depth, items=items)
    return Report(outline.as_data(tree), outline.as_lines(screen, tree))


def _find(checkpoint: Checkpoint, name: str | None) -> Any:
    """Return the tensor's description, or the part of the structure, that a name stands for."""
    if name is not None and name in checkpoint:
        return checkpoint.tensors[name]
    path = ".".join(step for step in (checkpoint.root, name) if step)
    if not path:
        return checkpoint.structure()
    try:
        return outline.find(checkpoint.structure(), path)
    except KeyError:
        # Names leave out some steps, such as those of the wrappers that `--root auto` looks under.
        prefix = f"{name}." if name else ""
        under = [each for each in checkpoint if each.startswith(prefix)]
        if not under:
            raise
        return {each.removeprefix(prefix): checkpoint.tensors[each] for each in under}


def _corner(shape: tuple[int, ...], most: int) -> str | None:
    """Return the index of a leading corner with at most so many values, or `None` if all fit."""
    if math.prod(shape) <= most:
        return None
    lengths = [1] * len(shape)
    # Short axes go first, and leave to the others what they do not use of their share.
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        axes_left = len(shape) - done
        share = int((most + 0.5) ** (1 / axes_left))  # The half makes up for rounding in the root.
        lengths[axis] = min(shape[axis], share)
        most //= lengths[axis]
    return ", ".join(f":{length}" for length in lengths)


def _tensor_report(
    args: Namespace, screen: Screen, checkpoint: Checkpoint, tensor: TensorInfo
) -> Report:
    index = args.index or _corner(tensor.shape, _JSON_VALUES if args.json else _TEXT_VALUES)
    values = checkpoint.read(tensor.name, index=_parse_index(index) if index else None)
    data = {
        "name": tensor.name,
        "shape": tensor.shape,
        "dtype": tensor.dtype,
        "index": index,
        # An empty tensor can have billions of empty rows.
        "values": values.tolist() if args.json and values.size else [],
    }
    return Report(data, _value_lines(screen, tensor, values, index, chosen=bool(args.index)))


def _value_lines(
    screen: Screen, tensor: TensorInfo, values: Array, index: str | None, *, chosen: bool
) -> Iterator[str]:
    yield from screen.paragraph(f"{tensor.name}: {tensor.dtype} {list(tensor.shape)}", "bold")
    preview = index and not chosen
    yield from np.array2string(
        values,
        max_line_width=screen.width or sys.maxsize,
        threshold=sys.maxsize,
        precision=4,
        floatmode="maxprec" if preview else "unique",
    ).splitlines()
    if preview:
        yield from screen.paragraph(f"This is [{index}], rounded; --index shows any part.", "dim")
