"""What `check`, `stats` and `diff` return."""

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from .._table.info import TensorInfo

T = TypeVar("T", bound=type)

PLACES_LISTED = 10


def _public(kind: T) -> T:
    """Have pickles name a class, and those inside it, by their public paths."""
    kind.__module__ = "pthrs"
    for member in vars(kind).values():
        if isinstance(member, type):
            member.__module__ = "pthrs"
    return kind


def _from_source(source: str, place: str) -> str:
    """Return a place within a source as a place that starts at the source."""
    return f"{source} > {place}" if place else source


@_public
@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """What `check` found. It is true if it is `ok`.

    `results` has an entry for each source, in order. The other attributes cover them all, with
    places that start at the source.
    """

    @dataclass(frozen=True, kw_only=True)
    class Global:
        """A `module.name` that a pickle would import.

        Attributes:
            verdict: `allowed` by `torch.load(weights_only=True)`, `dangerous` or `unknown`.
            accepted: It is allowed, or the caller said to accept it.
            places: The first few pickles that name it, each as the steps that lead to it.
        """

        name: str
        verdict: Literal["allowed", "dangerous", "unknown"]
        accepted: bool
        places: tuple[str, ...]

    @dataclass(frozen=True, kw_only=True)
    class Problem:
        """Damage, or something that could not be examined."""

        place: str
        text: str

    @dataclass(frozen=True, kw_only=True)
    class Source:
        """All that was found in one source. The source itself is the empty place.

        Attributes:
            problems: The first hundred.
            files: The files examined, not counting the members of archives.
            pickles: The pickles found in them.
            opened: Something in it was read to its end as a checkpoint, a pickle or an array.
            error: Why the source as a whole does not open, for a cause other than damage.
        """

        source: str
        globals: tuple["CheckResult.Global", ...]
        problems: tuple["CheckResult.Problem", ...]
        files: int
        pickles: int
        opened: bool
        error: str | None

        @property
        def refused(self) -> tuple["CheckResult.Global", ...]:
            """The globals that are not accepted."""
            return tuple(found for found in self.globals if not found.accepted)

        @property
        def ok(self) -> bool:
            """It has no problem, and no global is refused."""
            return not (self.problems or self.refused)

        def __bool__(self) -> bool:
            return self.ok

    results: tuple[Source, ...]

    @property
    def globals(self) -> tuple[Global, ...]:
        """Each global once, sorted by name."""
        merged: dict[str, CheckResult.Global] = {}
        for result in self.results:
            for found in result.globals:
                places = merged[found.name].places if found.name in merged else ()
                places += tuple(_from_source(result.source, place) for place in found.places)
                merged[found.name] = replace(found, places=places[:PLACES_LISTED])
        return tuple(merged[name] for name in sorted(merged))

    @property
    def refused(self) -> tuple[Global, ...]:
        """The globals that are not accepted."""
        return tuple(found for found in self.globals if not found.accepted)

    @property
    def problems(self) -> tuple[Problem, ...]:
        """Damage, and whatever could not be examined."""
        return tuple(
            replace(problem, place=_from_source(result.source, problem.place))
            for result in self.results
            for problem in result.problems
        )

    @property
    def ok(self) -> bool:
        """No source has a problem, and no global is refused."""
        return all(self.results)

    def __bool__(self) -> bool:
        return self.ok


@_public
@dataclass(frozen=True, kw_only=True)
class StatsResult:
    """What `stats` found.

    Attributes:
        source: The source, or all of them with commas between.
        tensors: Those of each source in turn, in saved order.
    """

    @dataclass(frozen=True, kw_only=True)
    class Tensor:
        """The statistics of a tensor, or of one part of a complex one.

        Attributes:
            part: `real` or `imag`; `bits` for the raw integers of float4 and bits types.
            min: The least finite value. It and the next three are `None` if there is none.
            max: The greatest finite value.
            mean: The mean of the finite values.
            std: Their standard deviation: the population's, as `numpy.std` gives it.
            nan: How many values are NaN.
            inf: How many are infinite.
            edges: The edges of the finite values' histogram, as `numpy.histogram` means them.
                There are up to 16 bins, whose width is a power of two.
            counts: How many values each bin has.
            problem: Why it has no values, as for a meta tensor.
            source: The source that holds it.
        """

        name: str
        part: Literal["real", "imag", "bits"] | None
        shape: tuple[int, ...]
        dtype: str
        min: float | None
        max: float | None
        mean: float | None
        nan: int
        inf: int
        edges: tuple[float, ...]
        counts: tuple[int, ...]
        problem: str | None
        # Results that earlier releases pickled lack these two, and get the defaults.
        std: float | None = None
        source: str = ""

    source: str
    tensors: tuple[Tensor, ...]

    @property
    def with_nan(self) -> tuple[str, ...]:
        """The names of the tensors that hold a NaN."""
        return tuple(dict.fromkeys(tensor.name for tensor in self.tensors if tensor.nan))

    @property
    def with_inf(self) -> tuple[str, ...]:
        """The names of the tensors that hold an infinity."""
        return tuple(dict.fromkeys(tensor.name for tensor in self.tensors if tensor.inf))

    @property
    def finite(self) -> bool:
        """No value is NaN or infinite."""
        return not (self.with_nan or self.with_inf)


@_public
@dataclass(frozen=True, kw_only=True)
class DiffResult:
    """What `diff` found, in saved order. It is true if anything differs.

    Attributes:
        added: The tensors that only the new source has.
        removed: Those that only the old one has.
        changed: Those whose shape, dtype or values differ.
        unchanged: The number of the others.
        max_difference: The largest gap between two elements, even if it is within the tolerance.
        values: What differs beside the tensors. It is empty if that was not compared.
    """

    @dataclass(frozen=True, kw_only=True)
    class Tensor:
        """A tensor that both have, and that differs.

        Attributes:
            differing: How many elements are beyond the tolerance.
            max_difference: The largest gap. It and `differing` are `None` if the shapes differ,
                or if either has no values.
        """

        name: str
        changes: tuple[Literal["shape", "dtype", "values"], ...]
        old: TensorInfo
        new: TensorInfo
        differing: int | None
        max_difference: float | None

    @dataclass(frozen=True, kw_only=True)
    class Value:
        """Something other than a tensor that differs. The side that lacks it has `None`."""

        name: str
        change: Literal["added", "removed", "changed"]
        old: Any
        new: Any

    added: tuple[TensorInfo, ...]
    removed: tuple[TensorInfo, ...]
    changed: tuple[Tensor, ...]
    unchanged: int
    max_difference: float | None
    values: tuple[Value, ...]

    @property
    def same(self) -> bool:
        """Nothing that was compared differs."""
        return not (self.added or self.removed or self.changed or self.values)

    def __bool__(self) -> bool:
        return not self.same
