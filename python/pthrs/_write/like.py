"""`like=`: a model folder made of a source's weights and another folder's other files."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import filterfalse

from .._base.errors import UnsupportedError, Within, listing, quote, warn
from .._base.limits import byte_limit
from .._catalogue import Catalogue, catalogue_of_set, new_context
from .._dtype_policy import for_dtype
from .._formats.inventory import Inventory, WeightSet, preferred
from .._formats.resolve import Location, resolve
from .._formats.weight_names import CONFIG, Stem, is_trainer_state
from .._graph.steps import COMPILED_STEP
from .._io.folders import Folder
from .._read.options import OpenOptions
from .._table.records import Shape
from .config import (
    QUANTIZATION_FILES,
    Config,
    is_unquantized,
    main_dtype,
    require_codes_declared,
    update_config,
)
from .destination import Destination
from .flat import FileChoice, FlatContents
from .options import WriteOptions
from .output import NewContent, Output, Target
from .overwrite import relative_path
from .source_files import SourceFiles
from .ties import is_head, repeated_weights

# The steps that torch.compile and activation checkpointing put anywhere in a name.
_WRAPPER_STEPS = (COMPILED_STEP, "_checkpoint_wrapped_module")
_MOST_PREFIXES_TRIED = 16
# Constants that transformers used to save, and now computes. Many published models still hold them.
_COMPUTED_BUFFER = re.compile(
    r"(?:^|\.)(position_ids|token_type_ids|rotary_emb\.inv_freq"
    r"|(attn|attention|crossattention)\.(masked_)?bias)\Z"
)
_ADAPTER_CONFIG = "adapter_config.json"
# Neither is a file of the model's: git's history, and what the Hub's client knows of a download.
_BOOKKEEPING = (".git", ".cache")


class BaseModel:
    """The folder that an output is to be like. `sources` closes what this opens.

    Attributes:
        shapes: Those of its weights by name, or None if it has no weights.
    """

    def __init__(
        self,
        base: Location,
        destination: Destination,
        opening: OpenOptions,
        options: WriteOptions,
        sources: ExitStack,
    ) -> None:
        self._options = options
        self._context = sources.enter_context(closing(new_context(base, opening)))
        self._label = self._context.label
        self._is_destination = relative_path(destination, base) == ""
        with Within(self._label):
            folder = resolve(self._context, base, opening.storage_options).folder
            if folder is None:
                raise UnsupportedError("like= takes a model's folder, and this is a file")
            if not folder.listable:
                raise UnsupportedError(
                    "the server gives no listing, so the model's other files cannot be found; "
                    "download the folder, or give its hf:// URL"
                )
            self._folder: Folder = folder
            self._files = SourceFiles(self._context, folder, avoiding=destination)
            if not self._files.has(CONFIG) and not self._files.has(_ADAPTER_CONFIG):
                raise UnsupportedError(f"like= takes a model's folder, and this has no {CONFIG}")
            self._sets = Inventory(folder, self._label).sets()
            if components := [each.member for each in self._sets if each.role == "component"]:
                raise UnsupportedError(
                    f"its model has further weights in {listing(components)}, so one source cannot "
                    "fill it; give like= the subfolder of one part"
                )
        libraries = [each for each in self._sets if each.kind == "library" and not each.subfolder]
        model = next(iter(preferred(libraries)), None)
        if model and model.stem:
            self._stem = Stem(model.stem.library)
        else:
            self._stem = Stem() if self._files.has(CONFIG) else Stem("peft")
        self.shapes = self._shapes_of(model, base, opening) if model else None

    def _shapes_of(
        self, model: WeightSet, base: Location, opening: OpenOptions
    ) -> dict[str, Shape]:
        catalogue = catalogue_of_set(
            self._folder, model, base, opening._replace(member=model.member)
        )
        with closing(catalogue.context), Within(catalogue.label):
            # A quantized folder may be its own base.
            weights = for_dtype(catalogue, self._options.read)
            return {name: tensor.shape for name, tensor in weights.items()}

    def find_model(self, catalogue: Catalogue, names: list[str]) -> dict[str, str]:
        """Return the base's name for each tensor of the model that has its names and shapes.

        Raises:
            UnsupportedError: No prefix in the source fits, or several do.
        """
        assert self.shapes is not None
        misfits: list[str] = []
        fits: dict[str, dict[str, str]] = {}
        for prefix, under in self._candidates(names).items():
            differences = self._differences(catalogue, under)
            if differences:
                where = f"under {quote(prefix.removesuffix('.'))}" if prefix else "as it is"
                misfits.append(f"{where}, {'; '.join(differences)}")
            else:
                fits[prefix] = under
        if len(fits) > 1:
            roots = listing(prefix.removesuffix(".") for prefix in fits)
            raise UnsupportedError(f"{roots} each fit {self._label}; choose one with root=")
        if not fits:
            raise UnsupportedError(
                f"it does not fit {self._label}: {misfits[0]}. If the model has changed, give "
                "like= a folder with its new config and no weights. If only its names differ, "
                "convert it with root= or rename="
            )
        ((prefix, model),) = fits.items()
        if heads := self._weights_beside(catalogue, names, prefix, model):
            warn(
                f"{catalogue.label}: left out {listing(heads)}, which {self._label} has no place "
                "for. To keep a head that you added, give like= a folder with the new config"
            )
        return model

    def _weights_beside(
        self, catalogue: Catalogue, names: list[str], prefix: str, model: Mapping[str, str]
    ) -> list[str]:
        """Return the other layers' weights in the state dict that holds the model as a child."""
        parent = prefix.removesuffix(".").rpartition(".")[0]
        written = {catalogue[name].alias_of or name for name in model}
        ties_head = self._config.ties_embeddings
        return [
            name
            for name in names
            if name.endswith((".weight", ".bias"))
            and _without_wrappers(name).startswith(parent)
            and (catalogue[name].alias_of or name) not in written
            and not (ties_head and is_head(name))
        ]

    def require_unwrapped(self, catalogue: Catalogue, names: list[str]) -> None:
        """With no weights to compare, refuse a state dict that may be a wrapper's, as Lightning's.

        A library's model has several children, unless its tied head was left out, which happens
        only in a flat file.
        """
        children = {name.partition(".")[0] for name in names}
        if catalogue.root and len(children) == 1 and all("." in name for name in names):
            (child,) = children
            raise UnsupportedError(
                f"{self._label} has no weights to compare names with, and all that is under "
                f"{quote(catalogue.root)} starts with {quote(child + '.')}; pass "
                f"root={quote(f'{catalogue.root}.{child}')} if that is the model, or "
                f"root={quote(catalogue.root)} to keep the prefix"
            )

    def _candidates(self, names: list[str]) -> dict[str, dict[str, str]]:
        """Return the likely prefixes, the likeliest first, each with the names under it."""
        assert self.shapes is not None
        unwrapped = {name: _without_wrappers(name) for name in names}
        votes: defaultdict[str, int] = defaultdict(int)
        for name in unwrapped.values():
            start = 0
            while start >= 0:
                if name[start:] in self.shapes:
                    votes[name[:start]] += 1
                dot = name.find(".", start)
                start = dot + 1 if dot >= 0 else -1
        likeliest = sorted(votes, key=lambda prefix: -votes[prefix])[:_MOST_PREFIXES_TRIED]
        return {
            prefix: {
                old: new[len(prefix) :] for old, new in unwrapped.items() if new.startswith(prefix)
            }
            for prefix in likeliest or [""]
        }

    def _differences(self, catalogue: Catalogue, names: Mapping[str, str]) -> list[str]:
        """Return, in words, how some tensors under new names differ from the base's, ties aside."""
        assert self.shapes is not None
        shapes = {new: catalogue[old].shape for old, new in names.items()}
        repeated = {names[old] for old in self._repeated(catalogue, names)}
        ties_head = self._config.ties_embeddings
        absent = [n for n in self.shapes if n not in shapes and not (ties_head and is_head(n))]
        absent = list(filterfalse(_COMPUTED_BUFFER.search, absent))
        further = [name for name in shapes if name not in self.shapes and name not in repeated]
        further = list(filterfalse(_COMPUTED_BUFFER.search, further))
        reshaped = [name for name, shape in shapes.items() if self.shapes.get(name, shape) != shape]
        differences = []
        if len(set(names.values())) < len(names):
            differences.append("two tensors have one name once their wrappers are taken out")
        if absent:
            differences.append(f"it lacks {listing(absent)}")
        if further:
            differences.append(f"it also has {listing(further)}")
        if reshaped:
            name = reshaped[0]
            differences.append(
                f"{listing(reshaped)} have other shapes, such as {list(shapes[name])} for "
                f"{list(self.shapes[name])}"
            )
        return differences

    def _repeated(self, catalogue: Catalogue, names: Mapping[str, str]) -> frozenset[str]:
        """Return the tensors that only repeat another, and that the library will tie again."""
        if self.shapes is None:
            dtypes = {old: catalogue[old].dtype for old in names}
            is_tied = self._config.ties_embeddings
            return repeated_weights(catalogue, names, dtypes) if is_tied else frozenset()
        # The base's own weights show what its library does without.
        further = {old for old, new in names.items() if new not in self.shapes}
        if not further:
            return frozenset()
        first_names = {old: catalogue[old].alias_of or old for old in names}
        kept = {first_names[old] for old in names if old not in further}
        aliases = {old for old in further if first_names[old] in kept}
        dtypes = {old: catalogue[old].dtype for old in names}
        return frozenset(aliases | (further & repeated_weights(catalogue, names, dtypes)))

    @cached_property
    def _config(self) -> Config:
        """The base's config, read once, since the base may be remote. `output` edits it."""
        data = self._files.read(CONFIG) if self._files.has(CONFIG) else None
        return Config(f"{self._label.rstrip('/')}/{CONFIG}", data)

    def output(self, catalogue: Catalogue, names: Mapping[str, str], *, is_found: bool) -> Output:
        """Return the folder for these tensors, each with its name in the source and the output.

        Args:
            is_found: `find_model` gave the names, so they are known to be the base's.
        """
        options = self._options
        choice = FileChoice(options.format or "safetensors", options.policy, self._stem)
        if choice.is_distributed() or getattr(options.policy, "split", False):
            raise ValueError("like= writes a model folder, and not a distributed checkpoint")
        read_set = catalogue.opened.weight_set if catalogue.opened else None
        if read_set and read_set.stem and read_set.stem.is_adapter and not self._stem.is_adapter:
            raise UnsupportedError(
                f"it is an adapter, and {self._label} is a whole model; give like= an adapter's "
                "folder"
            )
        needs_comparing = self.shapes is not None and not is_found
        if needs_comparing and (differences := self._differences(catalogue, names)):
            warn(
                f"{catalogue.label}: it differs from {self._label}: {'; '.join(differences)}. "
                "That is right only if its library renames those as it loads"
            )
        repeated = self._repeated(catalogue, names) if choice.format == "safetensors" else ()
        kept = {old: new for old, new in names.items() if old not in repeated}
        target = Target(FlatContents(catalogue, kept, choice, options), stem=self._stem)

        config = self._config
        if not self._stem.is_adapter:
            if is_unquantized(target, new_names=kept.values()):
                config.remove_quantization()
                self._files.drop(QUANTIZATION_FILES)
            elif catalogue.dequantized:
                self._files.drop(QUANTIZATION_FILES)
            elif not (is_found or any(map(self._files.has, QUANTIZATION_FILES))):
                require_codes_declared(config, target)
            update_config(config, target, dtype=main_dtype(target))
            config.forget_weights_name()
        content = config.edited()
        mode = self._files.mode(CONFIG) if content else None
        new_contents = [NewContent(CONFIG, content, mode)] if content else []
        with Within(self._label):
            output = self._files.carried_over([target], new_contents, without=self._left_out())
        if loose := self._loose_weights():
            target.contents.notices.append(
                f"left out {listing(loose)}, which are other weights of {self._label}; copy any "
                "that the model needs"
            )
        read = catalogue.context.size + sum(file.size for file in output.copies)
        stale = list(filter(self._files.is_dropped, QUANTIZATION_FILES))
        return output._replace(
            dropped=stale if self._is_destination else (),
            is_whole_model=True,
            max_bytes=byte_limit(catalogue.context.limits, read),
        )

    def _loose_weights(self) -> list[str]:
        """Return the base's checkpoints that are not known to be other forms of its model."""
        if self._is_destination or self.shapes is None:
            return []
        at_top = [weights for weights in self._sets if not weights.subfolder]
        return [each.member for each in at_top if each.role == "other" and each.kind != "library"]

    def _left_out(self) -> set[str]:
        """Return the base's weights in every form. Its subfolders of those are dropped whole."""
        files = self._files
        subfolders = {weights.subfolder.partition("/")[0] for weights in self._sets}
        names = self._folder.names()
        state = [name.removesuffix("/") for name in names if is_trainer_state(name)]
        files.drop([*filter(None, subfolders), *state, *_BOOKKEEPING])
        return {path for weights in self._sets for path in weights.paths}


def _without_wrappers(name: str) -> str:
    return ".".join(step for step in name.split(".") if step not in _WRAPPER_STEPS)
