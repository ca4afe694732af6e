"""vLLM's default loader, with pthrs doing the reading."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any
from urllib.parse import quote

import torch
from vllm.config import utils as configs
from vllm.logger import init_logger
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from .._base.errors import listing, warn
from .._io.remote.urls import is_url
from ..torch import Checkpoint
from . import checks
from .settings import Settings, parsed, settings_for

# vLLM shows only the loggers below its own.
_log = init_logger("vllm.pthrs")

Weights = Iterator[tuple[str, torch.Tensor]]


class Loader(DefaultModelLoader):  # type: ignore[misc]
    """Downloads, the choice among a model's files and the check for missing weights are vLLM's."""

    def __init__(self, load_config: Any) -> None:
        self._given = load_config.model_loader_extra_config
        own = {"enable_weights_track": parsed(self._given).enable_weights_track}
        config = configs.replace(load_config, load_format="auto", model_loader_extra_config=own)
        super().__init__(config)
        # Whether the checkpoint is one that the default loader would not have read.
        self._unusual = False

    def download_model(self, model_config: Any) -> None:
        settings = settings_for(self._given, model_config)
        if not (settings.weights or settings.member or settings.variant):
            super().download_model(model_config)

    def get_all_weights(self, model_config: Any, model: Any) -> Weights:
        """The model's weights and then its secondary ones, each read as it is asked for."""
        if self.load_config.safetensors_load_strategy == "torchao":
            raise ValueError("load format 'pthrs' cannot rebuild torchao's tensors; use 'auto'")
        settings = settings_for(self._given, model_config)
        main = self.Source(
            settings.weights or model_config.model,
            model_config.revision,
            fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
            is_unused_weight=getattr(model, "is_unused_checkpoint_weight", None),
        )
        with ExitStack() as stack:
            # All are opened first, so that a bad one fails before any weight is replaced.
            checkpoints, by_default = self._open(stack, main, settings)
            opened = [(main, checkpoints)]
            for source in getattr(model, "secondary_weights", ()):
                opened.append((source, self._open(stack, source, settings.elsewhere())[0]))
            self._unusual = bool(settings.weights) or not by_default
            if self._unusual and getattr(model_config.hf_config, "tie_word_embeddings", False):
                checks.warn_of_untied_head(checkpoints)
            self.counter_before_loading_weights = time.perf_counter()
            for source, checkpoints in opened:
                for checkpoint in checkpoints:
                    yield from self._stream(checkpoint, source, settings)

    def track_weights_loading(
        self, model: Any, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        # vLLM excuses every linear layer and embedding, by adding them to the set.
        if loaded_weights is not None and not quantized:
            missing = checks.never_loaded(model, loaded_weights)
            problem = f"these weights were not initialized from the checkpoint: {listing(missing)}"
            if missing and self._unusual:
                raise ValueError(f'{problem}; to go on without, set "enable_weights_track": false')
            if missing:
                warn(problem)
        super().track_weights_loading(model, loaded_weights, quantized)

    def _open(
        self, stack: ExitStack, source: Any, settings: Settings
    ) -> tuple[list[Checkpoint], bool]:
        """A source's checkpoints, and whether they are the files that the default loader reads."""

        def opened(location: str) -> Checkpoint:
            keys = "root", "member", "variant", "storage_options"
            keywords = {key: getattr(settings, key) for key in keys}
            return stack.enter_context(Checkpoint(location, **keywords))

        location, files = self._locate(source, settings)
        checkpoints = list(map(opened, files))
        if checkpoints and not any(map(checks.may_be_part, checkpoints)):
            checks.warn_of_repeats(checkpoints)
            if not source.allow_patterns_overrides:
                checks.warn_of_other_files(location, files)
            return checkpoints, True
        checks.require_whole(checkpoint := opened(location))
        return [checkpoint], False

    def _locate(self, source: Any, settings: Settings) -> tuple[str, list[str]]:
        """A path or URL, and the files there that vLLM chooses; or none, if pthrs is to choose."""
        location, patterns = source.model_or_path, source.allow_patterns_overrides
        is_folder, chosen = os.path.isdir(location), settings.member or settings.variant
        if not is_folder and (settings.weights or is_url(location) or os.path.exists(location)):
            return location, []
        if chosen:
            revision = f"@{quote(source.revision, safe='')}" if source.revision else ""
            return location if is_folder else f"hf://{location}{revision}", []
        try:
            folder, files, *_ = self._prepare_weights(
                location, source.subfolder, source.revision, source.fall_back_to_pt, patterns
            )
        except RuntimeError:  # it found no file with a suffix that it knows
            if patterns or not is_folder:
                raise
            return os.path.join(location, source.subfolder or ""), []
        # A trainer's .pt files may be ranks or optimizers, and a root may lie in only some shards.
        by_rule = settings.root not in (None, "auto") or all(f.endswith(".pt") for f in files)
        files = sorted(files, key=weight_utils._natural_sort_key)
        return folder, [] if by_rule and not patterns else files

    def _stream(self, checkpoint: Checkpoint, source: Any, settings: Settings) -> Weights:
        from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

        def unused(name: str) -> bool:
            elsewhere = should_skip_weight(name, self.local_expert_ids)
            return bool(elsewhere or (source.is_unused_weight and source.is_unused_weight(name)))

        under = f", under {checkpoint.root!r}" if checkpoint.root else ""
        _log.info("Reading %s%s", checkpoint.source, under)
        stream: Any = checkpoint.stream(
            exclude=unused,
            rename=source.prefix.__add__,
            verify=settings.verify,  # type: ignore[arg-type]
            threads=settings.threads,
            progress=weight_utils.enable_tqdm(self.load_config.use_tqdm_on_load),
        )
        with closing(stream):
            yield from stream
