"""A model's files as the swarm serves them, checked against the root before anybody sees them."""

from collections.abc import Callable, Iterator

from lumabri.bitset import Bitset
from lumabri.engine.pack import is_expert_file
from lumabri.limits import MAX_MANIFEST_BYTES, MAX_SET_MEMBERS
from lumabri.store.blocks import block_hash, blocks_of, check_extent
from lumabri.store.pieces import Pieces
from lumabri.store.source import Extent
from lumabri.swarm.weights.maintainers import Lie, Maintainers, Source
from lumabri.telemetry import Tally
from lumabri.trust.manifest import BLOCK_BYTES, HASH_BYTES, File, Manifest, digest
from lumabri.v1 import maintainer_pb2 as pb
from lumabri.v1.maintainer_pb2_grpc import MaintainerStub

_ANY_PIECE = Bitset.below(MAX_SET_MEMBERS)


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
        self.wanted_whole: set[str] = set()  # A request for part of one of these tells nothing.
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
            lambda stub: stub.ReadHashes(request),
            file.digest,
            size,
        )

    def blocks(self, file: File, blocks: range, hashes: bytes) -> Iterator[bytes]:
        """Each block in turn. When a peer fails or runs out, another goes on from there."""
        at, is_experts = blocks.start, is_expert_file(file.path)

        def download(source: Source) -> Iterator[bytes]:
            nonlocal at
            gaps = (n for n in range(at, blocks.stop) if not source.pieces & self._piece(file, n))
            stop = next(gaps, blocks.stop)
            offset, size = file.span(range(at, stop))
            request = pb.ReadRangeRequest(root=self.root, file=file.path, offset=offset, size=size)
            block = bytearray()
            for chunk in source.read(source.stub.ReadRange(request), size):
                data = chunk.data
                self._tally.add(
                    bytes_fetched=len(data), expert_bytes_fetched=is_experts * len(data)
                )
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
            is_telling = is_experts and file.path not in self.wanted_whole
            what, piece = f"MiB {at} of {file.path}", self._piece(file, at)
            yield from self._maintainers.ask(what, piece, download, is_telling=is_telling)

    def would_tell(self, extent: Extent) -> bool:
        """Which experts a chatter fetches says much about its conversation."""
        pieces = self._pieces.of(extent.file, blocks_of(extent))
        return is_expert_file(extent.file) and self._maintainers.would_tell(pieces)

    def close(self) -> None:
        self._maintainers.close()

    def _piece(self, file: File, block: int) -> Bitset:
        return self._pieces.of(file.path, range(block, block + 1))

    def _fetch_manifest(self) -> Manifest:
        request = pb.ReadManifestRequest(root=self.root)
        data = self._fetch_whole(
            "the manifest",
            _ANY_PIECE,
            lambda stub: stub.ReadManifest(request),
            self.root,
            MAX_MANIFEST_BYTES,
        )
        return Manifest.decode(data)

    def _fetch_whole(
        self,
        what: str,
        pieces: Bitset,
        call: Callable[[MaintainerStub], Iterator[pb.Chunk]],
        wanted: bytes,
        most_bytes: int,
    ) -> bytes:
        def download(source: Source) -> Iterator[bytes]:
            data = bytearray()
            for chunk in source.read(call(source.stub), most_bytes):
                data += chunk.data
                if len(data) > most_bytes:
                    raise Lie(f"more than the {most_bytes} bytes allowed")
            if digest(data) != wanted:
                raise Lie
            yield bytes(data)

        return b"".join(self._maintainers.ask(what, pieces, download))
