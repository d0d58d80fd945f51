"""The one path that builds a job, launches it and reads its outcome."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fractalbench.harness.jobs.parameters import write_parameters
from fractalbench.harness.jobs.stage import TARGET_VARIABLE
from fractalbench.harness.launch.joined import Leader
from fractalbench.harness.launch.shim import Power
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.supervisor import Task, launch
from fractalbench.harness.planning import plan
from fractalbench.harness.runs.work import RunFiles, Work
from fractalbench.harness.terminal import console
from fractalbench.reference.job import Outcome
from fractalbench.reference.runtime.errors import InputError
from fractalbench.reference.runtime.stop import StopRequest

# These never read the staged copy, which need not exist when they run.
_READ_SHARED_DATA = ("generate", "stage", "predict")


class Runner:
    """Runs jobs at one site, one after another. Each gets a numbered work folder in `folder`."""

    def __init__(self, site: Site, folder: Path, stop: StopRequest, leader: Leader | None = None) -> None:
        self.site = site
        self.folder = folder.absolute()
        self.stop = stop
        self._leader = leader
        earlier = (path.name.partition("-")[0] for path in folder.glob("[0-9]*-*"))
        self._numbers = itertools.count(1 + max(map(int, filter(str.isdecimal, earlier)), default=0))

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
        work_dir = self.folder / f"{next(self._numbers):03d}-{action}"
        work_dir.mkdir(parents=True)
        if parameters is not None:
            write_parameters(work_dir, parameters)
        files = files or RunFiles.within(work_dir)
        dataset = work.shared_data if action in _READ_SHARED_DATA else work.training_data
        job = work.job(dataset, work_dir, files, self.site.launcher.stall_timeout)
        return Task(
            title,
            action,
            job,
            files.console,
            program=work.program if action == "train" else (),
            env={TARGET_VARIABLE: str(work.training_data)} if action == "stage" else {},
            power=power,
        )

    def run(self, task: Task, observer: console.Listener | None = None) -> Outcome:
        """Shows the job's progress, which `observer` hears too. Raises RunError if it leaves no outcome."""
        with console.following(task.title) as show:

            def listener(event: Mapping[str, Any]) -> None:
                if observer:
                    observer(event)
                show(event)

            if self._leader:
                return self._leader.run(task, listener, self.stop)
            return launch(task, self.site, listener, self.stop)

    def generate(self, work: Work) -> Outcome:
        """Makes the data set, or verifies the one that is there."""
        if lack := plan.lack_of_disk([plan.dataset_need(work.settings, work.places)]):
            raise InputError(lack)
        # Generation has no layout, so any number of ranks will do.
        return self.run(self.task("data", "generate", work.with_settings(dc_num_shards=(1, 1, 1))))

    def stage(self, work: Work) -> Outcome:
        return self.run(self.task("staging", "stage", work))

    def provide_data(self, work: Work) -> Outcome:
        """Generates the data, and stages it if the work asks for that."""
        outcome = self.generate(work)
        console.say(f"data: {outcome.message}")
        if outcome.status == "success" and work.stage_dir:
            outcome = self.stage(work)
            console.say(f"staging: {outcome.message}")
        return outcome
