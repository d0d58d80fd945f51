"""A result as `harness compare` reads it, and what differs between such results."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from fractalbench.harness.compliance.acceptance import discrediting_fault
from fractalbench.harness.compliance.checker import check_result
from fractalbench.harness.report.submitted import description_of
from fractalbench.harness.results import description
from fractalbench.harness.results.run import Run
from fractalbench.harness.scoring.summary import Summary
from fractalbench.harness.scoring.throughput import ThroughputSummary

NOT_STATED = "not stated"
_DIGEST = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b")


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(list(value) if isinstance(value, tuple) else value)


def _file_system(run: Run) -> object:
    stored = (record.value for record in run.log.all("dataset_storage") if isinstance(record.value, dict))
    return next(stored, {}).get("file_system")


def _configuration(run: Run, described: Mapping[str, Any]) -> dict[tuple[str, str], str]:
    stated = run.stated
    settings = asdict(stated.settings)
    del settings["training_seed"]
    # Free text and copies of the software's versions would only repeat or bury what matters.
    declared = {
        key: described.get(key)
        for key in description.declarable()
        if key not in ("framework", "other_software_stack", "hw_notes", "sw_notes")
    }
    groups: dict[str, Mapping[str, Any]] = {
        "settings": {
            "global_batch_size": stated.global_batch_size,
            **settings,
            "threads_per_rank": stated.threads_per_rank,
            "staged": stated.staged,
        },
        "software": {
            "implementation": stated.implementation,
            "implementation_digest": stated.implementation_digest,
            "reference_digest": stated.reference_digest,
            **stated.software,
            **{f"container {key}": value for key, value in (stated.container or {}).items()},
        },
        "hardware": {
            "number_of_nodes": stated.number_of_nodes,
            "number_of_ranks": stated.number_of_ranks,
            "file_system": _file_system(run),
            **declared,
            **stated.machine,
        },
    }
    return {
        (group, key): _text(value)
        for group, values in groups.items()
        for key, value in values.items()
        if value not in (None, "")
    }


@dataclass(frozen=True)
class Compared:
    path: Path
    flaw: str | None
    """Why its figures cannot be used. A machine that could not keep the storage rules is no flaw."""
    summary: Summary | ThroughputSummary | None = None
    """None if it has a flaw."""
    configuration: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """By group (settings, software or hardware) and key."""

    @classmethod
    def read(cls, path: Path, *, with_description: bool) -> Self:
        verdict = check_result(path)
        summary = verdict.summary or verdict.throughput
        if fault := discrediting_fault(verdict):
            return cls(path, f"{fault.rule}: {fault.message}")
        if summary is None:
            return cls(path, "it has no score")
        run = next(run for run in verdict.runs if run.has_ended)
        return cls(
            path, None, summary, _configuration(run, description_of(verdict) if with_description else {})
        )


@dataclass(frozen=True)
class Difference:
    group: str
    key: str
    values: list[str]
    """One for each result."""

    @property
    def shown(self) -> list[str]:
        """The start of a digest is enough to tell it from another."""
        return [_DIGEST.sub(r"\1...", value) for value in self.values]


def differences(results: Sequence[Compared]) -> list[Difference]:
    keys = dict.fromkeys(key for result in results for key in result.configuration)
    found = []
    for group in ("settings", "software", "hardware"):
        for key in (key for key in keys if key[0] == group):
            values = [result.configuration.get(key, NOT_STATED) for result in results]
            if len(set(values)) > 1:
                found.append(Difference(group, key[1], values))
    return found
