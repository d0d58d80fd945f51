"""The rules that tie the logs to the files and folders around them."""

import math
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fractalbench import rules
from fractalbench.harness.config import source
from fractalbench.harness.config.document import Document
from fractalbench.harness.config.system import folder_name
from fractalbench.harness.results import description, files
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.results.folder import ResultFolder
from fractalbench.harness.results.run import Run
from fractalbench.harness.terminal.text import quoted
from fractalbench.reference.runtime.errors import InputError

_REQUIRED_IN_SUMMARY = (
    "format_version",
    "problem",
    "division",
    "dataset_digest",
    "time_to_train_s",
    "fom",
    "runs",
)


def _same_name(first: object, second: object) -> bool:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", str(first)) == unicodedata.normalize("NFC", str(second))


def folders_match(run: Run, folder: ResultFolder) -> Iterator[Finding]:
    for key, path in (
        ("submission_org", folder.submitter_folder),
        ("submission_platform", folder.path.parent),
        ("problem", folder.path),
    ):
        if not _same_name(run.values[key], path.name):
            yield run.finding(
                "SUB-2", key, f"{key} is {quoted(run.values[key])}, but its folder {quoted(path.name)}"
            )


def description_matches(run: Run, folder: ResultFolder) -> Iterator[Finding]:
    path = folder.description
    try:
        described = files.read_json(path, folder.submitter_folder)
    except files.UnreadableError as error:
        yield Finding("SUB-3", path, 0, str(error))
        return
    if missing := [key for key in description.fields() if key not in described]:
        yield Finding("SUB-3", path, 0, f"these fields are missing: {', '.join(missing)}")
    for key, logged in description.logged_fields(run.values).items():
        if key in described and not _same_name(str(described[key]).strip(), logged):
            yield Finding(
                "SUB-3", path, 0, f"{key} is {quoted(described[key])}, and {quoted(logged)} in the logs"
            )
    for message in description.contradictions(described, run.values.get("machine", {})).values():
        yield Finding("SUB-3", path, 0, message)


def source_matches(run: Run, folder: ResultFolder) -> Iterator[Finding]:
    name = run.values["implementation"]
    if name == "reference":
        return
    if "/" in name or name.startswith(".") or not name.isprintable():
        yield run.finding("CODE-2", "implementation", f"{quoted(name)} cannot be the name of a folder")
        return
    try:
        if files.source_digest(folder.code(name), folder.submitter_folder) != run.values.get(
            "implementation_digest"
        ):
            yield Finding("CODE-2", folder.code(name), 0, "this source does not have the digest in the logs")
    except files.UnreadableError as error:
        yield Finding("CODE-2", folder.code(name), 0, str(error))


def _differences(stored: Any, derived: Any, where: str) -> Iterator[str]:
    if isinstance(derived, dict) and isinstance(stored, dict):
        # A summary of an earlier release lacks the keys that came later.
        for key in (key for key in derived if key in stored):
            yield from _differences(stored[key], derived[key], f"{where}.{key}".lstrip("."))
    elif isinstance(derived, list) and isinstance(stored, list) and len(stored) == len(derived):
        for index, pair in enumerate(zip(stored, derived, strict=True)):
            yield from _differences(*pair, f"{where}[{index}]")
    elif files.is_number(stored) and files.is_number(derived):
        if stored != derived and (
            isinstance(derived, int) or not math.isclose(stored, derived, rel_tol=1e-9)
        ):
            yield f"{where} is {stored}, but the logs give {derived}"
    elif stored != derived or type(stored) is not type(derived):
        yield f"{where} is {quoted(stored)}, but the logs give {quoted(derived)}"


def summary_matches(path: Path, root: Path, summaries: Sequence[Mapping[str, Any]]) -> Iterator[Finding]:
    """`summaries` are the recomputed ones that a release may have written, today's first."""
    try:
        stored = files.read_json(path, root)
    except files.UnreadableError as error:
        yield Finding("SUB-4", path, 0, str(error))
        return
    if missing := [key for key in _REQUIRED_IN_SUMMARY if key not in stored]:
        yield Finding("SUB-4", path, 0, f"these keys are missing: {', '.join(missing)}")
    differences = [list(_differences(stored, summary, "")) for summary in summaries]
    if all(differences):
        for message in differences[0] if differences else ():
            yield Finding("SUB-4", path, 0, message)


def system_file_matches(run: Run, path: Path, root: Path) -> Iterator[Finding]:
    try:
        text = source.decode(files.read_document(path, root), path.name)
        document = Document(path.name, source.parse(text, path.name), rules.schema("system"))
    except (files.UnreadableError, InputError) as error:
        yield Finding("SUB-5", path, 0, str(error))
        return
    for fault in document.faults:
        yield Finding("SUB-5", path, fault.place.line, f"{fault.place.key}: {fault.message}")
    if document.faults:
        return

    values, machine = document.values, document.values["system"]
    nodes = run.values["number_of_nodes"]
    pairs = {
        ("submitter",): (values["submitter"], run.values["submission_org"]),
        ("division",): (values.get("division", "closed"), run.values["submission_division"]),
        ("problem",): (values["problem"], run.values["problem"]),
        ("system", "name"): (folder_name(machine), run.values["submission_platform"]),
        ("system", "nodes"): (machine.get("nodes", 1), nodes),
        ("system", "ranks_per_node"): (
            machine.get("ranks_per_node", 1),
            run.values["number_of_ranks"] // nodes,
        ),
    }
    for key, value in values.get("run", {}).items():
        if key in run.values and value != "auto":
            pairs["run", key] = (value, run.values[key])
    for key, (stated, logged) in pairs.items():
        if stated != logged:
            message = f"{'.'.join(key)} is {quoted(stated)}, and {quoted(logged)} in the logs"
            yield Finding("SUB-5", path, document.place(*key).line, message)


def check_submission(
    first: Run, folder: ResultFolder, in_layout: bool, summaries: Sequence[Mapping[str, Any]]
) -> Iterator[Finding]:
    """A bare folder of logs is judged on what it has."""
    root = folder.submitter_folder if in_layout else folder.path
    if in_layout:
        for rule in (folders_match, description_matches, source_matches):
            yield from rule(first, folder)
    else:
        message = (
            "this folder is not in a submission's layout, so no system description or source was checked"
        )
        yield Finding("SUB-2", folder.path, 0, message, is_fault=False)
    if in_layout or os.path.lexists(folder.summary):
        yield from summary_matches(folder.summary, root, summaries)
    if in_layout or os.path.lexists(folder.system_file):
        yield from system_file_matches(first, folder.system_file, root)
