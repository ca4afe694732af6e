"""What transformers, diffusers, peft and trainers call their files."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._base.errors import missing, quote
from .._io.folders import is_index

#: For each library, its weights as safetensors and then as a pickle.
LIBRARIES = {
    "transformers": ("model.safetensors", "pytorch_model.bin"),
    "diffusers": ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    "peft": ("adapter_model.safetensors", "adapter_model.bin"),
}
_STEMS = {name.partition(".")[0]: library for library, names in LIBRARIES.items() for name in names}
_SUFFIXES = ("safetensors", "bin", "pt", "pth", "ckpt")
_WEIGHTS = tuple(f".{suffix}" for suffix in _SUFFIXES)

# A variant has been written on either side of a shard's number, and of `index`.
_VARIANT = r"(?:\.((?:(?!-\d+-of-\d)[\w-]){1,64}))??"
_NAME = re.compile(
    rf"({'|'.join(_STEMS)}){_VARIANT}(?:-\d+-of-\d+)?{_VARIANT}\.({'|'.join(_SUFFIXES)})"
    rf"(?:{_VARIANT}\.index{_VARIANT}\.json)?"
)
NUMBERED = re.compile(r"-([0-9]{1,9})-of-([0-9]{1,9})\b")
# Hidden files, a trainer's state, and other frameworks' weights.
_NOT_WEIGHTS = re.compile(
    r"\.|(training_args|optimizer|scheduler|scaler|rng_state|openvino_\w+?|tf_model|flax_model)"
    r"(_\d+)?[./]|__MACOSX/"
)
# What else trainers and exporters put beside a model: state, earlier saves and other formats.
_BESIDE = re.compile(
    r"(rank.{0,20}-)?(optimizer|scheduler|dl_state_dict|user_content|trainer_state)[\w-]*\."
    r"|(sampler|random_states)(_\d+)?\."
    r"|pytorch_model_fsdp[_./]|(checkpoint-\d+|global_step\d+|original|onnx|openvino|coreml)/"
)

# The variants that are the same model: precisions, and with or without a moving average.
_SAME_MODEL = re.compile(
    r"([_-]?((b?f|fp|b?float|int|nf)\d{1,2}|e\dm\d(fn)?|half|(non?[_-]?)?ema(_only)?)){1,4}", re.I
)
# Files that are not torch's, or that export the model beside them, as `rust_model.ot` does.
_OTHER_FILES = re.compile(
    r"\.(jsonl?|txt|md|rst|ya?ml|toml|cfg|ini|xml|html|[ct]sv|log|lock|py|sh|ipynb|jinja|png|jpe?g"
    r"|gif|webp|svg|pdf|wav|mp[34]|flac|np[yz]|parquet|arrow|vocab|spm|tiktoken|ot|h5|msgpack"
    r"|onnx(_data)?|tflite|gguf|mlmodel|distcp)\Z"
    r"|^((licen[cs]e|notice|readme|tokenizer\.model|spiece\.model)\Z|events\.out\.)",
    re.I,
)


class Form(NamedTuple):
    """One way in which a folder holds a library's model: a file, or an index and its shards."""

    library: str
    suffix: str
    variant: str | None


def form_of(name: str) -> Form | None:
    if (match := _NAME.fullmatch(name)) is None:
        return None
    # Some shards are called `model.safetensors-00001-of-00002.safetensors`.
    variants = (v for v in match.group(2, 3, 5, 6) if v and v not in _SUFFIXES)
    return Form(_STEMS[match[1]], match[4], next(variants, None))


def own_form(name: str) -> Form | None:
    """The form of a name that its library would give, as it would not `model.ckpt`."""
    form = form_of(name)
    plain = form and f"{re.split('[.-]', name)[0]}.{form.suffix}"
    return form if form and plain in LIBRARIES[form.library] else None


def is_alternative(name: str, chosen: Form, *, asked: bool) -> bool:
    """Whether a file holds the chosen model in another format or variant."""
    form = own_form(name)
    if form is None or form.library != chosen.library or form == chosen:
        return False
    variants = [form.variant] if asked else [form.variant, chosen.variant]
    return form.variant == chosen.variant or all(map(_SAME_MODEL.fullmatch, filter(None, variants)))


def entry_points(library: str, variant: str | None) -> dict[str, Form]:
    """The files that a library starts from, in the order that it tries them."""
    found, tag = {}, f".{variant}" if variant else ""
    for name in LIBRARIES[library]:
        stem, _, suffix = name.partition(".")
        file, indexes = f"{stem}{tag}.{suffix}", [f"{name}.index{tag}.json"]
        older = f"{name}{tag}.index.json"
        order = [*indexes, older, file] if library == "diffusers" else [file, *indexes]
        found.update(dict.fromkeys(order, Form(library, suffix, variant)))
    return found


def usual_names(variant: str | None = None) -> list[str]:
    return [name for library in LIBRARIES for name in entry_points(library, variant)]


def variants_in(names: Iterable[str]) -> list[str]:
    """Those that a library could load from among these files."""
    forms = ((name, form) for name in names if (form := form_of(name)) and form.variant)
    found = {f.variant for name, f in forms if name in entry_points(f.library, f.variant)}
    return sorted(filter(None, found))


def has_variant(name: str, variant: str) -> bool:
    pattern = rf"\.{re.escape(variant)}(-\d+-of-\d+)?\."
    return re.search(pattern, name.rpartition("/")[2]) is not None


def no_variant(label: str, variant: str, names: Sequence[str]) -> KeyError:
    return missing(f"{label}: no variant {quote(variant)}", variant, variants_in(names))


def require_variant(label: str, variant: str, chosen: Sequence[str]) -> None:
    """Other weights must not pass for a variant that was asked for."""
    if not any(has_variant(name, variant) for name in chosen):
        raise KeyError(f"{label}: no variant {quote(variant)}; a variant is a file in a folder")


def is_never_weights(name: str) -> bool:
    """Of a file's name, or a subfolder's with its slash."""
    return _NOT_WEIGHTS.match(name) is not None


def may_be_weights(name: str) -> bool:
    return (is_index(name) or name.endswith(_WEIGHTS)) and not is_never_weights(name)


def is_torch_tar(name: str) -> bool:
    """PyTorch's examples call their checkpoints so, though they are not TARs."""
    return name.endswith((".pt.tar", ".pth.tar")) and not is_never_weights(name)


def says_weights(path: str) -> bool:
    """Whether a path needs no look at its content, or is compressed and would show nothing."""
    pattern = (
        r"(/|\.metadata|\.(safetensors|pth?|pth?\.tar)|\.(safetensors|pth?|ckpt)\.(gz|bz2|xz))\Z"
    )
    return is_index(path) or re.search(pattern, path) is not None


def is_worth_a_look(name: str) -> bool:
    """Whether a file may hold weights that would be missed."""
    if name.endswith("/") or is_companion(name):
        return False
    if may_be_weights(name):
        return True
    # A shard's index stands for it.
    return not (_OTHER_FILES.search(name) or NUMBERED.search(name))


def is_companion(name: str) -> bool:
    """Whether a file or subfolder is one that nobody misses from the model beside it."""
    return is_never_weights(name) or _BESIDE.match(name) is not None


def skipped_numbers(shards: Iterable[str], most: int) -> list[str]:
    """The first few names that would complete a series such as `model-00002-of-00003`."""
    series: dict[tuple[str, int, int, str], set[int]] = {}
    for name in shards:
        if match := NUMBERED.search(name):
            key = name[: match.start(1)], len(match[1]), int(match[2]), name[match.end(1) :]
            series.setdefault(key, set()).add(int(match[1]))
    found: list[str] = []
    for (before, width, total, after), numbers in series.items():
        reach = min(total, len(numbers) + most - len(found))
        found += [f"{before}{n:0{width}}{after}" for n in range(1, reach + 1) if n not in numbers]
        del found[most:]
    return found
