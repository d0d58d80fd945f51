"""Ends a rank that makes no progress, and says what it was doing.

When one rank stalls, all soon do. Each then reports whether it was waiting for others, and a rank that is
frozen or cut off reports nothing, so the reports single out the cause. A healthy training run pays a counter
increment for this, and no traffic.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from fractalbench.reference.runtime.errors import BenchmarkError, PeerError, describe, is_out_of_memory
from fractalbench.reference.runtime.failures import Failure, State
from fractalbench.reference.runtime.work_folder import WorkFolder

# Imports, the rendezvous and compilation take longer than any step.
START_UP_FACTOR = 3
# How often in one timeout the watchdog looks.
_TICKS = 8


class Watchdog:
    def __init__(self, work: WorkFolder, rank: int, timeout: float) -> None:
        self._work = work
        self._rank = rank
        self._timeout = timeout
        self._patience = _TICKS * START_UP_FACTOR
        self._beats = 0
        self._steps = 0
        self._waits = 0
        self._pulsed_at = time.monotonic()
        self._lost: BaseException | None = None
        self._closed = threading.Event()
        self._may_wait_anywhere = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def beat(self) -> None:
        self._beats += 1

    def step(self) -> None:
        """A beat that all ranks make equally often, so that the one behind can be told."""
        self._steps += 1
        self.beat()

    def pulse(self) -> None:
        """A beat that also keeps waiting ranks patient."""
        self.beat()
        if time.monotonic() - self._pulsed_at > self._timeout / _TICKS:
            self._pulsed_at = time.monotonic()
            self._work.pulse.touch()

    def start_up_is_over(self) -> None:
        self.beat()
        self._patience = _TICKS

    def allow_for_start_up(self) -> None:
        """Before a wait for ranks that may still be starting."""
        self._patience = _TICKS * START_UP_FACTOR

    def expect_hidden_waits(self) -> None:
        """An accelerator's collectives return at once and block some later call, so any stall may be one."""
        self._may_wait_anywhere = True

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for other ranks."""
        self.beat()
        self._waits += 1
        try:
            yield
        except RuntimeError as error:
            self._lost = error
            raise
        finally:
            self._waits -= 1
            self.beat()

    def report_error(self, error: Exception) -> None:
        lost = isinstance(error, PeerError) or error is self._lost
        self._report("lost" if lost else "raised", describe(error), is_out_of_memory(error))

    def _report(self, state: State, message: str, out_of_memory: bool = False) -> None:
        failure = Failure(self._rank, state, message, self._steps, out_of_memory=out_of_memory)
        failure.write(self._work.failures)

    def _last_pulse(self) -> int:
        with suppress(OSError):
            return self._work.pulse.stat().st_mtime_ns
        return 0

    def _watch(self) -> None:
        # Counting ticks, not reading a clock, lets a job survive being suspended by its scheduler.
        beats = self._beats
        pulse = 0
        idle = 0
        while idle < self._patience:
            if self._closed.wait(self._timeout / _TICKS):
                return
            idle += 1
            if beats != self._beats:
                beats = self._beats
                idle = 0
            elif self._waits and (latest := self._last_pulse()) != pulse:
                pulse = latest
                idle = 0

        message = f"made no progress for {idle * self._timeout / _TICKS:g} s"
        self._report("waiting" if self._waits or self._may_wait_anywhere else "stuck", message)
        print(f"rank {self._rank} {message}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(file=2)
        # The first exit makes the launcher kill the rest, so leave them time to report.
        time.sleep(self._timeout / 2)
        os._exit(BenchmarkError.status)
