"""Looking into checkpoints, from Python and from the command line."""

import subprocess
import sys
import zipfile

import torch
from inputs import File, Output
from measure import Call, Peer, Race

import pthrs


def largest_values(path):
    return {row.name: float(row.max) for row in pthrs.stats(path).tensors}


def largest_values_in_torch(path):
    """Work out what `stats` does, and return one figure for each tensor to compare."""
    largest = {}
    for name, tensor in torch.load(path, mmap=True).items():
        values = tensor.float()
        values.isfinite().sum()
        values.count_nonzero()
        torch.std_mean(values)
        largest[name] = float(values.aminmax().max)
    return largest


def diff_in_torch(old_path, new_path):
    old = torch.load(old_path, mmap=True)
    new = torch.load(new_path, mmap=True)
    gaps = ((old[name].float() - new[name].float()).abs_() for name in old)
    return [(gap.max(), gap.count_nonzero()) for gap in gaps]


def check_in_torch(path):
    torch.serialization.get_unsafe_globals_in_checkpoint(path)
    test_zip(path)


def test_zip(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def verify(path):
    with pthrs.open(path) as checkpoint:
        checkpoint.verify()


def structure(path):
    with pthrs.open(path) as checkpoint:
        return checkpoint.structure()


def list_zip(path):
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def stats(title, name, target=1):
    peer = Peer("the same in torch", Call(largest_values_in_torch, File(name)))
    return Race(title, Call(largest_values, File(name)), peer, target)


def diff(title, old, new, target=1):
    peer = Peer("the same in torch", Call(diff_in_torch, File(old), File(new)))
    return Race(title, Call(pthrs.diff, File(old), File(new)), peer, target, compare=False)


def check(title, name):
    peer = Peer("torch's list of globals, testzip", Call(check_in_torch, File(name)))
    return Race(title, Call(pthrs.check, File(name)), peer, compare=False)


def command(name, *arguments):
    """A command's time, mostly that of starting, beside the least that a NumPy script takes."""
    call = Call(python, "-m", "pthrs", name, File("cnn.pt"), *arguments)
    return Race(f"command: pthrs {name}", call, IMPORT_NUMPY, target=None, compare=False)


IMPORT_NUMPY = Peer("python -c 'import numpy'", Call(python, "-c", "import numpy"))

ROWS = [
    stats("stats: tiny", "tiny.pt"),
    stats("stats: CNN", "cnn.pt"),
    stats("stats: bfloat16", "medium_bfloat16.pt", target=1.5),
    stats("stats: thousands", "experts.pt"),
    diff("diff: tiny", "tiny.pt", "tiny.pt"),
    diff("diff: bfloat16", "medium_bfloat16.pt", "medium_fine_tuned.pt", target=2),
    diff("diff: thousands", "experts.pt", "experts.pt"),
    check("check: tiny", "tiny.pt"),
    check("check: large", "large.pt"),
    check("check: thousands", "experts.pt"),
    Race(
        "verify: large",
        Call(verify, File("large.pt")),
        Peer("zipfile's testzip", Call(test_zip, File("large.pt"))),
    ),
    Race(
        "structure: thousands",
        Call(structure, File("experts.pt")),
        Peer("torch.load(mmap=True)", Call(torch.load, File("experts.pt"), mmap=True)),
        compare=False,
    ),
    Race(
        "members: thousands",
        Call(pthrs.members, File("experts.pt")),
        Peer("zipfile's namelist", Call(list_zip, File("experts.pt"))),
        compare=False,
    ),
    Race("command: import pthrs", Call(python, "-c", "import pthrs"), IMPORT_NUMPY, target=None),
    command("ls"),
    command("show"),
    command("check"),
    command("stats"),
    command("diff", File("cnn.pt")),
    command("convert", Output("model.safetensors")),
    command("rewrite", Output("model.pt")),
]
