"""A bit flipped in any storage of any sample is noticed by every way of reading it.

The storages are found with `zipfile`, and the tensors that a flip spoils are those whose values
change when no CRC is checked.
"""

import io
import shutil
import struct
import warnings
import zipfile

import numpy as np
import pytest

import pthrs
from support import fixtures, forge, serving

FILES = [name for name in fixtures.COMPLETE if zipfile.is_zipfile(fixtures.path(name))]
FOLDERS = [
    *(f"ranks/{name}" for name in ("fsdp2", "fsdp2_tp", "hsdp", "llama2")),
    *(f"ranks/{name}" for name in ("zero1", "zero2_aligned", "zero2_bf16", "zero3", "zero3_bf16")),
    "sharded/hub_bin",
]


def storage_offsets(path):
    """Where in a ZIP the first byte of each storage is."""
    data = path.read_bytes()
    for entry in zipfile.ZipFile(io.BytesIO(data)).infolist():
        name = entry.filename
        is_storage = ("data/" in name or "constants/" in name) and not name.endswith(
            (".json", ".pkl")
        )
        if is_storage and entry.file_size and entry.compress_type == zipfile.ZIP_STORED:
            lengths = struct.unpack_from("<HH", data, entry.header_offset + 26)
            yield entry.header_offset + 30 + sum(lengths)


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x40]))


def damaged_in_turn(sample, tmp_path):
    """Yield the sample, opened with each storage damaged in turn, a spoilt name and its values."""
    source = tmp_path / sample.rpartition("/")[2]
    is_folder = fixtures.path(sample).is_dir()
    (shutil.copytree if is_folder else shutil.copy)(fixtures.path(sample), source)
    files = sorted(source.rglob("*")) if is_folder else [source]
    sound = pthrs.load(source)
    spoilt_any = False
    for path in (file for file in files if file.is_file() and zipfile.is_zipfile(file)):
        for offset in list(storage_offsets(path)):
            flip(path, offset)
            try:
                with pthrs.open(source) as checkpoint:
                    unchecked = checkpoint.load(verify=False)
                    spoilt = [n for n in sound if unchecked[n].tobytes() != sound[n].tobytes()]
                    if spoilt:
                        yield checkpoint, spoilt[0], sound[spoilt[0]], unchecked[spoilt[0]]
            except pthrs.CheckpointError:
                # What opening reads, such as a nested tensor's sizes, is refused there.
                with pytest.raises(pthrs.CheckpointError):
                    pthrs.load(source)
            else:
                spoilt_any |= bool(spoilt)
            flip(path, offset)
    assert spoilt_any or "numpy" in sample, "no storage was found"


def spoilt_element(sound, damaged):
    """An index of slices that takes one element that differs."""
    bytes_apart = np.frombuffer(sound.tobytes(), "u1") != np.frombuffer(damaged.tobytes(), "u1")
    position = np.unravel_index(bytes_apart.argmax() // sound.itemsize, sound.shape)
    return tuple(slice(at, at + 1) for at in position)


READS = {
    "load": lambda c, name, sound, index: c.load(),
    "lookup": lambda c, name, sound, index: c[name],
    "slice": lambda c, name, sound, index: c.read(name, index=index),
    "slices": lambda c, name, sound, index: c.load(names=[name], index={name: index}),
    "stream": lambda c, name, sound, index: next(c.stream(names=[name])),
    "out": lambda c, name, sound, index: c.read(name, out=np.empty_like(sound)),
}


@pytest.fixture(autouse=True)
def _quiet_samples():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pthrs.CheckpointWarning)
        yield


@pytest.mark.parametrize("sample", FILES + FOLDERS)
def test_every_read_notices(sample, tmp_path):
    for checkpoint, name, sound, damaged in damaged_in_turn(sample, tmp_path):
        index = spoilt_element(sound, damaged)
        for read in READS.values():
            with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
                read(checkpoint, name, sound, index)


@pytest.mark.parametrize("sample", ["views.pth", "quantized.pth", "ranks/zero3"])
def test_the_backends_notice_alike(backend, sample, tmp_path):
    for checkpoint, name, sound, damaged in damaged_in_turn(sample, tmp_path):
        for read in READS.values():
            with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
                read(checkpoint, name, sound, spoilt_element(sound, damaged))


@pytest.mark.parametrize("sample", ["views.pth", "quantized.pth", "ranks/fsdp2", "ranks/zero3"])
def test_dask_notices(external, sample, tmp_path):
    external.module("dask.array")
    for checkpoint, name, _, _ in damaged_in_turn(sample, tmp_path):
        with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
            checkpoint.to_dask(name).compute(scheduler="sync")


def test_a_whole_dask_array_checks_a_storage_that_dwarfs_its_chunks(external):
    dask = external.module("dask")
    data = serving.saved({"w": np.arange(5 << 20, dtype="i4").reshape(80, -1)})
    file = serving.WatchedFile(forge.flipped(data, len(data) // 3))
    with pthrs.open(file) as checkpoint, dask.config.set({"array.chunk-size": "1MiB"}):
        array = checkpoint.to_dask("w")
        array[:2].compute(scheduler="sync")
        assert file.taken() < 2 << 20
        with pytest.raises(pthrs.CorruptCheckpointError, match="CRC"):
            array.sum().compute(scheduler="sync")
