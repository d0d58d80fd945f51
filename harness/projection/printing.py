"""Projections, as text for a terminal and as a plot."""

import io
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from fractalbench.harness.planning.rows import Row, layout_in_words, shape_in_words
from fractalbench.harness.projection.projection import Projection
from fractalbench.harness.report import plots
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.text import counted
from fractalbench.harness.terminal.times import PART_NAMES, parts_in_words, time_in_words
from fractalbench.reference.runtime import atomic

PLOT_FORMATS = ("png", "svg", "pdf")
_COLUMNS = (
    "nodes",
    "ranks",
    "shards",
    "global batch",
    "step",
    "epoch",
    "FOM",
    "wall time",
    "node-hours",
    "bound by",
)
_NO_EPOCHS = "not known, so there is no FOM. Give --epochs, or --from with a result of this problem"


def _rounded(value: float | None) -> str:
    """An estimate deserves three digits."""
    return "" if value is None else f"{float(f'{value:.3g}'):,.12g}"


def _rows(projection: Projection) -> Iterator[Row]:
    system = projection.system
    times = projection.times
    instances = f", in {counted(system.instances, 'instance')}" if system.instances else ""
    yield (
        "estimate",
        f"{system.problem.name} on {shape_in_words(system)}{instances}; nothing below was measured",
    )
    yield "layout", f"{layout_in_words(system)}, global batch {system.global_batch}"
    yield "step", f"about {time_in_words(times.step.total_s)}"
    yield "time goes to", parts_in_words(asdict(times.step))
    validation = time_in_words(times.validation_s)
    yield "epoch time", f"about {time_in_words(times.epoch_s)}, with {validation} of validation"
    bottleneck = projection.bottleneck
    yield (
        "bound by",
        f"{bottleneck.resource}: if twice as good, an epoch would be {bottleneck.gain:.0%} shorter",
    )
    if not (projection.epochs and projection.time_to_train_s and projection.wall_time_s):
        yield "epochs", _NO_EPOCHS
        return
    yield (
        "time to train",
        f"about {time_in_words(projection.time_to_train_s)}, at {projection.epochs.count:.4g} epochs",
    )
    runs = "all instances at once" if system.instances else counted(projection.runs_in_turn, "run")
    yield "wall time", f"about {time_in_words(projection.wall_time_s)} for {runs}"
    yield "node-hours", f"about {_rounded(projection.node_hours)}"
    if projection.fom:
        yield "FOM", f"about {_rounded(projection.fom)} 1/Ms"
    else:
        yield (
            "throughput",
            f"about {_rounded(projection.models_per_hour)} models an hour, if no seed is unlucky",
        )


def _table_row(projection: Projection) -> list[str]:
    system = projection.system
    return [
        *map(str, (system.nodes, system.ranks, list(system.layout.shards), system.global_batch)),
        time_in_words(projection.times.step.total_s),
        time_in_words(projection.times.epoch_s),
        _rounded(projection.fom),
        time_in_words(projection.wall_time_s) if projection.wall_time_s else "",
        _rounded(projection.node_hours),
        projection.bottleneck.resource,
    ]


def _say_study(projections: Sequence[Projection]) -> None:
    console.say(f"Estimates for {projections[0].system.problem.name}; nothing below was measured.\n")
    table = [_table_row(projection) for projection in projections]
    filled = [column for column in range(len(_COLUMNS)) if any(row[column] for row in table)]
    console.say_table(
        [_COLUMNS[column] for column in filled], ([row[column] for column in filled] for row in table)
    )
    console.say()
    console.say_rows(
        (counted(one.system.ranks, "rank"), parts_in_words(asdict(one.times.step))) for one in projections
    )
    if not all(projection.epochs for projection in projections):
        console.say_rows([("epochs", _NO_EPOCHS)])


def say_projections(projections: Sequence[Projection], assumptions: Sequence[str]) -> None:
    if projections[0].system.study:
        _say_study(projections)
    else:
        console.say_rows(_rows(projections[0]))
    console.say("\nAssumptions:")
    for assumption in assumptions:
        console.say(
            textwrap.fill(
                assumption,
                110,
                initial_indent="- ",
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
        )


def save_plot(projections: Sequence[Projection], path: Path) -> None:
    """The step by its parts, and the epoch against perfect scaling. The suffix names the format."""
    figure = plots.new_figure(9, 3.6)
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.15, top=0.8, wspace=0.25)
    figure.suptitle(f"Estimates for {projections[0].system.problem.name}, not measurements")
    steps = figure.add_subplot(1, 2, 1, xlabel="ranks", ylabel="seconds a step")
    epochs = figure.add_subplot(1, 2, 2, xlabel="ranks", ylabel="seconds an epoch")
    labels = [f"{one.system.ranks:,}" for one in projections]

    parts = [asdict(one.times.step) for one in projections]
    below = [0.0] * len(projections)
    for part, colour in zip(parts[0], plots.COLOURS, strict=True):
        seconds = [step[part] for step in parts]
        if any(seconds):
            steps.bar(labels, seconds, 0.6, below, color=colour, label=PART_NAMES[part])
            below = [bottom + height for bottom, height in zip(below, seconds, strict=True)]

    first = projections[0]
    perfect = [first.times.epoch_s * first.system.ranks / one.system.ranks for one in projections]
    epochs.plot(
        labels,
        [one.times.epoch_s for one in projections],
        marker="o",
        color=plots.COLOURS[0],
        label="estimate",
    )
    epochs.plot(labels, perfect, linestyle="--", color="0.4", label="perfect scaling")
    epochs.set_ylim(bottom=0)
    for axes in (steps, epochs):
        plots.style(axes)
        plots.legend_above(axes)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=120)
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_bytes(path, picture.getvalue())
