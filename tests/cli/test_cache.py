import json
from contextlib import closing

import pytest
from click.testing import CliRunner

from lumabri.cli.cache import command
from lumabri.engine.packing import ensure_pack
from lumabri.engine.packing.writer import unfinished, working_on
from lumabri.errors import BadInput, LumabriError
from lumabri.limits import MIB
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from tests.support.files import block, flip_bit, mirror_of, read_all, write_files


def cache(*arguments):
    return CliRunner().invoke(command, arguments)


def listed():
    return [row["name"] for row in json.loads(cache("list", "--json").stdout)]


@pytest.fixture
def opened(tmp_path):
    def open_(name):
        write_files(tmp_path / name, {"weights": 4 * MIB}, seed=name)
        mirror, upstream = mirror_of(tmp_path / name, Settings.load().home, name)
        mirror.fetch(block(0), block(2))
        mirror.served = upstream.served
        return mirror

    return open_


def test_listing(opened):
    assert cache().stdout.startswith("No models in")
    with closing(opened("a")) as mirror:
        row = cache().stdout.splitlines()[1].split()
    assert row == ["a", mirror.root.hex()[:12], "2.1", "MB", "4.2", "MB", "open", "now"]


def test_verify_finds_one_damaged_mib_which_is_fetched_alone(opened, tmp_path):
    with closing(opened("a")) as mirror:
        read_all(mirror)
    assert (cache("verify").exit_code, cache("verify", "a").stdout.split()[-1]) == (0, "sound")
    flip_bit(mirror.path("weights"), 3 * MIB - 1)
    result = cache("verify")
    assert isinstance(result.exception, LumabriError)
    assert "1 MiB damaged in weights, at MiB 2\n" in result.stdout
    with closing(opened("a")) as mirror:
        assert read_all(mirror) == {"weights": (tmp_path / "a/weights").read_bytes()}
    assert mirror.served == [("weights", 2)]


@pytest.mark.parametrize("part", ["manifest", "hashes/*"])
def test_verify_does_not_pass_what_it_cannot_check(opened, part):
    with closing(opened("a")) as mirror:
        flip_bit(next(mirror.folder.glob(part)), 30)
    assert isinstance(cache("verify").exception, LumabriError)
    with closing(opened("a")) as mirror:
        assert mirror.served == []
    assert cache("verify").exit_code == 0


def test_remove_and_trim_spare_what_is_open(opened):
    with closing(opened("a")):
        for name in "bcd":
            (mirror := opened(name)).close()
        assert "still open: a" in str(cache("remove", "a").exception)
        assert cache("remove", mirror.root.hex()[:8].upper()).exit_code == 0
        assert cache("trim", "0.005").exit_code == 0
        assert listed() == ["c", "a"]
        assert isinstance(cache("trim", "0").exception, LumabriError)
    assert cache("remove", "a").exit_code == 0
    assert listed() == []


def test_bad_arguments_remove_nothing(opened):
    opened("a").close()
    for arguments in (("remove", ""), ("remove", "a", "typo"), ("remove", ".."), ("trim", "nan")):
        assert isinstance(cache(*arguments).exception, BadInput)
    assert listed() == ["a"]


def packs():
    return {row["name"]: row for row in json.loads(cache("list", "--json", "--packs").stdout)}


@pytest.fixture
def pack(checkpoint):
    return ensure_pack(str(checkpoint), "q8", Settings.load().home)


def test_a_pack_is_listed_beside_the_mirrors_and_removed_once_it_is_closed(pack, opened):
    opened("a").close()
    size_bytes = sum(file.stat().st_blocks * 512 for file in pack.iterdir())
    assert packs()[pack.name]["disk_bytes"] == size_bytes
    assert listed() == ["a"]
    with closing(Folder(pack, Settings.load().home)) as files:
        rows = [line.split() for line in cache().stdout.splitlines()]
        assert (rows[1][0], rows[4][0], rows[4][-2:]) == ("a", pack.name, ["open", "now"])
        assert f"still open: {pack.name}" in str(cache("remove", pack.name).exception)
        assert files.root
    assert cache("trim", "0").exit_code == 0
    assert "is a pack" in str(cache("verify", pack.name).exception)
    assert isinstance(cache("remove", pack.name, "typo").exception, BadInput)
    assert pack.exists()
    assert cache("remove", pack.name).exit_code == 0
    assert list(pack.parent.iterdir()) == []


def test_a_name_that_a_mirror_has_too_spares_the_pack(pack, opened):
    opened(pack.name).close()
    assert cache("remove", pack.name).exit_code == 0
    assert (listed(), list(packs())) == ([], [pack.name])
    assert cache("remove", str(pack)).exit_code == 0
    assert packs() == {}


def test_an_interrupted_pack_is_listed_and_one_in_the_making_is_spared():
    out = Settings.load().home / "packs/v1/org--name-q4"
    with working_on(out):
        write_files(unfinished(out) / "pack", {"weights": MIB})
        assert "still open" in str(cache("remove", "org/name").exception)
    assert cache().stdout.splitlines()[1].split() == [out.name, "-", "1.0", "MB", "unfinished"]
    assert cache("remove", "hf://org/name").exit_code == 0
    assert list(out.parent.iterdir()) == []


def test_removing_a_linked_pack_keeps_what_it_links_to(pack, tmp_path):
    pack.symlink_to(moved := pack.rename(tmp_path / "moved"))
    before = sorted(moved.iterdir())
    assert cache("remove", pack.name).exit_code == 0
    assert (packs(), sorted(moved.iterdir())) == ({}, before)


def test_a_pack_is_spared_although_a_file_was_put_in_it_while_it_is_open(pack):
    with closing(Folder(pack, Settings.load().home)):
        (pack / "Desktop.ini").touch()
        assert "still open" in str(cache("remove", pack.name).exception)
    assert cache("remove", pack.name).exit_code == 0
