"""`pthrs convert`."""

from argparse import ArgumentParser, Namespace

import pthrs

from . import options, writing
from .output import Report, Screen

SUMMARY = "write the tensors alone, in another format or dtype or as shards"
OPERANDS = "SOURCE DESTINATION"
DESCRIPTION = """\
Write a checkpoint's tensors as one file or as a folder of shards, streaming. Only tensors are
kept; `pthrs rewrite` keeps the rest too."""
EXAMPLES = (
    "last.ckpt model.safetensors --root auto",
    "model.pth half.pth --dtype float16 --exclude 'lm_head.*'",
    "model.pth shards --max-shard-size 2GB",
)


def configure(parser: ArgumentParser) -> None:
    destination = "a file, or a folder: for shards, or ending in /"
    writing.add_flags(parser, destination, "default: from the suffix")
    options.add_selection(parser)
    options.add_opening(parser)


def run(args: Namespace, screen: Screen) -> Report:
    keywords, source, names = writing.keywords(args), options.location(args.source), None
    if args.names or args.exclude:
        # Patterns are matched in a first opening, and a pipe can be read only once.
        source = source.read() if args.source == "-" else source
        with pthrs.open(source, **options.opening(args)) as checkpoint:
            names = options.selected(args, checkpoint)
    return writing.report(screen, pthrs.convert, source=source, names=names, **keywords)
