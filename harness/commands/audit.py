"""`harness audit`: re-derives a result's claims with the reference, on the reviewer's own machine.

From the submission it takes numbers and weights only: never a command, a path or a setting of the machine.
"""

import hashlib
import math
import shutil
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fractalbench import rules
from fractalbench.harness.commands import flags
from fractalbench.harness.compliance import audit
from fractalbench.harness.compliance.checker import check_result
from fractalbench.harness.compliance.formats import finding_text
from fractalbench.harness.config import settings as config
from fractalbench.harness.config.system import System
from fractalbench.harness.launch import batch
from fractalbench.harness.launch.supervisor import Task
from fractalbench.harness.planning import estimates, plan
from fractalbench.harness.planning.runnable import parse_systems, read_systems
from fractalbench.harness.results import files
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.results.folder import ResultFolder
from fractalbench.harness.results.log import read_log
from fractalbench.harness.results.run import Run, read_run
from fractalbench.harness.runs import unscored
from fractalbench.harness.terminal import console
from fractalbench.reference.job import Outcome
from fractalbench.reference.layout import layout_conflicts
from fractalbench.reference.runtime.errors import BenchmarkError, InputError
from fractalbench.reference.runtime.stop import StopRequest

# Findings under which a log's numbers can still be compared with the reference's.
_HARMLESS = ("TIME", "SUB", "CODE", "SCORE-3", "SCORE-4", "SCORE-5", "SCORE-6", "LOG-4")


class NotAuditedError(BenchmarkError):
    status = 1


def _own_system(run: Run, reviewer: System) -> System:
    """The reviewer's machine, set to compute the logged run."""
    values, replicas = run.values, reviewer.layout.replicas
    method = {
        key: values[key] for key in rules.schema("settings")["properties"] if config.group(key) == "method"
    }
    machine = {key: value for key, value in vars(reviewer.settings).items() if config.group(key) == "machine"}
    given = machine | method | {
        "input": "sparse",
        "local_batch_size": math.ceil(values["global_batch_size"] / replicas),
        "precision": "fp32" if machine["precision"] == "auto" else machine["precision"],
        "warmup_batches": 0,
        "checkpoint_interval": -1,
        # A rerun that needs more than this has failed already.
        "epochs": 2 * run.epochs + 2,
    }  # fmt: skip
    settings = config.resolve(run.problem, given, reviewer.layout.ranks)
    for conflict in (*settings.conflicts(), *layout_conflicts(settings, reviewer.layout.ranks)):
        raise NotAuditedError(conflict.message)
    return replace(reviewer, problem=run.problem, settings=settings, implementation=None, stage_dir=None)


def _weights_findings(run: Run, path: Path, root: Path, limit: int) -> Iterator[Finding]:
    try:
        with files.open_within(path, root, limit) as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != run.values["weights_digest"]:
                yield Finding(
                    "AUDIT-1", path, 0, f"these are not the weights whose digest {run.path.name} states"
                )
    except files.UnreadableError as error:
        yield Finding("AUDIT-1", path, 0, str(error))


class _Auditor:
    def __init__(self, folder: ResultFolder, reviewer: System, scratch: Path, stop: StopRequest) -> None:
        self._folder, self._reviewer, self._scratch = folder, reviewer, scratch
        self._runner = unscored.Runner(reviewer.site(folder.path), stop)

    def _perform(self, title: str, action: str, run: Run, **changes: Path) -> tuple[Outcome, Path]:
        system, place = _own_system(run, self._reviewer), self._scratch / title.replace(" ", "-")
        job = self._runner.job(
            system.settings,
            system.places,
            place,
            system.layout.ranks,
            system.nodes,
            global_batch_size=run.values["global_batch_size"],
            **changes,
        )
        return self._unless_stopped(
            self._runner.run(Task(title, action, job, place / "console.txt"))
        ), job.log

    @staticmethod
    def _unless_stopped(outcome: Outcome) -> Outcome:
        if outcome.status == "stopped":
            raise KeyboardInterrupt
        return outcome

    def generate(self, run: Run) -> None:
        system = _own_system(run, self._reviewer)
        if faults := plan.make_plan(system, self._scratch, starting_here=True).faults:
            raise NotAuditedError(f"{faults[0].message} A larger machine can be named with --system.")
        outcome = self._runner.generate(system.settings, system.places, system.layout.ranks, system.nodes)
        console.say(f"data: {self._unless_stopped(outcome).message}")

    def evaluate(self, run: Run) -> Iterator[Finding]:
        number, settings = run.values["run"], _own_system(run, self._reviewer).settings
        path = self._folder.weights(number)
        limit = 8 * estimates.parameters(settings) + (1 << 20)
        if faults := list(_weights_findings(run, path, self._folder.path, limit)):
            yield from faults
            return
        outcome, _ = self._perform(f"run {number}", "evaluate", run, weights=path.absolute())
        if outcome.status != "success":
            yield Finding("AUDIT-1", path, 0, outcome.message.removeprefix(f"{path.absolute()} "))
            return
        console.say(f"run {number}: Dice {outcome.measured['dice']:.6f}, logged {run.dice}")
        yield from audit.dice_findings(run, outcome.measured["dice"], settings.precision)
        yield from audit.replay_findings(run, outcome.measured, settings.precision)

    def rerun(self, run: Run) -> Iterator[Finding]:
        _, log = self._perform("rerun", "train", run)
        yield from audit.rerun_findings(run, read_run(read_log(log, log.parent)))


def _audit(arguments: Namespace, reviewer: System | None) -> list[Finding]:
    folder, verdict = ResultFolder(arguments.result), check_result(arguments.result)
    faults = [finding for finding in verdict.findings if finding.is_fault]
    for finding in faults:
        console.say(finding_text(finding))
    if verdict.summary is None or not all(finding.rule.startswith(_HARMLESS) for finding in faults):
        raise NotAuditedError("this is not a result whose logs pass `harness check`.")
    successes = [run for run in verdict.runs if run.succeeded]
    if missing := [path for run in successes if not (path := folder.weights(run.values["run"])).exists()]:
        raise NotAuditedError(f"{missing[0]} is missing. Ask the submitter for the weights.")

    reviewer = (
        reviewer
        or parse_systems(
            f"{{submitter: reviewer, problem: {verdict.summary['problem']}, system: {{name: here}}}}",
            "this machine",
        )[0]
    )
    if batch.is_needed(reviewer.launcher):
        raise InputError(
            "an audit under Slurm needs an allocation. Run it on the host, within salloc or sbatch."
        )
    reviewer.places.dataset_dir.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".audit-", dir=reviewer.places.dataset_dir))
    with StopRequest() as stop:
        auditor = _Auditor(folder, reviewer, scratch, stop)
        auditor.generate(verdict.runs[0])
        found = [finding for run in successes for finding in auditor.evaluate(run)]
        if arguments.rerun is not None:
            found += auditor.rerun(verdict.runs[arguments.rerun])
    shutil.rmtree(scratch, ignore_errors=True)
    for finding in found:
        console.say(finding_text(finding))
    return faults + found


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("result", type=flags.path, metavar="RESULT_DIR")
    command.add_argument(
        "--rerun", type=int, choices=range(rules.RUNS), metavar="RUN", help="also retrain this run"
    )
    command.add_argument(
        "--system", type=flags.path, metavar="FILE", help="your own system file, for its ranks and shards"
    )


def main(arguments: Namespace) -> int:
    if not arguments.result.is_dir():
        raise InputError(f"{arguments.result} is not a folder. Name the folder that holds the five logs.")
    if not any(arguments.result.glob("*result_*.*")):
        raise InputError(
            f"{arguments.result} holds no log. An audit takes one result: SUBMITTER/results/SYSTEM/PROBLEM."
        )
    try:
        findings = _audit(arguments, read_systems(arguments.system)[-1] if arguments.system else None)
    except NotAuditedError as error:
        console.say(f"NOT AUDITED {arguments.result}: {error}")
        return error.status
    console.say(f"{'FAIL' if findings else 'PASS'} {arguments.result}")
    return 1 if findings else 0
