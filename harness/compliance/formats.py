"""The checker's verdicts as text, JSON or JUnit."""

import json
from collections.abc import Sequence
from xml.etree import ElementTree

from fractalbench.harness.compliance.checker import Verdict
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.terminal.text import figure, one_line

FORMAT_VERSION = 1


def finding_text(finding: Finding) -> str:
    place = f"{finding.file}:{finding.line}" if finding.line else str(finding.file)
    kind = "" if finding.is_fault else " (note)"
    remedy = f". {finding.remedy}" if finding.is_fault else ""
    return one_line(f"{place}: {finding.rule}{kind}: {finding.message.removesuffix('.')}{remedy}")


def _headline(verdict: Verdict) -> str:
    text = f"{'PASS' if verdict.passed else 'FAIL'} {verdict.path}"
    if verdict.passed and verdict.summary:
        summary = verdict.summary
        text += f": FOM {figure(summary['fom'])} 1/Ms, {summary['division']} division, "
        text += f"convergence {summary['convergence']}"
    return one_line(text)


def as_text(verdicts: Sequence[Verdict]) -> str:
    lines = [
        line for verdict in verdicts for line in (*map(finding_text, verdict.findings), _headline(verdict))
    ]
    passed = sum(verdict.passed for verdict in verdicts)
    return "\n".join([*lines, f"{passed} of {len(verdicts)} passed"])


def as_json(verdicts: Sequence[Verdict]) -> str:
    checked = [
        {
            "path": str(verdict.path),
            "passed": verdict.passed,
            "summary": verdict.summary,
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
        }
        for verdict in verdicts
    ]
    passed = all(verdict.passed for verdict in verdicts)
    return json.dumps({"format_version": FORMAT_VERSION, "passed": passed, "checked": checked}, indent=1)


def as_junit(verdicts: Sequence[Verdict]) -> str:
    failures = sum(not verdict.passed for verdict in verdicts)
    suite = ElementTree.Element(
        "testsuite", name="fractalbench", tests=str(len(verdicts)), failures=str(failures)
    )
    for verdict in verdicts:
        case = ElementTree.SubElement(suite, "testcase", classname="check", name=one_line(str(verdict.path)))
        if faults := [finding for finding in verdict.findings if finding.is_fault]:
            broken = ", ".join(dict.fromkeys(finding.rule for finding in faults))
            ElementTree.SubElement(case, "failure", message=broken).text = "\n".join(
                map(finding_text, faults)
            )
    return ElementTree.tostring(suite).decode()


FORMATS = {"text": as_text, "json": as_json, "junit": as_junit}
