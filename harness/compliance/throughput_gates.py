"""Acceptance testing of a throughput result. It is judged by speed, since the seeds' luck sets its score."""

from collections.abc import Iterator

from fractalbench.harness.scoring.throughput import ThroughputSummary
from fractalbench.harness.terminal.hostlist import hostlist
from fractalbench.harness.terminal.text import counted, figure

_MOST_NAMED = 10


def mismatch(summary: ThroughputSummary, other: ThroughputSummary) -> str | None:
    """What keeps two results from being compared."""
    for name in ("problem", "division"):
        if getattr(summary, name) != getattr(other, name):
            return f"one has the {name} {getattr(summary, name)}, and the other {getattr(other, name)}"
    return None


def _change(summary: ThroughputSummary, baseline: ThroughputSummary) -> float | None:
    if mismatch(summary, baseline) or not summary.epochs_per_hour or not baseline.epochs_per_hour:
        return None
    return summary.epochs_per_hour / baseline.epochs_per_hour - 1


def _over_the_limit(summary: ThroughputSummary, limit_s: float) -> Iterator[str]:
    timed = summary.slowest_first
    if untimed := summary.instances - len(timed):
        yield f"{counted(untimed, 'instance')} left no epoch time to accept"
    if over := [run for run in timed if (run.epoch_time_s or 0) > limit_s]:
        hosts = hostlist(host for run in over[:_MOST_NAMED] for host in run.hosts)
        yield (
            f"{counted(len(over), 'instance')} took over {limit_s:g} s an epoch, up to "
            f"{over[0].epoch_time_s:.4g} s in instance {over[0].instance}"
            + (f". The slowest ran on {hosts}" if hosts else "")
        )


def shortfalls(
    summary: ThroughputSummary,
    baseline: ThroughputSummary | None,
    tolerance: float,
    max_epoch_time: float | None,
) -> Iterator[str]:
    """`tolerance` is in per cent of the baseline's epochs an hour. The epoch time binds every instance."""
    if max_epoch_time is not None:
        yield from _over_the_limit(summary, max_epoch_time)
    if baseline is None:
        return
    change = _change(summary, baseline)
    if reason := mismatch(summary, baseline):
        yield f"this result and the baseline cannot be compared: {reason}"
    elif change is None:
        yield "there are no epochs an hour to accept"
    elif change < -tolerance / 100:
        yield f"the epochs an hour are {-change:.1%} below the baseline's, and {tolerance:g}% is allowed"


def remarks(summary: ThroughputSummary, baseline: ThroughputSummary | None) -> Iterator[str]:
    """The difference from the baseline, whether it passes or not."""
    if baseline is None or (change := _change(summary, baseline)) is None:
        return
    yield (
        f"{figure(summary.epochs_per_hour or 0)} epochs an hour against the baseline's "
        f"{figure(baseline.epochs_per_hour or 0)}: {change:+.1%}"
    )
    if (summary.ranks, summary.instances) != (baseline.ranks, baseline.instances):
        yield (
            f"the baseline had {counted(baseline.instances, 'instance')} "
            f"on {counted(baseline.ranks, 'rank')}, "
            f"and this result {summary.instances:,} on {summary.ranks:,}"
        )
