"""The checker: finds what there is to check below a path, and applies every rule to it."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fractalbench import rules
from fractalbench.harness.compliance.campaign_rules import check_campaign
from fractalbench.harness.compliance.log_rules import broken_storage_rules, check_run
from fractalbench.harness.compliance.submission_rules import check_submission
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.results.folder import ResultFolder
from fractalbench.harness.results.log import read_log
from fractalbench.harness.results.power import run_energies
from fractalbench.harness.results.run import Run, other_benchmark, read_run
from fractalbench.harness.scoring import convergence
from fractalbench.harness.scoring.summary import summarise
from fractalbench.reference.runtime.errors import InputError, describe

MAX_DEPTH = 16
MAX_LOGS = 100
_MOST_OF_A_KIND = 25
_RESULT_LOG = re.compile(r".*result_\d+\.(txt|log)")


@dataclass
class Verdict:
    path: Path
    findings: list[Finding] = field(default_factory=list)
    summary: dict[str, Any] | None = None
    """Recomputed from the logs, if they are five whole runs."""
    runs: list[Run] = field(default_factory=list)
    is_submission: bool = False
    """Whether it is in the layout of one, so that its description and source were checked too."""

    @property
    def passed(self) -> bool:
        return not any(finding.is_fault for finding in self.findings)

    def add(self, findings: Iterable[Finding]) -> None:
        seen = Counter((finding.rule, finding.file) for finding in self.findings)
        for finding in findings:
            kind = (finding.rule, finding.file)
            seen[kind] += 1
            if seen[kind] <= _MOST_OF_A_KIND:
                self.findings.append(finding)
            elif seen[kind] == _MOST_OF_A_KIND + 1:
                self.findings.append(Finding(*kind, finding.line, "more of this kind follow from here"))


def _check_log(verdict: Verdict, path: Path, root: Path) -> None:
    log = read_log(path, root)
    if other := other_benchmark(log):
        verdict.add([other, *(finding for finding in log.findings if finding.is_fault)])
    elif not log.count:
        verdict.add(log.findings)
    else:
        verdict.runs.append(read_run(log))
        verdict.add(check_run(verdict.runs[-1]))


def _score(verdict: Verdict, root: Path) -> list[dict[str, Any]]:
    """Returns the summaries that an honest result may hold."""
    runs = verdict.runs
    if len(runs) != rules.RUNS or not all(
        run.is_complete and run.timeline.stop and run.timeline.seconds > 0 for run in runs
    ):
        return []
    point = convergence.point_for(runs[0].problem.name, runs[0].values["global_batch_size"])
    energies, notes = run_energies(runs, ResultFolder(verdict.path), root)
    verdict.add(notes)
    unfit = broken_storage_rules(runs)
    summary = verdict.summary = summarise(runs, point, energies, unfit)
    if summary["fom"] is None:
        failed = sum(not run.succeeded for run in runs)
        verdict.add([Finding("SCORE-5", verdict.path, 0, f"{failed} runs failed, so there is no score")])
    if point and summary["convergence"] == "too fast":
        message = f"the runs took {summary['epochs']:.2f} epochs, and under {point.limit:.2f} is too fast"
        verdict.add([Finding("SCORE-6", verdict.path, 0, message)])
    # The points may have been measured after the result was made.
    return [summary, summarise(runs, None, energies, unfit)]


def check_result(path: Path, logs: Sequence[str] | None = None) -> Verdict:
    verdict, folder = Verdict(path), ResultFolder(Path(os.path.abspath(path)))
    in_layout = folder.is_in_layout and (
        folder.path.name in rules.problems() or os.path.lexists(folder.submitter_folder / "systems")
    )
    verdict.is_submission, root = in_layout, folder.submitter_folder if in_layout else path
    names = sorted(filter(_RESULT_LOG.fullmatch, os.listdir(path)) if logs is None else logs)
    for name in names[:MAX_LOGS]:
        _check_log(verdict, path / name, root)
        del verdict.runs[2 * rules.RUNS :]
    verdict.runs.sort(key=lambda run: run.values.get("run", rules.RUNS))
    if verdict.runs or not names:
        verdict.add(check_campaign(verdict.runs, path))
    summaries = _score(verdict, root)
    if first := next((run for run in verdict.runs if run.is_complete), None):
        verdict.add(check_submission(first, folder, in_layout, summaries))
    return verdict


def _is_apart(entry: os.DirEntry[str], siblings: set[str]) -> bool:
    """A submitter's source and replaced campaigns are no results."""
    return entry.name.startswith(".") or (entry.name in ("code", "earlier") and "results" in siblings)


def _walk(root: Path) -> Iterator[Verdict]:
    pending = [(root, 0)]
    while pending:
        folder, depth = pending.pop()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name, reverse=True)
        except OSError as error:
            yield Verdict(folder, [Finding("SUB-1", folder, 0, f"it cannot be read: {error.strerror}")])
            continue
        names = {entry.name for entry in entries}
        if any(map(_RESULT_LOG.fullmatch, names)) or "summary.json" in names:
            try:
                yield check_result(folder)
            except Exception as error:  # Whatever one submission holds, the others are still checked.
                yield Verdict(
                    folder, [Finding("SUB-1", folder, 0, f"it cannot be checked: {describe(error)}")]
                )
        for entry in entries:
            path = folder / entry.name
            if _is_apart(entry, names):
                continue
            if entry.is_symlink() and os.path.isdir(path):
                yield Verdict(
                    path, [Finding("SUB-1", path, 0, "this is a link to a folder, and is not followed")]
                )
            elif entry.is_dir(follow_symlinks=False):
                if depth == MAX_DEPTH:
                    yield Verdict(path, [Finding("SUB-1", path, 0, f"it is over {MAX_DEPTH} folders deep")])
                else:
                    pending.append((path, depth + 1))


def _check_path(path: Path) -> Iterator[Verdict]:
    if not path.is_dir():
        _check_log(verdict := Verdict(path), path, Path(os.path.realpath(path)))
        yield verdict
        return
    found = False
    for verdict in _walk(path):
        found = True
        yield verdict
    if not found:
        if logs := [name for name in os.listdir(path) if name.endswith((".txt", ".log", ".out"))]:
            yield check_result(path, logs)
        else:
            yield Verdict(path, [Finding("SUB-1", path, 0, "there is no log or result here")])


def check_paths(paths: Sequence[Path]) -> list[Verdict]:
    """The verdicts keep no runs, so that memory does not grow with the number of results."""
    if missing := [str(path) for path in paths if not os.path.lexists(path)]:
        raise InputError(f"{', '.join(missing)}: no such file or folder. Check the path.")
    verdicts: dict[str, Verdict] = {}
    campaigns: dict[str, Path] = {}
    for path in paths:
        for verdict in _check_path(path):
            verdict.runs = []
            if verdicts.setdefault(os.path.abspath(verdict.path), verdict) is verdict and verdict.summary:
                first = campaigns.setdefault(verdict.summary["campaign"], verdict.path)
                if first != verdict.path:
                    verdict.add([Finding("SCORE-4", verdict.path, 0, f"{first} is the same campaign")])
    return list(verdicts.values())
