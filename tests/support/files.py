"""Models of random bytes, and mirrors of them that need no network."""

import ctypes
import mmap
import random
import subprocess

import numpy as np

from lumabri.errors import Unavailable
from lumabri.limits import MIB
from lumabri.machine import huge_pages
from lumabri.settings import Settings
from lumabri.store.cache import Cache
from lumabri.store.copying import pages_of
from lumabri.store.folder import Folder
from lumabri.store.hash_memos import HashMemos, stamp_of
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.trust.keys import SecretKey
from lumabri.trust.version import Version


def write_files(folder, sizes, seed=0):
    """Returns each file's contents."""
    contents = {name: random.Random(f"{seed} {name}").randbytes(n) for name, n in sizes.items()}
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return contents


def copied(store, extent, direct=True):
    buffer = memoryview(huge_pages(len(pages_of(extent)) or 1))
    return bytes(store.copy(extent, buffer, direct=direct))


def cached_pages(path):
    """How many pages of a file are in the page cache."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view:
        address = ctypes.c_void_p(np.frombuffer(view, np.uint8).ctypes.data)
        flags = ctypes.create_string_buffer(-(-len(view) // mmap.PAGESIZE))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(view)), flags) == 0
    return sum(flag & 1 for flag in flags.raw)


def read_all(source):
    return {name: source.read(Extent(name, 0, size)) for name, size in source.sizes.items()}


def flip_bit(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def rot(path, offset, home):
    """Flip a bit as a failing disk does, so that `home` sees no sign that the file was written."""
    flip_bit(path, offset)
    memos = HashMemos(home)
    if hashes := memos.last(path.resolve()):
        memos.keep(path.resolve(), stamp_of(path.stat()), hashes)


def disk_usage(*folders):
    """`du` fails if a file is deleted while it counts, but its total is right all the same."""
    assert all(folder.exists() for folder in folders)
    command = ["du", "--total", "--summarize", "-B1", *folders]
    total = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1]
    return int(total.split()[0])


class FolderUpstream:
    """Records each block that it serves. Nobody has those in `lost`."""

    def __init__(self, path, home):
        self._folder = Folder(path, home)
        self.manifest = self._folder.manifest
        self.served, self.calls, self.lists, self.lost = [], [], [], set()

    def hashes(self, file):
        self.lists.append(file.path)
        return self._folder.hashes(file.path)

    def blocks(self, file, blocks, hashes):
        self.calls.append(blocks)
        for block in blocks:
            if (file.path, block) in self.lost:
                raise Unavailable("nobody has it")
            self.served.append((file.path, block))
            yield self._folder.read(Extent(file.path, *file.span(range(block, block + 1))))

    def close(self):
        pass


def mirror_of(path, home, name="model", ahead_blocks=0, **settings):
    """Returns a mirror of the folder, and its upstream."""
    upstream = FolderUpstream(path, path.with_name("origin-home"))
    version = Version.sign(SecretKey.generate(), name, upstream.manifest.root, 1)
    cache = Cache(Settings(home, **settings))
    return Mirror(version, cache, upstream, lambda file: ahead_blocks), upstream


def block(number, file="weights"):
    return Extent(file, number * MIB, MIB)
