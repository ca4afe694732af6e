"""The `pthrs` command. It reaches checkpoints through the public interface and `_inspect`.

Each command is a module with its help text, `configure(parser)` and `run(args, screen)`, which
returns a `Report`. Nothing is printed until the work is done.
"""

import argparse
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import pthrs

from . import check, convert, diff, ls, options, rewrite, show, stats
from .messages import explain, in_flags, say
from .output import Screen, as_json, emit

_COMMANDS = {
    "ls": ls,
    "show": show,
    "check": check,
    "stats": stats,
    "diff": diff,
    "convert": convert,
    "rewrite": rewrite,
}
# The exit statuses.
_SUCCESS = 0
_FINDING = 1
_ERROR = 2
_INTERRUPTED = 130
_URL = re.compile(r"\w+://[^\s']+")


class _Parser(argparse.ArgumentParser):
    """A parser whose help ends with examples, and which raises its errors."""

    def __init__(self, examples: Sequence[str], **keywords: Any) -> None:
        # An accepted abbreviation would stop working when a later flag shares it.
        super().__init__(allow_abbrev=False, **keywords)
        self._examples = examples

    def format_help(self) -> str:
        examples = "".join(f"  {self.prog} {example}\n" for example in self._examples)
        return f"{super().format_help()}\nexamples:\n{examples}"

    def error(self, message: str) -> NoReturn:
        # argparse repeats a stray argument, and a URL may hold credentials.
        raise ValueError(f"{_URL.sub('<URL>', message)} (see `{self.prog} --help`)")


def _parser() -> _Parser:
    parser = _Parser(
        prog="pthrs",
        description="Inspect, compare and convert PyTorch checkpoints, without torch and without "
        "running anything in them. Exits with 0 for success, 1 for a finding and 2 for an error.",
        examples=("ls model.pth", "convert --help"),
    )
    parser.add_argument("--version", action="version", version=f"pthrs {pthrs.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            usage=f"pthrs {name} {module.OPERANDS} [options]",
            prog=f"pthrs {name}",
            description=module.DESCRIPTION,
            examples=module.EXAMPLES,
        )
        command.add_argument("--json", action="store_true", help="print one JSON value")
        command.set_defaults(run=module.run)
        module.configure(command)
    return parser


def _run(argv: Sequence[str] | None) -> int:
    argv = options.join_patterns(sys.argv[1:] if argv is None else argv)
    try:
        args = _parser().parse_args(argv)
    except SystemExit:
        # The help or the version is still in the buffer, and its reader may have gone.
        emit(sys.stdout, [])
        return _SUCCESS
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pthrs.CheckpointWarning)
        report = args.run(args, Screen(sys.stdout))
    emit(sys.stdout, [as_json(report.data)] if args.json else report.lines)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        say("warning", in_flags(message))
    if report.error:
        say("error", report.error)
        return _ERROR
    return _FINDING if report.finding else _SUCCESS


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        return _run(argv)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        say("error", explain(error))
        return _ERROR
