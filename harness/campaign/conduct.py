"""From the systems of a file to their verdicts, here or through Slurm's queue."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime

from fractalbench.harness.campaign import closing
from fractalbench.harness.campaign.campaign import Campaign
from fractalbench.harness.campaign.closing_throughput import close_throughput
from fractalbench.harness.campaign.measurement import Measurement, set_aside
from fractalbench.harness.campaign.request import RunRequest
from fractalbench.harness.campaign.throughput import ThroughputMeasurement
from fractalbench.harness.compliance.checker import Verdict
from fractalbench.harness.config.system import System
from fractalbench.harness.launch import batch
from fractalbench.harness.runs.on_system import must_submit, show_launch
from fractalbench.harness.runs.runner import Runner
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import lock
from fractalbench.reference.runtime.errors import InputError, describe
from fractalbench.reference.runtime.stop import EXIT_STATUS, StopRequest


def show_launches(systems: Sequence[System], request: RunRequest) -> None:
    """For --dry-run. Writes nothing."""
    for system in systems:
        show_launch(request.batch_job(system), is_submitted=must_submit(system, request.relay))


@contextmanager
def _opened(system: System, request: RunRequest) -> Iterator[Measurement]:
    folder = system.result(request.results)
    folder.path.parent.mkdir(parents=True, exist_ok=True)
    with lock.exclusive(folder.lock, str(folder.path)):
        closing.require_own_description(system, folder)
        yield ThroughputMeasurement(system, folder) if system.instances else Campaign(system, folder)


def _queued_job(system: System, request: RunRequest) -> batch.QueuedJob | None:
    """The batch job that an earlier command left for this result."""
    if request.relay or system.launcher.kind != "slurm":
        return None
    return request.batch_job(system).find()


def _start_afresh(systems: Sequence[System], request: RunRequest) -> RunRequest:
    """All points at once, so that an interrupted study never continues into old ones.

    In the request that comes back, a baseline that was set aside is at its new place.
    """
    for system in systems:
        if job := _queued_job(system, request):
            raise InputError(
                f"batch job {job.id} is still to write {system.result(request.results).path}. "
                f"Leave out --new, or end it first with `scancel {job.id}`."
            )
    for system in systems:
        folder = system.result(request.results)
        if folder.path.exists():
            with lock.exclusive(folder.lock, str(folder.path)):
                is_baseline = (
                    request.baseline is not None and request.baseline.resolve() == folder.path.resolve()
                )
                earlier = set_aside(folder)
            console.say(f"The earlier campaign is now in {earlier}")
            if is_baseline:
                request = replace(request, baseline=earlier)
    return request


def _say_finished(measurement: Measurement) -> None:
    runs = range(len(measurement.system.seeds))
    stops_ms = [record.time_ms for run in runs for record in measurement.log(run).all("run_stop")]
    when = ""
    if stops_ms:
        when = f" on {datetime.fromtimestamp(max(stops_ms) / 1000).astimezone():%Y-%m-%d at %H:%M:%S %Z}"
    console.say(f"This campaign finished{when}, and nothing was run. Use --new to measure afresh.")


def _draw_prediction(campaign: Campaign, runner: Runner) -> None:
    """No picture is worth a result, so any failure is only a warning."""
    if campaign.folder.summary.exists():
        return  # It was closed before.
    try:
        if measured := campaign.predict(runner):
            closing.save_prediction(measured, campaign.folder)
    except Exception as error:
        console.warn(f"the prediction was not drawn: {describe(error)}")


class _Conductor:
    """Takes each system as far as it can go from here, and collects what came of it."""

    def __init__(self, request: RunRequest) -> None:
        self._request = request
        self._verdicts: list[Verdict] = []
        self._statuses: list[int] = []
        self._queued: list[tuple[System, batch.QueuedJob | None]] = []
        self._joined: set[str] = set()
        """The jobs that an earlier command submitted, perhaps with other gates."""

    def _close(self, measurement: Measurement) -> int:
        """Returns the exit status by this command's gates."""
        measurement.publish_inputs()
        arguments = (measurement.system, measurement.folder, self._request.acceptance)
        if isinstance(measurement, Campaign):
            self._verdicts.append(closing.close_result(*arguments))
            passed = self._verdicts[-1].passed
        else:
            passed = close_throughput(*arguments)
        return 0 if passed else 1

    def advance(self, system: System, stop: StopRequest) -> bool:
        """False if it was stopped."""
        request = self._request
        console.say(f"\n{system.folder_name}" if system.study else "")
        if job := _queued_job(system, request):
            console.say(f"{job.describe()}\nNothing more was submitted.")
            if (job.folder / "system.yml").read_bytes() != request.system_file.read_bytes():
                console.warn(f"that job keeps to {request.system_file} as it was when it was submitted")
            self._queued.append((system, job))
            self._joined.add(job.id)
            return True
        can_launch = not must_submit(system, request.relay)
        with _opened(system, request) as measurement:
            runner = Runner(system.site(request.results, request.relay), measurement.folder.work, stop)
            if measurement.is_finished:
                _say_finished(measurement)
            elif can_launch:
                measurement.perform(runner)
            if measurement.is_finished:
                if can_launch and isinstance(measurement, Campaign):
                    _draw_prediction(measurement, runner)
                self._statuses.append(self._close(measurement))
                return True
        if can_launch:
            console.say("Stopped. Run the same command, without --new, to continue.")
            return False
        # Only now, since the job may start at once and needs the lock.
        self._queued.append((system, request.batch_job(system).submit()))
        return True

    def _wait(self, system: System, job: batch.QueuedJob) -> int:
        status = batch.wait(job)
        # A job judges its own point by its own gates. A study's table and other gates need the verdict here.
        gates_may_differ = job.id in self._joined and (self._request.acceptance.is_given or status == 1)
        if (system.study or gates_may_differ) and status in (0, 1):
            with _opened(system, self._request) as measurement:
                if measurement.is_finished:
                    return self._close(measurement)
        return status

    def _follow_queue(self) -> None:
        for system, job in self._queued:
            if job is None:
                raise InputError(
                    "--wait cannot follow a job from inside the container, and nothing has been judged. "
                    "Submit the script, and give this command again when the job has ended."
                )
            status = self._wait(system, job)
            self._statuses.append(status)
            if status == EXIT_STATUS and job.entry():
                return  # The user stopped waiting.

    def conclude(self) -> int:
        if self._queued and self._request.waits:
            self._follow_queue()
        elif self._queued:
            # Where the user must submit it, the sbatch line stays the last, for scripts to pick up.
            if any(job for _, job in self._queued):
                console.say("The figure of merit will be at the end of the job's output.")
            if self._request.acceptance.is_given:
                console.warn(
                    "nothing has been judged yet, so this exit status is no verdict. "
                    "Add --wait, or give the same command again when the job has ended."
                )
        if len(self._verdicts) > 1:
            closing.close_study(self._verdicts, self._request.results)
        return max(self._statuses, default=0)


def conduct(systems: Sequence[System], request: RunRequest) -> int:
    """Returns the exit status."""
    if request.is_new:
        request = _start_afresh(systems, request)
    conductor = _Conductor(request)
    # A batch script asks for a stop through a file, since Slurm would turn a signal into a kill.
    stop_file = systems[0].result(request.results).work / "stop" if request.relay else None
    with StopRequest(stop_file) as stop:
        for system in systems:
            if not conductor.advance(system, stop):
                return EXIT_STATUS
    return conductor.conclude()
