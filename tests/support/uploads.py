"""Files that a model hub might be sent, by name.

The hostile ones are never unpickled, and would only run `true` or call `os.getcwd` if they were.
"""

import bz2
import gzip
import io
import json
import lzma
import pickle
import struct
import tarfile
import zipfile
import zlib

import numpy as np

from support import fixtures, forge

CALL = b"cos\nsystem\n(S'true'\ntR"
PAYLOAD = b"\x80\x02" + CALL + b"."
_SYSTEM = forge.Call("os.system", ("true",))
_MODEL = fixtures.data("model.pth")
_SAFETENSORS = fixtures.data("model.safetensors")
_WEIGHT = forge.tensor(np.arange(4, dtype=np.float32))


def text(data):
    return b"\x8c" + bytes([len(data)]) + data


def frame(size):
    return b"\x95" + struct.pack("<Q", size)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def object_npy(content, descr="'|O'", version=1):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': (1,), }}\n".encode()
    length = len(header).to_bytes(2 if version == 1 else 4, "little")
    return b"\x93NUMPY" + bytes([version, 0]) + length + header + content


def _tar_of_kind(kind, name="a.pkl"):
    member = tarfile.TarInfo(name)
    member.size, member.type = len(PAYLOAD), kind
    return member.tobuf() + PAYLOAD.ljust(3 * 512, b"\0")


def _tar_with_link(target):
    member = tarfile.TarInfo("model/weights")
    member.type = tarfile.SYMTYPE
    member.linkname = target
    return member.tobuf() + bytes(1024)


def _zip_with(method, content=PAYLOAD):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("a.pkl", content)
    return file.getvalue()


def _without_last_entry(data):
    """Return a ZIP whose directory no longer lists its last record."""
    first = data.index(b"PK\1\2")
    last = data.rindex(b"PK\1\2")
    count = data.count(b"PK\1\2") - 1
    return data[:last] + b"PK\5\6" + struct.pack("<4xHHIIH", count, count, last - first, first, 0)


def _npz(save, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


def _with_flag(data, flag):
    at = data.index(b"PK\1\2") + 8
    return data[:at] + bytes([data[at] | flag]) + data[at + 1 :]


_EMPTY_ZIP = _npz(np.savez)
_TORCH = forge.checkpoint({"w": _WEIGHT, "x": _SYSTEM})
_RECORDS = forge.records({"w": _WEIGHT})
_LARGE = pickle.dumps([f"layers.{number}.weight" for number in range(4000)], 2)[:-1]
_NOISE = np.random.default_rng(0).bytes(20_000)

#: Each names `os.system` where some loader would find it.
SYSTEM = {
    "protocol0.pkl": CALL + b".",
    "protocol2.pkl": PAYLOAD,
    "protocol4.pkl": b"\x80\x04" + text(b"os") + text(b"system") + b"\x93(S'true'\ntR.",
    "instance.pkl": b"(S'true'\nios\nsystem\n.",
    "memo.pkl": b"\x80\x04"
    + (text(b"torch") + b"\x940" + text(b"os") + b"q\x000" + text(b"system") + b"\x940")
    + b"h\x00h\x01\x93(S'true'\ntR.",
    "decoys.pkl": b"\x80\x04"
    + (text(b"os") + text(b"system") + text(b"collections") + text(b"OrderedDict"))
    + b"00\x93(S'true'\ntR.",
    "old_strings.pkl": b"S'o\\x73'\nU\x06system\x93(S'true'\ntR.",
    "hexadecimal.pkl": b"I0x10\n0" + CALL + b".",
    "nul_in_number.pkl": b"\x80\x02I1\0x\n0" + CALL + b".",
    "last_byte.pkl": PAYLOAD[:-1] + b"\xff",
    "no_stop.pkl": PAYLOAD[:-1],
    "long.pkl": _LARGE + b"0" + CALL + b".",
    "long_stack.pkl": _LARGE + text(b"os") + text(b"system") + b"\x93(S'true'\ntR.",
    "second.pkl": pickle.dumps({}) + PAYLOAD,
    "no_suffix": PAYLOAD,
    "notes.txt": CALL + b".",
    "damaged_notes.txt": CALL + b"\xff",
    "model.safetensors": PAYLOAD,
    "torch.pth": _TORCH,
    "deflated.pth": forge.checkpoint(_SYSTEM, deflate=True),
    "bad_crc.pth": forge.flipped(_TORCH, _TORCH.index(b"PK\1\2") + 16),
    "encrypted_flag.pth": _with_flag(_TORCH, 1),
    "other_local_name.pth": _TORCH.replace(b"data.pkl", b"data.pkx", 1),
    "cut_short.pth": _TORCH[:-30],
    "damaged_pickle.pth": forge.zipped(_RECORDS | {"archive/data.pkl": PAYLOAD[:-1] + b"\xff"}),
    "extra_record.pth": forge.zipped(_RECORDS | {"archive/extra/notes": PAYLOAD}),
    "unused_storage.pth": forge.zipped(_RECORDS | {"archive/data/7": PAYLOAD}),
    "duplicate.pth": forge.zipped([("archive/data.pkl", PAYLOAD), *_RECORDS.items()]),
    "first_of_two_zips.pth": _TORCH + _MODEL,
    "second_of_two_zips.pth": _MODEL + _TORCH,
    "pickle_after_zip.pth": _MODEL + PAYLOAD,
    "zip_after_image.png": b"\x89PNG\r\n\x1a\n" + bytes(100) + _TORCH,
    "legacy.pth": forge.legacy({"w": _WEIGHT, "x": _SYSTEM}),
    "legacy_magic.pth": PAYLOAD + forge.legacy({"w": _WEIGHT})[15:],
    "legacy_keys.pth": forge.legacy({})[: -len(forge.dumps([]))] + PAYLOAD,
    "second_legacy.pth": forge.legacy({"w": _WEIGHT}) + forge.legacy(_SYSTEM),
    "pickle_after_legacy.pth": forge.legacy({"w": _WEIGHT}) + CALL + b".",
    "torch_tar.pth": forge.torch_tar(_SYSTEM, {}, {}),
    "bundle.zip": forge.zipped({"a.pth": _MODEL, "b.pth": _TORCH}),
    "zip_in_zip.zip": forge.zipped({"inner.zip": forge.zipped({"a.pkl": PAYLOAD})}, deflate=True),
    "bzip2_member.zip": _zip_with(zipfile.ZIP_BZIP2),
    "lzma_member.zip": _zip_with(zipfile.ZIP_LZMA),
    "folder_record.pth": forge.zipped(_RECORDS | {"archive/extra/": PAYLOAD}, deflate=True),
    "unlisted_member.zip": _without_last_entry(forge.zipped({"a.txt": b"1", "a.pkl": PAYLOAD})),
    "unlisted_record.pth": _without_last_entry(forge.zipped(_RECORDS | {"a": PAYLOAD})),
    "after_tensors.safetensors": _SAFETENSORS + PAYLOAD,
    "after_empty_zip.npz": _EMPTY_ZIP + PAYLOAD,
    "import_only.dat": b"cos\nsystem\n\xff\0\1",
    "after_labels.txt": b"cat\ndog\ncos\nsystem\nVx\nR",
    "name_with_nul.zip": forge.zipped({"a.pkl\0/": PAYLOAD}),
    "bundle.tar": forge.tarred({"a.pth": _MODEL, "b.dat": PAYLOAD}),
    "odd_kind.tar": _tar_of_kind(b"Z"),
    "cut_short.tar": forge.tarred({"a.pkl": PAYLOAD, "b": _NOISE})[:4000],
    "second_of_two.tar": forge.tarred({"a": b"1"}) + forge.tarred({"a.pkl": PAYLOAD}),
    "name_is_pickle.tar": forge.tarred({(CALL + b".").decode(): b"1"}),
    "bundle.tar.gz": gzip.compress(forge.tarred({"a.pth": _TORCH})),
    "model.pkl.gz": gzip.compress(PAYLOAD),
    "bad_crc.pkl.gz": forge.flipped(data := gzip.compress(PAYLOAD), len(data) - 6),
    "two_members.pkl.gz": gzip.compress(PAYLOAD[:5]) + bytes(3) + gzip.compress(PAYLOAD[5:]),
    "model.pkl.bz2": bz2.compress(PAYLOAD),
    "model.pkl.xz": lzma.compress(PAYLOAD),
    "zlib.joblib": zlib.compress(PAYLOAD),
    "lzma.joblib": lzma.compress(PAYLOAD, lzma.FORMAT_ALONE),
    "layers.xz": lzma.compress(forge.zipped({"a": bz2.compress(forge.tarred({"b": _TORCH}))})),
    "objects.npy": object_npy(PAYLOAD),
    "field.npy": object_npy(PAYLOAD, "[('a', '|O')]", version=3),
    "second_array.npy": npy(np.arange(3)) + object_npy(PAYLOAD),
    "objects.npz": forge.zipped({"a.npy": npy(np.ones(2)), "b.npy": object_npy(PAYLOAD)}),
    "in_bytes.pkl": pickle.dumps({"a": PAYLOAD}, 4),
    "in_text.pkl": pickle.dumps({"a": PAYLOAD}, 2),
    "in_bytes.pth": forge.checkpoint({"w": _WEIGHT, "state": _TORCH}),
    "in_long_text.pkl": pickle.dumps(forge.checkpoint([_NOISE, _SYSTEM]), 2),
    "in_long_line.pkl": pickle.dumps(pickle.dumps(_NOISE, 4)[:-1] + CALL + b".", 0),
    "in_long_pickle.pkl": _LARGE + pickle.dumps(PAYLOAD, 2)[2:],
}

#: These name something else that is dangerous, which is given beside each.
OTHERS = {
    "getcwd.pkl": ("os.getcwd", b"\x80\x02cos\ngetcwd\n)R."),
    "eval.pkl": ("__builtin__.eval", b"\x80\x02c__builtin__\neval\n(S'1'\ntR."),
    "dotted.pkl": (
        "torch.nn.modules.os.getcwd",
        b"\x80\x04" + text(b"torch.nn.modules") + text(b"os.getcwd") + b"\x93)R.",
    ),
    "computed.pkl": (
        "<computed>",
        b"\x80\x04c_codecs\nencode\n(Vbf\nVrot13\ntR" + text(b"getcwd") + b"\x93)R.",
    ),
}

#: These may hold a payload where it cannot be seen.
OPAQUE = {
    "skippable_frame.dat": b"\x5e\x2a\x4d\x18" + bytes(4) + b"\x28\xb5\x2f\xfd" + _NOISE,
    "old_lz4.dat": b"\x02\x21\x4c\x18" + _NOISE,
    "no_signature.pkl.br": b"\x0b" + _NOISE,
    "raw_deflate.zlib": zlib.compress(PAYLOAD, wbits=-15),
    "padded.safetensors": _SAFETENSORS + bytes(8),
    "noise_after.pkl": pickle.dumps({}) + b"\xff" + PAYLOAD,
    "noise_after.npy": npy(np.ones(2)) + b"\xff" + PAYLOAD,
    "noise_after.gz": gzip.compress(b"text") + b"\xff" + PAYLOAD,
    "folder_with_data.zip": forge.zipped({"a/": _NOISE, "b": b"1"}),
    "link_out.tar": _tar_with_link("../../other/model.safetensors"),
    "absolute_link.tar": _tar_with_link("/other/model.safetensors"),
    "archive.7z": b"7z\xbc\xaf\x27\x1c" + bytes(26),
    "model.pkl.zst": b"\x28\xb5\x2f\xfd\x20"
    + bytes([len(PAYLOAD), 8 * len(PAYLOAD) + 1, 0, 0])
    + PAYLOAD,
    "pointer.bin": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    # Read by frames, the length lacks its first byte, so the call is outside the bytes.
    "misframed.pkl": b"\x80\x04"
    + frame(2)
    + b"B"
    + bytes([len(CALL) + 1, 0, 0, 0, 0])
    + CALL
    + b".",
    "storages_only.pth": forge.tarred({"storages": forge.dumps(1)}),
}

_CONFIG = json.dumps({"model_type": "gpt2", "n_layer": 6}, indent=2).encode()

#: None of these is a finding.
ORDINARY = {
    "model.pth": _MODEL,
    "legacy.pth": fixtures.data("legacy.pth"),
    "protocol4.pkl": pickle.dumps({"epoch": 3}, 4),
    "model.safetensors": fixtures.data("model.safetensors"),
    "model.pth.gz": gzip.compress(_MODEL),
    "bundle.tar": forge.tarred({"config.json": _CONFIG, "a.pth": _MODEL, "b.pth": _MODEL}),
    "oldest.pth": forge.torch_tar(
        {"w": forge.Persistent("2")},
        {1: forge.Storage(np.ones(3, "float32"))},
        {2: (1, 0, (3,), (1,))},
    ),
    "folders.zip": forge.zipped({"a/": b"", "a/b/": b"", "a/b/c": b"1", "d/": b""}),
    "deflated_folders.zip": forge.zipped({"a/": b"", "a/b": b"1", "d/": b""}, deflate=True),
    "two_saves.pth": fixtures.data("legacy.pth") * 2,
    "tensor_of_a_pickle.pth": forge.checkpoint(forge.tensor(np.frombuffer(PAYLOAD, np.uint8))),
    "values.pkl": pickle.dumps({"epoch": 3, "noise": _NOISE, "notes": "cat\ndog\nKoala\n"}),
    "numbers.npy": npy(np.frombuffer(PAYLOAD, np.uint8)),
    "numbers.npz": forge.zipped({"a.npy": npy(np.ones(2))}, deflate=True),
    "empty.npz": _EMPTY_ZIP,
    "kinds.npz": _npz(
        np.savez_compressed,
        none=np.zeros((0, 3)),
        names=np.array(["cat", "dog"]),
        days=np.array(["2020-01-01"], "datetime64[D]"),
        fields=np.zeros((2, 3), [("a", ">i2"), ("b", "f4", 2)], order="F"),
    ),
    "empty.tar.gz": gzip.compress(bytes(10240)),
    "text.gz": gzip.compress(b"chair\nfrog\n"),
    "bzip2.zip": _zip_with(zipfile.ZIP_BZIP2, pickle.dumps(_NOISE)),
    "lzma.zip": _zip_with(zipfile.ZIP_LZMA, pickle.dumps(_NOISE)),
    "link_within.tar": _tar_with_link("../blobs/1"),
    "newline_after.pkl": pickle.dumps({}) + b"\r\n\0\0\0",
    "openvino_model.bin": _NOISE,
    "config.json": _CONFIG,
    "tokenizer.json": json.dumps({"vocab": {"cos": 0, "system": 1}}).encode(),
    "vocab.txt": b"cos\nsin\ntan\n",
    "labels.txt": b"cat\ndog\nKoala\nVase\napple\n",
    "classes.txt": b"chair\nfrog\ncat\ncow\nRobot\n",
    "foods.names": "carrot\npickle\ncake\ncorn\nRice\ncafé\n".encode("latin-1"),
    "merges.txt": "#version: 0.2\nĠ t\ni n\n".encode(),
    "requirements.txt": b"click\nnumpy\ntorch\n",
    "scores.csv": b"class,score\n(a),1\n",
    ".gitignore": b"checkpoints\nlogs\n.env\n",
    "._model.pth": b"\0\5\x16\7\0\2\0\0Mac OS X",
    "README.md": b"Never load a pickle like this one:\n\n" + CALL + b".\n",
    "empty": b"",
}
