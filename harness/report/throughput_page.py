"""The page of a throughput result. Its plots and its open tables do not grow with the instances."""

from collections.abc import Mapping, Sequence
from typing import Any

from fractalbench.harness.report import pages, plots, throughput
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.results.values import RunValues
from fractalbench.harness.scoring.throughput import ThroughputSummary

_OPEN_ROWS = 20
_USUAL_COLOUR = plots.COLOURS[0]
_SLOW_COLOUR = plots.COLOURS[1]


def _epoch_times(summary: ThroughputSummary) -> str:
    """By number, since neighbours in number are neighbours in the machine, and a slow rack then shows."""
    axes = plots.new_axes(xlabel="instance", ylabel="seconds an epoch")
    slow = set(summary.slow_instances)
    timed = summary.slowest_first
    area = 24 if len(timed) <= 100 else 4
    for label, colour, size, runs in (
        ("usual", _USUAL_COLOUR, area, [run for run in timed if run.instance not in slow]),
        ("slow", _SLOW_COLOUR, 24, [run for run in timed if run.instance in slow]),
    ):
        if runs:
            times = [run.epoch_time_s for run in runs]
            axes.scatter([run.instance for run in runs], times, size, colour, linewidths=0, label=label)
    axes.axhline(summary.epoch_time_s, color="0.3", linestyle="--", linewidth=1, label="median")
    axes.set_ylim(0, 1.1 * (timed[0].epoch_time_s or 0))
    axes.xaxis.get_major_locator().set_params(integer=True)
    return plots.address(axes)


def _models_trained(summary: ThroughputSummary) -> str:
    axes = plots.new_axes(xlabel="seconds from the first start", ylabel="models trained")
    succeeded = (run for run in summary.runs if run.status == "success")
    stops = sorted((run.start_s or 0) + (run.time_to_train_s or 0) for run in succeeded)
    axes.step(
        [0, *stops], range(len(stops) + 1), where="post", color=_USUAL_COLOUR, label="reached the target"
    )
    counted = summary.instances_counted
    axes.plot(
        [0, stops[counted - 1]], [0, counted], "--o", color="0.3", linewidth=1, markevery=[1], label="score"
    )
    axes.set(xlim=(0, None), ylim=(0, 1.05 * summary.instances))
    axes.yaxis.get_major_locator().set_params(integer=True)
    return plots.address(axes)


def result_page(
    summary: ThroughputSummary, findings: Sequence[Finding], description: Mapping[str, Any], stated: RunValues
) -> bytes:
    """`stated` is from the log of any instance that came to an end."""
    rows = throughput.instance_rows(summary, throughput.ranking(summary))
    return pages.render(
        "throughput.html",
        summary=summary,
        findings=findings,
        passed=not any(finding.is_fault for finding in findings),
        facts=throughput.facts(summary),
        header=throughput.INSTANCES,
        open_rows=rows[:_OPEN_ROWS],
        other_rows=rows[_OPEN_ROWS:],
        exclude=throughput.slow_hosts_option(summary),
        epoch_plot=_epoch_times(summary) if summary.epoch_time_s else None,
        models_plot=_models_trained(summary) if summary.instances_counted else None,
        **pages.configuration_lists(description, stated),
    )
