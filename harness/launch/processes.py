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

from fractalbench.harness.launch.commands import Command, without_rank
from fractalbench.harness.launch.shim import follow_parent

_GRACE_S = 3


def _ending(command: Command) -> signal.Signals:
    return signal.SIGTERM if command.rank is None else signal.SIGHUP


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Processes:
    def __init__(self, commands: Sequence[Command], console: Path) -> None:
        self._commands, self._console = commands, console
        self._children: list[subprocess.Popen[bytes]] = []
        self._descendants: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        try:
            with open(self._console, "ab") as console:
                for command in self._commands:
                    child = subprocess.Popen(
                        command.words,
                        env=(dict(os.environ) if command.inherits else without_rank(os.environ))
                        | dict(command.env),
                        close_fds=not command.inherits,
                        stdin=subprocess.DEVNULL,
                        stdout=console,
                        stderr=subprocess.STDOUT,
                        # Ctrl-C then reaches the harness alone, which decides how the job ends.
                        start_new_session=True,
                        preexec_fn=follow_parent(_ending(command)),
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
        for command, child in zip(self._commands, self._children, strict=False):
            # A launcher or a container runtime gets a moment to end what it started.
            child.send_signal(_ending(command))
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
