"""Acceptance testing of a throughput result. It is judged by speed, since the seeds' luck sets its score."""

from collections.abc import Iterator

from fractalbench.harness.compliance.gates import Gate
from fractalbench.harness.scoring.throughput import ThroughputSummary
from fractalbench.harness.terminal.hostlist import hostlist
from fractalbench.harness.terminal.text import change, counted, figure

_MOST_NAMED = 10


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


def maximum_epoch_time(summary: ThroughputSummary, ceiling: float) -> Gate:
    """It binds every instance. At least one has an epoch time."""
    slowest_s = summary.slowest_first[0].epoch_time_s or 0
    return Gate(
        flag="max-epoch-time",
        value=slowest_s,
        limit=ceiling,
        reference=ceiling,
        figures=(
            f"an epoch of the slowest instance takes {figure(slowest_s)} s, {change(slowest_s / ceiling)} on "
            f"the maximum of {ceiling:g} s"
        ),
        shortfall=". ".join(_over_the_limit(summary, ceiling)) or None,
    )


def _remarks(summary: ThroughputSummary, baseline: ThroughputSummary) -> Iterator[str]:
    """What a reader must know besides the difference, whether it passes or not."""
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


def near_baseline(summary: ThroughputSummary, baseline: ThroughputSummary, tolerance: float) -> Gate:
    """The two are comparable, and both have epochs an hour. `tolerance` is in per cent of the baseline's."""
    ours = summary.epochs_per_hour
    theirs = baseline.epochs_per_hour
    assert ours
    assert theirs
    difference = ours / theirs - 1
    shortfall = None
    if difference < -tolerance / 100:
        shortfall = (
            f"the epochs an hour are {-difference:.1%} below the baseline's, and {tolerance:g}% is allowed"
        )
    speeds = f"{figure(ours)} epochs an hour against the baseline's {figure(theirs)}: {difference:+.1%}"
    return Gate(
        flag="baseline",
        value=ours,
        limit=theirs * (1 - tolerance / 100),
        reference=theirs,
        figures="; ".join([speeds, *_remarks(summary, baseline), f"-{tolerance:g}% is allowed"]),
        shortfall=shortfall,
    )
