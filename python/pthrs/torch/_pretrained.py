"""transformers' own `from_pretrained`, fed by pthrs."""

import copy
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
import transformers

from .._base.errors import UnsupportedError, quote
from .._catalogue import Catalogue, new_context
from .._dequantizing import dequantized
from .._formats.resolve import resolve
from .._io.folders import Folder, Span
from .._io.remote.urls import is_url
from .._loading import read_tensor
from .._quantized_weights import scaled_codes
from .._read.context import Context
from .._read.options import OpenOptions, ReadOptions
from .._table.info import TensorInfo
from ._distributed import local
from ._misfits import advice_on_names, codes_as_weights, refuse_rank_part, some
from ._tensors import dtype_name, torch_dtype

_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_ADAPTER_CONFIG = "adapter_config.json"
# A config would take these for its own fields, as transformers' `Auto` classes know too.
_NOT_FOR_THE_CONFIG = ("dtype", "torch_dtype", "quantization_config")
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
_FOR_THE_HUB = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def load_pretrained(
    cls: Any,
    catalogue: Catalogue,
    options: ReadOptions,
    like: str | os.PathLike[str] | None,
    strict: bool,
    keywords: dict[str, Any],
) -> Any:
    """Return what `cls.from_pretrained` does with these keywords, for a catalogue's weights."""
    refuse_rank_part(catalogue)
    _refuse_other_weights(catalogue, like, keywords)
    wants_report = keywords.pop("output_loading_info", False)
    config = keywords.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        with _config_folder(catalogue, like if config is None else config) as folder:
            config, keywords = _read_config(cls, folder, keywords)
            keywords = _with_generation_config(folder, keywords)
    elif like is not None or _model_folder(catalogue):
        with (
            suppress(FileNotFoundError, PermissionError),
            _config_folder(catalogue, like) as folder,
        ):
            keywords = _with_generation_config(folder, keywords)
    model_class, config = _model_class(cls, config, keywords.get("trust_remote_code"))
    if not getattr(config, "quantization_config", None) and (codes := scaled_codes(catalogue)):
        catalogue = dequantized(catalogue, list(codes))

    state_dict = _lazy_state_dict(catalogue, options, getattr(config, "tie_word_embeddings", False))
    with _without_read_ahead(catalogue):
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=state_dict, output_loading_info=True, **keywords
        )
    if strict and report["missing_keys"]:
        raise _missing_weights(model, catalogue, report["missing_keys"])
    _refuse_cast_codes(model, catalogue, report["unexpected_keys"])
    _refuse_overflow(model, catalogue)
    model.name_or_path = model.config.name_or_path = catalogue.label
    return (model, report) if wants_report else model


def _refuse_other_weights(
    catalogue: Catalogue, like: str | os.PathLike[str] | None, keywords: dict[str, Any]
) -> None:
    """Raise where transformers would load other weights than the catalogue's."""
    if like is None and keywords.get("subfolder"):
        raise TypeError("subfolder does not choose the weights; give that folder as the source")
    if like is None and keywords.get("revision") not in (None, "main"):
        raise TypeError("revision does not choose the weights; give hf://OWNER/NAME@REVISION")
    folder = _model_folder(catalogue) if catalogue.options.member is None else None
    if folder is None:
        return
    with closing(new_context(catalogue.label, OpenOptions())) as context:
        adapter_config = _optional_file(context, folder, _ADAPTER_CONFIG)
    if adapter_config is not None:
        raise UnsupportedError(
            f"{catalogue.label} has an adapter, which would be left out; load the base model (with "
            "member=, if its weights are in this folder), and then call its load_adapter"
        )


# The config and the class


def _model_folder(catalogue: Catalogue) -> Folder | None:
    """Return the folder of the weights, if the source is a folder or an archive."""
    opened = catalogue.opened
    if opened and opened.weight_set and opened.resolved.root:
        return opened.resolved.root.subfolder(opened.weight_set.subfolder)
    return None


@contextmanager
def _config_folder(catalogue: Catalogue, like: str | os.PathLike[str] | None) -> Iterator[str]:
    """Give a folder, or a name on the Hub, from which transformers can read the configs."""
    if like is not None and not is_url(os.fspath(like)):
        yield os.fspath(like)
        return
    with closing(new_context(like or catalogue.label, OpenOptions())) as context:
        for folder in _folders_to_search(context, catalogue, like):
            (config,) = context.spans(folder, [_CONFIG])
            if config is None:
                continue
            if folder.path is not None:
                yield folder.path
                return
            generation_config = _optional_file(context, folder, _GENERATION_CONFIG)
            with tempfile.TemporaryDirectory() as local_copy:
                for name, span in ((_CONFIG, config), (_GENERATION_CONFIG, generation_config)):
                    if span is not None:
                        source, start, end = span.checked()
                        Path(local_copy, name).write_bytes(source.read(start, end - start))
                yield local_copy
                return
        raise FileNotFoundError(
            f"{context.label} has no {_CONFIG}; pass like= the folder or URL of such a model"
        )


def _optional_file(context: Context, folder: Folder, name: str) -> Span | None:
    """Return a file that a model's folder may lack."""
    try:
        return context.spans(folder, [name])[0]
    except PermissionError:  # which is also how a bucket says that it has no such key
        return None


def _folders_to_search(
    context: Context, catalogue: Catalogue, like: str | os.PathLike[str] | None
) -> list[Folder]:
    """Return the folder at the URL `like`, or else those that may hold the source's own config."""
    beside_weights = _model_folder(catalogue)
    if like is None and catalogue.opened and beside_weights:
        return [beside_weights, catalogue.opened.resolved.folder or beside_weights]
    source = catalogue.location or ""
    if like is not None:
        location = os.fspath(like)
    elif source:
        location = (source.partition("?")[0] if is_url(source) else source).rpartition("/")[0]
    else:
        return []
    # Credentials for the weights go nowhere else.
    is_same_origin = urlsplit(location)[:2] == urlsplit(source)[:2]
    storage_options = catalogue.options.storage_options if is_same_origin else None
    folder = resolve(context, location.removesuffix("/") + "/", storage_options).folder
    return [folder] if folder else []


def _read_config(cls: Any, folder: str, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return a folder's config, changed by the keywords, and the keywords that are left."""
    for_config = {key: value for key, value in keywords.items() if key not in _NOT_FOR_THE_CONFIG}
    config_class = getattr(cls, "config_class", None) or transformers.AutoConfig
    config, unused = config_class.from_pretrained(folder, return_unused_kwargs=True, **for_config)
    kept = (*_NOT_FOR_THE_CONFIG, *_FOR_THE_HUB, "trust_remote_code")
    left = {key: value for key, value in keywords.items() if key in unused or key in kept}
    return config, left


def _with_generation_config(folder: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords with a folder's generation config, unless they have one."""
    if keywords.get("generation_config") is not None:
        return keywords
    for_hub = {key: keywords[key] for key in _FOR_THE_HUB if key in keywords}
    read = transformers.GenerationConfig.from_pretrained
    try:
        generation_config = read(folder, **for_hub)
    except OSError:  # Older models keep these settings in their config.
        generation_config = read(folder, _CONFIG, _from_model_config=True, **for_hub)
    return keywords | {"generation_config": generation_config}


def _model_class(cls: Any, config: Any, trust_remote_code: bool | None) -> tuple[Any, Any]:
    """Return the class that an `Auto` class stands for, and its part of the config."""
    if issubclass(cls, transformers.PreTrainedModel):
        return cls, config
    # An `Auto` class refuses to load without a path, and tells its choice only by building one.
    with torch.device("meta"):
        model = cls.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    return type(model), config if type(model.config) is type(config) else model.config


# The weights


class _LazyTensor:
    """A saved tensor that is read when it is indexed, as the slices of safetensors are."""

    def __init__(self, catalogue: Catalogue, options: ReadOptions, info: TensorInfo) -> None:
        self._catalogue = catalogue
        self._options = options
        self._info = info
        self._lock = threading.Lock()
        self._whole: weakref.ref[torch.Tensor] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self._info.dtype)

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def get_shape(self) -> list[int]:
        return list(self._info.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        if index is not Ellipsis:
            return self._read(index)
        # Tied names need only one copy, and may ask for it on several threads.
        with self._lock:
            tensor = self._whole and self._whole()
            if tensor is None:
                tensor = self._read(None)
                self._whole = weakref.ref(tensor)
            return tensor

    def _read(self, index: Any) -> torch.Tensor:
        return read_tensor(self._catalogue, self._options, self._info.name, index)


def _lazy_state_dict(
    catalogue: Catalogue, options: ReadOptions, ties_weights: bool
) -> dict[str, _LazyTensor]:
    """Return each tensor, unread. Where the model ties weights, the file's ties share one."""
    state_dict: dict[str, _LazyTensor] = {}
    for name, info in catalogue.items():
        if ties_weights and info.alias_of and name.endswith("lm_head.weight"):
            state_dict[name] = state_dict[info.alias_of]
        else:
            state_dict[name] = _LazyTensor(catalogue, options, info)
    return state_dict


@contextmanager
def _without_read_ahead(catalogue: Catalogue) -> Iterator[None]:
    """Have transformers ask for local tensors only as it needs them. It has no keyword for that.

    pthrs reads each on several threads already, so transformers' own would only run ahead of its
    fusing, and hold all of a model's experts twice. For a server they hide the waiting.
    """
    is_remote = any(source.remote for source in catalogue.table.columns().tensors.sources)
    if is_remote or _NO_THREADS in os.environ:
        yield
        return
    os.environ[_NO_THREADS] = "1"
    try:
        yield
    finally:
        os.environ.pop(_NO_THREADS, None)


def _missing_weights(model: Any, catalogue: Catalogue, missing: set[str]) -> RuntimeError:
    """Return the error for a model of which some weights got no values."""
    state = model.state_dict(keep_vars=True)
    first_names = {id(tensor): key for key, tensor in reversed(state.items())}.values()
    shapes = {key: tuple(state[key].shape) for key in sorted(missing.intersection(first_names))}
    advice = advice_on_names(catalogue, shapes, loaded=state.keys() - missing)
    if advice is None or "root=" not in advice:
        advice = "To change names, pass key_mapping=; to initialize those at random, strict=False"
    return RuntimeError(
        f"{catalogue.label} does not fit {type(model).__name__}: missing key(s) "
        f"{some(sorted(missing))}. {advice}"
    )


def _refuse_cast_codes(model: Any, catalogue: Catalogue, unexpected: set[str]) -> None:
    """Raise if transformers took codes for weights, as it does where it has no quantizer."""
    used = [weight for weight in scaled_codes(catalogue).values() if weight.codes not in unexpected]
    if not used or getattr(model, "hf_quantizer", None) is not None:
        return
    # A model with code of its own for them has kept them as they were stored.
    dtypes = {dtype_name(tensor.dtype) for tensor in model.state_dict().values()}
    for weight in used:
        if catalogue[weight.codes].dtype not in dtypes:
            raise codes_as_weights(catalogue, weight)


def _refuse_overflow(model: Any, catalogue: Catalogue) -> None:
    """Raise if transformers made a weight infinite by narrowing it to float16."""
    if all(info.dtype not in ("bfloat16", "float32", "float64") for info in catalogue.values()):
        return
    for name, parameter in model.named_parameters():
        is_half = parameter.dtype == torch.float16 and not parameter.is_meta
        if is_half and _has_infinity(local(parameter.detach())):
            raise UnsupportedError(
                f"{catalogue.label}: {quote(name)} has values that are infinite in float16; "
                "pass dtype='bfloat16' or 'float32'"
            )


def _has_infinity(tensor: torch.Tensor) -> bool:
    # The extremes need no memory, but a NaN would hide an infinity from them.
    is_finite = not tensor.numel() or all(extreme.isfinite() for extreme in tensor.aminmax())
    return not is_finite and bool(tensor.isinf().any())
