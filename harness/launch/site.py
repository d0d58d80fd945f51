"""Where and how ranks start: a launcher, and perhaps a container. The two are independent."""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fractalbench.harness.launch import container as containers
from fractalbench.harness.launch import programs, slurm
from fractalbench.harness.launch.binds import binds_for, linked_folders
from fractalbench.harness.launch.container import Container
from fractalbench.harness.launch.launchers import Flux, Launcher, Local, Shape, Srun, Template
from fractalbench.harness.launch.processes import Processes
from fractalbench.harness.launch.relay import Relay
from fractalbench.harness.launch.settings import LauncherSettings
from fractalbench.reference.runtime.errors import InputError


@dataclass(frozen=True)
class Site:
    launcher: LauncherSettings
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

    def contained(self, argv: Sequence[str]) -> list[str]:
        if self.container is None:
            return list(argv)
        links = [link for folder in self.folders for link in linked_folders(folder)]
        return self.container.argv(argv, Path.cwd(), binds_for([Path.cwd(), *self.folders, *links]))

    def _make_folders(self) -> None:
        """A runtime binds only what exists. A folder on the nodes' own disks may be impossible here."""
        for folder in self.folders:
            with suppress(OSError):
                os.makedirs(os.path.realpath(folder), exist_ok=True)

    def prepare(self) -> None:
        """Before any job is launched or queued."""
        if self.container and (conflict := programs.release_conflict(self.container)):
            raise InputError(conflict)
        self._make_folders()

    def shim(self) -> list[str]:
        """The command of one rank, less the path of a job's launch file."""
        return [*self.launcher.wrapper, *self.contained(self.module("fractalbench.harness.launch.shim"))]

    def environment(self) -> dict[str, str]:
        return (containers.ENVIRONMENT if self.container else {}) | dict(self.launcher.env)

    def srun_options(self) -> tuple[str, ...]:
        """Those that are known before there is an allocation."""
        for_image = slurm.image_mpi(self.launcher) if self.container else []
        return (*for_image, *self.launcher.options)

    def _launcher(self, shape: Shape, independent: bool) -> Launcher:
        settings = self.launcher
        if settings.kind == "mpi":
            return replace(programs.find_mpiexec(settings), independent=independent)
        if settings.kind == "slurm":
            resources = [
                *slurm.step_cpus(settings, shape, os.environ),
                *slurm.step_gpus(settings, os.environ),
            ]
            return Srun((*resources, *self.srun_options()), independent)
        if settings.kind == "flux":
            return Flux(settings.options, independent)
        if settings.kind == "custom":
            return Template(independent=independent, template=settings.command)
        return Local()

    def processes(
        self, shape: Shape, launch_file: Path, output: Path, *, independent: bool = False
    ) -> Processes | Relay:
        """What starts the ranks of a launch file when it is entered."""
        if self.relay:
            step = Srun(independent=independent).step_options(shape)
            cpus = slurm.step_cpus(self.launcher, shape, os.environ)
            return Relay(self.relay, [*step, *cpus], launch_file.parent, output)
        commands = self._launcher(shape, independent).commands(shape, [*self.shim(), str(launch_file)])
        return Processes([replace(one, env={**self.launcher.env, **one.env}) for one in commands], output)

    def launch_line(self, shape: Shape, *, independent: bool = False) -> str:
        """For a person to read. The local launcher runs it once for each rank."""
        return shlex.join(self._launcher(shape, independent).argv(shape, [*self.shim(), "JOB/launch.json"]))
