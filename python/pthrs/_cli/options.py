"""The flags that several commands share, and the keywords that they become."""

import dataclasses
import sys
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections import deque
from collections.abc import Sequence
from typing import Any

import pthrs

from .._base.dtypes import FLOAT_TARGETS, SHORT_NAMES
from .._base.patterns import select_in_order

SOURCE_HELP = "a file, a folder, a URL, or - for standard input"

_PATTERN_FLAGS = ("--names", "--exclude")
# No argument can hold this character.
_PATTERN_SEPARATOR = "\0"

# The types of flags' values


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def size(text: str) -> int:
    """Return bytes, from a number or from text such as `5GB`."""
    try:
        return int(text) if text.isdecimal() else pthrs.MaxShardSize(text).size
    except ValueError:
        raise ArgumentTypeError(f"expected a size such as 5GB or 512MiB, not {text!r}") from None


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, value


def _limit(text: str) -> tuple[str, int]:
    field, value = pair(text)
    fields = [field.name for field in dataclasses.fields(pthrs.Limits)]
    if field not in fields:
        raise ArgumentTypeError(f"the limits are {', '.join(fields)}, not {field!r}")
    return field, size(value) if field in ("max_bytes", "max_memory") else positive(value)


def _json_object(text: str) -> dict[str, Any]:
    import json

    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        # The text is not repeated, since it may hold a secret.
        raise ArgumentTypeError('expected a JSON object, such as {"anon": true}')
    return value


# Choosing tensors


class _AppendPatterns(Action):
    """Appends a pattern, or all those that `join_patterns` has joined."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [*earlier, *values.split(_PATTERN_SEPARATOR)])


def join_patterns(argv: Sequence[str]) -> list[str]:
    """Return the arguments with all `--names` joined into the first, and likewise `--exclude`.

    argparse takes quadratic time in the number of flags, and a script may give thousands.
    """
    remaining = deque(argv)
    arguments: list[list[str]] = []
    patterns_by_flag: dict[str, list[str]] = {}
    while remaining and remaining[0] != "--":
        argument = remaining.popleft()
        flag, equals, pattern = argument.partition("=")
        value_follows = bool(remaining) and not remaining[0].startswith("-")
        if flag not in _PATTERN_FLAGS or not (equals or value_follows):
            arguments.append([argument])
            continue
        if not equals:
            pattern = remaining.popleft()
        if flag in patterns_by_flag:
            patterns_by_flag[flag].append(pattern)
        else:
            patterns_by_flag[flag] = [f"{flag}={pattern}"]
            arguments.append(patterns_by_flag[flag])
    return [*map(_PATTERN_SEPARATOR.join, arguments), *remaining]


def add_selection(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("choosing tensors")
    for flag, verb in (("--names", "keep only"), ("--exclude", "leave out")):
        group.add_argument(
            flag,
            action=_AppendPatterns,
            default=[],
            metavar="PATTERN",
            help=f"{verb} this name or glob pattern, with all under it; may be repeated",
        )


def selection(args: Namespace) -> dict[str, Any]:
    """Return the `names` and `exclude` keywords."""
    return {"names": args.names or None, "exclude": args.exclude}


def selected(args: Namespace, checkpoint: pthrs.Checkpoint) -> list[str]:
    """Return the names that `--names` and `--exclude` leave, in saved order."""
    return select_in_order(checkpoint.source, dict.fromkeys(checkpoint), **selection(args))


# Converting dtypes


def _dtype_rule(text: str) -> tuple[str | None, str]:
    """Return the pattern, if there is one, and the dtype of `[PATTERN=]DTYPE`."""
    pattern, equals, name = text.rpartition("=")
    known = (*FLOAT_TARGETS, *SHORT_NAMES, "stored")
    if name not in known:
        raise ArgumentTypeError(f"invalid choice: {name!r} (choose from {', '.join(known)})")
    return pattern if equals else None, name


def add_dtype(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        type=_dtype_rule,
        action="append",
        default=[],
        metavar="[PATTERN=]DTYPE",
        help=f"convert the weights to {', '.join(FLOAT_TARGETS)} (or bf16, fp16, fp32), or "
        "keep them as stored; may be repeated, and the first pattern that matches decides",
    )
    parser.add_argument(
        "--cast",
        choices=("floats", "all"),
        default="floats",
        help="with all, --dtype converts integers and booleans too",
    )


def dtype(args: Namespace) -> str | dict[str, str] | None:
    """Return the `dtype` keyword. A dtype with no pattern is for the tensors that none matches."""
    default = None
    by_pattern: dict[str, str] = {}
    for pattern, name in args.dtype:
        if pattern is None:
            default = name
        else:
            by_pattern.setdefault(pattern, name)
    if by_pattern and default:
        by_pattern.setdefault("*", default)
    return by_pattern or default


# Opening a source


def add_opening(parser: ArgumentParser, *, root: bool = True, threads: bool = True) -> None:
    """Add the flags that become the keywords of `pthrs.open`, and `--threads`."""
    group = parser.add_argument_group("opening a checkpoint")
    parser.set_defaults(root=None)
    if root:
        group.add_argument(
            "--root",
            metavar="PREFIX",
            help="use only the names under this prefix, and drop it; auto finds the model",
        )
    group.add_argument(
        "--member", metavar="NAME", help="the file or subfolder to use in a folder, ZIP or TAR"
    )
    group.add_argument(
        "--variant", metavar="NAME", help="in a model folder, fp16 reads model.fp16.safetensors"
    )
    group.add_argument(
        "--storage-options",
        type=_json_object,
        metavar="JSON",
        help="credentials and other settings for a URL",
    )
    group.add_argument(
        "--limit",
        type=_limit,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set max_bytes, max_memory, max_objects, max_tensors or max_depth; may be repeated",
    )
    group.add_argument(
        "--backend",
        choices=("rust", "python"),
        help="which reader to use; default: PTHRS_BACKEND, or the fastest installed",
    )
    if threads:
        group.add_argument(
            "--threads",
            type=positive,
            metavar="N",
            help="how many threads read; default: the usable cores, up to 16",
        )


def location(source: str) -> Any:
    """Return the source for an argument: itself, or standard input for `-`."""
    if source != "-":
        return source
    if sys.stdin is None or sys.stdin.isatty():
        raise ValueError("- reads a checkpoint from standard input, but nothing is piped in")
    return sys.stdin.buffer


def opening(args: Namespace) -> dict[str, Any]:
    """Return the keywords of `pthrs.open`."""
    return {
        "root": args.root,
        "member": args.member,
        "variant": args.variant,
        "limits": pthrs.Limits(**dict(args.limit)),
        "backend": args.backend,
        "storage_options": args.storage_options,
    }


def locations(sources: Sequence[str]) -> list[Any]:
    """Return the sources for several arguments."""
    if sources.count("-") > 1:
        raise ValueError("only one source can be standard input")
    return [location(source) for source in sources]


def open_source(source: str, args: Namespace, **overrides: str | None) -> pthrs.Checkpoint:
    """Open a source with the shared flags. Overrides that are not `None` replace those."""
    keywords = opening(args)
    keywords.update((key, value) for key, value in overrides.items() if value is not None)
    return pthrs.open(location(source), **keywords)
