"""Acceptance testing of a throughput result. It is judged by speed, since the seeds' luck sets its score."""

from collections.abc import Iterator

from fractalbench.harness.scoring.throughput import ThroughputSummary
from fractalbench.harness.terminal.hostlist import hostlist
from fractalbench.harness.terminal.text import counted, figure

_MOST_NAMED = 10


def _change(summary: ThroughputSummary, baseline: ThroughputSummary) -> float:
    """The two are comparable, and both have epochs an hour."""
    assert summary.epochs_per_hour
    assert baseline.epochs_per_hour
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
    if baseline and (change := _change(summary, baseline)) < -tolerance / 100:
        yield f"the epochs an hour are {-change:.1%} below the baseline's, and {tolerance:g}% is allowed"


def remarks(summary: ThroughputSummary, baseline: ThroughputSummary) -> Iterator[str]:
    """The difference from the baseline, whether it passes or not, and what else a reader must know."""
    yield (
        f"{figure(summary.epochs_per_hour or 0)} epochs an hour against the baseline's "
        f"{figure(baseline.epochs_per_hour or 0)}: {_change(summary, baseline):+.1%}"
    )
    if lost := sum(run.status != "success" for run in summary.runs):
        yield f"{counted(lost, 'instance')} died or failed"
    if (summary.ranks, summary.instances) != (baseline.ranks, baseline.instances):
        instances = counted(baseline.instances, "instance")
        yield f"the baseline had {instances} on {counted(baseline.ranks, 'rank')}"
    batch = summary.instance_layout.global_batch_size
    if batch != baseline.instance_layout.global_batch_size:
        yield (
            f"the global batch is {batch} and the baseline's {baseline.instance_layout.global_batch_size}, "
            "so their epochs are not the same work: a larger batch has quicker epochs, and needs more"
        )
    if summary.precision != baseline.precision:
        yield f"the precision is {summary.precision} and the baseline's {baseline.precision}"
