"""Choosing a trial's layouts, and running a job for each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from fractalbench.harness.config.faults import refusal
from fractalbench.harness.config.system import System
from fractalbench.harness.launch.diagnosis import JobError
from fractalbench.harness.planning import plan
from fractalbench.harness.planning.layouts import LayoutRequest
from fractalbench.harness.planning.runnable import read_systems
from fractalbench.harness.results.log import read_log
from fractalbench.harness.results.run import read_run
from fractalbench.harness.runs.runner import Runner
from fractalbench.harness.runs.work import Work
from fractalbench.harness.terminal import console
from fractalbench.harness.trial.record import LayoutTrial
from fractalbench.harness.trial.timing import Timing, Training
from fractalbench.reference.job import Outcome
from fractalbench.reference.runtime.errors import InputError, RunError

_ONE_RANK_STEPS = 10


class StoppedError(Exception):
    """A signal ended the trial. It has nothing to continue from."""


@dataclass(frozen=True)
class TrialRequest:
    system_file: Path
    steps: int | None = None
    layouts: int | None = None
    one_rank: bool = False
    input: Literal["dense", "sparse"] | None = None
    point: int | None = None
    """The ranks of one size of a study."""
    max_epoch_time_s: float | None = None


def chosen_system(request: TrialRequest) -> System:
    """Of a study, the largest size unless another is named."""
    systems = read_systems(request.system_file, any_layout=request.layouts is not None)
    systems = [system for system in systems if request.point in (None, system.ranks)]
    if not systems:
        raise InputError(
            f"{request.system_file} has no point of {request.point} ranks. Name one of its sizes."
        )
    system = systems[-1]
    if system.implementation and (request.one_rank or request.steps):
        flag = "--one-rank" if request.one_rank else "--steps"
        raise InputError(
            f"{flag} is only for the reference, since other code trains a whole epoch. Leave it out."
        )
    if system.instances:
        console.warn("this times one instance, which has its nodes and the file system to itself")
    settings = replace(system.settings, input=request.input or system.settings.input)
    return replace(system, settings=settings)


def systems_to_try(chosen: System, request: TrialRequest) -> list[System]:
    """One for each layout. Of a throughput measurement, each is one instance."""
    system = chosen.instance(0)
    if request.layouts is None:
        return [system]
    candidates = LayoutRequest.of(system).best(request.layouts, with_swapped_axes=True)
    if len(candidates) < request.layouts:
        console.warn(f"only {len(candidates)} layout(s) fit this system")
    return [replace(system, settings=candidate.settings) for candidate in candidates]


def on_this_machine(system: System) -> System:
    """What it takes to start one of the system's ranks here, in its container if it has one."""
    return replace(
        system,
        description={**system.description, "nodes": 1, "ranks_per_node": 1},
        settings=replace(system.settings, dc_num_shards=(1, 1, 1)),
        launcher=replace(system.launcher, kind="local", command=(), options=(), wrapper=()),
        stage_dir=None,
    )


def require_ready(systems: Sequence[System], one_rank: bool) -> None:
    """Refuses what would fail, before any work. Of several layouts, one that fits is enough."""
    if one_rank:
        faults = [list(plan.lacks_for_one_rank(system, on_this_machine(system))) for system in systems]
    else:
        # A trial reads no meter and writes no result.
        unmetered = (replace(system, power_command=()) for system in systems)
        faults = [plan.make_plan(system, Path.cwd(), starting_here=True).faults for system in unmetered]
    if all(faults):
        raise refusal(faults[0])


def _finished(outcome: Outcome) -> Outcome:
    if outcome.status == "stopped":
        raise StoppedError
    return outcome


def _time_reference(runner: Runner, system: System, request: TrialRequest, title: str) -> Timing:
    parameters: dict[str, object] = {"steps": request.steps}
    work = Work.of(system)
    if request.one_rank:
        work = Work.of(on_this_machine(system))
        parameters = {
            "steps": request.steps or _ONE_RANK_STEPS,
            "replicas": system.layout.replicas,
            "shards": system.layout.shards,
            "ranks_per_node": system.ranks_per_node,
        }
    outcome = _finished(runner.run(runner.task(title, "trial", work, parameters=parameters)))
    if outcome.status == "failed":
        raise RunError(f"{title}: {outcome.message}")
    return Timing.of_job(Training(system.settings, system.layout), outcome.measured)


def _time_implementation(runner: Runner, system: System, title: str) -> Timing:
    """Other code knows only the `train` job. Missing the target in one epoch is no failure here."""
    work = Work.of(system).with_settings(epochs=1, checkpoint_interval=-1)
    task = runner.task(title, "train", work)
    outcome = _finished(runner.run(task))
    run = read_run(read_log(task.job.log, task.job.log.parent))
    timing = Timing.of_log(Training(system.settings, system.layout), run)
    if timing is None:
        raise RunError(f"{title}: {task.job.log} holds no whole epoch: {outcome.message}")
    return timing


def _try_layout(runner: Runner, system: System, request: TrialRequest) -> LayoutTrial:
    """Each layout has a job of its own, so one that fails takes no other with it."""
    title = f"shards {list(system.layout.shards)}" if request.layouts else "trial"
    try:
        # What a node stages depends on the layout.
        if system.stage_dir and not request.one_rank:
            _finished(runner.stage(Work.of(system)))
        if system.implementation:
            return LayoutTrial(system, _time_implementation(runner, system, title))
        return LayoutTrial(system, _time_reference(runner, system, request, title))
    except RunError as error:
        if request.layouts is None:
            raise
        out_of_memory = isinstance(error, JobError) and error.out_of_memory
        return LayoutTrial(system, failure=str(error), out_of_memory=out_of_memory)


def try_layouts(runner: Runner, systems: Sequence[System], request: TrialRequest) -> list[LayoutTrial]:
    if not request.one_rank:
        console.say(f"data: {_finished(runner.generate(Work.of(systems[0]))).message}")
    tried = []
    for system in systems:
        if runner.stop.requested:
            raise StoppedError
        tried.append(_try_layout(runner, system, request))
    return tried
