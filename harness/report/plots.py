"""The plots of the pages. No submitter's text enters them."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fractalbench.harness.report.studies import Study
from fractalbench.harness.results.run import Run
from fractalbench.reference.runtime import caches

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
_PARTS = {"input": "#e69f00", "compute": "#0072b2", "communication": "#d55e00", "validation": "#009e73"}


def _figure(width: float, height: float, **options: Any) -> "Figure":
    caches.redirect()
    from matplotlib.figure import Figure  # Slow to import.

    return Figure(figsize=(width, height), **options)


def _axes(**labels: Any) -> Any:
    figure = _figure(4.6, 3.1)
    figure.subplots_adjust(left=0.17, right=0.97, bottom=0.16, top=0.87)
    axes = figure.add_subplot(**labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(alpha=0.25)
    return axes


def _address(axes: Any) -> str:
    """With the legend above it, as a data URL."""
    axes.legend(
        loc="lower right", bbox_to_anchor=(1.03, 1), ncols=5, frameon=False, fontsize=8.5,
        handlelength=1.1, handletextpad=0.4, columnspacing=0.9,
    )  # fmt: skip
    picture = io.BytesIO()
    axes.figure.savefig(picture, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"


def dice_against_time(runs: Sequence[Run]) -> str:
    axes = _axes(xlabel="seconds on the clock", ylabel="validation Dice")
    for number, run in enumerate(runs):
        records = run.timeline.validated
        times, marker = [run.timeline.elapsed(record) for record in records], "o" if len(records) < 40 else ""
        values = [record.value for record in records]
        axes.plot(times, values, marker=marker, markersize=4, color=_COLOURS[number], label=f"run {number}")
    axes.axhline(runs[0].values["target_dice"], color="0.3", linestyle="--", linewidth=1)
    axes.set(xlim=(0, None), ylim=(None, 1.01))
    return _address(axes)


def time_parts(run: Run) -> dict[str, float]:
    """Seconds, of the median rank where ranks differ. Checkpoints and repeated work are among the rest."""
    parts = {"validation": run.timeline.validation_seconds}
    if times := run.values.get("rank_times"):
        parts = {name: times["quantiles"][f"{name}_s"][2] for name in _PARTS if name != "validation"} | parts
    return parts | {"rest": max(0.0, run.timeline.seconds - sum(parts.values()))}


def where_the_time_went(runs: Sequence[Run]) -> str:
    axes, parts = _axes(xlabel="seconds"), [time_parts(run) for run in runs]
    names, left = [f"run {number}" for number in range(len(runs))], [0.0] * len(runs)
    for name, colour in (_PARTS | {"rest": "#b0b6be"}).items():
        widths = [part.get(name, 0.0) for part in parts]
        axes.barh(names, widths, left=left, color=colour, label=name, height=0.65)
        left = [sum(pair) for pair in zip(left, widths, strict=True)]
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    return _address(axes)


def rank_steps(run: Run) -> str:
    """The mean step of the slowest ranks."""
    axes, times = _axes(xlabel="milliseconds a step"), run.values["rank_times"]
    steps = max(1, run.epochs) * math.ceil(run.values["train_samples"] / run.values["global_batch_size"])
    rows = range(len(times["slowest"]))
    left = [0.0] * len(rows)
    for name in ("input", "compute", "communication"):
        widths = [1000 * rank[f"{name}_s"] / steps for rank in times["slowest"]]
        axes.barh(rows, widths, left=left, color=_PARTS[name], label=name, height=0.65)
        left = [sum(pair) for pair in zip(left, widths, strict=True)]
    if run.values["number_of_ranks"] > len(rows):
        usual = sum(times["quantiles"][name][2] for name in ("input_s", "compute_s"))
        axes.axvline(1000 * usual / steps, color="black", linestyle="--", linewidth=1, label="median")
    axes.set_yticks(rows, [f"rank {rank['rank']}" for rank in times["slowest"]], fontsize=8.5)
    axes.set_ylim(max(5, len(rows)) - 0.4, -0.6)
    axes.grid(False, axis="y")
    return _address(axes)


def scaling(study: Study, quantity: str) -> str:
    """`quantity` is fom or step_time_s. Each point is labelled with its parallel efficiency."""
    from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

    is_fom, points = quantity == "fom", [point for point in study.points if getattr(point, quantity)]
    axes = _axes(xlabel="ranks", ylabel="FOM (1/Ms)" if is_fom else "step (ms)", xscale="log", yscale="log")
    axes.figure.subplots_adjust(left=0.2)
    unit, ranks = 1 if is_fom else 1000, [point.ranks for point in points]
    measured = [unit * getattr(point, quantity) for point in points]
    efficiencies = [point.fom_efficiency if is_fom else point.step_efficiency or 1 for point in points]
    ideal = [
        value / part if is_fom else value * part for value, part in zip(measured, efficiencies, strict=True)
    ]
    axes.plot(ranks, ideal, color="0.4", linestyle="--", linewidth=1, label="ideal")
    axes.plot(ranks, measured, marker="o", color=_COLOURS[0], label="measured")
    for count, value, part in zip(ranks, measured, efficiencies, strict=True):
        offset = (0, -15 if is_fom else 8)
        axes.annotate(f"{part:.0%}", (count, value), offset, textcoords="offset points", ha="center", size=9)
    low, high = min(*measured, *ideal), max(*measured, *ideal)
    axes.set(xlim=(ranks[0] / 1.25, ranks[-1] * 1.25), ylim=(low / 1.4, high * 1.4))
    axes.set_xticks(ranks, map(str, ranks))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 4 * low else (1, 1.5, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}" if low > 10 else "{x:g}"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())
    return _address(axes)


def prediction(measured: Mapping[str, Any]) -> "Figure":
    """From the outcome of a `predict` job."""
    import numpy as np

    figure, edge = _figure(6.4, 4.9, facecolor="#101218"), measured["edge"]
    figure.subplots_adjust(left=0.05, right=0.99, bottom=0.07, top=0.9, wspace=0.04, hspace=0.04)
    colours, seen = np.array(measured["palette"]) / 256, np.array(measured["views"])
    for (row, axis), axes in np.ndenumerate(figure.subplots(2, 3)):
        labels, nearness = seen[row, axis] % 256, (seen[row, axis] // 256 / edge)[..., None]
        # Lighter towards the viewer, which shows the third dimension and lifts dark colours off the black.
        light = (0.1 + 0.35 * nearness) * (labels > 0)[..., None]
        axes.imshow(colours[labels] * (1 - light) + light, interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel("" if axis else ("mask", "prediction")[row], color="0.9", size=11)
        axes.set_xlabel(f"along the {('depth', 'height', 'width')[axis]}" * row, color="0.9", size=11)
    text = "Volume {volume}, {edge}³: {occupied:,} voxels occupied, {wrong:,} predicted wrongly"
    figure.suptitle(text.format_map(measured), color="0.9", size=11)
    return figure
