"""`pthrs rewrite`."""

from argparse import ArgumentParser, Namespace

import pthrs

from . import options, writing
from .output import Report, Screen

SUMMARY = "change a checkpoint or a model folder, and keep the rest of it"
OPERANDS = "SOURCE DESTINATION"
DESCRIPTION = """\
Write the same checkpoint with changes, and keep the rest of it. A training checkpoint still
resumes, and a model folder still loads in its library. With --overwrite, the destination may be
the source."""
EXAMPLES = (
    "last.ckpt fixed.ckpt --plain",
    "last.ckpt small.ckpt --drop 'optimizer*' --dtype bf16",
    "model.pth renamed.pth --rename layers.=blocks.",
    "pipeline half --format safetensors --dtype 'vae/*=fp32' --dtype fp16",
    "model model --max-shard-size 2GB --overwrite",
)


def configure(parser: ArgumentParser) -> None:
    writing.add_flags(
        parser,
        destination_help="the file to write; a folder if it ends in /, or for a model or shards",
        format_help="default: from the suffix, or else the source's",
    )
    group = parser.add_argument_group("changing the structure")
    group.add_argument(
        "--drop",
        action="append",
        metavar="PATH",
        help="remove the values at this dotted path or glob, or a folder's files; may be repeated",
    )
    group.add_argument(
        "--plain", action="store_true", help="leave only what weights_only=True accepts"
    )
    options.add_opening(parser)


def run(args: Namespace, screen: Screen) -> Report:
    paths = pthrs.rewrite(
        options.location(args.source),
        args.destination,
        drop=args.drop,
        plain=args.plain,
        **writing.keywords(args),
    )
    return writing.report(screen, paths)
