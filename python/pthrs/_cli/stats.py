"""`pthrs stats`."""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import pthrs

from . import options
from .output import Report, Row, Screen, counted, number_text

SUMMARY = "summarize each tensor's values, and find NaNs"
OPERANDS = "SOURCE [SOURCE ...]"
DESCRIPTION = """\
Count each tensor's NaNs and infinities, and give the minimum, maximum, mean, standard deviation
and histogram of its other values. A complex tensor has a row for each part."""
EXAMPLES = (
    "model.pth",
    "last.ckpt --root auto --names '*.weight' --fail-on nan",
    "last.ckpt model.pth --only-nonfinite",
)

_HEADER = ("name", "min", "max", "mean", "std", "nan", "inf", "histogram")
_JSON_FIELDS = (
    "source",
    "name",
    "part",
    "shape",
    "dtype",
    "min",
    "max",
    "mean",
    "std",
    "nan",
    "inf",
)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help=options.SOURCE_HELP)
    parser.add_argument(
        "--only-nonfinite",
        action="store_true",
        help="list only the tensors that hold a NaN or an infinity",
    )
    parser.add_argument(
        "--fail-on",
        choices=("nan", "inf", "nonfinite"),
        action="append",
        default=[],
        help="exit with 1 if a tensor holds such a value; nonfinite is either; may be repeated",
    )
    options.add_selection(parser)
    options.add_opening(parser)


def run(args: Namespace, screen: Screen) -> Report:
    keywords = options.opening(args) | options.selection(args)
    # A whole result for each source, since each gets its own totals.
    results = [
        pthrs.stats(source, threads=args.threads, progress=True, **keywords)
        for source in options.locations(args.sources)
    ]
    data = {
        "source": ", ".join(result.source for result in results),
        "tensors": [_data(tensor) for result in results for tensor in _listed(result, args)],
    }
    failed = any(_fails(result, args.fail_on) for result in results)
    return Report(data, _lines(screen, results, args), finding=failed)


def _listed(result: pthrs.StatsResult, args: Namespace) -> Sequence[pthrs.StatsResult.Tensor]:
    if args.only_nonfinite:
        return [tensor for tensor in result.tensors if tensor.nan or tensor.inf]
    return result.tensors


def _fails(result: pthrs.StatsResult, fail_on: list[str]) -> bool:
    found = {"nan": result.with_nan, "inf": result.with_inf, "nonfinite": not result.finite}
    return any(found[kind] for kind in fail_on)


def _data(tensor: pthrs.StatsResult.Tensor) -> dict[str, Any]:
    data = {field: getattr(tensor, field) for field in _JSON_FIELDS}
    data["histogram"] = {"edges": tensor.edges, "counts": tensor.counts}
    data["problem"] = tensor.problem
    return data


def _lines(screen: Screen, results: list[pthrs.StatsResult], args: Namespace) -> Iterator[str]:
    bars = screen.either(" ▁▂▃▄▅▆▇█", " .:-=+*#@")
    for number, result in enumerate(results):
        if number:
            yield ""
        if len(results) > 1:
            yield screen.line(result.source, "bold")
        if rows := [_row(tensor, bars) for tensor in _listed(result, args)]:
            yield from screen.table(_HEADER, "<>>>>>><", rows)
            yield ""
        tensors = counted(len({tensor.name for tensor in result.tensors}), "tensor")
        yield from screen.paragraph(
            f"{tensors}: {len(result.with_nan):,} with NaN, "
            f"{len(result.with_inf):,} with infinities"
        )


def _row(tensor: pthrs.StatsResult.Tensor, bars: str) -> Row:
    name = f"{tensor.name} ({tensor.part})" if tensor.part else tensor.name
    numbers = (tensor.min, tensor.max, tensor.mean, tensor.std, tensor.nan, tensor.inf)
    style = ""
    if tensor.nan:
        style = "red"
    elif tensor.inf or tensor.problem:
        style = "yellow"
    cells = (name, *map(number_text, numbers), _histogram(tensor.counts, bars))
    return Row(cells, note=tensor.problem or "", style=style)


def _histogram(counts: Sequence[int], bars: str) -> str:
    """Return a bar for each count. `bars` has them from the empty one to the tallest."""
    tallest = len(bars) - 1
    # Rounding up keeps a lone outlier visible.
    return "".join(bars[math.ceil(count * tallest / max(counts))] for count in counts)
