"""A model's `config.json`: what it says of the weights, and changing that and nothing else."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from json.decoder import JSONDecoder
from typing import Any, NamedTuple

from .._base.dtypes import FLOAT_TARGETS
from .._base.errors import CorruptCheckpointError, UnsupportedError, listing, quote
from .._formats.weight_names import CONFIG, Stem
from .._quantized_weights import WEIGHT_SCALES, quantization_config, scaled_codes
from .destination import Destination
from .output import NewContent, Target

#: vLLM takes a model with one of these beside it for quantized, whatever its config says.
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_WEIGHTS_KEY = "transformers_weights"
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# A model that has only these dtypes is not quantized.
_NOT_CODES = frozenset((*FLOAT_TARGETS, "int64", "bool"))
_SEPARATORS = re.compile(r"[ \t\n\r,:]*")
# Real configs nest three or four deep.
_DEEPEST = 16


class _Member(NamedTuple):
    """A key of a JSON object with its value, and where they are in the text."""

    key: str
    value: Any
    start: int
    value_start: int
    end: int


#: Gives the text of a member's new value, "" to remove the member, or None to leave it.
_NewValue = Callable[[_Member], str | None]


class Config:
    """The file at `path`, given its bytes, or None if there is none.

    Edits are made in its text, so that every other byte stays as it was.
    """

    def __init__(self, path: str, data: bytes | None) -> None:
        self.path = path
        self._data = data or b"{}"
        self._encoding = json.detect_encoding(self._data)
        self._text = ""
        self._values: dict[str, Any] = {}
        self._fault: str | None = None
        try:
            self._text = self._data.decode(self._encoding, "surrogatepass")
            values = json.loads(self._text)
        except (ValueError, RecursionError) as error:
            self._fault = f"not valid JSON: {error}"
        else:
            self._values = values if isinstance(values, dict) else {}
        self._original_text = self._text

    @property
    def is_of_transformers(self) -> bool:
        return "model_type" in self._values

    @property
    def weights_name(self) -> object:
        """The file that transformers is told to load, if any."""
        return self._values.get(_WEIGHTS_KEY)

    @property
    def ties_embeddings(self) -> bool:
        """Whether transformers is sure to tie the head. It goes by the top level alone."""
        return self._values.get("tie_word_embeddings") is True

    @property
    def is_quantized(self) -> bool:
        """Whether the model, or one of its parts, has settings of quantization."""
        configs = [self._values, *self._values.values()]
        return any(
            isinstance(config, dict) and any(map(config.get, _QUANTIZATION_KEYS))
            for config in configs
        )

    def set_dtype(self, dtype: str) -> None:
        """Change the dtype wherever the model or a part of it has one."""

        def new_value(member: _Member) -> str | None:
            is_dtype = member.key in ("dtype", "torch_dtype") and member.value in FLOAT_TARGETS
            return json.dumps(dtype) if is_dtype else None

        self._edit(new_value, purpose="the dtype")

    def remove_quantization(self) -> None:
        """Have the weights load as ordinary ones."""
        self._edit(
            lambda member: "" if member.key in _QUANTIZATION_KEYS else None,
            purpose="the quantization",
        )

    def forget_weights_name(self) -> None:
        """Have transformers look for the weights under its usual names."""
        if self.weights_name:
            self._edit(
                lambda member: "null" if member.key == _WEIGHTS_KEY else None,
                purpose="the weights' name",
            )

    def edited(self) -> bytes | None:
        """Return the file's new content, if it has changed."""
        if self._text == self._original_text:
            return None
        return self._text.encode(self._encoding, "surrogatepass")

    def _edit(self, new_value: _NewValue, *, purpose: str) -> None:
        """Give members of the config, and of those within it, new values."""
        if self._fault:
            raise CorruptCheckpointError(
                f"{purpose} in {quote(self.path)} cannot be updated, since it is {self._fault}"
            )
        if self._values:
            start = self._text.index("{")
            self._text = _edited(self._text, start, new_value, is_config=True, depth=0)


def _edited(
    text: str,
    start: int,
    new_value: Callable[[_Member], str | None],
    *,
    is_config: bool,
    depth: int,
) -> str:
    """Return the text with the object at `start` edited. The last member is edited first."""
    members = _members(text, start)
    is_last = True
    for position, member in reversed(list(enumerate(members))):
        replacement = new_value(member) if is_config else None
        if replacement == "":
            text = _without(text, members, position, is_last=is_last)
            continue
        is_last = False
        if replacement is not None:
            text = text[: member.value_start] + replacement + text[member.end :]
        elif isinstance(member.value, Mapping) and member.key not in _QUANTIZATION_KEYS:
            holds_config = member.key.endswith("config") or "model_type" in member.value
            if depth < _DEEPEST:
                text = _edited(
                    text, member.value_start, new_value, is_config=holds_config, depth=depth + 1
                )
    return text


def _members(text: str, start: int) -> list[_Member]:
    """Return the members of the object that starts at an offset of valid JSON."""
    decoder = JSONDecoder()
    members = []
    position = _skip_separators(text, start + 1)
    while text[position] != "}":
        key, key_end = decoder.raw_decode(text, position)
        value_start = _skip_separators(text, key_end)
        value, end = decoder.raw_decode(text, value_start)
        members.append(_Member(key, value, position, value_start, end))
        position = _skip_separators(text, end)
    return members


def _skip_separators(text: str, position: int) -> int:
    match = _SEPARATORS.match(text, position)
    return match.end() if match else position


def _without(text: str, members: list[_Member], position: int, *, is_last: bool) -> str:
    """Return the text without a member, and without the comma after it, or else before it."""
    member = members[position]
    if not is_last:
        return text[: member.start] + text[_skip_separators(text, member.end) :]
    start = members[position - 1].end if position else member.start
    return text[:start] + text[member.end :]


# Keeping a config true to the weights that are written


def main_dtype(target: Target, *, among: Collection[str] = FLOAT_TARGETS) -> str | None:
    """Return the floating dtype that most of a model will have, if it is one of these."""
    catalogue = target.contents.catalogue
    dtypes = target.contents.dtypes() if among else {}
    tensors, slots, _ = catalogue.columns(list(dtypes))
    elements: Counter[str] = Counter()
    counts = tensors.shape[:, slots].prod(axis=0).tolist()
    for dtype, count in zip(dtypes.values(), counts, strict=True):
        if dtype in FLOAT_TARGETS:
            elements[dtype] += count
    return next((dtype for dtype, _ in elements.most_common(1) if dtype in among), None)


def is_unquantized(target: Target, *, new_names: Collection[str] = ()) -> bool:
    """Return whether the weights to be written have neither codes nor scales."""
    dtypes = target.contents.dtypes()
    # `load` widens float8 codes, after which only their scales show what they are.
    has_scales = any(name.rpartition(".")[2] in WEIGHT_SCALES for name in (*dtypes, *new_names))
    return _NOT_CODES.issuperset(dtypes.values()) and not has_scales


def update_config(config: Config, target: Target, *, dtype: str | None) -> None:
    """Make a config agree with the weights that are written beside it."""
    catalogue = target.contents.catalogue
    if catalogue.dequantized:
        if still_quantized := scaled_codes(catalogue):
            raise UnsupportedError(
                f"dtype would dequantize some weights and not {listing(still_quantized)}, which no "
                "config can describe; give one dtype for all"
            )
        config.remove_quantization()
    if dtype:
        config.set_dtype(dtype)


def require_codes_declared(config: Config, target: Target) -> None:
    """Raise if codes would be written beside a config under which they load as weights."""
    written = target.contents.dtypes()
    weights = scaled_codes(target.contents.catalogue).values()
    codes = [weight.codes for weight in weights if weight.codes in written]
    if codes and not config.is_quantized:
        raise UnsupportedError(
            f"it is quantized ({listing(codes)}), and the {CONFIG} beside the output would not say "
            "so; pass a dtype such as 'bfloat16' to write the true weights"
        )


def config_for_new_weights(destination: Destination, target: Target) -> list[NewContent]:
    """Return the destination's own config, if it must change for new weights to load."""
    catalogue = target.contents.catalogue
    if destination.file_name is None:
        may_matter = target.stem == Stem()
    else:
        may_matter = bool(catalogue.dequantized) and Stem.of([destination.file_name]) == Stem()
    folder = destination.folder() if may_matter else None
    if folder is None or destination.kind(CONFIG) != "file":
        return []
    with closing(folder.open(CONFIG)) as source:
        config = Config(CONFIG, source.read(0, source.size))
    if not destination.is_folder:
        if config.is_quantized:
            raise UnsupportedError(
                f"dtype would dequantize it, and the {CONFIG} beside the output would still say "
                "that it is quantized; give the folder as the destination"
            )
        return []
    if quantization_config(catalogue):
        require_codes_declared(config, target)
    elif config.is_quantized and not catalogue.dequantized and is_unquantized(target):
        raise UnsupportedError(
            f"it is not quantized, and the {CONFIG} in the destination says that its weights are; "
            "give that folder as like= too, to have the config changed"
        )
    if config.weights_name not in (None, target.plan.names()[-1]):
        config.forget_weights_name()
    if catalogue.dequantized:
        update_config(config, target, dtype=main_dtype(target))
    content = config.edited()
    return [] if content is None else [NewContent(CONFIG, content)]
