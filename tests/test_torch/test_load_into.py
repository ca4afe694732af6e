"""`load_into`, against `load_state_dict`."""

import importlib
import inspect
from functools import wraps

import pytest

import pthrs
from support import serving


@pytest.fixture
def pt(torch, backend):
    return importlib.import_module("pthrs.torch")


@pytest.fixture
def nn(torch):
    return torch.nn


@pytest.fixture
def saved(torch, tmp_path):
    def save(state, name="model.pt"):
        if name.endswith(".safetensors"):
            from safetensors.torch import save_file

            save_file({key: value.clone() for key, value in state.items()}, tmp_path / name)
        else:
            torch.save(state, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def build(torch, nn):
    def tied(device="cpu"):
        with torch.device(device):
            model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9))
        model[2].weight = model[0].weight
        model[2].bias.requires_grad_(False)
        if device == "cpu":
            model(torch.arange(9))
        return model.eval()

    return tied


@pytest.fixture
def assert_same(torch):
    def check(model, wanted):
        wanted = wanted if isinstance(wanted, dict) else wanted.state_dict()
        torch.testing.assert_close(model.state_dict(), wanted, rtol=0, atol=0)

    return check


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("how", ["tied", "repeated", "first only", "second only"])
def test_tied_weights_stay_tied_however_they_were_saved(
    torch, pt, build, saved, assert_same, how, mmap, device
):
    state, model = (wanted := build()).state_dict(), build(device)
    state.pop({"first only": "2.weight", "second only": "0.weight"}.get(how), None)
    before = list(model.parameters())
    path = saved(state, "model.pt" if how == "tied" else "model.safetensors")
    result = pt.load_into(model, path, mmap=mmap)
    assert repr(result) == "<All keys matched successfully>"
    assert_same(model, wanted)
    assert model[0].weight is model[2].weight
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in before]
    assert all(type(p) is torch.nn.Parameter for p in model.parameters())
    assert device == "meta" or list(map(id, model.parameters())) == list(map(id, before))
    assert torch.equal(model(torch.arange(9)), wanted(torch.arange(9)))
    model(torch.arange(9)).sum().backward()
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("how", ["repeated", "first only"])
def test_a_state_dict_with_tied_weights_serves_as_out(pt, build, saved, assert_same, how):
    state, model = (wanted := build()).state_dict(), build()
    state.pop("2.weight" if how == "first only" else None, None)
    with pt.open(saved(state, "model.safetensors")) as checkpoint:
        checkpoint.load(out=model.state_dict())
    assert_same(model, wanted)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_with_two_values_are_refused(pt, build, saved, device):
    state = build().state_dict()
    state["2.weight"] = state["2.weight"] + 1
    with pytest.raises(ValueError, match=r"'0\.weight'.*'2\.weight'.*untie them"):
        pt.load_into(build(device), saved(state))


@pytest.mark.parametrize("mmap", [False, True])
def test_weights_that_only_the_checkpoint_ties_stay_apart(pt, nn, build, saved, mmap):
    model = build("meta")
    model[2].weight = nn.Parameter(model[0].weight.clone())
    pt.load_into(model, saved(build().state_dict()), mmap=mmap)
    model[0].weight.data += 1
    assert (model[0].weight != model[2].weight).all()


def test_the_keywords_are_numpys_and_device(pt):
    def keywords(function):
        parameters = inspect.signature(function).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    pairs = [(pt.load, pthrs.load)]
    pairs += [
        (vars(pt.Checkpoint)[m], getattr(pthrs.Checkpoint, m)) for m in ("read", "load", "stream")
    ]
    for ours, numpys in pairs:
        assert keywords(ours) == keywords(numpys) | {"device": None}
    assert keywords(pt.load_into) == keywords(pt.load) | {"strict": True}


def test_keys_are_reported_as_torch_reports_them(pt, build, saved, assert_same):
    state = build().state_dict()
    state["extra"], state["1.more"] = state.pop("1.weight"), state.pop("2.bias")
    ours, theirs = build(), build()
    theirs.load_state_dict(ours.state_dict())
    result = pt.load_into(ours, saved(state), strict=False)
    wanted = theirs.load_state_dict(state, strict=False)
    assert (type(result), result) == (type(wanted), wanted)
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("change", "strict", "words"),
    [
        (lambda s: s.pop("2.bias"), True, r"missing key\(s\) '2\.bias'"),
        (lambda s: s.update(more=s["2.bias"]), True, r"unexpected key\(s\) 'more'"),
        (lambda s: s.update({"2.bias": s["2.bias"][1:]}), False, r"'2\.bias', \(8,\) .* \(9,\)"),
    ],
)
def test_a_misfit_is_refused_before_anything_is_written(
    pt, build, saved, assert_same, change, strict, words
):
    change(state := build().state_dict())
    model = build()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(RuntimeError, match=words):
        pt.load_into(model, saved(state), strict=strict)
    assert_same(model, before)


def test_selecting_and_renaming_come_first(pt, build, saved, assert_same):
    wanted = build()
    state = {f"module.old.{key}": value for key, value in wanted.state_dict().items()}
    path = saved({"model": state | {"module.old.spare": wanted[2].bias}, "epoch": 3})
    pt.load_into(
        model := build(), path, root="auto", exclude="*spare", rename=lambda name: name[4:]
    )
    assert_same(model, wanted)


def test_the_models_dtype_holds_unless_meta_tensors_are_asked_for_another(
    torch, pt, build, saved, assert_same
):
    path = saved((wanted := build().bfloat16()).state_dict())
    cases = [(None, torch.float32), ("stored", torch.bfloat16), (torch.float64, torch.float64)]
    for asked, due in cases:
        pt.load_into(model := build("meta"), path, dtype=asked)
        assert_same(model, wanted.to(due))
    pt.load_into(model := build(), path, dtype="stored")
    assert_same(model, wanted.float())
    pt.load_into(model := build("meta"), path, dtype={"1.*": "float16"})
    assert (model[1].weight.dtype, model[2].bias.dtype) == (torch.float16, torch.float32)
    assert model[1].num_batches_tracked.dtype == torch.int64


@serving.linux_only
def test_mapping_makes_meta_tensors_views_of_the_file(pt, build, saved):
    pt.load_into(model := build("meta"), path := saved(build().state_dict()), mmap=True)
    assert serving.is_mapped(model[1].weight.data_ptr(), path)


def test_a_made_parameter_keeps_its_layout_class_and_attributes(torch, nn, pt, saved):
    class Marked(nn.Parameter):
        pass

    model = nn.Conv2d(3, 4, 2, device="meta").to(memory_format=torch.channels_last)
    model.bias = Marked(model.bias)
    model.bias.note = "kept"
    pt.load_into(model, saved((wanted := nn.Conv2d(3, 4, 2)).state_dict()))
    assert model.weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(model.weight, wanted.weight)
    assert (type(model.bias), model.bias.note) == (Marked, "kept")


def test_a_recurrent_layer_uses_its_new_parameters(torch, nn, pt, saved):
    pt.load_into(model := nn.GRU(3, 4, device="meta"), saved((wanted := nn.GRU(3, 4)).state_dict()))
    assert torch.equal(model(given := torch.rand(5, 3))[0], wanted(given)[0])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_parameters_keep_their_identity_where_torch_swaps(
    torch, pt, build, saved, assert_same, monkeypatch, device
):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    before = list((model := build(device)).parameters())
    pt.load_into(model, saved((wanted := build()).state_dict()))
    assert list(map(id, model.parameters())) == list(map(id, before))
    assert_same(model, wanted)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_old_checkpoints_fit_as_they_do_for_torch(torch, pt, build, saved, device):
    state = dict(build().state_dict())
    for counter in (None, torch.tensor([7])):
        state.pop("1.num_batches_tracked", None)
        state |= {} if counter is None else {"1.num_batches_tracked": counter}
        (wanted := build(device)).load_state_dict(state, assign=True)
        pt.load_into(model := build(device), saved(state))
        assert torch.equal(model[1].num_batches_tracked, wanted[1].num_batches_tracked)


def test_buffers_that_no_state_dict_holds_are_warned_of_if_meta(torch, pt, build, saved):
    model = build("meta")
    model.register_buffer("angles", torch.empty(3, device="meta"), persistent=False)
    model[0].scale = torch.ones(3, device="meta")
    with pytest.warns(pthrs.CheckpointWarning, match="meta device: 'angles', '0.scale';"):
        pt.load_into(model, saved(build().state_dict()))


def test_hooks_and_extra_state_do_what_they_do_for_torch(torch, nn, pt, saved, assert_same):
    class Hooked(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.extra, self.calls = torch.rand(2), []
            self.register_load_state_dict_post_hook(lambda module, _: module.calls.append(1))

        def _save_to_state_dict(self, state, prefix, keep_vars):
            super()._save_to_state_dict(state, prefix, keep_vars)
            state["weight"] = state["weight"] * 2

        def _load_from_state_dict(self, state, *rest):
            state.update(weight=state["weight"] / 2, bias=-state["bias"])
            super()._load_from_state_dict(state, *rest)

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, extra):
            self.extra = extra

    path = saved(Hooked().state_dict() | {"_extra_state": torch.rand(5)})
    (wanted := Hooked()).load_state_dict(torch.load(path))
    pt.load_into(model := Hooked(), path)
    assert_same(model, wanted)
    assert model.calls == [1]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("how", ["override", "hook"])
def test_a_hook_may_move_values_about(torch, nn, pt, saved, assert_same, how, device):
    def swap(state, prefix, *_):
        one, other = f"{prefix}0.weight", f"{prefix}1.weight"
        state[one], state[other] = state[other].t(), state[one]

    class Swapping(nn.Sequential):
        def _load_from_state_dict(self, *arguments):
            swap(*arguments)
            super()._load_from_state_dict(*arguments)

    def build():
        pair = (Swapping if how == "override" else nn.Sequential)(nn.Linear(3, 3), nn.Linear(3, 3))
        if how == "hook":
            pair.register_load_state_dict_pre_hook(lambda _, *arguments: swap(*arguments))
        return nn.Sequential(nn.Linear(3, 3), pair)

    (wanted := build()).load_state_dict(torch.load(path := saved(build().state_dict())))
    pt.load_into(model := build().to(device), path)
    assert_same(model, wanted)


@pytest.mark.parametrize("version", [None, 1, 2])
@pytest.mark.parametrize("way", ["plain", "root", "rename"])
def test_a_hook_is_told_the_saved_version(torch, nn, pt, saved, assert_same, version, way):
    class Migrating(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            state[f"{prefix}bias"] = state[f"{prefix}bias"] + metadata.get("version", 7)
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    def build():
        return nn.Sequential(Migrating(2, 2))

    (old := build())[0]._version = version
    state, inside = old.state_dict(), nn.ModuleDict({"net": old}).state_dict()
    state, inside = (state, inside) if version else (dict(state), dict(inside))
    (wanted := build()).load_state_dict(state)
    content, keywords = {
        "plain": (state, {}),
        "root": ({"model": inside}, {"root": "model.net"}),
        "rename": (inside, {"rename": lambda name: name.removeprefix("net.")}),
    }[way]
    pt.load_into(model := build(), saved(content), **keywords)
    assert_same(model, wanted)


@pytest.mark.parametrize(
    "how", ["post-hook", "pre-hook", "load_state_dict", "on the instance", "on Module"]
)
def test_a_models_only_code_for_loading_is_run(nn, pt, saved, monkeypatch, how):
    calls = []

    class Overriding(nn.Sequential):
        def load_state_dict(self, *args, **keywords):
            calls.append(args)
            return super().load_state_dict(*args, **keywords)

    model = (Overriding if how == "load_state_dict" else nn.Sequential)(nn.Linear(2, 2))
    if how == "post-hook":
        model[0].register_load_state_dict_post_hook(lambda *args: calls.append(args))
    elif how == "pre-hook":
        model[0].register_load_state_dict_pre_hook(lambda *args: calls.append(args))
    elif how.startswith("on"):
        inner = (owner := nn.Module if how == "on Module" else model).load_state_dict
        patch = wraps(inner)(lambda *args, **kw: calls.append(args) or inner(*args, **kw))
        monkeypatch.setattr(owner, "load_state_dict", patch)
    pt.load_into(model, saved(model.state_dict()))
    assert len(calls) == 1


def test_a_parameters_own_way_of_copying_is_taken(torch, nn, pt, saved, assert_same):
    class Clamped(nn.Parameter):
        def copy_(self, other):
            return super().copy_(other.clamp(max=0.5))

    model, wanted = (nn.ParameterList([Clamped(torch.zeros(2))]) for _ in range(2))
    wanted.load_state_dict(state := {"0": torch.tensor([0.25, 1.0])})
    pt.load_into(model, saved(state))
    assert_same(model, wanted)
    assert model[0].tolist() == [0.25, 0.5]


def test_two_modules_may_have_one_path(nn, pt, saved, assert_same):
    def crossed():
        model = nn.ModuleDict({"a": nn.ModuleDict({"b": nn.Linear(2, 2)})})
        setattr(model, "a.b", nn.ReLU())
        return model

    model, wanted = crossed(), crossed()
    pt.load_into(model, saved(wanted.state_dict()))
    assert_same(model, wanted)


def test_a_module_that_a_hook_adds_on_meta_is_warned_of(nn, pt, saved):
    model = nn.Linear(2, 2)
    model.register_load_state_dict_post_hook(
        lambda module, _: module.add_module("late", nn.Linear(2, 2, bias=False, device="meta"))
    )
    with pytest.warns(pthrs.CheckpointWarning, match=r"late\.weight"):
        pt.load_into(model, saved(model.state_dict()))


def test_a_key_that_a_hook_misses_is_reported(nn, pt, saved):
    path = saved((model := nn.Linear(2, 2)).state_dict())
    model.register_load_state_dict_pre_hook(lambda *arguments: arguments[5].append("scale"))
    assert pt.load_into(model, path, strict=False) == (["scale"], [])
    with pytest.raises(RuntimeError, match=r"missing key\(s\) 'scale'"):
        pt.load_into(model, path)


def test_overlapping_parameters_are_filled_unless_they_are_meta(torch, nn, pt, saved, assert_same):
    def build():
        model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3))
        model[1].weight = nn.Parameter(model[0].weight.detach().t())
        return model

    pt.load_into(model := build(), path := saved((wanted := build()).state_dict()))
    assert_same(model, wanted)
    with torch.device("meta"), pytest.raises(TypeError, match="a view of another tensor"):
        pt.load_into(build(), path)


def test_mapping_shares_no_memory_that_the_model_does_not(torch, nn, pt, saved):
    base, model = torch.rand(4, 3), nn.Sequential(*(nn.Linear(3, 3, False, "meta") for _ in "abc"))
    state = {"0.weight": base[:3], "1.weight": base[1:], "2.weight": torch.rand(3).expand(3, 3)}
    pt.load_into(model, saved(state), mmap=True)
    for key, parameter in model.state_dict().items():
        assert torch.equal(parameter, state[key]), key
        parameter.mul_(2)


def test_a_meta_buffer_tied_to_a_parameter_stays_a_buffer(torch, nn, pt, saved):
    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("frozen", model.bias.detach())
    pt.load_into(model, saved((wanted := nn.Linear(2, 2)).state_dict()))
    assert [name for name, _ in model.named_buffers()] == ["frozen"]
    assert model.frozen.data_ptr() == model.bias.data_ptr()
    assert torch.equal(model.frozen, wanted.bias)


@pytest.mark.parametrize("dtype", ["bool", "int64", "float8_e4m3fn"])
def test_floats_are_cast_as_torch_casts_them(torch, nn, pt, saved, dtype):
    (model := nn.Module()).register_buffer("mask", torch.zeros(3).to(getattr(torch, dtype)))
    pt.load_into(model, saved({"mask": (values := torch.tensor([0, 1, 2.3]))}))
    assert model.mask.tolist() == values.to(model.mask.dtype).tolist()


def test_a_model_made_in_inference_mode_is_filled(torch, nn, pt, saved, assert_same):
    with torch.inference_mode():
        model = nn.Linear(2, 2)
    pt.load_into(model, saved((wanted := nn.Linear(2, 2)).state_dict()))
    assert_same(model, wanted)


def test_a_wrapper_is_told_to_give_its_module(nn, pt, saved):
    with pytest.raises(RuntimeError, match=r"pass model\.module"):
        pt.load_into(nn.DataParallel(layer := nn.Linear(2, 2)), saved(layer.state_dict()))


def test_wrapped_and_lazy_modules_are_filled(torch, nn, pt, saved):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    path, given = saved((wanted := nn.Sequential(nn.Linear(3, 4))).state_dict()), torch.rand(3)
    for layer in (checkpoint_wrapper(nn.Linear(3, 4, device="meta")), nn.LazyLinear(4)):
        pt.load_into(model := nn.Sequential(layer), path)
        assert torch.equal(model(given), wanted(given))


def test_an_open_checkpoint_is_a_source_and_stays_open(pt, build, saved, assert_same):
    wanted, model = build(), build()
    with pthrs.open(saved({"net": wanted.state_dict()})) as checkpoint:
        pt.load_into(model, checkpoint, root="net")
        assert checkpoint["net.2.bias"].tolist() == wanted[2].bias.tolist()
    assert_same(model, wanted)


@pytest.mark.parametrize(
    ("name_of", "keywords", "advice"),
    [
        ("state_dict.net.{}".format, {}, "root='state_dict.net'"),
        ("net.{}".format, {"root": "auto"}, "root='model.net'"),
        ("net.{}".format, {"rename": str.upper}, "root='model.net'"),
        (lambda key: key.removeprefix("body."), {}, "rename=lambda name: 'body.' + name"),
        (lambda key: key.replace("body.", "old."), {}, "rename={'old.': 'body.'}"),
        (lambda key: key.replace("body.1", "norm"), {}, "rename={'norm.': 'body.1.'}"),
        (lambda key: key.replace(".1.", ".1._orig_mod."), {}, "root='auto'"),
    ],
)
def test_a_misfit_names_the_argument_that_fits(
    nn, pt, build, saved, assert_same, name_of, keywords, advice
):
    wanted, model = (nn.ModuleDict({"body": build()}) for _ in range(2))
    state = {name_of(key): value for key, value in wanted.state_dict().items()}
    path = saved({"model": state} if keywords else state)
    with pytest.raises(RuntimeError) as error:
        pt.load_into(model, path, **keywords)
    assert str(error.value).endswith(f" pass {advice}")
    assert len(str(error.value)) < len(str(path)) + 400
    pt.load_into(model, path, **eval(f"dict({advice})"))
    assert_same(model, wanted)


def test_a_size_mismatch_is_not_blamed_on_strict(nn, pt, saved):
    with pytest.raises(RuntimeError, match=r"size mismatch.* with exclude=$"):
        pt.load_into(nn.Linear(2, 2), saved(nn.Linear(2, 3).state_dict()), strict=False)


def test_float8_codes_become_weights_unless_the_model_has_their_scale(torch, nn, pt, saved):
    codes, scale = torch.tensor([[1.0, -3.0]]).to(torch.float8_e4m3fn), torch.tensor(0.25)
    path = saved({"weight": codes, "weight_scale": scale}, "model.safetensors")
    model = nn.Linear(2, 1, bias=False)
    assert pt.load_into(model, path) == ([], [])
    assert model.weight.tolist() == [[0.25, -0.75]]

    model = nn.Module()
    model.register_buffer("weight", codes.to("meta"))
    model.register_buffer("weight_scale", scale.to("meta"))
    pt.load_into(model, path, dtype="bfloat16")
    assert (model.weight.dtype, model.weight_scale.dtype) == (codes.dtype, scale.dtype)
    assert model.weight.float().tolist() == [[1.0, -3.0]]


def test_integer_codes_are_not_cast_to_a_float_weight(torch, nn, pt, saved):
    codes = torch.tensor([[100, -3]], dtype=torch.int8)
    path = saved({"weight": codes, "weight_scale": torch.tensor(0.25), "bias": torch.ones(1)})
    model = nn.Linear(2, 1)
    with pytest.raises(pthrs.UnsupportedError, match="would take them for weights"):
        pt.load_into(model, path, strict=False)
    pt.load_into(model, path, strict=False, exclude="weight")
    assert model.bias.item() == 1


def test_damage_leaves_a_meta_model_alone_or_is_reported_as_missing(pt, build, saved):
    data = bytearray(saved(state := build().state_dict()).read_bytes())
    data[data.index(state["2.bias"].numpy().tobytes())] ^= 1
    with pytest.raises(pthrs.CorruptCheckpointError, match=r"'2\.bias'"):
        pt.load_into(model := build("meta"), data)
    assert all(parameter.is_meta for parameter in model.parameters())
    with pytest.warns(pthrs.CheckpointWarning, match="skipped 1"):
        assert pt.load_into(model, data, errors="skip").missing_keys == ["2.bias"]
    assert [name for name, own in model.named_parameters() if own.is_meta] == ["2.bias"]
    before = (model := build())[2].bias.tolist()
    with pytest.warns(pthrs.CheckpointWarning, match="skipped 1"):
        pt.load_into(model, data, errors="skip")
    assert model[2].bias.tolist() == before
    assert model[2].weight.tolist() == state["2.weight"].tolist()


def test_extra_state_is_loaded_beside_dequantized_weights(torch, nn, pt, saved):
    class Calibrated(nn.Linear):
        def get_extra_state(self):
            return {}

        def set_extra_state(self, state):
            self.calibration = state

    codes = torch.tensor([[1.0, -3.0]]).to(torch.float8_e4m3fn)
    state = {"weight": codes, "weight_scale": torch.tensor(0.25), "_extra_state": {"amax": 7.5}}
    model = Calibrated(2, 1, bias=False)
    assert pt.load_into(model, saved({"model": state}), root="auto") == ([], [])
    assert (model.weight.tolist(), model.calibration) == ([[0.25, -0.75]], {"amax": 7.5})
