"""A model's `config.json`: what it says of the weights, and changing that and nothing else."""

import json
import re
from typing import Any

from ..._base.errors import CorruptCheckpointError, quote

NAME = "config.json"
FLOATS = ("float64", "float32", "float16", "bfloat16")

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{},:]')
_WEIGHTS_KEY = "transformers_weights"


class Config:
    """The file at `path`, given its bytes, or `None` if there is none."""

    def __init__(self, path: str, data: bytes | None) -> None:
        self.path, self._data = path, data or b""
        self._fault: str | None = None
        self._values: dict[str, Any] = {}
        #: The new text of strings, nested as they are.
        self._edits: dict[str, Any] = {}
        if data is not None:
            try:
                values = json.loads(data)
            except (ValueError, RecursionError) as error:
                self._fault = f"not valid JSON: {error}"
            else:
                self._values = values if isinstance(values, dict) else {}

    @property
    def weights_name(self) -> str | None:
        """The file that transformers is told to load."""
        name = self._values.get(_WEIGHTS_KEY)
        ends = ".safetensors", ".safetensors.index.json"
        return name if isinstance(name, str) and name.endswith(ends) else None

    @property
    def is_of_transformers(self) -> bool:
        return "model_type" in self._values

    @property
    def is_quantized(self) -> bool:
        return bool(self._values.get("quantization_config"))

    @property
    def ties_embeddings(self) -> bool | None:
        """`None` where it is left to a class of transformers' own, which may go either way."""
        key, inner = "tie_word_embeddings", self._values.get("text_config")
        for values in (self._values, inner):
            if isinstance(values, dict) and key in values:
                return values[key] is True
        return None if self.is_of_transformers and "auto_map" not in self._values else False

    def set_dtype(self, dtype: str) -> None:
        """Wherever the model or a part of it has one. Without, transformers takes the weights'."""
        if self._fault:
            raise CorruptCheckpointError(
                f"the dtype in {quote(self.path)} cannot be updated, since it is {self._fault}"
            )
        pending = [(self._values, self._edits, True)]
        while pending:
            values, edits, is_config = pending.pop()
            for key, value in values.items():
                if isinstance(value, dict) and key != "quantization_config":
                    inner = key.endswith("config") or "model_type" in value
                    pending.append((value, edits.setdefault(key, {}), inner))
                elif is_config and key in ("dtype", "torch_dtype") and value in FLOATS:
                    edits[key] = f'"{dtype}"'

    def forget_weights_name(self) -> None:
        """Have transformers look for its usual names."""
        if self.weights_name:
            self._edits[_WEIGHTS_KEY] = "null"

    def edited(self) -> bytes | None:
        """The file's new content, if it has changed."""
        if not self._edits:
            return None
        encoding = json.detect_encoding(self._data)
        text = self._data.decode(encoding, "surrogatepass")
        # For each open bracket, the edits within it.
        scopes: list[dict[str, Any]] = []
        due: Any = self._edits
        previous = ""

        def edit(match: re.Match[str]) -> str:
            nonlocal due, previous
            token, own, due = match[0], due, None
            if token in ("{", "["):
                scopes.append(own if isinstance(own, dict) else {})
            elif token in ("}", "]"):
                scopes.pop()
            elif token == ":":
                due = scopes[-1].get(json.loads(previous))
            previous = token
            return own if isinstance(own, str) and token.startswith('"') else token

        new = _TOKEN.sub(edit, text)
        return None if new == text else new.encode(encoding, "surrogatepass")
