"""The files that a rank reads, the storage that they lie on, and its caches."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fractalbench.reference.layout import Box
from fractalbench.reference.manifest import DataFolder
from fractalbench.reference.runtime.errors import RunError

RAM_DISKS = frozenset({"tmpfs", "ramfs", "devtmpfs", "hugetlbfs"})
# These cache outside Linux's page cache, where an ordinary user cannot reach.
OWN_CACHES = {"zfs": "ZFS keeps files in its ARC", "gpfs": "GPFS keeps files in its page pool"}
BLOCK_BYTES = 512


@dataclass(frozen=True)
class Storage:
    file_system: str
    size_bytes: int
    allocated_bytes: int


@dataclass(frozen=True)
class Mount:
    file_system: str
    options: str


def mount_of(path: Path) -> Mount:
    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    if not mounts:
        return Mount("unknown", "")
    # Of two mounts on one folder, the later hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return Mount(innermost.fstype, innermost.opts)


def file_system(path: Path) -> str:
    return mount_of(path).file_system


def can_evict(path: Path) -> bool:
    return hasattr(os, "posix_fadvise") and file_system(path) not in {*RAM_DISKS, *OWN_CACHES}


def blocks_folder(data: DataFolder) -> Path:
    """In a staged data set, where the ranks' blocks lie in place of whole volumes."""
    return data.path / "blocks"


def block_folder(data: DataFolder, box: Box) -> Path:
    return blocks_folder(data) / "_".join(f"{axis.start}-{axis.stop}" for axis in box)


def block_files(data: DataFolder, box: Box) -> list[Path]:
    """One block of each volume."""
    folder = block_folder(data, box)
    return [folder / data.volume("dense", number).name for number in range(data.settings.volumes)]


def has_block(data: DataFolder, box: Box) -> bool:
    return data.input == "dense" and block_folder(data, box).is_dir()


def input_files(data: DataFolder) -> list[Path]:
    """The whole volumes."""
    return [data.volume(data.input, number) for number in range(data.settings.volumes)]


def _damaged(path: Path) -> RunError:
    return RunError(f"{path} is missing or has the wrong size. Generate the data set again to mend it.")


def survey(sizes: Mapping[Path, int]) -> Storage:
    """Checks that each file has the size that it should."""
    allocated = 0
    for path, size in sizes.items():
        try:
            state = path.stat()
        except FileNotFoundError:
            raise _damaged(path) from None
        if state.st_size != size:
            raise _damaged(path)
        allocated += state.st_blocks * BLOCK_BYTES
    return Storage(file_system(next(iter(sizes))), sum(sizes.values()), allocated)


def evict(paths: Sequence[Path], *, sync: bool = True) -> bool:
    """Drops the files from this node's page cache, and says whether that was possible.

    Pages that are still to be written are not dropped, so `sync` writes them first.
    """
    if paths and not can_evict(paths[0]):
        return False
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise _damaged(path) from None
        try:
            if sync:
                with suppress(OSError):  # A read-only file system may refuse the call.
                    os.fdatasync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError:
            return False
        finally:
            os.close(descriptor)
    return True
