"""What `--model-loader-extra-config` may say."""

from typing import Any, NamedTuple, get_type_hints

from .._base.errors import listing
from .._read.options import read_options

# The key under which a configuration remembers the model that it was written for.
_MODEL = "_model"


class Settings(NamedTuple):
    """Where the weights are, if not with the model; keywords for reading; and one of vLLM's."""

    weights: str | None = None
    root: str | None = "auto"
    member: str | None = None
    variant: str | None = None
    storage_options: dict | None = None  # type: ignore[type-arg]
    verify: bool | str = "auto"
    threads: int | None = None
    enable_weights_track: bool | None = None

    def elsewhere(self) -> "Settings":
        """Those that hold for any other checkpoint too."""
        return self._replace(weights=None, root="auto", member=None, variant=None)


def parsed(given: object) -> Settings:
    where = "model_loader_extra_config for load format 'pthrs'"
    if not isinstance(given, dict):
        raise ValueError(f"{where} must be a dict, not {type(given).__name__}")
    kinds, values = get_type_hints(Settings), {k: v for k, v in given.items() if k != _MODEL}
    if unknown := [str(key) for key in values if key not in kinds]:
        raise ValueError(f"{where} has no key {listing(unknown)}; its keys are {', '.join(kinds)}")
    for key, value in values.items():
        if not isinstance(value, kinds[key]):
            raise ValueError(f"{where}: {key} must be {kinds[key]}, not {type(value).__name__}")
    if values.get("weights") == "":
        raise ValueError(f"{where}: weights is empty")
    read_options(**values)
    return Settings(**values)


def settings_for(given: dict[str, Any], model_config: Any) -> Settings:
    """The settings for one model.

    vLLM hands the same configuration to the loader of a draft model, and to that of a reload from
    another path. Neither may be given the first model's weights.
    """
    settings = parsed(given)
    if given.setdefault(_MODEL, model_config.model) != model_config.model:
        is_draft = model_config.runner_type == "draft"
        settings = settings.elsewhere() if is_draft else settings._replace(weights=None)
    if settings.weights and model_config.model_weights:
        raise ValueError("give model_weights, or weights in model_loader_extra_config; not both")
    return settings._replace(weights=settings.weights or model_config.model_weights or None)
