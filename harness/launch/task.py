"""A job, and how to run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fractalbench.harness.launch.launch_file import LaunchFile
from fractalbench.harness.launch.launchers import Shape
from fractalbench.harness.launch.meter import Power
from fractalbench.harness.launch.site import Site
from fractalbench.reference.job import Job

_REFERENCE_ACTIONS = ("generate", "train", "evaluate")


@dataclass(frozen=True)
class Task:
    title: str
    action: str
    job: Job
    console: Path
    program: Sequence[str] = ()
    """A vendor's command, in place of the reference."""
    env: Mapping[str, str] = field(default_factory=dict)
    power: Power | None = None

    @property
    def shape(self) -> Shape:
        return Shape(self.job.nodes, self.job.ranks_per_node)

    @property
    def launch_file(self) -> Path:
        return self.job.work_dir / "launch.json"

    def alone(self) -> "Task":
        return replace(self, job=self.job.alone())

    def prepare(self, site: Site) -> None:
        """Writes the job file and the launch file."""
        self.job.work_dir.mkdir(parents=True, exist_ok=True)
        self.console.parent.mkdir(parents=True, exist_ok=True)
        job_file = self.job.work_dir / "job.json"
        self.job.write(job_file)
        module = (
            "fractalbench.reference" if self.action in _REFERENCE_ACTIONS else "fractalbench.harness.jobs"
        )
        LaunchFile(
            argv=[*(self.program or site.module(module)), self.action, str(job_file)],
            env=site.environment() | dict(self.env),
            shape=self.shape,
            failures=self.job.work.failures,
            console=self.console.absolute(),
            power=self.power,
        ).write(self.launch_file)
