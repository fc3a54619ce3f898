"""The Maintainer service: a manifest, its hash lists and its files, and nothing else."""

import logging
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

import grpc
from prometheus_client import Counter

from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.limits import KIB
from lumabri.machine import spare_ram_bytes
from lumabri.peer.role import FILE_RAM_SHARE
from lumabri.settings import Settings
from lumabri.store.blocks import by_block, check_extent
from lumabri.store.source import Extent
from lumabri.telemetry import Notice
from lumabri.trust.manifest import BLOCK_BYTES, Manifest
from lumabri.v1 import maintainer_pb2 as pb
from lumabri.v1 import maintainer_pb2_grpc as pb_grpc

log = logging.getLogger(__name__)

_SENDING_BLOCK_BYTES = 2 * BLOCK_BYTES  # as a message, and in gRPC's buffers
_SMALL_CHUNK_BYTES = 32 * KIB

_SENT = Counter("lumabri_maintainer_sent_bytes", "Bytes of model files sent by ReadRange.")


class ServedFiles(Protocol):
    """What is served. For a part that it lacks it raises `Unavailable`, and never fetches."""

    @property
    def manifest(self) -> Manifest: ...

    def hashes(self, file: str) -> bytes: ...

    def read(self, extent: Extent) -> bytes: ...


class Maintainer(pb_grpc.MaintainerServicer):
    def __init__(self, current: Callable[[], ServedFiles | None], settings: Settings) -> None:
        self._current = current
        room_bytes = int(FILE_RAM_SHARE * spare_ram_bytes(settings))
        self._whole_blocks = threading.Semaphore(max(room_bytes // _SENDING_BLOCK_BYTES, 1))
        self._small_reads = threading.Semaphore(2)  # Each reads a whole block, to check it.
        self._fault = Notice(log, logging.ERROR)

    def attach(self, server: grpc.Server) -> None:
        pb_grpc.add_MaintainerServicer_to_server(self, server)

    def ReadManifest(self, request: pb.ReadManifestRequest, context: object) -> Iterator[pb.Chunk]:
        yield from _chunks(self._files_of(request.root).manifest.encoded)

    def ReadHashes(self, request: pb.ReadHashesRequest, context: object) -> Iterator[pb.Chunk]:
        files = self._files_of(request.root)
        check_extent(Extent(request.file, 0, 0), files.manifest.sizes)
        yield from _chunks(files.hashes(request.file))

    def ReadRange(self, request: pb.ReadRangeRequest, context: object) -> Iterator[pb.Chunk]:
        files = self._files_of(request.root)
        extent = Extent(request.file, request.offset, request.size)
        check_extent(extent, files.manifest.sizes)
        for part in by_block(extent):
            yield from self._send(files, part)
            _SENT.inc(part.size)

    def _send(self, files: ServedFiles, part: Extent) -> Iterator[pb.Chunk]:
        """A chunk stays in RAM until its client takes it, so in a crowd the chunks are small."""
        if self._whole_blocks.acquire(blocking=False):
            try:
                yield pb.Chunk(data=self._read(files, part))
            finally:
                self._whole_blocks.release()
            return
        for start in range(0, part.size, _SMALL_CHUNK_BYTES):
            size = min(_SMALL_CHUNK_BYTES, part.size - start)
            with self._small_reads:
                chunk = pb.Chunk(
                    data=self._read(files, Extent(part.file, part.offset + start, size))
                )
            yield chunk

    def _files_of(self, root: bytes) -> ServedFiles:
        if (files := self._current()) is None or files.manifest.root != root:
            raise Unavailable("that model root is not held here; ask the tracker who holds it")
        return files

    def _read(self, files: ServedFiles, extent: Extent) -> bytes:
        try:
            return files.read(extent)
        except (BadInput, Unavailable):
            raise
        except LumabriError as fault:
            # A fault of this machine: its owner gets the details, once, and strangers no paths.
            self._fault.say(str(fault))
            raise LumabriError(
                f"{extent.file} changed or became unreadable on the server; tell its operator"
            ) from None


def _chunks(data: bytes) -> Iterator[pb.Chunk]:
    for offset in range(0, len(data), BLOCK_BYTES):
        yield pb.Chunk(data=data[offset : offset + BLOCK_BYTES])
