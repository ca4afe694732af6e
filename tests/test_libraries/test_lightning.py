"""Lightning resumes from what `rewrite` writes, and loads it when it is stripped."""

import argparse
import pickle
from types import SimpleNamespace

import pytest

import pthrs
from support import cli


@pytest.fixture(scope="module")
def run(library, tmp_path_factory):
    """A model, its checkpoint after two epochs, and its weights two epochs on from that."""
    torch, lightning = library("torch"), library("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, width, settings):
            super().__init__()
            self.save_hyperparameters()
            nn = torch.nn
            self.net = nn.Sequential(
                nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 1)
            )

        def training_step(self, batch, _):
            self.log("loss", loss := (self.net(batch[0]) - batch[1]).square().mean())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)]

    torch.manual_seed(0)
    folder, batches = tmp_path_factory.mktemp("lightning"), torch.randn(3, 8, 5)
    data = torch.utils.data.DataLoader([(b[:, :4], b[:, 4:]) for b in batches], batch_size=None)

    def fit(epochs, settings, checkpoint=None, weights_only=False):
        stopping = lightning.pytorch.callbacks.EarlyStopping("loss", patience=9)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", callbacks=[stopping], **quiet
        )
        trainer.fit(Model(6, settings), data, ckpt_path=checkpoint, weights_only=weights_only)
        return trainer

    def resumed(checkpoint, weights_only=False):
        trainer = fit(4, None, checkpoint, weights_only)
        return trainer.global_step, trainer.model.state_dict(), trainer.optimizers[0].state_dict()

    settings = argparse.Namespace(name="tiny", data=library("omegaconf").DictConfig({"size": [8]}))
    fit(2, settings).save_checkpoint(path := folder / "last.ckpt")
    return SimpleNamespace(torch=torch, Model=Model, path=path, resumed=resumed, end=resumed(path))


def assert_same_training(run, result):
    assert result[0] == run.end[0] == 12
    run.torch.testing.assert_close(result[1], run.end[1], rtol=0, atol=0)
    run.torch.testing.assert_close(result[2]["state"], run.end[2]["state"], rtol=0, atol=0)
    assert result[2]["param_groups"] == run.end[2]["param_groups"]


def test_it_resumes_as_from_the_original(run, backend, tmp_path):
    (path,) = pthrs.rewrite(run.path, tmp_path / "copy.ckpt")
    assert_same_training(run, run.resumed(path))


def test_it_resumes_under_weights_only_from_a_plain_one(run, tmp_path):
    with pytest.raises(pickle.UnpicklingError):
        run.resumed(run.path, weights_only=True)
    with pytest.warns(pthrs.CheckpointWarning, match="Namespace"):
        (path,) = pthrs.rewrite(run.path, tmp_path / "plain.ckpt", plain=True)
    assert_same_training(run, run.resumed(path, weights_only=True))


def test_it_loads_a_stripped_one_with_its_hyperparameters(run, tmp_path):
    flags = "--drop", "optimizer_states", "--drop", "lr_schedulers", "--dtype", "bf16", "--plain"
    path = tmp_path / "small.ckpt"
    assert cli.run("rewrite", run.path, path, *flags).status == 0
    model = run.Model.load_from_checkpoint(path, weights_only=True)
    original = run.Model.load_from_checkpoint(run.path, weights_only=False).bfloat16().float()
    run.torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert model.hparams.settings == {"name": "tiny", "data": {"size": [8]}}
    with pytest.raises(KeyError, match="contains only the model"):
        run.resumed(path)
