"""Runs independent jobs side by side in one launch, where one that fails costs only itself."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fractalbench.harness.launch.launch_file import SharedLaunchFile
from fractalbench.harness.launch.launchers import Shape
from fractalbench.harness.launch.monitor import JobMonitor, Patience, start_notice
from fractalbench.harness.launch.processes import Processes, lost_ranks
from fractalbench.harness.launch.relay import Relay
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.supervisor import STOPPED
from fractalbench.harness.launch.task import Task
from fractalbench.reference.job import Outcome
from fractalbench.reference.runtime.errors import RunError
from fractalbench.reference.runtime.stop import StopRequest

Observer = Callable[[int, Mapping[str, Any]], None]
OutcomeOrError = Outcome | RunError
_SHORTEST_PAUSE_S = 0.1
# The harness shares the file system with the trainings that it times.
_LOOKS_A_SECOND = 200
# For the last instance to exit after its outcome. What is left of a failed one may never do so.
_EXIT_GRACE_S = 30
_EXIT_GRACE_AFTER_FAILURE_S = 3


def _prepare(tasks: Sequence[Task], launch_file: Path, site: Site, shape: Shape) -> None:
    site.prepare()
    launch_file.parent.mkdir(parents=True, exist_ok=True)
    shared = SharedLaunchFile(shape, shape.ranks // len(tasks))
    for instance, task in enumerate(tasks):
        assert task.job.ranks * len(tasks) == shape.ranks
        task.prepare(site)
        task.console.touch()
        shared.launch_of(launch_file, instance).symlink_to(task.launch_file.absolute())
    shared.write(launch_file)


def _ending(
    monitor: JobMonitor, status: int | None, lost: Mapping[int, int], stop: StopRequest, output: Path
) -> OutcomeOrError | None:
    """None while the instance goes on."""
    work = monitor.task.job.work
    try:
        if outcome := Outcome.read(work.outcome):
            return outcome
    except RunError as error:
        return error
    if status is not None or monitor.has_failed:
        return STOPPED if stop.requested else monitor.error(status, lost, output)
    if stop.requested:
        work.stop.touch()
        return None if monitor.is_stoppable else STOPPED
    return None


def _let_exit(processes: Processes | Relay, grace_s: float) -> None:
    deadline = time.monotonic() + grace_s
    while None in processes.statuses() and time.monotonic() < deadline:
        time.sleep(_SHORTEST_PAUSE_S)


def launch_together(
    tasks: Sequence[Task],
    folder: Path,
    site: Site,
    shape: Shape,
    observer: Observer,
    stop: StopRequest,
    watch: Callable[[], object] | None = None,
) -> list[OutcomeOrError]:
    """Task N gets the Nth equal run of the ranks. `folder` is for the files of the launch itself.

    The observer hears each task's progress, and then `{"ended": True}`. `watch` is called after each look
    at all of them. No process is left at the end.
    """
    launch_file = folder.absolute() / "launch.json"
    output = folder.absolute() / "launcher.txt"
    _prepare(tasks, launch_file, site, shape)
    running = {instance: JobMonitor(task) for instance, task in enumerate(tasks)}
    endings: dict[int, OutcomeOrError] = {}
    ranks = tasks[0].job.ranks
    pause_s = max(_SHORTEST_PAUSE_S, len(tasks) / _LOOKS_A_SECOND)
    patience = Patience()
    has_started = False
    with site.processes(shape, launch_file, output, independent=True) as processes:
        while running:
            time.sleep(pause_s)
            statuses = processes.statuses()
            status = None if None in statuses else next(filter(None, statuses), 0)
            all_lost = lost_ranks(processes, statuses)
            for instance, monitor in list(running.items()):
                lost = {rank % ranks: code for rank, code in all_lost.items() if rank // ranks == instance}
                # Once the launch has begun, an instance that never shows itself is silent, not queued.
                monitor.has_started |= has_started
                monitor.look(pause_s, has_lost_process=bool(lost))
                if monitor.has_started and not has_started:
                    has_started = True
                    processes.remember_descendants()
                ending = _ending(monitor, status, lost, stop, output)
                for event in monitor.events():
                    observer(instance, event)
                if ending is not None:
                    endings[instance] = ending
                    del running[instance]
                    observer(instance, {"ended": True})
            if running and not has_started and patience.is_tried(pause_s):
                observer(min(running), start_notice(patience, output))
            if watch:
                watch()
        reported = [isinstance(ending, Outcome) and ending is not STOPPED for ending in endings.values()]
        if any(reported):
            _let_exit(processes, _EXIT_GRACE_S if all(reported) else _EXIT_GRACE_AFTER_FAILURE_S)
    return [endings[instance] for instance in range(len(tasks))]
