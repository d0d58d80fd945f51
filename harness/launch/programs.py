"""Finding the programs that a launcher needs."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from fractalbench.harness.launch.commands import Launcher, Mpiexec


def _find(launcher: Launcher, program: str) -> str | None:
    # This environment's own folder comes first, since mpi4py prefers the MPI library that is installed there.
    path = launcher.env.get("PATH", os.environ.get("PATH", os.defpath))
    own = f"{Path(sys.executable).parent}{os.pathsep}" if program == "mpiexec" else ""
    return shutil.which(program, path=own + path)


def missing_program(launcher: Launcher) -> str | None:
    """A message, if the launcher cannot start here."""
    if launcher.kind == "mpi" and not _find(launcher, "mpiexec"):
        return "mpiexec is not on the PATH. Load an MPI module, install the mpich extra, or use kind: local."
    if launcher.kind == "custom" and not _find(launcher, launcher.command[0]):
        return f"the launcher {launcher.command[0]} is not on the PATH. Correct launcher.command."
    return None


def find_mpiexec(launcher: Launcher) -> Mpiexec | None:
    if launcher.kind != "mpi" or not (program := _find(launcher, "mpiexec")):
        return None
    version = b""
    with suppress(OSError, subprocess.TimeoutExpired):
        version = subprocess.run([program, "--version"], capture_output=True, timeout=30, check=False).stdout
    return Mpiexec(program, b"open-mpi.org" in version or b"Open MPI" in version)
