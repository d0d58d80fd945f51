"""Where and how ranks start: a launcher, and perhaps a container. The two are independent."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fractalbench.harness.launch import container as containers
from fractalbench.harness.launch.commands import Launcher
from fractalbench.harness.launch.container import Container


@dataclass(frozen=True)
class Site:
    launcher: Launcher
    container: Container | None = None
    """To start ranks in; None also if the harness is inside it and starts them itself."""
    folders: tuple[Path, ...] = ()
    """That ranks use, beside the working directory."""
    relay: str | None = None
    """In a batch job, the word that marks requests to its script."""

    def module(self, name: str) -> list[str]:
        """The command that runs a module where the ranks run."""
        # -P keeps files in the working directory from standing in for modules.
        return [containers.IMAGE_PYTHON if self.container else sys.executable, "-P", "-m", name]

    def contained(self, words: Sequence[str]) -> list[str]:
        if self.container is None:
            return list(words)
        folders = [Path.cwd(), *(Path(os.path.abspath(folder)) for folder in self.folders)]
        return self.container.command(words, folders, (os.getuid(), os.getgid()))

    def make_folders(self) -> None:
        """A runtime binds only what exists. A folder on the nodes' own disks may be impossible here."""
        for folder in self.folders:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)

    def shim(self) -> list[str]:
        """The command of one rank, less the path of a job's launch file."""
        return [*self.launcher.wrapper, *self.contained(self.module("fractalbench.harness.launch.shim"))]

    def environment(self) -> dict[str, str]:
        return (containers.ENVIRONMENT if self.container else {}) | dict(self.launcher.env)
