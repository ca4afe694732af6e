"""Sound folders of weights, each set with values of its own, as their libraries lay them out."""

import json
import math
from dataclasses import dataclass, field

import numpy as np
import safetensors.numpy

from support import folders, forge

#: The stems of safetensors and of torch files in transformers, diffusers and peft.
FAMILIES = [("model", "pytorch_model"), ("diffusion_pytorch_model",) * 2, ("adapter_model",) * 2]
SUBFOLDERS = ["unet/", "2_Dense/", "vae/"]
PATHS = [("w",), ("a", "b"), ("a", "c", 0), ("a", "c", 2), ("é.x",), ("model", "w")]
#: What lies beside weights, and is not weights.
CLUTTER = {
    "config.json": b"{}",
    "README.md": b"# A model",
    ".gitattributes": b"*.bin filter=lfs",
    "._model.safetensors": b"\0\5\26\7",
    "logs/events.0": b"",
    "training_args.bin": forge.checkpoint(forge.Call("transformers.Arguments", state={"a": 1})),
    "optimizer.pt": forge.checkpoint({"state": forge.tensor(np.ones(2, "f4"))}),
    "rng_state_0.pth": forge.checkpoint({"cpu": forge.tensor(np.ones(2, "u1"))}),
    "data.pkl": forge.dumps([1]),
}


@dataclass
class Weights:
    """One whole set of tensors."""

    #: "hub", "loose" (a file of any name), "offsets" or "dcp".
    kind: str
    arrays: dict
    files: dict = field(default_factory=dict)
    below: str = ""
    family: int | None = None
    variant: str | None = None
    #: The libraries take the lowest.
    preference: int = 0

    def clashes(self, other):
        """Whether they would make one broken set. torch joins saved offsets to any safetensors."""
        kinds = {self.kind, other.kind}
        joined = kinds == {"dcp"} or ("offsets" in kinds and "dcp" not in kinds)
        return (joined and self.below == other.below) or not self.files.keys().isdisjoint(
            other.files
        )


class Layouts:
    def __init__(self, rng, scratch):
        self.rng, self.pick, self.scratch, self.next = rng, rng.choice, scratch, 1

    def arrays(self):
        made = {}
        for path in self.rng.sample(PATHS, self.rng.randint(1, 4)):
            # The first has elements, which tell this set from the others.
            shape = self.rng.choices([1, 2, 3, 4] + [0] * bool(made), k=self.rng.randint(0, 3))
            values = self.next + np.arange(math.prod(shape), dtype=self.pick(["f4", "i8", "u2"]))
            made[dotted(path)], self.next = values.reshape(shape), self.next + values.size
        return made

    def cut(self, array, depth=0):
        """Pieces that tile an array, each with its offsets."""
        axes = [axis for axis, length in enumerate(array.shape) if length > 1]
        if not axes or not array.size or depth > 2 or self.rng.random() < 0.3:
            return [((0,) * array.ndim, array.copy())]
        axis = self.pick(axes)
        at = self.rng.randrange(1, array.shape[axis])
        first, second = (self.cut(part, depth + 1) for part in np.split(array, [at], axis))
        return first + [((*o[:axis], o[axis] + at, *o[axis + 1 :]), part) for o, part in second]

    def file(self, arrays, suffix):
        if suffix == "safetensors":
            return safetensors.numpy.save(arrays, {"format": "pt"})
        saved = {n: v if isinstance(v, dict) else forge.tensor(v) for n, v in arrays.items()}
        return self.pick([forge.checkpoint] * 3 + [forge.legacy])(saved)

    def hub(self, family):
        is_torch, is_sharded = self.rng.random() < 0.4, self.rng.random() < 0.6
        variant, arrays = self.pick([None, None, None, "fp16", "ema"]), self.arrays()
        stem, suffix = FAMILIES[family][is_torch], "bin" if is_torch else "safetensors"
        tag = f".{variant}" if variant else ""
        # transformers looks for one file before an index, and diffusers after.
        preference = 2 * is_torch + (is_sharded != stem.startswith("diffusion"))
        weights = Weights("hub", arrays, {}, "", family, variant, preference)
        if not is_sharded:
            weights.files[f"{stem}{tag}.{suffix}"] = self.file(arrays, suffix)
            return weights
        if is_torch and self.rng.random() < 0.3:  # a module's extra state, under one key
            scale, self.next = np.array(self.next), self.next + 1
            weights.arrays = arrays | {"state.scale": scale}
            arrays["state"] = {"scale": forge.tensor(scale), "step": 1}
        total, homes = self.rng.randint(1, len(arrays)), {}
        for number in range(total):
            file, names = f"{stem}{tag}-{number + 1:05}-of-{total:05}.{suffix}", [*arrays]
            weights.files[file] = self.file({n: arrays[n] for n in names[number::total]}, suffix)
            homes |= dict.fromkeys(names[number::total], file)
        index = json.dumps({"metadata": {"total_size": 0}, "weight_map": homes})
        weights.files[f"{stem}.{suffix}.index{tag}.json"] = index.encode()
        return weights

    def loose(self):
        name, arrays = self.pick(["lora.safetensors", "x.safetensors", "best.pt"]), self.arrays()
        return Weights("loose", arrays, {name: self.file(arrays, name.partition(".")[2])})

    def offsets(self):
        weights, ranks = Weights("offsets", self.arrays()), {}
        for name, array in weights.arrays.items():
            for rank, piece in enumerate(self.cut(array)):
                ranks.setdefault(rank, {})[name] = piece
        numbered = f"model-{{:05}}-of-{len(ranks):05}"
        stem = self.pick(["shard-{:05}-model-00001-of-00001"] * 3 + [numbered])
        for rank, pieces in ranks.items():
            info = {name: {"saved_offsets": offsets} for name, (offsets, _) in pieces.items()}
            arrays = {name: array for name, (_, array) in pieces.items()}
            data = safetensors.numpy.save(arrays, {"DCP_SHARDING_INFO": json.dumps(info)})
            weights.files[f"{stem.format(rank + 1)}.safetensors"] = data
        return weights

    def dcp(self, spoil=None):
        """With one `.metadata`, or with one for each rank, which lists only its own pieces."""
        weights, count = Weights("dcp", self.arrays()), self.pick([1, 1, 2, 3])
        ranks = [folders.Distributed(f"__{rank}_0.distcp") for rank in range(count)]
        for name, array in weights.arrays.items():
            pieces, copied = self.cut(array), self.rng.random() < 0.2
            dtype = None if array.size and self.rng.random() < 0.1 else array.dtype.name
            for at, rank in enumerate(ranks):
                own = pieces if copied else pieces[at::count]
                rank.tensor(name, array.shape, own, dtype, crc=self.rng.random() < 0.9)
                rank.paths[name] = next(path for path in PATHS if dotted(path) == name)
        if self.rng.random() < 0.5:
            weights.arrays["extra.0"] = array = np.array([self.next])
            for rank in ranks:
                rank.value("step", 5).value("extra", (forge.tensor(array), "text"))
        if spoil:
            spoil(self.pick(ranks), self.rng)
        for at, rank in enumerate(ranks):
            metadata = ".metadata" if count == 1 else f"__{at}.metadata"
            rank.write(self.scratch, metadata)
            for name in (metadata, rank.file):
                weights.files[name] = (self.scratch / name).read_bytes()
        return weights

    def folder(self):
        """Sets of weights, and all the files."""
        sets, files, usual = [], {}, self.rng.randrange(len(FAMILIES))
        for _ in range(self.pick([1, 1, 1, 2, 2, 3, 4])):
            kind = self.pick([None] * (6 if sets else 3) + [self.loose, self.offsets, self.dcp])
            weights = kind() if kind else self.hub(self.pick([usual] * 5 + [0, 1, 2]))
            weights.below = self.pick([""] * (6 if sets else 12) + SUBFOLDERS)
            weights.files = {weights.below + name: data for name, data in weights.files.items()}
            if not any(map(weights.clashes, sets)):
                sets.append(weights)
                files |= weights.files
        for name in self.rng.sample(list(CLUTTER), self.pick([0, 0, 1, 3])):
            files[self.pick(sets).below + name] = CLUTTER[name]
        return sets, files


def dotted(path):
    return ".".join(map(str, path))


def by_torch(name):
    """A fixture that PyTorch or transformers wrote, as files."""
    return {path.name: path.read_bytes() for path in sorted((folders.FOLDER / name).iterdir())}
