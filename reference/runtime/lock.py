"""One writer at a time, on file systems with or without `flock`, and no lock that outlives its holder."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import BenchmarkError

RENEW_S = 5.0
_LAPSE_RENEWALS = 4


class BusyError(BenchmarkError):
    status = 2


def _is_held(path: Path, flocked: bool) -> bool:
    """`flock` may be missing, or hold on one node only, so the holder also signs the file and renews it."""
    signature = path.read_bytes()
    words = signature.decode(errors="replace").split()
    if len(words) != 4 or not words[1].isdecimal():
        return False
    if words[0] == atomic.process_space() and (flocked or not atomic.is_alive(int(words[1]))):
        return False
    # Watching for a change needs no agreement between the clocks of two hosts.
    for _ in range(_LAPSE_RENEWALS * 10):
        time.sleep(RENEW_S / 10)
        if (now := path.read_bytes()) != signature:
            return bool(now)
    return False


@contextmanager
def exclusive(path: Path, what: str) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    released = threading.Event()

    def sign(count: int) -> None:
        os.pwrite(
            descriptor,
            f"{atomic.process_space()} {os.getpid()} {socket.gethostname()} {count:<12}".encode(),
            0,
        )
        os.fsync(descriptor)

    def renew() -> None:
        count = 0
        while not released.wait(RENEW_S):
            with suppress(OSError):
                sign(count := count + 1)

    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            held = isinstance(error, BlockingIOError) or _is_held(path, flocked=False)
        else:
            held = _is_held(path, flocked=True)
        if held:
            holder = " on ".join(path.read_text(errors="replace").split()[1:3])
            raise BusyError(f"{what} is being written by process {holder}. Wait for it, or write elsewhere.")
        os.ftruncate(descriptor, 0)
        sign(0)
        renewer = threading.Thread(target=renew, name="lock", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            with suppress(OSError):
                os.ftruncate(descriptor, 0)
    finally:
        os.close(descriptor)
