"""Presents a swarm's model as a folder, to programs that are started with the shim."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from lumabri.disk import disk_errors
from lumabri.errors import LumabriError
from lumabri.mount.checked import CheckedBlocks
from lumabri.mount.proxy import serving
from lumabri.mount.table import data_link, private_folder, published
from lumabri.mount.vroot import claimed_vroot, entries
from lumabri.settings import Settings
from lumabri.store.cache import Cache
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.files import open_model
from lumabri.telemetry import Progress, Tally

log = logging.getLogger(__name__)

SHIM = Path(__file__).with_name("liblumabri.so")


@dataclass(frozen=True)
class Mount:
    mirror: Mirror
    checked: CheckedBlocks
    vroot: Path
    environment: Mapping[str, str]
    """The user's, and what makes a program see the model in `vroot`."""


@contextmanager
def mount_model(
    settings: Settings, tally: Tally, progress: Progress, *, fetch_all: bool = False
) -> Iterator[Mount]:
    """Find the model that `settings` name, and mount it."""
    _require_shim()
    with (
        Directory(settings) as directory,
        closing(open_model(directory, settings.model, settings, tally, progress)) as mirror,
        mount_mirror(mirror, settings, fetch_all=fetch_all) as mount,
    ):
        yield mount


@contextmanager
def mount_mirror(mirror: Mirror, settings: Settings, *, fetch_all: bool = False) -> Iterator[Mount]:
    """With `fetch_all`, the files are whole, and so can be read without the shim too."""
    with ExitStack() as stack:
        with disk_errors(mirror.folder):
            shim = stack.enter_context(_shim_path())
            vroot = stack.enter_context(claimed_vroot(settings, mirror.root))
            private = stack.enter_context(private_folder(mirror))
            checked = CheckedBlocks(mirror, private)
            if fetch_all:
                checked.check(*(Extent(file, 0, size) for file, size in mirror.sizes.items()))
                stack.enter_context(_undoing_writes(mirror, settings))
            targets = {
                file: data_link(private, number) if fetch_all else None
                for number, file in enumerate(mirror.sizes)
            }
            stack.enter_context(entries(vroot, targets))
            stack.enter_context(published(private, mirror, vroot))
            stack.enter_context(serving(mirror, checked, private))
        variables = {
            # Last, since a sanitizer or an allocator expects to be first.
            "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {shim}".strip(),
            "LUMABRI_MOUNT": str(private),
            "LUMABRI_VROOT": str(vroot),
        }
        yield Mount(mirror, checked, vroot, _user_environment() | variables)


def _user_environment() -> dict[str, str]:
    """Less what `lumabri.rpc` sets for our own gRPC, which would break a program that forks."""
    at_start = b"\0" + Path("/proc/self/environ").read_bytes()
    return {
        name: text
        for name, text in os.environ.items()
        if not name.startswith("GRPC_") or os.fsencode(f"\0{name}=") in at_start
    }


@contextmanager
def _undoing_writes(mirror: Mirror, settings: Settings) -> Iterator[None]:
    """Nothing can stop a static program from writing to whole files, so we look afterwards."""

    def change_times() -> set[tuple[str, int]]:
        return {(file, mirror.path(file).stat().st_ctime_ns) for file in mirror.sizes}

    before = change_times()
    try:
        yield
    finally:
        with disk_errors(mirror.folder):
            changes = change_times() - before
        if changes:
            log.warning("something changed %s; checking the model again", min(changes)[0])
            with closing(Cache(settings)) as cache:
                cache.verify(next(entry for entry in cache.entries() if entry.root == mirror.root))


def _require_shim() -> None:
    if not SHIM.exists():
        raise LumabriError(
            "this installation has no shim, which other programs need to read a swarm's model; "
            "install lumabri on 64-bit Linux with glibc 2.34 or later"
        )


@contextmanager
def _shim_path() -> Iterator[str]:
    """LD_PRELOAD is split at spaces and colons, with no way to quote them."""
    _require_shim()
    with SHIM.open("rb") as shim:
        is_plain = not re.search("[ :]", str(SHIM))
        yield str(SHIM) if is_plain else f"/proc/{os.getpid()}/fd/{shim.fileno()}"
