"""Runs one job to its end, whatever its ranks do."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fractalbench.harness.launch.commands import Command, commands
from fractalbench.harness.launch.diagnosis import diagnose
from fractalbench.harness.launch.processes import Processes
from fractalbench.harness.launch.programs import find_mpiexec
from fractalbench.harness.launch.relay import Relay
from fractalbench.harness.launch.shim import Power, describe_exit, write_launch_file
from fractalbench.harness.launch.site import Site
from fractalbench.harness.terminal.console import Listener
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.runtime.errors import RunError
from fractalbench.reference.runtime.failures import Failure, read_failures
from fractalbench.reference.runtime.stop import StopRequest
from fractalbench.reference.runtime.watchdog import START_UP_FACTOR

_OWN_ACTIONS = ("stage", "probe", "predict")
_POLL_S = 0.1
# How long the other ranks get to report, once one has ended badly.
_SETTLE_S = 1.0
# When every rank is frozen no watchdog is left, so the harness keeps this many timeouts' watch itself.
_SILENCE_FACTOR = START_UP_FACTOR + 2
_TAIL_LINES = 12


@dataclass(frozen=True)
class Task:
    """A job, and how to run it."""

    title: str
    action: str
    job: Job
    console: Path
    program: Sequence[str] = ()
    """A vendor's command, in place of the reference."""
    env: Mapping[str, str] = field(default_factory=dict)
    power: Power | None = None

    def alone(self) -> "Task":
        return replace(self, job=self.job.alone())

    def prepare(self, site: Site) -> list[str]:
        """Writes the job's files, and returns the command of one rank."""
        self.job.work_dir.mkdir(parents=True, exist_ok=True)
        self.console.parent.mkdir(parents=True, exist_ok=True)
        self.job.write(path := self.job.work_dir / "job.json")
        module = "fractalbench.harness.jobs" if self.action in _OWN_ACTIONS else "fractalbench.reference"
        command = [*(self.program or site.module(module)), self.action, str(path)]
        site.make_folders()
        launch_file = write_launch_file(self.job, command, site.environment() | dict(self.env), self.power)
        return [*site.shim(), str(launch_file)]


class _Signs:
    """A job's signs of life."""

    def __init__(self, job: Job) -> None:
        self._job, self._offset = job, 0
        self._last = self._times()
        self._started = False
        self.silent_s = 0.0

    def events(self) -> Iterator[Mapping[str, Any]]:
        with suppress(FileNotFoundError), open(self._job.work.progress, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    with suppress(ValueError):
                        yield dict(json.loads(line))

    def _times(self) -> list[int]:
        # A log is a sign only for code that reports no progress: the reference's grows even when it is stuck.
        work, times = self._job.work, []
        for path in (work.progress, work.pulse) if work.progress.exists() else (self._job.log,):
            with suppress(OSError):
                times.append(path.stat().st_mtime_ns)
        return times

    def tick(self) -> None:
        """Silence counts from the first sign, since a launcher may wait in a queue for any time."""
        if (times := self._times()) != self._last:
            self._last, self._started, self.silent_s = times, True, 0.0
        elif self._started:
            self.silent_s += _POLL_S


def _tail(console: Path) -> str:
    with open(console, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4000))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    return "".join(f"\n  {line}" for line in lines[-_TAIL_LINES:])


def explain(task: Task, ending: str, more: Sequence[Failure] = ()) -> RunError:
    """Why a job left no outcome. `ending` is what is known if the ranks' reports single nobody out."""
    work = task.job.work
    hosts = json.loads(work.hosts.read_bytes()) if work.hosts.exists() else []
    cause = diagnose([*read_failures(work.failures), *more], task.job.ranks, hosts)
    # A rank that only exits has left its reason, if any, on the console.
    if cause is None or " exited with status " in cause:
        cause = f"{cause or ending}. Its output ends:{_tail(task.console)}"
    return RunError(f"{task.title}: {cause}\nThe job's output is in {task.console}")


def _failure(task: Task, started: Sequence[Command], statuses: list[int | None]) -> RunError:
    killed = [
        Failure(command.rank, "exited", describe_exit(status))
        for command, status in zip(started, statuses, strict=True)
        if command.rank is not None and status and status < 0
    ]
    if None in statuses and not any(statuses):
        who = "rank 0" if task.job.ranks == 1 else "every rank"
        return explain(task, f"{who} has been silent for {_SILENCE_FACTOR * task.job.stall_timeout:g} s")
    return explain(
        task, f"the job {describe_exit(next(filter(None, statuses), 0))} and left no outcome", killed
    )


def supervise(
    task: Task, started: Sequence[Command], listener: Listener, stop: StopRequest, relay: Relay | None = None
) -> Outcome:
    """No process of the job is left when this returns or raises."""
    job, signs, failing_s, training = task.job, _Signs(task.job), 0.0, False
    with relay or Processes(started, task.console) as processes:
        while True:
            statuses = processes.statuses()
            for event in signs.events():
                training |= str(event.get("stage")).startswith(("warming up", "epoch"))
                if not event.get("done"):
                    processes.remember_descendants()
                listener(event)
            signs.tick()
            if any(statuses) or any(job.work.failures.glob("*.exited.json")):
                failing_s += _POLL_S
            silent = signs.silent_s > _SILENCE_FACTOR * job.stall_timeout
            if None not in statuses or failing_s > _SETTLE_S or silent:
                if outcome := Outcome.read(job.work.outcome):
                    return outcome
                if not stop.requested:
                    # Before the survivors are killed, which would make them look like causes.
                    raise _failure(task, started, statuses)
                break
            if stop.requested:
                # A job that has not come near training has nothing to save.
                if not training:
                    break
                job.work.stop.touch()
            time.sleep(_POLL_S)
    return Outcome("stopped", "stopped")


def launch(task: Task, site: Site, listener: Listener, stop: StopRequest) -> Outcome:
    launcher = site.launcher
    if launcher.kind == "local" and task.action == "generate":
        task = task.alone()  # Without MPI, one process with threads does the work of a node.
    job, rank_command = task.job, task.prepare(site)
    started = commands(launcher, rank_command, job.nodes, job.ranks_per_node, find_mpiexec(launcher))
    relay = Relay(site.relay, job.work_dir, task.console) if site.relay else None
    return supervise(task, started, listener, stop, relay)
