"""The checker's verdicts, with what the gates made of them, as text, JSON or JUnit."""

import json
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from fractalbench.harness.compliance.acceptance import Judgement
from fractalbench.harness.compliance.checker import Verdict
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.terminal.text import figure, one_line

FORMAT_VERSION = 1
_JUNIT_FIGURES = ("fom", "time_to_train_s", "epochs", "epoch_time_s", "first_epoch_time_s")
_JUNIT_THROUGHPUT_FIGURES = ("models_per_hour", "epochs_per_hour", "epoch_time_s", "instances_counted")


def finding_text(finding: Finding) -> str:
    place = f"{finding.file}:{finding.line}" if finding.line else str(finding.file)
    kind = "" if finding.is_fault else " (note)"
    remedy = f". {finding.remedy}" if finding.is_fault else ""
    return one_line(f"{place}: {finding.rule}{kind}: {finding.message.removesuffix('.')}{remedy}")


def _headline(verdict: Verdict) -> str:
    text = f"{'PASS' if verdict.passed else 'FAIL'} {verdict.path}"
    if verdict.passed and verdict.summary:
        score = verdict.summary.scored
        text += f": FOM {figure(score.fom.value)} 1/Ms, {verdict.summary.division} division, "
        text += f"convergence {score.convergence}"
    elif verdict.passed and verdict.throughput:
        text += f": {verdict.throughput.headline}"
    summary = verdict.summary or verdict.throughput
    if verdict.passed and summary and summary.own_code:
        text += f", own code: {summary.own_code}"
    return one_line(text)


def _gate_lines(judgement: Judgement) -> list[str]:
    asked = [f"equal epochs  {judgement.equal_epochs}"] if judgement.equal_epochs else []
    return asked + judgement.lines()


def as_text(judgements: Sequence[Judgement]) -> str:
    lines: list[str] = []
    for judgement in judgements:
        lines += map(finding_text, judgement.verdict.findings)
        lines.append(_headline(judgement.verdict))
        lines += (f"  {line}" for line in _gate_lines(judgement))
    passed = sum(judgement.verdict.passed for judgement in judgements)
    return "\n".join([*lines, f"{passed} of {len(judgements)} passed"])


def _checked(judgement: Judgement) -> dict[str, Any]:
    verdict = judgement.verdict
    return {
        "path": str(verdict.path),
        "passed": verdict.passed,
        "summary": verdict.summary.as_json() if verdict.summary else None,
        "throughput": verdict.throughput.as_json() if verdict.throughput else None,
        "findings": [
            {
                "rule": finding.rule,
                "severity": "fault" if finding.is_fault else "note",
                "file": str(finding.file),
                "line": finding.line or None,
                "message": finding.message,
                "remedy": finding.remedy,
            }
            for finding in verdict.findings
        ],
        "equal_epochs": judgement.equal_epochs.as_json() if judgement.equal_epochs else None,
        "gates": [gate.as_json() for gate in judgement.gates],
        "remarks": list(judgement.remarks),
    }


def as_json(judgements: Sequence[Judgement]) -> str:
    passed = all(judgement.verdict.passed for judgement in judgements)
    checked = [_checked(judgement) for judgement in judgements]
    return json.dumps({"format_version": FORMAT_VERSION, "passed": passed, "checked": checked}, indent=1)


def _properties(judgement: Judgement) -> Iterator[tuple[str, Any]]:
    """The figures of the JSON form, under flat names."""
    checked = _checked(judgement)
    if checked["summary"]:
        yield from ((key, checked["summary"][key]) for key in _JUNIT_FIGURES)
    if checked["throughput"]:
        yield from ((key, checked["throughput"][key]) for key in _JUNIT_THROUGHPUT_FIGURES)
    for key, value in (checked["equal_epochs"] or {}).items():
        yield f"equal_epochs.{key}", value
    for gate in checked["gates"]:
        yield from ((f"{gate['gate']}.{key}", value) for key, value in gate.items() if key != "gate")


def as_junit(judgements: Sequence[Judgement]) -> str:
    failures = sum(not judgement.verdict.passed for judgement in judgements)
    suite = ElementTree.Element(
        "testsuite", name="fractalbench", tests=str(len(judgements)), failures=str(failures)
    )
    for judgement in judgements:
        verdict = judgement.verdict
        case = ElementTree.SubElement(suite, "testcase", classname="check", name=one_line(str(verdict.path)))
        if faults := [finding for finding in verdict.findings if finding.is_fault]:
            broken = ", ".join(dict.fromkeys(finding.rule for finding in faults))
            failure = ElementTree.SubElement(case, "failure", message=broken)
            failure.text = "\n".join(map(finding_text, faults))
        if figures := [(name, value) for name, value in _properties(judgement) if value is not None]:
            properties = ElementTree.SubElement(case, "properties")
            for name, value in figures:
                ElementTree.SubElement(properties, "property", name=name, value=json.dumps(value))
        if lines := _gate_lines(judgement):
            ElementTree.SubElement(case, "system-out").text = "\n".join(lines)
    return ElementTree.tostring(suite).decode()


FORMATS = {"text": as_text, "json": as_json, "junit": as_junit}
