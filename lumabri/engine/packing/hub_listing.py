"""What a revision of a model has: by the hub's word, or by its cache's when it is out of reach."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
)

from lumabri.disk import write_whole
from lumabri.engine.packing.hub_id import HubId
from lumabri.engine.packing.shards import is_packed, is_weights
from lumabri.errors import BadInput, LumabriError, Unavailable

# A mirror that fetches a file before it answers needs the client's own timeouts raised.
TIMEOUT_S = max(30, constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)

log = logging.getLogger(__name__)


class Listing(NamedTuple):
    commit: str
    sizes: dict[str, int]
    contents: dict[str, str] | None  # what tells each file's versions apart; not from the cache

    def digest_of(self, files: Iterable[str]) -> str:
        """Of those that can go into a pack. Empty if it cannot be told."""
        if self.contents is None:
            return ""
        packed = sorted((f, self.contents[f]) for f in files if is_packed(f) or is_weights(f))
        return hashlib.sha256(ascii(packed).encode()).hexdigest()


def list_revision(hub_id: HubId) -> Listing:
    try:
        with hub_errors_explained(hub_id):
            return _ask_the_hub(hub_id)
    except Unavailable:
        if not (snapshot := _cached_revision(hub_id)):
            raise
    log.warning("the hub is out of reach, so %s is its cached commit %.12s", hub_id, snapshot.name)
    files = (path for path in sorted(snapshot.rglob("*")) if path.is_file())
    sizes = {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in files}
    return Listing(snapshot.name, sizes, None)


def snapshot_of(repo: str, commit: str) -> Path:
    return _cache_of(repo) / "snapshots" / commit


def snapshot_before(repo: str, time_ns: int) -> Path | None:
    """The revision that the cache had by some time, unless it had none or several."""
    configs = _cache_of(repo).glob("snapshots/*/config.json")
    earlier = [config for config in configs if config.lstat().st_mtime_ns <= time_ns]
    return earlier[0].parent if len(earlier) == 1 else None


def note_revision(hub_id: HubId, commit: str) -> None:
    """Tell the cache what a branch or tag stands for. The client does not, when given a commit."""
    if hub_id.revision != commit:
        with suppress(OSError):  # A shared cache may be read-only.
            write_whole(_cache_of(hub_id.repo) / "refs" / hub_id.revision, commit.encode())


@contextmanager
def hub_errors_explained(hub_id: HubId) -> Iterator[None]:
    try:
        yield
    except LumabriError:
        raise
    except hub_errors.GatedRepoError:
        raise BadInput(
            f"{hub_id.repo} is gated; accept its licence on the hub, and set HF_TOKEN"
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise BadInput(
            f"{hub_id.repo} has no revision {hub_id.revision}; give a branch, a tag or a commit"
        ) from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise BadInput(
            f"{hub_id.repo} is neither a folder nor a model on the hub; "
            "check the spelling, or set HF_TOKEN if it is private"
        ) from None
    except Exception as error:  # the client lets its HTTP library's errors through
        raise Unavailable(f"cannot download {hub_id}: {_cause_and_remedy(error)}") from None


def _cause_and_remedy(error: BaseException) -> str:
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, hub_errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, and the hub's cache does not have it; unset that"
    if isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code == 429:
        return "the hub keeps limiting this address's requests; set HF_TOKEN, or try again later"
    cause = str(error).partition("\n")[0] or type(error).__name__
    return f"{cause}; check the name, the network and the free disk"


def _ask_the_hub(hub_id: HubId) -> Listing:
    """As `model_info` would, but that gives up at the first sign of a rate limit."""
    repo, revision = hub_id.repo, quote(hub_id.revision, safe="")
    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{repo}/revision/{revision}",
        params={"blobs": True},
        headers=build_hf_headers(),
        timeout=TIMEOUT_S,
        retry_on_exceptions=(),  # Without a network, the cache should answer at once.
    )
    hf_raise_for_status(response)
    info = huggingface_hub.ModelInfo(**response.json())  # type: ignore[no-untyped-call]
    commit, files = str(info.sha), info.siblings or []
    if not commit.isalnum():
        raise ValueError("the hub named no commit")
    for name in (file.rfilename for file in files):
        if name.startswith("/") or ".." in name.split("/"):
            raise BadInput(
                f"the hub lists {name!r:.80} in {repo}, which is outside its own folder; "
                "check HF_ENDPOINT"
            )

    def name_and_size(file: RepoSibling) -> tuple[str, int]:
        """Mirrors of the hub may list files without their sizes."""
        name, size = file.rfilename, file.size
        if size is None and is_weights(name):
            url = huggingface_hub.hf_hub_url(repo, name, revision=commit)
            size = huggingface_hub.get_hf_file_metadata(url, retry_on_errors=True).size
        return name, size or 0

    with ThreadPoolExecutor(8) as threads:
        sizes = dict(threads.map(name_and_size, files))
    return Listing(commit, sizes, {file.rfilename: file.blob_id or commit for file in files})


def _cached_revision(hub_id: HubId) -> Path | None:
    cache = _cache_of(hub_id.repo)
    if (ref := cache / "refs" / hub_id.revision).is_file():
        pattern = ref.read_text().strip()
    elif hub_id.revision == "main" and not any(cache.glob("refs/*")):
        pattern = "*"  # A download by commit notes no branch.
    else:
        pattern = f"{hub_id.revision}*" if len(hub_id.revision) >= 7 else hub_id.revision
    snapshots = list(cache.glob(f"snapshots/{pattern}")) if pattern else []
    return snapshots[0] if len(snapshots) == 1 else None


def _cache_of(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
