"""Unscored jobs on the machine of a system file: at once, or in a batch job where a campaign would be one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fractalbench.harness.config.system import System
from fractalbench.harness.launch import batch
from fractalbench.harness.launch.launchers import Shape
from fractalbench.harness.launch.site import Site
from fractalbench.harness.runs.runner import Runner
from fractalbench.harness.runs.scratch import scratch_folder, writable
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime.stop import StopRequest


def _scratch_parent(system: System) -> Path:
    """The working directory, unless there are other nodes, which are only sure to see the data."""
    if system.nodes > 1:
        return writable(system.places.dataset_dir, Path.cwd())
    return writable(Path.cwd(), system.places.dataset_dir)


def _site(system: System, folder: Path, relay: str | None, folders: Sequence[Path]) -> Site:
    site = system.site(folder, relay)
    return replace(site, folders=(*site.folders, *folders)) if site.container else site


def must_submit(system: System, relay: str | None) -> bool:
    """Whether the ranks cannot be started from here. `relay` is given inside a batch job."""
    return relay is None and batch.is_needed(system.launcher)


def batch_job(
    command: str, system: System, system_file: Path, options: Sequence[str], folders: Sequence[Path] = ()
) -> batch.BatchJob:
    """Runs `harness COMMAND SYSTEM_FILE OPTIONS --relay WORD`."""
    # The same folder each time, by which a job that is already in the queue is recognised.
    parent = writable(Path.cwd(), system.places.dataset_dir)
    folder = parent / f".{command}-{system.folder_name}-{system.problem.name}"
    site = _site(system, folder, None, folders)
    return batch.BatchJob(
        command, system_file, options, folder, site, Shape(system.nodes, system.ranks_per_node)
    )


def show_launch(job: batch.BatchJob, *, is_submitted: bool) -> None:
    """For --dry-run. Writes nothing."""
    if is_submitted:
        console.say(f"\nThe batch script, which would be {job.path}:\n{job.script().rstrip()}")
    else:
        line = job.site.launch_line(job.shape, independent=job.independent)
        console.say(f"\nEach job would be launched as\n{line}")


def _version(path: Path) -> tuple[int, int] | None:
    """Changes whenever the file is replaced. None if there is none."""
    with suppress(FileNotFoundError):
        os.listdir(path.parent)  # This makes NFS forget what it knew of the file.
        state = path.stat()
        return state.st_ino, state.st_mtime_ns
    return None


def submit_for_report(
    job: batch.BatchJob, report: Path, wait: bool, meanwhile: str
) -> tuple[int, str | None]:
    """The exit status, and the text of `report` if the job was waited for and wrote it.

    An earlier job's report never stands in for that of one which failed. `meanwhile` is said to a user
    who does not wait.
    """
    if report.parent == job.folder.absolute() and not job.find():
        report.unlink(missing_ok=True)
    before = _version(report)
    queued = job.submit()
    if not (queued and wait):
        console.say(meanwhile)
        return 0, None
    status = batch.wait(queued)
    after = _version(report)
    # A job that was already running may have written its report before this command began.
    is_its_own = after is not None and (after != before or status == 0)
    return status, report.read_text(encoding="utf-8") if is_its_own else None


@contextmanager
def running_on(
    command: str,
    system: System,
    system_file: Path | None = None,
    relay: str | None = None,
    folders: Sequence[Path] = (),
) -> Iterator[Runner]:
    """A runner with a scratch folder, which is kept after an error since the message points into it.

    In a batch job, pass the system file and the `--relay` that the job gave to the command.
    `folders` are further ones that the ranks must see inside a container.
    """
    # A batch job's copy of the system file lies beside its script, which asks for a stop through a file.
    batch_folder = system_file.absolute().parent if relay and system_file else None
    with (
        scratch_folder(command, batch_folder or _scratch_parent(system)) as scratch,
        StopRequest(batch_folder and batch_folder / "stop") as stop,
    ):
        yield Runner(_site(system, batch_folder or scratch, relay, folders), scratch, stop)
