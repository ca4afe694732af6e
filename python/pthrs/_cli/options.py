"""The flags that several commands share, and the keywords that they become."""

import dataclasses
import sys
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections import deque
from collections.abc import Sequence
from typing import Any

import pthrs

from .._base.dtypes import FLOAT_TARGETS, SHORT_NAMES
from .._selection import select_in_order

SOURCE_HELP = "a file, a folder, a URL, or - for standard input"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def size(text: str) -> int:
    """Bytes, from a number or from text such as `5GB`."""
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


class _Patterns(Action):
    """Appends a pattern, or all those that `packed` has joined."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), *values.split("\0")])


def packed(argv: Sequence[str]) -> list[str]:
    """The arguments with all `--names` as one, and all `--exclude`: argparse is quadratic."""
    kept, words = list[list[str]](), deque(argv)
    flags: dict[str, list[str]] = {}
    while words and words[0] != "--":
        flag, equals, value = (word := words.popleft()).partition("=")
        if flag not in ("--names", "--exclude") or not (equals or (words and words[0][:1] != "-")):
            kept.append([word])
        elif flag in flags:
            flags[flag].append(value if equals else words.popleft())
        else:
            kept.append(flags.setdefault(flag, [f"{flag}={value if equals else words.popleft()}"]))
    return [*map("\0".join, kept), *words]


def add_selection(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("choosing tensors")
    for flag, verb in (("--names", "keep only"), ("--exclude", "leave out")):
        text = f"{verb} this name or glob pattern; may be repeated"
        group.add_argument(flag, action=_Patterns, default=[], metavar="PATTERN", help=text)


def _dtype_rule(text: str) -> tuple[str | None, str]:
    pattern, equals, name = text.rpartition("=")
    if name not in (known := (*FLOAT_TARGETS, *SHORT_NAMES, "stored")):
        raise ArgumentTypeError(f"invalid choice: {name!r} (choose from {', '.join(known)})")
    return pattern if equals else None, name


def add_dtype(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        type=_dtype_rule,
        action="append",
        default=[],
        metavar="[PATTERN=]DTYPE",
        help=f"convert floating tensors to {', '.join(FLOAT_TARGETS)} (or bf16, fp16, fp32), or "
        "keep them as stored; may be repeated, and the first pattern that matches decides",
    )
    text = "all applies --dtype to integers and booleans too"
    parser.add_argument("--cast", choices=("floats", "all"), default="floats", help=text)


def dtype(args: Namespace) -> str | dict[str, str] | None:
    """The `dtype` keyword. A dtype with no pattern is for the tensors that none matches."""
    rest, by_pattern = dict(args.dtype).get(None), dict[str, str]()
    for pattern, name in args.dtype:
        if pattern is not None:
            by_pattern.setdefault(pattern, name)
    if by_pattern and rest:
        by_pattern.setdefault("*", rest)
    return by_pattern or rest


def add_opening(parser: ArgumentParser, *, root: bool = True, threads: bool = True) -> None:
    add = parser.add_argument_group("opening a checkpoint").add_argument
    parser.set_defaults(root=None)
    if root:
        text = "keep the names under this prefix, without it; auto finds the model"
        add("--root", metavar="PREFIX", help=text)
    add("--member", metavar="NAME", help="which file or subfolder of a folder, ZIP or TAR")
    add("--variant", metavar="NAME", help="in a model folder, fp16 reads model.fp16.safetensors")
    add("--storage-options", type=_json_object, metavar="JSON", help="passed to fsspec, for a URL")
    add(
        "--limit",
        type=_limit,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set max_bytes, max_memory, max_objects, max_tensors or max_depth; may be repeated",
    )
    add("--backend", choices=("rust", "python"), help="default: the fastest installed")
    if threads:
        add("--threads", type=positive, metavar="N", help="default: the usable cores")


def location(source: str) -> Any:
    if source != "-":
        return source
    if sys.stdin is None or sys.stdin.isatty():
        raise ValueError("- reads a checkpoint from standard input, but nothing is piped in")
    return sys.stdin.buffer


def opening(args: Namespace) -> dict[str, Any]:
    """The keywords of `pthrs.open`."""
    return {
        "root": args.root,
        "member": args.member,
        "variant": args.variant,
        "limits": pthrs.Limits(**dict(args.limit)),
        "backend": args.backend,
        "storage_options": args.storage_options,
    }


def open_source(source: str, args: Namespace, **overrides: str | None) -> pthrs.Checkpoint:
    keywords = opening(args)
    keywords.update((key, value) for key, value in overrides.items() if value is not None)
    return pthrs.open(location(source), **keywords)


def warn_of_file(checkpoint: pthrs.Checkpoint) -> None:
    """Issue the warnings that any load of this file would, reading no tensor."""
    checkpoint.load(names=[])


def selection(args: Namespace) -> dict[str, Any]:
    """The `names` and `exclude` keywords."""
    return {"names": args.names or None, "exclude": args.exclude}


def selected(args: Namespace, checkpoint: pthrs.Checkpoint) -> list[str]:
    """The names that `--names` and `--exclude` leave, in saved order."""
    return select_in_order(checkpoint.source, dict.fromkeys(checkpoint), **selection(args))
