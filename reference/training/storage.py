"""The state of the data set's files at the start of a run."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fractalbench.reference.manifest import DataFolder, Manifest
from fractalbench.reference.runtime.errors import RunError

RAM_DISKS = frozenset({"tmpfs", "ramfs", "devtmpfs", "hugetlbfs"})


@dataclass(frozen=True)
class Storage:
    file_system: str
    size_bytes: int
    allocated_bytes: int


def file_system(path: Path) -> str:
    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    # Of two mounts on one folder, the later hides the earlier.
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"


def can_evict(path: Path) -> bool:
    return hasattr(os, "posix_fadvise") and file_system(path) not in RAM_DISKS


def input_files(folder: DataFolder) -> list[Path]:
    return [folder.volume(folder.input, number) for number in range(folder.settings.volumes)]


def survey(folder: DataFolder, manifest: Manifest) -> Storage:
    """Checks the size of every file that training will read."""
    size = allocated = 0
    paths = input_files(folder)
    for path, volume in zip(paths, manifest.volumes, strict=True):
        state = path.stat() if path.exists() else None
        if state is None or state.st_size != volume.files[folder.input].size:
            raise RunError(
                f"{path} is missing or has the wrong size. Generate the data set again to mend it."
            )
        size, allocated = size + state.st_size, allocated + state.st_blocks * 512
    return Storage(file_system(paths[0]), size, allocated)


def evict(paths: Sequence[Path]) -> bool:
    """Drop the files from this node's page cache, and say whether that was possible."""
    if not can_evict(paths[0]):
        return False
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            # Dirty pages are not dropped. A read-only file system has none, and may refuse the call.
            with suppress(OSError):
                os.fdatasync(file.fileno())
            try:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            except OSError:
                return False
    return True
