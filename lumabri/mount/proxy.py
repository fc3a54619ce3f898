"""The proxy: `Maintainer.ReadRange` on a unix socket, answered from the verified mirror."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc

from lumabri.errors import BadInput, LumabriError
from lumabri.mount.checked import CheckedBlocks
from lumabri.rpc.status import code_of
from lumabri.store.blocks import by_block, check_extent
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.telemetry import Notice
from lumabri.v1.maintainer_pb2 import Chunk, ReadRangeRequest
from lumabri.v1.maintainer_pb2_grpc import MaintainerServicer, add_MaintainerServicer_to_server

log = logging.getLogger(__name__)

_HEARTBEAT_S = 1.0  # preload/proxy.c gives up after 15 s without one.
_THREADS = 1024  # A call that waited for a thread would have no heartbeat.


class _Proxy(MaintainerServicer):
    def __init__(
        self, mirror: Mirror, checked: CheckedBlocks, fetchers: ThreadPoolExecutor
    ) -> None:
        self._mirror = mirror
        self._checked = checked
        self._fetchers = fetchers
        self._failure = Notice(log)

    def ReadRange(
        self, request: ReadRangeRequest, context: grpc.ServicerContext
    ) -> Iterator[Chunk]:
        extent = Extent(request.file, request.offset, request.size)
        try:
            if request.root != self._mirror.root:
                raise BadInput("this proxy serves another model; use its root")
            check_extent(extent, self._mirror.sizes)
            yield from self._fill(extent) if request.fill_only else self._read(extent)
        except LumabriError as error:
            # All that the program can tell its user is "Input/output error".
            if context.is_active():
                self._failure.say(f"cannot read {request.file}: {error}")
            context.abort(code_of(error), str(error))

    def _fill(self, extent: Extent) -> Iterator[Chunk]:
        self._mirror.read_ahead(extent)
        fetch = self._fetchers.submit(self._check, extent)
        while wait([fetch], _HEARTBEAT_S).not_done:
            yield Chunk()
        fetch.result()

    def _check(self, extent: Extent) -> None:
        self._checked.check(extent)
        self._checked.check_ahead(extent)

    def _read(self, extent: Extent) -> Iterator[Chunk]:
        return (Chunk(data=self._mirror.read(part)) for part in by_block(extent))


@contextmanager
def serving(mirror: Mirror, checked: CheckedBlocks, folder: Path) -> Iterator[None]:
    """Listen on `folder/proxy`. The folder's permissions are the only access control."""
    with ExitStack() as stack:
        # A socket's path has room for only 107 bytes, so the folder goes by a descriptor.
        descriptor = os.open(folder, os.O_PATH)
        stack.callback(os.close, descriptor)
        fetchers = ThreadPoolExecutor(_THREADS, thread_name_prefix="fetch")
        stack.callback(fetchers.shutdown, wait=False)  # Closing the mirror ends them.
        server = grpc.server(
            ThreadPoolExecutor(_THREADS, thread_name_prefix="proxy"),
            options=[("grpc.http2.bdp_probe", 0)],
        )
        proxy = _Proxy(mirror, checked, fetchers)  # type: ignore[abstract]
        add_MaintainerServicer_to_server(proxy, server)
        server.add_insecure_port(f"unix:/proc/self/fd/{descriptor}/proxy")
        server.start()
        stack.callback(lambda: server.stop(grace=None).wait())
        yield
