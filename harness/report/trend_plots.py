"""Plots across results: a scaling study against its ranks, and a system's campaigns against their dates."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from fractalbench.harness.report import plots
from fractalbench.harness.report.studies import Study
from fractalbench.harness.scoring.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# One wild interval must not flatten all else. It runs to the edge of the plot, and ends in an arrow there.
_FARTHEST_REACH = 2


def _extent(estimates: Sequence[Estimate]) -> tuple[float, float]:
    values = [one.value for one in estimates]
    low = max(min(one.low for one in estimates), min(values) / _FARTHEST_REACH)
    high = min(max(one.high for one in estimates), max(values) * _FARTHEST_REACH)
    return low, high


def _error_bars(axes: Any, places: Sequence[Any], estimates: Sequence[Estimate], colour: str) -> None:
    """Call once the limits of the y axis are set."""
    bottom, top = axes.get_ylim()
    lows = [max(bottom, one.low) for one in estimates]
    highs = [min(top, one.high) for one in estimates]
    axes.vlines(places, lows, highs, color=colour, linewidth=1.2)
    for place, one, low, high in zip(places, estimates, lows, highs, strict=True):
        for end, marker in ((low, "v" if one.low < bottom else "_"), (high, "^" if one.high > top else "_")):
            axes.scatter([place], [end], marker=marker, color=colour, s=30, clip_on=False, zorder=3)


def _scaling(ranks: Sequence[int], measured: Sequence[Estimate], ideal: Sequence[float], ylabel: str) -> Any:
    axes = plots.new_axes(xlabel="ranks", ylabel=ylabel, xscale="log", yscale="log")
    from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

    axes.figure.subplots_adjust(left=0.2)
    axes.plot(ranks, ideal, color="0.4", linestyle="--", linewidth=1, label="ideal")
    axes.plot(ranks, [one.value for one in measured], marker="o", color=plots.COLOURS[0], label="measured")
    low, high = _extent(measured)
    low = min(low, *ideal)
    high = max(high, *ideal)
    axes.set(xlim=(ranks[0] / 1.25, ranks[-1] * 1.45), ylim=(low / 1.3, high * 1.3))
    _error_bars(axes, ranks, measured, plots.COLOURS[0])
    axes.set_xticks(ranks, map(str, ranks))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 4 * low else (1, 1.5, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}" if low > 10 else "{x:g}"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())
    plots.legend_above(axes)
    return axes


def _label_efficiencies(axes: Any, efficiencies: Sequence[float], offset: tuple[int, int]) -> None:
    for place, efficiency in zip(axes.lines[1].get_xydata(), efficiencies, strict=True):
        axes.annotate(f"{efficiency:.0%}", place, offset, textcoords="offset points", size=9)


def fom_against_ranks(study: Study) -> Any:
    """Each point is labelled with its parallel efficiency."""
    points = study.points
    measured = [
        Estimate(one.fom, one.fom_interval[0] or 0, one.fom_interval[1] or math.inf) for one in points
    ]
    ideal = [point.fom / point.fom_efficiency for point in points]
    axes = _scaling([point.ranks for point in points], measured, ideal, "FOM (1/Ms)")
    _label_efficiencies(axes, [point.fom_efficiency for point in points], (6, -12))
    return axes


def step_time_against_ranks(study: Study) -> Any:
    """None if the smallest size has no step time."""
    ranks = []
    measured = []
    efficiencies = []
    for point in study.points:
        if point.step_time_s and point.step_time_range and point.step_efficiency:
            fastest, slowest = point.step_time_range
            ranks.append(point.ranks)
            measured.append(Estimate(1000 * point.step_time_s, 1000 * fastest, 1000 * slowest))
            efficiencies.append(point.step_efficiency)
    if not ranks:
        return None
    ideal = [step.value * efficiency for step, efficiency in zip(measured, efficiencies, strict=True)]
    axes = _scaling(ranks, measured, ideal, "step (ms)")
    _label_efficiencies(axes, efficiencies, (6, 6))
    return axes


def against_dates(title: str, panels: Mapping[str, Sequence[tuple[datetime, Estimate]]]) -> "Figure":
    """One panel for each quantity, one above the other."""
    figure = plots.new_figure(8, 0.8 + 2.1 * len(panels), layout="constrained")
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

    figure.suptitle(title)
    column = figure.subplots(len(panels), 1, sharex=True, squeeze=False)[:, 0]
    for axes, (quantity, points) in zip(column, panels.items(), strict=True):
        days = [date2num(date) for date, _ in points]  # type: ignore[no-untyped-call]
        estimates = [estimate for _, estimate in points]
        plots.style(axes)
        axes.plot(days, [one.value for one in estimates], marker="o", markersize=4, color=plots.COLOURS[0])
        low, high = _extent(estimates)
        room = max(0.08 * (high - low), 0.005 * high)
        axes.set(ylabel=quantity, ylim=(max(0, low - room), high + room))
        axes.ticklabel_format(axis="y", style="plain", useOffset=False)
        _error_bars(axes, days, estimates, plots.COLOURS[0])
        if min(days) == max(days):
            axes.set_xlim(days[0] - 3, days[0] + 3)
    locator = AutoDateLocator(minticks=3, maxticks=9)  # type: ignore[no-untyped-call]
    column[-1].xaxis.set_major_locator(locator)
    column[-1].xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    column[-1].set_xlabel("date (UTC); bars are 95% intervals")
    return figure
