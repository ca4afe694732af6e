"""Modules that need more than filling come out of `load_into` as out of `load_state_dict`."""

import importlib

import pytest

import pthrs

pytestmark = pytest.mark.filterwarnings("ignore", "error::pthrs.CheckpointWarning")


@pytest.fixture
def pt(torch, backend):
    return importlib.import_module("pthrs.torch")


def awkward_modules(torch):
    """By name: how to build a model to save, how to build one to load into, and an input."""
    nn, parametrizations = torch.nn, torch.nn.utils.parametrizations
    quantization = importlib.import_module("torch.ao.quantization")
    rows, signal = torch.rand(5, 4), torch.rand(3, 4, 6)

    def linear():
        return nn.Linear(4, 3)

    def prepared():
        model = nn.Sequential(quantization.QuantStub(), linear(), quantization.DeQuantStub())
        model.qconfig = quantization.default_per_channel_qconfig
        return quantization.prepare(model)

    def calibrated():
        model = prepared()
        model(torch.rand(9, 4))
        return model

    def fake_quantized():
        model = nn.Sequential(linear())
        model.qconfig = quantization.get_default_qat_qconfig()
        return quantization.prepare_qat(model)

    def trained():
        model = fake_quantized()
        model(torch.rand(9, 4))
        return model.apply(quantization.disable_observer)

    class Calibrated(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.extra = {"gain": torch.rand(3), "kind": [torch.float16, (1, torch.rand(1).item())]}

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, extra):
            self.extra = extra

        def forward(self, given):
            return super().forward(given) * self.extra["gain"] + self.extra["kind"][1][1]

    class Resizing(nn.Sequential):
        def get_extra_state(self):
            return self[0].out_features

        def set_extra_state(self, width):
            self[0] = nn.Linear(4, width)

    class Sparse(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("edges", (torch.eye(5) * torch.rand(5)).to_sparse())

        def forward(self, given):
            return self.edges @ given

    class Renaming(nn.Sequential):
        def load_state_dict(self, state):
            super().load_state_dict({key.replace("1.", "0."): state[key] for key in state})

    class Forgiving(nn.Linear):
        def __init__(self):
            super().__init__(4, 3, bias=False)
            self.register_load_state_dict_post_hook(lambda _, keys: keys[1].remove("0.bias"))

    class Headless(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = linear(), linear()

        def forward(self, given):
            return self.body(given)

    def without_head():
        model = Headless()
        model.head = None
        return model

    def pruned():
        return importlib.import_module("torch.nn.utils.prune").l1_unstructured(
            linear(), "weight", 0.5
        )

    def convolution():
        return nn.Conv1d(4, 2, 3)

    def alike(build, given=rows):
        return build, build, given

    return {
        "orthogonal": alike(lambda: parametrizations.orthogonal(linear())),
        "spectral_norm": alike(lambda: parametrizations.spectral_norm(linear())),
        "old spectral_norm": alike(lambda: nn.utils.spectral_norm(linear())),
        "weight_norm renamed": (
            lambda: nn.utils.weight_norm(convolution()),
            lambda: parametrizations.weight_norm(convolution()),
            signal,
        ),
        "pruned": alike(pruned),
        "instance norm": alike(lambda: nn.InstanceNorm1d(4, 1, 1, True, True), signal),
        "lazy": (
            lambda: nn.Sequential(linear(), nn.BatchNorm1d(3)),
            lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()),
            rows,
        ),
        "observers": (calibrated, prepared, rows),
        "fake quantized": (trained, fake_quantized, rows),
        "quantized": alike(lambda: quantization.convert(calibrated())),
        "dynamically quantized": alike(
            lambda: quantization.quantize_dynamic(nn.Sequential(linear()))
        ),
        "extra state": alike(Calibrated),
        "extra state that resizes": (
            lambda: Resizing(nn.Linear(4, 7)),
            lambda: Resizing(linear()),
            rows,
        ),
        "sparse buffer": alike(Sparse),
        "scripted": alike(lambda: torch.jit.script(linear())),
        "child set to None": (Headless, without_head, rows),
        "excused by a post-hook": (linear, Forgiving, rows),
        "own load_state_dict": (
            lambda: nn.Sequential(nn.Identity(), linear()),
            lambda: Renaming(linear()),
            rows,
        ),
    }


AWKWARD = [
    "orthogonal",
    "spectral_norm",
    "old spectral_norm",
    "weight_norm renamed",
    "pruned",
    "instance norm",
    "lazy",
    "observers",
    "fake quantized",
    "quantized",
    "dynamically quantized",
    "extra state",
    "extra state that resizes",
    "sparse buffer",
    "scripted",
    "child set to None",
    "excused by a post-hook",
    "own load_state_dict",
]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", AWKWARD)
def test_torchs_own_awkward_modules(torch, pt, tmp_path, kind, nested):
    build_saved, build, given = awkward_modules(torch)[kind]

    def inside(module):
        return module if kind == "own load_state_dict" else torch.nn.Sequential(module)

    state, path = inside(build_saved()).state_dict(), tmp_path / "model.pt"
    torch.save(state, path)
    wanted, model = inside(build()), inside(build())
    wanted.load_state_dict(torch.load(path, weights_only=True))
    if nested:
        wrapped = torch.nn.ModuleDict({"module": torch.nn.Module()}).state_dict()
        wrapped.update((f"module.{key}", value) for key, value in state.items())
        wrapped._metadata.update((f"module.{k}".strip("."), v) for k, v in state._metadata.items())
        torch.save({"state_dict": wrapped, "optimizer": {"exp_avg": torch.ones(2)}}, path)
    assert pt.load_into(model, path, root="auto" if nested else None) == ([], [])
    torch.testing.assert_close(model.eval()(given), wanted.eval()(given), rtol=0, atol=0)
    assert repr(model.state_dict()) == repr(wanted.state_dict())


def test_a_hook_fills_meta_tensors_under_other_names(torch, pt, tmp_path):
    nn = torch.nn
    saved = nn.utils.weight_norm(nn.Linear(4, 3))
    torch.save({k: v for k, v in saved.state_dict().items() if k != "bias"}, tmp_path / "old.pt")
    model = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3, device="meta"))
    assert pt.load_into(model, tmp_path / "old.pt", strict=False) == (["bias"], [])
    assert torch.equal(model.weight, saved.weight)
    assert model.bias.is_meta


def test_meta_tensors_stay_meta_if_torch_refuses_them(torch, pt, tmp_path):
    torch.save(torch.nn.Linear(4, 5).state_dict(), tmp_path / "model.pt")
    model = torch.nn.Linear(4, 3, device="meta")
    model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="size mismatch"):
        pt.load_into(model, tmp_path / "model.pt")
    assert model.weight.is_meta


def test_extra_state_is_selected_and_renamed_with_the_tensors(torch, pt, tmp_path):
    build = awkward_modules(torch)["extra state"][0]
    saved, model = torch.nn.ModuleDict({"net": build()}), build()
    torch.save(saved.state_dict(), path := tmp_path / "model.pt")
    result = pt.load_into(
        model, path, rename={"net.": ""}, exclude="net._extra_state", strict=False
    )
    assert result == (["_extra_state"], [])
    with pytest.raises(RuntimeError, match=r"nothing was loaded: missing key\(s\) '_extra_state'"):
        pt.load_into(model, path, rename={"net.": ""}, exclude="net._extra_state")
    pt.load_into(model, path, rename={"net.": ""})
    assert repr(model.extra) == repr(saved.net.extra)


def test_a_tensors_attributes_are_not_keys(torch, pt, tmp_path):
    saved, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    saved.weight.mask = torch.ones(2)
    torch.save(saved.state_dict(keep_vars=True), tmp_path / "model.pt")
    assert pt.load_into(model, tmp_path / "model.pt") == ([], [])
    assert torch.equal(model.weight, saved.weight)


@pytest.mark.parametrize("hooked", [False, True])
def test_values_that_would_be_lost_are_refused(torch, pt, tmp_path, hooked):
    def build():
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 1, bias=False).half() for _ in "ab"))
        if hooked:
            model.register_load_state_dict_pre_hook(lambda *_: None)
        return model

    state = {"0.weight": torch.tensor([[1.0, 1e5]]), "1.weight": torch.ones(1, 2)}
    torch.save(state, path := tmp_path / "model.pt")
    with pytest.raises(pthrs.UnsupportedError, match=r"'0\.weight'"):
        pt.load_into(build(), path)
    pt.load_into(model := build(), path, dtype={"0.weight": "float16"})
    assert torch.equal(model[0].weight, state["0.weight"].half())

    model = build().float()
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="untie them"):
        pt.load_into(model, path)

    with torch.serialization.skip_data():
        torch.save(state, path)
    before = (model := build())[0].weight.clone()
    with pytest.raises(pthrs.UnsupportedError, match="skip_data"):
        pt.load_into(model, path, strict=False)
    assert torch.equal(model[0].weight, before)
