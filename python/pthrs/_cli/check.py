"""`pthrs check`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import pthrs

from .._base.weights_only import TORCH_VERSION
from . import options
from .messages import in_flags
from .output import Report, Screen, counted

SUMMARY = "list the globals of every pickle, and look for damage"
OPERANDS = "SOURCE [SOURCE ...]"
DESCRIPTION = """\
Examine every pickle in these files, folders and archives, whatever its name, and check every
checksum and every tensor's bounds. Each global is allowed by torch.load(weights_only=True),
dangerous or unknown. Exits with 1 for a global that is not allowed, for damage, or for a file
that could not be examined. This does not show that a file is safe for other loaders."""
EXAMPLES = ("model.pth", "last.ckpt --json", ". --allow 'argparse.*'")

_COLOURS = {"dangerous": "red", "unknown": "yellow"}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help=options.SOURCE_HELP)
    text = "accept the unknown globals that match, or a dangerous one by its name; may be repeated"
    parser.add_argument("--allow", action="append", default=[], metavar="PATTERN", help=text)
    options.add_opening(parser, root=False)


def run(args: Namespace, screen: Screen) -> Report:
    if args.sources.count("-") > 1:
        raise ValueError("only one source can be standard input")
    opening = options.opening(args)
    del opening["root"]
    checked = pthrs.check(
        *map(options.location, args.sources),
        allow=args.allow,
        threads=args.threads,
        progress=True,
        **opening,
    )
    results = checked.results
    data = _summary(checked) | {"torch_version": TORCH_VERSION}
    data["results"] = list(map(_result, results))
    first, error = results[0], None
    if len(results) == 1 and first.error and not first.refused:
        error = f"{first.source}: {in_flags(first.error)}"
    return Report(data, () if error else _lines(screen, results), not checked.ok, error)


def _problems(checked: pthrs.CheckResult) -> list[str]:
    return [f"{problem.place}: {in_flags(problem.text)}" for problem in checked.problems]


def _global(found: pthrs.CheckResult.Global) -> dict[str, Any]:
    keys = {"name": found.name, "allowed": found.verdict == "allowed"}
    return keys | {"verdict": found.verdict, "accepted": found.accepted}


def _summary(checked: pthrs.CheckResult) -> dict[str, Any]:
    problems, named = _problems(checked), list(map(_global, checked.globals))
    known = named or not problems or any(result.opened for result in checked.results)
    return {
        "ok": checked.ok,
        "problem": "; ".join(problems) or None,
        "globals": named if known else None,
    }


def _result(result: pthrs.CheckResult.Source) -> dict[str, Any]:
    return {
        "source": result.source,
        "ok": result.ok,
        "files": result.files,
        "pickles": result.pickles,
        "globals": [_global(found) | {"places": found.places} for found in result.globals],
        "problems": [{"place": p.place, "text": in_flags(p.text)} for p in result.problems],
    }


def _lines(screen: Screen, results: Sequence[pthrs.CheckResult.Source]) -> Iterator[str]:
    for result in results:
        if len(results) > 1:
            yield screen.line(result.source, "bold")
        yield from _result_lines(screen, result)
        if len(results) > 1:
            yield ""
    if len(results) > 1:
        failed = sum(not result.ok for result in results)
        text = f"Of {counted(len(results), 'source')}, {failed or 'none'} failed."
        yield screen.line(text, "red" if failed else "green")
    yield from screen.paragraph("This does not show that it is safe for other loaders.", "dim")


def _result_lines(screen: Screen, result: pthrs.CheckResult.Source) -> Iterator[str]:
    for found in result.globals:
        if found.accepted:
            mark = "allowed" if found.verdict == "allowed" else "accepted"
            yield screen.line(f"{mark:9}  {found.name}")
        else:
            places = ", ".join(filter(None, found.places))
            text = f"{found.verdict.upper():9}  {found.name}" + (f"  in {places}" if places else "")
            yield screen.line(text, _COLOURS[found.verdict])
    if result.globals:
        refused = sum(found.verdict != "allowed" for found in result.globals)
        yield ""
        yield from screen.paragraph(
            f"Of {counted(len(result.globals), 'global')} in {counted(result.pickles, 'pickle')}, "
            f"torch.load(weights_only=True) in torch {TORCH_VERSION} would refuse "
            f"{refused or 'none'}."
        )
    elif result.problems and not result.opened:
        yield from screen.paragraph("The globals are unknown, because the file does not open.")
    else:
        yield "It names no globals."
    for problem in _problems(pthrs.CheckResult(results=(result,))):
        yield from screen.paragraph(f"Problem: {problem}", "red")
    if not result.problems:
        yield screen.line("No damage found.", "green")
