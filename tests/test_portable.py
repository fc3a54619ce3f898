"""The forms in `machine.py` that are not for Linux, run on Linux."""

import mmap
import os
import re
import socket
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from lumabri import machine
from lumabri.engine.text import template
from lumabri.errors import BadInput, LumabriError
from lumabri.mount import mount
from lumabri.rpc.address import own_host
from lumabri.settings import Settings
from lumabri.telemetry import Tally, no_progress
from tests.support.api import serve_api
from tests.support.manual import REPOSITORY
from tests.support.swarm import free_port

NOT_LINUX = {"PYTHONPATH": f"{REPOSITORY / 'tests/support/not_linux'}:{REPOSITORY}"}

LINUX_ONLY = re.compile(
    r"""["'/]proc/|["'/]sys/(fs|dev|class|kernel)|/dev/shm|<linux/|<sys/(auxv|syscall|prctl)"""
    r"|\b(sched_[gs]etaffinity|fdatasync|posix_f(advise|allocate)|memfd_create|pidfd_open|prctl"
    r"|O_(PATH|TMPFILE|DIRECT)|F_OFD_\w+|MAP_POPULATE|MADV_(REMOVE|DO(NT)?DUMP|HUGEPAGE)"
    r"|TCP_(USER_TIMEOUT|INFO|QUICKACK|KEEPIDLE)|SOCK_NONBLOCK|sys\.platform|__linux__)\b"
)


@pytest.fixture
def elsewhere(monkeypatch):
    monkeypatch.setattr(machine, "IS_LINUX", False)


@pytest.fixture(params=[True, False], ids=["linux", "elsewhere"])
def each_system(request, monkeypatch):
    monkeypatch.setattr(machine, "IS_LINUX", request.param)


def test_what_only_linux_has_is_named_in_few_places():
    package = REPOSITORY / "lumabri"
    found = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*")
        if path.suffix in (".py", ".c", ".h")
        and LINUX_ONLY.search(re.sub("# .*", "", path.read_text()))
    }
    found = {name for name in found if not name.startswith("mount/")}
    assert found == {"machine.py", "kernels/c/system.c", "rpc/sockets.py"}


def test_cleared_pages_are_zeros_and_their_neighbours_stay(each_system):
    page = mmap.PAGESIZE
    with mmap.mmap(-1, 3 * page, mmap.MAP_PRIVATE) as memory:
        memory[:] = b"x" * 3 * page
        machine.clear_pages(memory, page, page)
        assert memory[:] == b"x" * page + bytes(page) + b"x" * page


def test_a_direct_read_fills_its_buffers_and_stops_at_the_end(each_system, tmp_path):
    page, data = mmap.PAGESIZE, os.urandom(2 * mmap.PAGESIZE + 5)
    (tmp_path / "file").write_bytes(data)
    buffers = [memoryview(machine.huge_pages(page)) for _ in range(2)]
    with (tmp_path / "file").open("rb") as file:
        machine.bypass_page_cache(file.fileno())
        assert os.preadv(file.fileno(), buffers, page) == page + 5
    assert b"".join(buffers)[: page + 5] == data[page:]


def test_a_locked_range_shuts_out_only_ranges_that_overlap(each_system, tmp_path):
    first, second, third, other = (
        os.open(tmp_path / name, os.O_WRONLY | os.O_CREAT) for name in "aaab"
    )

    def let_go(descriptor):
        machine.unlock_range(descriptor)
        os.close(descriptor)

    assert machine.lock_range(first, range(2, 5))
    assert not machine.lock_range(second, range(4, 6))
    assert machine.lock_range(third, range(5, 7))
    assert machine.lock_range(other, range(2, 5))
    let_go(first)
    assert machine.lock_range(second, range(5))
    for descriptor in (second, third, other):
        let_go(descriptor)


def test_a_server_names_its_wifi_rather_than_a_tunnel(elsewhere, monkeypatch):
    hosts = {"lo0": "127.0.0.1", "en0": "192.168.1.7", "bridge100": "192.168.64.1"}
    addresses = {name: [SimpleNamespace(address=host)] for name, host in hosts.items()}
    states = dict.fromkeys(hosts, SimpleNamespace(isup=True))
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
    assert own_host("0.0.0.0") == "192.168.1.7"


def test_a_template_that_fills_memory_is_stopped(elsewhere, monkeypatch):
    monkeypatch.setattr(template, "MAX_TEMPLATE_MEMORY_BYTES", 100 << 20)
    monkeypatch.setattr(template, "MAX_TEMPLATE_CPU_S", 1000)
    source = (
        "{% set text = 'a' * size %}"
        "{% for _ in range(loops) %}{% for _ in range(loops) %}{% endfor %}{% endfor %}done"
    )
    with closing(template.Template(source)) as hungry:
        with pytest.raises(BadInput, match="was stopped"):
            hungry.render("2026-01-01", {"size": 200 << 20, "loops": 100_000})
        assert hungry.render("2026-01-01", {"size": 1, "loops": 1}) == "done"


def test_without_the_shim_a_mount_is_refused_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setattr(mount, "SHIM", tmp_path / "missing.so")
    with pytest.raises(LumabriError, match=r"has no shim.*64-bit Linux"):
        mount.mount_model(Settings(tmp_path), Tally(), no_progress).__enter__()


@pytest.mark.system
def test_a_swarm_gives_the_same_reply(swarm, pack_dir, tmp_path):
    """The donor can be reached only through the relay, and then shrinks its share."""
    origin = swarm.serve("--model", pack_dir, "--no-exec", "--metrics", 0, env=NOT_LINUX)
    joining = "--join", origin.invitation
    with socket.socket() as first, socket.socket() as second:
        closed = free_port()
        first.bind(("127.0.0.1", closed + 1))
        second.bind(("127.0.0.1", closed + 2))
        hidden = "--port", free_port(), "--advertise", f"127.0.0.1:{closed}"
        donor = swarm.serve(*joining, "--hold", 64, "--donate", 1, *hidden, env=NOT_LINUX)
        flags = "--tracker", origin.invitation, "--experts", "remote"
        with serve_api(tmp_path / "api", *flags, env=NOT_LINUX) as api:
            reply = api.chat(max_tokens=8, extra={"date": "2026-01-01"}).lumabri
    assert reply["logits_sha256"] == swarm.chat("--local", pack_dir)["logits_sha256"]
    assert reply["round_trips"] > 0
    assert origin.metric("lumabri_relay_bytes_total") > 0

    def donated_bytes():
        return sum(path.stat().st_blocks * 512 for path in donor.home.glob("donated/**/files/**/*"))

    assert donor.stop() == 0
    quota_bytes = 0.8 * donated_bytes()
    swarm.serve(*joining, "--donate", quota_bytes / 1e9, home=donor.home, env=NOT_LINUX)
    assert 0 < donated_bytes() <= quota_bytes
