"""What donors leave on their disks, as real processes. Each small disk is a tmpfs."""

import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from lumabri.engine.fixture import write_fixture
from lumabri.limits import MIB
from lumabri.settings import Settings
from lumabri.store.cache import Cache
from lumabri.trust.version import read_versions
from tests.support.chatter import Chatter
from tests.support.swarm import free_port, wait_until


class Origin:
    """Publishes one version after another, under one name and at one address."""

    def __init__(self, swarm, **sizes):
        self._swarm, self._sizes, self._home = swarm, sizes, swarm.new_home()
        self._flags = ("--no-exec", "--port", free_port(), "--model-name", "tiny", "--quant", "f32")
        self.server, self.roots = None, []
        self.publish()

    def publish(self):
        if self.server:
            self.server.stop()
        seed = len(self.roots)
        model = write_fixture(self._swarm.folder / f"model{seed}", seed=seed, **self._sizes)
        self.server = self._swarm.serve("--model", model, *self._flags, home=self._home)
        self.roots.append(read_versions(self._home / "signed_versions")[-1].root.hex())


def stored(cache):
    return {folder.name for folder in (cache / "v1").glob("[0-9a-f]" * 64)}


def wait_for_loads(donor, count):
    def loaded():
        assert donor.process.poll() is None, donor.log()
        return donor.log().count("INFO running ") == count

    wait_until(loaded, "the donor to load")


def on_a_disk_of(size_bytes, folder):
    """A prefix under which `folder` is a disk of that size."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs mount namespaces")
    folder.mkdir()
    script = 'mount -t tmpfs -o "size=$0" none "$1" && shift && exec "$@"'
    return "unshare", "-rm", "sh", "-c", script, str(size_bytes), str(folder)


def join(origin):
    return "--join", origin.server.address, "--listen", "127.0.0.1", "--port", 0


@pytest.mark.system
def test_a_donor_that_follows_versions_keeps_the_newest_and_what_others_use(swarm):
    origin = Origin(swarm)
    donor = swarm.serve(*join(origin), "--hold", "auto")
    cache, settings = donor.home / "cache", Settings(donor.home)
    with closing(Chatter(origin.server, swarm.new_home(), [donor])) as chatter:
        chatter.reply()  # Its streams stay open, and must not keep the old files mapped.
        origin.publish()
        wait_for_loads(donor, 2)
        assert stored(cache) == {origin.roots[1]}
        maps = Path(f"/proc/{donor.process.pid}/maps")
        wait_until(lambda: origin.roots[0] not in maps.read_text(), "the unmapping", 20)

    with closing(Cache(settings, "donor")) as other_donor:
        [entry] = other_donor.entries()
        with closing(other_donor.open(entry.version, other_donor.manifest(entry.root))):
            origin.publish()
            wait_for_loads(donor, 3)
            assert stored(cache) == set(origin.roots[1:])

    with closing(Cache(settings)) as chat:
        entry = chat.entries()[-1]
        chat.open(entry.version, chat.manifest(entry.root)).close()
    origin.publish()
    wait_for_loads(donor, 4)
    assert stored(cache) == set(origin.roots[2:])


@pytest.mark.system
def test_a_disk_that_is_too_small_is_refused_first_and_one_for_one_version_will_do(swarm, tmp_path):
    origin = Origin(swarm, intermediate_size=512)
    pack_bytes = sum(f.stat().st_size for f in origin.server.home.glob("packs/**/experts-*"))
    assert pack_bytes > 16 * MIB

    for number, flags in enumerate([("--hold", 999), ("--layers", "0-3"), ("--donate", 1)]):
        disk = tmp_path / f"small{number}"
        flags += ("--model", disk) if "--donate" in flags else ()
        prefix, env = on_a_disk_of(pack_bytes // 2, disk), {"LUMABRI_CACHE": disk}
        refusal = swarm.run("serve", *join(origin), *flags, env=env, prefix=prefix)
        assert refusal.returncode == 1
        short_gb = float(re.search(r"is (\S+) GB short", " ".join(refusal.stderr.split()))[1])
        assert 0.5 * pack_bytes < short_gb * 1e9 < 0.7 * pack_bytes

    disk = tmp_path / "enough"
    prefix = on_a_disk_of(pack_bytes * 3 // 2, disk)
    donor = swarm.serve(*join(origin), "--hold", 999, env={"LUMABRI_CACHE": disk}, prefix=prefix)
    origin.publish()
    wait_for_loads(donor, 2)
    assert stored(Path(f"/proc/{donor.process.pid}/root{disk}")) == {origin.roots[1]}
