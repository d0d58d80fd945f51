"""Any command of the harness as a Slurm batch job: writing it, submitting it once, and waiting for it."""

import os
import shlex
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fractalbench.harness.launch import batch_script, container, slurm
from fractalbench.harness.launch.diagnosis import last_lines
from fractalbench.harness.launch.launchers import Shape, Srun, without_rank
from fractalbench.harness.launch.settings import LauncherSettings
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.slurm import QueueEntry
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import atomic, lock
from fractalbench.reference.runtime.errors import InputError, RunError
from fractalbench.reference.runtime.stop import EXIT_STATUS, StopRequest

_PROGRESS_LINES = 3
# Sites ask their users not to query the controller more often.
_LONGEST_PAUSE_S = 30
_REMINDER_S = 600
_STOPPED_STATES = ("CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE")
# The only variables of Slurm's that do not describe the job in which they were set.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def is_needed(launcher: LauncherSettings) -> bool:
    """Whether the ranks cannot be started from here."""
    return launcher.kind == "slurm" and (container.is_inside() or not slurm.is_in_allocation())


def _can_reach_slurm() -> bool:
    return not container.is_inside() and shutil.which("sbatch") is not None


def _outside_any_job() -> dict[str, str]:
    """sbatch hands its environment on, where the variables of one job would mislead the next."""
    environment = without_rank(os.environ)
    if "SLURM_JOB_ID" not in environment:
        return environment
    return {
        name: value
        for name, value in environment.items()
        if name in _CLIENT_VARIABLES or not name.startswith("SLURM_")
    }


def _is_same_file(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _standing(entry: QueueEntry) -> str:
    if entry.state == "RUNNING":
        return f"has been running for {entry.elapsed}"
    if entry.state != "PENDING":
        return f"is {entry.state.lower()}"
    reason = "" if entry.reason == "None" else f" ({entry.reason})"
    expected = "" if entry.start == "N/A" else f", and is expected to start at {entry.start}"
    return f"is waiting in the queue{reason}{expected}"


@dataclass(frozen=True)
class QueuedJob:
    """A batch job that Slurm has accepted."""

    id: str
    output: Path
    folder: Path
    clusters: Sequence[str] = ()

    def entry(self) -> QueueEntry | None:
        """None once it has ended."""
        return next((entry for entry in slurm.queue(self.clusters) if entry.id == self.id), None)

    def describe(self) -> str:
        """Its state and the end of its output."""
        entry = self.entry()
        standing = _standing(entry) if entry else "has ended"
        progress = last_lines(self.output, _PROGRESS_LINES)
        return f"Batch job {self.id} {standing}. Its output is in {self.output}{progress}"


@dataclass(frozen=True)
class BatchJob:
    """Runs `harness COMMAND SYSTEM_FILE FLAGS --relay WORD` in the working directory."""

    command: str
    system_file: Path
    flags: Sequence[str]
    folder: Path
    """For the script and the job's own copy of the system file. The job is recognised by it."""
    site: Site
    shape: Shape
    reads: Sequence[Path] = ()
    """Folders that only the harness needs."""
    requeues: bool = False
    """Whether it stops before its time limit, and queues itself again to continue."""
    independent: bool = False
    """Whether it goes on when a node is lost."""

    @property
    def name(self) -> str:
        return "fractalbench" if self.command == "run" else f"fractalbench-{self.command}"

    @property
    def path(self) -> Path:
        stem = "campaign" if self.command == "run" else self.command
        return self.folder.absolute() / f"{stem}.sbatch"

    @property
    def _system_copy(self) -> Path:
        return self.path.with_name("system.yml")

    def script(self) -> str:
        site = self.site
        wider = replace(site, folders=(*site.folders, self.folder, *self.reads))
        arguments = [self.command, str(self._system_copy), *self.flags]
        header = batch_script.header(
            self.name, site.launcher.batch, self.shape, requeues=self.requeues, independent=self.independent
        )
        return header + batch_script.body(
            self.path.parent,
            wider.contained([*site.module("fractalbench.harness"), *arguments]),
            Srun(independent=self.independent).step_options(self.shape),
            [*site.srun_options(), *site.shim()],
            site.launcher.env,
            requeues=self.requeues,
        )

    def find(self) -> QueuedJob | None:
        """The job that is queued or running with this script, whoever gave it to sbatch."""
        if not self.path.exists() or not _can_reach_slurm():
            return None
        entries = slurm.queue(slurm.clusters(self.site.launcher.batch))
        return next((self._queued(one.id) for one in entries if _is_same_file(one.script, self.path)), None)

    def _queued(self, job: str) -> QueuedJob:
        clusters = slurm.clusters(self.site.launcher.batch)
        output = slurm.job_field(job, "StdOut", clusters) or f"slurm-{job}.out"
        return QueuedJob(job, Path(output).absolute(), self.path.parent, clusters)

    def _write(self) -> None:
        self.site.prepare()
        # A copy, so that an edit made while the job waits in the queue changes nothing.
        atomic.write_bytes(self._system_copy, self.system_file.read_bytes(), private=True)
        atomic.write_bytes(self.path, os.fsencode(self.script()), private=True)

    def _require_same(self, queued: QueuedJob) -> None:
        """Another command must not take that job's verdict for its own."""
        is_same_file = self._system_copy.read_bytes() == self.system_file.read_bytes()
        if not is_same_file or self.path.read_bytes() != os.fsencode(self.script()):
            raise InputError(
                f"batch job {queued.id} is another `harness {self.command}` of this system, with other flags "
                f"or settings. Wait for it, or end it with `scancel {queued.id}`."
            )

    def submit(self) -> QueuedJob | None:
        """Submits nothing if the job is there already. None if only the user can reach sbatch."""
        self.folder.mkdir(parents=True, exist_ok=True)
        line = shlex.join(["sbatch", str(self.path)])
        with lock.exclusive(self.folder / "submission.lock", str(self.path)):
            if queued := self.find():
                self._require_same(queued)
                console.say(f"{queued.describe()}\nNothing more was submitted.")
                return queued
            self._write()
            if not _can_reach_slurm():
                console.say(f"Wrote the batch script. Submit it once, outside the container, with\n{line}")
                return None
            try:
                answer = slurm.ask("sbatch", "--parsable", str(self.path), environment=_outside_any_job())
            except RunError as error:
                raise RunError(
                    f"{error}\nThe script is {self.path}. Correct the launcher section."
                ) from error
        # A site's submission filter may print before the answer, which is ID or ID;CLUSTER.
        queued = self._queued(answer.split()[-1].partition(";")[0])
        console.say(
            f"{line}\nSubmitted batch job {queued.id}, {self.name}. Its output goes to {queued.output}"
        )
        return queued


def _echo(output: Path, offset: int) -> int:
    """Prints the whole lines from `offset` on, and returns the offset after them."""
    with suppress(OSError), open(output, "rb") as file:
        file.seek(offset)
        for line in file:
            if line.endswith(b"\n"):
                console.say(line.decode(errors="replace").rstrip())
                offset += len(line)
    return offset


def _exit_status(job: QueuedJob) -> int:
    state = (slurm.job_field(job.id, "JobState", job.clusters) or "UNKNOWN").split()[0]
    # Listing the folder makes NFS forget that the file was missing.
    with suppress(OSError, ValueError):
        os.listdir(job.folder)
        return int((job.folder / f"exit-{job.id}").read_text())
    # The script was killed, never began, or is one of release 1.0. A job that never began has the code 0.
    if state == "COMPLETED":
        return 0
    console.say(f"Batch job {job.id} ended in the state {state}. Its output is in {job.output}")
    if state in _STOPPED_STATES:
        return EXIT_STATUS
    code = (slurm.job_field(job.id, "ExitCode", job.clusters) or "0").partition(":")[0]
    return int(code) or RunError.status


def wait(job: QueuedJob) -> int:
    """Shows the job's output until it ends, through any requeues, and returns its command's status."""
    began = time.monotonic()
    asked_at = said_at = -float(_REMINDER_S)
    offset = 0
    last_news = None
    with StopRequest() as stop:
        while not stop.requested:
            offset = _echo(job.output, offset)
            now = time.monotonic()
            if now - asked_at > min(_LONGEST_PAUSE_S, 1 + (now - began) / 10):
                asked_at = now
                try:
                    if (entry := job.entry()) is None:
                        _echo(job.output, offset)
                        return _exit_status(job)
                    news = f"Batch job {job.id} {_standing(entry)}." if entry.state == "PENDING" else None
                except RunError as error:
                    news = f"Waiting for Slurm to answer about batch job {job.id}: {error}"
                if news and (news != last_news or now - said_at > _REMINDER_S):
                    console.say(news)
                    said_at = now
                last_news = news
            time.sleep(0.5)
    console.say(f"No longer waiting. Batch job {job.id} goes on; `scancel {job.id}` ends it.")
    return EXIT_STATUS
