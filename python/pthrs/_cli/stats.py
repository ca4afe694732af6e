"""`pthrs stats`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

import pthrs

from . import options
from .output import Report, Row, Screen, counted, number_text

SUMMARY = "summarize each tensor's values"
OPERANDS = "SOURCE"
DESCRIPTION = """\
Count each tensor's NaNs and infinities, and give the minimum, maximum, mean and histogram of
its other values. A complex tensor has a row for each part."""
EXAMPLES = ("model.pth", "last.ckpt --root auto --names '*.weight' --fail-on nan")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    text = "exit with 1 if a tensor holds such a value; nonfinite is either; may be repeated"
    parser.add_argument(
        "--fail-on", choices=("nan", "inf", "nonfinite"), action="append", default=[], help=text
    )
    options.add_selection(parser)
    options.add_opening(parser)


def run(args: Namespace, screen: Screen) -> Report:
    keywords = options.opening(args) | options.selection(args)
    source = options.location(args.source)
    result = pthrs.stats(source, threads=args.threads, progress=True, **keywords)
    found = {"nan": result.with_nan, "inf": result.with_inf, "nonfinite": not result.finite}
    data = {"source": result.source, "tensors": list(map(_data, result.tensors))}
    return Report(data, _lines(screen, result), any(found[kind] for kind in args.fail_on))


def _data(tensor: pthrs.StatsResult.Tensor) -> dict[str, Any]:
    fields = ("name", "part", "shape", "dtype", "min", "max", "mean", "nan", "inf")
    data = {field: getattr(tensor, field) for field in fields}
    histogram = {"edges": tensor.edges, "counts": tensor.counts}
    return data | {"histogram": histogram, "problem": tensor.problem}


def _lines(screen: Screen, result: pthrs.StatsResult) -> Iterator[str]:
    if result.tensors:
        header = ("name", "min", "max", "mean", "nan", "inf", "histogram")
        bars = screen.either(" ▁▂▃▄▅▆▇█", " .:-=+*#@")
        yield from screen.table(header, "<>>>>><", (_row(each, bars) for each in result.tensors))
        yield ""
    nan, inf = len(result.with_nan), len(result.with_inf)
    tensors = counted(len({tensor.name for tensor in result.tensors}), "tensor")
    yield from screen.paragraph(f"{tensors}: {nan:,} with NaN, {inf:,} with infinities")


def _row(tensor: pthrs.StatsResult.Tensor, bars: str) -> Row:
    counts = tensor.counts
    # Rounding up keeps a lone outlier visible.
    histogram = "".join(bars[-(-count * (len(bars) - 1) // max(counts))] for count in counts)
    name = f"{tensor.name} ({tensor.part})" if tensor.part else tensor.name
    numbers = map(number_text, (tensor.min, tensor.max, tensor.mean, tensor.nan, tensor.inf))
    style = "red" if tensor.nan else "yellow" if tensor.inf or tensor.problem else ""
    return Row((name, *numbers, histogram), tensor.problem or "", style)
