"""From a URL, which may chain several with `::`, to the store that it names.

Archives and caches are taken off the front one at a time, so that what is behind them is read
as it would be alone.
"""

import re
from collections.abc import Mapping
from typing import Any

from ..._base.limits import Limits
from .filesystems import FileSystem, fsspec
from .store import Store

_ARCHIVE = r"(zip|tar)(?:://.*?)?"
_CACHE = r"(simplecache|filecache|blockcache|cached)(?:://)?"


def locate(url: str, options: Mapping[str, Any], limits: Limits) -> Store:
    """Return the store that a URL names, with the path that the URL stands for there."""
    fsspec()  # so that its absence is reported with the extra to install
    store = _store(url, options, limits)
    store.recipe = locate, (url, options, limits)
    return store


def _store(url: str, options: Mapping[str, Any], limits: Limits) -> Store:
    if chain := re.fullmatch(f"({_ARCHIVE}|{_CACHE})::(.+)", url, re.DOTALL):
        link, archive, cache, rest = chain.groups()
        link_options, others = _split_options(archive or cache, rest, options)
        behind = locate(rest, others, limits)
        if archive:
            from .archives import Archive

            return Archive(url, link, behind, link_options, limits)
        from .caches import Cache

        return Cache(url, cache, behind, link_options, others)
    if _is_web(url):
        from .http import Web

        return Web(url, options)
    if re.match(r"hf://(?!buckets/)", url):
        from .hub import Hub

        return Hub(url, options)
    return FileSystem(url, options)


def _is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _split_options(
    protocol: str, rest: str, options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options for a chain's first link, and for the rest.

    As in fsspec, each link's are under its protocol, and any others are the first one's.
    """
    links = [rest] if _is_web(rest) else re.split(r"(?<!\[)::", rest)
    behind = [link.partition("://")[0] if "://" in link else link for link in links]
    if "://" not in links[-1]:
        behind[-1] = "file"
    unclaimed = dict(options)
    others = {name: unclaimed.pop(name) for name in behind if name in unclaimed}
    first = dict(unclaimed.pop(protocol, {})) | unclaimed
    if len(links) == 1:
        return first, dict(others.get(behind[0], {}))
    return first, others
