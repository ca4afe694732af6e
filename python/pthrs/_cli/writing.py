"""What the commands that write have in common: their flags, and their report."""

import os
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pthrs

from . import options
from .messages import in_flags, say
from .output import Report, Row, Screen, counted, size_text


def add_flags(parser: ArgumentParser, destination: str, format: str) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=options.SOURCE_HELP)
    add("destination", metavar="DESTINATION", help=destination)
    add("--format", choices=("torch", "safetensors", "dcp"), help=format)
    options.add_dtype(parser)
    text = "text for a safetensors header; may be repeated"
    add("--metadata", type=options.pair, action="append", metavar="KEY=VALUE", help=text)
    text = "skip leaves out the tensors that cannot be read, with a warning"
    add("--errors", choices=("raise", "skip"), default="raise", help=text)
    add("--overwrite", action="store_true", help="replace the weights that are there")

    sharding = parser.add_argument_group("sharding")
    add = sharding.add_mutually_exclusive_group().add_argument
    add("--max-shard-size", type=options.size, metavar="SIZE", help="such as 5GB or 512MiB")
    add("--shard-by-device", action="store_true", help="a shard for each device or rank")
    text = "with --max-shard-size, cut tensors to fit; writes a distributed checkpoint"
    sharding.add_argument("--split", action="store_true", help=text)


def _policy(args: Namespace) -> Any:
    if args.max_shard_size is not None:
        return pthrs.MaxShardSize(args.max_shard_size, split=args.split)
    if args.split:
        raise ValueError("--split needs --max-shard-size")
    return pthrs.ShardByDevice() if args.shard_by_device else None


def keywords(args: Namespace) -> dict[str, Any]:
    """Those that `pthrs.convert` and `pthrs.rewrite` share."""
    if args.destination == "-":
        raise ValueError("the destination must be a path, not standard output")
    return {
        "destination": args.destination,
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


def report(screen: Screen, write: Callable[..., list[Path]], **keywords: Any) -> Report:
    """Call `write`, and list the files that it made."""
    with warnings.catch_warnings():
        if keywords["overwrite"]:
            # A warning of what will be lost is of no use once the work is done.
            warnings.showwarning = lambda message, *_, **__: say("warning", in_flags(str(message)))
        paths = write(**keywords)
    files = [{"path": os.fspath(path), "nbytes": os.path.getsize(path)} for path in paths]
    return Report({"files": files}, _lines(screen, files))


def _lines(screen: Screen, files: list[dict[str, Any]]) -> Iterator[str]:
    rows = [Row((file["path"], size_text(file["nbytes"]))) for file in files]
    yield from screen.table(("file", "size"), "<>", rows)
    yield ""
    yield f"Wrote {counted(len(files), 'file')}, {size_text(sum(f['nbytes'] for f in files))}"
