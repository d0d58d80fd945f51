"""Runs one job to its end, whatever its ranks do."""

import time
from collections.abc import Callable

from fractalbench.harness.launch.monitor import JobMonitor, Patience, start_notice
from fractalbench.harness.launch.processes import Processes, lost_ranks, overall_status
from fractalbench.harness.launch.relay import Relay
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.task import Task
from fractalbench.harness.terminal.console import Listener
from fractalbench.reference.job import Outcome
from fractalbench.reference.runtime.stop import StopRequest

STOPPED = Outcome("stopped", "stopped")
_POLL_S = 0.1
_WATCH_S = 1.0


def _follow(
    task: Task,
    processes: Processes | Relay,
    listener: Listener,
    stop: StopRequest,
    watch: Callable[[], object],
) -> Outcome:
    monitor = JobMonitor(task)
    patience = Patience()
    watched_at = time.monotonic()
    with processes:
        while True:
            statuses = processes.statuses()
            for event in monitor.events():
                if not event.get("done"):
                    processes.remember_descendants()
                listener(event)
            monitor.look(_POLL_S, has_lost_process=any(statuses))
            if None not in statuses or monitor.has_failed:
                if outcome := Outcome.read(task.job.work.outcome):
                    return outcome
                if stop.requested:
                    return STOPPED
                raise monitor.error(overall_status(statuses), lost_ranks(processes, statuses))
            if stop.requested:
                if not monitor.is_stoppable:
                    return STOPPED
                task.job.work.stop.touch()
            if not monitor.has_started and patience.is_tried(_POLL_S):
                listener(start_notice(patience, task.console))
            if time.monotonic() - watched_at > _WATCH_S:
                watched_at = time.monotonic()
                watch()
            time.sleep(_POLL_S)


def supervise(
    task: Task,
    processes: Processes | Relay,
    listener: Listener,
    stop: StopRequest,
    watch: Callable[[], object] | None = None,
) -> Outcome:
    """Starts the processes. None of them is left when this returns, or raises JobError.

    `watch` is called about once a second, and once more at the end.
    """
    watch = watch or (lambda: None)
    try:
        return _follow(task, processes, listener, stop, watch)
    finally:
        watch()


def launch(
    task: Task, site: Site, listener: Listener, stop: StopRequest, watch: Callable[[], object] | None = None
) -> Outcome:
    if site.launcher.kind == "local" and task.action == "generate":
        task = task.alone()  # One process with threads does the work of a node.
    site.prepare()
    task.prepare(site)
    return supervise(task, site.processes(task.shape, task.launch_file, task.console), listener, stop, watch)
