"""Sharded folders: those that `fixtures/sharded/make.py` wrote with PyTorch, and forged ones."""

import json
import shutil

import numpy as np
import safetensors.numpy

from . import fixtures, forge

FOLDER = fixtures.FOLDER / "sharded"
FORMATS = {
    "dcp": "dcp",
    "dcp_per_rank": "dcp",
    "saved_offsets": "safetensors",
    "hub_bin": "huggingface",
    "hub_safetensors": "huggingface",
}
_CLASSES = "torch.distributed.checkpoint."


def copied(name, parent):
    return shutil.copytree(FOLDER / name, parent / name)


def model():
    """PyTorch's values for the model that every sample holds."""
    with np.load(FOLDER / "values.npz") as file:
        return dict(file)


def assert_is_model(loaded):
    fixtures.assert_same(dict(sorted(loaded.items())), dict(sorted(model().items())))


def saved(arrays):
    """The bytes of a `torch.save` of these arrays."""
    return forge.checkpoint({name: forge.tensor(array) for name, array in arrays.items()})


def on_disk(entries, folder):
    for name, data in entries.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def under(prefix, entries):
    return {prefix + name: data for name, data in entries.items()}


def write_index(folder, weight_map, name="pytorch_model.bin.index.json"):
    (folder / name).write_text(json.dumps({"weight_map": weight_map}))
    return folder / name


def write_pieces(path, **pieces):
    """A safetensors file of `(offsets, array)` pieces."""
    info = {name: {"saved_offsets": offsets} for name, (offsets, _) in pieces.items()}
    arrays = {name: np.ascontiguousarray(array) for name, (_, array) in pieces.items()}
    safetensors.numpy.save_file(arrays, path, {"DCP_SHARDING_INFO": json.dumps(info)})


def _object(name, **state):
    return forge.Call(_CLASSES + name, state=state or None)


class Distributed:
    """A distributed checkpoint, put together item by item. `places` may be edited."""

    def __init__(self, file="__0_0.distcp"):
        self.file, self.data = file, b""
        self.items, self.paths, self.places = {}, {}, []

    def _store(self, data, **index):
        place = {"relative_path": self.file, "offset": len(self.data), "length": len(data)}
        self.places.append((index, place))
        self.data += data

    def value(self, name, value, *path, **zip_options):
        self.items[name] = _object("metadata.BytesStorageMetadata")
        self.paths[name] = path or (name,)
        self._store(forge.checkpoint(value, **zip_options), fqn=name)
        return self

    def tensor(self, name, shape, pieces, dtype="float32", **zip_options):
        """Pieces are `(offsets, array)`, or `(offsets, array, what to save in its place)`."""
        chunks = []
        for offsets, array, *stored in pieces:
            chunks.append(
                _object("metadata.ChunkStorageMetadata", offsets=offsets, sizes=array.shape)
            )
            data = forge.checkpoint(stored[0] if stored else forge.tensor(array), **zip_options)
            self._store(data, fqn=name, offset=offsets)
        state = (forge.Name(f"torch.{dtype}"),)
        properties = dtype and forge.Call(_CLASSES + "metadata.TensorProperties", state=state)
        self.items[name] = _object(
            "metadata.TensorStorageMetadata", properties=properties, size=shape, chunks=chunks
        )
        return self

    def write(self, folder, metadata=".metadata"):
        places = [
            (
                _object("metadata.MetadataIndex", **index),
                _object("filesystem._StorageInfo", **place),
            )
            for index, place in self.places
        ]
        described = _object(
            "metadata.Metadata",
            state_dict_metadata=self.items,
            planner_data=self.paths,
            storage_data=forge.Pairs(places),
        )
        (folder / self.file).write_bytes(self.data)
        (folder / metadata).write_bytes(forge.dumps(described))
        return folder
