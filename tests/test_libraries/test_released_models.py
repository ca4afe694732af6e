"""From a training run to a folder that `from_pretrained` loads, and what a commit shows it."""

import contextlib
import errno
import itertools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import pthrs
from support import trainers
from support.writing import before_each_step

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
SHARDS = pthrs.MaxShardSize("6kB")


@pytest.fixture
def torch(library):
    library("torch").manual_seed(0)
    return library("torch")


@pytest.fixture
def transformers(library, torch):
    return library("transformers")


def llama(transformers, **settings):
    config = transformers.LlamaConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        vocab_size=32,
        tie_word_embeddings=True,
        **settings,
    )
    return transformers.LlamaForCausalLM(config).eval()


def save_base(transformers, model, folder):
    model.save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


@pytest.fixture
def base(transformers, tmp_path):
    return save_base(transformers, llama(transformers), tmp_path / "base")


def from_pretrained(transformers, folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@pytest.fixture
def assert_released(torch, transformers):
    """The folder has this model in bfloat16, and the base's tokenizer."""

    def check(folder, model):
        released = from_pretrained(transformers, folder)
        assert released.dtype == torch.bfloat16
        model.save_pretrained(folder.with_name("reference"))
        reference = type(model).from_pretrained(folder.with_name("reference"), dtype=torch.bfloat16)
        tokens = torch.tensor([[3, 9, 4, 20]])
        assert torch.equal(released(tokens).logits, reference(tokens).logits)
        assert transformers.AutoTokenizer.from_pretrained(folder)("b a").input_ids == [2, 6, 5, 3]

    return check


def test_a_lightning_checkpoint_on_the_command_line(
    library, torch, transformers, base, assert_released, tmp_path
):
    lightning = library("lightning")

    class Tuner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = from_pretrained(transformers, base).train()

        def training_step(self, tokens):
            return self.net(tokens, labels=tokens).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.1)

    tuner = Tuner()
    trainer = lightning.Trainer(default_root_dir=tmp_path, max_steps=2, accelerator="cpu")
    trainer.fit(tuner, torch.utils.data.DataLoader(torch.randint(32, (2, 6))))
    trainer.save_checkpoint(tmp_path / "last.ckpt")

    arguments = ["convert", "last.ckpt", "out", "--like", "base", "--dtype", "bf16"]
    subprocess.run([sys.executable, "-m", "pthrs", *arguments], cwd=tmp_path, check=True)
    assert_released(tmp_path / "out", tuner.net)


def test_a_trainers_checkpoint(torch, transformers, base, assert_released, tmp_path):
    model = from_pretrained(transformers, base)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 6))]
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, learning_rate=0.1, use_cpu=True, report_to=[]
    )
    transformers.Trainer(model, arguments, train_dataset=data).train()
    pthrs.convert(tmp_path / "run/checkpoint-2", tmp_path / "out", like=base, dtype="bf16")
    assert_released(tmp_path / "out", model)
    assert not (tmp_path / "out/optimizer.pt").exists()


def test_a_distributed_checkpoint_of_a_compiled_model(
    library, torch, transformers, base, assert_released, tmp_path
):
    model = llama(transformers)
    state = {"app": {"model": torch.compile(model).state_dict(), "step": torch.tensor(3)}}
    library("torch.distributed.checkpoint").save(
        state, checkpoint_id=tmp_path / "dcp", no_dist=True
    )
    pthrs.convert(tmp_path / "dcp", tmp_path / "out", like=base, dtype="bf16", policy=SHARDS)
    assert_released(tmp_path / "out", model)


@pytest.mark.parametrize("name", ["zero3_transformers", "fsdp2_transformers"])
def test_a_trainers_ranks(name, torch, transformers, tmp_path):
    config = transformers.AutoConfig.from_pretrained(trainers.FOLDER / "values")
    untrained = transformers.AutoModelForCausalLM.from_config(config)
    base = save_base(transformers, untrained, tmp_path / "base")
    pthrs.convert(trainers.SAMPLES[name].path, tmp_path / "out", like=base)
    tokens, logits = map(torch.from_numpy, trainers.values("outputs").values())
    released = from_pretrained(transformers, tmp_path / "out")
    torch.testing.assert_close(released(tokens).logits, logits)


def test_renaming_by_prefix(torch, transformers, base, tmp_path):
    model = llama(transformers)
    state = {f"net.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save(state, tmp_path / "wrapped.pt")
    (base / "model.safetensors").unlink()
    pthrs.rewrite(tmp_path / "wrapped.pt", base / "pytorch_model.bin", rename={"net.": ""})
    torch.testing.assert_close(from_pretrained(transformers, base).state_dict(), model.state_dict())


def test_an_average_saved_from_an_iterator(torch, transformers, base, assert_released, tmp_path):
    first = from_pretrained(transformers, base)
    second = llama(transformers)
    with pthrs.open(base) as checkpoint:
        others = second.state_dict()
        mean = ((name, (array + others[name].numpy()) / 2) for name, array in checkpoint.stream())
        pthrs.save(mean, tmp_path / "out", like=base, dtype="bf16")
    for parameter, other in zip(first.parameters(), second.parameters(), strict=True):
        parameter.data = (parameter.data + other.data) / 2
    assert_released(tmp_path / "out", first)


def test_the_model_of_a_save_that_was_cut_short(
    torch, transformers, base, assert_released, tmp_path
):
    model = llama(transformers)
    path = tmp_path / "last.ckpt"
    torch.save({"model": model.state_dict(), "moments": torch.ones(100_000)}, path)
    path.write_bytes(path.read_bytes()[:-200_000])
    with pytest.raises(pthrs.CheckpointError, match="skip"):
        pthrs.convert(path, tmp_path / "out", like=base, dtype="bf16")
    pthrs.convert(path, tmp_path / "out", like=base, dtype="bf16", errors="skip")
    assert_released(tmp_path / "out", model)


class Versions:
    """Saves of a model that differ in weights, config and files, and which of them a folder is."""

    def __init__(self, torch, transformers, folder, *, same_config):
        self._torch = torch
        self._transformers = transformers
        self.folders = {}
        self._models = {}
        for number, name in enumerate(("old", "new", "rival")):
            model = llama(transformers, rms_norm_eps=1e-6 if same_config else 10.0**-number)
            model.save_pretrained(folder / name, max_shard_size="6kB")
            self.folders[name] = folder / name
            self._models[name] = model

    def in_folder(self, folder):
        """The version that transformers loads, or None if it finds no weights. Never a mixture."""
        if not any(folder.glob("*model.[sb]*")):
            return None
        loaded = from_pretrained(self._transformers, folder)
        tokens = self._torch.tensor([[3, 9, 4, 20]])
        logits = loaded(tokens).logits
        (name,) = [n for n, model in self._models.items() if model(tokens).logits.equal(logits)]
        return name


@pytest.mark.parametrize("keywords", [{}, {"format": "torch"}], ids=["shards", "another format"])
def test_a_kill_at_any_step_shows_no_mixture(keywords, torch, transformers, tmp_path, monkeypatch):
    versions = Versions(torch, transformers, tmp_path, same_config=False)
    folder = versions.folders["old"]
    seen = []
    before_each_step(monkeypatch, lambda: seen.append(versions.in_folder(folder)))
    pthrs.rewrite(versions.folders["new"], folder, overwrite=True, **keywords)
    assert [name for name, _ in itertools.groupby(seen)] == ["old", None, "new"]


def test_when_only_weights_change_a_model_loads_at_every_step(
    torch, transformers, tmp_path, monkeypatch
):
    versions = Versions(torch, transformers, tmp_path, same_config=True)
    folder = versions.folders["old"]
    seen = []
    before_each_step(monkeypatch, lambda: seen.append(versions.in_folder(folder)))
    pthrs.convert(versions.folders["new"], folder, policy=SHARDS, overwrite=True)
    assert [name for name, _ in itertools.groupby(seen)] == ["old", "new"]


def test_a_full_disk_at_any_step_leaves_a_whole_model(torch, transformers, tmp_path):
    versions = Versions(torch, transformers, tmp_path, same_config=False)
    outcomes = set()
    for failing in itertools.count():
        folder = shutil.copytree(versions.folders["old"], tmp_path / str(failing))
        steps = itertools.count()

        def fail(steps=steps, failing=failing):
            if next(steps) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(OSError):
            before_each_step(patch, fail)
            pthrs.rewrite(versions.folders["new"], folder, overwrite=True)
        outcomes.add(versions.in_folder(folder))
        if next(steps) <= failing:
            break
    assert outcomes == {"old", "new"}


def test_two_writers_leave_the_model_of_one(torch, transformers, tmp_path):
    versions = Versions(torch, transformers, tmp_path, same_config=False)
    folder = versions.folders["old"]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            writers = [
                pool.submit(pthrs.rewrite, versions.folders[name], folder, overwrite=True)
                for name in ("new", "rival")
            ]
            for writer in writers:
                writer.result()
            assert versions.in_folder(folder) in ("new", "rival")
