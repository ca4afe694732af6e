"""Where on this machine a source lies, however the caller gave it."""

import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

from .._base.limits import Limits
from .._checkpoint import BaseCheckpoint
from .._formats.locations import reference
from .._io.remote.urls import is_url


class Origin(NamedTuple):
    path: str
    #: The caller gave the path itself, not a URL or a file object.
    plain: bool = False
    #: The checkpoint is an entry of the archive at the path.
    inside: bool = False


def origin_of(source: Any, destination: Any) -> Origin | None:
    place = source._reference if isinstance(source, BaseCheckpoint) else reference(source)
    if place is not None:
        return _of_url(place) if is_url(place) else Origin(place, plain=True)
    if isinstance(source, BaseCheckpoint):  # of a file object, whose name is its label
        return Origin(os.path.abspath(source.source)) if os.path.isfile(source.source) else None
    for path in (getattr(source, "name", ""), destination):
        with suppress(AttributeError, OSError, TypeError, ValueError):
            if os.path.samestat(os.fstat(source.fileno()), os.stat(path)):
                return Origin(os.path.abspath(os.fsdecode(path)))
    return None


def _of_url(url: str) -> Origin | None:
    from .._io.remote.chains import locate

    if link := re.search(r"(?:^|::)((?:file|local)://.*)", url):
        with suppress(ImportError, OSError, ValueError):  # which opening it will report
            return Origin(locate(link[1], {}, Limits()).path, inside="://" in url[: link.start()])
    return None
