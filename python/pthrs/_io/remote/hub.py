"""A repository on the Hugging Face Hub, at the commit that was current when it was opened."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..._base.extras import require
from ..sources import Source
from .client import DEFAULT_TIMEOUT, Client, Response
from .filesystems import FileSystem, version_of
from .http import HttpFile

T = TypeVar("T")


def _hub(module: str = "") -> Any:
    name = f"huggingface_hub.{module}".rstrip(".")
    return require(name, extra="remote", purpose="reading from the Hugging Face Hub")


class Hub(FileSystem):
    """Listings take turns, as the file system fills them in bit by bit. Ranges go around it."""

    def __init__(self, url: str, options: Mapping[str, Any], commit: str | None = None) -> None:
        # An instance of its own: the shared one remembers even that a repository does not exist.
        super().__init__(url, {**options, "skip_instance_cache": True})
        self._options = options
        self._commit = commit
        self.place = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Hub, (self.url, self._options, self._commit)

    def reads_in_order(self) -> bool:
        return False

    def _pinned(self, path: str) -> str:
        def pin(system: Any) -> str:
            at = system.resolve_path(path)
            if self._commit is None:
                api = _hub().HfApi(endpoint=system.endpoint, token=system.token)
                self._commit = api.repo_info(
                    at.repo_id,
                    revision=at.revision,
                    repo_type=at.repo_type,
                    timeout=_hub("constants").HF_HUB_ETAG_TIMEOUT,
                ).sha
            kind = _hub("constants").REPO_TYPES_URL_PREFIXES.get(at.repo_type, "")
            return f"{kind}{at.repo_id}@{self._commit}/{at.path_in_repo}".rstrip("/")

        return self.call(pin)

    def _ask(self, path: str, question: Callable[[Any], T]) -> T:
        """A commit's listings stay true."""
        return self.call(question)

    def names(self, path: str) -> list[str]:
        return super().names(self._pinned(path))

    def info(self, path: str) -> dict[str, Any]:
        return super().info(self._pinned(path))

    def _file(self, path: str, info: Mapping[str, Any]) -> Source:
        address, token = self.call(lambda system: (system.url(info["name"]), system.token))
        headers = _hub("utils").build_hf_headers(token=token)
        timeout = max(_hub("constants").HF_HUB_DOWNLOAD_TIMEOUT, DEFAULT_TIMEOUT)
        client = Client(address, {"headers": headers, "timeout": timeout})
        return _HubFile(client, address, int(info["size"]), version_of(info))


class _HubFile(HttpFile):
    """A file of a commit, which never changes."""

    # The Hub rations requests in windows of five minutes.
    longest_wait = 300

    def is_same_version(self, response: Response) -> bool:
        return True

    def _revalidate(self) -> None:
        pass
