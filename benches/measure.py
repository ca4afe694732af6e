"""Calls, and the three kinds of row that measure them: a race, a tenfold step and a peak.

Each call runs in a forked process of its own, so that none inherits memory that another has
touched. The parent has imported the libraries and done nothing else with them.
"""

import ctypes
import gc
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import results
from inputs import Argument, Output

MIB = 1 << 20
FORK = multiprocessing.get_context("fork")
# A quick call is repeated for this long in each turn.
TURN_SECONDS = 0.02
LEAST_ROUNDS = 3
MOST_GROWTH = 12


class Call(Argument):
    """A function with its arguments. As an argument of another call, it is made once, untimed."""

    def __init__(self, function, *arguments, **keywords):
        self.function = function
        self.arguments = arguments
        self.keywords = keywords

    def prepare(self, workspace):
        for argument in (*self.arguments, *self.keywords.values()):
            if isinstance(argument, Argument):
                argument.prepare(workspace)

    def bind(self, workspace):
        """Return a function of no arguments that makes the call."""

        def resolve(argument):
            return argument.value(workspace) if isinstance(argument, Argument) else argument

        arguments = [resolve(argument) for argument in self.arguments]
        keywords = {name: resolve(argument) for name, argument in self.keywords.items()}
        return lambda: self.function(*arguments, **keywords)

    def value(self, workspace):
        return self.bind(workspace)()

    def output(self):
        """Return the argument that the call writes to, if there is one."""
        return next((each for each in self.arguments if isinstance(each, Output)), None)


class Failure(Exception):
    """A call raised, or gave other values than its peer."""


class FirstRun(NamedTuple):
    #: The rise in peak resident size, in bytes.
    peak: int
    #: The size of the tensors returned.
    nbytes: int
    fingerprint: int | None


def resident(field):
    """Return a size in bytes from Linux's account of this process."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) << 10


class Runner:
    """Makes one call again and again, inside a contender's process."""

    def __init__(self, call, workspace, before):
        self.workspace = workspace
        self.output = call.output()
        self.before = before.bind(workspace) if before else None
        self.run = call.bind(workspace)

    def reset(self):
        if self.output:
            self.output.remove(self.workspace)
        if self.before:
            self.before()

    def first_run(self, with_fingerprint):
        self.reset()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        start = resident("VmRSS")
        result = self.run()
        peak = resident("VmHWM") - start
        nbytes = results.nbytes(result)
        if not with_fingerprint:
            return FirstRun(peak, nbytes, None)
        if self.output:
            result = self.output.read_back(self.workspace)
        return FirstRun(peak, nbytes, results.fingerprint(result))

    def turn(self):
        """Return the median seconds of one or more calls. Freeing a result is not timed."""
        gc.collect()
        # A program that loads once finds no touched memory in its allocator, so no turn may.
        ctypes.CDLL(None).malloc_trim(0)
        times = []
        while sum(times) < TURN_SECONDS:
            self.reset()
            start = time.perf_counter()
            result = self.run()
            times.append(time.perf_counter() - start)
            del result
        return statistics.median(times)


def serve(pipe, call, workspace, before):
    """Answer a `Contender` until it ends this process."""
    try:
        runner = Runner(call, workspace, before)
        pipe.send(None)
        while True:
            method, arguments = pipe.recv()
            pipe.send(method(runner, *arguments))
    except Exception as error:
        pipe.send(Failure(f"{type(error).__name__}: {error}"))


class Contender:
    """A call's process. It is stopped between its turns, since torch's idle threads spin."""

    def __init__(self, call, workspace, before=None):
        call.prepare(workspace)
        self.pipe, child_pipe = FORK.Pipe()
        self.process = FORK.Process(target=serve, args=(child_pipe, call, workspace, before))
        self.process.start()
        child_pipe.close()

    def __enter__(self):
        self._receive()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()

    def ask(self, method, *arguments):
        """Return what a method of `Runner` returns in the process."""
        os.kill(self.process.pid, signal.SIGCONT)
        self.pipe.send((method, arguments))
        return self._receive()

    def _receive(self):
        try:
            answer = self.pipe.recv()
        except EOFError:
            raise Failure("the process died") from None
        if isinstance(answer, Failure):
            raise answer
        os.kill(self.process.pid, signal.SIGSTOP)
        return answer


class Timing(NamedTuple):
    first_run: FirstRun
    #: One for each round.
    seconds: list[float]


def take_turns(calls, workspace, *, compare=False, before=None):
    """Return each call's `Timing`. They take turns, so that a slow spell falls on them all."""
    with ExitStack() as stack:
        contenders = [stack.enter_context(Contender(call, workspace, before)) for call in calls]
        timings = [Timing(each.ask(Runner.first_run, compare), []) for each in contenders]
        if len({timing.first_run.fingerprint for timing in timings}) > 1:
            raise Failure("the values differ from the peer's")
        deadline = time.perf_counter() + workspace.seconds
        while len(timings[0].seconds) < LEAST_ROUNDS or time.perf_counter() < deadline:
            for contender, timing in zip(contenders, timings, strict=True):
                timing.seconds.append(contender.ask(Runner.turn))
    return timings


def median_ratio(numerator, denominator):
    rounds = zip(numerator.seconds, denominator.seconds, strict=True)
    return statistics.median(above / below for above, below in rounds)


class Peer(NamedTuple):
    """What pthrs is set beside."""

    label: str
    call: Call


@dataclass
class Race:
    """pthrs beside a peer."""

    title: str
    call: Call
    peer: Peer
    #: How many times as fast pthrs should be. `None` is for a peer that does less.
    target: float | None = 1
    #: Whether both give, or write, the same values.
    compare: bool = True
    #: Made before each timed call of either.
    before: Call | None = None
    #: Whether the chart has this row.
    charted: bool = False

    def measure(self, workspace):
        calls = [self.call, self.peer.call]
        ours, theirs = take_turns(calls, workspace, compare=self.compare, before=self.before)
        ratio = median_ratio(theirs, ours)
        return {
            "ms": statistics.median(ours.seconds) * 1e3,
            "peer": self.peer.label,
            "peer_ms": statistics.median(theirs.seconds) * 1e3,
            "ratio": ratio,
            "target": self.target,
            "mib": ours.first_run.peak / MIB,
            "peer_mib": theirs.first_run.peak / MIB,
            "margin": ratio / self.target if self.target else None,
        }


@dataclass
class Tenfold:
    """One call on an input, and on one ten times as large."""

    title: str
    call_with: Callable[[Argument], Call]
    smaller: Argument
    larger: Argument

    def measure(self, workspace):
        calls = [self.call_with(self.smaller), self.call_with(self.larger)]
        smaller, larger = take_turns(calls, workspace)
        time_growth = median_ratio(larger, smaller)
        memory_growth = larger.first_run.peak / max(smaller.first_run.peak, MIB)
        return {
            "ms": statistics.median(larger.seconds) * 1e3,
            "time_growth": time_growth,
            "memory_growth": memory_growth,
            "mib": larger.first_run.peak / MIB,
            "margin": MOST_GROWTH / max(time_growth, memory_growth),
        }


@dataclass
class Peak:
    """The memory that a call takes beyond the tensors that it returns."""

    title: str
    call: Call
    #: In MiB, or as the call of a peer whose whole peak is the limit.
    limit: float | Call

    def measure(self, workspace):
        run = self._run(self.call, workspace)
        mib = max(run.peak - run.nbytes, 0) / MIB
        limit = self.limit
        if isinstance(limit, Call):
            limit = self._run(limit, workspace).peak / MIB
        return {"mib": mib, "limit": limit, "margin": limit / max(mib, 1)}

    @staticmethod
    def _run(call, workspace):
        with Contender(call, workspace) as contender:
            return contender.ask(Runner.first_run, False)
