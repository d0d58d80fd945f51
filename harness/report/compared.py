"""A result as `harness compare` reads it, and what differs between such results."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from fractalbench.harness.compliance.checker import check_result
from fractalbench.harness.report.submitted import description_of
from fractalbench.harness.results import description
from fractalbench.harness.results.values import RunValues
from fractalbench.harness.scoring.summary import Summary

NOT_STATED = "not stated"
_DIGEST = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b")


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(list(value) if isinstance(value, tuple) else value)


def _configuration(stated: RunValues, described: Mapping[str, Any]) -> dict[tuple[str, str], str]:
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
    summary: Summary | None
    configuration: Mapping[tuple[str, str], str]
    """By group (settings, software or hardware) and key."""
    flaw: str | None
    """Why its figures cannot be used. A machine that could not keep the storage rules is no flaw."""

    @classmethod
    def read(cls, path: Path, *, with_description: bool) -> Self:
        verdict = check_result(path)
        summary = verdict.summary
        excused = summary.unfit_to_submit if summary else ()
        faults = [one for one in verdict.findings if one.is_fault and one.rule not in excused]
        if faults:
            return cls(path, summary, {}, f"{faults[0].rule}: {faults[0].message}")
        if summary is None:
            return cls(path, None, {}, "it has no score")
        described = description_of(verdict) if with_description else {}
        configuration = _configuration(verdict.runs[0].stated, described)
        for record in verdict.runs[0].log.all("dataset_storage"):
            if isinstance(record.value, dict):
                configuration["hardware", "file_system"] = str(record.value.get("file_system"))
        return cls(path, summary, configuration, None)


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
