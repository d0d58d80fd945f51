"""Handing a campaign to Slurm."""

import os
import shlex
import shutil
import subprocess
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from fractalbench.harness.config.system import System
from fractalbench.harness.launch import commands, container, slurm
from fractalbench.harness.launch.site import Site
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import RunError


def is_needed(system: System) -> bool:
    """Whether the ranks cannot be started from here."""
    return system.launcher.kind == "slurm" and (container.is_inside() or "SLURM_JOB_ID" not in os.environ)


def _run_words(system: System, work: Path, arguments: Namespace) -> list[str]:
    options = {
        "--results": arguments.results.absolute(),
        # Each point of a study is a job of its own size.
        "--point": system.layout.ranks if system.study else None,
        "--min-fom": arguments.min_fom,
        "--baseline": arguments.baseline and arguments.baseline.absolute(),
        "--tolerance": None if arguments.tolerance is None else f"{arguments.tolerance}%",
    }
    return [
        "run",
        str(work / "system.yml"),
        *(f"{name}={value}" for name, value in options.items() if value is not None),
    ]


def write_script(system: System, site: Site, arguments: Namespace) -> Path:
    work = system.result(arguments.results).work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    # A copy, so that an edit made while the job waits in the queue changes nothing.
    atomic.write_bytes(work / "system.yml", arguments.system.read_bytes(), private=True)
    site.make_folders()
    run, baseline = _run_words(system, work, arguments), arguments.baseline
    # The check of a baseline reads its submitter's folder too.
    seen = (baseline.absolute(), *baseline.absolute().parents[2:3]) if baseline else ()
    harness = replace(site, folders=(*site.folders, *seen)).contained(
        [*site.module("fractalbench.harness"), *run]
    )
    shape = (system.nodes, system.ranks_per_node)
    (step,) = commands.commands(site.launcher, site.shim(), *shape, None)
    script = slurm.batch_script(system.launcher, shape, Path.cwd(), work, harness, step.words)
    atomic.write_bytes(work / "campaign.sbatch", os.fsencode(script), private=True)
    return work / "campaign.sbatch"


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
