"""Finding the results below a path, among whatever archivers and editors have left there."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fractalbench.harness.results.files import is_side_file
from fractalbench.harness.results.findings import Finding

MAX_DEPTH = 16
_RESULT_LOG = re.compile(r".*result_\d+\.(txt|log)")
_ARCHIVES = (".tar", ".tgz", ".txz", ".tbz2", ".gz", ".xz", ".bz2", ".zst", ".zip", ".7z")


def is_archive(name: str) -> bool:
    return name.lower().endswith(_ARCHIVES)


def names_in(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not is_side_file(name))


def result_logs(names: Iterable[str]) -> list[str]:
    return [name for name in names if _RESULT_LOG.fullmatch(name)]


def holds_logs(folder: Path) -> bool:
    """False also of a file, and of a folder that cannot be read."""
    try:
        return bool(result_logs(names_in(folder)))
    except OSError:
        return False


def other_logs(names: Iterable[str]) -> list[str]:
    """Such as the output files of batch jobs."""
    return [name for name in names if name.endswith((".txt", ".log", ".out"))]


def find_results(root: Path) -> Iterator[Path | Finding]:
    """Each folder that holds a result, and a finding for each that cannot be entered."""
    pending = [(root, 0)]
    while pending:
        folder, depth = pending.pop()
        try:
            names = names_in(folder)
        except OSError as error:
            yield Finding("SUB-1", folder, 0, f"it cannot be read: {error.strerror}")
            continue
        if result_logs(names) or "summary.json" in names:
            yield folder
        # A submitter's source and replaced campaigns are no results.
        apart = ("code", "earlier") if "results" in names else ()
        for name in reversed(names):
            path = folder / name
            if name in apart or not os.path.isdir(path):
                continue
            if os.path.islink(path):
                yield Finding("SUB-1", path, 0, "this is a link to a folder, and is not followed")
            elif depth == MAX_DEPTH:
                yield Finding("SUB-1", path, 0, f"it is over {MAX_DEPTH} folders deep")
            else:
                pending.append((path, depth + 1))
