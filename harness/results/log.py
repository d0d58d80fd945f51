"""Reads MLLOG files as clusters leave them: among console text, with rank prefixes, in any line ending."""

import codecs
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from fractalbench import rules
from fractalbench.harness.results import files
from fractalbench.harness.results.findings import Finding

MAX_LOG_BYTES = 1 << 30
MAX_RECORD_BYTES = 1 << 16
MAX_KEPT_RECORDS = 150_000
MAX_KEPT_BYTES = 40 << 20
MAX_NESTING = 20
_MAX_LARGE_RECORD_BYTES = 2 << 20
_ORDINARY_RECORD_BYTES = 600
_MAX_FINDINGS = 20
_MAX_TIME_MS = 10**14
_CHUNK = 1 << 20
MARKER = ":::MLLOG"

PHASES = ("epoch_start", "epoch_stop", "eval_start", "eval_accuracy", "eval_stop")
TIMELINE_KEYS = frozenset(
    {"init_start", "init_stop", "run_start", "run_stop", "segment_start", "segment_stop", *PHASES}
    | {"progress", "checkpoint", "first_losses", "cache_clear", "dataset_storage"}
)
_DIGESTED_KEYS = ("campaign", "previous_log_digest", "seed", "weights_digest")
_DIGESTED_EVENTS = ("run_start", "segment_start", "segment_stop", "eval_accuracy", "run_stop")
_ABSOLUTE_PATH = re.compile(r'[:,\[] ?"(/[^"/]+/|[A-Za-z]:\\\\)')


@dataclass(frozen=True, slots=True)
class Record:
    index: int
    """Gives the order, which lines do not where several records share one."""
    line: int
    time_ms: float
    key: str
    value: Any
    metadata: dict[str, Any]


@dataclass
class Log:
    path: Path
    records: list[Record] = field(default_factory=list)
    """Those whose keys the rules know."""
    count: int = 0
    """Of all records."""
    findings: list[Finding] = field(default_factory=list)

    def all(self, key: str) -> list[Record]:
        return [record for record in self.records if record.key == key]

    def digest(self) -> str:
        """Of the records that decide a run's score, so that no change of form alters it."""
        stated = {record.key: str(record.value) for record in self.records if record.key in _DIGESTED_KEYS}
        events = [
            [record.key, round(record.time_ms), record.value]
            for record in self.records
            if record.key in _DIGESTED_EVENTS
        ]
        return hashlib.sha256(json.dumps([stated, events], sort_keys=True).encode()).hexdigest()


@cache
def _known_keys() -> frozenset[str]:
    return TIMELINE_KEYS | frozenset(rules.schema("log")["properties"])


def _candidates(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """The line number and the text after each marker. Memory stays bounded however long a line is."""
    chunk = file.read(_CHUNK)
    wide = chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    decoder = codecs.getincrementaldecoder("utf-16" if wide else "utf-8")(errors="replace")
    text, line = "", 1
    while chunk:
        text += decoder.decode(chunk)
        chunk = file.read(_CHUNK)
        # What lies past `safe` may be the start of a record that goes on in the next chunk.
        safe, counted = max(0, len(text) - 2 * MAX_RECORD_BYTES) if chunk else len(text), 0
        while (start := text.find(MARKER, counted, safe + len(MARKER) - 1)) >= 0:
            line += text.count("\n", counted, start)
            counted = start + len(MARKER)
            end = text.find("\n", counted, counted + MAX_RECORD_BYTES)
            yield line, text[counted : end if end >= 0 else counted + MAX_RECORD_BYTES]
        safe = max(safe, counted)
        line += text.count("\n", counted, safe)
        text = text[safe:]


def _depth(value: object) -> int:
    level, depth = [value], 0
    while level := [
        item
        for node in level
        if isinstance(node, dict | list)
        for item in (node.values() if isinstance(node, dict) else node)
    ]:
        depth += 1
    return depth


def _parse(index: int, line: int, text: str) -> tuple[Record, int]:
    """Raises ValueError. Console text may follow the record on its line."""
    try:
        content, length = files.DECODER.raw_decode(text := text.lstrip())
    except (ValueError, RecursionError) as error:
        raise ValueError("is cut off, too long or not JSON") from error
    if not isinstance(content, dict) or not isinstance(content.get("key"), str):
        raise ValueError("has no key")
    if (
        text.count("[", 0, length) + text.count("{", 0, length) > MAX_NESTING
        and _depth(content) > MAX_NESTING
    ):
        raise ValueError("is nested too deeply")
    time_ms, metadata = content.get("time_ms", ""), content.get("metadata") or {}
    if not files.is_number(time_ms) or not 0 <= time_ms < _MAX_TIME_MS:
        raise ValueError("has a time_ms that is not a time")
    if not isinstance(metadata, dict):
        raise ValueError("has metadata that is not an object")
    metadata = {name: value for name, value in metadata.items() if name not in ("file", "lineno")}
    return Record(index, line, time_ms, content["key"], content.get("value"), metadata), length


def whole_records(file: BinaryIO) -> Iterator[Record]:
    """Of any key, passing over what cannot be read."""
    for index, (line, text) in enumerate(_candidates(file)):
        with suppress(ValueError):
            yield _parse(index, line, text)[0]


def _read(log: Log, file: BinaryIO) -> None:
    known, kept_bytes, large_bytes, leaks, foreign = _known_keys(), 0, 0, False, False
    for line, text in _candidates(file):
        # The marker in a sentence or a script's echo is console text.
        if not text.lstrip().startswith("{") and text.strip():
            continue
        try:
            record, length = _parse(log.count, line, text)
        except ValueError as error:
            log.findings.append(Finding("LOG-1", log.path, line, f"this record {error}"))
            if len(log.findings) > _MAX_FINDINGS:
                return
            continue
        log.count += 1
        if not leaks and (leaks := bool(_ABSOLUTE_PATH.search(text, 0, length))):
            log.findings.append(Finding("LOG-4", log.path, line, "this record holds an absolute path", False))
        if record.key in known:
            log.records.append(record)
            kept_bytes, foreign = kept_bytes + length, False
            large_bytes += length if length > _ORDINARY_RECORD_BYTES else 0
        else:
            # Records of other keys only show that the run was alive, so a stretch of them is kept as one.
            sign = Record(record.index, line, record.time_ms, "other", None, {})
            log.records[len(log.records) - foreign :], foreign = [sign], True
        if (
            len(log.records) > MAX_KEPT_RECORDS
            or kept_bytes > MAX_KEPT_BYTES
            or large_bytes > _MAX_LARGE_RECORD_BYTES
        ):
            log.findings.append(
                Finding("LOG-1", log.path, line, "the log passes the limits on its records here")
            )
            return


def read_log(path: Path, root: Path) -> Log:
    """Never raises: what cannot be read is a finding."""
    log = Log(path)
    try:
        with files.open_within(path, root, MAX_LOG_BYTES) as file:
            _read(log, file)
    except (files.UnreadableError, OSError) as error:
        log.findings.append(Finding("LOG-1", path, 0, str(error)))
    if not log.count and not log.findings:
        log.findings.append(Finding("LOG-1", path, 0, "there are no MLLOG records"))
    return log
