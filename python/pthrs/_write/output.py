"""All that one call writes: each checkpoint's files, and those that go beside them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .._formats.weight_names import Stem
from .contents import Contents


class Target:
    """One checkpoint's place in an output.

    Attributes:
        plan: Its files. They are laid out again whenever its contents have been revised.
        subfolder: Where they go, ending in a slash unless it is the top.
        stem: What they are called, or None for a file that keeps a name of its own.
        mode: Their permissions, if not the usual ones.
        losses: Gives, in words, what the source holds that they do not, and the call did not name.
    """

    def __init__(
        self,
        contents: Contents,
        *,
        subfolder: str = "",
        stem: Stem | None = Stem(),  # noqa: B008
        mode: int | None = None,
        losses: Callable[[], list[str]] = list,
    ) -> None:
        self.contents = contents
        self.plan = contents.lay_out()
        self.subfolder = subfolder
        self.stem = stem
        self.mode = mode
        self.losses = losses

    def paths(self) -> list[str]:
        """Return the paths of its files. The last is the entry."""
        return [self.subfolder + name for name in self.plan.names()]


class CopiedFile(NamedTuple):
    """A file of a source folder. `blocks` reads it, once."""

    path: str
    size: int
    blocks: Iterator[bytes]
    mode: int | None = None


class NewContent(NamedTuple):
    """A small file whose bytes are known, such as an edited config."""

    path: str
    content: bytes
    mode: int | None = None


class Link(NamedTuple):
    """A link to a folder."""

    path: str
    target: str


class Subfolder(NamedTuple):
    path: str
    mode: int | None = None


class Output(NamedTuple):
    """What a call writes.

    Attributes:
        dropped: The files and folders that the call has asked to remove from the destination.
        is_whole_model: It stands for a whole folder, so no other model's weights may stay there.
        max_bytes: The limit on all of it together, if that is not the first target's.
    """

    targets: Sequence[Target]
    copies: Sequence[CopiedFile] = ()
    new_contents: Sequence[NewContent] = ()
    links: Sequence[Link] = ()
    subfolders: Sequence[Subfolder] = ()
    dropped: Sequence[str] = ()
    is_whole_model: bool = False
    max_bytes: int | None = None

    def other_paths(self) -> list[str]:
        """Return the paths of the files that are not a target's."""
        return [file.path for file in self.copies] + [file.path for file in self.new_contents]
