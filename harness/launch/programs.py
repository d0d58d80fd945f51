"""Finding the programs and the image that a launch needs."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fractalbench.harness.launch import container as containers
from fractalbench.harness.launch.commands import Launcher, Mpiexec
from fractalbench.harness.launch.container import Container


def _find(launcher: Launcher, program: str) -> str | None:
    # This environment's own folder comes first, since mpi4py prefers the MPI library that is installed there.
    path = launcher.env.get("PATH", os.environ.get("PATH", os.defpath))
    own = f"{Path(sys.executable).parent}{os.pathsep}" if program == "mpiexec" else ""
    return shutil.which(program, path=own + path)


def launcher_lacks(launcher: Launcher) -> Iterator[str]:
    if launcher.kind == "slurm" and containers.is_inside():
        return  # The script will run on the host, which cannot be seen from here.
    if launcher.kind == "mpi" and not _find(launcher, "mpiexec"):
        yield "mpiexec is not on the PATH. Load an MPI module, install the mpich extra, or use kind: local."
    if launcher.kind == "slurm" and not _find(launcher, "srun"):
        yield "srun is not on the PATH. Run this on the cluster, or use another launcher.kind."
    for key, words in (("command", launcher.command), ("wrapper", launcher.wrapper)):
        if words and not _find(launcher, words[0]):
            yield f"{words[0]} is not a program that can be found. Correct launcher.{key}."


def container_lacks(launcher: Launcher, container: Container | None) -> Iterator[str]:
    if container is None or containers.is_inside():
        return
    if not (runtime := _find(launcher, container.runtime)):
        yield f"{container.runtime} is not on the PATH. Load its module, or use another container.runtime."
    if container.runtime == "apptainer":
        if not os.path.exists(container.image):
            yield f"the image {container.image} does not exist. Build it, or correct container.image."
    elif runtime and not containers.inspect(container):
        yield f"{container.runtime} has no image {container.image}. Build it, or correct container.image."
    for bind in container.binds if launcher.kind == "local" else ():
        if not os.path.exists(bind.source):
            yield f"{bind.source} does not exist. Correct container.binds."


def find_mpiexec(launcher: Launcher) -> Mpiexec | None:
    if launcher.kind != "mpi" or not (program := _find(launcher, "mpiexec")):
        return None
    version = b""
    with suppress(OSError, subprocess.TimeoutExpired):
        version = subprocess.run([program, "--version"], capture_output=True, timeout=30, check=False).stdout
    return Mpiexec(program, b"open-mpi.org" in version or b"Open MPI" in version)
