"""Real values of every kind that checkpoints hold, each with what `plain=True` must make of it."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import types
import uuid

import ml_dtypes
import numpy as np


class Mode(enum.Enum):
    FAST = 1
    PAIR = (1, 2)
    NOTHING = None


class Stage(enum.StrEnum):
    FIT = "fit"


class Flags(enum.IntFlag):
    A = 1
    B = 2


@dataclasses.dataclass
class Settings:
    rate: object
    mode: object


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object
    y: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    y: object


Pair = collections.namedtuple("Pair", "first second")


class AttributeDict(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Labelled(dict):
    """A mapping with attributes of its own."""

    def __init__(self, entries=(), **attributes):
        super().__init__(entries)
        vars(self).update(attributes)


class Steps(list):
    pass


class Version(str):
    __slots__ = ()


class Outer:
    class Inner(enum.Enum):
        DEEP = "deep"


class Reduced:
    """Saved as a call with arguments, and then a state that is no dict."""

    def __init__(self, *args, state=None):
        self.args, self.state = args, state

    def __reduce__(self):
        return Reduced, self.args, self.state

    def __setstate__(self, state):
        self.state = state


def _set_secret(target, secret):
    vars(target).update(secret)


class SetByFunction:
    def __init__(self, secret=None):
        self.secret = secret

    def __reduce__(self):
        return SetByFunction, (), {"secret": self.secret}, None, None, _set_secret


_EAST = datetime.timezone(datetime.timedelta(hours=2))


def unchanged():
    """What `weights_only` accepts as it is."""
    scalars = [None, True, 0, -(2**2039), 2**2039 - 1, 0.5, 1j, "", "é\ud800", b"", b"\0\xff"]
    return [*scalars, bytearray(), bytearray(b"a"), (), (1, [2]), {1, "a", (2, b"b")}, {(1, 2): 3}]


def changed():
    """Each value, its plain form, and a word that the warning must have."""
    return [
        (argparse.Namespace(rate=0.1, tags=["a"]), {"rate": 0.1, "tags": ["a"]}, "Namespace"),
        (argparse.Namespace(), {}, "Namespace"),
        (types.SimpleNamespace(a=1), {"a": 1}, "SimpleNamespace"),
        (Settings(0.1, Mode.FAST), {"rate": 0.1, "mode": 1}, "Settings"),
        (Slotted(1, 2), {"x": 1, "y": 2}, "Slotted"),
        (Frozen(1, 2), [1, 2], "Frozen"),
        (Pair(1, Stage.FIT), (1, "fit"), "Pair"),
        (AttributeDict(a=1, b=AttributeDict(c=2)), {"a": 1, "b": {"c": 2}}, "AttributeDict"),
        (Labelled({"a": 1}, a=1, b=2), {"a": 1, "b": 2}, "Labelled"),
        (Labelled({"a": 1}, a=2), {"a": 1, "a#2": 2}, "#2"),
        (Labelled({"a": 1}, __frozen__=True), {"a": 1}, "left out the attribute '__frozen__'"),
        (Steps([1, 2]), [1, 2], "Steps"),
        (Version("2.1"), "2.1", "Version"),
        (Reduced(1, 2), {0: 1, 1: 2}, "Reduced"),
        (Reduced(1, state=(2, 3)), {0: 1, "state": (2, 3)}, "Reduced"),
        (Reduced(state=0.5), {"state": 0.5}, "Reduced"),
        (Reduced(state={1: 2}), {1: 2}, "Reduced"),
        (SetByFunction(7), {"secret": 7}, "SetByFunction"),
        (Mode.PAIR, (1, 2), "Mode"),
        (Mode.NOTHING, None, "Mode"),
        (Flags.A | Flags.B, 3, "Flags"),
        (Outer.Inner.DEEP, "deep", "Outer.Inner"),
        (Outer.Inner, "support.kinds.Outer.Inner", "Outer.Inner"),
        (int, "builtins.int", "builtins.int"),
        (collections.OrderedDict, "collections.OrderedDict", "OrderedDict"),
        (pathlib.PurePosixPath("/data/a b"), "/data/a b", "Path"),
        (pathlib.PureWindowsPath("C:/data/a"), "C:\\data\\a", "WindowsPath"),
        (collections.defaultdict(list, a=[1]), {"a": [1]}, "defaultdict"),
        (collections.deque([1, 2], 5), [1, 2], "deque"),
        (frozenset([1]), {1}, "frozenset"),
        (range(1, 10**12, 3), {"start": 1, "stop": 10**12, "step": 3}, "builtins.range"),
        (slice(None, Mode.FAST), {"start": None, "stop": 1, "step": None}, "slice"),
        (2**2039, "0x8" + "0" * 509, "255 bytes"),
        (decimal.Decimal("1.50"), "1.50", "Decimal"),
        (fractions.Fraction(1, 3), {0: 1, 1: 3}, "Fraction"),
        (uuid.UUID(int=5), {"int": 5}, "UUID"),
        (datetime.date(2020, 12, 31), "2020-12-31", "datetime.date"),
        (datetime.time(1, 2, 3, 4, fold=1), "01:02:03.000004", "datetime.time"),
        (datetime.datetime(2020, 1, 2, 3, fold=1), "2020-01-02T03:00:00", "datetime.datetime"),
        (datetime.datetime(2020, 1, 2, tzinfo=_EAST), "2020-01-02T00:00:00+02:00", "datetime"),
        (datetime.timedelta(1, 2, 500_000), 86402.5, "timedelta"),
        (datetime.timedelta.max, {0: 999_999_999, 1: 86399, 2: 999_999}, "timedelta"),
        (np.float32(0.5), 0.5, "numpy"),
        (np.float64(0.1), 0.1, "numpy"),
        (np.uint64(2**64 - 1), 2**64 - 1, "numpy"),
        (np.bool_(False), False, "numpy"),
        (np.complex64(1 + 2j), 1 + 2j, "numpy"),
        (np.str_("é"), "é", "numpy"),
        (np.str_(""), "", "numpy"),
        (np.bytes_(b"a"), b"a", "numpy"),
        (np.datetime64("2020-01-02"), "2020-01-02", "numpy"),
        (np.timedelta64(3, "s"), "3 seconds", "numpy"),
        (ml_dtypes.bfloat16(-1.5), -1.5, "numpy"),
        (np.dtype("float32"), "float32", "numpy.dtype"),
        (np.array([[Mode.FAST], [None]]), [[1], [None]], "ndarray"),
        (np.array(["2020", "NaT"], "M8[Y]"), ["2020", "NaT"], "ndarray"),
        ({Stage.FIT: 1, np.int64(2): 3}, {"fit": 1, 2: 3}, "Stage"),
        ({Mode.FAST: "a", 1.0: "b", "1#2": "c"}, {"1#3": "a", 1.0: "b", "1#2": "c"}, "#2"),
        ({(Mode.FAST, 2): "a", (True, 2): "b"}, {"0#2": "a", (True, 2): "b"}, "#2"),
        ({frozenset([1]): 2}, {(1,): 2}, "frozenset as a key"),
        ({Frozen(1, 2): 3, "a": 4}, [[[1, 2], 3], ["a", 4]], "[key, value]"),
        ({Stage.FIT}, {"fit"}, "Stage"),
        ({Frozen(1, 2)}, [[1, 2]], "set of objects"),
        ({Mode.FAST, 1}, [1, 1], "set of objects"),
    ]
