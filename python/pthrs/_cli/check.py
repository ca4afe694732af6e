"""`pthrs check`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

import pthrs

from . import options, weights_only
from .messages import explain
from .output import Report, Screen, counted

SUMMARY = "look for damage, and list the pickle's globals"
OPERANDS = "SOURCE"
DESCRIPTION = """\
Check every checksum and every tensor's bounds, and list the globals that the pickle names,
marking those that torch.load(weights_only=True) would refuse. Exits with 1 if there is damage
or such a global. This does not show that a file is safe for other loaders."""
EXAMPLES = ("model.pth", "last.ckpt --json")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE_HELP)
    options.add_opening(parser, root=False)


def run(args: Namespace, screen: Screen) -> Report:
    problem: str | None = None
    allowed: dict[str, bool] | None = None
    try:
        with options.open_source(args.source, args) as checkpoint:
            allowed = {name: weights_only.is_allowed(name) for name in sorted(checkpoint.globals)}
            options.warn_of_file(checkpoint)
            checkpoint.verify(threads=args.threads, progress=True)
    except pthrs.CorruptCheckpointError as error:
        problem = explain(error)
    except (pthrs.UnsupportedError, pthrs.LimitError) as error:
        # A file must not be able to hide its globals behind one tensor that cannot be checked.
        if allowed is None:
            raise
        problem = explain(error)
    listed = [{"name": name, "allowed": ok} for name, ok in (allowed or {}).items()]
    data = {
        "problem": problem,
        "globals": None if allowed is None else listed,
        "torch_version": weights_only.TORCH_VERSION,
    }
    finding = problem is not None or not all((allowed or {}).values())
    return Report(data, _lines(screen, problem, allowed), finding)


def _lines(screen: Screen, problem: str | None, allowed: dict[str, bool] | None) -> Iterator[str]:
    for name, ok in (allowed or {}).items():
        yield screen.line(f"allowed  {name}") if ok else screen.line(f"REFUSED  {name}", "red")
    if allowed:
        refused = sum(not ok for ok in allowed.values())
        yield ""
        yield from screen.paragraph(
            f"Of {counted(len(allowed), 'global')}, torch.load(weights_only=True) in torch "
            f"{weights_only.TORCH_VERSION} would refuse {refused or 'none'}."
        )
    elif allowed is None:
        yield from screen.paragraph("The globals are unknown, because the file does not open.")
    else:
        yield "It names no globals."
    if problem is None:
        yield screen.line("No damage found.", "green")
    else:
        yield from screen.paragraph(f"Problem: {problem}", "red")
    yield from screen.paragraph("This does not show that it is safe for other loaders.", "dim")
