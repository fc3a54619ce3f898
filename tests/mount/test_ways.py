"""Every way of reading gives the original bytes, or an error. None gives a hole's zeros."""

import errno
import re
import subprocess
from pathlib import Path

import pytest

from lumabri.mount import table
from tests.support.mount import WEIGHTS, mounted, python, shell
from tests.support.swarm import Swarm

pytestmark = pytest.mark.system


def py(imports, expression):
    return (
        f'$PY -c \'import os, sys, {imports}; F = os.environ["F"]; '
        f"sys.stdout.buffer.write({expression})'"
    )


C_WAYS = (
    "read pread readv preadv preadv2 threads fork sendfile sendfile-offset splice mmap "
    "mmap-windows mremap direct dup close-others openat scandir glob exec posix_spawn "
    "fread fdopen fopen-m fdopen-m freopen freopen-m freopen-null getc fgetwc fgets fscanf fseek"
)
C_WAYS_64 = "read pread preadv preadv2 sendfile mmap openat scandir fread freopen fseek"
RAW_WAYS = "read pread readv sendfile splice mmap open reopen fstat aio"
SAFETENSORS = 'os.environ["V"] + "/w.safetensors"'

# Each writes the weights to standard output.
WAYS = {
    "cat": "cat $F",
    "cat to a file": "cat $F > copy; cat copy",
    "cp": "cp $F copy; cat copy",
    "cp -a": "cp -a --sparse=always $V copy; cat copy/shards/weights.txt",
    "dd": "dd if=$F bs=4096 status=none",
    "dd direct": "dd if=$F bs=1M iflag=direct status=none",
    "head and tail": "head -c 1500000 $F; tail -c +1500001 $F",
    "tail from the end": f"tail -c {len(WEIGHTS)} $F",
    "tac": "tac $F | tac",
    "base64": "base64 $F | base64 -d",
    "sha256sum": 'sum=$(sha256sum < $F); cat $F | tee copy; [ "$sum" = "$(sha256sum < copy)" ]',
    "install": "install $F copy; cat copy",
    "grep": "grep '' $F",
    "sed": "sed '' $F",
    "gzip": "gzip -1 < $F | gzip -d",
    "tar": "tar -C $V -c . | tar -xO ./shards/weights.txt",
    "tar sparse": "tar -C $V -cS shards | tar -xO",
    "find": "find $V -type f -size +3M -name '*.txt' -exec cat {} +",
    "redirection": "cat < $F",
    "redirection to stdio": "cut -b 1- < $F",
    "redirection shared": "{ head -c 1500000; dd bs=4096 count=1 status=none; cat; } < $F",
    "redirection by name": "cat /dev/stdin < $F",
    "inherited": "exec 7< $F; sh -c 'cat /proc/self/fd/7'",
    "bash mapfile": 'mapfile lines < $F; printf %s "${lines[@]}"',
    "bash read": '{ read -r line; echo "$line"; cat; } < $F',
    "relative": "cd $V/shards; cat ./weights.txt",
    "dots": "cd $V/shards; cat ..//shards/./../../$(basename $V)/shards/weights.txt",
    "symbolic link": "ln -s $V link; ln -s link/shards/weights.txt other; cat other",
    "realpath": "cat $(realpath $F)",
    "python": py("io", 'open(F, "rb").read()'),
    "python lines": py("io", '"".join(open(F)).encode()'),
    "python stdin": py("io", "sys.stdin.buffer.read()") + " < $F",
    "python mmap": py("mmap", "mmap.mmap(os.open(F, 0), 0, prot=mmap.PROT_READ)"),
    "python shutil": py("shutil", 'open(shutil.copy2(F, "copy"), "rb").read()'),
    "numpy fromfile": py("numpy", 'numpy.fromfile(F, "u1")'),
    "numpy memmap": py("numpy", 'numpy.memmap(F, mode="r")'),
    "safetensors": py("safetensors.numpy as s", f's.load_file({SAFETENSORS})["w"]'),
    "C copy_file_range": "$READER copy_file_range $F > copy; cat copy",
    "C wide stdin": "$READER fgetwc - < $F",
    **{f"C {way}": f"$READER {way} $F" for way in C_WAYS.split()},
    **{f"C64 {way}": f"$READER64 {way} $F" for way in C_WAYS_64.split()},
}

WAYS_AROUND = {
    **{f"raw {way}": f"$READER raw-{way} $F" for way in RAW_WAYS.split()},
    "raw copy_file_range": "$READER raw-copy_file_range $F > copy; cat copy",
    **{f"static {way}": f"$STATIC {way} $F" for way in ("read", "fread", "mmap")},
    **{f"static inherited {way}": f"$STATIC {way} - < $F" for way in ("read", "getc", "fseek")},
    "static by /dev/stdin": "$STATIC read /dev/stdin < $F",
    "no shim": "env -u LD_PRELOAD cat $F",
    "no shim, inherited": "env -i cat < $F",
    "no table, inherited": "env -u LUMABRI_MOUNT cut -b 1- < $F",
}


def check_reads(mount, script, tmp_path, **variables):
    result = shell(mount, script, tmp_path, **variables)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    is_right = result.stdout == WEIGHTS  # apart, or pytest would diff megabytes
    assert is_right, f"{len(result.stdout)} bytes, of which {result.stdout.count(0)} are zeros"


@pytest.mark.parametrize("way", WAYS)
def test_cold(way, either_build, cold, readers, tmp_path):
    assert not cold.mirror.path("shards/weights.txt").read_bytes().strip(b"\0")
    check_reads(cold, WAYS[way], tmp_path, **readers)


@pytest.fixture(scope="module")
def warm_and_offline(plain_model, tmp_path_factory):
    home = tmp_path_factory.mktemp("warm")
    with Swarm(tmp_path_factory.mktemp("swarm")) as swarm:
        address = swarm.serve("--model", plain_model).address
        with mounted(address, home) as mount:
            assert shell(mount, "tar -c $V | wc -c").returncode == 0
    with mounted(address, home) as mount:
        yield mount


@pytest.mark.parametrize("way", WAYS)
def test_warm_and_offline(way, warm_and_offline, readers, tmp_path):
    check_reads(warm_and_offline, WAYS[way], tmp_path, **readers)


@pytest.mark.parametrize("way", WAYS_AROUND)
def test_going_around_the_shim_is_an_error(way, cold, readers, tmp_path):
    result = shell(cold, WAYS_AROUND[way], tmp_path, **readers)
    assert (result.returncode, len(result.stdout)) == (1, 0)


def test_handles_leave_a_file_system_where_they_would_look_empty(
    origin, readers, tmp_path, monkeypatch
):
    """As on XFS, which a test cannot count on mounting. /proc has the same trait."""
    assert table._ends_at_zero(Path("/proc/self"))
    monkeypatch.setattr(table, "_ends_at_zero", lambda folder: True)
    with mounted(origin.address, tmp_path) as mount:
        handles = Path(mount.environment["LUMABRI_MOUNT"], "handles").resolve()
        assert handles.is_relative_to("/dev/shm")
        assert shell(mount, "$STATIC fseek - < $F", **readers).returncode == 1
        check_reads(mount, "$READER fseek - < $F", tmp_path, **readers)
    assert not handles.exists()


@pytest.fixture(scope="module")
def fetched(origin, tmp_path_factory):
    with mounted(origin.address, tmp_path_factory.mktemp("all"), fetch_all=True) as mount:
        yield mount


@pytest.mark.parametrize("way", [*WAYS_AROUND, "tar", "find", "cp -a", "C openat", "C scandir"])
def test_fetching_everything_first_serves_those_too(way, fetched, readers, tmp_path):
    check_reads(fetched, (WAYS | WAYS_AROUND)[way], tmp_path, **readers)


def test_the_readers_call_the_fortified_and_64_bit_names(readers):
    symbols = subprocess.check_output(["nm", "-D", readers["READER"], readers["READER64"]]).decode()
    assert set(re.findall(r"\w+", symbols)) >= {
        *("__open_2", "__openat_2", "__read_chk", "__pread_chk", "__fread_chk", "__fgets_chk"),
        *("__open64_2", "__openat64_2", "__pread64_chk", "preadv64v2", "mmap64", "fopen64"),
    }


@pytest.mark.system
def test_c_plus_plus_streams(origin, tmp_path):
    source = """
#include <fstream>
#include <iostream>
int main(int count, char **paths) {
    std::ifstream file(paths[count - 1]);
    std::cout << (count > 1 ? file.rdbuf() : std::cin.rdbuf());
}
"""
    subprocess.run(
        ["g++", "-xc++", "-", "-o", tmp_path / "copy"], input=source.encode(), check=True
    )
    for number, script in enumerate(["./copy $F", "./copy < $F"]):
        with mounted(origin.address, tmp_path / f"home{number}") as mount:
            check_reads(mount, script, tmp_path)


def test_a_null_path_is_passed_on(cold):
    """Rust's standard library probes for statx that way. UBSan would blame us for it."""
    program = """
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
print(libc.open(None, 0), libc.statx(0, None, 0, 0xFFF, None), ctypes.get_errno())
"""
    assert python(cold, program) == f"-1 -1 {errno.EFAULT}\n"
