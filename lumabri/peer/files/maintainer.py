"""The Maintainer service: a manifest, its hash lists and its files, and nothing else."""

import logging
from collections.abc import Callable, Iterator
from typing import Protocol

import grpc
from prometheus_client import Counter

from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.store.blocks import by_block, check_extent
from lumabri.store.source import Extent
from lumabri.trust.manifest import BLOCK_BYTES, Manifest
from lumabri.v1 import maintainer_pb2 as pb
from lumabri.v1 import maintainer_pb2_grpc as pb_grpc

log = logging.getLogger(__name__)

_SENT = Counter("lumabri_maintainer_sent_bytes", "Bytes of model files sent by ReadRange.")


class Stock(Protocol):
    """What is served. For a part that it lacks it raises `Unavailable`, and never fetches."""

    @property
    def manifest(self) -> Manifest: ...

    def hashes(self, file: str) -> bytes: ...

    def read(self, extent: Extent) -> bytes: ...


class Maintainer(pb_grpc.MaintainerServicer):
    def __init__(self, stock: Callable[[], Stock | None]) -> None:
        self._stock = stock
        self._last_fault = ""

    def attach(self, server: grpc.Server) -> None:
        pb_grpc.add_MaintainerServicer_to_server(self, server)

    def ReadManifest(self, request: pb.ReadManifestRequest, context: object) -> Iterator[pb.Chunk]:
        yield from _chunks(self._stock_of(request.root).manifest.encoded)

    def ReadHashes(self, request: pb.ReadHashesRequest, context: object) -> Iterator[pb.Chunk]:
        stock = self._stock_of(request.root)
        check_extent(Extent(request.file, 0, 0), stock.manifest.sizes)
        yield from _chunks(stock.hashes(request.file))

    def ReadRange(self, request: pb.ReadRangeRequest, context: object) -> Iterator[pb.Chunk]:
        stock = self._stock_of(request.root)
        extent = Extent(request.file, request.offset, request.size)
        check_extent(extent, stock.manifest.sizes)
        for part in by_block(extent):
            yield pb.Chunk(data=self._read(stock, part))
            _SENT.inc(part.size)

    def _stock_of(self, root: bytes) -> Stock:
        if (stock := self._stock()) is None or stock.manifest.root != root:
            raise Unavailable("that model root is not held here; ask the tracker who holds it")
        return stock

    def _read(self, stock: Stock, extent: Extent) -> bytes:
        try:
            return stock.read(extent)
        except (BadInput, Unavailable):
            raise
        except LumabriError as fault:
            # A fault of this machine: its owner gets the details, once, and strangers no paths.
            if str(fault) != self._last_fault:
                self._last_fault = str(fault)
                log.error("%s", fault)
            raise LumabriError(
                f"{extent.file} changed or became unreadable on the server; tell its operator"
            ) from None


def _chunks(data: bytes) -> Iterator[pb.Chunk]:
    for offset in range(0, len(data), BLOCK_BYTES):
        yield pb.Chunk(data=data[offset : offset + BLOCK_BYTES])
