"""What the doctor has to say."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fractalbench.harness.jobs.probe_measurements import RankMeasurement

_MOST_NAMED = 10


@dataclass(frozen=True)
class HealthCheck:
    topic: str
    text: str
    remedy: str | None = None
    """Only a fault has one."""
    bad_nodes: tuple[str, ...] = ()
    """That are themselves at fault, as no node is for a wrong setting."""


@dataclass(frozen=True)
class Floors:
    """What the user demands of every node. Each that is given replaces the comparison with the median."""

    max_step_s: float | None = None
    max_latency_s: float | None = None
    min_network_bytes_per_s: float | None = None
    min_storage_bytes_per_s: float | None = None


def first_few(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def who(ranks: Iterable[RankMeasurement]) -> str:
    return first_few([f"rank {rank.rank} on {rank.host}" for rank in ranks])


def nodes_of(ranks: Iterable[RankMeasurement]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(rank.node for rank in ranks))
