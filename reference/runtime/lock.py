"""One writer at a time, and no lock that outlives its holder.

Parallel file systems may lack `flock`, or keep it to one node. So the lock is filelock's lease: a file that
its holder keeps touching. It is taken over at once from a holder that is known to be dead, and from any other
once it has lapsed.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import LeaseCompromise, SoftFileLease, Timeout

from fractalbench.reference.runtime.errors import BenchmarkError
from fractalbench.reference.runtime.waiting import wait_for

LEASE_S = 20.0
_RENEWALS_IN_A_LEASE = 20


class BusyError(BenchmarkError):
    status = 2


def _give_up(loss: LeaseCompromise) -> None:
    """A holder that was suspended for longer than the lease must not write beside its successor."""
    if loss.reason == "owner-changed":
        print(f"error: another process has taken over {loss.lock_file}.", file=sys.stderr, flush=True)
        os._exit(BusyError.status)


def _state(path: Path) -> tuple[int, int] | None:
    """Changes with each renewal. Opening the file makes NFS fetch its present time."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        state = os.fstat(file.fileno())
        return state.st_ino, state.st_mtime_ns
    return None


def _remove_if_no_lease(lease: SoftFileLease, path: Path, what: str) -> None:
    """filelock never takes over an empty file, and takes one that it cannot read even from a living holder.

    A holder that is killed before it has signed leaves an empty one. So does release 1.0 when it is done, and
    while it works it rewrites the file every 5 s.
    """
    before = _state(path)
    if before is None or lease.owner:
        return
    with suppress(FileNotFoundError):
        time.sleep(LEASE_S / 2 if path.stat().st_size else LEASE_S / _RENEWALS_IN_A_LEASE)
        if _state(path) == before:
            path.unlink()
        elif path.stat().st_size and not lease.owner:
            raise BusyError(f"{what} is being written by release 1.0. Wait for it, or write elsewhere.")


def _acquire(lease: SoftFileLease, path: Path, what: str) -> None:
    first_seen = _state(path)

    def attempt() -> bool:
        with suppress(Timeout):
            lease.acquire(timeout=0.1)
            return True
        # Watching for a renewal needs no agreement between the clocks of two hosts.
        if _state(path) not in (first_seen, None) and (owner := lease.owner):
            raise BusyError(
                f"{what} is being written by process {owner.pid} on {owner.hostname}. "
                "Wait for it, or write elsewhere."
            )
        return False

    wait_for(attempt, lambda: print(f"waiting for the lock {path} to lapse", file=sys.stderr, flush=True))


@contextmanager
def exclusive(path: Path, what: str) -> Iterator[None]:
    lease = SoftFileLease(
        path,
        lease_duration=LEASE_S,
        heartbeat_interval=LEASE_S / _RENEWALS_IN_A_LEASE,
        on_compromise=_give_up,
    )
    _remove_if_no_lease(lease, path, what)
    _acquire(lease, path, what)
    try:
        yield
    finally:
        lease.release()
