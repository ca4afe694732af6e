"""`pthrs rewrite`."""

from argparse import ArgumentParser, Namespace

import pthrs

from . import options, writing
from .output import Report, Screen

SUMMARY = "change a checkpoint or a model folder, and keep the rest of it"
OPERANDS = "SOURCE DESTINATION"
DESCRIPTION = """\
Write the same checkpoint with changes, streaming. A training checkpoint still resumes, and a model
folder still loads in its library. With --overwrite, the destination may be the source."""
EXAMPLES = (
    "last.ckpt fixed.ckpt --plain",
    "last.ckpt small.ckpt --drop optimizer --dtype bf16",
    "pipeline half --format safetensors --dtype 'vae/*=fp32' --dtype fp16",
    "model model --max-shard-size 2GB --overwrite",
)


def configure(parser: ArgumentParser) -> None:
    destination = "a file, or a folder: for a model folder, for shards, or ending in /"
    writing.add_flags(parser, destination, "default: from the suffix, or else the source's")
    add = parser.add_argument_group("changing the structure").add_argument
    text = "remove the values at this dotted path or glob, or a folder's files; may be repeated"
    add("--drop", action="append", metavar="PATH", help=text)
    add("--plain", action="store_true", help="leave only what weights_only=True accepts")
    options.add_opening(parser)


def run(args: Namespace, screen: Screen) -> Report:
    keywords = writing.keywords(args) | {"drop": args.drop, "plain": args.plain}
    return writing.report(screen, pthrs.rewrite, source=options.location(args.source), **keywords)
