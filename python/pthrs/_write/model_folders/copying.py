"""The files beside the weights."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from ..._base.errors import Within, quote
from ..._formats import weight_names
from ..._formats.left_out import MOST_PROBED, starting_as_checkpoints
from ..._io.sources import Source, changed
from ..._read.context import Context
from .. import layout
from ..files import Feed, write_file
from .tree import Tree


@contextmanager
def _opened(tree: Tree, path: str) -> Iterator[tuple[Source, int, int]]:
    with ExitStack() as stack, Within(f"file {quote(path)}"):
        (span,) = tree.folder.spans([tree.top + path], lambda s: stack.enter_context(closing(s)))
        if span is None:
            raise changed("was removed")
        yield span.checked()
        span.source.check_unchanged()


def content(context: Context, tree: Tree, path: str) -> bytes:
    """That of a JSON file."""
    with _opened(tree, path) as (source, start, end):
        context.hold_json(end - start)
        return source.read(start, end - start)


def copy(
    context: Context, tree: Tree, path: str, staging: str, advance: Callable[[int], None]
) -> None:
    """Stage a file as it is. A link becomes a file, since it may not reach from the new place."""
    with _opened(tree, path) as (source, start, end):
        laid, step = layout.Layout(), layout.CHUNK_BYTES
        laid.add(end - start)
        blocks = (source.read(at, min(step, end - at)) for at in range(start, end, step))
        feed = Feed(np.frombuffer(block, np.uint8) for block in blocks)
        write_file(os.path.join(staging, path), laid, feed, context.backend, advance)


def keep_mode(tree: Tree, path: str, staged: str) -> None:
    """A private file stays private, and a script stays one."""
    if tree.path is not None:
        os.chmod(staged, os.stat(os.path.join(tree.path, path)).st_mode & 0o777 | 0o200)


def checkpoints_among(tree: Tree, paths: Sequence[str], trainers: bool) -> list[str]:
    """Those that hold weights. A trainer's state counts only with `trainers`."""

    def is_likely(name: str) -> bool:
        if weight_names.is_companion(name):
            return trainers and name.endswith((".bin", ".pt", ".pth"))
        return weight_names.may_be_weights(name) or weight_names.is_torch_tar(name)

    likely = [path for path in paths if is_likely(path.rpartition("/")[2])]
    probed, rest = likely[:MOST_PROBED], likely[MOST_PROBED:]
    return starting_as_checkpoints(tree.folder, probed, tree.top) + rest
