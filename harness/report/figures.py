"""The figures of one run, drawn from its train_stats.csv."""

import csv
import io
from pathlib import Path
from typing import TYPE_CHECKING

from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import atomic, caches
from fractalbench.reference.runtime.errors import describe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TRAINING, _VALIDATION = "#0072b2", "#d55e00"
# File name, title, label of the y axis, and for each line its column, label and colour.
_FIGURES = (
    ("train_loss", "Training loss", "loss", [("overall_loss", "training", _TRAINING)]),
    ("val_loss", "Validation loss", "loss", [("val_loss_avg", "validation", _VALIDATION)]),
    (
        "val_dice",
        "Validation Dice",
        "Dice",
        [("val_dice", "validation", _VALIDATION), ("train_dice", "training (soft)", _TRAINING)],
    ),
    (
        "epoch_time",
        "Time per epoch",
        "seconds",
        [
            ("epoch_duration", "whole epoch", _TRAINING),
            ("validation_duration", "its validation", _VALIDATION),
        ],
    ),
)


def save(figure: "Figure", path: Path) -> Path:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_bytes(path, picture.getvalue())
    return path


def run_figures(rows: list[dict[str, str]], target: float) -> dict[str, "Figure"]:
    caches.redirect()
    from matplotlib.figure import Figure  # Slow to import.
    from matplotlib.ticker import MaxNLocator

    epochs, figures = [int(row["epoch"]) for row in rows], {}
    for name, title, unit, lines in _FIGURES:
        figure = figures[name] = Figure(figsize=(6, 3.6))
        figure.subplots_adjust(left=0.11, right=0.97, bottom=0.14, top=0.9)
        axes = figure.add_subplot(title=title, xlabel="epoch", ylabel=unit, xlim=(0.5, epochs[-1] + 0.5))
        for column, label, colour in lines:
            values = [float(row[column]) for row in rows]
            axes.plot(epochs, values, marker="o" if len(rows) < 50 else "", color=colour, label=label)
        if name == "val_dice":
            axes.axhline(target, color="0.3", linestyle="--", linewidth=1, label=f"target {target:g}")
        axes.set_ylim(0, 1.04 if name == "val_dice" else axes.get_ylim()[1] * 1.08)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if len(lines) > 1:
            axes.legend(frameon=False)
    return figures


def draw_run_safely(run_folder: Path, target: float) -> None:
    """No figure is worth a run, so any failure is only a warning."""
    try:
        with open(run_folder / "train_stats.csv", newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        for name, figure in (run_figures(rows, target) if rows else {}).items():
            save(figure, run_folder / "figures" / f"{name}.png")
    except FileNotFoundError:
        return
    except Exception as error:
        console.warn(f"the figures of {run_folder} were not drawn: {describe(error)}")
