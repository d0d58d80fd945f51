"""Starts the clocks of a throughput measurement's instances together.

An instance that has warmed up and emptied its caches makes the file `ready` in its work folder, and waits
for `start` to appear there. Code that does not know this starts when it likes, and holds nobody back.
"""

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from fractalbench.reference.job import Job

# Well within the 30 minutes that the rules allow for initialisation, of which the wait is a part.
MAX_WAIT_S = 15 * 60


def _is_ready(job: Job) -> bool:
    with suppress(FileNotFoundError):
        # A listing, since NFS remembers for a while that a name was missing.
        return job.work.ready.name in os.listdir(job.work_dir) or b'"run_start"' in job.log.read_bytes()
    return False


class StartGate:
    """Instances are known by their numbers. One that is `patience_s` behind the first does not start."""

    def __init__(self, jobs: Sequence[Job], patience_s: float) -> None:
        self._jobs = jobs
        self._patience_s = min(patience_s, MAX_WAIT_S)
        self._deadline = math.inf
        self.awaited = set(range(len(jobs)))
        """Once the gate is open, those that came too late."""
        self.ready: set[int] = set()
        self.is_open = False

    def give_up_on(self, instance: int) -> None:
        if not self.is_open:
            self.awaited.discard(instance)

    def is_due(self) -> bool:
        """Looks at the instances, and says whether to open now."""
        if self.is_open:
            return False
        self.ready |= {instance for instance in self.awaited if _is_ready(self._jobs[instance])}
        self.awaited -= self.ready
        if not self.ready:
            return False
        self._deadline = min(self._deadline, time.monotonic() + self._patience_s)
        return not self.awaited or time.monotonic() >= self._deadline

    def open(self) -> None:
        self.is_open = True
        for instance in sorted(self.ready):
            self._jobs[instance].work.start.touch()
        for instance in self.awaited:
            self._jobs[instance].work.stop.touch()
