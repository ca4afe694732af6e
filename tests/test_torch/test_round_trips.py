"""Seeded nested checkpoints come back from pthrs as they do from `torch.load`."""

import random
import warnings

import numpy as np
import pytest

import pthrs
from support import generate, kinds, nested
from support.likeness import assert_alike

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("ignore::UserWarning", "error::pthrs.CheckpointWarning"),
]


@pytest.fixture
def pt(torch, external):
    return external.module("pthrs.torch")


@pytest.fixture
def saved(torch, tmp_path):
    """Gives each seed's file. With `covered`, it has a tensor over all of each storage."""

    def files(*, classes, covered=True, without=()):
        for seed in generate.seeds(40):
            print("seed", seed)
            maker = nested.Maker(rng := random.Random(seed), classes, without)
            value = [maker.value(), maker.bases if covered else None]
            options = {"_use_new_zipfile_serialization": rng.random() < 0.75}
            options["pickle_protocol"] = rng.choice([2, 2, 3, 4, 5]) if classes else 2
            torch.save(value, path := tmp_path / f"{seed}.pt", **options)
            yield path

    return files


@pytest.mark.parametrize("covered", [True, False])
def test_a_rewrite_loads_as_its_source_does(torch, saved, covered):
    for path in saved(classes=True, covered=covered):
        (out,) = pthrs.rewrite(path, path.with_suffix(".out.pt"))
        both = (torch.load(each, weights_only=False) for each in (out, path))
        assert_alike(*both, layouts=covered)


@pytest.mark.parametrize("mmap", [False, True])
def test_load_object_equals_weights_only(torch, pt, saved, mmap):
    for path in saved(classes=False, covered=False):
        assert_alike(pt.load_object(path, mmap=mmap), torch.load(path, weights_only=True))


def test_what_weights_only_accepts_is_the_same_when_plain(torch, pt, saved):
    for path in saved(classes=False):
        (out,) = pthrs.rewrite(path, path.with_suffix(".out.pt"), plain=True)
        wanted = torch.load(path, weights_only=True)
        assert_alike(torch.load(out, weights_only=True), wanted)
        assert_alike(pt.load_object(path, plain=True), wanted)


def test_weights_only_accepts_any_plain_rewrite(torch, pt, saved):
    for path in saved(classes=True):
        with warnings.catch_warnings(action="ignore"):
            (out,) = pthrs.rewrite(path, path.with_suffix(".out.pt"), plain=True)
            direct = pt.load_object(path, plain=True)
        assert_alike(direct, torch.load(out, weights_only=True), layouts=False)


def test_inert_objects_are_saved_as_what_they_stand_for(torch, pt, saved):
    # `load_object` warns that it leaves out a state that a function sets.
    for path in saved(classes=True, without=(kinds.SetByFunction,)):
        (out,) = pt.save_object(pt.load_object(path), path.with_suffix(".out.pt"))
        assert_alike(*(torch.load(each, weights_only=False) for each in (out, path)))


@pytest.mark.filterwarnings("ignore:.*attributes of tensors")
def test_arrays_are_saved_as_the_tensors_that_they_were(torch, tmp_path):
    layer = torch.nn.Linear(2, 3, dtype=torch.bfloat16)
    layer.bias.note = {"scale": torch.ones(2, dtype=torch.float8_e5m2)}
    marked = torch.zeros(2).requires_grad_()
    marked.unit = torch.Size([3])
    value = {
        "layer": layer,
        "state": layer.state_dict(),
        "frozen": torch.nn.Parameter(torch.ones(2), requires_grad=False),
        "marked": marked,
        "sparse": torch.eye(3).to_sparse(),
        "storage": torch.arange(3).storage(),
        "random": np.random.RandomState(0).get_state(),
    }
    torch.save(value, path := tmp_path / "a.pt")
    (out,) = pthrs.save_object(pthrs.load_object(path), tmp_path / "b.pt")
    assert_alike(*(torch.load(each, weights_only=False) for each in (out, path)))


def test_save_object_equals_torch_save(torch, pt, saved):
    for path in saved(classes=True):
        value = torch.load(path, weights_only=False)
        (out,) = pt.save_object(value, path.with_suffix(".out.pt"))
        assert_alike(torch.load(out, weights_only=False), value)


def test_a_plain_tensor_can_be_marked_dynamic_again(torch, external, tmp_path):
    dynamo, parts = external.module("torch._dynamo"), [torch.ones(2), torch.zeros(3)]
    dynamo.mark_dynamic(dense := torch.arange(3.0), 0)
    jagged = torch.nested.nested_tensor(parts, layout=torch.jagged)
    torch.save([dense, jagged], path := tmp_path / "a.pt")
    with pytest.warns(pthrs.CheckpointWarning, match="hints for torch.compile"):
        pthrs.rewrite(path, path, plain=True, overwrite=True)
    dense, jagged = torch.load(path, weights_only=True)
    dynamo.mark_dynamic(dense, 0)
    assert [each.tolist() for each in (dense, *jagged.unbind())] == [[0, 1, 2], [1, 1], [0, 0, 0]]
