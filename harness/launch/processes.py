"""A set of child processes that ends as a whole."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from fractalbench.harness.launch.children import follow_parent
from fractalbench.harness.launch.launchers import Command, without_rank
from fractalbench.harness.launch.relay import Relay

_GRACE_S = 3
# Two signals of one kind that arrive together count as one.
_BETWEEN_SIGNALS_S = 0.3


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Processes:
    def __init__(self, commands: Sequence[Command], console: Path) -> None:
        self.commands = commands
        self._console = console
        self._children: list[subprocess.Popen[bytes]] = []
        self._descendants: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        try:
            with open(self._console, "ab") as console:
                for command in self.commands:
                    inherited = dict(os.environ) if command.inherits else without_rank(os.environ)
                    child = subprocess.Popen(
                        command.argv,
                        env=inherited | dict(command.env),
                        close_fds=not command.inherits,
                        stdin=subprocess.DEVNULL,
                        stdout=console,
                        stderr=subprocess.STDOUT,
                        # Ctrl-C then reaches the harness alone, which decides how the job ends.
                        start_new_session=True,
                        preexec_fn=follow_parent(signal.SIGTERM if command.rank is None else signal.SIGHUP),
                    )
                    self._children.append(child)
        except BaseException:
            self.__exit__()
            raise
        return self

    def statuses(self) -> list[int | None]:
        return [child.poll() for child in self._children]

    def remember_descendants(self) -> None:
        """Launchers give ranks their own sessions, and an orphan can no longer be traced to this job."""
        for child in self._children:
            if child.poll() is None:
                with suppress(psutil.Error):
                    self._descendants.update(psutil.Process(child.pid).children(recursive=True))

    def __exit__(self, *_: object) -> None:
        self.remember_descendants()
        for command, child in zip(self.commands, self._children, strict=False):
            # A launcher or a container runtime gets a moment to end what it started.
            for count, number in enumerate(command.ending):
                if count and child.poll() is None:
                    time.sleep(_BETWEEN_SIGNALS_S)
                child.send_signal(number)
        deadline = time.monotonic() + _GRACE_S
        while None in self.statuses() and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in self._descendants:
            with suppress(psutil.Error):
                process.kill()
        for child in self._children:
            child.kill()
            child.wait()
        deadline = time.monotonic() + _GRACE_S
        while any(map(_is_running, self._descendants)) and time.monotonic() < deadline:
            time.sleep(0.02)


def overall_status(statuses: Sequence[int | None]) -> int | None:
    """The first bad status; otherwise None while any process runs."""
    return next(filter(None, statuses), None if None in statuses else 0)


def lost_ranks(processes: Processes | Relay, statuses: Sequence[int | None]) -> dict[int, int]:
    """The bad statuses of those processes that are single ranks, by rank."""
    ranks = [command.rank for command in processes.commands] if isinstance(processes, Processes) else [None]
    return {rank: status for rank, status in zip(ranks, statuses, strict=True) if rank is not None and status}
