"""Opening a folder as one checkpoint, be it on this machine, at a URL or in an archive."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from .._base import errors
from .._base.errors import CheckpointError, NotACheckpointError, Within, listing, quote
from .._base.json_text import parse_object
from .._io.folders import Folder, confined, is_index
from .._read.context import Context
from .._table.table import Table
from . import choice as rule
from . import dcp, huggingface, left_out, unzipped, weight_names
from .choice import Choice, Search
from .left_out import MOST_PROBED, Chosen, starting_as_checkpoints
from .ranks import finding
from .ranks import names as rank_names
from .shards import Shards
from .single import Contents

#: What to look for where a folder cannot be listed.
USUAL_NAMES = [*weight_names.usual_names(), dcp.METADATA, dcp.rank_metadata(0)]
CONFIG = "config.json"
_USUAL_VARIANT = "fp16"
_LONGEST_CONFIG = 1 << 20


def examine(context: Context, folder: Folder, index: str | None = None) -> Contents:
    """Find out what a folder holds. `index` is the name of its index, if the caller gave that."""
    view = View(context, folder)
    if index is not None:
        shards = Shards(context, folder)
        shards.require(index)
        return Contents(partial(view.open_index, shards, index), {})
    if context.member is None:
        return view.contents(view.search(""), "")
    # The members of a package or a `.pt2` archive are not files that can be read alone.
    with suppress(OSError):
        place = rule.search(view.listed).settled() if folder.listable else None
        if place and place[1].kind == "unzipped":
            contents = unzipped.examine(context, folder, place[0])
            if contents and context.member in contents.members:
                return contents
            context.files.clear()
    return view.member(context.member)


class View:
    """A folder, each part of which is listed once."""

    def __init__(self, context: Context, folder: Folder) -> None:
        self._context, self._folder = context, folder
        self._names: dict[str, Sequence[str]] = {}

    def listed(self, below: str) -> Sequence[str]:
        """The names in a subfolder, or none if it may not be listed."""
        if below not in self._names:
            try:
                self._names[below] = self._folder.names(below)
            except (PermissionError, FileNotFoundError, NotADirectoryError):
                if not below:
                    raise
                self._names[below] = []
        return self._names[below]

    def search(self, below: str) -> Search:
        """Where the weights are, in a folder that the caller named."""
        if not self._folder.listable:
            self._look(below)
        found = rule.search(self.listed, below)
        return found if below in found.places else self._latest(found, below) or found

    def _look(self, below: str) -> None:
        """Ask for the likeliest names first, where there is no listing."""
        variant = self._context.variant
        further = weight_names.usual_names(variant or _USUAL_VARIANT)
        with suppress(FileNotFoundError, PermissionError):
            self._names[below] = self._folder.look(below, further if variant else USUAL_NAMES)
        if not rule.choose(known := self._names.get(below, []), variant):
            try:
                known = [*known, *self._folder.look(below, USUAL_NAMES if variant else further)]
            except (FileNotFoundError, PermissionError):
                if not (known := finding.probed(self._folder, below, known)):
                    raise
            else:
                known = known if rule.choose(known) else finding.probed(self._folder, below, known)
            self._names[below] = sorted(set(known))

    def _latest(self, found: Search, top: str) -> Search | None:
        """The save that DeepSpeed's `latest` names, if that file is above all the weights."""
        saves = (path for path, choice in found.places.items() if choice.kind == "ranks")
        parents = {path[: path.rfind("/", 0, -1) + 1] for path in saves}
        if not (found.places or self._folder.listable):
            parents = {top}
        for parent in sorted(parents, key=len)[:1]:
            above = all(path.startswith(parent) for path in found.places)
            if above and rank_names.LATEST in self.listed(parent):
                return self._saved_as(parent, finding.latest_tag(self._folder, parent))
        return None

    def _saved_as(self, parent: str, tag: str | None) -> Search | None:
        if tag is None:
            return None
        below = f"{parent}{tag}/"
        if not self._folder.listable:
            self._names[below] = finding.probed(self._folder, below, [])
        return Search({below: rule.choose(self.listed(below)) or Choice("ranks")})

    def member(self, member: str) -> Contents:
        """The file or subfolder that the caller named."""
        try:
            path = confined(member)
        except CheckpointError:
            path = ""
        below, slash, name = path.rpartition("/")
        if not self._folder.listable and (
            files := finding.series(self._folder, below + slash, name)
        ):
            self._names[below + slash] = files = finding.probed(self._folder, below + slash, files)
            return self._of_ranks(member, below + slash, finding.matching(name, files))
        siblings = self._siblings(path) if path else []
        if path in siblings:
            shards = Shards(self._context, self._folder, below + slash)
            opener = self.open_index if is_index(name) else self._open_file
            return Contents(None, {}, {member: partial(opener, shards, name)})
        if f"{path}/" not in siblings:
            if files := finding.matching(name, [own.rpartition("/")[2] for own in siblings]):
                return self._of_ranks(member, below + slash, files)
            raise errors.missing(
                f"{self._context.label}: no member {quote(member)}", member, siblings
            )
        with Within(f"member {quote(member)}"):
            inner = self.contents(self.search(f"{path}/"), f"{path}/")
        return Contents(None, {}, {member: partial(inner.parse, self._context.label, None)})

    def _of_ranks(self, member: str, below: str, files: Sequence[str]) -> Contents:
        shards = Shards(self._context, self._folder, below)
        return Contents(None, {}, {member: partial(self._merge, shards, files)})

    def _merge(self, shards: Shards, files: Sequence[str], roots: Sequence[str]) -> Table:
        from .ranks import merging

        beside = self._names.get(shards.below, files)
        return merging.parse(shards, files, beside, roots)

    def _siblings(self, path: str) -> list[str]:
        """What is beside a path, itself included if it exists."""
        below, slash, name = path.rpartition("/")
        if self._folder.listable:
            return [below + slash + other for other in self.listed(below + slash)]
        linked: list[str] = []
        with suppress(FileNotFoundError, PermissionError):
            linked = [below + slash + other for other in self._folder.look(below + slash, [name])]
        if path in linked:
            return linked
        try:
            self.search(f"{path}/")
        except FileNotFoundError:
            if linked:
                return linked
            raise
        return [f"{path}/"]

    def contents(self, found: Search, top: str) -> Contents:
        """What a search of `top` has found."""
        if place := found.settled():
            below, choice = place
            if choice.kind != "unzipped":
                return Contents(partial(self._open, top, below, choice), {})
            if contents := unzipped.examine(self._context, self._folder, below):
                return contents
        elif found.places:
            found.refuse_megatron()
            raise NotACheckpointError(
                "not a checkpoint: its weights are in subfolders; with member=, open one of "
                + listing(found.places)
            )
        if files := self.by_content(top):
            return Contents(partial(self._open, top, top, Choice("loose", files)), {})
        holding = f"it holds {listing(names)}" if (names := self.listed(top)) else "it is empty"
        raise NotACheckpointError(f"not a checkpoint: it is a folder with no weights; {holding}")

    def by_content(self, top: str) -> list[str]:
        """The last resort: those of a few files that start as checkpoints, whatever their names."""
        names = self.listed(top)
        files = [n for n in names if not (n.endswith("/") or weight_names.is_companion(n))]
        few = files if len(files) <= MOST_PROBED else []
        return starting_as_checkpoints(self._folder, few, top)

    def _open_file(self, shards: Shards, name: str, roots: Sequence[str]) -> Table:
        if name in (dcp.METADATA, dcp.rank_metadata(0)):
            return dcp.parse(shards, dcp.metadata_files(self.listed(shards.below)), roots)
        return shards.parse(name, roots=roots)

    def open_index(self, shards: Shards, index: str, roots: Sequence[str]) -> Table:
        """An index that the caller named, beside which only its own shards could be missed."""
        table = huggingface.parse(shards, [index], roots)
        self.warn([shards.below + name for name in self._unlisted_shards(shards)])
        return table

    def _unlisted_shards(self, shards: Shards) -> list[str]:
        names = weight_names.skipped_numbers(shards.files, MOST_PROBED)
        return starting_as_checkpoints(self._folder, names, shards.below)

    def _open(self, top: str, below: str, choice: Choice, roots: Sequence[str]) -> Table:
        context, names = self._context, self.listed(below)
        if context.variant is None:
            choice = self._configured(below, choice) or choice
        elif (wanted := rule.choose(names, context.variant)) is None:
            raise weight_names.no_variant(context.label, context.variant, names)
        else:
            choice = wanted
        shards = Shards(context, self._folder, below)
        if choice.kind == "distributed":
            table = dcp.parse(shards, dcp.metadata_files(choice.files), roots)
        elif choice.kind == "ranks":
            table = self._merge(shards, choice.files, roots)
        else:
            table = huggingface.parse(shards, choice.files, roots)
            finding.require_whole(shards, table, names)
        files, links = self.left_out(top, Chosen(below, choice, set(shards.files), context.variant))
        unlisted = [below + name for name in self._unlisted_shards(shards)]
        self.warn(list(dict.fromkeys(unlisted + files)), links)
        return table

    def _configured(self, below: str, choice: Choice) -> Choice | None:
        """The weights that a config names for transformers, if the folder has others too."""
        ends = ".safetensors", ".safetensors.index.json"
        others = {n for n in self.listed(below) if n.endswith(ends)}
        others = {n for n in others - {*choice.files[:1]} if not weight_names.NUMBERED.search(n)}
        unlisted = not self._folder.listable
        if (others or unlisted) and self._has(below, CONFIG):
            with suppress(FileNotFoundError, PermissionError, CheckpointError):
                text = self._folder.head(below + CONFIG, _LONGEST_CONFIG)
                name = parse_object(text, "the config").get("transformers_weights")
                if type(name) is not str:
                    return None
                if unlisted and name.endswith(ends) and "/" not in name and self._has(below, name):
                    others.add(name)
                if name in {*others, *choice.files}:
                    return Choice("library", [name], weight_names.form_of(name))
        return None

    def _has(self, below: str, name: str) -> bool:
        if name in self.listed(below):
            return True
        with suppress(FileNotFoundError, PermissionError):
            return not self._folder.listable and name in self._folder.look(below, [name])
        return False

    def left_out(self, top: str, chosen: Chosen) -> tuple[list[str], list[str]]:
        return left_out.weights(self._folder, self.listed, top, chosen)

    def warn(self, members: Sequence[str], links: Sequence[str] = ()) -> None:
        parts = [f"in {listing(members)}; pass one as member= to read it"] if members else []
        if links:
            parts.append(f"behind {listing(links)}; open a link to a folder by its own path")
        if parts:
            errors.warn(
                f"{self._context.label}: read {quote(self._context.files[0])}, and left out the "
                f"weights {'. It also left out those '.join(parts)}"
            )
