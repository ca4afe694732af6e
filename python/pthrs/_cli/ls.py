"""`pthrs ls`."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pthrs import TensorInfo

from . import options
from .output import Branch, Report, Row, Screen, counted, size_text

SUMMARY = "list the tensors"
OPERANDS = "SOURCE"
DESCRIPTION = "List each tensor's name, shape, dtype and size, without reading tensor data."
EXAMPLES = ("model.pth", "last.ckpt --root auto --depth 2", "model.pth --names '*.bias' --json")

# Steps beyond this stay together as one label, which bounds the recursion and the indentation.
_DEEPEST_TREE = 32


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument("--tree", action="store_true", help="group the names, with totals")
    parser.add_argument(
        "--depth", type=options.positive, metavar="N", help="group the names, down to N levels"
    )
    options.add_selection(parser)
    options.add_opening(parser, threads=False)


def run(args: Namespace, screen: Screen) -> Report:
    with options.open_source(args.source, args) as checkpoint:
        tensors = [checkpoint.tensors[name] for name in options.selected(args, checkpoint)]
        checkpoint.load(names=[])  # It reads nothing, but gives the warnings that any load would.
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
    """Return the totals. Tied weights count once towards the elements and the bytes."""
    distinct = {
        tensor.name if tensor.alias_of is None else tensor.alias_of: tensor for tensor in tensors
    }.values()
    return {
        "tensors": len(tensors),
        "numel": sum(tensor.numel for tensor in distinct),
        "nbytes": sum(tensor.nbytes for tensor in distinct),
    }


def _lines(
    args: Namespace, screen: Screen, tensors: list[TensorInfo], data: dict[str, Any]
) -> Iterator[str]:
    if args.tree or args.depth:
        entries = [_Entry(tensor.name.split(".", _DEEPEST_TREE), tensor) for tensor in tensors]
        levels = args.depth or _DEEPEST_TREE + 1
        rows = list(_tree(screen, entries, start=0, levels=levels, indent=""))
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


class _Entry(NamedTuple):
    #: The tensor's name, cut at its dots.
    steps: list[str]
    tensor: TensorInfo


def _tree(
    screen: Screen, entries: list[_Entry], *, start: int, levels: int, indent: str
) -> Iterator[Row]:
    """Yield the rows for names whose first `start` steps are the same."""
    groups = defaultdict(list)
    for entry in entries:
        # A tensor `a` and the names under `a.` are separate rows.
        is_last_step = len(entry.steps) == start + 1
        groups[entry.steps[start], is_last_step].append(entry)

    for number, group in enumerate(groups.values(), 1):
        branch = screen.branch(last=number == len(groups)) if start else Branch("", "")
        steps = group[0].steps
        if len(group) == 1:
            yield _row(indent + branch.head + ".".join(steps[start:]), group[0].tensor)
            continue
        shared = _shared_steps(group, at_least=start + 1)
        label = indent + branch.head + ".".join(steps[start:shared])
        yield _group_row(label, [entry.tensor for entry in group])
        if levels > 1:
            below = indent + branch.indent
            yield from _tree(screen, group, start=shared, levels=levels - 1, indent=below)


def _shared_steps(group: list[_Entry], *, at_least: int) -> int:
    """Return how many steps all these names start with, not counting any name's last."""
    first = group[0].steps
    count = at_least
    while all(len(steps) > count + 1 and steps[count] == first[count] for steps, _ in group):
        count += 1
    return count


def _group_row(label: str, tensors: list[TensorInfo]) -> Row:
    dtypes = {tensor.dtype for tensor in tensors}
    dtype = dtypes.pop() if len(dtypes) == 1 else "mixed"
    size = size_text(_total(tensors)["nbytes"])
    return Row((label, counted(len(tensors), "tensor"), dtype, size), style="bold")
