"""One throughput result in words and rows, for the terminal and for its page."""

from collections.abc import Iterable, Sequence

from fractalbench.harness.scoring.throughput import InstanceSummary, ThroughputSummary
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.hostlist import exclude_option, hostlist
from fractalbench.harness.terminal.text import counted, figure, one_line

INSTANCES = ("instance", "hosts", "epoch (s)", "against the median", "epochs", "time (s)", "counts")
_SHOWN_IN_TERMINAL = 10
_MOST_HOST_CHARACTERS = 60


def optional_figure(value: float | None) -> str:
    return "" if value is None else figure(value)


def _hosts(run: InstanceSummary) -> str:
    text = hostlist(run.hosts)
    if len(text) > _MOST_HOST_CHARACTERS:
        text = f"{text[:_MOST_HOST_CHARACTERS]}... ({counted(len(run.hosts), 'host')})"
    return f"{text}, slowest {run.slowest_host}" if len(run.hosts) > 1 and run.slowest_host else text


def _counts(run: InstanceSummary) -> str:
    if run.status == "success":
        return "yes" if run.counts else "no, a straggler"
    return "no, it died" if run.status == "dead" else "no, it failed"


def instance_rows(summary: ThroughputSummary, runs: Iterable[InstanceSummary]) -> list[list[str]]:
    slow = set(summary.slow_instances)

    def excess(run: InstanceSummary) -> str:
        if not run.epoch_time_s or not summary.epoch_time_s:
            return ""
        return f"{'SLOW ' if run.instance in slow else ''}{run.epoch_time_s / summary.epoch_time_s - 1:+.1%}"

    return [
        [
            str(run.instance),
            one_line(_hosts(run)),
            optional_figure(run.epoch_time_s),
            excess(run),
            str(run.epochs),
            optional_figure(run.time_to_train_s),
            _counts(run),
        ]
        for run in runs
    ]


def ranking(summary: ThroughputSummary) -> list[InstanceSummary]:
    """Slowest first. Those without an epoch time, which died, follow the slow ones so that they are seen."""
    timed = summary.slowest_first
    slow = len(summary.slow_instances)
    return [*timed[:slow], *(run for run in summary.runs if run.epoch_time_s is None), *timed[slow:]]


def slow_hosts_option(summary: ThroughputSummary) -> str:
    """Slurm knows a host by its name without the domain."""
    return one_line(exclude_option(host.partition(".")[0] for host in summary.slow_hosts))


def _numbers(instances: Sequence[int]) -> str:
    more = len(instances) - _SHOWN_IN_TERMINAL
    return ", ".join(map(str, instances[:_SHOWN_IN_TERMINAL])) + (f" and {more:,} more" if more > 0 else "")


def facts(summary: ThroughputSummary) -> list[tuple[str, str]]:
    layout = summary.instance_layout
    shards = "x".join(map(str, layout.shards))
    rows = [
        ("machine", f"{counted(summary.ranks, 'rank')} on {counted(summary.nodes, 'node')}"),
        (
            "an instance",
            f"{counted(layout.ranks, 'rank')}: {counted(layout.replicas, 'replica')} of {shards} shards, "
            f"global batch {layout.global_batch_size}",
        ),
        ("instances", f"{summary.instances_counted:,} of {summary.instances:,} count"),
    ]
    if summary.time_to_train_all_s:
        text = f"{figure(summary.time_to_train_all_s)} s"
        if summary.measured_time_s != summary.time_to_train_all_s:
            text += f", scaled from {optional_figure(summary.measured_time_s)} s to the reference's epochs"
        rows.append(("to train all", text))
    if summary.epochs is not None:
        rows.append(("epochs", f"{summary.epochs:.2f} to target, convergence {summary.convergence}"))
    if summary.epoch_time_s:
        rows.append(("epoch time", f"{figure(summary.epoch_time_s)} s in the median instance"))
    if summary.epochs_per_hour is not None:
        span = f"while all ran ({summary.all_running_s:,.1f} s)"
        rows.append(("speed", f"{figure(summary.epochs_per_hour)} epochs an hour {span}"))
    return rows


def say_instances(summary: ThroughputSummary) -> None:
    ranked = ranking(summary)
    title = f"The {_SHOWN_IN_TERMINAL} slowest instances" if len(ranked) > _SHOWN_IN_TERMINAL else ""
    console.say_titled_table(title, INSTANCES, instance_rows(summary, ranked[:_SHOWN_IN_TERMINAL]))


def closing_rows(summary: ThroughputSummary) -> list[tuple[str, str]]:
    """The score comes last."""
    rows = facts(summary)
    if summary.slow_instances:
        rows.append(("slow", f"instance {_numbers(summary.slow_instances)}"))
    if summary.slow_hosts:
        rows.append(("slow hosts", slow_hosts_option(summary)))
    score = "none: no instance reached the target"
    if summary.models_per_hour is not None:
        score = f"{figure(summary.models_per_hour)} models an hour"
    return [*rows, ("throughput", score + (", NOT FIT TO SUBMIT" if summary.unfit_to_submit else ""))]
