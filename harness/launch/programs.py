"""Finding the programs and the image that a launch needs."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from fractalbench.harness.launch.container import IMAGE_PYTHON, Container, is_inside
from fractalbench.harness.launch.launch_file import other_release, own_release
from fractalbench.harness.launch.launchers import Hydra, Mpiexec, OpenMpi
from fractalbench.harness.launch.settings import LauncherSettings

_PROGRAMS = {
    "mpi": ("mpiexec", "Load an MPI module, install the mpich extra, or use kind: local."),
    "slurm": ("srun", "Run this on the cluster, or use another launcher.kind."),
    "flux": ("flux", "Run this on the cluster, or use another launcher.kind."),
}
_PRINT_RELEASE = "import importlib.metadata as metadata; print(metadata.version('fractalbench'))"


def find(settings: LauncherSettings, program: str) -> str | None:
    if "PATH" in settings.env:
        return shutil.which(program, path=settings.env["PATH"])
    path = os.environ.get("PATH", os.defpath)
    if program == "mpiexec":
        # That of the mpich extra comes first, so that it is found without activating the environment.
        path = f"{Path(sys.executable).parent}{os.pathsep}{path}"
    return shutil.which(program, path=path)


def find_mpiexec(settings: LauncherSettings) -> Mpiexec:
    program = find(settings, "mpiexec") or "mpiexec"
    version = b""
    with suppress(OSError, subprocess.TimeoutExpired):
        version = subprocess.run([program, "--version"], capture_output=True, timeout=30, check=False).stdout
    if b"open-mpi.org" in version or b"Open MPI" in version:
        return OpenMpi(settings.options, program=program)
    if b"HYDRA" in version:
        return Hydra(settings.options, program=program)
    return Mpiexec(settings.options, program=program)


@cache
def release_conflict(container: Container) -> str | None:
    """None also if the image cannot be started here. Its shims then compare, unless they are of 1.0."""
    if is_inside():
        return None
    bare = type(container)(container.image, options=container.options)
    argv = bare.argv([IMAGE_PYTHON, "-I", "-c", _PRINT_RELEASE], Path("/"), [])
    try:
        answer = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    release = answer.stdout.decode(errors="replace").strip().rpartition("\n")[2]
    return other_release(release, own_release()) if release and release != own_release() else None


def launcher_lacks(settings: LauncherSettings) -> Iterator[str]:
    if settings.kind == "slurm" and is_inside():
        return  # The script will run on the host, which cannot be seen from here.
    if settings.kind in _PROGRAMS:
        program, remedy = _PROGRAMS[settings.kind]
        if not find(settings, program):
            yield f"{program} is not on the PATH. {remedy}"
    for key, argv in (("command", settings.command), ("wrapper", settings.wrapper)):
        if argv and not find(settings, argv[0]):
            yield f"{argv[0]} is not a program that can be found. Correct launcher.{key}."


def container_lacks(settings: LauncherSettings, container: Container | None) -> Iterator[str]:
    if container is None or is_inside():
        return
    if not find(settings, container.runtime):
        yield f"{container.runtime} is not on the PATH. Load its module, or use another container.runtime."
    elif not container.has_image():
        yield f"the image {container.image} does not exist. Build it, or correct container.image."
    elif conflict := release_conflict(container):
        yield conflict
    for bind in container.binds if settings.kind == "local" else ():
        if not os.path.exists(bind.source):
            yield f"{bind.source} does not exist. Correct container.binds."
