"""The `stage` job: one rank of each node copies the job's data set to the node's own storage."""

import dataclasses
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.manifest import DataFolder, FileRecord, Manifest, checksum_for
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import RunError
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.watchdog import Watchdog

TARGET_VARIABLE = "FRACTALBENCH_STAGE_TO"


def _is_current(source: Path, target: Path) -> bool:
    if not target.exists():
        return False
    theirs, ours = source.stat(), target.stat()
    return (theirs.st_size, theirs.st_mtime_ns) == (ours.st_size, ours.st_mtime_ns)


def _copy(source: Path, target: Path, form: str, record: FileRecord, pulse: Callable[[], None]) -> None:
    checksum = checksum_for(form)
    with open(source, "rb") as original, atomic.draft(target) as file:
        while chunk := original.read(1 << 22):
            checksum.update(chunk)
            file.write(chunk)
            pulse()
        if checksum.hexdigest() != record.checksum:
            raise RunError(
                f"{source} does not match its checksum. Delete it, and run again to have it rebuilt."
            )
        atomic.publish(file, target)
    state = source.stat()
    os.utime(target, ns=(state.st_atime_ns, state.st_mtime_ns))


def _copy_stale(source: DataFolder, target: DataFolder, watchdog: Watchdog, progress: Progress) -> int:
    """Returns the number of files that were copied."""
    manifest, form = Manifest.read(source), source.input
    (target.path / form).mkdir(parents=True, exist_ok=True)
    atomic.remove_abandoned(target.path / form)
    stale = {
        number: volume.files[form]
        for number, volume in enumerate(manifest.volumes)
        if not _is_current(source.volume(form, number), target.volume(form, number))
    }
    needed, free = sum(record.size for record in stale.values()), shutil.disk_usage(target.path).free
    if needed > free:
        raise RunError(
            f"{target.path} needs {needed:,} bytes and has {free:,} free. Choose another stage_dir."
        )
    for done, (number, record) in enumerate(stale.items(), start=1):
        _copy(source.volume(form, number), target.volume(form, number), form, record, watchdog.pulse)
        progress.advance("copying volumes", done, len(stale))
    manifest.write(target)
    return len(stale)


def stage(job: Job, rank: Rank, watchdog: Watchdog, progress: Progress) -> Outcome | None:
    if rank.local_index:
        return None
    target = dataclasses.replace(job.data, path=Path(os.environ[TARGET_VARIABLE]))
    copied = _copy_stale(job.data, target, watchdog, progress)
    (job.work_dir / f"staged.{rank.index}").touch()
    with watchdog.waiting():
        while rank.index == 0 and len(list(job.work_dir.glob("staged.*"))) < job.nodes:
            time.sleep(0.2)
    return Outcome("success", f"copied {copied} volumes to {target.path}")
