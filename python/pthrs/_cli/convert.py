"""`pthrs convert`."""

from argparse import ArgumentParser, Namespace

import pthrs

from . import options, writing
from .output import Report, Screen

SUMMARY = "write the tensors alone, in another format or dtype or as shards"
OPERANDS = "SOURCE DESTINATION"
DESCRIPTION = """\
Write a checkpoint's tensors as one file or as a folder of shards. No tensor has to fit in memory.
Only tensors are kept: to keep the epoch, the settings or a folder's other files, use
`pthrs rewrite`."""
EXAMPLES = (
    "last.ckpt model.safetensors --root auto",
    "last.ckpt release/ --like base-model --dtype bf16",
    "model.pth half.pth --dtype float16 --exclude 'lm_head.*'",
    "model.pth shards --max-shard-size 2GB",
)


def configure(parser: ArgumentParser) -> None:
    writing.add_flags(
        parser,
        destination_help="the file to write; a folder if it ends in /, or with --like or shards",
        format_help="default: from the suffix",
    )
    parser.add_argument(
        "--like",
        metavar="BASE",
        help="write a model folder with this folder's names, config and tokenizer",
    )
    options.add_selection(parser)
    options.add_opening(parser)


def run(args: Namespace, screen: Screen) -> Report:
    paths = pthrs.convert(
        options.location(args.source),
        args.destination,
        like=args.like,
        **options.selection(args),
        **writing.keywords(args),
    )
    return writing.report(screen, paths)
