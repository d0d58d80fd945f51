"""A run's energy, from each node's power records. What the readings do not cover is never estimated."""

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from fractalbench.harness.results import files
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.results.folder import POWER_NAME, ResultFolder
from fractalbench.harness.results.log import MAX_LOG_BYTES, whole_records
from fractalbench.harness.results.run import Run
from fractalbench.harness.terminal.text import quoted

MAX_GAP_MS = 5000
MAX_READINGS = 1_000_000
_MAX_WATTS = 1e9

# The time in milliseconds, and the watts.
Reading = tuple[float, float]


class _NotCoveredError(Exception):
    pass


def joules(readings: Sequence[Reading], start_ms: float, stop_ms: float) -> float | None:
    """As in MLPerf, a reading stands for the time since the one before. None if they leave a gap."""
    first = bisect.bisect_right(readings, start_ms, key=lambda reading: reading[0]) - 1
    last = bisect.bisect_left(readings, stop_ms, key=lambda reading: reading[0])
    if first < 0 or last == len(readings):
        return None
    total = 0.0
    for (before, _), (now, watts) in itertools.pairwise(readings[first : last + 1]):
        if now - before > MAX_GAP_MS:
            return None
        total += watts * (min(now, stop_ms) - max(before, start_ms)) / 1000
    return total


def _readings(path: Path, root: Path) -> Iterator[Reading]:
    try:
        with files.open_within(path, root, MAX_LOG_BYTES) as file:
            readings = (record for record in whole_records(file) if record.key == "power_reading")
            for record in itertools.islice(readings, MAX_READINGS):
                if not files.is_number(record.value) or not 0 < record.value < _MAX_WATTS:
                    raise _NotCoveredError(
                        f"line {record.line} of {path.name} reads {quoted(record.value)} W"
                    )
                yield record.time_ms, record.value
    except (files.UnreadableError, OSError) as error:
        raise _NotCoveredError(f"{path.name}: {error}") from error


def _energy(run: Run, folder: Path, root: Path) -> float:
    spans = [(one.start.time_ms, one.end.time_ms) for one in run.timeline.segments if one.end]
    if len(spans) < len(run.timeline.segments):
        raise _NotCoveredError("a segment was killed, and its meters with it")
    try:
        names = sorted(filter(POWER_NAME.fullmatch, os.listdir(folder)))
    except OSError as error:
        raise _NotCoveredError(f"the readings cannot be listed: {error.strerror}") from error
    by_node = []
    for name in names:
        readings = sorted(_readings(folder / name, root))
        by_node.append([joules(readings, *span) for span in spans])
    nodes = run.stated.number_of_nodes
    total = 0.0
    for number in range(len(spans)):
        covered = [energy for node in by_node if (energy := node[number]) is not None]
        if len(covered) != nodes:
            raise _NotCoveredError(f"the readings of {len(covered)} node(s) cover a run on {nodes}")
        total += sum(covered)
    return total


def run_energies(
    runs: Sequence[Run], folder: ResultFolder, root: Path
) -> tuple[list[float | None], list[Finding]]:
    """Joules for each run, and a note for each that was metered and has none."""
    energies: list[float | None] = [None] * len(runs)
    notes = []
    for index, run in enumerate(runs):
        readings = folder.power(run.stated.run)
        if os.path.lexists(readings.parent):
            try:
                energies[index] = _energy(run, readings, root)
            except _NotCoveredError as error:
                notes.append(Finding("POWER-1", readings, 0, f"there is no energy figure: {error}", False))
    return energies, notes
