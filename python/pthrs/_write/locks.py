"""Keeping a commit safe from other writers, and from signals."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from .files import TEMPORARY

if sys.platform != "win32":
    import fcntl

_LOCK_FILE = f"{TEMPORARY}lock"
_BUSY_FOLDER = f"{TEMPORARY}busy"


@contextmanager
def lock_staging(path: str, *, wait: bool) -> Iterator[bool]:
    """Try to lock a staging folder, and give whether that worked.

    The lock ends with its process, so a staging folder that can be locked has been abandoned.
    """
    with ExitStack() as stack:
        is_locked = False
        if sys.platform != "win32":
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_locked = True
        yield is_locked


@contextmanager
def lock_folder(folder: str) -> Iterator[None]:
    """Wait until no other writer is changing a folder. Where there are no locks, refuse instead."""
    with ExitStack() as stack:
        if not _lock_file(os.path.join(folder, _LOCK_FILE), stack):
            busy = os.path.join(folder, _BUSY_FOLDER)
            try:
                os.mkdir(busy)
            except FileExistsError:
                advice = (
                    f"another process is replacing its weights; if none is, remove {_BUSY_FOLDER}"
                )
                raise OSError(errno.EBUSY, advice, folder) from None
            stack.callback(os.rmdir, busy)
        yield


def _lock_file(path: str, stack: ExitStack) -> bool:
    """Wait for a lock, which `stack` releases. Return False if the file system has no locks.

    It is a file's, since NFS shares no lock on a folder between machines.
    """
    if sys.platform == "win32":
        return False
    while True:
        with ExitStack() as attempt:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            attempt.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError:
                _remove(path)
                return False
            # Closing is not enough, if the process forks meanwhile.
            attempt.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            # Each holder removes the file, so the lock is good only while the file has its name.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    attempt.callback(_remove, path)
                    stack.push(attempt.pop_all())
                    return True


def _remove(path: str) -> None:
    # One that stays does no harm: the next writer locks it, and removes it.
    with suppress(OSError):
        os.unlink(path)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, and a program's own handler of SIGTERM, until the block has ended."""
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    arrived: dict[int, FrameType | None] = {}

    def put_off(number: int, frame: FrameType | None) -> None:
        arrived[number] = frame

    try:
        # Handlers run on no other thread.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.getsignal(number)
                if callable(handler):
                    handlers[number] = handler
                    signal.signal(number, put_off)
        yield
    finally:
        for caught, handler in reversed(handlers.items()):
            signal.signal(caught, handler)
        for caught, frame in arrived.items():
            handlers[caught](caught, frame)
