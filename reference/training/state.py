"""Where a run stands: all that a checkpoint holds beside tensors."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from fractalbench import rules
from fractalbench.reference.runtime.errors import InputError
from fractalbench.reference.settings import Settings
from fractalbench.reference.training.stats import EpochStats, RankTimes


@dataclass(frozen=True)
class Ending:
    status: Literal["success", "failed", "stopped"]
    message: str


@dataclass
class RunState:
    epoch: int = 1
    """The epoch in progress, or the next one."""
    losses: list[float] = field(default_factory=list)
    """One for each step that this epoch has taken, as are `dice` and `step_seconds`."""
    dice: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    epoch_ms: int = 0
    """What earlier segments spent on this epoch."""
    rows: list[EpochStats] = field(default_factory=list)
    full_step_seconds: list[float] = field(default_factory=list)
    """Of all closed epochs, without the steps of a short batch."""
    best_loss: float | None = None
    ending: Ending | None = None
    rank_times: list[RankTimes] = field(default_factory=list)
    """Held by rank 0 alone."""
    scaler: dict[str, Any] = field(default_factory=dict)

    @property
    def position(self) -> dict[str, int]:
        return {"epoch": self.epoch, "step": len(self.losses)}

    def close_epoch(self, row: EpochStats, full_step_seconds: list[float]) -> None:
        self.rows.append(row)
        self.full_step_seconds += full_step_seconds
        self.epoch += 1
        self.epoch_ms = 0
        self.losses = []
        self.dice = []
        self.step_seconds = []

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {
            "rows": [EpochStats(**row) for row in content["rows"]],
            "rank_times": [RankTimes(**times) for times in content["rank_times"]],
            "ending": content["ending"] and Ending(**content["ending"]),
        }
        return cls(**content | nested)


def identity(settings: Settings, global_batch_size: int, precision: str) -> dict[str, Any]:
    """The settings that decide what is computed. A run may continue under any others."""
    schema = rules.schema("settings")["properties"]
    fixed = {key: value for key, value in asdict(settings).items() if schema[key]["x-group"] != "machine"}
    return fixed | {"global_batch_size": global_batch_size, "precision": precision}


def require_same(before: Mapping[str, Any], now: Mapping[str, Any], what: str) -> None:
    if changes := [
        f"{key} was {before.get(key)} and is {now[key]}" for key in now if before.get(key) != now[key]
    ]:
        raise InputError(f"{what} cannot continue: {'; '.join(changes)}. Restore that, or start a new run.")
