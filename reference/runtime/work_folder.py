"""The files through which a job and the harness tell each other how things stand."""

from dataclasses import dataclass
from pathlib import Path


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
    def stop(self) -> Path:
        """Asks for a checkpoint and a stop, through launchers that would turn a signal into a kill."""
        return self.path / "stop"

    @property
    def pulse(self) -> Path:
        """Touched by ranks that are at work while others wait for them."""
        return self.path / "pulse"

    @property
    def address(self) -> Path:
        """Where rank 0 listens, while the ranks find each other."""
        return self.path / "address.json"

    @property
    def ready(self) -> Path:
        """Made by an instance of a throughput measurement when only its clock remains to be started."""
        return self.path / "ready"

    @property
    def start(self) -> Path:
        """Made by the harness when all instances are ready."""
        return self.path / "start"

    @property
    def reports(self) -> Path:
        """The folder in which the ranks of a team leave their results for rank 0."""
        return self.path / "reports"

    @property
    def over(self) -> Path:
        """Tells the ranks of a team that rank 0 waits for no more of them."""
        return self.path / "over"

    @property
    def hosts(self) -> Path:
        """The host of each rank."""
        return self.path / "hosts.json"

    @property
    def failures(self) -> Path:
        return self.path / "failures"
