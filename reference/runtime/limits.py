"""The CPUs and memory that Linux's control groups leave to this process.

Containers and schedulers set these limits, and neither the affinity mask nor /proc/meminfo shows them. A
limit may be on the process's own group or on any group above it, in version 1 or 2 of the interface.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


@dataclass(frozen=True, order=True)
class Quota:
    """CPU time, which all processes of a group share."""

    cpus: float
    group: int
    """The inode of the group's folder, which is the same inside and outside a container."""


def _own_groups() -> dict[str, str]:
    """The path of this process's group by controller. Version 2 has one for all, under the empty name."""
    groups: dict[str, str] = {}
    with suppress(OSError):
        for line in MEMBERSHIP.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), path)
    return groups


def _folders(controller: str) -> Iterator[Path]:
    """From this process's group up to the root. A container may show only the last of them."""
    groups = _own_groups()
    for name in ("", controller):
        group = Path(groups.get(name, "/").lstrip("/"))
        for part in (group, *group.parents):
            yield CGROUPS / name / part


def _quota_of(folder: Path) -> Quota | None:
    """None where there is no limit, which version 2 writes as `max` and version 1 as -1."""
    with suppress(OSError, ValueError):
        if (folder / "cpu.max").exists():
            allowed, period = (folder / "cpu.max").read_text().split()
        else:
            allowed = (folder / "cpu.cfs_quota_us").read_text()
            period = (folder / "cpu.cfs_period_us").read_text()
        if int(allowed) > 0:
            return Quota(int(allowed) / int(period), folder.stat().st_ino)
    return None


def cpu_quota() -> Quota | None:
    """The tightest one."""
    return min(filter(None, map(_quota_of, _folders("cpu"))), default=None)


def _count_cpus(cpu_list: str) -> int:
    """Of a list such as `0-3,8`."""
    spans = [span.split("-") for span in cpu_list.split(",")]
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)


def cpu_limit() -> int:
    """The CPUs that this process's group may use, whichever of them the process itself is bound to."""
    limits = [os.cpu_count() or 1]
    for folder in _folders("cpuset"):
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus"):
            with suppress(OSError, ValueError):
                limits.append(_count_cpus((folder / name).read_text()))
    if quota := cpu_quota():
        limits.append(int(quota.cpus))
    return max(1, min(limits))


def memory_limit() -> int:
    """In bytes, and at most the machine's memory."""
    limits: list[int] = [psutil.virtual_memory().total]
    for folder in _folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)
