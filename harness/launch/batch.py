"""Handing a command to Slurm."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fractalbench.harness.launch import commands, container, slurm
from fractalbench.harness.launch.commands import Launcher
from fractalbench.harness.launch.site import Site
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import RunError


def is_needed(launcher: Launcher) -> bool:
    """Whether the ranks cannot be started from here."""
    return launcher.kind == "slurm" and (container.is_inside() or "SLURM_JOB_ID" not in os.environ)


def write_script(
    script: Path, site: Site, shape: tuple[int, int], argv: Sequence[str], reads: Sequence[Path] = ()
) -> None:
    """A job that runs `harness ARGV --relay WORD` on `shape`, which is nodes and ranks on each.

    The work folders of its jobs lie beside the script. `reads` are folders that only the harness needs.
    """
    site.make_folders()
    wider = replace(site, folders=(*site.folders, *reads))
    harness = wider.contained([*site.module("fractalbench.harness"), *argv])
    (step,) = commands.commands(site.launcher, site.shim(), *shape, None)
    text = slurm.batch_script(site.launcher, shape, Path.cwd(), script.parent, harness, step.words)
    atomic.write_bytes(script, os.fsencode(text), private=True)


def submit(script: Path) -> None:
    line = shlex.join(["sbatch", str(script)])
    if container.is_inside() or not shutil.which("sbatch"):
        console.say(f"Wrote the batch script. Submit it outside the container with\n{line}")
        return
    answer = subprocess.run(
        ["sbatch", str(script)], capture_output=True, text=True, errors="replace", check=False
    )
    if answer.returncode:
        raise RunError(f"`{line}` failed: {answer.stderr.strip()}\nCorrect the launcher section.")
    console.say(
        f"{line}\n{answer.stdout.strip()}. The figure of merit will be at the end of the job's output."
    )
