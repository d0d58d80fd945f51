"""Runs one job to its end, whatever its ranks do."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fractalbench.harness.launch.commands import Command, Launcher, commands
from fractalbench.harness.launch.diagnosis import diagnose
from fractalbench.harness.launch.processes import Processes
from fractalbench.harness.launch.programs import find_mpiexec
from fractalbench.harness.launch.shim import describe_exit, shim_command
from fractalbench.reference.errors import RunError
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.parallel.failures import Failure, read_failures
from fractalbench.reference.parallel.watchdog import START_UP_FACTOR
from fractalbench.reference.stop import StopRequest

Listener = Callable[[Mapping[str, Any]], None]

_POLL_S = 0.1
# How long the other ranks get to report, once one has ended badly.
_SETTLE_S = 1.0
# When every rank is frozen no watchdog is left, so the harness keeps this many timeouts' watch itself.
_SILENCE_FACTOR = START_UP_FACTOR + 2
_TAIL_LINES = 12


class _Signs:
    """A job's signs of life."""

    def __init__(self, job: Job) -> None:
        self._job, self._offset = job, 0
        self._last: list[int] = []
        self.silent_s = 0.0

    def events(self) -> Iterator[Mapping[str, Any]]:
        with suppress(FileNotFoundError), open(self._job.work.progress, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    with suppress(ValueError):
                        yield json.loads(line)

    def tick(self) -> None:
        """Silence counts from the first sign, since a launcher may wait in a queue for any time."""
        signs = []
        for path in (self._job.work.progress, self._job.work.pulse, self._job.log):
            with suppress(OSError):
                signs.append(path.stat().st_mtime_ns)
        started = self._job.work.progress.exists()
        self.silent_s = self.silent_s + _POLL_S if started and signs == self._last else 0.0
        self._last = signs


def _tail(console: Path) -> str:
    with open(console, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4000))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    return "".join(f"\n  {line}" for line in lines[-_TAIL_LINES:])


def _explain(job: Job, started: list[Command], statuses: list[int | None], console: Path) -> str:
    failures = read_failures(job.work.failures)
    for command, status in zip(started, statuses, strict=True):
        if command.rank is not None and status and status < 0:
            failures.append(Failure(command.rank, "exited", describe_exit(status)))
    hosts = json.loads(job.work.hosts.read_bytes()) if job.work.hosts.exists() else []
    if cause := diagnose(failures, job.ranks, hosts):
        return cause
    if not any(statuses) and None in statuses:
        who = "rank 0" if job.ranks == 1 else "every rank"
        return f"{who} has been silent for {_SILENCE_FACTOR * job.stall_timeout:g} s."
    ending = describe_exit(next((status for status in statuses if status), 0))
    return f"the launcher {ending} and the job left no outcome. Its output ends:{_tail(console)}"


def run_job(
    action: str, job: Job, launcher: Launcher, console: Path, listener: Listener, stop: StopRequest
) -> Outcome | None:
    """None if a signal stopped the job. No process of it is left when this returns or raises."""
    job.work_dir.mkdir(parents=True, exist_ok=True)
    console.parent.mkdir(parents=True, exist_ok=True)
    job.write(job.work_dir / "job.json")
    workload = [sys.executable, "-P", "-m", "fractalbench.reference", action, str(job.work_dir / "job.json")]
    rank_command = shim_command(job, workload, launcher.env)
    started = commands(launcher, rank_command, job.nodes, job.ranks_per_node, find_mpiexec(launcher))

    signs, failing_s, cause = _Signs(job), 0.0, ""
    with Processes(started, console) as processes:
        while not stop.requested:
            statuses = processes.statuses()
            for event in signs.events():
                if not event.get("done"):
                    processes.remember_descendants()
                listener(event)
            signs.tick()
            if any(statuses) or any(job.work.failures.glob("*.exited.json")):
                failing_s += _POLL_S
            silent = signs.silent_s > _SILENCE_FACTOR * job.stall_timeout
            if None not in statuses or failing_s > _SETTLE_S or silent:
                # Before the survivors are killed, which would make them look like causes.
                cause = "" if job.work.outcome.exists() else _explain(job, started, statuses, console)
                break
            time.sleep(_POLL_S)
    outcome = Outcome.read(job.work.outcome)
    if outcome is None and not stop.requested:
        raise RunError(f"{cause}\nThe job's output is in {console}")
    return outcome
