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

    def for_other_checkpoints(self) -> "Settings":
        """Return the settings less those that only find the main model's weights."""
        return self._replace(weights=None, root="auto", member=None, variant=None)


def parse_settings(extra_config: object) -> Settings:
    """Return the settings in an extra config, or raise a `ValueError` that names a bad one."""
    where = "model_loader_extra_config for load format 'pthrs'"
    if not isinstance(extra_config, dict):
        raise ValueError(f"{where} must be a dict, not {type(extra_config).__name__}")
    types = get_type_hints(Settings)
    values = {key: value for key, value in extra_config.items() if key != _MODEL}
    if unknown := [str(key) for key in values if key not in types]:
        raise ValueError(f"{where} has no key {listing(unknown)}; its keys are {', '.join(types)}")
    for key, value in values.items():
        if not isinstance(value, types[key]):
            raise ValueError(f"{where}: {key} must be {types[key]}, not {type(value).__name__}")
    settings = Settings(**values)
    if settings.weights == "":
        raise ValueError(f"{where}: weights is empty")
    read_options(verify=settings.verify, threads=settings.threads)  # type: ignore[arg-type]
    return settings


def settings_for(extra_config: dict[str, Any], model_config: Any) -> Settings:
    """Return the settings for one model.

    vLLM hands the same configuration to the loader of a draft model, and to that of a reload from
    another path. Neither may be given the first model's weights.
    """
    settings = parse_settings(extra_config)
    first_model = extra_config.setdefault(_MODEL, model_config.model)
    if model_config.model != first_model:
        is_draft = model_config.runner_type == "draft"
        settings = settings.for_other_checkpoints() if is_draft else settings._replace(weights=None)
    if settings.weights and model_config.model_weights:
        raise ValueError("give model_weights, or weights in model_loader_extra_config; not both")
    return settings._replace(weights=settings.weights or model_config.model_weights or None)
