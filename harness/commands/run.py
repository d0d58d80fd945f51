"""`harness run`: a campaign from its system file to its figure of merit, or one for each point of a study."""

import shlex
from argparse import SUPPRESS, ArgumentParser, Namespace
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from fractalbench import rules
from fractalbench.harness.campaign import closing
from fractalbench.harness.campaign.campaign import Campaign, set_aside
from fractalbench.harness.commands import flags
from fractalbench.harness.commands.gate_flags import add_gates, gate_argv, read_gates
from fractalbench.harness.commands.validate import validate
from fractalbench.harness.compliance.acceptance import Acceptance
from fractalbench.harness.compliance.checker import Verdict
from fractalbench.harness.config.system import System
from fractalbench.harness.launch import batch
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.supervisor import launch
from fractalbench.harness.planning.runnable import read_systems
from fractalbench.harness.report import tables
from fractalbench.harness.report.studies import find_studies
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import atomic, lock
from fractalbench.reference.runtime.errors import InputError
from fractalbench.reference.runtime.stop import EXIT_STATUS, StopRequest


def _drive(campaign: Campaign, site: Site, stop: StopRequest) -> bool:
    """Returns whether the campaign finished."""
    while not stop.requested:
        if (task := campaign.next_task()) is None:
            return True
        with console.following(task.title) as listener:
            outcome = launch(task, site, listener, stop)
        console.say(f"{task.title}: {outcome.message}")
        campaign.record(task, outcome)
        if outcome.status == "stopped":
            break
    return False


def _start_afresh(systems: list[System], arguments: Namespace) -> None:
    """All points at once, so that an interrupted study never continues into old ones."""
    for folder in (system.result(arguments.results) for system in systems):
        if folder.path.exists():
            with lock.exclusive(folder.lock, str(folder.path)):
                console.say(f"The earlier campaign is now in {set_aside(folder)}")


def _write_batch_script(system: System, site: Site, arguments: Namespace) -> Path:
    work = system.result(arguments.results).work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    # A copy, so that an edit made while the job waits in the queue changes nothing.
    atomic.write_bytes(work / "system.yml", arguments.system.read_bytes(), private=True)
    argv = ["run", str(work / "system.yml"), f"--results={arguments.results.absolute()}"]
    if system.study:
        # Each point of a study is a job of its own size.
        argv.append(f"--point={system.layout.ranks}")
    baseline = arguments.baseline
    # The check of a baseline reads its submitter's folder too.
    reads = (baseline.absolute(), *baseline.absolute().parents[2:3]) if baseline else ()
    shape = (system.nodes, system.ranks_per_node)
    batch.write_script(work / "campaign.sbatch", site, shape, [*argv, *gate_argv(arguments)], reads)
    return work / "campaign.sbatch"


def _campaign(
    system: System, arguments: Namespace, acceptance: Acceptance, stop: StopRequest
) -> Verdict | None:
    """None if it was stopped, or handed to Slurm."""
    folder, site = system.result(arguments.results), system.site(arguments.results, arguments.relay)
    folder.path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        held.enter_context(lock.exclusive(folder.lock, str(folder.path)))
        closing.require_own_description(system, folder)
        campaign, can_launch = Campaign(system, folder), site.relay or not batch.is_needed(system.launcher)
        console.say(f"\n{system.folder_name}" if system.study else "")
        if campaign.is_finished:
            ended = datetime.fromtimestamp(campaign.log(rules.RUNS - 1).all("run_stop")[0].time_ms / 1000)
            console.say(
                f"This campaign finished on {ended.astimezone():%Y-%m-%d at %H:%M:%S %Z}, and nothing "
                "was run. Use --new to measure afresh."
            )
        elif not can_launch:
            script = _write_batch_script(system, site, arguments)
            # The job may start at once, and needs the lock.
            held.close()
            batch.submit(script)
            return None
        elif not _drive(campaign, site, stop):
            console.say("Stopped. Run the same command, without --new, to continue.")
            stop.requested = True
            return None
        if can_launch and not folder.summary.exists():
            closing.draw_prediction(campaign, site, stop)
        return closing.close(campaign, acceptance)


def _chosen(arguments: Namespace, acceptance: Acceptance) -> list[System]:
    systems = read_systems(arguments.system)
    if mismatch := acceptance.mismatch(systems[0].problem.name, systems[0].division):
        raise InputError(f"{mismatch}. Name another result.")
    if chosen := [system for system in systems if arguments.point in (None, system.layout.ranks)]:
        return chosen
    raise InputError(f"{arguments.system} has no point of {arguments.point} ranks. Name one of its sizes.")


def add_arguments(command: ArgumentParser) -> None:
    flags.add_system(command)
    flags.add_results(command)
    command.add_argument("--dry-run", action="store_true", help="print the plan and stop")
    command.add_argument(
        "--new", action="store_true", help="move an earlier campaign aside and measure afresh"
    )
    command.add_argument("--point", type=int, metavar="RANKS", help="run only this point of a study")
    add_gates(command)
    command.add_argument("--relay", help=SUPPRESS)  # Given by the batch script.


def main(arguments: Namespace) -> int:
    acceptance = read_gates(arguments)
    systems = _chosen(arguments, acceptance)
    validate(systems, arguments.results, starting_here=True)
    if arguments.dry_run:
        return 0
    if arguments.new:
        _start_afresh(systems, arguments)

    verdicts = []
    with StopRequest(systems[0].result(arguments.results).work / "stop" if arguments.relay else None) as stop:
        for system in systems:
            if verdict := _campaign(system, arguments, acceptance, stop):
                verdicts.append(verdict)
            elif stop.requested:
                return EXIT_STATUS
    if len(verdicts) > 1:
        console.say()
        for study in find_studies(one.summary for one in verdicts if one.summary and one.summary["fom"]):
            console.say_titled_table(tables.study_title(study), tables.STUDY, tables.study_rows(study))
        console.say(f"For the plots: {shlex.join(['harness', 'report', str(arguments.results)])}")
    return 0 if all(verdict.passed for verdict in verdicts) else 1
