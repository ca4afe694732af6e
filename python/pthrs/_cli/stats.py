"""`pthrs stats`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from pthrs import TensorInfo

from .._base.dtypes import Array
from .._inspect import blocks
from . import options
from .output import Report, Row, Screen, counted, number_text
from .summary import Summary

SUMMARY = "summarize each tensor's values"
OPERANDS = "SOURCE"
DESCRIPTION = """\
Count each tensor's NaNs and infinities, and give the minimum, maximum, mean and histogram of
its other values. A complex tensor has a row for each part."""
EXAMPLES = ("model.pth", "last.ckpt --root auto --names '*.weight'")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    options.add_selection(parser)
    options.add_opening(parser)


def _parts(tensor: TensorInfo) -> tuple[str | None, ...]:
    if tensor.dtype.startswith("complex"):
        return ("real", "imag")
    return ("bits",) if tensor.dtype.startswith(("bits", "float4")) else (None,)


def run(args: Namespace, screen: Screen) -> Report:
    with options.open_source(args.source, args) as checkpoint:
        first = blocks.representatives([checkpoint], options.selected(args, checkpoint))
        tensors = {name: checkpoint.tensors[name] for name in first}
        summaries = {name: {p: Summary() for p in _parts(tensors[name])} for name in first.values()}

        def visit(name: str, values: Array) -> None:
            for part, summary in summaries[name].items():
                summary.add(values.imag if part == "imag" else values.real)

        blocks.scan([checkpoint], list(summaries), visit, args.threads)
    rows = [
        {
            "name": name,
            "part": part,
            "shape": tensor.shape,
            "dtype": tensor.dtype,
            "min": summary.min,
            "max": summary.max,
            "mean": summary.mean,
            "nan": summary.nan,
            "inf": summary.inf,
            "histogram": summary.histogram(),
            "problem": tensor.problem,
        }
        for name, tensor in tensors.items()
        for part, summary in summaries[first[name]].items()
    ]
    return Report({"source": checkpoint.source, "tensors": rows}, _lines(screen, rows))


def _lines(screen: Screen, rows: list[dict[str, Any]]) -> Iterator[str]:
    if rows:
        header = ("name", "min", "max", "mean", "nan", "inf", "histogram")
        bars = screen.either(" ▁▂▃▄▅▆▇█", " .:-=+*#@")
        yield from screen.table(header, "<>>>>><", (_row(row, bars) for row in rows))
        yield ""
    nan, inf = (len({row["name"] for row in rows if row[key]}) for key in ("nan", "inf"))
    tensors = counted(len({row["name"] for row in rows}), "tensor")
    yield from screen.paragraph(f"{tensors}: {nan:,} with NaN, {inf:,} with infinities")


def _row(row: dict[str, Any], bars: str) -> Row:
    counts = row["histogram"]["counts"]
    # Rounding up keeps a lone outlier visible.
    histogram = "".join(bars[-(-count * (len(bars) - 1) // max(counts))] for count in counts)
    name = f"{row['name']} ({row['part']})" if row["part"] else row["name"]
    numbers = (number_text(row[key]) for key in ("min", "max", "mean", "nan", "inf"))
    style = "red" if row["nan"] else "yellow" if row["inf"] or row["problem"] else ""
    return Row((name, *numbers, histogram), row["problem"] or "", style)
