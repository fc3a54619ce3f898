"""A checkpoint on the Hugging Face hub, downloaded one file at a time."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils.tqdm import tqdm

from lumabri.engine.packing.writer import free_bytes
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.telemetry import Progress


class HubShards:
    """Files go to the hub's own cache, where other programs find them too.

    With `discard`, or when the disk cannot hold both them and the pack, each shard is downloaded
    beside the pack and deleted once packed. What was in the cache already stays.
    """

    def __init__(self, repo: str, progress: Progress, discard: bool = False) -> None:
        self.name, self._progress, self._discard = repo, progress, discard
        with _hub_errors(repo):
            info = huggingface_hub.model_info(repo, files_metadata=True)
            self.version = str(info.sha)
            files = [file for file in info.siblings or () if "/" not in file.rfilename]
            with ThreadPoolExecutor(8) as threads:
                self.sizes = dict(threads.map(self._name_and_size, files))
        self._scratch: Path | None = None
        self._expected_bytes = self._arrived_bytes = 0
        self._stopped = False
        self._lock = threading.Lock()

    def prepare(self, files: list[str], scratch: Path, pack_bytes: int) -> None:
        total = sum(self.sizes[file] for file in files if not self.is_here(file))
        cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
        if self._discard or scratch.exists() or free_bytes(cache) < total + pack_bytes:
            self._scratch = scratch
        self._arrived_bytes = 0
        self._expected_bytes = sum(self.sizes[file] for file in files if not self.is_here(file))

    def is_here(self, file: str) -> bool:
        return self._cached(file) is not None

    def get(self, file: str) -> Path:
        if cached := self._cached(file):
            return cached
        with _hub_errors(self.name):
            path = huggingface_hub.hf_hub_download(
                self.name,
                file,
                revision=self.version,
                local_dir=self._scratch,
                tqdm_class=self._bar(),
            )
        return Path(path)

    def is_temporary(self, file: str) -> bool:
        return self._scratch is not None and self._cached(file) in (None, self._scratch / file)

    def stop(self) -> None:
        self._stopped = True

    def _name_and_size(self, file: RepoSibling) -> tuple[str, int]:
        """Mirrors of the hub may list files without their sizes."""
        name, size = file.rfilename, file.size
        if size is None and name.endswith(".safetensors"):
            url = huggingface_hub.hf_hub_url(self.name, name, revision=self.version)
            size = huggingface_hub.get_hf_file_metadata(url).size
        return name, size or 0

    def _cached(self, file: str) -> Path | None:
        if self._scratch and (self._scratch / file).exists():
            return self._scratch / file
        path = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.version)
        return Path(path) if isinstance(path, str) else None

    def _arrived(self, count: int) -> None:
        if self._stopped:
            raise LumabriError("the download was stopped; start again to resume it")
        with self._lock:
            self._arrived_bytes += count
            if total := self._expected_bytes:
                self._progress(f"Downloading {self.name}", min(self._arrived_bytes, total), total)

    def _bar(self) -> Any:
        """The hub's client reports progress only to a tqdm class."""
        arrived = self._arrived

        class Bar(tqdm):
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]
                arrived(options.get("initial", 0))

            def update(self, n: float | None = 1) -> None:
                arrived(int(n or 0))

        return Bar


def cached_revision(repo: str, before_ns: int) -> Path | None:
    """The revision that the hub's cache had by some time, unless it had none or several."""
    name = f"models--{repo.replace('/', '--')}"
    configs = Path(huggingface_hub.constants.HF_HUB_CACHE, name).glob("snapshots/*/config.json")
    earlier = [config for config in configs if config.lstat().st_mtime_ns <= before_ns]
    return earlier[0].parent if len(earlier) == 1 else None


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except LumabriError:
        raise
    except hub_errors.GatedRepoError:
        raise BadInput(
            f"{repo} is gated; accept its licence on the hub, and set HF_TOKEN"
        ) from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise BadInput(
            f"{repo} is neither a folder nor a model on the hub; "
            "check the spelling, or set HF_TOKEN if it is private"
        ) from None
    except Exception as error:  # the client lets its HTTP library's errors through
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise Unavailable(
            f"cannot download {repo}: {cause}; check the name, the network and the free disk"
        ) from None
