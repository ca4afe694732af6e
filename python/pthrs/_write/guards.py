"""Keeping a write safe from other processes, and from interruption."""

import errno
import os
import shutil
import signal
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

if sys.platform != "win32":
    import fcntl

_LOCK, _BUSY = ".pthrs-lock", ".pthrs-busy"


@contextmanager
def staging(parent: str, name: str, given: str) -> Iterator[str]:
    """A new hidden folder, locked for as long as this process lives, and removed afterwards."""
    prefix = f".pthrs-staging-{zlib.crc32(os.fsencode(name)):08x}-"
    _sweep(parent, prefix)
    with ExitStack() as stack:
        while True:
            path = os.path.join(parent, prefix + os.urandom(8).hex())
            stack.callback(_discard, path)
            try:
                os.mkdir(path)
            except OSError as error:
                raise OSError(error.errno, error.strerror, given) from None
            stack.enter_context(_locked(path, wait=True))
            # Until it was locked, another call's sweep could take it for abandoned.
            if os.path.isdir(path):
                break
        yield path


def _discard(path: str) -> None:
    with uninterrupted():
        # Renamed first, so that a task still running somewhere can add nothing more to it.
        with suppress(OSError):
            os.rename(path, path + "-done")
            path += "-done"
        shutil.rmtree(path, ignore_errors=True)


def _sweep(parent: str, prefix: str) -> None:
    """Remove what a killed process staged for the same destination."""
    with suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(prefix):
                with _locked(path := os.path.join(parent, name), wait=False) as abandoned:
                    if abandoned:
                        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _locked(folder: str, *, wait: bool) -> Iterator[bool]:
    """Try to lock a folder, and say whether that worked."""
    with ExitStack() as stack:
        held = False
        if sys.platform != "win32":
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held = True
        yield held


@contextmanager
def exclusive(folder: str) -> Iterator[None]:
    """Be the only one to change a folder's weights: by waiting, or without locks by refusing."""
    with ExitStack() as stack:
        if not _lock_file(os.path.join(folder, _LOCK), stack):
            try:
                os.mkdir(busy := os.path.join(folder, _BUSY))
            except FileExistsError:
                advice = f"another process is replacing its weights; if none is, remove {_BUSY}"
                raise OSError(errno.EBUSY, advice, folder) from None
            stack.callback(os.rmdir, busy)
        yield


def _lock_file(path: str, stack: ExitStack) -> bool:
    """Wait for a lock, if there are any. It is a file's, since NFS shares no lock on a folder."""
    if sys.platform == "win32":
        return False
    while True:
        with ExitStack() as attempt:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            attempt.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError:
                remove(path)
                return False
            # Closing is not enough, if the process forks meanwhile.
            attempt.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            # Each holder removes the file, so the lock is good only while it has its name.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    attempt.callback(remove, path)
                    stack.push(attempt.pop_all())
                    return True


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, and a program's own handler of SIGTERM, until the block has ended."""
    handlers: dict[int, Callable[[int, Any], object]] = {}
    arrived: dict[int, Any] = {}
    try:
        # Handlers run on no other thread.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, arrived.__setitem__)
        yield
    finally:
        for each, handler in reversed(handlers.items()):
            signal.signal(each, handler)
        for each, frame in arrived.items():
            handlers[each](each, frame)
