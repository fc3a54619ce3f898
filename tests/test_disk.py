import errno

import pytest

from lumabri.disk import disk_errors
from lumabri.errors import LumabriError


def test_a_full_disk_points_at_mirrors_and_at_packs(tmp_path):
    with pytest.raises(LumabriError, match=r"lumabri cache.*/packs"), disk_errors(tmp_path):
        raise OSError(errno.ENOSPC, "No space left on device")
