"""What the harness can see of a running job: the files in its work folder."""

import json
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fractalbench.harness.launch.children import describe_exit
from fractalbench.harness.launch.diagnosis import Diagnosis, JobError, diagnose, last_lines
from fractalbench.harness.launch.task import Task
from fractalbench.reference.runtime.failures import Failure, read_failures
from fractalbench.reference.runtime.progress import is_stoppable
from fractalbench.reference.runtime.watchdog import START_UP_FACTOR

# How long the other ranks get to report, once one has ended badly.
_SETTLE_S = 1.0
# When every rank is frozen no watchdog is left, so the harness keeps this many timeouts' watch itself.
_SILENCE_FACTOR = START_UP_FACTOR + 2
_TAIL_LINES = 12
_FIRST_NOTICE_S = 30
_LONGEST_NOTICE_GAP_S = 600


class JobMonitor:
    """It counts the pauses between looks and reads no clock, so that a job survives being suspended."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.has_started = False
        self.is_stoppable = False
        """Whether the job has come far enough to save its work when it is asked to stop."""
        self._work = task.job.work
        self._offset = 0
        self._last_signs = self._signs()
        self._silent_s = 0.0
        self._failing_s = 0.0

    def events(self) -> Iterator[Mapping[str, Any]]:
        """The progress that the job has reported since the last call."""
        with suppress(FileNotFoundError), open(self._work.progress, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                try:
                    event = dict(json.loads(line))
                except (ValueError, TypeError):
                    continue
                self.is_stoppable |= is_stoppable(event)
                yield event

    def _signs(self) -> list[int]:
        # A log is a sign only for code that reports no progress: the reference's grows even when it is stuck.
        reports = self._work.progress.exists()
        times = []
        for path in (self._work.progress, self._work.pulse) if reports else (self.task.job.log,):
            with suppress(OSError):
                times.append(path.stat().st_mtime_ns)
        return times

    def look(self, pause_s: float, *, has_lost_process: bool = False) -> None:
        """Silence counts from the first sign of life, since a launcher may wait in a queue for any time."""
        if (signs := self._signs()) != self._last_signs:
            self._last_signs = signs
            self._silent_s = 0.0
            self.has_started = True
        elif self.has_started:
            self._silent_s += pause_s
        if has_lost_process or self._failing_s or any(self._work.failures.glob("*.exited.json")):
            self._failing_s += pause_s

    @property
    def _longest_silence_s(self) -> float:
        return _SILENCE_FACTOR * self.task.job.stall_timeout

    @property
    def has_failed(self) -> bool:
        return self._failing_s > _SETTLE_S or self._silent_s > self._longest_silence_s

    def error(self, status: int | None, lost: Mapping[int, int], output: Path | None = None) -> JobError:
        """Why the job left no outcome. Ask before the survivors are killed, who would then look like causes.

        `status` is the launcher's, None while it runs. `lost` has the statuses of shims that died, by rank.
        `output` is the launcher's, if that is not the job's own.
        """
        task = self.task
        hosts: Sequence[str] = json.loads(self._work.hosts.read_bytes()) if self._work.hosts.exists() else []
        killed = [
            Failure(rank, "exited", describe_exit(code), out_of_memory=code == -signal.SIGKILL)
            for rank, code in lost.items()
            if code < 0
        ]
        found = diagnose([*read_failures(self._work.failures), *killed], task.job.ranks, hosts)
        if found is None:
            found = Diagnosis(self._ending(status, hosts), needs_output=True)
        tail = last_lines(task.console, _TAIL_LINES) or last_lines(output or task.console, _TAIL_LINES)
        cause = f"{found.text}. Its output ends:{tail}" if found.needs_output and tail else found.text
        message = f"{task.title}: {cause}\nThe job's output is in {task.console}"
        return JobError(message, out_of_memory=found.out_of_memory)

    def _ending(self, status: int | None, hosts: Sequence[str]) -> str:
        where = f" on {hosts[0]}" if len(set(hosts)) == 1 else ""
        if status is not None:
            return f"the job{where} {describe_exit(status)} and left no outcome"
        who = "rank 0" if self.task.job.ranks == 1 else "every rank"
        return f"{who}{where} has been silent for {self._longest_silence_s:g} s"


class Patience:
    """Says when a wait is long enough to be mentioned: after half a minute, and ever more seldom."""

    def __init__(self) -> None:
        self.waited_s = 0.0
        self._due_s = float(_FIRST_NOTICE_S)

    def is_tried(self, pause_s: float) -> bool:
        self.waited_s += pause_s
        if self.waited_s < self._due_s:
            return False
        self._due_s += min(self._due_s, _LONGEST_NOTICE_GAP_S)
        return True


def start_notice(patience: Patience, output: Path) -> Mapping[str, Any]:
    """A progress event. A launcher that waits for resources says so in its output."""
    tail = last_lines(output, 2)
    said = f". The launcher's output ends:{tail}" if tail else ", which has printed nothing"
    return {"note": f"still waiting, after {patience.waited_s:.0f} s, for ranks from the launcher{said}"}
