"""The one path that builds a job, launches it and reads its outcome."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fractalbench.harness.jobs.parameters import write_parameters
from fractalbench.harness.jobs.stage import TARGET_VARIABLE
from fractalbench.harness.launch.instances import Observer, OutcomeOrError, launch_together
from fractalbench.harness.launch.joined import Leader
from fractalbench.harness.launch.launchers import Shape
from fractalbench.harness.launch.meter import Power
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.supervisor import launch
from fractalbench.harness.launch.task import Task
from fractalbench.harness.planning import plan
from fractalbench.harness.results.log import whole_records
from fractalbench.harness.runs.work import RunFiles, Work
from fractalbench.harness.terminal import console
from fractalbench.reference.job import Outcome
from fractalbench.reference.runtime.errors import InputError, RunError
from fractalbench.reference.runtime.ranks import ACCELERATOR_REQUIRED
from fractalbench.reference.runtime.stop import StopRequest

# These never read the staged copy, which need not exist when they run.
_READ_SHARED_DATA = ("generate", "stage", "predict")
_UNSHARDED = (1, 1, 1)


def refuse_training_on_cpus(task: Task) -> None:
    """The reference refuses by itself. Of a vendor's code, only its log tells which device it chose."""
    if not task.program or ACCELERATOR_REQUIRED not in task.env:
        return
    with suppress(FileNotFoundError), open(task.job.log, "rb") as log:
        devices = (record.value for record in whole_records(log) if record.key == "device")
        if next(devices, None) == "cpu":
            raise RunError(
                f"{task.title}: the system declares accelerators, but the implementation chose the CPU. "
                "Check the driver and its libraries, or set device: cpu."
            )


class Runner:
    """Runs jobs at one site, one after another. Each gets a numbered work folder in `folder`."""

    def __init__(self, site: Site, folder: Path, stop: StopRequest, leader: Leader | None = None) -> None:
        self.site = site
        self.folder = folder.absolute()
        self.stop = stop
        self._leader = leader
        earlier = (path.name.partition("-")[0] for path in folder.glob("[0-9]*-*"))
        self._numbers = itertools.count(1 + max(map(int, filter(str.isdecimal, earlier)), default=0))

    def _new_work_dir(self, name: str) -> Path:
        path = self.folder / f"{next(self._numbers):03d}-{name}"
        path.mkdir(parents=True)
        return path

    def _task(self, title: str, action: str, work: Work, work_dir: Path, files: RunFiles) -> Task:
        dataset = work.shared_data if action in _READ_SHARED_DATA else work.training_data
        job = work.job(dataset, work_dir, files, self.site.launcher.stall_timeout)
        env = {ACCELERATOR_REQUIRED: "1"} if work.needs_accelerator else {}
        if action == "stage":
            env[TARGET_VARIABLE] = str(work.training_data)
        program = work.program if action == "train" else ()
        return Task(title, action, job, files.console, program=program, env=env)

    def task(
        self,
        title: str,
        action: str,
        work: Work,
        *,
        files: RunFiles | None = None,
        parameters: Mapping[str, Any] | None = None,
        power: Power | None = None,
    ) -> Task:
        """Without `files`, what the job writes stays in its work folder.

        A job of the harness's own reads `parameters` back with `read_parameters`.
        """
        work_dir = self._new_work_dir(action)
        if parameters is not None:
            write_parameters(work_dir, parameters)
        task = self._task(title, action, work, work_dir, files or RunFiles.within(work_dir))
        return replace(task, power=power)

    def run(self, task: Task, watch: Callable[[], None] | None = None) -> Outcome:
        """Shows its progress, and calls `watch` every second. Raises RunError if it leaves no outcome."""

        def look() -> None:
            if watch:
                watch()
            refuse_training_on_cpus(task)

        with console.following(task.title) as listener:
            if self._leader:
                return self._leader.run(task, listener, self.stop, look)
            return launch(task, self.site, listener, self.stop, look)

    def instance_tasks(self, works: Sequence[Work], files: Sequence[RunFiles]) -> list[Task]:
        """Trainings for `run_together`."""
        folder = self._new_work_dir("instances")
        return [
            self._task(f"instance {number}", "train", work, folder / str(number), files[number])
            for number, work in enumerate(works)
        ]

    def run_together(
        self,
        tasks: Sequence[Task],
        shape: Shape,
        observer: Observer,
        watch: Callable[[], None],
    ) -> list[OutcomeOrError]:
        """In one launch of `shape`. `observer` gets each event with the number of its task."""
        folder = tasks[0].job.work_dir.parent
        return launch_together(tasks, folder, self.site, shape, observer, self.stop, watch)

    def generate(self, work: Work) -> Outcome:
        """Makes the data set, or verifies the one that is there."""
        if lack := plan.lack_of_disk([plan.dataset_need(work.settings, work.places)]):
            raise InputError(lack)
        # Generation has no layout, so any number of ranks will do.
        return self.run(self.task("data", "generate", work.with_settings(dc_num_shards=_UNSHARDED)))

    def stage(self, work: Work) -> Outcome:
        """A node gets the blocks that its ranks read, or whole files if a vendor's code reads them."""
        layout = work.with_settings(dc_num_shards=_UNSHARDED) if work.program else work
        return self.run(self.task("staging", "stage", layout))

    def provide_data(self, work: Work) -> Outcome:
        """Generates the data, and stages it if the work asks for that."""
        outcome = self.generate(work)
        console.say(f"data: {outcome.message}")
        if outcome.status == "success" and work.stage_dir:
            outcome = self.stage(work)
            console.say(f"staging: {outcome.message}")
        return outcome

    def predict(self, work: Work, weights: Path, parameters: Mapping[str, Any] | None = None) -> Outcome:
        """See jobs/predict.py for the parameters."""
        task = self.task("picture", "predict", work.with_settings(torch_compile=False), parameters=parameters)
        return self.run(replace(task, job=replace(task.job, weights=weights.absolute())))
