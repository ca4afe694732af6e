"""Filling a model, and loading onto a GPU, beside safetensors and torch, in one run, on Linux.

    python benches/serving.py [--folder DIR] [--device cuda]

Each contender takes turns with the peer, in a process of its own, and its values are compared with
those that were saved.
"""

import argparse
import gc
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import files
import measure
import safetensors.torch
import torch

import pthrs.torch

MIB = 1 << 20
# Seconds for which torch's threads may spin after their work, and so slow the next turn.
SPINNING = 0.25


def built(state, device):
    """A module with this state dict's names and shapes, whose memory has been touched."""
    model = torch.nn.Module()
    for name, tensor in state.items():
        module, (*path, last) = model, name.split(".")
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        values = torch.ones(tensor.shape, dtype=tensor.dtype, device=device)
        module.register_parameter(last, torch.nn.Parameter(values))
    return model


def load_into(path, model, device):
    pthrs.torch.load_into(model, path)
    return model.state_dict()


def load_state_dict(load, path, model, device):
    model.load_state_dict(load(path))
    return model.state_dict()


def load(path, model, device):
    return pthrs.torch.load(path, device=device)


def stream(path, model, device):
    with pthrs.torch.open(path) as checkpoint:
        return dict(checkpoint.stream(device=device))


def load_file(path, model, device, **options):
    return safetensors.torch.load_file(path, device=device, **options)


def torch_load(path, model, device, **options):
    return torch.load(path, map_location=device, **options)


# The first of each is the peer that the others are set beside.
FILLING = [
    (
        "load_state_dict(load_file(...))",
        "safetensors",
        partial(load_state_dict, safetensors.torch.load_file),
    ),
    ("load_state_dict(torch.load(...))", "pt", partial(load_state_dict, torch.load)),
    ("load_into, torch file", "pt", load_into),
    ("load_into, safetensors", "safetensors", load_into),
]
LOADING = [
    ("load_file(device=...)", "safetensors", load_file),
    ('load_file(device=..., backend="pread")', "safetensors", partial(load_file, backend="pread")),
    ("torch.load(map_location=...)", "pt", torch_load),
    ("torch.load(map_location=..., mmap=True)", "pt", partial(torch_load, mmap=True)),
    ("pthrs.torch.load, torch file", "pt", load),
    ("pthrs.torch.load, safetensors", "safetensors", load),
    ("stream, torch file", "pt", stream),
]


def resident(field):
    with open("/proc/self/status") as file:
        return int(file.read().partition(f"{field}:")[2].split()[0]) << 10


class Contender:
    """A call gives a turn's seconds and its rise in the host's peak memory."""

    def __init__(self, work, path, reference, device, fills):
        self.work, self.path, self.reference = work, path, reference
        self.device, self.fills, self.model, self.is_first = device, fills, None, True

    def __call__(self):
        device = self.device
        if self.is_first:
            self.model = built(self.wanted(), device) if self.fills else None
            torch.ones(1, device=device).cpu()
            measure.sequential_read(self.path)
        gc.collect()
        time.sleep(SPINNING)
        Path("/proc/self/clear_refs").write_text("5")
        before, start = resident("VmRSS"), time.perf_counter()
        result = self.work(self.path, self.model, device)
        if device != "cpu":
            torch.cuda.synchronize()
        figures = time.perf_counter() - start, resident("VmHWM") - before
        if self.is_first:
            self.check(result)
        self.is_first = False
        del result
        if device != "cpu":
            torch.cuda.empty_cache()  # A server's one load has to allocate too.
        return figures

    def wanted(self):
        return torch.load(self.reference, mmap=True)

    def check(self, result):
        wanted = self.wanted()
        assert result.keys() == wanted.keys()
        for name, tensor in result.items():
            assert tensor.device.type == torch.device(self.device).type, name
            assert torch.equal(tensor, wanted[name].to(self.device)), name


def race(cases, file, device, fills, repeats):
    print("| Call | ms | Beside | Its ms | Times as fast | Middle half | First, ms | Host MiB |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    peer, *others = (
        (label, Contender(work, file(suffix), file("pt"), device, fills))
        for label, suffix, work in cases
    )
    for label, contender in others:
        seconds, rises = measure.in_turns([contender, peer[1]], 1 + repeats).transpose(2, 0, 1)
        cells = [
            measure.compared(peer[0], *seconds[:, 1:]),
            "{:.0f} beside {:.0f}".format(*seconds[:, 0] * 1e3),
            "{:.0f} beside {:.0f}".format(*rises.max(axis=1) / MIB),
        ]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="keep the files here between runs")
    parser.add_argument("--device", default="cpu", help="a GPU reads 8 GB, and the CPU 1 GB")
    parser.add_argument("--repeats", type=int, default=41)
    args = parser.parse_args()

    peers = ", ".join(f"{name} {version(name)}" for name in ("torch", "safetensors"))
    print(f"{pthrs.build_info()}; {peers}\n")
    with tempfile.TemporaryDirectory() as scratch:
        large = "float16" if args.device == "cpu" else "huge"

        def file(stem, suffix):
            return files.path(args.folder or Path(scratch), f"{stem}.{suffix}")

        if args.device != "cpu":
            race(LOADING, partial(file, large), args.device, False, args.repeats)
        for stem in (large, "experts"):
            print(f"Into a model: {stem}\n")
            race(FILLING, partial(file, stem), args.device, True, args.repeats)


if __name__ == "__main__":
    main()
