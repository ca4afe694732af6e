"""Telling URLs from paths, and keeping their credentials out of what is shown."""

import re
from collections.abc import Callable
from typing import TypeVar

from ..._base.errors import CheckpointError, printable

T = TypeVar("T")

# One letter would be a Windows drive. fsspec chains file systems with `::`.
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{1,30}(?:::\w+)*://"
_KINDS = (
    FileNotFoundError,
    PermissionError,
    TimeoutError,
    ConnectionError,
    OSError,
    ModuleNotFoundError,
    ImportError,
    TypeError,
    ValueError,
)
_SHORTEST_SECRET = 4


def is_url(location: object) -> bool:
    return isinstance(location, str) and re.match(_SCHEME, location) is not None


def _split(url: str) -> tuple[str, list[str]]:
    """Return a URL without its user, query and fragment, and those."""
    scheme, separator, rest = url.partition("://")
    user = re.match(r"[^/?#]*@", rest)
    # What follows a colon and is no port is a password, even with a slash left unescaped.
    if re.match(r"[^/?#:@\[]*:(?![0-9]*([/?#]|\Z))[^@]*[/?#]", rest):
        user = re.match(r"[^@]*@([^/?#]*@)?", rest)
    hidden = user[0] if user else ""
    place, *query = re.split("[?#]", rest[len(hidden) :], maxsplit=1)
    return scheme + separator + place, [hidden[:-1], *query]


def _links(url: str) -> list[tuple[str, list[str]]]:
    return [_split(link) for link in re.split(f"::(?={_SCHEME})", url)]


def redacted(url: str) -> str:
    """Return a URL without its credentials, fit for a message."""
    return printable("::".join(shown for shown, _ in _links(url)))


def has_credentials(url: str) -> bool:
    """Return whether a URL has a user, a query or a fragment, any of which may be a secret."""
    return is_url(url) and any(part for _, hidden in _links(url) for part in hidden)


def _scrubbed(text: str, url: str) -> str:
    """Return a message without the credentials of this URL, or of any other in it."""
    from urllib.parse import unquote

    # Other URLs too: a redirect often leads to a signed one.
    text = re.sub(
        _SCHEME + r"[^\s'\"<>]*", lambda m: redacted(m[0]), text.replace(url, redacted(url))
    )
    hidden = [part for _, parts in _links(url) for part in parts]
    words = {w for part in hidden for w in (part, *re.split(r"(?:^|&)[^&=]*=|[&:/?#@]", part))}
    for word in sorted(words | set(map(unquote, words)), key=len, reverse=True):
        if len(word) >= _SHORTEST_SECRET:
            text = text.replace(word, "***")
    return printable(text)


def guarded(url: str, action: Callable[[], T]) -> T:
    """Run another library's code. Its errors repeat the URL, so they are worded anew."""
    try:
        return action()
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), OSError)
        text = _scrubbed(str(error), url)
        if kind is FileNotFoundError:
            text = "there is no such file or folder"
        elif type(error) is not kind or not text:
            text = f"{type(error).__name__}: {text}".removesuffix(": ")
    # Raised out here, so that the original is not even its context.
    raise kind(f"{redacted(url)}: {text}")
