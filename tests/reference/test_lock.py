import fcntl
import sys

import pytest

from fractalbench.reference.runtime import lock
from support.product import start

HOLDER = """
import sys, time
from pathlib import Path
from fractalbench.reference import lock
lock.RENEW_S = 0.05
with lock.exclusive(Path("lock"), "it"):
    print(flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_lock_holds_while_its_holder_lives_and_no_longer(tmp_path, monkeypatch, has_flock):
    def unsupported(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(lock, "RENEW_S", 1.0)
    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    with start(sys.executable, "-c", HOLDER, cwd=tmp_path) as holder:
        try:
            holder.stdout.readline()
            with pytest.raises(lock.BusyError, match=f"by process {holder.pid} on "):
                lock.exclusive(tmp_path / "lock", "it").__enter__()
        finally:
            holder.kill()
    with lock.exclusive(tmp_path / "lock", "it"):
        assert str(holder.pid) not in (tmp_path / "lock").read_text().split()


def test_a_lock_from_a_dead_host_lapses(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_S", 0.05)
    (tmp_path / "lock").write_text("000000000000 1 elsewhere 7")
    with lock.exclusive(tmp_path / "lock", "it"):
        assert "elsewhere" not in (tmp_path / "lock").read_text()
