"""Loading into models, through transformers and torch.distributed, and onto a GPU."""

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from inputs import File
from measure import Call, Peak, Peer, Race

import pthrs.torch

from .peers import in_torch
from .slicing import zeroed


def module_like(state, device="cpu"):
    """Return a module with a state dict's names and shapes, whose memory has been touched."""
    model = torch.nn.Module()
    for name, tensor in state.items():
        *path, last = name.split(".")
        module = model
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        module.register_buffer(last, torch.ones_like(tensor, device=device))
    return model


def load_into(model, path):
    pthrs.torch.load_into(model, path)
    return model


def load_state_dict(model, path):
    model.load_state_dict(safetensors.torch.load_file(path))
    return model


def model_class(folder):
    """Return the class of a folder's model. Importing it takes seconds, which are not timed."""
    import transformers

    transformers.logging.disable_progress_bar()
    return getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])


def after_first_forward(model):
    with torch.inference_mode():
        model(torch.tensor([[1]]))
    return model


def through_pthrs(cls, folder):
    return after_first_forward(pthrs.torch.from_pretrained(cls, folder))


def through_transformers(cls, folder):
    return after_first_forward(cls.from_pretrained(folder, disable_mmap=True))


def dcp_load(state, folder, through_pthrs):
    reader = pthrs.torch.StorageReader if through_pthrs else dcp.FileSystemReader
    dcp.load(state, storage_reader=reader(folder), no_dist=True)
    return state


def on_gpu(load, path):
    torch.cuda.empty_cache()  # A server's one load has to allocate too.
    tensors = load(path, device="cuda")
    torch.cuda.synchronize()
    return tensors


def filling(title, stem, suffix=".safetensors", target=1, device="cpu"):
    model = Call(module_like, in_torch(f"{stem}.pt"), device)
    theirs = Call(load_state_dict, model, File(f"{stem}.safetensors"))
    peer = Peer("load_state_dict(load_file())", theirs)
    return Race(title, Call(load_into, model, File(stem + suffix)), peer, target)


def pretrained(function, stem):
    folder = File(f"{stem}.pretrained")
    return Call(function, Call(model_class, folder), folder)


def from_pretrained(title, stem):
    peer = Peer("from_pretrained(disable_mmap=True)", pretrained(through_transformers, stem))
    return Race(title, pretrained(through_pthrs, stem), peer, target=2)


def storage_reader(title, stem):
    state = Call(zeroed, in_torch(f"{stem}.pt"))
    folder = File(f"{stem}.dcp")
    peer = Peer("FileSystemReader", Call(dcp_load, state, folder, through_pthrs=False))
    return Race(title, Call(dcp_load, state, folder, through_pthrs=True), peer, target=2)


def to_gpu(title, name):
    theirs = Call(on_gpu, safetensors.torch.load_file, File("huge.safetensors"))
    peer = Peer('load_file(device="cuda")', theirs)
    return Race(title, Call(on_gpu, pthrs.torch.load, File(name)), peer, target=2)


ROWS = [
    filling("load_into: tiny", "tiny"),
    filling("load_into: CNN", "cnn"),
    filling("load_into: large", "large", target=1.5),
    filling("load_into: large, torch file", "large", ".pt"),
    filling("load_into: thousands", "experts", target=1.5),
    Peak(
        "load_into: large, memory",
        Call(pthrs.torch.load_into, Call(module_like, in_torch("large.pt")), File("large.pt")),
        limit=150,
    ),
    from_pretrained("from_pretrained: dense", "llama"),
    from_pretrained("from_pretrained: mixture of experts", "mixtral"),
    Peak("from_pretrained: dense, memory", pretrained(through_pthrs, "llama"), limit=150),
    Peak("from_pretrained: experts, memory", pretrained(through_pthrs, "mixtral"), limit=150),
    storage_reader("StorageReader: large", "large"),
    storage_reader("StorageReader: thousands", "experts"),
]

# Unlike `is_available`, this leaves CUDA usable after a fork.
if torch.cuda.device_count():
    ROWS += [
        to_gpu("GPU: 8 GB of safetensors", "huge.safetensors"),
        to_gpu("GPU: 8 GB, torch file", "huge.pt"),
        filling("GPU: load_into, 8 GB", "huge", device="cuda"),
    ]
