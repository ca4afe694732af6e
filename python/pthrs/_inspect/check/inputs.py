"""`check`: going through its sources, and through the files of those that are folders."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from fnmatch import fnmatchcase
from typing import Any

from ..._base.errors import CheckpointError, CorruptCheckpointError, quote
from ..._base.limits import Limits
from ..._base.progress import ProgressOption
from ..._catalogue import new_context
from ..._checkpoint import AnySource, catalogue_of, opened
from ..._formats.resolve import Resolved, resolve
from ..._io.folders import Folder
from ..._read.context import Context
from ..._read.options import OpenOptions, ReadOptions, read_options
from .. import flatten_sources
from ..results import CheckResult
from .checkpoints import CheckpointVerifier, Listings
from .contents import FileExaminer, Part
from .findings import Findings, cause_of
from .spans import Span

#: The errors that become findings.
_FAILURES = (CheckpointError, OSError, ImportError, MemoryError)


def check(
    *sources: AnySource | Iterable[AnySource],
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

    The other keywords are those of `load`.

    Args:
        *sources: As for `load`, or lists of those. An open `Checkpoint` stands for all of the
            source that it was opened from, or for its `member`.
        allow: Patterns for the unknown globals to accept. A dangerous one needs its full name.
            `"common"` stands for the data that NumPy and the usual trainers save.
        member: Confines the check to one file, subfolder or pattern.
        limits: Bounds on the work for each file, which all that is nested in it shares.
    """
    open_options = OpenOptions(
        member=member,
        variant=variant,
        limits=limits,
        backend=backend,
        storage_options=storage_options,
    )
    options = read_options(threads=threads, progress=progress)
    patterns = [allow] if isinstance(allow, str) else list(allow)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"allow must be names or patterns, not {patterns!r}")
    each_source = flatten_sources(sources, caller="check")

    all_findings = [
        _check_source(source, open_options, options, is_lone=len(each_source) == 1)
        for source in each_source
    ]
    modules = {module for findings in all_findings for module in findings.modules}
    for findings in all_findings:
        findings.confirm_imports(modules)
    return CheckResult(results=tuple(findings.result(patterns) for findings in all_findings))


def _check_source(
    source: Any, open_options: OpenOptions, options: ReadOptions, *, is_lone: bool
) -> Findings:
    resolved = None
    if catalogue_of(source) is not None:
        with opened(source, open_options) as catalogue:
            assert catalogue.opened is not None  # Only values in memory lack it.
            resolved = catalogue.opened.resolved
            context = new_context(source, catalogue.options)
            context.label = catalogue.label
    else:
        context = new_context(source, open_options)

    findings = Findings(context.label)
    with closing(context):
        try:
            if resolved is None:
                storage_options = open_options.storage_options
                resolved = resolve(context, source, storage_options, enter_archives=False)
            _SourceCheck(context, options, findings, is_lone=is_lone).run(resolved)
        except _FAILURES as error:
            findings.fail(cause_of(error).removeprefix(f"{context.label}: "))
    return findings


class _SourceCheck:
    """The check of one source. If it `is_lone`, it must hold a checkpoint or a pickle."""

    def __init__(
        self, context: Context, options: ReadOptions, findings: Findings, *, is_lone: bool
    ) -> None:
        self._findings = findings
        self._verifier = CheckpointVerifier(context, options, findings)
        self._is_lone = is_lone
        self._member = context.member
        self._member_found = False

    def run(self, resolved: Resolved) -> None:
        findings = self._findings
        verifier = self._verifier
        if resolved.file is None:
            self._check_folder(resolved)
        else:
            name = findings.source.partition("?")[0]  # without a URL's query
            findings.add_file_name(os.path.basename(name))
            span = Span(resolved.file.source, resolved.file.start, resolved.file.end)
            self._check_file(span, Part.of_file("", name)._replace(is_lone_source=self._is_lone))

        member = self._member
        member_found = member is None or self._member_found or member in verifier.members
        if not (member_found or findings.problem_count):
            findings.fail(f"no member {quote(str(member))}")
        if self._is_lone and not (findings.opened or findings.pickles):
            if verifier.refusal:
                findings.fail(verifier.refusal)
            elif not findings.problem_count:
                findings.fail("not a checkpoint: it holds no weights or pickles")

    def _is_chosen(self, name: str) -> bool:
        """Return whether `member` takes in a file of the source, and note it if so."""
        if self._member is None:
            return True
        name = name.replace("\\", "/").removeprefix("./")
        member = self._member.rstrip("/")
        chosen = name == member or name.startswith(f"{member}/") or fnmatchcase(name, member)
        self._member_found |= chosen
        return chosen

    def _check_file(self, span: Span, part: Part) -> None:
        findings = self._findings
        findings.files += 1
        self._verifier.start_file(span.size)
        examiner = FileExaminer(self._verifier, findings, self._verifier.budgets, self._is_chosen)
        try:
            examiner.examine(span, part)
            span.source.check_unchanged()
        except _FAILURES as error:
            if part.place or findings.opened or isinstance(error, CorruptCheckpointError):
                findings.add_problem(part.place, cause_of(error))
            else:
                findings.fail(cause_of(error))

    def _check_folder(self, resolved: Resolved) -> None:
        """Check every file of a folder or, if an index was named, those that the index names."""
        folder = resolved.root
        assert folder is not None
        listings = self._list(folder) if resolved.index is None else {}
        paths = [
            subfolder + name
            for subfolder, names in listings.items()
            for name in names
            if not name.endswith("/")
        ]
        for path in paths:
            self._findings.add_file_name(path)
        chosen = list(filter(self._is_chosen, paths))
        for path in chosen:
            self._check_entry(folder, path)

        self._verifier.verify_folder(resolved, listings, self._is_chosen)
        # An index may name files that no listing shows.
        for path in sorted(self._verifier.files_opened.difference(chosen)):
            self._check_entry(folder, path)
        if not (folder.listable or resolved.index or self._member in chosen):
            self._findings.add_problem(
                "",
                "its server gives no sure listing, so there may be other files; "
                "check a copy of the folder, or give the URL of each file",
            )

    def _list(self, folder: Folder) -> Listings:
        def on_error(subfolder: str, error: OSError) -> None:
            self._findings.add_problem(subfolder, cause_of(error))

        return dict(folder.walk(on_error=on_error))

    def _check_entry(self, folder: Folder, path: str) -> None:
        try:
            if folder.path is not None and not self._is_file_to_check(folder, path):
                return
            source = folder.open(path)
        except _FAILURES as error:
            self._findings.add_problem(path, cause_of(error))
            return
        with closing(source):
            self._check_file(Span.of_source(source), Part.of_file(path, path))

    def _is_file_to_check(self, folder: Folder, path: str) -> bool:
        """Return whether to open an entry of a local folder. Report links out and special files."""
        findings = self._findings
        entry = folder.entry(path)
        if entry.leads_out:
            findings.add_problem(path, "it is a link out of the folder; copy it with `cp -L`")
        if entry.kind == "special":
            findings.add_problem(path, "it cannot be examined: it is not a regular file")
        # Without a `member`, the folder that it leads to is examined under its own name.
        elif entry.kind == "folder link" and self._member is not None:
            findings.add_problem(path, "it cannot be examined: it is a link to a folder")
        return entry.kind not in ("special", "folder link")
