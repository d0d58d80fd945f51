import os
import stat
from pathlib import Path

import pytest

from fractalbench.reference.runtime import caches


@pytest.fixture(autouse=True)
def bare_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"TMPDIR": str(tmp_path), "HOME": "/missing", "MPLCONFIGDIR": "mine"})


def test_caches_go_to_a_private_folder_unless_the_user_chose_one(tmp_path):
    caches.redirect()
    assert os.environ["MPLCONFIGDIR"] == "mine"
    for name in ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "MIOPEN_USER_DB_PATH"):
        folder = Path(os.environ[name]).parent
        assert (folder.parent, stat.S_IMODE(folder.stat().st_mode)) == (tmp_path, 0o700)


def test_a_folder_that_others_can_write_is_not_used(tmp_path):
    (shared := tmp_path / f"fractalbench-{os.getuid()}").mkdir()
    shared.chmod(0o777)
    caches.redirect()
    assert not Path(os.environ["TRITON_CACHE_DIR"]).is_relative_to(shared)
