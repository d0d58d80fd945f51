"""What a result says of its inputs: the resolved system file, a vendor's source, and each log's header."""

import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import yaml

from fractalbench import rules
from fractalbench.harness.campaign.state import CampaignState
from fractalbench.harness.config.system import System
from fractalbench.harness.results import files
from fractalbench.harness.results.folder import ResultFolder
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import InputError


def _copy_source(source: Path, target: Path, digest: str) -> None:
    if target.exists():
        if files.source_digest(target, target) != digest:
            raise InputError(
                f"{target} holds another version of this source, which other results may need. "
                f"Rename {source}, or move that folder away."
            )
        return
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    # Listed first, since the results may lie within the source.
    for path in list(files.source_files(source)):
        copy = draft / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    os.rename(draft, target)


def publish_inputs(system: System, folder: ResultFolder, state: CampaignState) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    text = yaml.safe_dump(system.published(), sort_keys=False, allow_unicode=True, encoding="utf-8")
    atomic.write_bytes(folder.system_file, text)
    if vendor := system.implementation:
        _copy_source(vendor.source, folder.code(vendor.name), state.choices["implementation.source"])


def log_header(system: System, state: CampaignState, run: int, previous_digest: str | None) -> dict[str, Any]:
    """The records that the implementation copies into the log of a run."""
    image = {
        key.removeprefix("container."): value
        for key, value in state.choices.items()
        if key.startswith("container.")
    }
    header = {
        "submission_benchmark": rules.BENCHMARK,
        "submission_org": system.submitter,
        "submission_division": system.division,
        "submission_status": system.description["status"],
        "submission_platform": system.folder_name,
        "problem": system.problem.name,
        "campaign": state.id,
        "run": run,
        "previous_log_digest": previous_digest,
        "container": image or None,
        "study": system.study,
        "staged": system.stage_dir is not None,
        "implementation": "reference",
    }
    if vendor := system.implementation:
        header["implementation"] = vendor.name
        header["implementation_digest"] = state.choices["implementation.source"]
    if system.instances:
        header["throughput"] = {"instances": system.instances, "nodes": system.nodes, "ranks": system.ranks}
    return header
