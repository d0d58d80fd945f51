"""The HTML pages. Each is one file that loads nothing and runs nothing."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from fractalbench import rules
from fractalbench.harness.compliance.checker import Verdict
from fractalbench.harness.report import plots, tables
from fractalbench.harness.report.leaderboard import Board, Leaderboard
from fractalbench.harness.terminal.text import figure, one_line


def _as_text(value: object) -> object:
    """Control characters are spelt out; Jinja then escapes the rest."""
    return one_line(value) if type(value) is str and not value.isprintable() else value


def _render(name: str, **values: Any) -> bytes:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, finalize=_as_text, trim_blocks=True
    )
    shared = {"tables": tables, "plots": plots, "figure": figure, "rules_version": rules.VERSION}
    return environment.get_template(name).render(shared | values).encode()


def _listed(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        (
            key,
            ", ".join(f"{name} {item}" for name, item in value.items()) if isinstance(value, dict) else value,
        )
        for key, value in values.items()
        if value not in ("", None)
    ]


def result_page(verdict: Verdict, description: Mapping[str, Any], picture: Path) -> bytes:
    runs, values = verdict.runs, verdict.runs[0].values
    keys = [key for key in rules.schema("settings")["properties"] if key != "training_seed"]
    software = (
        "software",
        "container",
        "implementation",
        "implementation_digest",
        "reference_digest",
        "dataset_digest",
    )
    return _render(
        "result.html",
        verdict=verdict,
        summary=verdict.summary,
        middle_run=sorted(runs, key=lambda run: run.timeline.seconds)[len(runs) // 2],
        picture=base64.b64encode(picture.read_bytes()).decode() if picture.exists() else None,
        system=_listed({key: value for key, value in description.items() if key != "other_software_stack"}),
        software=_listed({key: values.get(key) for key in software}),
        settings=_listed({key: values[key] for key in keys}),
    )


def _bars(board: Board) -> list[tuple[float, float, float]]:
    """For each entry, its FOM and the ends of its interval, in per cent of the column's width."""
    marks = [(entry.summary["fom"], *entry.summary["fom_interval"]) for entry in board.entries]
    # One wild interval must not shrink all bars to nothing. It runs to the edge, as one without an end does.
    best = marks[0][0]
    full = 1.05 * min(4 * best, max(high or best for _, _, high in marks))
    return [
        (100 * fom / full, 100 * low / full, 100 * min(1, (high or full) / full)) for fom, low, high in marks
    ]


def leaderboard_page(leaderboard: Leaderboard) -> bytes:
    return _render("leaderboard.html", leaderboard=leaderboard, bars=_bars)
