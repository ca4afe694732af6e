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
_TEXT_DEPTH, _TEXT_ITEMS = 6, 20
_TEXT_VALUES, _JSON_VALUES = 64, 1 << 20


def _index(text: str) -> str:
    try:
        _parsed(text)
    except (ValueError, TypeError):
        raise ArgumentTypeError(f"expected an index such as '0, :8', not {text!r}") from None
    return text


def _parsed(index: str) -> tuple[Any, ...]:
    def item(text: str) -> Any:
        if ":" in text:
            return slice(*(int(bound) if bound.strip() else None for bound in text.split(":")))
        return ... if text == "..." else int(text)

    return tuple(item(text.strip()) for text in index.strip("[] ").split(","))


def _depth(text: str) -> int:
    if (depth := options.positive(text)) > outline.DEEPEST:
        raise ArgumentTypeError(f"the most is {outline.DEEPEST}; give a NAME to start further down")
    return depth


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=options.SOURCE_HELP)
    add("name", metavar="NAME", nargs="?", help="a tensor, or a dotted path in the structure")
    add("--index", type=_index, help="a slice of the tensor, as in NumPy; ... for all of it")
    text = f"levels to show; default: {_TEXT_DEPTH}, or {outline.DEEPEST} with --json"
    add("--depth", type=_depth, metavar="N", help=text)
    text = f"entries to show of each container; default: {_TEXT_ITEMS}, or all with --json"
    add("--items", type=options.positive, metavar="N", help=text)
    options.add_opening(parser, threads=False)


def run(args: Namespace, screen: Screen) -> Report:
    with options.open_source(args.source, args) as checkpoint:
        value = _find(checkpoint, args.name)
        if isinstance(value, TensorInfo) and value.name in checkpoint and (args.name or args.index):
            return _values(args, screen, checkpoint, value)
    if args.index:
        raise ValueError("--index needs the name of a tensor")
    depth = args.depth or (outline.DEEPEST if args.json else _TEXT_DEPTH)
    items = args.items or (None if args.json else _TEXT_ITEMS)
    tree = outline.Outliner(depth, items).outline(value)
    return Report(outline.as_data(tree), outline.as_lines(screen, tree))


def _find(checkpoint: Checkpoint, name: str | None) -> Any:
    if name is not None and name in checkpoint:
        return checkpoint.tensors[name]
    path = ".".join(step for step in (checkpoint.root, name) if step)
    return outline.find(checkpoint.structure(), path) if path else checkpoint.structure()


def _corner(shape: tuple[int, ...], most: int) -> str | None:
    """The index of a leading corner with at most so many values, unless the whole tensor fits."""
    if math.prod(shape) <= most:
        return None
    lengths = [1] * len(shape)
    # Short axes go first, and leave to the others what they do not use of their share.
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        lengths[axis] = min(shape[axis], int((most + 0.5) ** (1 / (len(shape) - done))))
        most //= lengths[axis]
    return ", ".join(f":{length}" for length in lengths)


def _values(args: Namespace, screen: Screen, checkpoint: Checkpoint, tensor: TensorInfo) -> Report:
    index = args.index or _corner(tensor.shape, _JSON_VALUES if args.json else _TEXT_VALUES)
    values = checkpoint.read(tensor.name, index=_parsed(index) if index else None)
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
