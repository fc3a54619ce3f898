"""Writing a pack so that an interrupted one resumes, and is never taken for a finished one.

Files are made in a folder beside the destination. Each gets its name once it is durable, and the
folder gets its name once all are. Checksums are taken from a file's bytes on their way to the disk.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lumabri.disk import disk_errors, locked, write_whole
from lumabri.engine.pack.layout import DESCRIPTION_FILE, HEAD_PREFIX, PACK_VERSION
from lumabri.engine.packing.contents import Values, contents
from lumabri.engine.packing.plan import Plan
from lumabri.errors import BadInput, LumabriError
from lumabri.kernels import NUMERICS_VERSION
from lumabri.machine import HUGE_PAGE_BYTES
from lumabri.store.checksum_list import LIST_FILE, FileChecksums, write_list
from lumabri.store.checksums import Checksummer
from lumabri.telemetry import Progress
from lumabri.trust.manifest import BLOCK_BYTES


class PackWriter:
    """For use within `working_on(out)`. `source` names what is being packed."""

    def __init__(self, plan: Plan, out: Path, source: str, progress: Progress) -> None:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise BadInput(f"{out} already exists; choose another place, or delete it")
        self._plan, self.out, self._progress = plan, out, progress
        self._folder = unfinished(out) / "pack"
        self._checksums = unfinished(out) / "checksums"
        self.scratch = unfinished(out) / "scratch"
        self.has_head = plan.head is not None  # Clear it to finish the pack without its draft head.

        recipe = f"{source} {plan.quant} {PACK_VERSION} {NUMERICS_VERSION}".encode()
        stamp = unfinished(out) / "recipe"
        if not stamp.exists() or stamp.read_bytes() != recipe:
            for folder in (self._folder, self._checksums, self.scratch):
                shutil.rmtree(folder, ignore_errors=True)
            write_whole(stamp, recipe)
        self._folder.mkdir(exist_ok=True)

        self.missing = [file for file in plan.sizes if not (self._folder / file).exists()]
        self.missing_bytes = sum(plan.sizes[file] for file in self.missing)
        self._total_bytes = sum(plan.sizes.values())
        self._done_bytes = self._total_bytes - self.missing_bytes

    def write(self, file: str, values: Values) -> None:
        self.add(file, self._counted(contents(self._plan, file, values)))

    def add(self, file: str, chunks: Iterable[bytes | memoryview]) -> None:
        def noting_checksums() -> Iterator[bytes | memoryview]:
            yield from (made := Checksummer()).passing(chunks)
            write_whole(self._checksums / file, made.checksums)

        pieces = _in_huge_pages(noting_checksums())
        write_whole(self._folder / file, pieces, draft=self._folder.parent / "draft")

    def finish(self) -> None:
        description = self._plan.description
        if not self.has_head:
            description = description._replace(head=None)
            for path in self._folder.glob(f"{HEAD_PREFIX}*.safetensors"):
                path.unlink()
        self.add(DESCRIPTION_FILE, [description.encode()])
        files = (path for path in self._folder.iterdir() if path.name[0] != ".")
        write_list(self._folder / LIST_FILE, {path.name: self._listing(path) for path in files})
        self._folder.replace(self.out)
        shutil.rmtree(self._folder.parent)

    def _listing(self, path: Path) -> FileChecksums:
        if (self._checksums / path.name).exists():
            return FileChecksums(path.stat().st_size, (self._checksums / path.name).read_bytes())
        made = Checksummer()  # The work was begun by a release that took no checksums.
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                made.add(block)
        return FileChecksums(made.size, made.checksums)

    def _counted(self, chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        for chunk in chunks:
            yield chunk
            self._done_bytes += len(chunk)
            label = f"Packing as {self._plan.quant_name}"
            self._progress(label, self._done_bytes, self._total_bytes)


def _in_huge_pages(chunks: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
    """The page cache keeps a file in pieces as large as its writes, and huge ones run quicker.

    A piece lasts only until the next is asked for.
    """
    page, filled = memoryview(bytearray(HUGE_PAGE_BYTES)), 0
    for chunk in chunks:
        rest = memoryview(chunk).cast("B")
        while rest:
            part, rest = rest[: len(page) - filled], rest[len(page) - filled :]
            page[filled : filled + len(part)] = part
            filled = (filled + len(part)) % len(page)
            if not filled:
                yield page
    yield page[:filled]


def unfinished(out: Path) -> Path:
    return out.with_name(f".{out.name}.unfinished")


@contextmanager
def working_on(out: Path) -> Iterator[None]:
    """Exclude other writers of this pack, and leave behind only work that can be resumed."""
    folder = unfinished(out)
    while True:
        with disk_errors(out), locked(folder) as held:
            is_ours = folder.exists() and os.path.samestat(os.fstat(held), folder.stat())
            if not is_ours and not (out / DESCRIPTION_FILE).exists():
                continue  # the writer before us gave up, and deleted what we waited to lock
            try:
                yield
            finally:
                if not any(path.is_file() for path in folder.glob("*/**/*")):
                    shutil.rmtree(folder, ignore_errors=True)
            return


def free_bytes(path: Path) -> int:
    """On the disk where `path` is, or would be."""
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def require_room(path: Path, size_bytes: int) -> None:
    if (free := free_bytes(path)) < size_bytes:
        raise LumabriError(
            f"packing needs {size_bytes / 1e9:,.1f} GB at {path}, and {free / 1e9:,.1f} GB are "
            "free; make room, or point LUMABRI_HOME or --out at a larger disk"
        )
