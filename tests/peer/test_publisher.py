import shutil

import pytest

from lumabri.engine.pack import is_pack
from lumabri.errors import BadInput
from lumabri.peer.files.model_flag import default_name, model_folder
from lumabri.peer.files.publisher import Publisher, operator_key_path
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from lumabri.trust.keys import SecretKey
from tests.support.files import write_files


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("org/model-1.5", "model-1.5"),
        ("/data/My Model (2)/", "My-Model-2-"),
        ("/hub/models--org--tiny/snapshots/0da7a4", "tiny"),
        ("/data/.模型", "model"),
    ],
)
def test_default_names(source, name):
    assert default_name(source) == name


def test_a_checkpoint_is_packed_unless_it_is_wanted_as_files(checkpoint, tmp_path):
    settings = Settings(tmp_path / "home")
    assert is_pack(model_folder(str(checkpoint), None, settings).sizes)
    foreign = shutil.copytree(checkpoint, tmp_path / "foreign")
    (foreign / "config.json").write_text('{"model_type": "unheard_of"}')
    with pytest.raises(BadInput, match=r"unheard_of.*--as-files"):
        model_folder(str(foreign), None, settings)
    assert "config.json" in model_folder(str(foreign), None, settings, as_files=True).sizes


def test_an_origin_with_no_key_makes_one_and_restarts_as_the_same_version(tmp_path):
    write_files(tmp_path / "m", {"file": 9})
    settings = Settings(tmp_path / "home")
    first, second = (Publisher(Folder(tmp_path / "m", settings.home), "m", settings) for _ in "12")
    assert first.version == second.version
    assert first.version.operator_key == SecretKey.load(operator_key_path(settings)).public


def test_every_key_signs_and_the_newest_is_offered_first(tmp_path):
    write_files(tmp_path / "m", {"file": 9})
    paths = [tmp_path / "old.key", tmp_path / "new.key"]
    old, new = (SecretKey.load_or_create(path).public for path in paths)

    def offered(paths, **settings):
        folder = Folder(tmp_path / "m", tmp_path / "home")
        publisher = Publisher(folder, "m", Settings(tmp_path / "home", **settings), paths)
        return [holding.version.operator_key for holding in publisher.holdings()]

    assert offered(paths) == offered(paths[::-1], pubkey=f"{old.hex()},{new.hex()}") == [new, old]
