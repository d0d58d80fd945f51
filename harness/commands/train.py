"""`harness train`: one unscored training, or a sweep."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fractalbench.harness.commands import flags
from fractalbench.harness.commands.setting_flags import add_settings, read_request
from fractalbench.harness.config.layers import Request
from fractalbench.harness.launch.joined import follow
from fractalbench.harness.launch.supervisor import Task
from fractalbench.harness.planning import estimates, plan
from fractalbench.harness.report.figures import draw_run_safely
from fractalbench.harness.results.log import read_log
from fractalbench.harness.results.run import read_run
from fractalbench.harness.runs import run_folder, unscored
from fractalbench.harness.runs.run_folder import RunPlan
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.text import counted
from fractalbench.reference.job import Outcome
from fractalbench.reference.layout import Layout
from fractalbench.reference.runtime import lock
from fractalbench.reference.runtime.errors import InputError
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.stop import EXIT_STATUS


def _ranks(arguments: Namespace, rank: Rank) -> int | None:
    if arguments.ranks is not None and not 1 <= arguments.ranks <= 1024 and rank.size == 1:
        raise InputError(f"--ranks {arguments.ranks} cannot be started on one node. Give 1 to 1024.")
    if rank.size > 1 and arguments.ranks not in (None, rank.size):
        raise InputError(f"--ranks is {arguments.ranks}, but the launcher started {rank.size}. Leave it out.")
    return rank.size if rank.size > 1 else arguments.ranks


def _plans(arguments: Namespace, request: Request, ranks: int | None) -> dict[str, RunPlan]:
    """By the name of each run's folder within the whole; a single run has the name ""."""
    folder: Path | None = arguments.run_dir
    stored = run_folder.stored_runs(folder) if folder else []
    if arguments.restart and not stored:
        raise InputError(
            f"{folder} holds no run to restart. Check the path."
            if folder
            else "--restart needs --run-dir. Name the folder of the run to continue."
        )
    names = run_folder.sweep_names(request.choices) if len(request.choices) > 1 else [""]
    choices = dict(zip(names, request.choices, strict=True))
    if stored:
        held = ["" if path == folder else path.name for path in stored]
        if names == [""]:
            choices = dict.fromkeys(held, request.choices[0])
        elif not set(held) <= set(names):
            raise InputError(
                f"{folder} holds another run or sweep. Leave out the lists, or use a new folder."
            )
    return {
        name: RunPlan.continued(folder / name, request.problem, choice, ranks)
        if folder and folder / name in stored
        else RunPlan.fresh(request.problem, choice, ranks)
        for name, choice in choices.items()
    }


def _say_plan(one: RunPlan, folder: Path) -> None:
    settings, layout = one.settings, Layout.of(one.settings, one.ranks)
    console.say(
        f"{folder}: {settings.edge}^3, {estimates.parameters(settings):,} parameters, "
        f"{counted(layout.replicas, 'replica')} x {list(layout.shards)} shards, "
        f"global batch {one.global_batch}"
    )


def _train(runner: unscored.Runner, one: RunPlan, folder: Path, ready: set[Path]) -> Outcome:
    _say_plan(one, folder)
    log = read_log(folder / "log.txt", folder)
    if stop := next(iter(log.all("run_stop")), None):
        message = f"nothing was run, as it had finished: {stop.metadata.get('reason')}"
        return Outcome("success" if stop.metadata.get("status") == "success" else "failed", message)
    data = one.places.data(one.settings)
    if data.manifest not in ready:
        outcome = runner.generate(one.settings, one.places, one.ranks)
        if outcome.status != "success":
            return outcome
        console.say(f"data: {outcome.message}")
        ready.add(data.manifest)
    job = runner.job(
        one.settings,
        one.places,
        folder,
        one.ranks,
        global_batch_size=one.global_batch,
        checkpoints=one.checkpoints(folder),
    )
    return runner.run(Task("train", "train", job, folder / "console.txt"))


def _row(folder: Path, outcome: Outcome) -> tuple[str, ...]:
    run = read_run(read_log(folder / "log.txt", folder))
    dice = "" if run.dice is None else f"{run.dice:.4f}"
    return str(folder), outcome.status, str(run.epochs), dice, f"{run.timeline.seconds:.3f}"


def _lead(runner: unscored.Runner, plans: dict[str, RunPlan], top: Path, rank: Rank) -> int:
    nodes = runner.leader.nodes if runner.leader else 1
    for name, one in plans.items():
        one.store(top / name)
        run_folder.write_restart_script(top / name, rank, nodes, one.ranks)
    if "" not in plans:
        run_folder.write_restart_script(top, rank, nodes, None)

    outcomes: dict[Path, Outcome] = {}
    ready: set[Path] = set()
    for name, one in plans.items():
        outcome = outcomes[top / name] = _train(runner, one, top / name, ready)
        console.say(f"train: {outcome.message}")
        draw_run_safely(top / name, one.settings.target_dice)
        if outcome.status == "stopped" or (runner.stop.requested and len(outcomes) < len(plans)):
            console.say(f"Stopped. Continue with {top / 'restart.sh'}")
            return EXIT_STATUS
    console.say()
    console.say_table(
        ("run", "status", "epochs", "Dice", "time (s)"), (_row(*item) for item in outcomes.items())
    )
    return 0 if all(outcome.status == "success" for outcome in outcomes.values()) else 1


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("--ranks", type=int, metavar="N", help="local ranks to start")
    command.add_argument(
        "--run-dir", type=flags.path, metavar="DIR", help="use this folder, and continue the run in it"
    )
    command.add_argument(
        "--restart", action="store_true", help="require that --run-dir holds a run to continue"
    )
    add_settings(command)


def main(arguments: Namespace) -> int:
    rank, request = unscored.own_rank(), read_request(arguments)
    if rank.index:
        follow(arguments.run_dir or unscored.first_places(request).base_run_dir, rank)
        return 0
    for note in request.notes:
        console.warn(note)
    places = unscored.first_places(request)
    with unscored.leading(arguments.run_dir or places.base_run_dir, rank) as runner:
        plans = _plans(arguments, request, _ranks(arguments, rank))
        for one in plans.values() if rank.size == 1 else ():
            plan.require_room(one.settings, one.places, one.ranks)
        top: Path = arguments.run_dir or run_folder.new_folder(places.base_run_dir, places.job_name)
        top.mkdir(parents=True, exist_ok=True)
        with lock.exclusive(top / ".lock", str(top)):
            return _lead(runner, plans, top, rank)
