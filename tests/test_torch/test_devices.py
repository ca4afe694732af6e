"""`device=` and `out` on a device: on a GPU if there is one, and on the CPU posing as one."""

import importlib
import random
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

import pthrs
from pthrs._read import device_reader
from support import fixtures, serving

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*quantized tensor creation functions", "ignore:.*TypedStorage", "ignore:ComplexHalf"
)

SAMPLES = ["model.pth", "legacy.pth", "dtypes.pth", "views.pth", "conj_neg.pth"]


@pytest.fixture
def pt(torch, backend, monkeypatch):
    monkeypatch.setattr(device_reader, "FEWEST_BYTES", 1024)
    monkeypatch.setattr(device_reader, "MOST_BYTES", 1024)
    return importlib.import_module("pthrs.torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch, pt, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr("pthrs.torch._devices.on_host", lambda device: False)
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def gpu(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def bits(torch):
    def of(tensor):
        tensor = tensor.detach().resolve_conj().resolve_neg()
        return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}", tensor.dtype)).cpu().numpy()

    return of


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_way_of_reading_gives_what_torch_loads(torch, pt, device, bits, sample):
    wanted = torch.load(path := fixtures.path(sample))
    with pt.open(path) as checkpoint:
        ways = [
            pt.load(path, device=device),
            checkpoint.load(device=torch.device(device), mmap=True),
            dict(checkpoint.stream(device=device)),
            {name: checkpoint.read(name, device=device) for name in checkpoint},
        ]
    for found in ways:
        assert found.keys() == wanted.keys()
        for name, tensor in found.items():
            assert (tensor.device.type, tensor.dtype) == (device, wanted[name].dtype), name
            assert not tensor.is_inference()
            fixtures.assert_identical(bits(tensor), bits(wanted[name]), name)


def test_quantized_tensors_stay_so_or_are_dequantized(torch, pt, device):
    wanted = torch.load(path := fixtures.path("quantized.pth"))
    for name, tensor in pt.load(path, device=device, dtype="float32").items():
        assert torch.equal(tensor.cpu(), wanted[name].dequantize()), name
    names = [name for name, tensor in wanted.items() if tensor.dtype == torch.qint8]
    assert names
    for name, tensor in pt.load(path, names=names, device=device).items():
        assert (tensor.device.type, tensor.dtype) == (device, torch.qint8)
        assert torch.equal(tensor.cpu().dequantize(), wanted[name].dequantize()), name


@pytest.mark.parametrize("sample", SAMPLES)
def test_strided_tensors_are_buffers(torch, pt, device, bits, sample):
    rng = random.Random(sample)
    with pt.open(fixtures.path(sample)) as checkpoint:
        for name, whole in list(torch.load(fixtures.path(sample)).items()) * 3:
            if whole.is_floating_point() and not name.startswith("float4"):
                whole = whole.to(rng.choice([whole.dtype, torch.bfloat16, torch.float64]))
            index = serving.random_index(rng, whole.shape)
            wanted = serving.indexed(bits(whole), index)
            shape = (2, *wanted.shape[::-1], 2 * whole.itemsize)
            fused = torch.zeros(shape, dtype=torch.uint8, device=device).view(whole.dtype)
            out = fused[1, ..., 1].permute(tuple(reversed(range(wanted.ndim))))
            assert checkpoint.read(name, index=index, out=out) is out
            fixtures.assert_identical(bits(out), wanted, (name, index))
            assert not bits(fused)[0].any()
            assert not bits(fused)[..., 0].any()


def test_buffers_are_checked_as_on_the_host(torch, pt, device):
    wanted = torch.load(fixtures.path("model.pth"))
    fused = torch.nn.Parameter(torch.zeros(16, 32, device=device))
    stale, names = fused.square().sum(), ["layers.0.weight", "layers.1.weight"]
    with pt.open(fixtures.path("model.pth")) as checkpoint:
        for words, parts in {
            "overlaps": (fused[:, :16], fused[:, 8:24]),
            "has shape": (fused[:, :16], fused[:, 17:]),
            "share memory": (fused[:, :16], fused[0, 16:].expand(16, 16)),
        }.items():
            with pytest.raises(ValueError, match=words):
                checkpoint.load(out=dict(zip(names, parts, strict=True)))
            assert not fused.any()
        checkpoint.load(out=dict(zip(names, fused.chunk(2, dim=1), strict=True)))
    assert torch.equal(fused.cpu(), torch.cat([wanted[name] for name in names], dim=1).float())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_inference_tensors_are_buffers(torch, pt, device):
    with torch.inference_mode():
        out = torch.empty(16, device=device)
    pt.open(fixtures.path("model.pth")).read("layers.0.bias", out=out)
    assert out.tolist() == fixtures.expected("model.pth")["layers.0.bias"].tolist()


def test_damage_is_found_on_the_way(pt, device):
    wanted = serving.weights(2, (50, 50))
    data = bytearray(serving.saved(wanted))
    data[data.index(wanted["w1"].tobytes())] ^= 1
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"'w1'.*CRC"):
        pt.load(data, device=device)


@pytest.mark.parametrize("built_on", ["meta", None])
def test_a_model_is_filled(torch, pt, device, tmp_path, built_on):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(40, 50), torch.nn.BatchNorm1d(50))

    torch.save(wanted := build().state_dict(), tmp_path / "model.pt")
    with torch.device(built_on or device):
        model = build()
    pt.load_into(model, tmp_path / "model.pt", device=device)
    for name, tensor in model.state_dict().items():
        assert tensor.device.type == device
        assert torch.equal(tensor.cpu(), wanted[name]), name


def test_a_thread_makes_the_device_current_before_it_uses_a_stream(torch, monkeypatch):
    """A stream's context puts back a stream of the thread's device, which sets that one up."""
    current, used = [0], set()

    @contextmanager
    def switch_device(device):
        current.append(device.index)
        yield
        current.pop()

    def touch(*_):
        used.add(current[-1])
        return nullcontext()

    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=touch))
    stand_ins = {"device": switch_device, "stream": touch, "synchronize": touch}
    for name, stand_in in (stand_ins | {"current_stream": lambda _: stream}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    made = SimpleNamespace(device=torch.device("cuda:3"), numpy=list)
    module = importlib.import_module("pthrs.torch._devices")
    monkeypatch.setattr(torch, "empty", lambda *_, **__: made)

    devices = module.TorchDevices("cuda:3")
    devices.empty((2,), "float32")
    devices.stage(64)
    devices.synchronize()
    devices.mark()()
    assert used == {3}


def test_a_device_that_torch_lacks_is_refused_before_reading(pt):
    with pytest.raises(RuntimeError, match="nowhere"):
        pt.load("no such file", device="nowhere")


def test_copies_wait_for_the_callers_earlier_work(torch, pt, gpu):
    wanted = serving.weights(4, (100, 100))
    with pt.open(serving.saved(wanted)) as checkpoint, torch.cuda.stream(torch.cuda.Stream()):
        out = {name: torch.empty(100, 100, device="cuda") for name in wanted}
        torch.cuda._sleep(200_000_000)
        for tensor in out.values():
            tensor.fill_(-1)
        checkpoint.load(out=out)
    for name, array in wanted.items():
        fixtures.assert_identical(out[name].cpu().numpy(), array, name)
    torch.cuda.synchronize()
    assert all(tensor.min() > 0 for tensor in out.values())
