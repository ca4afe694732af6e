"""The pickle machine, against Python's own."""

import collections
import os
import pickle
import pickletools
import struct
import sys

import numpy as np
import pytest

import pthrs
from support import forge
from support.forge import Call, Name

pytestmark = pytest.mark.usefixtures("backend")
each_protocol = pytest.mark.parametrize("protocol", range(6))

VALUES = [
    *(None, True, False),
    *(
        sign * (2**bits + step)
        for bits in (0, 7, 8, 16, 31, 32, 63, 64, 2100)
        for step in (-1, 0)
        for sign in (1, -1)
    ),
    *(0.0, -0.0, 0.1, 1e-320, 1e300, float("inf"), float("-inf"), float("nan"), 1 - 2j),
    *("", "é模😀", "\ud800", "a\nb\\u0041\r\0\x1a'\"", "x" * 70_000),
    *(b"", bytes(range(256)), b"a", bytearray(), bytearray(b"\xff")),
    *((), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), [], [1], list(range(1001))),
    *({}, {1: 2}, {(1, ("a",)): 1, None: 2, b"k": 3, 0.5: 4, frozenset([1]): 5}),
    *(set(), {1, 2}, frozenset(), frozenset({3})),
    [*(texts := [str(n) for n in range(300)]), *texts],
]

# What Python reads, but its pickler never writes or writes only for gigabytes.
PROGRAMS = [
    b"(I00\nI01\nI-7\nI+7\nI0\nL12L\nL-3\nF1e3\nF-inf\nF.5\nl.",
    b"(S'a\\n\\x41\\101\\\\\\''\nS\"b\"\nS''\nU\x02\xc3\xa9T\x01\0\0\0cl.",
    b"V\\u00e9\\U0001f600\xe9\\x\n.",
    b"\x8d" + struct.pack("<Q", 2) + b"\xc3\xa9.",
    b"\x8e" + struct.pack("<Q", 2) + b"ab.",
    b"\x8a\0\x8b\0\0\0\0\x8a\x01\xff\x87.",
    b"]2\x86.",
    b"K\1K\x020(K\x031(0.",
    b"(K\1K\2K\1K\3d.",
    b"K\1p99999\n0K\2r\xff\xff\0\x000g99999\nj\xff\xff\0\0\x86.",
    b"K\1q\0K\2q\0h\0\x87.",
    b"K\1q\5K\2\x94h\1\x87.",
    b"\x80\5C\1a\x98.",
    b"\x80\4\x95" + struct.pack("<Q", 2) + b"K\1\x95" + struct.pack("<Q", 1) + b".",
    b"K\1.trailing",
]

# Each with the `repr` of the inert value that it gives.
INERT = {
    b"cm\nf\n.": "Global('m.f')",
    b"\x8c\1m\x8c\3a.b\x93.": "Global('m.a.b')",
    b"\x82\1.": "Global('copyreg.extension_1')",
    b"\x83\0\1.": "Global('copyreg.extension_256')",
    b"\x84\0\0\1\0.": "Global('copyreg.extension_65536')",
    b"cm\nf\nK\1\x85R.": "<m.f(1)>",
    b"(K\1K\2im\nC\n.": "<m.C(1, 2)>",
    b"(cm\nC\nK\1o.": "<m.C(1)>",
    b"cm\nC\n)\x81}\x8c\1aK\1sb.": "<m.C(a=1)>",
    b"cm\nC\nK\1\x85}\x8c\1kK\2s\x92.": "<m.C(1, k=2)>",
    b"cm\nC\n)RK\1a(K\2e.": "<m.C(1, 2)>",
    b"Pkey\n.": "<persistent_id('key')>",
    b"K\1Q.": "<persistent_id(1)>",
}
OUT_OF_BAND = b"\x80\5\x97."


def loads(program):
    return pthrs.load_object(forge.zipped(forge.records(None) | {"archive/data.pkl": program}))


@each_protocol
def test_plain_values(protocol):
    data = pickle.dumps(VALUES, protocol)
    assert repr(loads(data)) == repr(VALUES)
    assert repr(pthrs.load_object(data)) == repr(VALUES)


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_give_what_python_gives(program):
    assert repr(loads(program)) == repr(pickle.loads(program, encoding="utf-8"))


@pytest.mark.parametrize("program", INERT)
def test_globals_and_calls_are_inert(program):
    assert repr(loads(program)) == INERT[program]


def test_these_tests_use_every_opcode():
    programs = [*PROGRAMS, *INERT, OUT_OF_BAND, *(pickle.dumps(VALUES, n) for n in range(6))]
    used = {
        opcode.name
        for program in programs
        for opcode, _, _ in pickletools.genops(program.replace(b"\\x\n", b"\n"))
    }
    assert used == {opcode.name for opcode in pickletools.opcodes}


@each_protocol
def test_identity_and_cycles_are_kept(protocol):
    shared, ring = {}, ([],)
    shared["self"] = shared
    ring[0].append(ring)
    one, other, ring = loads(pickle.dumps([shared, shared, ring], protocol))
    assert one is other is one["self"]
    assert ring[0][0] is ring


@each_protocol
def test_the_collections_become_plain_containers(protocol):
    saved = [
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        collections.deque([1, 2], 5),
    ]
    assert repr(loads(pickle.dumps(saved, protocol))) == repr(
        [{"b": 1, "a": 2}, {"a": [1]}, {"a": 2, "b": 1}, [1, 2]]
    )


@pytest.mark.parametrize(
    "program",
    [
        *(
            b"",
            b".",
            b"N",
            b"\xff.",
            b"0.",
            b"1.",
            b"t.",
            b"(2.",
            b"N(\x85.",
            b"h\0.",
            b"g-1\n.",
            b"q\0.",
        ),
        *(b"(Nd.", b"NNa.", b"NNNs.", b"N(N\x90.", b"NNb.", b"N)R.", b"NN\x93.", b"(o."),
        *(
            b"Ix\n.",
            b"I\n.",
            b"L1.5\n.",
            b"Fx\n.",
            b"Sa\n.",
            b"S'\\x4'\n.",
            b"V\\u12\n.",
            b"\x8c\1\xff.",
        ),
        *(
            b"X\xff\xff\xff\xff.",
            b"\x8e" + b"\xff" * 8,
            b"\x96" + b"\x7f" * 8,
            b"\x8b\xff\xff\xff\xff.",
            b"\x95" + b"\xff" * 8 + b"N.",
        ),
    ],
)
def test_what_python_refuses_is_corrupt(program):
    with pytest.raises(pthrs.CorruptCheckpointError):
        loads(program)


@pytest.mark.parametrize(
    ("program", "said"), [(b"\x80\6N.", "protocol 6"), (OUT_OF_BAND, "out of band")]
)
def test_what_cannot_be_read_is_unsupported(program, said):
    with pytest.raises(pthrs.UnsupportedError, match=said):
        loads(program)


@pytest.mark.parametrize("format", ["zip", "legacy"])
def test_nothing_in_the_file_is_imported_or_called(format, tmp_path, monkeypatch):
    called, imported = tmp_path / "called", tmp_path / "imported"
    (tmp_path / "marker_module.py").write_text(f"open({str(imported)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    marker = Call("os.mkdir", (str(called),))
    pickle.loads(forge.dumps(marker))  # Python's own reader does leave the marker
    os.rmdir(called)

    as_subclass = (Name("os.mkdir"), Name("torch.Tensor"), (str(called),), {})
    saved = {
        "call": marker,
        "import": Name("marker_module.anything"),
        "method": Call(Call("builtins.getattr", (Call("pathlib.Path", (str(called),)), "mkdir"))),
        "subclass": Call("torch._tensor._rebuild_from_type_v2", as_subclass),
        "codec": Call("_codecs.encode", ("text", "marker_module")),
        "nested": Call("torch.storage._load_from_bytes", (forge.legacy(marker),)),
        "w": forge.tensor([1.0]),
    }
    data = forge.containers(saved)[format]
    with pytest.warns(pthrs.CheckpointWarning, match="nested"):
        loaded = pthrs.load_object(data, errors="skip")
    assert loaded["call"].type_name == "os.mkdir"
    assert np.array_equal(loaded["w"], [1.0])
    with pthrs.open(data) as checkpoint:
        assert {"os.mkdir", "marker_module.anything"} <= checkpoint.globals
        repr(checkpoint.structure())
    assert not called.exists()
    assert not imported.exists()
    assert "marker_module" not in sys.modules


def test_globals_include_those_of_an_embedded_pickle():
    hidden = Call("torch.storage._load_from_bytes", (forge.legacy(Name("hidden.call")),))
    with pthrs.open(forge.checkpoint(hidden)) as checkpoint:
        assert checkpoint.globals == {"torch.storage._load_from_bytes", "hidden.call"}
