"""`harness doctor`: a short health check through the real launcher and container."""

import dataclasses
import shutil
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fractalbench.harness.commands import flags
from fractalbench.harness.config.faults import refusal
from fractalbench.harness.doctor.verdicts import Measured, Verdict, cpu_list, judge
from fractalbench.harness.launch import batch
from fractalbench.harness.launch.supervisor import Task
from fractalbench.harness.planning import plan
from fractalbench.harness.planning.runnable import read_systems
from fractalbench.harness.runs import unscored
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime.errors import InputError, RunError
from fractalbench.reference.runtime.stop import EXIT_STATUS, StopRequest

_LISTED_RANKS = 32
_STALL_TIMEOUT_S = 60


def _list_ranks(ranks: Measured) -> None:
    slowest = sorted(range(len(ranks)), key=lambda number: -ranks[number]["step_s"])[:_LISTED_RANKS]
    rows = (
        (str(n), rank["host"], rank["device"], cpu_list(rank["affinity"]), f"{1000 * rank['step_s']:.1f}")
        for n in sorted(slowest)
        for rank in [ranks[n]]
    )
    console.say_table(("rank", "host", "device", "CPUs", "step (ms)"), rows)
    console.say(f"(the {len(slowest)} slowest of {len(ranks)})\n" if len(slowest) < len(ranks) else "")


def add_arguments(command: ArgumentParser) -> None:
    flags.add_system(command)


def main(arguments: Namespace) -> int:
    system = read_systems(arguments.system)[-1]
    if faults := list(plan.missing_software(system)):
        raise refusal(faults)
    if batch.is_needed(system.launcher):
        raise InputError(
            "the doctor needs srun and an allocation. Run it on the host, as in "
            f"`salloc --exclusive --nodes {system.nodes} harness doctor {arguments.system}`."
        )
    system.places.dataset_dir.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".doctor-", dir=system.places.dataset_dir))
    site = system.site()
    patience = min(site.launcher.stall_timeout, _STALL_TIMEOUT_S)
    site = dataclasses.replace(site, launcher=dataclasses.replace(site.launcher, stall_timeout=patience))
    with StopRequest() as stop:
        runner = unscored.Runner(site, stop)
        shape = (system.layout.ranks, system.nodes)
        job = runner.job(system.settings, system.places, scratch, *shape, dataset=system.training_data)
        try:
            outcome = runner.run(Task("doctor", "probe", job, scratch / "console.txt"))
        except RunError as error:
            verdicts = [Verdict("ranks", str(error), "Mend that, and ask the doctor again.")]
        else:
            shutil.rmtree(scratch, ignore_errors=True)
            if outcome.status == "stopped":
                return EXIT_STATUS
            _list_ranks(outcome.measured["ranks"])
            verdicts = judge(system, outcome.measured["ranks"])

    for verdict in verdicts:
        console.say(f"{'FAULT' if verdict.remedy else 'ok':<6}{verdict.topic:<12}{verdict.text}")
        if verdict.remedy:
            console.say(f"{'':<18}{verdict.remedy}")
    return 1 if any(verdict.remedy for verdict in verdicts) else 0
