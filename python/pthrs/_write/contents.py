"""What one checkpoint puts in an output, and the tensors that it has to leave out or leave wide."""

from abc import ABC, abstractmethod
from collections import defaultdict

from .._base.errors import CorruptCheckpointError, listing, prefixed, quote, warn
from .._catalogue import Catalogue
from .._read.request import Omissions
from .copying import Problems
from .layout import OutputPlan
from .options import WriteOptions


class Contents(ABC):
    """The tensors, and perhaps other values, that are to be written from one source.

    Damage and overflow show only on reading. So the pipeline lays the files out, tries to fill
    them, and if that fails has the contents `revise` themselves and starts again.

    Attributes:
        notices: Warnings to give once the call is known not to be refused.
    """

    def __init__(self, catalogue: Catalogue, options: WriteOptions) -> None:
        self.catalogue = catalogue
        self._options = options
        self._omissions = Omissions(options.read.skip)
        #: For a dtype, the names of the tensors that have values too large for it.
        self._too_large: defaultdict[str, list[str]] = defaultdict(list)
        self.notices: list[str] = []

    @abstractmethod
    def lay_out(self) -> OutputPlan:
        """Return the files. A tensor that cannot be written raises, or is left out if asked."""

    @abstractmethod
    def revise(self, problems: Problems) -> None:
        """Take in the problems of the last plan's slices, so that the next plan has none."""

    @abstractmethod
    def dtypes(self) -> dict[str, str]:
        """Return the dtype that each named tensor will have, by its name in the source."""

    def has_other_values(self) -> bool:
        """Return whether more than tensors is written, as in a training checkpoint."""
        return False

    def _refuse_if_all_damaged(self) -> None:
        """Raise if damage is why there is nothing to write. Call it only when there is none."""
        for name, error in self._omissions.skipped:
            if isinstance(error, CorruptCheckpointError):
                raise prefixed(f"skipping leaves no tensor to write: tensor {quote(name)}", error)

    def warn(self) -> None:
        """Tell of the tensors that were skipped, or that keep a wider dtype than was asked."""
        label = self.catalogue.label
        for text in self.notices:
            warn(f"{label}: {text}")
        self._omissions.warn(label)
        for dtype, names in self._too_large.items():
            warn(
                f"{label}: {listing(dict.fromkeys(names))} will stay as stored, since {dtype} "
                "would make finite values infinite"
            )
