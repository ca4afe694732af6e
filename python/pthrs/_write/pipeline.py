"""The one way in which anything is written.

    source → edits → dtypes → shards → layout → staged files → commit

The public writers say what their sources become, as an `Output` whose files are laid out. This
module checks what that would replace, fills the files, and commits them.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .._base.errors import Within
from .._base.progress import Progress
from .._read.reader import Reader
from .copying import FileToWrite, Problems, copy_to_files, plan_chunks
from .destination import Destination, Stage
from .files import write_bytes
from .layout import require_within_limit
from .options import WriteOptions
from .output import CopiedFile, Output, Target
from .overwrite import Overwrite

#: Opens the sources on the stack that it is given, and returns what they become.
Prepare = Callable[[ExitStack], Output]


def write(
    prepare: Prepare, destination: Destination, options: WriteOptions, *, in_place: bool = False
) -> list[Any]:
    """Write an output, whole or not at all, and return the paths of its files.

    Args:
        in_place: The source may lie in the destination. No other writer then changes that until the
            output is planned, so that the source opens as one save.
    """
    with ExitStack() as staging:
        with ExitStack() as sources:
            with ExitStack() as lock:
                if in_place:
                    lock.enter_context(destination.locked())
                output = prepare(sources)
                if not in_place:
                    lock.enter_context(destination.locked())
                overwrite = Overwrite(destination, output, allowed=options.overwrite)
            _require_within_limit(output, destination)
            stage = staging.enter_context(destination.stage(overwrite.expected))
            _fill(stage, output, options)
            # Before the commit, so that a warning that is made an error leaves nothing behind.
            for target in output.targets:
                target.contents.warn()
        # The sources are closed by now. Windows would not let them be replaced otherwise.
        stage.commit(overwrite.change)
    paths = [path for target in output.targets for path in target.paths()] + output.other_paths()
    return list(filter(None, map(destination.full_path, paths)))


def _require_within_limit(output: Output, destination: Destination) -> None:
    size = sum(target.plan.size() for target in output.targets)
    size += sum(file.size for file in output.copies)
    catalogue = output.targets[0].contents.catalogue
    with Within(catalogue.label):
        limit = catalogue.context.max_bytes if output.max_bytes is None else output.max_bytes
        require_within_limit(size, limit)


def _fill(stage: Stage, output: Output, options: WriteOptions) -> None:
    """Write every file. The weights come last, so that a store never shows them alone."""
    total = sum(target.plan.data_size() for target in output.targets)
    total += sum(file.size for file in output.copies)
    for subfolder in output.subfolders:
        stage.add_folder(subfolder.path, subfolder.mode)
    for link in output.links:
        stage.add_link(link.path, link.target)
    for file in output.new_contents:
        write_bytes(stage.file(file.path, file.mode), file.content)
    with Progress(options.read.progress, total, "Writing") as progress:
        for copied in output.copies:
            _copy(stage, copied, progress.advance)
        for target in output.targets:
            with Within(target.contents.catalogue.label):
                _write_target(stage, target, options, progress.advance)


def _copy(stage: Stage, file: CopiedFile, advance: Callable[[int], None]) -> None:
    with stage.file(file.path, file.mode).create(file.size) as write_part:
        for block in file.blocks:
            write_part(block)
            advance(len(block))


def _write_target(
    stage: Stage, target: Target, options: WriteOptions, advance: Callable[[int], None]
) -> None:
    """Write one checkpoint's files, and start again for as long as reading it finds problems."""
    while problems := _copy_tensors(stage, target, options, advance):
        target.contents.revise(problems)
        for file in target.plan.files:
            stage.discard(target.subfolder + file.name)
        target.plan = target.contents.lay_out()
        require_within_limit(target.plan.size(), target.contents.catalogue.context.max_bytes)
    if index := target.plan.shard_index:
        write_bytes(stage.file(target.subfolder + index.name, target.mode), index.content(""))


def _copy_tensors(
    stage: Stage, target: Target, options: WriteOptions, advance: Callable[[int], None]
) -> Problems:
    """Fill a target's files as they are laid out now. Return the problems of the plan's slices."""
    catalogue = target.contents.catalogue
    read = options.read
    executor = options.executor
    chunks = plan_chunks(catalogue.context, read, target.plan.data, files_apart=bool(executor))
    files = [
        FileToWrite(stage.file(target.subfolder + file.name, target.mode), file.layout)
        for file in target.plan.files
    ]
    if executor:
        from .executor import copy_on_executor

        problems = copy_on_executor(
            executor, catalogue, chunks, files, options=read, advance=advance
        )
    else:
        reader = Reader(catalogue.context.backend, chunks.work, read.threads)
        problems = copy_to_files(
            reader, files, may_overflow=chunks.may_overflow, skip=read.skip, advance=advance
        )
    return chunks.by_slice(problems)
