import mmap
import os
from types import SimpleNamespace

import psutil
import pytest

from lumabri import machine
from lumabri.machine import spare_ram_bytes, usable_cores
from lumabri.settings import Settings
from tests.support.files import cached_pages
from tests.support.footprint import drop_unmapped

GB = 10**9
VERSION_2 = "0::/slice/service\n"
VERSION_1 = "4:memory:/slice/service\n3:cpu,cpuacct:/slice/service\n2:cpuset:/other\n0::/\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file of the kernel's, on a machine that has no others."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n" if name.startswith("sys") else text)

    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    return write


def test_two_threads_of_one_core_count_once(write):
    assert usable_cores() == 8
    for cpu in range(8):
        write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", cpu // 2)
    assert usable_cores() == 4


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (VERSION_2, {"slice/service/cpu.max": "max 100000"}, 8),
        (VERSION_2, {"slice/service/cpu.max": "max 100000", "slice/cpu.max": "250000 100000"}, 2),
        (VERSION_2, {"cpu.max": "50000 100000"}, 1),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        (VERSION_1, {"cpu/slice/cpu.cfs_quota_us": 3000, "cpu/slice/cpu.cfs_period_us": 1000}, 3),
        (VERSION_1, {"cpu/other/cpu.cfs_quota_us": 3000, "cpu/other/cpu.cfs_period_us": 1000}, 8),
    ],
)
def test_cores_stay_within_a_control_groups_quota(write, groups, files, cores):
    write("proc/self/cgroup", groups)
    for name, text in files.items():
        write(f"sys/fs/cgroup/{name}", text)
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("available_gb", "groups", "files", "spare_gb"),
    [
        (12, VERSION_2, {"slice/service/memory.max": "max"}, 7.7),
        (4, VERSION_2, {}, 0.5),
        (12, VERSION_2, {"slice/memory.max": 2 * GB}, 1.7),
        (12, VERSION_2, {"slice/memory.max": 2 * GB, "slice/service/memory.high": GB}, 0.7),
        (12, VERSION_1, {"memory/slice/service/memory.limit_in_bytes": 2 * GB}, 1.7),
        (12, VERSION_1, {"memory/memory.limit_in_bytes": 2 * GB}, 1.7),  # as Docker mounts it
        (12, VERSION_1, {"memory/memory.limit_in_bytes": 9223372036854771712}, 7.7),
    ],
)
def test_the_owner_keeps_a_quarter_of_ram_and_a_container_its_limit(
    write, tmp_path, monkeypatch, available_gb, groups, files, spare_gb
):
    memory = SimpleNamespace(total=16 * GB, available=available_gb * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    write("proc/self/cgroup", groups)
    for name, text in files.items():
        write(f"sys/fs/cgroup/{name}", text)
    assert spare_ram_bytes(Settings(tmp_path)) == round(spare_gb * GB)
    assert spare_ram_bytes(Settings(tmp_path, ram_gb=3)) == 3 * GB


def test_caching_in_huge_pages_reads_no_further_than_those_around_the_range(tmp_path):
    huge = machine.HUGE_PAGE_BYTES
    (path := tmp_path / "weights").write_bytes(bytes(8 * huge + 5))
    with path.open("rb") as file:
        os.fsync(file.fileno())
        drop_unmapped([path])
        if cached_pages(path) or not machine.IS_LINUX:
            pytest.skip("this system has no page cache that a file can be dropped from")
        machine.cache_in_huge_pages(file.fileno(), 3 * huge - 1, 2)
        assert cached_pages(path) <= 2 * huge // mmap.PAGESIZE
        for offset in (8 * huge, 9 * huge):  # A file may have been cut short since it was listed.
            machine.cache_in_huge_pages(file.fileno(), offset, huge)
        assert cached_pages(path) <= 2 * huge // mmap.PAGESIZE + 1
