"""Running the command line, in this process or as a user would."""

import contextlib
import io
import json
import os
import struct
import subprocess
import sys
from typing import NamedTuple

import pytest

from pthrs._cli import main
from support import forge

COMMAND = (sys.executable, "-m", "pthrs")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))

    @property
    def words(self):
        """Each line of the output, with single spaces."""
        return [" ".join(line.split()) for line in self.out.splitlines()]

    def assert_error(self, *words):
        __tracebackhide__ = True
        assert (self.status, self.out) == (2, ""), self
        assert self.err.startswith("pthrs: error: "), self
        assert self.err.count("\n") == 1, self
        assert all(word in self.err for word in words), self


def run(*args, encoding="utf-8"):
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding, newline="\n") for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(arg) for arg in args])
    return Result(status, *(stream.detach().getvalue().decode(encoding) for stream in (out, err)))


def saved(path, value, **options):
    """Write a torch ZIP, and give its path."""
    path.write_bytes(forge.checkpoint(value, **options))
    return path


def saved_arrays(path, **arrays):
    return saved(path, {name: forge.tensor(array) for name, array in arrays.items()})


def with_prelude(code):
    """The command, run after some Python."""
    return (
        sys.executable,
        "-c",
        f"{code}\nimport runpy; runpy.run_module('pthrs', None, '__main__')",
    )


def on_terminal(*args, columns=80, command=COMMAND, **environment):
    """The exit status, and all that the command writes to a pseudo-terminal."""
    termios = pytest.importorskip("termios")
    import fcntl

    reader, writer = os.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    env = os.environ | {"TERM": "xterm", "NO_COLOR": "", "PYTHONUTF8": "1"} | environment
    written = b""
    with subprocess.Popen([*command, *args], stdout=writer, stderr=writer, env=env) as process:
        os.close(writer)
        # Linux reports the end of a terminal's output as an error.
        with contextlib.suppress(OSError):
            while data := os.read(reader, 1 << 16):
                written += data
    os.close(reader)
    return process.returncode, written.decode().replace("\r\n", "\n")
