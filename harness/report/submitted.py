"""What a report takes from a submission besides its logs. What cannot be read is left out."""

import os
from pathlib import Path
from typing import Any

from fractalbench.harness.compliance.checker import Verdict
from fractalbench.harness.results import files
from fractalbench.harness.results.folder import ResultFolder


def _folder(verdict: Verdict) -> ResultFolder:
    return ResultFolder(Path(os.path.abspath(verdict.path)))


def description_of(verdict: Verdict) -> dict[str, Any]:
    if not verdict.is_submission:
        return {}
    folder = _folder(verdict)
    try:
        return files.read_json(folder.description, folder.submitter_folder)
    except files.UnreadableError:
        return {}


def prediction_of(verdict: Verdict) -> bytes | None:
    folder = _folder(verdict)
    try:
        return files.read_document(folder.prediction, folder.path)
    except files.UnreadableError:
        return None
