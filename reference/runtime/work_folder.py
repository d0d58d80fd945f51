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
    def hosts(self) -> Path:
        """The host of each rank."""
        return self.path / "hosts.json"

    @property
    def failures(self) -> Path:
        return self.path / "failures"
