"""`pthrs check`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import pthrs

from .._base.weights_only import TORCH_VERSION
from .._inspect.check.common import COMMON, COMMON_GLOBALS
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
EXAMPLES = ("model.pth", "last.ckpt --json", ". --allow common")

_COLOURS = {"dangerous": "red", "unknown": "yellow"}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help=options.SOURCE_HELP)
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="PATTERN",
        help="accept the unknown globals that match, or a dangerous one by its full name; "
        "common accepts the data that NumPy and the usual trainers save; may be repeated",
    )
    options.add_opening(parser, root=False)


def run(args: Namespace, screen: Screen) -> Report:
    keywords = options.opening(args)
    del keywords["root"]
    checked = pthrs.check(
        options.locations(args.sources),
        allow=args.allow,
        threads=args.threads,
        progress=True,
        **keywords,
    )
    first = checked.results[0]
    if len(checked.results) == 1 and first.error and not first.refused:
        return Report(_data(checked), lines=(), error=f"{first.source}: {in_flags(first.error)}")
    return Report(_data(checked), _lines(screen, checked, args.allow), finding=not checked.ok)


def _problem_texts(checked: pthrs.CheckResult) -> list[str]:
    return [f"{problem.place}: {in_flags(problem.text)}" for problem in checked.problems]


def _data(checked: pthrs.CheckResult) -> dict[str, Any]:
    found_globals = [_global_data(found) for found in checked.globals]
    nothing_opened = not any(result.opened for result in checked.results)
    globals_are_unknown = nothing_opened and checked.problems and not found_globals
    return {
        "ok": checked.ok,
        "problem": "; ".join(_problem_texts(checked)) or None,
        "globals": None if globals_are_unknown else found_globals,
        "torch_version": TORCH_VERSION,
        "results": [_source_data(result) for result in checked.results],
    }


def _global_data(found: pthrs.CheckResult.Global) -> dict[str, Any]:
    return {
        "name": found.name,
        "allowed": found.verdict == "allowed",
        "verdict": found.verdict,
        "accepted": found.accepted,
    }


def _source_data(result: pthrs.CheckResult.Source) -> dict[str, Any]:
    return {
        "source": result.source,
        "ok": result.ok,
        "files": result.files,
        "pickles": result.pickles,
        "globals": [_global_data(found) | {"places": found.places} for found in result.globals],
        "problems": [
            {"place": problem.place, "text": in_flags(problem.text)} for problem in result.problems
        ],
    }


def _lines(screen: Screen, checked: pthrs.CheckResult, allow: Sequence[str]) -> Iterator[str]:
    results = checked.results
    if len(results) == 1:
        yield from _source_lines(screen, results[0])
    else:
        for result in results:
            yield screen.line(result.source, "bold")
            yield from _source_lines(screen, result)
            yield ""
        failed = sum(not result.ok for result in results)
        text = f"Of {counted(len(results), 'source')}, {failed or 'none'} failed."
        yield screen.line(text, "red" if failed else "green")
    if checked.refused and not checked.problems:
        yield from _next_steps(screen, checked.refused, allow)
    yield from screen.paragraph("This does not show that it is safe for other loaders.", "dim")


def _next_steps(
    screen: Screen, refused: Sequence[pthrs.CheckResult.Global], allow: Sequence[str]
) -> Iterator[str]:
    """Yield what to do about a failure, if it is for unknown globals alone."""
    if any(found.verdict != "unknown" for found in refused):
        return
    common = 0 if COMMON in allow else sum(found.name in COMMON_GLOBALS for found in refused)
    if common == len(refused):
        yield from screen.paragraph("The unknown globals are usual data: pass --allow common.")
        return
    if common:
        yield from screen.paragraph(f"--allow common covers {common:,} of the unknown globals.")
    yield from screen.paragraph("To accept a global whose code you trust, pass --allow NAME.")
    yield from screen.paragraph("`pthrs rewrite --plain` writes a copy that needs none of them.")


def _source_lines(screen: Screen, result: pthrs.CheckResult.Source) -> Iterator[str]:
    for found in result.globals:
        yield _global_line(screen, found)
    if result.globals:
        refused_by_torch = sum(found.verdict != "allowed" for found in result.globals)
        yield ""
        yield from screen.paragraph(
            f"Of {counted(len(result.globals), 'global')} in {counted(result.pickles, 'pickle')}, "
            f"torch.load(weights_only=True) in torch {TORCH_VERSION} would refuse "
            f"{refused_by_torch or 'none'}."
        )
    elif result.problems and not result.opened:
        yield from screen.paragraph("The globals are unknown, because the file does not open.")
    else:
        yield "It names no globals."
    for text in _problem_texts(pthrs.CheckResult(results=(result,))):
        yield from screen.paragraph(f"Problem: {text}", "red")
    if not result.problems:
        yield screen.line("No damage found.", "green")


def _global_line(screen: Screen, found: pthrs.CheckResult.Global) -> str:
    if found.accepted:
        mark = "allowed" if found.verdict == "allowed" else "accepted"
        return screen.line(f"{mark:9}  {found.name}")
    text = f"{found.verdict.upper():9}  {found.name}"
    if places := ", ".join(place for place in found.places if place):
        text += f"  in {places}"
    return screen.line(text, _COLOURS[found.verdict])
