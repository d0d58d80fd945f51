"""A campaign as a state machine on disk: `next_task` says what to run, and `record` takes its outcome.

Whether a run is finished is read from its log, so the state file cannot disagree with the result.
"""

import dataclasses
import json
import os
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from fractalbench import rules
from fractalbench.harness.config.faults import Fault, refusal
from fractalbench.harness.config.system import System
from fractalbench.harness.jobs.stage import TARGET_VARIABLE
from fractalbench.harness.launch import container
from fractalbench.harness.launch.shim import Power
from fractalbench.harness.launch.supervisor import Task
from fractalbench.harness.results import files
from fractalbench.harness.results.folder import ResultFolder
from fractalbench.harness.results.log import Log, read_log
from fractalbench.harness.results.run import read_run
from fractalbench.harness.terminal.text import quoted
from fractalbench.reference import provenance
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import InputError, RunError

FORMAT_VERSION = 1


@dataclass
class _State:
    id: str
    choices: dict[str, Any]
    """All that must not change between the runs, by key."""
    jobs: int = 0
    stamp: str | None = None
    """Of the data set's files, when this campaign last hashed them."""
    clock_starts: dict[str, float] = field(default_factory=dict)
    """The `run_start` of each run that has one, so that no attempt can vanish."""
    format_version: int = FORMAT_VERSION


def _flattened(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= (
            _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
    return flat


def _choices(system: System) -> dict[str, Any]:
    """The description of the machine is left out, so that it can be corrected after the runs."""
    published, launcher = system.published(), asdict(system.launcher)
    # How long to wait and where to queue do not change what is measured.
    del launcher["stall_timeout"], launcher["batch"]
    published |= {"container": container.identity(system.container) or {}, "stage_dir": str(system.stage_dir)}
    published["system"] = {key: system.description[key] for key in ("nodes", "ranks_per_node", "status")}
    published["run"] |= {key: str(getattr(system.places, key)) for key in ("dataset_dir", "checkpoint_dir")}
    published |= {"study": system.study or {}, "power": {"command": system.power_command}}
    code: dict[str, Any] = {"reference": provenance.reference_digest()}
    if vendor := system.implementation:
        try:
            digest = files.source_digest(vendor.source, vendor.source)
        except files.UnreadableError as error:
            raise InputError(
                f"{system.place('implementation')}: {vendor.source}: {error}. Correct it."
            ) from error
        code = {"implementation": {"command": vendor.command, "source": digest}}
    choices: dict[str, Any] = json.loads(json.dumps(_flattened(published | {"launcher": launcher} | code)))
    return choices


def set_aside(folder: ResultFolder) -> Path:
    """Moves a campaign out of the way, whole."""
    target = folder.earlier(f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(2)}")
    target.parent.mkdir(parents=True, exist_ok=True)
    return folder.path.rename(target)


class Campaign:
    """The caller holds the result's lock."""

    def __init__(self, system: System, folder: ResultFolder) -> None:
        self.system, self.folder = system, folder
        self._path, choices = folder.work / "campaign.json", _choices(system)
        self._state = self._load() or _State(secrets.token_hex(8), choices)
        if any(self._clock_start(run) for run in range(rules.RUNS)):
            self._require_same(choices)
        self._state.choices = choices
        self._is_staged = False

    def _load(self) -> _State | None:
        remedy = "Use --new to move it aside and measure afresh."
        try:
            state = _State(**json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            if any(self.folder.log(run).exists() for run in range(rules.RUNS)):
                raise InputError(
                    f"{self.folder.path} holds a result without its campaign. {remedy}"
                ) from None
            return None
        except (ValueError, TypeError) as error:
            raise InputError(f"{self._path} is damaged. {remedy}") from error
        if state.format_version != FORMAT_VERSION:
            raise InputError(f"{self._path} is from a later release. {remedy}")
        return state

    def _require_same(self, choices: dict[str, Any]) -> None:
        before, faults = self._state.choices, []
        for key in sorted(before.keys() | choices.keys()):
            # A finished campaign runs no code again.
            if before.get(key) != choices.get(key) and not (key == "reference" and self.is_finished):
                place = dataclasses.replace(
                    self.system.place(key.rpartition(".")[2], key.partition(".")[0]), key=key
                )
                change = f"was {quoted(before.get(key))} and is {quoted(choices.get(key))}"
                what = "has changed" if key.startswith("launcher.env") else change
                faults.append(
                    Fault(place, f"this {what} since the campaign began. Restore it, or use --new.")
                )
        if faults:
            raise refusal(faults)

    def _save(self) -> None:
        self.folder.work.mkdir(parents=True, exist_ok=True)
        atomic.write_json(self._path, asdict(self._state), private=True)

    def log(self, run: int) -> Log:
        return read_log(self.folder.log(run), self.folder.path)

    def _clock_start(self, run: int) -> float | None:
        start = next((record.time_ms for record in self.log(run).all("run_start")), None)
        known = self._state.clock_starts.get(str(run), start)
        if start != known:
            raise RunError(
                f"{self.folder.log(run)} no longer holds the attempt that this campaign started. "
                "Restore it, or use --new."
            )
        if start is not None:
            self._state.clock_starts[str(run)] = start
        return start

    def _next_run(self) -> int | None:
        return next((run for run in range(rules.RUNS) if not self.log(run).all("run_stop")), None)

    @property
    def is_finished(self) -> bool:
        return self._next_run() is None

    def next_task(self) -> Task | None:
        run = self._next_run()
        if run is None:
            return None
        if not any(self._state.clock_starts):
            self.publish_inputs()
        self._state.jobs += 1
        self._save()
        return self._task(run)

    def _task(self, run: int) -> Task:
        system = self.system
        data = system.places.data(system.settings)
        if self._state.stamp is None or self._state.stamp != data.stamp():
            job = self._job(run, "generate")
            return Task("data", "generate", job, job.work_dir / "console.txt")
        if system.stage_dir and not self._is_staged:
            job, target = self._job(run, "stage"), {TARGET_VARIABLE: str(system.training_data)}
            return Task("staging", "stage", job, job.work_dir / "console.txt", env=target)
        job = dataclasses.replace(self._job(run, "train"), dataset=system.training_data)
        program = system.implementation.command if system.implementation else ()
        power = (
            Power(system.power_command, self.folder.power(run).absolute()) if system.power_command else None
        )
        return Task(f"run {run}", "train", job, self.folder.console(run), program, power=power)

    def prediction_task(self) -> Task | None:
        """For the picture in the report, once the runs are over."""
        run = next((run for run in range(rules.RUNS) if read_run(self.log(run)).succeeded), None)
        if run is None:
            return None
        self._state.jobs += 1
        self._save()
        job = self._job(run, "predict")
        job = dataclasses.replace(job, settings=dataclasses.replace(job.settings, torch_compile=False))
        return Task("picture", "predict", job, job.work_dir / "console.txt")

    def record(self, task: Task, outcome: Outcome) -> None:
        # Not kept on disk, and only for one job: the next may land on other nodes.
        self._is_staged = task.action == "stage"
        if task.action == "generate":
            self._state.stamp = outcome.measured.get("stamp")
        elif task.action == "train":
            run = task.job.log_header["run"]
            self._clock_start(run)
            if outcome.status != "stopped":
                if not self.log(run).all("run_stop"):
                    raise RunError(
                        f"{task.title} ended, but {task.job.log} has no run_stop. See {task.console}."
                    )
                for name in ("last", "best"):
                    (task.job.checkpoints / f"{name}.safetensors").unlink(missing_ok=True)
        self._save()

    def publish_inputs(self) -> None:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(self.system.published(), sort_keys=False, allow_unicode=True)
        atomic.write_bytes(self.folder.system_file, text.encode())
        if vendor := self.system.implementation:
            self._copy_source(vendor.source, self.folder.code(vendor.name))

    def _copy_source(self, source: Path, target: Path) -> None:
        if not target.exists():
            draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
            for path in list(files.source_files(source)):
                (draft / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, draft / path.relative_to(source))
            os.rename(draft, target)
        elif files.source_digest(target, target) != self._state.choices["implementation.source"]:
            raise InputError(
                f"{target} holds another version of this source, which other results may need. "
                f"Rename {source}, or move that folder away."
            )

    def _header(self, run: int) -> dict[str, Any]:
        system, vendor, choices = self.system, self.system.implementation, self._state.choices
        image = {
            key.removeprefix("container."): choices[key] for key in choices if key.startswith("container.")
        }
        return {
            "submission_benchmark": rules.BENCHMARK,
            "submission_org": system.submitter,
            "submission_division": system.division,
            "submission_status": system.description["status"],
            "submission_platform": system.folder_name,
            "problem": system.problem.name,
            "campaign": self._state.id,
            "run": run,
            "previous_log_digest": self.log(run - 1).digest() if run else None,
            "container": image or None,
            "study": system.study,
            "staged": system.stage_dir is not None,
            "implementation": vendor.name if vendor else "reference",
        } | ({"implementation_digest": self._state.choices["implementation.source"]} if vendor else {})

    def _job(self, run: int, action: str) -> Job:
        system, folder = self.system, ResultFolder(self.folder.path.absolute())
        return Job(
            settings=dataclasses.replace(system.settings, training_seed=system.seeds[run]),
            nodes=system.nodes,
            ranks_per_node=system.ranks_per_node,
            global_batch_size=system.global_batch,
            stall_timeout=system.launcher.stall_timeout,
            dataset=system.places.data(system.settings).path,
            dataset_digest=system.problem.dataset_digest,
            work_dir=folder.work / f"{self._state.jobs:03d}-{action}",
            log=folder.log(run),
            stats=folder.stats(run),
            weights=folder.weights(run),
            checkpoints=folder.work / system.places.checkpoint_dir / f"{self._state.id}-{run}",
            log_header=self._header(run),
        )
