"""`progress`: a rising count on the caller's thread, and a bar only on a terminal."""

import io
import sys
import threading

import numpy as np
import pytest

import pthrs
from support import fixtures, serving

WEIGHTS = serving.weights(8, (512, 512))
SIZE = sum(array.nbytes for array in WEIGHTS.values())
DATA = serving.saved(WEIGHTS)

CALLS = {
    "load": (lambda c, **k: c.load(**k), SIZE),
    "narrowed": (lambda c, **k: c.load(dtype="bfloat16", **k), SIZE // 2),
    "mapped": (lambda c, **k: c.load(mmap=True, **k), SIZE),
    "slice": (lambda c, **k: c.read("w0", index=np.s_[:256], **k), SIZE // 16),
    "nothing": (lambda c, **k: c.load(names=[], **k), 0),
    "stream": (lambda c, **k: list(c.stream(**k)), SIZE),
    "object": (lambda c, **k: pthrs.load_object(DATA, **k), SIZE),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("call", CALLS)
def test_the_count_rises_from_nothing_to_the_total(backend, call, threads):
    (read, size), reports = CALLS[call], []

    def note(done, total):
        assert (total, threading.current_thread()) == (size, threading.main_thread())
        reports.append(done)

    with pthrs.open(DATA) as checkpoint:
        read(checkpoint, threads=threads, progress=note)
    assert (reports[0], reports[-1]) == (0, size)
    assert reports == sorted(set(reports))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_callback_that_raises_ends_the_call(backend, threads):
    def cancel(done, total):
        if done:
            raise TimeoutError

    with pthrs.open(DATA) as checkpoint:
        with pytest.raises(TimeoutError):
            checkpoint.load(progress=cancel, threads=threads, errors="skip")
        fixtures.assert_same(checkpoint.load(), WEIGHTS)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("rich", [True, False])
def test_a_bar_is_drawn_on_a_terminal(backend, monkeypatch, rich):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    if not rich:
        monkeypatch.setitem(sys.modules, "rich.progress", None)
    pthrs.load(DATA, progress=True)
    assert "Loading" in sys.stderr.getvalue()
    assert ("MB" if rich else "100%") in sys.stderr.getvalue()


def test_no_bar_goes_into_a_log(backend, capfd):
    pthrs.load(DATA, progress=True)
    assert capfd.readouterr() == ("", "")
