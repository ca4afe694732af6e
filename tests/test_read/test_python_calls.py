"""With the Rust backend, no way of reading makes a Python call for each tensor."""

import json
import sys
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import safetensors.numpy

import pthrs
from support import folders, forge
from support.servers import HttpServer

FEW, MANY = 50, 1050
BY_PATTERN = {"*1": "float64", "w2*": "float16"}


def arrays(count):
    """No two have the same shape, so that nothing can be worked out once for all."""
    return {f"w{at}": np.full((2 + at % 40, 1 + at // 40), at, "float32") for at in range(count)}


def make(folder, kind, count):
    saved, path = arrays(count), folder / "model"
    if kind == "safetensors":
        safetensors.numpy.save_file(saved, path)
    elif kind.endswith("shards"):
        path.mkdir()
        files = {name: f"{at % 3}.bin" for at, name in enumerate(sorted(saved))}
        write = folders.saved if kind == "torch shards" else safetensors.numpy.save
        for file in set(files.values()):
            (path / file).write_bytes(write({n: saved[n] for n in saved if files[n] == file}))
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    elif kind == "one storage":
        flat, starts = forge.Storage(np.ones(count * 8, "float32")), range(0, count * 8, 8)
        views = (forge.view(flat, start, (4, 2), (2, 1)) for start in starts)
        path.write_bytes(forge.checkpoint(dict(zip(saved, views, strict=True))))
    elif kind == "bfloat16":
        halves = {name: forge.tensor(a.astype("uint16"), "bfloat16") for name, a in saved.items()}
        path.write_bytes(forge.checkpoint(halves))
    else:
        path.write_bytes(folders.saved(saved))
    return path


def calls_in(action):
    """The Python frames that it enters, on this thread and on those that it starts."""
    events = []

    def note(frame, event, _):
        if event == "call" and "pthrs" in frame.f_globals.get("__name__", ""):
            events.append(frame.f_code)

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return len(events)


def calls_for_each_tensor(tmp_path, kind, way, remote=False):
    counts = []
    for count in (FEW, MANY):
        (folder := tmp_path / str(count)).mkdir()
        source = make(folder, kind, count)
        shapes = {name: info.shape for name, info in pthrs.open(source).tensors.items()}
        with ExitStack() as stack:
            if remote:
                source = f"{stack.enter_context(HttpServer(folder)).url}/model"
            way(source, shapes)  # imports and caches
            counts.append(calls_in(lambda: way(source, shapes)))  # noqa: B023
    assert counts[0] > 10
    return (counts[1] - counts[0]) / (MANY - FEW)


def sliced(source, shapes):
    forms = [np.s_[1:], np.s_[..., ::-1], np.s_[np.int64(1), None], None]
    pthrs.open(source).load(index={name: forms[at % 4] for at, name in enumerate(shapes)})


def joined(source, shapes):
    pthrs.open(source).load(index={name: [np.s_[1:], np.s_[:1, ...]] for name in shapes})


def into_buffers(source, shapes):
    pthrs.open(source).load(out={name: np.empty(shape, "f2") for name, shape in shapes.items()})


def into_columns(source, shapes):
    fused = np.empty((2, len(shapes)), "f4")
    out = {name: fused[:, at] for at, name in enumerate(shapes)}
    pthrs.open(source).load(out=out, index=dict.fromkeys(out, np.s_[:2, 0]))


def converted(source, _):
    pthrs.convert(source, source.with_suffix(".safetensors"), dtype=BY_PATTERN, overwrite=True)


#: Each way, and the calls that its own form needs for each tensor.
WAYS = {
    "load": (lambda source, _: pthrs.load(source), 0),
    "selected": (lambda source, shapes: pthrs.load(source, names=list(shapes)[::-1]), 0),
    "widened": (lambda source, _: pthrs.load(source, dtype="float64"), 0),
    "by pattern": (lambda source, _: pthrs.load(source, dtype=BY_PATTERN), 0),
    "patterns": (lambda source, _: pthrs.load(source, names=["*1", "w*"], exclude=["*7"]), 0),
    "mapped": (lambda source, _: pthrs.load(source, mmap=True), 0),
    "sliced": (sliced, 0),
    "joined": (joined, 0),
    "buffers": (into_buffers, 0),
    "fused buffer": (into_columns, 0),
    "load_object": (lambda source, _: pthrs.load_object(source), 0),
    "verify": (lambda source, _: pthrs.open(source).verify(), 0),
    "convert": (converted, 0),
    # The generator goes on.
    "stream": (lambda source, _: list(pthrs.open(source).stream()), 1),
    # `__getitem__` and the lookup behind it, with a share of each plan that reads ahead.
    "by name": (lambda source, shapes: list(map(pthrs.open(source).__getitem__, shapes)), 3),
}
KINDS = ["torch", "bfloat16", "one storage", "safetensors", "safetensors shards", "torch shards"]


@pytest.fixture(autouse=True)
def rust(backend):
    if backend != "rust":
        pytest.skip("the fallback's parser and engine are Python")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", WAYS)
def test_a_local_source(tmp_path, way, kind):
    assert calls_for_each_tensor(tmp_path, kind, WAYS[way][0]) < WAYS[way][1] + 0.05


@pytest.mark.parametrize("way", ["load", "sliced", "buffers"])
def test_a_url(tmp_path, way):
    # Each request takes a few dozen, and the larger file needs ten more. That comes to about 0.4,
    # and a call for each tensor would add 1.
    assert calls_for_each_tensor(tmp_path, "torch", WAYS[way][0], remote=True) < 0.6


@pytest.mark.parametrize("kind", ["torch", "bfloat16"])
def test_torch_tensors(torch, tmp_path, kind):
    import pthrs.torch

    assert calls_for_each_tensor(tmp_path, kind, lambda source, _: pthrs.torch.load(source)) < 0.05


def test_the_count_does_notice_a_call_for_each_tensor(tmp_path):
    def described(source, _):
        return list(pthrs.open(source).tensors.values())

    assert calls_for_each_tensor(tmp_path, "torch", described) > 1
