"""The end of a throughput measurement: its published files, its own check, and the closing table."""

from fractalbench.harness.campaign.closing import apply_gates, publish_description, publish_summary
from fractalbench.harness.compliance.acceptance import Acceptance
from fractalbench.harness.compliance.checker import Verdict, check_result
from fractalbench.harness.config.system import System
from fractalbench.harness.report import throughput, throughput_page
from fractalbench.harness.results import description
from fractalbench.harness.results.folder import ResultFolder
from fractalbench.harness.results.run import Run
from fractalbench.harness.scoring.throughput import ThroughputSummary
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import describe


def _first_whole_run(verdict: Verdict) -> Run:
    return next(run for run in verdict.runs if run.has_ended)


def _publish(system: System, folder: ResultFolder) -> None:
    verdict = check_result(folder.path)
    if verdict.throughput is None:
        return
    publish_description(system, folder, _first_whole_run(verdict).stated)
    publish_summary(folder, verdict.throughput.as_json())


def _write_page(system: System, folder: ResultFolder, verdict: Verdict, summary: ThroughputSummary) -> None:
    """No page is worth a result, so any failure is only a warning."""
    try:
        run = _first_whole_run(verdict)
        described = description.describe(system.description, run.stated)
        page = throughput_page.result_page(summary, verdict.findings, described, run.stated)
        atomic.write_bytes(folder.report, page)
    except Exception as error:
        console.warn(f"{folder.report} was not written: {describe(error)}")


def close_throughput(system: System, folder: ResultFolder, acceptance: Acceptance) -> bool:
    """Judges the result as a reviewer would, from its files, and says whether it passed."""
    _publish(system, folder)
    verdict = check_result(folder.path)
    summary = verdict.throughput
    if summary:
        _write_page(system, folder, verdict, summary)
        throughput.say_instances(summary)
    rows = apply_gates(verdict, folder, acceptance)
    console.say_rows(rows + (throughput.closing_rows(summary) if summary else []))
    return verdict.passed
