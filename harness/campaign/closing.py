"""The end of a campaign: its published files, its own check, and the closing table."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fractalbench import rules
from fractalbench.harness.campaign.campaign import Campaign
from fractalbench.harness.compliance.acceptance import Acceptance
from fractalbench.harness.compliance.checker import Verdict, check_result
from fractalbench.harness.compliance.formats import finding_text
from fractalbench.harness.config.faults import Fault, refusal
from fractalbench.harness.config.system import System
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.supervisor import launch
from fractalbench.harness.report import pages, plots, tables
from fractalbench.harness.report.figures import draw_run_safely, save
from fractalbench.harness.results import description
from fractalbench.harness.results.folder import ResultFolder
from fractalbench.harness.terminal import console
from fractalbench.harness.terminal.text import figure
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import describe
from fractalbench.reference.runtime.stop import StopRequest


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


def draw_prediction(campaign: Campaign, site: Site, stop: StopRequest) -> None:
    """No picture is worth a result, so any failure is only a warning."""
    try:
        if task := campaign.prediction_task():
            with console.following(task.title) as listener:
                outcome = launch(task, site, listener, stop)
            if outcome.status == "success":
                save(plots.prediction(outcome.measured), campaign.folder.prediction)
    except Exception as error:
        console.warn(f"the prediction was not drawn: {describe(error)}")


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


def _write_page(campaign: Campaign, verdict: Verdict) -> None:
    folder, described = (
        campaign.folder,
        description.describe(campaign.system.description, verdict.runs[0].values),
    )
    try:
        atomic.write_bytes(folder.report, pages.result_page(verdict, described, folder.prediction))
    except Exception as error:
        console.warn(f"{folder.report} was not written: {describe(error)}")


def _fom(summary: Mapping[str, Any]) -> str:
    if summary["fom"] is None:
        return "none: more than one run failed"
    unfit = ", NOT FIT TO SUBMIT" if summary["unfit_to_submit"] else ""
    return f"{figure(summary['fom'])} 1/Ms ({tables.interval(summary)}){unfit}"


def close(campaign: Campaign, acceptance: Acceptance) -> Verdict:
    """Judges the result as a reviewer would, from its files."""
    _publish(campaign)
    verdict = check_result(campaign.folder.path)
    if verdict.summary:
        _write_page(campaign, verdict)
        console.say_titled_table("", tables.RUNS, tables.run_rows(verdict.summary))
    acceptance.judge(verdict)
    for finding in verdict.findings:
        console.say(finding_text(finding))
    console.say_rows([("check", f"{'passed' if verdict.passed else 'FAILED'}: {campaign.folder.path}")])
    if verdict.summary:
        console.say_rows([*tables.facts(verdict.summary), ("FOM", _fom(verdict.summary))])
    return verdict
