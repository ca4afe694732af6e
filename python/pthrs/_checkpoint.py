"""An open checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypedDict, TypeVar, Unpack

from . import _backends, _loading
from ._base.dtypes import Array
from ._base.errors import CorruptCheckpointError, Within, prefixed, quote
from ._base.limits import Limits
from ._base.progress import ProgressOption
from ._catalogue import AUTO_ROOTS, Catalogue
from ._formats import locations
from ._formats.locations import Location
from ._model.info import TensorInfo
from ._model.slices import Index
from ._read.buffers import Buffer, as_buffer
from ._read.context import Context
from ._read.options import ReadKeywords, ReadOptions, read_options
from ._read.reader import Reader, Request
from ._selection import Names, Rename, renamed, select

T = TypeVar("T")

_DEFAULT_LIMITS = Limits()
_ROWS_FINGERPRINTED = 64


class SourceKeywords(TypedDict, total=False):
    """The keywords that say how to open a source."""

    member: str | None
    limits: Limits | None
    backend: str | None
    storage_options: Mapping[str, Any] | None


class OpenKeywords(SourceKeywords, total=False):
    """The keywords of `open`."""

    root: str | None


def new_context(source: Location, keywords: SourceKeywords) -> Context:
    """A context that owns no source yet."""
    limits = keywords.get("limits")
    limits = _DEFAULT_LIMITS if limits is None else limits
    if not isinstance(limits, Limits):
        raise TypeError(f"limits must be a pthrs.Limits, not {type(limits).__name__}")
    return Context(locations.label(source), _backends.choose(keywords.get("backend")), limits)


class BaseCheckpoint(Mapping[str, T]):
    """All of a checkpoint that does not depend on the type of its arrays."""

    def __init__(self, source: Location, **keywords: Unpack[OpenKeywords]) -> None:
        for name in keywords.keys() - OpenKeywords.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        root = keywords.get("root")
        if not isinstance(root, str | None):
            raise TypeError(f"root must be a str or None, not {root!r}")
        self._keywords = keywords
        self._digest: tuple[int, int] | None = None
        self._reference = locations.reference(source)
        self._context = context = new_context(source, keywords)
        try:
            with Within(context.label):
                contents = locations.examine(context, source, keywords.get("storage_options"))
                table = contents.open(
                    context.label, keywords.get("member"), AUTO_ROOTS if root == "auto" else ()
                )
                if table.has_ragged():
                    from ._formats.ragged import Splitter, expanded

                    table = expanded(Splitter(context), table)
            self._catalogue = Catalogue(context.label, table, root)
        except BaseException:
            context.close()
            raise

    # What is known without reading

    @property
    def source(self) -> str:
        """The path or URL, without credentials, or a description of the object given."""
        return self._context.label

    @property
    def format(self) -> str:
        """The container's kind, such as `"zip"`, `"legacy"` or `"safetensors"`."""
        return self._catalogue.table.format

    @property
    def root(self) -> str | None:
        """The prefix that the names leave out, which `root="auto"` may have chosen."""
        return self._catalogue.root

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Each tensor's description, by name."""
        return self._catalogue

    @property
    def metadata(self) -> Mapping[str, str]:
        """The text in a safetensors header. Empty for other formats."""
        return dict(self._catalogue.table.metadata)

    @property
    def globals(self) -> frozenset[str]:
        """Every `module.name` that the pickles refer to, as they spell it."""
        return frozenset(self._catalogue.table.globals())

    def structure(self) -> Any:
        """The whole saved object, as `load_object` gives it but with `TensorInfo` for tensors."""
        with Within(self.source):
            return _loading.structure(self._context, self._catalogue, None)

    # Reading

    def read(
        self, name: str, *, index: Index = None, out: Any = None, **options: Unpack[ReadKeywords]
    ) -> T:
        """One tensor or a basic slice of it, touching only the bytes that it needs.

        Given `out`, a writable array of the result's shape, it converts to that array's dtype,
        fills it and returns it. With nothing else to return, it raises even if `errors="skip"`.
        """
        problem = self._catalogue.tensor(name).problem
        if problem:
            raise prefixed(f"{self.source}: tensor {quote(name)}", problem.error())
        settings = self._options(options)._replace(skip=False)
        indices = {} if index is None else {name: index}
        return self._load([name], None, indices, {} if out is None else {name: out}, settings)[name]

    def load(
        self,
        *,
        names: Names | None = None,
        exclude: Names | None = None,
        rename: Rename | None = None,
        index: Mapping[str, Index] | None = None,
        out: Mapping[str, Any] | None = None,
        **options: Unpack[ReadKeywords],
    ) -> dict[str, T]:
        """Many tensors in one parallel pass.

        `index` and `out` map names, before any renaming, to slices and to buffers. With `out`
        and no `names`, its keys are the names.
        """
        for keyword, given in (("index", index), ("out", out)):
            if not isinstance(given, Mapping | None):
                raise TypeError(
                    f"{keyword} must map names to values, not be a {type(given).__name__}"
                )
            select(self.source, self._catalogue, list(given or ()), None)
        if names is None and out is not None:
            names = list(out)
        everything = names is None and exclude is None and self._catalogue.is_whole
        chosen = None if everything else select(self.source, self._catalogue.rows, names, exclude)
        return self._load(chosen, rename, index or {}, out or {}, self._options(options))

    def stream(
        self,
        *,
        names: Names | None = None,
        exclude: Names | None = None,
        rename: Rename | None = None,
        **options: Unpack[ReadKeywords],
    ) -> Iterator[tuple[str, T]]:
        """`(name, array)` pairs in file order, reading ahead in bounded memory."""
        chosen = select(self.source, self._catalogue.rows, names, exclude)
        requests = [Request(name, self._catalogue.tensor(name)) for name in chosen]
        with Within(self.source):
            reader = Reader(self._context, self._options(options))
            pairs = _loading.stream(reader, requests, renamed(chosen, rename), self._wrap())
        _loading.warn_of_file(self._context, self._catalogue)
        return pairs

    def verify(self, *, threads: int | None = None, progress: ProgressOption = None) -> None:
        """Check every CRC and every view's bounds. Raises one error that lists what is wrong."""
        options = read_options({"threads": threads, "progress": progress})
        with Within(self.source):
            _loading.verify(Reader(self._context, options), self._catalogue)

    def _wrap(self) -> _loading.Wrap | None:
        return None

    def _options(self, keywords: ReadKeywords) -> ReadOptions:
        return read_options(keywords)

    def _buffer(self, out: Any) -> Buffer:
        return as_buffer(out)

    def _overwriting(self, out: Any) -> None:
        """Called for each of the caller's buffers that a read is about to fill."""

    def _load(
        self,
        names: list[str] | None,
        rename: Rename | None,
        index: Mapping[str, Index],
        out: Mapping[str, Any],
        options: ReadOptions,
    ) -> dict[str, T]:
        listed = self._catalogue.table.names() if names is None else names
        keys = renamed(listed, rename)
        given = {name: out[name] for name in listed if name in out} if out else {}
        buffers = {name: self._buffer(buffer) for name, buffer in given.items()}
        for buffer in given.values():
            self._overwriting(buffer)
        with Within(self.source):
            reader = Reader(self._context, options)
            results = _loading.load(reader, self._catalogue, names, index, buffers, self._wrap())
        if out:
            results = [
                r if r is None else out.get(n, r) for n, r in zip(listed, results, strict=True)
            ]
        loaded = dict(zip(keys, results, strict=True))
        if reader.left_out:
            loaded = {key: result for key, result in loaded.items() if result is not None}
        _loading.warn_of_file(self._context, self._catalogue)
        reader.warn()
        return loaded

    # The protocols

    def __getitem__(self, name: str) -> T:
        return self.read(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self.read(name) if name in self else default

    def __contains__(self, name: object) -> bool:
        return name in self._catalogue

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalogue)

    def __len__(self) -> int:
        return len(self._catalogue)

    # A mapping's own comparison would read every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        state = ", closed" if self._context.closed else ""
        return f"<Checkpoint {self.source}: {self.format}, {len(self)} tensors{state}>"

    def close(self) -> None:
        """Release the source. Arrays already read, mapped ones too, stay valid."""
        self._context.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[Any, ...]]:
        if self._reference is None:
            raise TypeError("only a checkpoint opened from a path or a URL can be pickled")
        return _reopen, (type(self), self._reference, self._keywords, self._fingerprint())

    def _fingerprint(self) -> tuple[int, int]:
        """Enough to notice that a path now holds another checkpoint, with no tensor read."""
        if self._digest is None:
            table = self._catalogue.table
            names, step = table.names(), len(table) // _ROWS_FINGERPRINTED + 1
            rows = [(names[row], table.tensor(row)) for row in range(0, len(table), step)]
            facts = (
                [(name, t.dtype, t.shape, t.view and t.view.record.crc) for name, t in rows],
                [record.crc for record in table.records()],
            )
            self._digest = len(table), self._context.backend.crc32(ascii(facts).encode())
        return self._digest


def _reopen(kind: Any, reference: str, keywords: OpenKeywords, fingerprint: object) -> Any:
    checkpoint = kind(reference, **keywords)
    if checkpoint._fingerprint() != fingerprint:
        checkpoint.close()
        raise CorruptCheckpointError(f"{checkpoint.source}: it changed after it was pickled")
    return checkpoint


class Checkpoint(BaseCheckpoint[Array]):
    """A read-only mapping from dotted names to arrays, which are read when asked for.

    Make one with `pthrs.open`. It is safe to share between threads and across `fork`, and one
    opened from a path or URL pickles as a reference to that.
    """

    __module__ = "pthrs"

    def to_dask(self, name: str) -> Any:
        """A tensor as a lazy `dask.array.Array`, each chunk of which reads only its slice."""
        from ._dask import to_dask

        return to_dask(self, name)
