"""The globals that `check` lists are those that Python's own unpicklers meet.

These pickles name only modules that do not exist, and the unpicklers here import nothing.
"""

import codecs
import contextlib
import io
import itertools
import pickle
import sys
import warnings

import pytest

from pthrs import Limits
from pthrs._inspect.check.opcodes import decode_text
from pthrs._inspect.check.pickles import PickleScan
from pthrs._inspect.check.spans import Budgets, Span
from pthrs._inspect.check.verdicts import accepts, verdict
from support.uploads import frame, text


class Inert:
    def __init__(self, *args, **keywords):
        pass

    def __setstate__(self, state):
        pass


def met_by_python(data):
    met = set()

    def find_class(self, module, name):
        met.add(f"{module}.{name}")
        return type("Fresh", (Inert,), {})

    for base in (pickle.Unpickler, pickle._Unpickler):
        with contextlib.suppress(Exception):
            type("Noting", (base,), {"find_class": find_class})(io.BytesIO(data)).load()
    return met


def scanned(data):
    scan = PickleScan(Span.of_bytes(data), Budgets(Limits(), len(data)))
    scan.run()
    return scan


ACCEPTED = [
    *(b"I0x1f\n", b"I 1 \n", b"I1_0\n", b"I1\0?\n", b"I\0\n", b"I017\n", b"L0b1L\n", b"L+1\n"),
    *(b"F1_0\n", b"F inf \n", b"F-NaN\n", b"F" + b"0" * 9000 + b"\n", b"S'a'b'\n", b"V\\u0041\n"),
    *(b"Np+1\ng 1\n", b"Np1_0\nh\x0a", b"Np1\0?\ng1\n", b"N(e", b"N(u", b"]K\0aK\0K\0s", b"NNb"),
    *(b"(0", b"(N1", b"N2", b"\x80\x00", frame(0), frame(1) + b"N", b"C\x01a\x98", b"(\x91"),
    *(b"cx\ny\n)R}b", b"cx\ny\n)}\x92", b"(cx\ny\no", b"(ix\ny\n", b"V" + b"a" * 9000 + b"\n"),
]
ACCEPTED += [b"L1 L\n", b"Np" + b"9" * 20 + b"\ng" + b"9" * 20 + b"\n"]
#: Python's unpicklers refuse these, but another may not.
MALFORMED = [
    b"Ione\n",
    b"Fx\n",
    b"Sa\n",
    b"Np-1\n",
    b"Npa\nga\n",
    b"P\xff\n",
    b"c\na\n",
    b"c\0\na\n",
]
REFUSED = [
    *(b"\xff", b"0", b"1", b"t", b"(2", b"h\x00", b"N)R", b"N(a", b"Npa\ngb\n"),
    *(b"NN\x93", b"N\x86", b"B\xff\xff\xff\x00", b"N."),
]


@pytest.mark.parametrize("middle", [*ACCEPTED, *REFUSED], ids=lambda data: repr(data[:12]))
def test_oddities(middle):
    data = b"(cone\na\n1" + middle + b"ctwo\nb\n."
    wanted = met_by_python(data)
    # Later releases may refuse other bases than ten, but a scan has to allow for any reader.
    if sys.version_info >= (3, 12) and middle in (b"I0x1f\n", b"L0b1L\n"):
        wanted.add("two.b")
    assert ("two.b" in wanted) == (middle in ACCEPTED)
    assert set(scanned(data).globals) == wanted


@pytest.mark.parametrize("middle", MALFORMED, ids=repr)
def test_a_malformed_argument_is_noted_and_hides_nothing(middle):
    scan = scanned(middle + b"ctwo\nb\n.")
    assert (list(scan.globals), bool(scan.damage)) == (["two.b"], True)


@pytest.mark.parametrize("opcode", [b"I", b"L", b"F", b"S", b"V", b"Np", b"Np1\ng"])
def test_no_argument_that_python_takes_hides_a_global(opcode):
    pieces = [b"", b"1", b" ", b"L", b"\0", b"_", b"-", b"'", b"\\", b"x", b"\x1c"]
    taken = 0
    for argument in map(b"".join, itertools.product(pieces, repeat=3)):
        data = opcode + argument + b"\nctwo\nb\n."
        with warnings.catch_warnings(action="ignore"):
            wanted = met_by_python(data)
        taken += bool(wanted)
        assert wanted <= set(scanned(data).globals), data
    assert taken


def test_every_truncation():
    body = b"cone\na\n)R" + text(b"two") + b"\x94" + text(b"b") + b"\x93h\x00Vc\n\x93(ithree\nd\n."
    data = b"\x80\x04" + frame(len(body)) + body
    assert len(met_by_python(data)) == 4
    for length in range(len(data)):
        scan, wanted = scanned(data[:length]), met_by_python(data[:length])
        assert {name for name in scan.globals if name[-1] != "."} == {
            name for name in wanted if name[-1] != "."
        }
        assert scan.damage


def test_a_frame_that_hides_a_global_is_noticed():
    hidden = b"cone\na\n"
    data = b"\x80\x04" + frame(2) + b"B" + bytes([len(hidden) + 1, 0, 0, 0, 0]) + hidden + b"."
    if sys.version_info < (3, 12):  # later releases may refuse it
        assert pickle.loads(data) == b"\0" + hidden
    assert scanned(data).opcodes.misframed


@pytest.mark.parametrize("protocol", range(6))
def test_what_python_writes_is_sound(protocol):
    value = [{"a": 1.5, 2: b"\n" * 70_000}, {3}, "é" * 70_000, [1 << 70, None] * 20_000, Inert()]
    scan = scanned(data := pickle.dumps(value, protocol))
    assert (scan.end, scan.damage, scan.opcodes.misframed) == (len(data), None, False)
    assert f"{__name__}.Inert" in scan.globals


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("allowed", "torch._utils._rebuild_tensor_v2 __builtin__.set collections.OrderedDict"),
        ("unknown", "argparse.Namespace numpy.dtype pathlib.PosixPath __main__.Net builtins.int"),
        ("unknown", "__torch__.Net osprey.Net torch.nn.modules.linear.Linear copyreg.__newobj__"),
        ("dangerous", "posix.system os.path.exists builtins.getattr _io.open http.client.Any"),
        ("dangerous", "torch.hub.load torch.storage._load_from_bytes pathlib.Path.write_text"),
        ("dangerous", "any.module.os.getcwd any.function.__globals__ any.module.system"),
    ],
)
def test_verdicts(kind, names):
    assert {name: verdict(name) for name in names.split()} == dict.fromkeys(names.split(), kind)


def test_a_pattern_accepts_nothing_dangerous():
    assert accepts("torch.nn.Linear", ["torch.*"])
    assert not accepts("torch.nn.Linear", ["torch", "Torch.*"])
    assert not accepts("torch.hub.load", ["torch.*", "*"])
    assert accepts("torch.hub.load", ["torch.hub.load"])
    assert not accepts("<computed>", ["<computed>"])


def test_escapes_decode_as_python_decodes_them_but_without_a_warning():
    for letters in itertools.product(b"\\\n47xq", repeat=5):
        data = bytes(letters) + b"0"
        with warnings.catch_warnings(action="ignore"):
            wanted = codecs.escape_decode(data, "replace")[0].decode("latin-1")
        assert decode_text(data, "unicode-escape") == wanted, data
