"""The end of a campaign: its published files, its own check, and the closing table."""

import json
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fractalbench import rules
from fractalbench.harness.compliance.acceptance import Acceptance
from fractalbench.harness.compliance.checker import Verdict, check_result
from fractalbench.harness.compliance.formats import finding_text
from fractalbench.harness.config.faults import Fault, refusal
from fractalbench.harness.config.system import System
from fractalbench.harness.report import pages, plots, tables
from fractalbench.harness.report.figures import draw_run_safely, save
from fractalbench.harness.report.studies import find_studies
from fractalbench.harness.report.submitted import prediction_of
from fractalbench.harness.results import description
from fractalbench.harness.results.folder import ResultFolder
from fractalbench.harness.results.values import RunValues
from fractalbench.harness.scoring.estimate import describe_interval
from fractalbench.harness.scoring.summary import Summary
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.text import figure
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import describe


def _shared_description(folder: ResultFolder) -> dict[str, Any]:
    """The system's description, if other results rest on it."""
    others = [path for path in folder.path.parent.glob("*/summary.json") if path.parent != folder.path]
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(folder.description.read_bytes())) if others else {}
    return {}


def require_own_description(system: System, folder: ResultFolder) -> None:
    """Refuses a campaign that would contradict the description which other results of the system rest on."""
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


def save_prediction(measured: Mapping[str, Any], folder: ResultFolder) -> None:
    """From the outcome of a `predict` job."""
    save(plots.prediction(measured), folder.prediction)


def publish_description(system: System, folder: ResultFolder, stated: RunValues) -> None:
    """Writes systems/NAME.json, unless that would contradict other results of the system."""
    for message in description.refuted(system.description, stated).values():
        console.warn(f"{message}; that claim is not published")
    shared = _shared_description(folder)
    if all(shared.get(key, value) == value for key, value in description.logged_fields(stated).items()):
        folder.description.parent.mkdir(exist_ok=True)
        atomic.write_json(folder.description, description.describe(system.description, stated))


def publish_summary(folder: ResultFolder, content: Mapping[str, Any]) -> None:
    """Also removes the temporary files that a killed harness left among the published ones."""
    atomic.write_json(folder.summary, content)
    for path in (folder.path, folder.description.parent):
        atomic.remove_abandoned(path)


def _publish(system: System, folder: ResultFolder) -> None:
    verdict = check_result(folder.path)
    if verdict.summary is None:
        return
    publish_description(system, folder, verdict.runs[0].stated)
    if not folder.summary.exists():
        for run in range(rules.RUNS):
            draw_run_safely(folder.run(run), system.settings.target_dice)
    publish_summary(folder, verdict.summary.as_json())


def _write_page(system: System, folder: ResultFolder, verdict: Verdict) -> None:
    """No page is worth a result, so any failure is only a warning."""
    try:
        described = description.describe(system.description, verdict.runs[0].stated)
        atomic.write_bytes(folder.report, pages.result_page(verdict, described, prediction_of(verdict)))
    except Exception as error:
        console.warn(f"{folder.report} was not written: {describe(error)}")


def _fom(summary: Summary) -> str:
    if summary.score is None:
        return "none: more than one run failed"
    unfit = ", NOT FIT TO SUBMIT" if summary.unfit_to_submit else ""
    return f"{figure(summary.score.fom.value)} 1/Ms ({describe_interval(summary.score.fom)}){unfit}"


def apply_gates(verdict: Verdict, folder: ResultFolder, acceptance: Acceptance) -> list[tuple[str, str]]:
    """Adds their findings to the verdict and prints all. Returns the first rows of the closing table."""
    keeps_the_rules = verdict.passed
    judgement = acceptance.judge(verdict)
    for finding in verdict.findings:
        console.say(finding_text(finding))
    check = f"{'passed' if verdict.passed else 'FAILED'}: {folder.path}"
    if keeps_the_rules and not verdict.passed:
        check += " keeps the rules, but did not pass a gate"
    return [("check", check), *judgement.rows()]


def close_result(system: System, folder: ResultFolder, acceptance: Acceptance) -> Verdict:
    """Publishes a finished campaign, and judges it as a reviewer would, from its files."""
    _publish(system, folder)
    verdict = check_result(folder.path)
    summary = verdict.summary
    if summary:
        _write_page(system, folder, verdict)
        tables.run_table(summary).say()
    rows = apply_gates(verdict, folder, acceptance)
    if summary:
        rows += tables.facts(summary, acceptance.equal_epochs)
        if reason := tables.wide_spread(summary):
            rows.append(("wide spread", reason))
        # Scripts read the FOM from the last line.
        rows.append(("FOM", _fom(summary)))
    console.say_rows(rows)
    return verdict


def close_study(verdicts: Sequence[Verdict], results: Path) -> None:
    console.say()
    for study in find_studies(one.summary for one in verdicts if one.summary and one.summary.score):
        tables.study_table(study).say(tables.study_title(study))
    console.say(f"For the plots: {shlex.join(['harness', 'report', str(results)])}")
