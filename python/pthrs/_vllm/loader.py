"""vLLM's default loader, with pthrs doing the reading."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple
from urllib.parse import quote

import torch
from vllm.config import utils as configs
from vllm.logger import init_logger
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from .._base.errors import listing
from .._catalogue import Catalogue
from .._checkpoint import catalogue_of
from .._io.remote.urls import is_url
from .._loading import stream_tensors
from .._read.options import read_options
from ..torch import Checkpoint
from ..torch._devices import for_torch
from ..torch._misfits import refuse_rank_part
from . import checks
from .settings import Settings, parse_settings, settings_for

# vLLM shows only the loggers below its own.
_log = init_logger("vllm.pthrs")

Weights = Iterator[tuple[str, torch.Tensor]]


class _Located(NamedTuple):
    """A path or URL, and the files there that vLLM chooses; or none, if pthrs is to choose."""

    location: str
    files: list[str]


class Loader(DefaultModelLoader):  # type: ignore[misc]
    """Downloads, the choice among a model's files and the order of their tensors are vLLM's."""

    def __init__(self, load_config: Any) -> None:
        self._extra_config = load_config.model_loader_extra_config
        #: The user's `enable_weights_track`. vLLM's own default leaves out quantized models.
        self._tracks = parse_settings(self._extra_config).enable_weights_track
        self._is_draft = False
        default_config = configs.replace(
            load_config,
            load_format="auto",
            model_loader_extra_config={"enable_weights_track": self._tracks is not False},
        )
        super().__init__(default_config)

    def download_model(self, model_config: Any) -> None:
        """Have vLLM download the model, unless pthrs will read it from where it is."""
        settings = settings_for(self._extra_config, model_config)
        if not (settings.weights or settings.member or settings.variant):
            super().download_model(model_config)

    def load_weights(self, model: Any, model_config: Any) -> None:
        """Load a model as vLLM does, and raise if a fused weight got only some of its parts."""
        self._is_draft = model_config.runner_type == "draft"
        with checks.watching_fused_weights(model) as weights:
            super().load_weights(model, model_config)
        partial = [f"{w.name} (part {parts[0]})" for w in weights if (parts := w.lacking_parts())]
        if partial and self._tracks is not False:
            raise _not_initialized("parts of weights", partial)

    def track_weights_loading(
        self, model: Any, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """Raise if a weight got no values. vLLM's check excuses linear layers and embeddings."""
        # A draft model is given the main one's embedding and head later.
        if loaded_weights is not None and not self._is_draft:
            missing = checks.never_loaded(model, loaded_weights)
            if missing:
                raise _not_initialized("weights", missing)
        if self._tracks or not quantized:
            super().track_weights_loading(model, loaded_weights, quantized)

    def get_all_weights(self, model_config: Any, model: Any) -> Weights:
        """Yield the model's weights and then its secondary ones, each read as it is asked for."""
        if self.load_config.safetensors_load_strategy == "torchao":
            raise ValueError("load format 'pthrs' cannot rebuild torchao's tensors; use 'auto'")
        settings = settings_for(self._extra_config, model_config)
        main = self.Source(
            settings.weights or model_config.model,
            model_config.revision,
            fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
            is_unused_weight=getattr(model, "is_unused_checkpoint_weight", None),
        )
        with ExitStack() as stack:
            # All are opened first, so that a bad one fails before any weight is replaced.
            main_checkpoints = self._open(stack, main, settings)
            opened = [(main, checkpoint) for checkpoint in main_checkpoints]
            for source in getattr(model, "secondary_weights", ()):
                checkpoints = self._open(stack, source, settings.for_other_checkpoints())
                opened += [(source, checkpoint) for checkpoint in checkpoints]
            is_tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
            if is_tied and model_config.runner_type == "generate":
                checks.refuse_untied_head(main_checkpoints, model_config.dtype)
            self.counter_before_loading_weights = time.perf_counter()
            for source, checkpoint in opened:
                yield from self._stream(checkpoint, source, settings)

    def _open(self, stack: ExitStack, source: Any, settings: Settings) -> list[Checkpoint]:
        """Open the files of a source that vLLM chooses, or else the one checkpoint that it is."""

        def open_checkpoint(location: str) -> Checkpoint:
            checkpoint = Checkpoint(
                location,
                root=settings.root,
                member=settings.member,
                variant=settings.variant,
                storage_options=settings.storage_options,
            )
            return stack.enter_context(checkpoint)

        location, files = self._locate(source, settings)
        checkpoints = list(map(open_checkpoint, files))
        if checkpoints and not any(_catalogue(each).rank_part(list(each)) for each in checkpoints):
            checks.refuse_conflicts(checkpoints)
            if not source.allow_patterns_overrides:
                checks.warn_of_other_files(location, files)
            return checkpoints
        checkpoint = open_checkpoint(location)
        refuse_rank_part(_catalogue(checkpoint))
        return [checkpoint]

    def _locate(self, source: Any, settings: Settings) -> _Located:
        """Find a source, which vLLM downloads if it is on the Hub."""
        location = source.model_or_path
        patterns = source.allow_patterns_overrides
        is_folder = os.path.isdir(location)
        if not is_folder and (settings.weights or is_url(location) or os.path.exists(location)):
            return _Located(location, [])
        if settings.member or settings.variant:
            revision = f"@{quote(source.revision, safe='')}" if source.revision else ""
            return _Located(location if is_folder else f"hf://{location}{revision}", [])
        try:
            folder, files, *_ = self._prepare_weights(
                location, source.subfolder, source.revision, source.fall_back_to_pt, patterns
            )
        except RuntimeError:  # It found no file with a suffix that it knows.
            if patterns or not is_folder:
                raise
            return _Located(os.path.join(location, source.subfolder or ""), [])
        # A trainer's .pt files may be ranks or optimizers, and a root may lie in only some shards.
        has_root = settings.root not in (None, "auto")
        if not patterns and (has_root or all(file.endswith(".pt") for file in files)):
            return _Located(folder, [])
        return _Located(folder, sorted(files, key=weight_utils._natural_sort_key))

    def _stream(self, checkpoint: Checkpoint, source: Any, settings: Settings) -> Weights:
        """Yield the tensors of one checkpoint that this worker uses."""

        def is_used(name: str) -> bool:
            if should_skip_weight(name, self.local_expert_ids):
                return False
            return not (source.is_unused_weight and source.is_unused_weight(name))

        under = f", under {checkpoint.root!r}" if checkpoint.root else ""
        _log.info("Reading %s%s", checkpoint.source, under)
        # Models count on the default loader's order, in which a weight and its scale come together:
        # a torch file's own, and otherwise that of the names.
        is_torch_file = not checkpoint.files and checkpoint.format != "safetensors"
        names = list(filter(is_used, checkpoint if is_torch_file else sorted(checkpoint)))
        options = read_options(
            # As by the default loader. A worker then touches only its share, and a model that keeps
            # all its input holds no copy. Other formats are copied, since they have CRCs to check
            # and trainers overwrite them in place.
            mmap=checkpoint.format == "safetensors",
            verify=settings.verify,  # type: ignore[arg-type]
            threads=settings.threads,
            progress=weight_utils.enable_tqdm(self.load_config.use_tqdm_on_load),
        )
        stream: Any = stream_tensors(
            _catalogue(checkpoint),
            for_torch(options),
            names=names,
            rename=source.prefix.__add__,
            in_file_order=False,
        )
        with closing(stream):
            yield from stream


def _catalogue(checkpoint: Checkpoint) -> Catalogue:
    catalogue = catalogue_of(checkpoint)
    assert catalogue is not None
    return catalogue


def _not_initialized(what: str, names: list[str]) -> ValueError:
    return ValueError(
        f"these {what} were not initialized from the checkpoint: {listing(names)}; "
        'to go on without, set "enable_weights_track": false'
    )
