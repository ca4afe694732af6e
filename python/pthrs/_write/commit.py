"""Putting staged files in place, so that an output appears whole or not at all.

Every file is first written into a hidden staging folder on the destination's file system. A commit
is then a list of renames. One rename is enough for a file or a new folder. Where it takes more, the
list is saved as a journal first, and one of the renames is the *switch*, which first shows new
weights to a loader. An interrupted commit is undone if it stopped before the switch, and finished
otherwise: at once after an error, and by the next writer after a kill.

No step shows a loader a mixture of old and new, because of the order of the renames:

- If only one set of weights changes, the switch replaces its entry file, so that the old weights or
  the new are whole at every step. New shards may need the old ones' names, so an interim index
  points to them where they are staged until they have those.
- Otherwise every entry file is taken away first and put in place last. In between, loaders find no
  model.
"""

import errno
import json
import os
import shutil
import stat
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import MappingProxyType
from typing import NamedTuple

from .files import TEMPORARY, LocalFile, sync_folder, write_bytes
from .locks import lock_folder, lock_staging, uninterrupted

_STAGING = f"{TEMPORARY}staging-"
# Within a staging folder: the output, the files that it displaces, and the journal.
_NEW, _OLD, _JOURNAL = "new", "old", "journal"


class Change(NamedTuple):
    """What a commit does to its folder. Paths are relative to that, with forward slashes.

    Attributes:
        added: The staged files, links and empty folders to put in place.
        removed: The files and folders that go. Those that an added file replaces are among them.
        entries: The files that a loader starts from: old and new, and those that stay. Of two that
            one loader would take, the one that it prefers comes later.
        shadowed: Those of the removed files that belong to weights which a loader passes over.
        predecessors: For added weights, a file of those that they replace, whose mode they take.
        weights_only: All that is added or removed belongs to one set of weights.
        interim_index: If the last file added is an index: gives its content for shards whose names
            have a given prefix.
    """

    added: Sequence[str]
    removed: Sequence[str] = ()
    entries: Sequence[str] = ()
    shadowed: Collection[str] = ()
    predecessors: Mapping[str, str] = MappingProxyType({})
    weights_only: bool = True
    interim_index: Callable[[str], bytes] | None = None


class _Rename(NamedTuple):
    """One step of a commit. One of its paths is in the staging folder.

    The stamps are those of the file that moves, and of the one that it is to replace, if any.
    """

    source: str
    target: str
    stamp: list[int] | None
    replaced_stamp: list[int] | None = None


class _Journal(NamedTuple):
    before_switch: list[_Rename]
    from_switch: list[_Rename]


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Be the only writer of a folder, having settled any commit that was killed there."""
    with lock_folder(folder):
        for name in os.listdir(folder):
            if name.startswith(_STAGING) and (journal := _read_journal(folder, name)):
                with uninterrupted():
                    _settle(folder, name, journal)
                    _discard(os.path.join(folder, name))
        yield


class Staging:
    """A hidden folder in which an output is built. Leaving the context removes what is left of it.

    Args:
        folder: The folder that the output's paths are relative to. It need not exist.
        file_name: The name of the output, if that is one file and not the folder.
        label: What to call `folder` in errors.
    """

    def __init__(self, folder: str, *, file_name: str | None, label: str, overwrite: bool) -> None:
        self._folder = folder
        self._file_name = file_name
        self._overwrite = overwrite
        self._label = label
        # A folder that exists may be a mount point, or the only place that can be written.
        self._parent = nearest_existing(folder)
        # It tells this destination from others that are staged in the same place.
        name = file_name or os.path.basename(folder)
        self._prefix = f"{_STAGING}{zlib.crc32(os.fsencode(name)):08x}-"
        self._stack = ExitStack()

    def __enter__(self) -> "Staging":
        _remove_abandoned(self._parent, self._prefix)
        with ExitStack() as stack:
            self._path = self._create(stack)
            self._require_renames()
            if self._file_name is None:
                os.mkdir(self.path(""))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _create(self, stack: ExitStack) -> str:
        while True:
            path = os.path.join(self._parent, self._prefix + os.urandom(8).hex())
            stack.callback(_discard, path)
            try:
                os.mkdir(path)
            except OSError as error:
                raise OSError(error.errno, error.strerror, self._label) from None
            stack.enter_context(lock_staging(path, wait=True))
            # Until it was locked, another call could take it for abandoned.
            if os.path.isdir(path):
                return path

    def _require_renames(self) -> None:
        """Find out before anything is written, since some mounts of object stores have none."""
        probe = os.path.join(self._path, "probe")
        os.close(os.open(probe, os.O_WRONLY | os.O_CREAT, 0o600))
        try:
            os.rename(probe, probe + "d")
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV):
                raise
            advice = (
                "this file system cannot rename files, so an output could not appear whole; "
                "write to the store's URL, or to another disk"
            )
            raise OSError(error.errno, advice, self._label) from None

    def path(self, relative: str) -> str:
        """Return where a file of the output is staged."""
        if self._file_name is not None:
            # It gets no folder of its own, since removing one can cost as much as a sync.
            return os.path.join(self._path, _NEW)
        return os.path.join(self._path, _NEW, relative)

    def file(self, relative: str, mode: int | None = None) -> LocalFile:
        """Return the place to write one file of the output."""
        path = self.path(relative)
        if "/" in relative:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        label = os.path.join(self._label, relative)
        return LocalFile(path, scratch=self._path, label=label, mode=mode)

    def add_folder(self, relative: str, mode: int | None) -> None:
        os.makedirs(self.path(relative), exist_ok=True)
        if mode is not None:
            with suppress(OSError):  # Some file systems have no modes.
                os.chmod(self.path(relative), mode | stat.S_IRWXU)

    def add_link(self, relative: str, target: str) -> None:
        os.makedirs(os.path.dirname(self.path(relative)), exist_ok=True)
        os.symlink(target, self.path(relative), target_is_directory=True)

    def discard(self, relative: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(relative))

    def commit(self, decide: Callable[[], Change]) -> None:
        """Put the staged files in place. `decide` is called while no other writer can commit."""
        if self._file_name is None:
            self._commit_folder(decide)
            return
        # One rename needs neither a lock nor a journal.
        decide()
        target = os.path.join(self._folder, self._file_name)
        self._keep_mode(self._file_name, like=target)
        if self._overwrite:
            os.replace(self.path(self._file_name), target)
        else:
            _rename_unless_taken(self.path(self._file_name), target)
        sync_folder(self._folder)

    def _commit_folder(self, decide: Callable[[], Change]) -> None:
        for folder, _, _ in os.walk(self.path("")):
            sync_folder(folder)
        if not os.path.lexists(self._folder) and self._become_the_folder():
            return
        with locked(self._folder), uninterrupted():
            name = os.path.basename(self._path)
            if self._parent != self._folder:  # Another writer has made the folder meanwhile.
                os.rename(self._path, os.path.join(self._folder, name))
                self._path = os.path.join(self._folder, name)
                self._stack.callback(_discard, self._path)
            journal = self._schedule(decide())
            try:
                _write_journal(self._path, journal)
                _carry_out(self._folder, journal.before_switch)
                _carry_out(self._folder, journal.from_switch)
                _remove_journal(self._path)
            except BaseException:
                # If this fails too, the journal stays for the next writer.
                with suppress(OSError):
                    _settle(self._folder, name, journal)
                raise

    def _become_the_folder(self) -> bool:
        """Rename the output to the destination. Return False if another writer was first."""
        os.makedirs(os.path.dirname(self._folder), exist_ok=True)
        try:
            os.rename(os.path.join(self._path, _NEW), self._folder)
        except OSError:
            if not os.path.isdir(self._folder):
                raise
            return False
        sync_folder(os.path.dirname(self._folder))
        return True

    def _keep_mode(self, relative: str, *, like: str) -> None:
        """Give a staged file the mode of one that it replaces, so that a private one stays so."""
        if os.path.isfile(like) and not os.path.islink(self.path(relative)):
            with suppress(OSError):  # Some file systems have no modes.
                os.chmod(self.path(relative), stat.S_IMODE(os.stat(like).st_mode))

    # The order of the renames

    def _schedule(self, change: Change) -> _Journal:
        os.mkdir(os.path.join(self._path, _OLD))
        for path in change.added:
            earlier = path if self._has(path) else change.predecessors.get(path, path)
            self._keep_mode(path, like=os.path.join(self._folder, earlier))
        going = {*change.removed, *change.added}
        old = [path for path in dict.fromkeys([*change.entries, *sorted(going)]) if self._has(path)]
        if change.weights_only and self._link_shards(change):
            return self._switch_weights(change, [path for path in old if path in going])
        return self._switch_folder(change, old)

    def _link_shards(self, change: Change) -> bool:
        """Give each staged shard the second name that an interim index needs, if links work."""
        try:
            for shard in change.added[:-1]:
                os.link(self.path(shard), self.path(shard + ".link"))
        except OSError:
            return False
        return True

    def _switch_weights(self, change: Change, old: list[str]) -> _Journal:
        """Return an order in which the old weights or the new are whole at every step."""
        *shards, entry = change.added
        # These go first, so that none comes out from behind the weights that load now.
        shadowed = dict.fromkeys(path for path in old if path in change.shadowed)
        before_switch = [self._take_away(path) for path in shadowed]

        first_entry = entry
        if change.interim_index:
            first_entry = entry + ".interim"
            shard_prefix = f"{os.path.basename(self._path)}/{_NEW}/"
            write_bytes(self.file(first_entry), change.interim_index(shard_prefix))
            self._keep_mode(first_entry, like=self.path(entry))
        switch = self._put_in(first_entry, entry)
        if entry not in shadowed:
            switch = switch._replace(replaced_stamp=_stamp(os.path.join(self._folder, entry)))

        from_switch = [switch]
        rest = [path for path in old if path not in shadowed and path != entry]
        from_switch += map(self._take_away, rest)
        from_switch += [self._put_in(shard + ".link", shard) for shard in shards]
        if change.interim_index:
            from_switch.append(self._put_in(entry, entry)._replace(replaced_stamp=switch.stamp))
        return _Journal(before_switch, from_switch)

    def _switch_folder(self, change: Change, old: list[str]) -> _Journal:
        """Return an order in which loaders find no model while the other files change."""
        taken_away = {path: self._take_away(path) for path in old}
        put_in = {path: self._put_in(path, path) for path in map(self._outermost, change.added)}
        going = {*change.removed, *change.added}
        entries = {}
        for entry in reversed(change.entries):
            if (outermost := self._outermost(entry)) in put_in:
                entries[outermost] = put_in[outermost]
            elif entry in taken_away and entry not in going and not _is_under(entry, going):
                source, target, stamp, _ = taken_away[entry]
                entries[entry] = _Rename(target, source, stamp)
        others = [rename for path, rename in put_in.items() if path not in entries]
        # A new entry comes first, since only a staged file shows whether the switch was made.
        from_switch = sorted(entries.items(), key=lambda item: item[0] not in put_in)
        return _Journal([*taken_away.values(), *others], [rename for _, rename in from_switch])

    def _has(self, relative: str) -> bool:
        return os.path.lexists(os.path.join(self._folder, relative))

    def _outermost(self, relative: str) -> str:
        """Return the outermost new folder that a path is in, or else the path itself."""
        steps = relative.split("/")
        folders = ("/".join(steps[:count]) for count in range(1, len(steps)))
        return next((folder for folder in folders if not self._has(folder)), relative)

    def _take_away(self, relative: str) -> _Rename:
        target = f"{os.path.basename(self._path)}/{_OLD}/{os.urandom(4).hex()}-"
        target += os.path.basename(relative)[-200:]
        return _Rename(relative, target, _stamp(os.path.join(self._folder, relative)))

    def _put_in(self, staged: str, relative: str) -> _Rename:
        source = f"{os.path.basename(self._path)}/{_NEW}/{staged}"
        return _Rename(source, relative, _stamp(self.path(staged)))


def _is_under(path: str, folders: set[str]) -> bool:
    steps = path.split("/")
    return any("/".join(steps[:count]) in folders for count in range(1, len(steps)))


def _stamp(path: str) -> list[int] | None:
    """Return what tells a file from one that is put in its place, or None if there is none."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [status.st_size, status.st_mtime_ns] if stat.S_ISREG(status.st_mode) else []


# Carrying out a journal, and settling one that was interrupted


def _carry_out(folder: str, renames: Sequence[_Rename]) -> None:
    """Make the renames, and sync them.

    So that a power cut leaves them in order too, the first, which is the switch or takes an entry
    away, is synced at once, and one that replaces a file waits for those before it.
    """
    unsynced: set[str] = set()
    for position, rename in enumerate(renames):
        source = os.path.join(folder, rename.source)
        target = os.path.join(folder, rename.target)
        if not (_is_inside(source, folder) and _is_inside(target, folder)):
            # A folder from a stranger may come with a journal.
            raise _changed_meanwhile(folder, rename)
        if _stamp(source) != rename.stamp or _stamp(target) != rename.replaced_stamp:
            raise _changed_meanwhile(folder, rename)
        if rename.replaced_stamp is not None:
            _sync_all(unsynced)
        os.replace(source, target)
        unsynced.add(os.path.dirname(target if _puts_in(rename) else source))
        if position == 0:
            _sync_all(unsynced)
    _sync_all(unsynced)


def _is_inside(path: str, folder: str) -> bool:
    parent, name = os.path.split(path)
    parent = os.path.join(os.path.realpath(parent), "")
    return name not in ("", ".", "..") and parent.startswith(os.path.join(folder, ""))


def _sync_all(folders: set[str]) -> None:
    while folders:
        sync_folder(folders.pop())


def _puts_in(rename: _Rename) -> bool:
    return rename.source.startswith(_STAGING)


def _is_done(folder: str, rename: _Rename) -> bool:
    """Tell by the path in the staging folder, which nothing else uses."""
    if _puts_in(rename):
        return not os.path.lexists(os.path.join(folder, rename.source))
    return os.path.lexists(os.path.join(folder, rename.target))


def _settle(folder: str, staging_name: str, journal: _Journal) -> None:
    """Finish an interrupted commit if it got as far as the switch, and otherwise undo it."""
    if journal.from_switch and _is_done(folder, journal.from_switch[0]):
        renames = [rename for rename in journal.from_switch if not _is_done(folder, rename)]
    else:
        done = [rename for rename in journal.before_switch if _is_done(folder, rename)]
        renames = [_Rename(rename.target, rename.source, rename.stamp) for rename in done[::-1]]
    _carry_out(folder, renames)
    _remove_journal(os.path.join(folder, staging_name))


def _changed_meanwhile(folder: str, rename: _Rename) -> OSError:
    staged = rename.source if _puts_in(rename) else rename.target
    visible = rename.target if _puts_in(rename) else rename.source
    advice = (
        f"it has changed since a write to its folder was interrupted. That write's old and new "
        f"files are in {staged.partition('/')[0]}; take what you need, and remove that folder"
    )
    return OSError(errno.EBUSY, advice, os.path.join(folder, visible))


def _write_journal(staging: str, journal: _Journal) -> None:
    path = os.path.join(staging, _JOURNAL)
    write_bytes(LocalFile(path, scratch=staging, label=path), json.dumps(journal).encode())
    sync_folder(staging)


def _remove_journal(staging: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(staging, _JOURNAL))
    # The files that it speaks of are about to go.
    sync_folder(staging)


def _read_journal(folder: str, staging_name: str) -> _Journal | None:
    path = os.path.join(folder, staging_name, _JOURNAL)
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            before_switch, from_switch = json.load(file)
        journal = _Journal(
            [_Rename(*fields) for fields in before_switch],
            [_Rename(*fields) for fields in from_switch],
        )
        for rename in (*journal.before_switch, *journal.from_switch):
            if not (isinstance(rename.source, str) and isinstance(rename.target, str)):
                raise TypeError
    except (ValueError, TypeError, RecursionError):
        advice = "it is not the journal of an interrupted write; remove its folder"
        raise OSError(errno.EINVAL, advice, path) from None
    return journal


# Making and removing staging folders


def nearest_existing(path: str) -> str:
    while not os.path.lexists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def _remove_abandoned(parent: str, prefix: str) -> None:
    """Remove what killed processes staged for the same destination."""
    with suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(prefix):
                path = os.path.join(parent, name)
                with lock_staging(path, wait=False) as abandoned:
                    if abandoned:
                        _discard(path)


def _discard(staging: str) -> None:
    """Remove a staging folder, unless it has a journal, and so perhaps the only copy of a file."""
    if os.path.lexists(os.path.join(staging, _JOURNAL)):
        return
    with uninterrupted():
        # Renamed first, so that a task still running somewhere can add nothing more to it.
        with suppress(OSError):
            os.rename(staging, staging + "-done")
            staging += "-done"
        shutil.rmtree(staging, ignore_errors=True)


def _rename_unless_taken(source: str, target: str) -> None:
    """Making a link fails if the name is taken, which renaming does not."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:
        os.rename(source, target)
