"""Opening a stranger's files: only regular ones, only within the submission, only up to a size."""

import hashlib
import json
import math
import os
import stat
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

MAX_DOCUMENT_BYTES = 1 << 20
MAX_SOURCE_FILES = 100_000
MAX_SOURCE_BYTES = 1 << 30


class UnreadableError(Exception):
    pass


def _finite(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


# What no arithmetic should meet, such as NaN or a number of 400 digits, stays text and fails as a wrong type.
DECODER = json.JSONDecoder(
    parse_constant=str, parse_float=_finite, parse_int=lambda text: int(text) if len(text) < 25 else text
)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def open_within(path: Path, root: Path, limit: int) -> BufferedReader:
    try:
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
            raise UnreadableError("a link leads out of the submission")
        state = os.stat(path)
        if not stat.S_ISREG(state.st_mode):
            raise UnreadableError("it is not a regular file")
        if state.st_size > limit:
            raise UnreadableError(f"it is larger than the limit of {limit:,} bytes")
        return open(path, "rb")
    except OSError as error:
        raise UnreadableError(f"it cannot be read: {error.strerror}") from error


def read_document(path: Path, root: Path) -> bytes:
    with open_within(path, root, MAX_DOCUMENT_BYTES) as file:
        return file.read()


def read_json(path: Path, root: Path) -> dict[str, Any]:
    content = read_document(path, root)
    try:
        value = DECODER.decode(content.decode(json.detect_encoding(content)))
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"it is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UnreadableError("it is not a JSON object")
    return value


def source_files(folder: Path) -> Iterator[Path]:
    """A vendor's source, without hidden files and Python's caches."""
    pending = [folder]
    while pending:
        for path in pending.pop().iterdir():
            if not path.name.startswith(".") and path.name != "__pycache__":
                if path.is_dir() and not path.is_symlink():
                    pending.append(path)
                else:
                    yield path


def source_digest(folder: Path, root: Path) -> str:
    """SHA-256 over the names and contents of a vendor's files, with line ends normalised."""
    lines, room = [], MAX_SOURCE_BYTES
    try:
        if not Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(root)):
            raise UnreadableError("a link leads out of the submission")
        for path in source_files(folder):
            with open_within(path, root, room) as file:
                content = file.read()
            room -= len(content)
            digest = hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
            lines.append((os.fsencode(path.relative_to(folder)), digest.encode()))
            if len(lines) > MAX_SOURCE_FILES:
                raise UnreadableError(f"it has more than {MAX_SOURCE_FILES:,} files")
    except OSError as error:
        raise UnreadableError(f"it cannot be read: {error.strerror}") from error
    if not lines:
        raise UnreadableError("it has no files")
    return hashlib.sha256(
        b"".join(digest + b"  " + name + b"\n" for name, digest in sorted(lines))
    ).hexdigest()
