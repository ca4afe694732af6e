"""The per-rank folders that `fixtures/ranks/make.py` had trainers save, and the uncut models."""

from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np

import pthrs

from . import fixtures

FOLDER = fixtures.FOLDER / "ranks"
TRAINED = ("scale", "embed.weight", "conv.weight", "conv.bias", "norm.weight", "head.weight")


def values(model):
    with np.load(FOLDER / "values" / f"{model}.npz") as file:
        return dict(file)


def as_bfloat16(array):
    return array.astype(ml_dtypes.bfloat16).astype("float32")


@dataclass(frozen=True)
class Sample:
    folder: str
    format: str
    model: str
    #: What `open` needs beside the folder.
    keywords: dict = field(default_factory=dict)
    #: The weights that the trainer rounded to bfloat16.
    rounded: tuple = ()

    @property
    def path(self):
        return FOLDER / self.folder

    @property
    def flags(self):
        return [f"--{name}={value}" for name, value in self.keywords.items()]

    def entries(self):
        """Each file's bytes, by its path in the folder."""
        files = sorted(filter(Path.is_file, self.path.rglob("*")))
        return {file.relative_to(self.path).as_posix(): file.read_bytes() for file in files}

    def open(self):
        return pthrs.open(self.path, **self.keywords)

    def expected(self):
        """What `pthrs.load` should give, in the order of the model's state dict."""
        return {
            name: as_bfloat16(array) if name in self.rounded else array
            for name, array in values(self.model).items()
        }

    def assert_is_model(self, loaded):
        __tracebackhide__ = True
        fixtures.assert_same(dict(sorted(loaded.items())), dict(sorted(self.expected().items())))


SAMPLES = {
    sample.folder: sample
    for sample in [
        Sample("zero1", "zero", "mixed"),
        Sample("zero1_bf16_optimizer", "zero", "mixed"),
        Sample("zero2_bf16", "zero", "mixed"),
        Sample("zero2_aligned", "zero", "mixed"),
        Sample("zero2_reused", "zero", "reused"),
        Sample("zero3", "zero", "mixed"),
        Sample("zero3_bf16", "zero", "mixed", rounded=TRAINED),
        Sample("zero3_bf16_masters", "zero", "mixed", rounded=TRAINED),
        Sample("zero3_reused", "zero", "reused"),
        Sample("zero3_transformers", "zero", "transformers"),
        Sample("fsdp2", "ranks", "layers"),
        Sample("fsdp2_transformers", "ranks", "transformers"),
        Sample("hsdp", "ranks", "layers"),
        Sample("fsdp2_tp", "ranks", "layers"),
        Sample("sharded_tensor", "ranks", "layers", {"member": "rank*.pt", "root": "model"}),
        Sample("llama2", "llama", "llama"),
        Sample("llama3", "llama", "llama"),
    ]
}
