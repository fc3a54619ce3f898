"""Keeping a pack sound: giving it checksums if it has none, and repacking what is damaged."""

import logging
from collections.abc import Callable, Iterator, Set
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path

from lumabri.disk import disk_errors, locked, write_whole
from lumabri.engine.pack import Pack, is_head_file
from lumabri.engine.pack.layout import DESCRIPTION_FILE, ENDS_FILE
from lumabri.engine.packing.original import Original
from lumabri.errors import BadInput
from lumabri.store.checksum_list import (
    DAMAGE_MARK,
    UNCONFIRMED_FILE,
    Damaged,
    FileChecksums,
    damage_to,
    has_list,
    is_stored,
    list_path,
    read_last_list,
    read_list,
    write_list,
    write_stamps,
)
from lumabri.store.checksums import CHECKSUM_BYTES, Checksummer, checksum, read_block
from lumabri.store.folder import Folder
from lumabri.store.hash_memos import HashMemos, stamp_of
from lumabri.store.listing import list_files
from lumabri.telemetry import Progress
from lumabri.trust.manifest import BLOCK_BYTES, HASH_BYTES, digest

log = logging.getLogger(__name__)

_Comparison = tuple[dict[str, FileChecksums], dict[str, float]]
"""The files that are as they were, and the share of blocks that differ in each of the others."""


class Upkeep:
    """Never downloads. `find_checkpoint` gives the folder that the pack was made from, if known."""

    def __init__(
        self,
        pack: Path,
        home: Path,
        progress: Progress,
        quant: str = "",
        find_checkpoint: Callable[[], Path | None] = lambda: None,
    ) -> None:
        self._pack, self._home, self._progress = pack, home, progress
        self._quant, self._find_checkpoint = quant, find_checkpoint
        self._memos = HashMemos(home)
        with disk_errors(pack):
            self._paths = list_files(pack, home)
            self._sizes = {file: path.stat().st_size for file, path in self._paths.items()}
        self._weights = [path for file, path in self._paths.items() if _is_weights(file)]
        self._done_bytes, self._total_bytes = 0, sum(self._sizes.values())

    def add_checksums(self) -> None:
        """List what each file should be, on the best evidence. `mend` then makes it so.

        The best is the hashes from when the pack was served or signed, and next its checkpoint.
        """
        with disk_errors(self._pack), locked(self._pack):
            if has_list(self._pack, self._home):
                return  # A neighbour made it meanwhile.
            listed, changed = self._compare_with_evidence()
            for file in changed:
                if not self._original or file not in self._original.sizes:
                    raise self._beyond_repair(file)
            if self._original:
                listed |= self._list_the_rest(self._original, listed.keys())
            else:
                with closing(Folder(self._pack, self._home)) as files:
                    Pack(files)  # It refuses what is plainly damaged.
            unknown = {file: self._as_it_is(file) for file in self._paths if file not in listed}
            if not self._original and is_stored(self._pack, self._home):
                write_whole(self._pack / UNCONFIRMED_FILE, "\n".join(unknown).encode())
            self._write_list(listed | unknown)
        if any(map(_is_weights, unknown)):
            log.warning(
                "%s has no checksums, and nothing to check it against; it is taken as it is now, "
                "and later damage will be noticed",
                self._pack,
            )

    def confirm(self) -> bool:
        """List from the checkpoint what was taken as it was. Returns whether that could be done."""
        if not (original := self._original):
            return False
        with disk_errors(self._pack), locked(self._pack):
            if (mark := self._pack / UNCONFIRMED_FILE).exists():  # else a neighbour did it
                listed = self._read_or_remake_list()
                confirmed = listed.keys() - mark.read_text(errors="replace").splitlines()
                self._write_list(listed | self._list_the_rest(original, confirmed))
                mark.unlink()
        return True

    def accept_changes(self) -> None:
        """Take the files as they are now to be the right ones."""
        with disk_errors(self._pack), locked(self._pack):
            listed = {file: self._as_it_is(file) for file in self._paths}
            for path in self._paths.values():
                self._memos.forget(path)
            (self._pack / UNCONFIRMED_FILE).unlink(missing_ok=True)
            self._write_list(listed)
            (self._pack / DAMAGE_MARK).unlink(missing_ok=True)

    def mend(self) -> None:
        """Check every block, and repack each damaged file. Raises `Damaged` if one cannot be."""
        with disk_errors(self._pack), locked(self._pack):
            listed = self._read_or_remake_list()
            damaged = [f for f in listed if f not in self._paths or self._as_it_is(f) != listed[f]]
            for file in damaged:
                self._repack(file, listed[file])
            if (self._pack / DAMAGE_MARK).exists():
                (self._pack / DAMAGE_MARK).unlink()

    @cached_property
    def _original(self) -> Original | None:
        if folder := self._find_checkpoint():
            with suppress(BadInput):  # Some of it has been deleted.
                return Original(folder, self._quant, any(map(is_head_file, self._paths)))
        return None

    def _read_or_remake_list(self) -> dict[str, FileChecksums]:
        try:
            return read_list(self._pack, self._home)
        except Damaged:
            if not self._original:
                raise self._beyond_repair("its list of checksums") from None
        listed = {f: self._from_checkpoint(self._original, f) for f in self._original.sizes}
        self._write_list(listed)
        return listed

    def _repack(self, file: str, listed: FileChecksums) -> None:
        if not (original := self._original) or file not in original.sizes:
            raise self._beyond_repair(file)
        made = Checksummer()

        def chunks() -> Iterator[bytes | memoryview]:
            for chunk in made.passing(original.contents(file)):
                yield chunk
                self._progress(f"Repacking {file}", made.size, original.sizes[file])
            if (made.size, made.checksums) != listed:
                raise self._beyond_repair(file)

        path, kept = self._pack / file, ""
        if path.is_file() and not _is_weights(file):  # It may have been an edit.
            write_whole(copy := self._pack / f".{file}.was", path.read_bytes())
            kept = f"; the damaged one is now {copy.name}"
        write_whole(path, chunks(), draft=self._pack / ".draft")
        log.warning("%s was damaged, and has been repacked%s", path, kept)

    def _beyond_repair(self, file: str) -> Damaged:
        if not self._quant:
            return damage_to(self._pack, self._home, f"{file} has changed")
        return Damaged(
            f"the pack {self._pack} is damaged: {file} has changed, and the checkpoint that it was "
            "made from is not on this disk; delete the pack and start again (if you changed it on "
            "purpose, run `lumabri pack --accept-changes` on the pack's folder)"
        )

    def _write_list(self, listed: dict[str, FileChecksums]) -> None:
        write_list(path := list_path(self._pack, self._home), listed)
        if path.parent != self._pack:
            write_stamps(path, self._weights)

    def _compare_with_evidence(self) -> tuple[dict[str, FileChecksums], list[str]]:
        """The files that match what this home last knew of them, and those that do not.

        Copying and moving can keep a file's time, so another pack in the same place is told by its
        contents: all the weights were replaced, and several files differ in most of their blocks.
        """
        if list_path(self._pack, self._home).exists():  # It is set aside only for new weights.
            replaced, (sound, changed) = True, self._compare_with_last_list()
        else:
            replaced = not any(self._memos.recall(p, stamp_of(p.stat())) for p in self._weights)
            sound, changed = self._compare_with_hashes()
        is_another_pack = replaced and sum(share > 0.5 for share in changed.values()) > 1
        return sound, [] if is_another_pack else list(changed)

    def _compare_with_last_list(self) -> _Comparison:
        sound, changed = {}, {}
        for file, listed in read_last_list(self._pack, self._home).items():
            if file not in self._paths:
                changed[file] = 0.0
            elif (now := self._as_it_is(file)) == listed:
                sound[file] = now
            else:
                changed[file] = _share_changed(listed.checksums, now.checksums, CHECKSUM_BYTES)
        return sound, changed

    def _compare_with_hashes(self) -> _Comparison:
        sound, changed = {}, {}
        for file, path in self._paths.items():
            if (before := self._memos.last(path)) is None:
                continue
            blocks = [(digest(data), checksum(data)) for data in self._blocks(file)]
            if (now := b"".join(of_block for of_block, _ in blocks)) == before:
                sound[file] = FileChecksums(self._sizes[file], b"".join(c for _, c in blocks))
            else:
                changed[file] = _share_changed(before, now, HASH_BYTES)
        return sound, changed

    def _list_the_rest(self, original: Original, sound: Set[str]) -> dict[str, FileChecksums]:
        """Release 0.1.0 left out a trained `lm_head` if the config tied it, whatever was served."""
        if original.is_tied_by_mistake:
            sound = sound - {ENDS_FILE, DESCRIPTION_FILE}
        rest = sorted(original.sizes.keys() - sound)
        return {file: self._from_checkpoint(original, file) for file in rest}

    def _from_checkpoint(self, original: Original, file: str) -> FileChecksums:
        made = Checksummer()
        for chunk in made.passing(original.contents(file)):
            self._advance(len(chunk))
        return FileChecksums(made.size, made.checksums)

    def _as_it_is(self, file: str) -> FileChecksums:
        return FileChecksums(self._sizes[file], b"".join(map(checksum, self._blocks(file))))

    def _blocks(self, file: str) -> Iterator[bytes]:
        with self._paths[file].open("rb") as opened:
            for block in range(-(-self._sizes[file] // BLOCK_BYTES)):
                yield (data := read_block(opened.fileno(), block))
                self._advance(len(data))

    def _advance(self, size_bytes: int) -> None:
        self._done_bytes = min(self._done_bytes + size_bytes, self._total_bytes)
        self._progress("Checking the pack", self._done_bytes, self._total_bytes)


def _is_weights(file: str) -> bool:
    return file.endswith(".safetensors")


def _share_changed(before: bytes, now: bytes, entry_bytes: int) -> float:
    """Of two lists that have an entry for each block."""
    starts = range(0, max(len(before), len(now)), entry_bytes)
    changed = sum(before[at : at + entry_bytes] != now[at : at + entry_bytes] for at in starts)
    return changed / max(len(starts), 1)
