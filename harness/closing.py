"""The end of a campaign: its published files, its own check, and the closing table."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fractalbench import rules
from fractalbench.harness import console, description
from fractalbench.harness.campaign import Campaign
from fractalbench.harness.compliance.checker import check_result
from fractalbench.harness.compliance.formats import finding_text
from fractalbench.harness.config.faults import Fault, refusal
from fractalbench.harness.config.system import System
from fractalbench.harness.report.figures import draw_run_safely
from fractalbench.harness.results import ResultFolder
from fractalbench.harness.text import counted
from fractalbench.reference import atomic


def _shared_description(folder: ResultFolder) -> dict[str, Any]:
    """The system's description, if results of other problems rest on it."""
    others = [path for path in folder.path.parent.glob("*/summary.json") if path.parent != folder.path]
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(folder.description.read_bytes())) if others else {}
    return {}


def require_own_description(system: System, folder: ResultFolder) -> None:
    shared = _shared_description(folder)
    ours = {
        "division": system.division,
        "number_of_nodes": system.nodes,
        "status": system.description["status"],
    }
    if shared.get("accelerators_per_node", "0") != "0":
        ours["accelerators_per_node"] = 0 if system.settings.device == "cpu" else system.ranks_per_node
    for key, value in ours.items():
        if shared.get(key, str(value)) != str(value):
            message = f"other results of this system have {key} {shared[key]}, not {value}. Set system.label."
            raise refusal([Fault(system.place("label", "name"), message)])


def _publish(campaign: Campaign) -> None:
    folder, declared = campaign.folder, campaign.system.description
    campaign.publish_inputs()
    verdict = check_result(folder.path)
    if verdict.summary is None:
        return
    values = verdict.runs[0].values
    for message in description.contradictions(declared, values.get("machine", {})).values():
        console.warn(f"{message}; the measurement is published")
    shared = _shared_description(folder)
    if all(shared.get(key, value) == value for key, value in description.logged_fields(values).items()):
        folder.description.parent.mkdir(exist_ok=True)
        atomic.write_json(folder.description, description.describe(declared, values))
    if not folder.summary.exists():
        for run in range(rules.RUNS):
            draw_run_safely(folder.run(run), campaign.system.settings.target_dice)
    atomic.write_json(folder.summary, verdict.summary)
    for path in (folder.path, folder.description.parent):
        atomic.remove_abandoned(path)


def _score_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    if summary["fom"] is None:
        return [("FOM", "none: more than one run failed")]
    low, high = summary["fom_interval"]
    time = f"{summary['time_to_train_s']:.3f} s, spread {summary['spread']:.1%}"
    if summary["time_to_train_s"] != summary["measured_time_s"]:
        time += f" (measured {summary['measured_time_s']:.3f} s, scaled to the reference's epochs)"
    rows = [
        ("time to train", time),
        ("epochs", f"{summary['epochs']:.2f}, convergence {summary['convergence']}"),
    ]
    if summary["step_time_s"]:
        rows.append(
            ("step", f"{1000 * summary['step_time_s']:.1f} ms, {summary['voxels_per_s']:.3g} voxels/s")
        )
    if (slowest := summary["slowest_rank"]) and summary["layout"]["ranks"] > 1:
        rows.append(
            (
                "slowest rank",
                f"{slowest['rank']} on {slowest['host']}, {slowest['excess']:+.1%} on the median",
            )
        )
    interval = f"95% interval {low:.6g} to {f'{high:.6g}' if high else 'unbounded'}"
    unfit = ", NOT FIT TO SUBMIT" if summary["unfit_to_submit"] else ""
    return [*rows, ("FOM", f"{summary['fom']:.6g} 1/Ms ({interval}){unfit}")]


def _show(summary: Mapping[str, Any]) -> None:
    console.say()
    console.say_table(
        ("run", "seed", "status", "epochs", "Dice", "time (s)"),
        (
            (
                str(number),
                str(run["seed"]),
                run["status"]
                + (f", in {counted(run['segments'], 'segment')}" if run["segments"] > 1 else ""),
                str(run["epochs"]),
                "" if run["dice"] is None else f"{run['dice']:.4f}",
                f"{run['time_to_train_s']:.3f}",
            )
            for number, run in enumerate(summary["runs"])
        ),
    )
    console.say()


def close(campaign: Campaign) -> int:
    """Judges the result as a reviewer would, from its files. Returns the exit status."""
    _publish(campaign)
    verdict = check_result(campaign.folder.path)
    if verdict.summary:
        _show(verdict.summary)
    for finding in verdict.findings:
        console.say(finding_text(finding))
    console.say_rows([("check", f"{'passed' if verdict.passed else 'FAILED'}: {campaign.folder.path}")])
    if verdict.summary:
        console.say_rows(_score_rows(verdict.summary))
    return 0 if verdict.passed else 1
