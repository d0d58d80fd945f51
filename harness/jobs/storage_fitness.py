"""Whether a folder's storage meets the rules, told before a run. The doctor's ranks ask it too."""

import os
import re
from pathlib import Path

from fractalbench.reference.manifest import DataFolder
from fractalbench.reference.training.storage import BLOCK_BYTES, OWN_CACHES, RAM_DISKS, mount_of

# File systems report allocation late and in their own units.
LEAST_ALLOCATED = 0.9
_SAMPLED_VOLUMES = 3
_REMEDY = "Put dataset_dir or stage_dir on another file system, such as Lustre, XFS or ext4."


def _is_compressed(data: DataFolder) -> bool:
    """Whether some of its volumes, if they exist yet, take less room than their size."""
    paths = [data.volume("dense", number) for number in range(_SAMPLED_VOLUMES)]
    states = [path.stat() for path in paths if path.is_file()]
    allocated = sum(state.st_blocks for state in states) * BLOCK_BYTES
    return allocated < LEAST_ALLOCATED * sum(state.st_size for state in states)


def storage_warnings(folder: Path, data: DataFolder | None = None) -> list[str]:
    """Why runs that read from an existing folder would break the rules on storage. Writes nothing.

    A file server that compresses shows it only in its files, so ask again once `data` has been generated.
    """
    mount = mount_of(folder)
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
