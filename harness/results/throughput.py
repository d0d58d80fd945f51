"""The instances of a throughput result, as their logs state them."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from fractalbench.harness.results.run import Run

InstanceStatus = Literal["success", "failed", "dead"]


@dataclass(frozen=True)
class WholeMachine:
    """The log's `throughput` key. The log's other counts are those of one instance."""

    instances: int
    nodes: int
    ranks: int

    @classmethod
    def of(cls, logged: Mapping[str, Any]) -> Self:
        return cls(int(logged["instances"]), int(logged["nodes"]), int(logged["ranks"]))


def status_of(run: Run) -> InstanceStatus:
    """An instance is dead if its log never came to an end."""
    if not run.has_ended:
        return "dead"
    return "success" if run.succeeded else "failed"


def start_ms(run: Run) -> float | None:
    return run.timeline.segments[0].start.time_ms if run.timeline.segments else None


def hosts_of(run: Run) -> tuple[str, ...]:
    """Code that logs no `hosts` still names those of its slowest ranks."""
    if hosts := run.values.get("hosts"):
        return tuple(hosts)
    times = run.measured.rank_times
    return tuple(dict.fromkeys(rank.host for rank in times.slowest)) if times else ()


def slowest_host(run: Run) -> str | None:
    times = run.measured.rank_times
    return times.slowest_rank.host if times else None


@dataclass(frozen=True)
class Course:
    """When an instance that came to an end started, finished each epoch and stopped, in milliseconds."""

    start_ms: float
    epoch_ends_ms: tuple[float, ...]
    stop_ms: float

    @classmethod
    def of(cls, run: Run) -> Self:
        assert run.timeline.stop
        start = run.timeline.segments[0].start.time_ms
        stop = max(start, run.timeline.stop.time_ms)
        ends = sorted(min(max(start, record.time_ms), stop) for record in run.timeline.epoch_ends)
        return cls(start, tuple(ends), stop)

    @property
    def trained_ms(self) -> float:
        """When its last epoch ended. A checkpoint after it would make a lucky seed look slow."""
        return self.epoch_ends_ms[-1] if self.epoch_ends_ms else self.stop_ms

    def epochs_at(self, time_ms: float) -> float:
        """The epochs done by then. One that is under way counts in proportion to its time."""
        done = bisect.bisect_right(self.epoch_ends_ms, time_ms)
        if done == len(self.epoch_ends_ms) or time_ms <= self.start_ms:
            return done
        began = self.epoch_ends_ms[done - 1] if done else self.start_ms
        return done + (time_ms - began) / (self.epoch_ends_ms[done] - began)
