"""The files that a rank reads, the storage that they lie on, and its caches."""

import os
import re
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
# File systems report allocation late and in their own units.
LEAST_ALLOCATED = 0.9
_BLOCK_BYTES = 512
_SAMPLED_VOLUMES = 3
_REMEDY = "Put dataset_dir or stage_dir on another file system, such as Lustre, XFS or ext4."


@dataclass(frozen=True)
class Storage:
    file_system: str
    size_bytes: int
    allocated_bytes: int


@dataclass(frozen=True)
class Mount:
    file_system: str
    options: str


def _mount_of(path: Path) -> Mount:
    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    if not mounts:
        return Mount("unknown", "")
    # Of two mounts on one folder, the later hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return Mount(innermost.fstype, innermost.opts)


def file_system(path: Path) -> str:
    return _mount_of(path).file_system


def can_evict(path: Path) -> bool:
    return hasattr(os, "posix_fadvise") and file_system(path) not in {*RAM_DISKS, *OWN_CACHES}


def _is_compressed(data: DataFolder) -> bool:
    """Whether some of its volumes, if they exist yet, take less room than their size."""
    paths = [data.volume("dense", number) for number in range(_SAMPLED_VOLUMES)]
    states = [path.stat() for path in paths if path.is_file()]
    allocated = sum(state.st_blocks for state in states) * _BLOCK_BYTES
    return allocated < LEAST_ALLOCATED * sum(state.st_size for state in states)


def storage_warnings(folder: Path, data: DataFolder | None = None) -> list[str]:
    """Why runs that read from an existing folder would break the rules on storage. Writes nothing.

    A file server that compresses shows it only in its files, so ask again once `data` has been generated.
    """
    mount = _mount_of(folder)
    causes = []
    if not hasattr(os, "posix_fadvise"):
        causes.append("cannot be evicted from memory on this operating system (TIME-3)")
    elif mount.file_system in RAM_DISKS:
        causes.append(f"cannot be evicted from memory: it is on a RAM disk, {mount.file_system} (TIME-3)")
    elif mount.file_system in OWN_CACHES:
        causes.append(f"cannot be evicted from memory: {OWN_CACHES[mount.file_system]} (TIME-3)")

    if data and _is_compressed(data):
        causes.append("holds the volumes compressed or with holes (TIME-4)")
    elif mount.file_system == "zfs":
        causes.append("is on ZFS, which compresses files unless it was told not to (TIME-4)")
    elif re.search(r"\bcompress(-force)?(=(?!no)|,|$)", mount.options):
        causes.append(f"is on {mount.file_system} with compression (TIME-4)")
    if not causes:
        return []
    return [f"{folder} {', and '.join(causes)}, so the result will not be fit to submit. {_REMEDY}"]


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
        allocated += state.st_blocks * _BLOCK_BYTES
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
