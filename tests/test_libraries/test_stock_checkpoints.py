"""What trainers save by default passes `check(allow="common")`."""

import subprocess
import sys

import pthrs

# DeepSpeed and FSDP2 need a process group, so they get a process of their own.
DISTRIBUTED = """
import os, sys
folder = sys.argv[1]
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR="cpu")
import deepspeed, torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=0, world_size=1)
# Its shared-memory collectives would be compiled on first use.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

model = fully_shard(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.ones(4)).sum().backward()
optimizer.step()
state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
dcp.save(state | {"step": 1}, checkpoint_id=f"{folder}/dcp")
torch.save(state, f"{folder}/fsdp2.pt")

for stage in (1, 2, 3):
    model = torch.nn.Linear(4, 4)
    config = {"train_batch_size": 1, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.ones(1, 4)).sum())
    engine.step()
    engine.save_checkpoint(f"{folder}/zero{stage}")
"""


def assert_passes(source):
    result = pthrs.check(source, allow="common")
    assert ([found.name for found in result.refused], result.problems) == ([], ())
    assert not pthrs.check(source).ok


def test_a_trainers_checkpoint(library, tmp_path):
    torch = library("torch")
    transformers = library("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    tokens = torch.arange(4)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=[{"input_ids": tokens, "labels": tokens}],
    ).train()
    assert_passes(tmp_path / "checkpoint-1")


def test_a_lightning_checkpoint_with_the_usual_hyperparameters(library, tmp_path):
    torch = library("torch")
    lightning = library("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, args, folder):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

    trainer = lightning.Trainer(default_root_dir=tmp_path, max_steps=1, accelerator="cpu")
    trainer.fit(
        Model(library("argparse").Namespace(lr=0.1), tmp_path),
        torch.utils.data.DataLoader(torch.ones(1, 2)),
    )
    assert_passes(tmp_path)


def test_the_checkpoints_of_deepspeed_and_fsdp2(library, tmp_path):
    library("deepspeed")
    subprocess.run([sys.executable, "-c", DISTRIBUTED, tmp_path], check=True)
    for name in ("dcp", "fsdp2.pt", "zero1", "zero2", "zero3"):
        assert_passes(tmp_path / name)
