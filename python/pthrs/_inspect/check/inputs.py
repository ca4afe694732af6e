"""Checking sources: files, and folders of them."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from ..._base.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UnsupportedError,
    quote,
)
from ..._base.limits import Limits
from ..._base.progress import ProgressOption
from ..._checkpoint import new_context
from ..._formats import folder as folders
from ..._formats.choice import choose
from ..._formats.locations import Location
from ..._io.folders import Folder
from ..._io.sources import Source
from ..._read.context import Context
from ..._read.options import read_options
from ..._table.table import Table
from ..results import CheckResult
from . import signatures
from .contents import Examiner, Part
from .findings import Findings, worded
from .loader import Loader
from .places import Directory, Watched, leads_out, resolve
from .spans import Span, whole

_FAILURES = (CheckpointError, OSError, ImportError, MemoryError)


def check(
    *sources: Location | Iterable[Location],
    allow: Iterable[str] | str = (),
    member: str | None = None,
    variant: str | None = None,
    limits: Limits | None = None,
    backend: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> CheckResult:
    """List the globals of every pickle in files, folders and archives, and look for damage.

    Whatever is wrong with a source is in the result, and is not raised. One that is given alone
    must hold a checkpoint or a pickle. Among several, as in a folder, a README is no finding.

    Args:
        sources: As for `load`, or lists of those.
        allow: Patterns for the unknown globals to accept. A dangerous one needs its full name.
        member: Confines the check to one file, subfolder or pattern.
        limits: Bounds on the work for each file.
        variant, backend, storage_options, threads, progress: As for `load`.
    """
    options, locations = read_options(threads=threads, progress=progress), _each(sources)
    patterns = [allow] if isinstance(allow, str) else list(allow)
    for keyword, text in (("member", member), ("variant", variant)):
        if not isinstance(text, str | None):
            raise TypeError(f"{keyword} must be a str or None, not {text!r}")
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"allow must be names or patterns, not {patterns!r}")
    findings = []
    for location in locations:
        found, context = Findings(), new_context(location, limits, backend)
        context.variant = variant
        loader = Loader(context, options, found, member)
        run = _Run(loader, found, member, alone=len(locations) == 1)
        try:
            run.source(resolve(location, storage_options or {}, context.limits))
        except _FAILURES as error:
            found.fail(worded(error).removeprefix(f"{context.label}: "))
        findings.append((context.label, found))
    modules = {module for _, found in findings for module in found.modules}
    for _, found in findings:
        found.confirm_imports(modules)
    return CheckResult(results=tuple(found.result(label, patterns) for label, found in findings))


def _each(sources: Iterable[Any]) -> list[Location]:
    found: list[Location] = []
    for source in sources:
        # A file object is an iterator too.
        several = isinstance(source, list | tuple | Set | Iterator) and not hasattr(source, "read")
        found += source if several else [source]
    if not found:
        raise ValueError("check needs at least one source")
    return found


class _Run:
    """The check of one source."""

    def __init__(self, loader: Loader, found: Findings, member: str | None, *, alone: bool) -> None:
        self._loader, self._found, self._member, self._alone = loader, found, member, alone
        self._member_seen = member is None

    def source(self, target: Span | Directory) -> None:
        found = self._found
        if isinstance(target, Directory):
            self._folder(target)
        else:
            name = self._loader.label.partition("?")[0]
            expected = signatures.names_a_checkpoint(name)
            found.add_file_name(os.path.basename(name))
            with closing(target.source):
                self._file(target, Part("", name, expected=expected, alone=self._alone))
        if not (self._member_seen or self._member in self._loader.members or found.faults):
            found.fail(f"no member {quote(self._member or '')}")
        nothing = not (found.opened or found.pickles)
        if self._alone and nothing and (self._loader.refusal or not found.faults):
            found.fail(self._loader.refusal or "not a checkpoint: it holds no weights or pickles")

    def _chosen(self, name: str) -> bool:
        if (member := self._member) is None:
            return True
        name, member = name.replace("\\", "/").removeprefix("./"), member.rstrip("/")
        chosen = name == member or name.startswith(f"{member}/") or fnmatchcase(name, member)
        self._member_seen |= chosen
        return chosen

    def _file(self, span: Span, part: Part) -> None:
        self._found.files += 1
        work = self._loader.begin(span.size)
        try:
            Examiner(self._loader, self._found, work, self._chosen).file(span, part)
            span.source.check_unchanged()
        except _FAILURES as error:
            if part.place or self._found.opened or isinstance(error, CorruptCheckpointError):
                self._found.add_problem(part.place, worded(error))
            else:
                self._found.fail(worded(error))

    def _folder(self, directory: Directory) -> None:
        folder = directory.folder
        seen: set[str] = set()
        listings = {} if directory.index_name else dict(self._walk(folder))
        for below, names in listings.items():
            for name in names:
                self._found.add_file_name(below + name)
            for name in filter(self._chosen, (below + name for name in names if name[-1] != "/")):
                seen.add(name)
                self._entry(directory, name)
        # An index may name files that no listing shows.
        for name in sorted(self._together(directory, listings) - seen):
            self._entry(directory, name)
        if not (folder.listable or directory.index_name or self._member in seen):
            self._found.add_problem(
                "",
                "its server gives no sure listing, so there may be other files; "
                "check a copy of the folder, or give the URL of each file",
            )

    def _together(self, directory: Directory, listings: Mapping[str, Sequence[str]]) -> set[str]:
        """Open each checkpoint that spans several files, and say which files that took."""
        loader, found = self._loader, self._found
        survey = loader.survey(directory.folder, listings)
        sets = [files for files in survey.sets() if all(map(self._chosen, files.paths()))]
        folder, quiet = Watched(directory.folder, survey.unrelated), bool(found.faults)
        for files in sets:
            parse = partial(files.parse, folder=folder)
            loader.together(parse, files.below, quiet=quiet, required=True)

        def as_loaded(context: Context) -> Table:
            contents = folders.examine(context, folder, directory.index_name)
            return contents.parse(loader.label, None, ())

        model = choose(listings.get("", ()), loader.variant)
        done = model and ("", model.files) in (files[:2] for files in sets)
        if self._member is None and not done:
            loader.together(as_loaded, "", quiet=bool(found.faults), required=False)
        return folder.names_opened

    def _walk(self, folder: Folder) -> Iterator[tuple[str, list[str]]]:
        pending = [""]
        while pending:
            below = pending.pop()
            try:
                names = folder.names(below)
            except OSError as error:
                if not below:
                    raise
                self._found.add_problem(below, worded(error))
                continue
            pending += [below + name for name in reversed(names) if name.endswith("/")]
            yield below, names

    def _entry(self, directory: Directory, name: str) -> None:
        if self._member is None and _leads_to_a_subfolder(directory, name):
            return
        if directory.path is not None and leads_out(directory.path, name):
            self._found.add_problem(name, "it is a link out of the folder; copy it with `cp -L`")
        try:
            source = _regular_file(directory, name)
        except _FAILURES as error:
            self._found.add_problem(name, worded(error))
            return
        with closing(source):
            self._file(
                whole(source), Part(name, name, expected=signatures.names_a_checkpoint(name))
            )


def _leads_to_a_subfolder(directory: Directory, name: str) -> bool:
    """Whether this is a link to a folder that is examined under its own name."""
    if directory.path is None or not os.path.isdir(path := os.path.join(directory.path, name)):
        return False
    return os.path.join(os.path.realpath(path), "").startswith(
        os.path.join(os.path.realpath(directory.path), "")
    )


def _regular_file(directory: Directory, name: str) -> Source:
    if directory.path is not None:
        mode = os.stat(os.path.join(directory.path, name)).st_mode
        if not stat.S_ISREG(mode):
            what = "a link to a folder" if stat.S_ISDIR(mode) else "not a regular file"
            raise UnsupportedError(f"it cannot be examined: it is {what}")
    return directory.folder.open(name)
