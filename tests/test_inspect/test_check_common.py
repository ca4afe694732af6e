"""`check(allow="common")`. The pickles here are never unpickled."""

import argparse
import collections
import datetime
import pathlib
import pickle
import types

import numpy as np
import pytest

import pthrs
from support import forge, trainers, uploads

ARGUMENTS = "transformers.training_args.TrainingArguments"
GLOBAL = b"ctransformers.training_args\nTrainingArguments\n"
STACK_GLOBAL = (
    uploads.text(b"transformers.training_args") + uploads.text(b"TrainingArguments") + b"\x93"
)
INSTANCE = b")\x81}b"
LONG_LIST = pickle.dumps(list(range(20_000)), 2)[2:-1] + b"0"


def refused(source):
    result = pthrs.check(source, allow="common")
    assert result.problems == ()
    return [found.name for found in result.refused]


@pytest.mark.parametrize("protocol", range(6))
def test_everyday_data_passes(protocol):
    value = [
        argparse.Namespace(folder=pathlib.Path("runs"), span=range(3), index=np.s_[..., 1:]),
        types.SimpleNamespace(started=datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)),
        collections.defaultdict(list, recent=collections.deque([b"", frozenset()])),
        np.random.RandomState(0).get_state(),
        np.float32(0.5),
    ]
    data = pickle.dumps(value, protocol)
    assert refused(data) == []
    assert not pthrs.check(data).ok


@pytest.mark.parametrize("name", [name for name in trainers.SAMPLES if name != "sharded_tensor"])
def test_what_trainers_saved_passes(name):
    assert refused(trainers.SAMPLES[name].path) == []


@pytest.mark.parametrize(
    "name",
    [
        "argparse.FileType",
        "argparse.Namespace.__init__",
        "builtins.getattr",
        "builtins.type",
        "functools.partial",
        "numpy.load",
        "numpy.ndarray.tofile",
        "pathlib.Path.touch",
        "torch.distributed.checkpoint.load",
        "torch.storage._load_from_bytes",
    ],
)
def test_its_names_are_exact(name):
    assert refused(forge.dumps(forge.Name(name))) == [name]


@pytest.mark.parametrize("start", [b"", LONG_LIST], ids=["short", "long"])
@pytest.mark.parametrize("named", [GLOBAL, STACK_GLOBAL], ids=["global", "stack"])
def test_a_class_whose_constructor_does_work_passes_only_if_it_is_never_called(start, named):
    start = b"\x80\x02" + start + named + b"q\xf0"
    assert refused(start + INSTANCE + b"h\xf0" + INSTANCE + b".") == []
    uses = {
        "called": b")R",
        "called from the memo": INSTANCE + b"h\xf0)R",
        "called as a copy": b"2" + INSTANCE + b"0)R",
        "called by name": INSTANCE + b"(i" + GLOBAL[1:],
        "called from a later pickle": INSTANCE + b".h\xf0)R",
        "given to another": INSTANCE + b"ccollections\ndefaultdict\nh\xf0\x85R",
    }
    for how, use in uses.items():
        assert refused(start + use + b".") == [ARGUMENTS], how
    assert pthrs.check(start + b")R.", allow=["common", ARGUMENTS]).ok
