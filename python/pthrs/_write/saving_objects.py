"""Writing any value that is in memory, as `torch.save` does."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

from .. import _backends
from .._base.errors import Within, warn
from .._base.limits import Limits
from .._checkpoint import Checkpoint
from .._graph.pickler import dumps
from .._read.options import read_options
from .files import Feed, write_file
from .from_value import Arrays, Grapher
from .job import Changes, Job
from .memory import Held
from .output import Output, suffix_format
from .torch_zip import one_archive
from .transfer import for_writing

# What is read back is the caller's own.
_UNLIMITED = Limits(**{field.name: 1 << 60 for field in fields(Limits)})


def save_object(
    value: Any, destination: str | os.PathLike[str], *, dtype: Any = None, overwrite: bool = False
) -> list[Path]:
    """Write nested values as a torch file, whole or not at all. Returns the path, in a list.

    Args:
        value: All that `load_object` gives, with identity and cycles kept: arrays become tensors,
            and an `Object` or a `Global` what it stands for. Anything else is pickled as usual.
        dtype: Converts floating tensors, as `rewrite` does; a mapping does so by pattern.
        overwrite: Replace the file.

    Raises:
        FileExistsError: There is such a file, and `overwrite` is not set.
    """
    return write_object(value, torch_file(destination, overwrite), dtype, "tensors")


def torch_file(destination: Any, overwrite: bool) -> Output:
    output = Output(destination, "torch", None, None, overwrite)
    if suffix_format(os.fsdecode(destination)) not in (None, "torch"):
        raise ValueError(
            f"{output.label}: save_object writes only torch files; save writes flat tensors in "
            "the format that this suffix names"
        )
    return output


def write_object(value: Any, output: Output, dtype: Any, arrays: Arrays) -> list[Path]:
    options, held = for_writing(read_options(dtype=dtype)), Held()
    with Within(output.label), ExitStack() as stack:
        root = (grapher := Grapher(held)).graph(value, arrays)
        pickled = dumps(root, effects=grapher.effects)
        if held.parted:
            warn(f"{output.label}: tensors that view one storage in other dtypes will not share it")
        if set(options.by_rule()) == {"stored"}:
            output.review(draft := output.one_file(one_archive(pickled, held.sizes)))
            ((path, layout),) = staged = output.stage(draft, stack)
            write_file(path, layout, Feed(held.chunks()), _backends.choose(None))
            return output.publish(draft, staged)
        # Which tensors may be converted, and what they are called, shows only in the pickle.
        file: Any = held.as_file(pickled, output.label)
        job = Job(stack.enter_context(Checkpoint(file, limits=_UNLIMITED)), Changes(options))
        job.require_matches()
        output.review(draft := job.draft(output))
        written = job.write(draft, stack, None)
        job.warn()
        return output.publish(*written)
