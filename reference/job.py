"""The job file that every rank reads, and the files of the work folder through which a job answers."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from fractalbench import rules
from fractalbench.reference import atomic
from fractalbench.reference.errors import InputError
from fractalbench.reference.parallel.layout import Layout, layout_conflicts
from fractalbench.reference.settings import Settings

FORMAT_VERSION = 1
_PATHS = ("work_dir", "log", "stats", "weights")


@dataclass(frozen=True)
class Job:
    settings: Settings
    nodes: int
    ranks_per_node: int
    stall_timeout: float
    dataset_digest: str | None
    work_dir: Path
    log: Path
    stats: Path
    weights: Path
    log_header: Mapping[str, Any]

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def layout(self) -> Layout:
        return Layout.of(self.settings, self.ranks)

    @property
    def work(self) -> "WorkFolder":
        return WorkFolder(self.work_dir)

    def write(self, path: Path) -> None:
        paths = {name: str(getattr(self, name)) for name in _PATHS}
        atomic.write_json(path, {"format_version": FORMAT_VERSION} | asdict(self) | paths)

    @classmethod
    def read(cls, path: Path) -> Self:
        from jsonschema import Draft202012Validator  # Slow to import, and only ranks read jobs.

        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path}: cannot read the job file: {error}") from error
        errors = list(Draft202012Validator(rules.schema("job")).iter_errors(content))
        if errors:
            raise InputError("\n".join(f"{path}: {error.json_path}: {error.message}" for error in errors))

        del content["format_version"]
        folder, values = path.absolute().parent, content["settings"]
        values["dc_num_shards"] = (*values["dc_num_shards"], 1, 1)[:3]
        values["dataset_dir"] = str(folder / values["dataset_dir"])
        paths = {name: folder / content[name] for name in _PATHS}
        job = cls(**content | paths | {"settings": Settings(**values)})
        if conflicts := [*job.settings.conflicts(), *layout_conflicts(job.settings, job.ranks)]:
            raise InputError("\n".join(f"{path}: {conflict.message}" for conflict in conflicts))
        return job


@dataclass(frozen=True)
class Outcome:
    """How a job ended, if it reached an end of its own. Launchers mask exit codes, so this is a file."""

    status: Literal["success", "failed"]
    message: str
    dataset_digest: str

    def write(self, path: Path) -> None:
        atomic.write_json(path, {"format_version": FORMAT_VERSION} | asdict(self))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        return cls(content["status"], content["message"], content["dataset_digest"])


@dataclass(frozen=True)
class WorkFolder:
    path: Path

    @property
    def outcome(self) -> Path:
        return self.path / "outcome.json"

    @property
    def progress(self) -> Path:
        return self.path / "progress.jsonl"

    @property
    def pulse(self) -> Path:
        """Touched by ranks that are at work while others wait for them."""
        return self.path / "pulse"

    @property
    def address(self) -> Path:
        """Where rank 0 listens, while the ranks find each other."""
        return self.path / "address.json"

    @property
    def hosts(self) -> Path:
        """The host of each rank."""
        return self.path / "hosts.json"

    @property
    def failures(self) -> Path:
        return self.path / "failures"
