"""The arguments that stand for files and URLs in a row, and the folder and servers behind them."""

import multiprocessing
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import checkpoints
import results


class Workspace(ExitStack):
    """The folder of one run, and the servers that it has started.

    Attributes:
        shrink: By how many times the inputs are smaller than usual.
        seconds: For how long a row takes turns.
    """

    def __init__(self, folder, shrink, seconds):
        super().__init__()
        self.inputs = folder / f"inputs-{shrink}"
        self.outputs = folder / f"outputs-{os.getpid()}"
        self.shrink = shrink
        self.seconds = seconds
        self._servers = {}
        self.inputs.mkdir(parents=True, exist_ok=True)
        self.outputs.mkdir()
        self.callback(shutil.rmtree, self.outputs)

    def server(self, start):
        """Return what a context manager of `servers` gives, entering it on first use."""
        if start not in self._servers:
            self._servers[start] = self.enter_context(start(self.inputs))
        return self._servers[start]


class Argument:
    """An argument of a call whose value depends on the workspace."""

    def prepare(self, workspace):
        """Do what is needed once for all calls. It runs in the parent process."""

    def value(self, workspace):
        """Return what to pass. It runs in the call's process, and is not timed."""
        raise NotImplementedError


class File(Argument):
    """The path of an input such as `many.pt`, whose stem and suffix `checkpoints` explains."""

    def __init__(self, name):
        self.name = name

    def prepare(self, workspace):
        path = workspace.inputs / self.name
        if path.exists():
            return
        # A process that has used torch's threads cannot fork safely, so the parent never does.
        writer = multiprocessing.get_context("fork").Process(
            target=checkpoints.write, args=(path, workspace.shrink)
        )
        writer.start()
        writer.join()
        if writer.exitcode:
            raise OSError(f"could not write {path}")
        os.sync()

    def value(self, workspace):
        return str(workspace.inputs / self.name)


class Server(Argument):
    """What one of the functions in `servers` gives: a URL, or `storage_options`."""

    def __init__(self, start):
        self.start = start

    def prepare(self, workspace):
        workspace.server(self.start)

    def value(self, workspace):
        return workspace.server(self.start)


class Url(File):
    """An input's address on an HTTP server."""

    def __init__(self, start, name, ending=""):
        super().__init__(name)
        self.start = start
        self.ending = ending

    def prepare(self, workspace):
        super().prepare(workspace)
        workspace.server(self.start)

    def value(self, workspace):
        return f"{workspace.server(self.start)}/{self.name}{self.ending}"


class Output(Argument):
    """A path to write to, which is removed before each call."""

    def __init__(self, name):
        self.name = name

    def value(self, workspace):
        return str(workspace.outputs / self.name)

    def remove(self, workspace):
        path = Path(self.value(workspace))
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        sync(workspace.outputs)

    def read_back(self, workspace):
        return results.read_without_pthrs(self.value(workspace))


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)
