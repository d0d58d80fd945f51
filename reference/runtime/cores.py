"""How a rank's threads share its CPUs."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

_MAX_AUTO_WORKERS = 4
_CORES_PER_CPU_WORKER = 16


@dataclass(frozen=True)
class Placement:
    """Where a rank runs."""

    host: str
    affinity: int
    """A bit for each CPU."""

    @classmethod
    def here(cls) -> Self:
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        return cls(socket.gethostname(), sum(1 << cpu for cpu in cpus))


def _quota() -> int | None:
    """A container's CPU limit, which its affinity mask does not show."""
    try:
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(allowed) // int(period)
    except (OSError, ValueError):
        return None


def share(placements: Sequence[Placement], rank: int) -> int:
    """This rank's CPUs: its affinity mask, divided among the ranks whose masks overlap it."""
    mine = placements[rank]
    sharers = sum(
        placement.host == mine.host and bool(placement.affinity & mine.affinity) for placement in placements
    )
    cpus = mine.affinity.bit_count()
    return max(1, min(cpus, _quota() or cpus) // sharers)


@contextmanager
def threads_that_do_not_preempt(active: bool) -> Iterator[None]:
    """Threads that start within keep Linux's batch policy.

    gloo's socket thread would otherwise preempt the thread that holds its lock, and then spin for that lock
    until its time slice ends: milliseconds for each message, where all cores are busy.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            if active and hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def loader_workers(setting: int | Literal["auto"], cpus: int, accelerated: bool) -> int:
    """The one place that decides how many threads read samples."""
    if setting != "auto":
        return setting
    if accelerated:
        return max(1, min(_MAX_AUTO_WORKERS, cpus - 1))
    return min(_MAX_AUTO_WORKERS, cpus // _CORES_PER_CPU_WORKER)


def compute_threads(cpus: int, accelerated: bool) -> int:
    """What the automatic workers leave.

    An explicit number of workers does not enter: the thread count sets the order of CPU reductions, and the
    loader must never change a result.
    """
    return max(1, cpus - loader_workers("auto", cpus, accelerated))
