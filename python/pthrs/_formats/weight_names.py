"""What transformers, diffusers, peft, trainers and operating systems call their files.

Everything here goes by a name alone, and by its last step: a file's, or a subfolder's with its
slash. The names that pthrs gives to new weights are here too, beside those that it reads.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from .._base.errors import missing, quote
from .._io.folders import is_index

SAFETENSORS = ".safetensors"
BIN = ".bin"
CONFIG = "config.json"
#: diffusers lists a pipeline's components in the first, and sentence-transformers in the second.
MODEL_INDEX = "model_index.json"
MODULES = "modules.json"

#: For each library, its weights as safetensors and then as a torch file.
LIBRARIES = {
    "transformers": ("model.safetensors", "pytorch_model.bin"),
    "diffusers": ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    "peft": ("adapter_model.safetensors", "adapter_model.bin"),
}
#: A shard's number and the count of shards, as in `model-00002-of-00003.safetensors`.
NUMBERED = re.compile(r"-([0-9]{1,9})-of-([0-9]{1,9})\b")

_LIBRARY_OF_BASE = {
    name.partition(".")[0]: library for library, names in LIBRARIES.items() for name in names
}
# A variant has been written on either side of a shard's number, and of `index`.
_VARIANT = r"(?:\.((?:(?!-\d+-of-\d)[\w-]){1,64}))??"
_LIBRARY_FILE = re.compile(
    rf"({'|'.join(_LIBRARY_OF_BASE)}){_VARIANT}(?:-\d+-of-\d+)?{_VARIANT}\.(safetensors|bin)"
    rf"(?:{_VARIANT}\.index{_VARIANT}\.json)?"
)
_PRECISION = r"(b?f|fp|b?float|int|nf)\d{1,2}|e\dm\d(fn)?|half"
_MOVING_AVERAGE = r"(non?[_-]?)?ema(_only)?"

_WEIGHT_SUFFIXES = (SAFETENSORS, BIN, ".pt", ".pth", ".ckpt")
# PyTorch's examples call their checkpoints `.pth.tar`, though they are not TARs. A compressed file
# would show nothing by its first bytes.
_SURE_SUFFIXES = (
    SAFETENSORS,
    ".pt",
    ".pth",
    ".pt.tar",
    ".pth.tar",
    *(
        suffix + compressed
        for suffix in (SAFETENSORS, ".pt", ".pth", ".ckpt")
        for compressed in (".gz", ".bz2", ".xz")
    ),
)
_SYSTEM_NAMES = frozenset(
    {
        "__MACOSX/",
        "__pycache__/",
        "@eaDir/",
        "#recycle/",
        "$RECYCLE.BIN/",
        "System Volume Information/",
        "lost+found/",
        "Thumbs.db",
        "desktop.ini",
    }
)
_STATE_FILE = re.compile(
    r"(rank.{0,20}-)?(optimizer|scheduler|dl_state_dict|user_content|trainer_state)[\w-]*\."
    r"|(training_args|optim|lr_scheduler|scaler|grad_scaler|rng_state|random_states|sampler"
    r"|custom_checkpoint)(_\d+)?\."
    r"|[\w-]+\.optimizer\."
)
_STATE_FOLDER = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?/")
_STATE_TEXT_FILES = ("trainer_state.json", "latest", "zero_to_fp32.py")
_EXPORT_FOLDERS = ("original/", "onnx/", "openvino/", "coreml/")
_FOREIGN_FILE = re.compile(
    r"\A(openvino_\w+|tf_model|flax_model)[.-]|\.(ot|h5|msgpack|onnx(_data)?|tflite|gguf|mlmodel)\Z"
)
_OTHER_SUFFIXES = frozenset(
    f".{suffix}"
    for kind in (
        "json jsonl txt md rst yml yaml toml cfg ini xml html csv tsv log lock",
        "py sh ipynb jinja",
        "png jpg jpeg gif webp svg pdf wav mp3 mp4 flac",
        "npy npz parquet arrow vocab spm tiktoken",
    )
    for suffix in kind.split()
)
_OTHER_NAMES = ("license", "licence", "notice", "readme", "tokenizer.model", "spiece.model")


# The libraries' own names


class Stem(NamedTuple):
    """What the names of one model's weights share, whatever their format and number."""

    library: str = "transformers"
    variant: str | None = None

    @classmethod
    def of(cls, names: Iterable[str]) -> "Stem | None":
        """Return the stem of the first of these files that has a library's name."""
        for name in names:
            if parsed := parse_name(name):
                return parsed.stem
        return None

    @property
    def is_adapter(self) -> bool:
        return self.library == "peft"

    @property
    def names_precision(self) -> bool:
        """Whether the variant promises a dtype, as `fp16` does."""
        return re.search(_PRECISION, self.variant or "", re.IGNORECASE) is not None

    def single(self, suffix: str) -> str:
        """Return the name of the weights as one file. `suffix` is `SAFETENSORS` or `BIN`."""
        return f"{self._base(suffix)}{self._tag()}{suffix}"

    def shard(self, suffix: str, position: int, count: int) -> str:
        """Return the name of one of `count` shards, whose positions start at 0."""
        return f"{self._base(suffix)}{self._tag()}-{position + 1:05}-of-{count:05}{suffix}"

    def index_name(self, suffix: str) -> str:
        """Return the name of the shards' index."""
        return f"{self._base(suffix)}{suffix}.index{self._tag()}.json"

    @lru_cache  # noqa: B019 - a stem is two strings, and there are few
    def entry_points(self) -> tuple[str, ...]:
        """Return the files that the library starts from, in the order in which it tries them."""
        names = []
        for suffix in (SAFETENSORS, BIN):
            if self.library == "diffusers":
                older_index = f"{self._base(suffix)}{suffix}{self._tag()}.index.json"
                names += [self.index_name(suffix), older_index, self.single(suffix)]
            else:
                names += [self.single(suffix), self.index_name(suffix)]
        return tuple(dict.fromkeys(names))

    def _base(self, suffix: str) -> str:
        as_safetensors, as_torch_file = LIBRARIES[self.library]
        return (as_torch_file if suffix == BIN else as_safetensors).removesuffix(suffix)

    def _tag(self) -> str:
        return f".{self.variant}" if self.variant else ""


class LibraryName(NamedTuple):
    """What the name of a library's file, shard or index says."""

    stem: Stem
    #: `SAFETENSORS` or `BIN`.
    suffix: str


def parse_name(name: str) -> LibraryName | None:
    """Return what a name says if a library would give it, as none would `model.ckpt`."""
    match = _LIBRARY_FILE.fullmatch(name)
    if match is None:
        return None
    base = match[1]
    suffix = f".{match[4]}"
    library = _LIBRARY_OF_BASE[base]
    if base + suffix not in LIBRARIES[library]:
        return None
    # Some shards are called `model.safetensors-00001-of-00002.safetensors`.
    tags = [tag for tag in match.group(2, 3, 5, 6) if tag and f".{tag}" not in _WEIGHT_SUFFIXES]
    return LibraryName(Stem(library, tags[0] if tags else None), suffix)


def usual_names(variant: str | None = None) -> list[str]:
    """Return every file that one of the libraries starts from."""
    return [name for library in LIBRARIES for name in Stem(library, variant).entry_points()]


def has_variant(name: str, variant: str) -> bool:
    """Return whether a file's name, be it a library's or not, has a variant's tag."""
    pattern = rf"\.{re.escape(variant)}(-\d+-of-\d+)?\."
    return re.search(pattern, name.rpartition("/")[2]) is not None


def no_variant(label: str, variant: str, names: Iterable[str]) -> KeyError:
    """Return the error for a variant that none of these files has, naming those that they do."""
    stems = (Stem.of([name]) for name in names)
    variants = sorted({stem.variant for stem in stems if stem and stem.variant})
    return missing(f"{label}: no variant {quote(variant)}", variant, variants)


def is_same_model(variant: str | None) -> bool:
    """Return whether a variant is only a precision, or the weights with or without an average."""
    pattern = rf"([_-]?({_PRECISION}|{_MOVING_AVERAGE})){{1,4}}"
    return variant is None or re.fullmatch(pattern, variant, re.IGNORECASE) is not None


# Shards


class Series(NamedTuple):
    """What the names of shards share that differ only in their number."""

    prefix: str
    digits: int
    total: int
    suffix: str

    def name(self, number: int) -> str:
        return f"{self.prefix}{number:0{self.digits}}{self.suffix}"


def series_in(names: Iterable[str]) -> dict[Series, dict[int, str]]:
    """Group the names that have a shard's number. Each series has its names by that number."""
    found: defaultdict[Series, dict[int, str]] = defaultdict(dict)
    for name in names:
        if match := NUMBERED.search(name):
            # Numbers are padded as the count is, or else not at all.
            digits = len(match[1]) if match[1].startswith("0") else 1
            digits = len(match[2]) if match[2].startswith("0") else digits
            series = Series(name[: match.start(1)], digits, int(match[2]), name[match.end(1) :])
            found[series][int(match[1])] = name
    return dict(found)


def skipped_shards(shards: Iterable[str], most: int) -> list[str]:
    """Return the first few names that would complete the series which these shards belong to."""
    skipped: list[str] = []
    for series, present in series_in(shards).items():
        last = min(series.total, len(present) + most - len(skipped))
        skipped += [series.name(n) for n in range(1, last + 1) if n not in present]
        del skipped[most:]
    return skipped


# Any other names


def is_hidden(name: str) -> bool:
    """Return whether a file or subfolder is hidden or its system's own, and so never counts."""
    if name.startswith("."):
        return name != ".metadata"  # which a distributed checkpoint starts from
    return name in _SYSTEM_NAMES or name.endswith(":Zone.Identifier")


def has_weights_suffix(name: str) -> bool:
    """Return whether a file is named as weights or as an index are, rightly or not."""
    return name.endswith(_WEIGHT_SUFFIXES) or name.endswith(_SURE_SUFFIXES) or is_index(name)


def is_surely_weights(name: str) -> bool:
    """Return whether a name is enough. Anything may be called `.bin` or `search.index.json`."""
    if is_index(name):
        return any(f"{suffix}." in name for suffix in _WEIGHT_SUFFIXES)
    return name.endswith(_SURE_SUFFIXES)


def is_other_file(name: str) -> bool:
    """Return whether a file is named as text, code, media or a data set is."""
    suffix = name[name.rfind(".") :].lower()
    if suffix in _OTHER_SUFFIXES:
        return not is_index(name)
    return name.lower() in _OTHER_NAMES or name.startswith("events.out.")


def is_foreign(name: str) -> bool:
    """Return whether a file is another framework's weights, such as `tf_model.h5`."""
    return _FOREIGN_FILE.search(name) is not None and not is_other_file(name)


def is_state_file(name: str) -> bool:
    """Return whether a file is a saved optimizer, scheduler, random state or the like."""
    return _STATE_FILE.match(name) is not None and not is_other_file(name)


def is_state_folder(name: str) -> bool:
    """Return whether weights in a subfolder are a trainer's state, as in `optimizer_0/`."""
    return _STATE_FOLDER.fullmatch(name) is not None


def is_trainer_state(name: str) -> bool:
    """Return whether a file or subfolder serves only to resume training.

    A diffusers pipeline has a `scheduler/`, so that one does not count.
    """
    if name.endswith("/"):
        return is_step_folder(name) or (is_state_folder(name) and name != "scheduler/")
    return name in _STATE_TEXT_FILES or is_state_file(name)


def is_fsdp_copy(name: str) -> bool:
    """Return whether a file or subfolder is the model as accelerate saves it again for FSDP."""
    return name.startswith(("pytorch_model_fsdp.", "pytorch_model_fsdp_", "pytorch_model_fsdp/"))


def is_checkpoint_folder(name: str) -> bool:
    """Return whether a subfolder is a save that transformers' Trainer made along the way."""
    return re.fullmatch(r"checkpoint-\d+/", name) is not None


def is_step_folder(name: str) -> bool:
    """Return whether a subfolder is one of DeepSpeed's saves."""
    return re.fullmatch(r"global_step\d+/", name) is not None


def is_export_folder(name: str) -> bool:
    """Return whether a subfolder holds the model again, for another runtime."""
    return name in _EXPORT_FOLDERS


def is_set_aside(name: str) -> bool:
    """Return whether a subfolder holds earlier saves or copies of the model beside it."""
    earlier = is_checkpoint_folder(name) or is_step_folder(name)
    return earlier or is_export_folder(name) or is_fsdp_copy(name)
