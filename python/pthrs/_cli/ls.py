"""`pthrs ls`."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pthrs import TensorInfo

from . import options
from .output import Report, Row, Screen, counted, size_text

SUMMARY = "list the tensors"
OPERANDS = "SOURCE"
DESCRIPTION = "List each tensor's name, shape, dtype and size, without reading tensor data."
EXAMPLES = ("model.pth", "last.ckpt --root auto --depth 2", "model.pth --names '*.bias' --json")

# Steps beyond this stay together as one label, which bounds the recursion and the indentation.
_DEEPEST_TREE = 32


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument("--tree", action="store_true", help="group the names, with totals")
    parser.add_argument("--depth", type=options.positive, metavar="N", help="a tree of N levels")
    options.add_selection(parser)
    options.add_opening(parser, threads=False)


def run(args: Namespace, screen: Screen) -> Report:
    with options.open_source(args.source, args) as checkpoint:
        tensors = [checkpoint.tensors[name] for name in options.selected(args, checkpoint)]
        options.warn_of_file(checkpoint)
        data = {
            "source": checkpoint.source,
            "files": list(checkpoint.files),
            "format": checkpoint.format,
            "root": checkpoint.root,
            "metadata": dict(checkpoint.metadata),
            "tensors": [_described(tensor) for tensor in tensors],
            "total": _total(tensors),
        }
    return Report(data, _lines(args, screen, tensors, data))


def _described(tensor: TensorInfo) -> dict[str, Any]:
    fields = ("name", "shape", "dtype", "numel", "nbytes", "device", "alias_of", "problem")
    return {field: getattr(tensor, field) for field in fields}


def _total(tensors: Sequence[TensorInfo]) -> dict[str, int]:
    """Tied weights count once towards the elements and the bytes."""
    distinct = {t.name if t.alias_of is None else t.alias_of: t for t in tensors}.values()
    return {
        "tensors": len(tensors),
        "numel": sum(tensor.numel for tensor in distinct),
        "nbytes": sum(tensor.nbytes for tensor in distinct),
    }


def _lines(
    args: Namespace, screen: Screen, tensors: list[TensorInfo], data: dict[str, Any]
) -> Iterator[str]:
    if args.tree or args.depth:
        entries = [(tensor.name.split(".", _DEEPEST_TREE), tensor) for tensor in tensors]
        rows = list(_tree(screen, entries, 0, args.depth or _DEEPEST_TREE + 1, None))
    else:
        rows = [_row(tensor.name, tensor) for tensor in tensors]
    if rows:
        yield from screen.table(("name", "shape", "dtype", "size"), "<<<>", rows)
        yield ""
    total = data["total"]
    counts = f"{counted(total['tensors'], 'tensor')}, {counted(total['numel'], 'element')}"
    root = f", under {data['root']}" if data["root"] else ""
    yield from screen.paragraph(f"{counts}, {size_text(total['nbytes'])} ({data['format']}{root})")
    if files := data["files"]:
        more = f" and {counted(len(files) - 1, 'more file')}" if len(files) > 1 else ""
        yield from screen.paragraph(f"read from {files[0]}{more}")


def _row(label: str, tensor: TensorInfo) -> Row:
    cells = (label, str(list(tensor.shape)), tensor.dtype, size_text(tensor.nbytes))
    if tensor.problem:
        return Row(cells, tensor.problem, "yellow")
    return Row(cells, "" if tensor.alias_of is None else f"tied to {tensor.alias_of}")


def _tree(
    screen: Screen,
    entries: list[tuple[list[str], TensorInfo]],
    step: int,
    levels: int,
    indent: str | None,
) -> Iterator[Row]:
    """The rows for names that agree before `step`. A run of steps with no fork is one row."""
    groups = defaultdict(list)
    for steps, tensor in entries:
        # A tensor `a` and the names under `a.` are separate rows.
        groups[steps[step], len(steps) == step + 1].append((steps, tensor))
    for at, group in enumerate(groups.values(), 1):
        branch, below = ("", "") if indent is None else screen.branch(at == len(groups))
        prefix, (first, tensor) = (indent or "") + branch, group[0]
        if len(group) == 1:
            yield _row(prefix + ".".join(first[step:]), tensor)
            continue
        end = step + 1
        while all(len(steps) > end + 1 and steps[end] == first[end] for steps, _ in group):
            end += 1
        tensors = [tensor for _, tensor in group]
        dtypes = {tensor.dtype for tensor in tensors}
        cells = (
            prefix + ".".join(first[step:end]),
            counted(len(group), "tensor"),
            dtypes.pop() if len(dtypes) == 1 else "mixed",
            size_text(_total(tensors)["nbytes"]),
        )
        yield Row(cells, style="bold")
        if levels > 1:
            yield from _tree(screen, group, end, levels - 1, (indent or "") + below)
