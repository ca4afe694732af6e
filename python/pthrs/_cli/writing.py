"""What the commands that write have in common: their flags, and their report."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pthrs

from .._io.remote.urls import redacted
from . import options
from .output import Report, Row, Screen, counted, size_text


def add_flags(parser: ArgumentParser, *, destination_help: str, format_help: str) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    parser.add_argument(
        "destination", metavar="DESTINATION", help=f"{destination_help}; may be a URL"
    )
    parser.add_argument("--format", choices=("torch", "safetensors", "dcp"), help=format_help)
    options.add_dtype(parser)
    parser.add_argument(
        "--rename",
        type=options.pair,
        action="append",
        metavar="OLD=NEW",
        help="rename a tensor, or all under a prefix that ends in a dot; may be repeated",
    )
    parser.add_argument(
        "--metadata",
        type=options.pair,
        action="append",
        metavar="KEY=VALUE",
        help="text for a safetensors header; may be repeated",
    )
    parser.add_argument(
        "--errors",
        choices=("raise", "skip"),
        default="raise",
        help="skip leaves out the tensors that cannot be read, with a warning",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the file, or the folder's weights"
    )

    sharding = parser.add_argument_group("sharding")
    policies = sharding.add_mutually_exclusive_group()
    policies.add_argument(
        "--max-shard-size",
        type=options.size,
        metavar="SIZE",
        help="write shards of at most this size, such as 5GB or 512MiB",
    )
    policies.add_argument(
        "--shard-by-device", action="store_true", help="write a shard for each device or rank"
    )
    sharding.add_argument(
        "--split",
        action="store_true",
        help="with --max-shard-size, cut tensors to fit; writes a distributed checkpoint",
    )


def keywords(args: Namespace) -> dict[str, Any]:
    """Return the keywords that `pthrs.convert` and `pthrs.rewrite` share."""
    if args.destination == "-":
        raise ValueError("the destination must be a path, not standard output")
    return {
        "rename": dict(args.rename) if args.rename else None,
        "dtype": options.dtype(args),
        "cast": args.cast,
        "errors": args.errors,
        "threads": args.threads,
        "progress": True,
        "format": args.format,
        "policy": _policy(args),
        "metadata": dict(args.metadata) if args.metadata else None,
        "overwrite": args.overwrite,
        **options.opening(args),
    }


def _policy(args: Namespace) -> "pthrs.MaxShardSize | pthrs.ShardByDevice | None":
    if args.max_shard_size is not None:
        return pthrs.MaxShardSize(args.max_shard_size, split=args.split)
    if args.split:
        raise ValueError("--split needs --max-shard-size")
    return pthrs.ShardByDevice() if args.shard_by_device else None


def report(screen: Screen, written: Sequence[Path | str]) -> Report:
    """Return the list of the files that were written. One at a URL is listed with no size."""
    files = [
        {"path": os.fspath(path), "nbytes": path.stat().st_size}
        if isinstance(path, Path)
        else {"path": redacted(path), "nbytes": None}
        for path in written
    ]
    return Report({"files": files}, _lines(screen, files))


def _lines(screen: Screen, files: Sequence[dict[str, Any]]) -> Iterator[str]:
    rows = [
        Row((file["path"], "" if file["nbytes"] is None else size_text(file["nbytes"])))
        for file in files
    ]
    yield from screen.table(("file", "size"), "<>", rows)
    yield ""
    summary = f"Wrote {counted(len(files), 'file')}"
    sizes = [file["nbytes"] for file in files]
    yield summary if None in sizes else f"{summary}, {size_text(sum(sizes))}"
