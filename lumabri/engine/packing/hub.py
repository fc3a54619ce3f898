"""A checkpoint on the Hugging Face hub, downloaded one file at a time."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)
from huggingface_hub.utils._xet import abort_xet_session
from huggingface_hub.utils.tqdm import tqdm

from lumabri.engine.packing.hub_id import HubId
from lumabri.engine.packing.hub_listing import (
    TIMEOUT_S,
    hub_errors_explained,
    list_revision,
    note_revision,
)
from lumabri.engine.packing.provenance import Provenance
from lumabri.engine.packing.shards import gguf_parts, is_licence, read_part, stopped, wait_for
from lumabri.engine.packing.writer import free_bytes
from lumabri.telemetry import Progress

T = TypeVar("T")

_GRACE_S = 2  # for a stopped download to delete its partial file


class HubShards:
    """Files go to the hub's own cache, where other programs find them too.

    With `discard`, or when the disk cannot hold both them and the pack, each shard is downloaded
    beside the pack and deleted once packed. What was in the cache already stays.
    """

    def __init__(self, hub_id: HubId, progress: Progress, discard: bool = False) -> None:
        self._id, self._progress, self._discard = hub_id, progress, discard
        listing = list_revision(hub_id)
        self.version, self.sizes = listing.commit, listing.sizes
        self.name = str(hub_id) if listing.contents else f"the cached copy of {hub_id}"
        if parts := gguf_parts(self.sizes, hub_id.selector, self.name):
            self.sizes = {f: size for f, size in self.sizes.items() if f in parts or is_licence(f)}
        self.provenance = Provenance(str(hub_id), self.version, listing.digest_of(self.sizes))
        self._scratch: Path | None = None
        self._expected_bytes = 0
        self._arrived_bytes: dict[str, int] = {}
        self._downloads: dict[str, Future[Path]] = {}
        self._stopped = False
        self._lock = threading.Lock()

    def prepare(self, files: list[str], scratch: Path, pack_bytes: int) -> None:
        total = sum(self.sizes[file] for file in files if not self.is_here(file))
        cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
        if self._discard or scratch.exists() or free_bytes(cache) < total + pack_bytes:
            self._scratch = scratch
        else:
            note_revision(self._id, self.version)
        self._arrived_bytes = {file: 0 for file in files if not self.is_here(file)}
        self._expected_bytes = sum(self.sizes[file] for file in self._arrived_bytes)

    def is_here(self, file: str) -> bool:
        return self._cached(file) is not None

    def get(self, file: str) -> Path:
        if cached := self._cached(file):
            return cached
        with self._lock:
            if file not in self._downloads:
                self._downloads[file] = self._begin(lambda: self._download(file))
        return self._result(self._downloads[file])

    def read(self, file: str, offset: int, size_bytes: int) -> bytes:
        if cached := self._cached(file):
            return read_part(cached, offset, size_bytes)
        return self._result(self._begin(lambda: self._read_range(file, offset, size_bytes)))

    def is_temporary(self, file: str) -> bool:
        return self._scratch is not None and self._cached(file) in (None, self._scratch / file)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            unfinished = [download for download in self._downloads.values() if not download.done()]
        if unfinished:
            # The client does this itself only in the thread that has Ctrl-C.
            abort_xet_session()  # type: ignore[no-untyped-call]
            wait(unfinished, _GRACE_S)

    def _cached(self, file: str) -> Path | None:
        if self._scratch and (self._scratch / file).exists():
            return self._scratch / file
        path = huggingface_hub.try_to_load_from_cache(self._id.repo, file, revision=self.version)
        return Path(path) if isinstance(path, str) else None

    def _begin(self, request: Callable[[], T]) -> Future[T]:
        """The client may sleep for minutes on a rate limit, so it runs where it can be left."""
        future = Future[T]()

        def run() -> None:
            try:
                with hub_errors_explained(self._id):
                    future.set_result(request())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    def _result(self, future: Future[T]) -> T:
        try:
            return wait_for(future, lambda: self._stopped)
        except (KeyboardInterrupt, SystemExit):
            self.stop()
            raise

    def _download(self, file: str) -> Path:
        path = huggingface_hub.hf_hub_download(
            self._id.repo,
            file,
            revision=self.version,
            local_dir=self._scratch,
            tqdm_class=self._bar(file),
        )
        self._arrived(file, self.sizes[file])  # The cache may have had it from another commit.
        return Path(path)

    def _read_range(self, file: str, offset: int, size_bytes: int) -> bytes:
        url = huggingface_hub.hf_hub_url(self._id.repo, file, revision=self.version)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size_bytes - 1}"}
        with http_stream_backoff("GET", url, headers=headers, timeout=TIMEOUT_S) as response:
            hf_raise_for_status(response)
            # A mirror may ignore the range, and send the file from its start.
            data, unwanted = bytearray(), 0 if response.status_code == 206 else offset
            for chunk in response.iter_bytes():
                data += chunk[unwanted:]
                unwanted = max(0, unwanted - len(chunk))
                if len(data) >= size_bytes:
                    break
        return bytes(data[:size_bytes])

    def _arrived(self, file: str, size_bytes: int) -> None:
        with self._lock:
            if self._expected_bytes and file in self._arrived_bytes and not self._stopped:
                self._arrived_bytes[file] = min(size_bytes, self.sizes[file])
                done_bytes = sum(self._arrived_bytes.values())
                self._progress(f"Downloading {self.name}", done_bytes, self._expected_bytes)

    def _bar(self, file: str) -> Any:
        """The client reports progress only to a tqdm class.

        Xet reports bytes as they are received, which may be fewer than the file has, and again as
        they are written, which may be much later. The larger count is the nearer to the truth.
        """
        shards, downloader = self, threading.current_thread()

        class Bar(tqdm):
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]
                self._written_bytes = self._received_bytes = options.get("initial", 0)
                self._report()

            def update(self, n: float | None = 1) -> None:
                self._written_bytes += int(n or 0)
                self._report()

            def update_transfer(self, n: int) -> None:
                self._received_bytes += n
                self._report()

            def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
                """The client calls this of any bar that has `update_transfer`."""

            def _report(self) -> None:
                # One of Xet's own threads would only print the error.
                if shards._stopped and threading.current_thread() is downloader:
                    raise stopped()
                shards._arrived(file, max(self._written_bytes, self._received_bytes))

        return Bar
