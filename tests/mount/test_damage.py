"""A bit that flips in a warm mirror reaches no program."""

from hashlib import sha256

import pytest

from lumabri.store.source import Extent
from tests.support.files import flip_bit
from tests.support.mount import MIB, WEIGHTS, mounted, python, shell

FILE = "shards/weights.txt"
READERS = {
    "read": "open(F, 'rb').read()",
    "small reads": "b''.join(iter(lambda fd=os.open(F, 0): os.read(fd, 4096), b''))",
    "mmap": "mmap.mmap(os.open(F, 0), 0, prot=mmap.PROT_READ)",
}


@pytest.fixture
def damaged_home(origin, tmp_path):
    with mounted(origin.address, tmp_path / "home") as mount:
        mount.mirror.fetch(Extent(FILE, 0, len(WEIGHTS)))
        for offset in (5, 2 * MIB + 5):
            flip_bit(mount.mirror.path(FILE), offset)
    return tmp_path / "home"


@pytest.mark.parametrize("reader", READERS)
def test_the_shim_reads_a_block_only_once_it_is_checked(origin, damaged_home, reader):
    with mounted(origin.address, damaged_home) as mount:
        program = f"import hashlib, mmap\nprint(hashlib.sha256({READERS[reader]}).hexdigest())"
        assert python(mount, program).strip() == sha256(WEIGHTS).hexdigest()


def test_whole_files_are_checked_before_the_program_starts(origin, damaged_home):
    with mounted(origin.address, damaged_home, fetch_all=True) as mount:
        assert shell(mount, 'env -i cat "$F"').stdout == WEIGHTS
