"""A model's files as the swarm serves them, checked against the root before anybody sees them."""

from collections.abc import Callable, Iterator

from lumabri.bitset import Bitset
from lumabri.engine.pack import is_expert_file
from lumabri.limits import MAX_MANIFEST_BYTES, MAX_SET_MEMBERS
from lumabri.store.blocks import block_hash, blocks_of, check_extent
from lumabri.store.pieces import Pieces
from lumabri.store.source import Extent
from lumabri.swarm.weights.maintainers import Lie, Maintainers, Stub
from lumabri.telemetry import Tally
from lumabri.trust.manifest import BLOCK_BYTES, HASH_BYTES, File, Manifest, digest
from lumabri.v1 import maintainer_pb2 as pb

_ANY_PIECE = Bitset.below(MAX_SET_MEMBERS)
_CALL_TIMEOUT_S = 60  # a call that runs out of time after a block or more is just made again
_BYTES_PER_TIMEOUT = 4 * BLOCK_BYTES


class RemoteBytes:
    """`ByteSource` that keep nothing on disk, and a mirror's `Upstream`. It owns `maintainers`."""

    def __init__(
        self, maintainers: Maintainers, root: bytes, tally: Tally, manifest: Manifest | None = None
    ) -> None:
        self.root = root
        self._maintainers = maintainers
        self._tally = tally
        self.manifest = manifest or self._fetch_manifest()
        self.sizes = self.manifest.sizes
        self._pieces = Pieces(self.manifest)
        self._kept_hashes: dict[File, bytes] = {}

    def read(self, extent: Extent) -> bytes:
        check_extent(extent, self.sizes)
        file, blocks = self.manifest.files[extent.file], blocks_of(extent)
        if not blocks:
            return b""
        if file not in self._kept_hashes:
            self._kept_hashes[file] = self.hashes(file)
        data = b"".join(self.blocks(file, blocks, self._kept_hashes[file]))
        skipped = extent.offset % BLOCK_BYTES
        return data[skipped : skipped + extent.size]

    def hashes(self, file: File) -> bytes:
        request = pb.ReadHashesRequest(root=self.root, file=file.path)
        size = file.block_count * HASH_BYTES
        return self._fetch_whole(
            f"the hashes of {file.path}",
            self._pieces.of(file.path, range(file.block_count)),
            lambda stub: stub.ReadHashes(
                request, timeout=_CALL_TIMEOUT_S * (1 + size // _BYTES_PER_TIMEOUT)
            ),
            file.digest,
            size,
        )

    def blocks(self, file: File, blocks: range, hashes: bytes) -> Iterator[bytes]:
        """Each block in turn. When a peer fails or runs out, another goes on from there."""
        at = blocks.start

        def stream(stub: Stub, held: Bitset) -> Iterator[bytes]:
            nonlocal at
            gaps = (n for n in range(at, blocks.stop) if not held & self._piece(file, n))
            stop = next(gaps, blocks.stop)
            offset, size = file.span(range(at, stop))
            request = pb.ReadRangeRequest(root=self.root, file=file.path, offset=offset, size=size)
            block = bytearray()
            for chunk in stub.ReadRange(request, timeout=_CALL_TIMEOUT_S):
                data = chunk.data
                expert_bytes = len(data) if is_expert_file(file.path) else 0
                self._tally.add(bytes_fetched=len(data), expert_bytes_fetched=expert_bytes)
                block += data
                if at == stop or not data:
                    raise Lie
                if len(block) >= file.span(range(at, at + 1))[1]:
                    if digest(whole := bytes(block)) != block_hash(hashes, at):
                        raise Lie
                    at, block = at + 1, bytearray()
                    yield whole
            if at != stop:
                raise Lie

        while at < blocks.stop:
            yield from self._maintainers.ask(
                f"MiB {at} of {file.path}", self._piece(file, at), stream
            )

    def close(self) -> None:
        self._maintainers.close()

    def _piece(self, file: File, block: int) -> Bitset:
        return self._pieces.of(file.path, range(block, block + 1))

    def _fetch_manifest(self) -> Manifest:
        request = pb.ReadManifestRequest(root=self.root)
        data = self._fetch_whole(
            "the manifest",
            _ANY_PIECE,
            lambda stub: stub.ReadManifest(request, timeout=_CALL_TIMEOUT_S),
            self.root,
            MAX_MANIFEST_BYTES,
        )
        return Manifest.decode(data)

    def _fetch_whole(
        self,
        what: str,
        pieces: Bitset,
        call: Callable[[Stub], Iterator[pb.Chunk]],
        wanted: bytes,
        most_bytes: int,
    ) -> bytes:
        def stream(stub: Stub, held: Bitset) -> Iterator[bytes]:
            data = bytearray()
            for chunk in call(stub):
                data += chunk.data
                if len(data) > most_bytes:
                    raise Lie(f"more than the {most_bytes} bytes allowed")
            if digest(data) != wanted:
                raise Lie
            yield bytes(data)

        return b"".join(self._maintainers.ask(what, pieces, stream))
