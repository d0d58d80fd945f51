"""What a campaign and a throughput measurement share: a result folder, its state, and the data."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from fractalbench.harness.campaign import choices, inputs
from fractalbench.harness.campaign.state import CampaignState
from fractalbench.harness.config.system import System
from fractalbench.harness.jobs.storage_fitness import storage_warnings
from fractalbench.harness.results.description import without_refuted
from fractalbench.harness.results.folder import ResultFolder
from fractalbench.harness.results.log import Log, read_log
from fractalbench.harness.results.run import read_run
from fractalbench.harness.runs.runner import Runner
from fractalbench.harness.runs.work import RunFiles, Work
from fractalbench.harness.terminal import console
from fractalbench.reference.manifest import DataFolder


def set_aside(folder: ResultFolder) -> Path:
    """Moves a campaign out of the way, whole."""
    target = folder.earlier(f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(2)}")
    target.parent.mkdir(parents=True, exist_ok=True)
    return folder.path.rename(target)


def _warn_of_compression(data: DataFolder) -> None:
    """A file server that compresses shows it only in its files, so the plan could not yet say so."""
    foreseen = storage_warnings(data.path)
    for warning in storage_warnings(data.path, data):
        if warning not in foreseen:
            console.warn(warning)


class Measurement(ABC):
    """Making one refuses, before any work, a folder that cannot be continued. The caller holds its lock."""

    def __init__(self, system: System, folder: ResultFolder) -> None:
        self.system = system
        self.folder = folder
        self._state = CampaignState.load(folder)
        self._review()
        chosen = choices.read_choices(system)
        if self._state.has_begun:
            choices.require_same(self._state.choices, chosen, system, folder, self.is_finished)
        self._state.choices = chosen

    @abstractmethod
    def _review(self) -> None:
        """Holds the logs against the state."""

    @property
    @abstractmethod
    def is_finished(self) -> bool: ...

    @abstractmethod
    def perform(self, runner: Runner) -> None:
        """Runs what is left. If it is unfinished afterwards, it was stopped and can be continued."""

    def publish_inputs(self) -> None:
        """Once there are runs, the description loses any claim that they refute."""
        system = self.system
        runs = (read_run(self.log(run)) for run in range(len(system.seeds))) if self.is_finished else ()
        if run := next((run for run in runs if run.is_complete), None):
            system = replace(system, description=without_refuted(system.description, run.stated))
        inputs.publish_inputs(system, self.folder, self._state)

    def log(self, run: int) -> Log:
        return read_log(self.folder.log(run), self.folder.path)

    def _work(self, system: System, run: int, previous_digest: str | None = None) -> Work:
        """Of one training, on `system`: the whole machine, or an instance's part of it."""
        header = inputs.log_header(self.system, self._state, run, previous_digest)
        work = replace(Work.of(system), log_header=header)
        return work.with_settings(training_seed=self.system.seeds[run])

    def _files(self, run: int) -> RunFiles:
        checkpoints = self.folder.work / self.system.places.checkpoint_dir / f"{self._state.id}-{run}"
        return RunFiles.of_result(self.folder, run, checkpoints)

    def _provide_data(self, runner: Runner) -> bool:
        """False if it was stopped. The files are hashed once a campaign, and again only if they change."""
        work = Work.of(self.system)
        data = work.places.data(work.settings)
        stamp = data.stamp()
        if stamp is None or stamp != self._state.stamp:
            outcome = runner.generate(work)
            console.say(f"data: {outcome.message}")
            if outcome.status == "stopped":
                return False
            self._state.stamp = outcome.measured.get("stamp")
            self._state.save(self.folder)
            if not work.stage_dir:
                _warn_of_compression(data)
        # Before every launch, since the next may land on other nodes.
        if work.stage_dir and not runner.stop.requested:
            outcome = runner.stage(work)
            console.say(f"staging: {outcome.message}")
            if outcome.status == "stopped":
                return False
        return not runner.stop.requested
