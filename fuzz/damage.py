"""What can happen to a folder, whose files are a mapping of names to contents."""

import json_text
import layouts
import mutations
import numpy as np
import tensor_files
from grammar import DTYPES, EDGES, Grammar

from support import forge

FRAME = b"\x95"
#: Files that an index or metadata might name. `folders.py` puts one beside the folder.
PLACES = ["../outside.bin", "..\\outside.bin", "unet/../../outside.bin", ".", "unet", "x" * 300]
NAMES = [
    *(".metadata", "__0.metadata", "__2.metadata", "__5_0.distcp", "data.pkl", "version"),
    *("model.safetensors", "model.fp16.safetensors", "pytorch_model.bin", "a.index.json"),
    *("model.safetensors.index.json", "model.safetensors.index.fp16.json", "model_index.json"),
    *("model-00002-of-00003.safetensors", "shard-00009-model-00001-of-00002.safetensors"),
    *("archive_format", "model.bin.safetensors", "\udcff.safetensors", "[a]*.pt"),
]
WORDS = ["weight_map", "saved_offsets", *PLACES, *map(layouts.dotted, layouts.PATHS)]


def lose(files, name, rng):
    """Remove a file, or cut it short."""
    data = files.pop(name)
    if rng.random() < 0.5:
        files[name] = data[: len(data) * rng.randrange(256) // 256]


def garble(files, rng):
    """Change what one file says, or where it is."""
    described = [name for name in files if name.endswith((".metadata", ".json"))]
    name = rng.choice(sorted(described if described and rng.random() < 0.7 else files))
    data, others = files[name], sorted(other.rpartition("/")[2] for other in files)
    match rng.randrange(12):
        case 0:
            new = rng.choice(["", "", *layouts.SUBFOLDERS]) + rng.choice(NAMES)
            files[new] = files.pop(name) if rng.random() < 0.5 else data
        case 1:
            files[name] = files[rng.choice(sorted(files))]
        case 2 if data:
            at = rng.randrange(len(data))
            files[name] = data[:at] + rng.randbytes(1) + data[at + 1 :]
        case 3:
            files[name] = _odd_shard(rng)
        case _ if data[:1] == b"{":
            files[name] = json_text.mutate(data, rng, WORDS + others + [f"./{others[0]}"])
        case _ if data[8:9] == b"{":
            files[name] = tensor_files.changed(data, rng, tensor_files.WORDS + WORDS)
        case _ if data[:1] == b"\x80":
            files[name] = _pickle(data, rng, PLACES + others)
        case _:
            lose(files, name, rng)


def spoil_rank(rank, rng):
    """Change what one rank of a distributed checkpoint is about to write."""
    grammar, name = Grammar(rng), rng.choice([*rank.items, "new"])
    kind, shape = rng.randrange(5), rng.choice([(), (2,), (2, 2), (0, 2)])
    if kind < 3:
        rank.places = [place for place in rank.places if place[0]["fqn"] != name]
    match kind:
        case 0:
            rank.value(name, grammar.value())
        case 1 | 2:
            dtype = rng.choice([None, "qint8", "float32", rng.choice(list(DTYPES))])
            scheme = forge.Name("torch.per_tensor_affine"), 0.5, 1
            quantized = grammar.call("_qtensor", *grammar.base("qint8", shape), scheme, False, {})
            stored = rng.choice([grammar.tensor(), grammar.strided(shape), quantized])
            offsets = [(2 * at, 0)[: len(shape)] for at in range(rng.randrange(3))]
            whole = tuple(n * len(offsets) for n in shape[:1]) + shape[1:]
            pieces = [(corner, np.empty(shape), stored) for corner in offsets]
            rank.tensor(name, rng.choice([whole, whole, grammar.shape()]), pieces, dtype)
        case 3:
            steps = rng.choices(["a", "c", "w", 0, rng.choice(EDGES)], k=rng.choice([1, 2, 3, 60]))
            rank.value(layouts.dotted(steps), grammar.strided(), *steps)
        case 4 if rank.places:
            index, place = rng.choice(rank.places)
            transform = rng.choice(["stream.zstd/1", "other", None])
            change = rng.choice(
                [{"transform_descriptors": [transform]}, rng.choice(rank.places)[1]]
            )
            if rng.random() < 0.5:
                place |= change
            else:
                rank.places.append((index, place | change))


def _odd_shard(rng):
    """Any checkpoint at all, perhaps under a key that an index lists."""
    key, value = layouts.dotted(rng.choice(layouts.PATHS)), Grammar(rng).value()
    return forge.checkpoint(rng.choice([{key: value}, {key: [value]}, value]))


def _pickle(data, rng, files):
    parts = [part for part in mutations.opcodes(data) if part[:1] != FRAME]
    numbers = [at for at, part in enumerate(parts) if part[:1] in (b"J", b"K", b"M")]
    paths = [at for at, part in enumerate(parts) if part.endswith(b".distcp")]
    match rng.randrange(5):
        case 0 | 1 if numbers:
            at = rng.choice(numbers)
            old = int.from_bytes(parts[at][1:], "little")
            new = rng.choice([old + 1, old - 1, 0, rng.choice(EDGES)])
        case 2 if paths:
            at, new = rng.choice(paths), rng.choice(files)
        case _:
            return mutations.mutate_pickle(b"".join(parts), rng)
    parts[at] = forge.dumps(new)[2:-1]
    return b"".join(parts)
