import errno

import pytest

from lumabri.disk import disk_errors, write_whole
from lumabri.errors import LumabriError


def test_a_full_disk_points_at_the_list_of_mirrors_and_packs(tmp_path):
    with pytest.raises(LumabriError, match="lumabri cache"), disk_errors(tmp_path):
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("file/key", "a file is in the way"),
        ("file/folder/key", "a part of that path is a file"),
        ("loop/folder/key", "mend the symbolic links"),
        ("x" * 300, "choose a shorter name"),
    ],
)
def test_an_error_names_the_remedy_for_its_own_cause(tmp_path, name, cause):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(LumabriError, match=cause), disk_errors(tmp_path):
        write_whole(tmp_path / name, b"")
