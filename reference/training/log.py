"""The MLLOG file of a run, formatted by mlperf-logging."""

import io
import json
import logging
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mlperf_logging.mllog.mllog import MLLogger

FORMAT_VERSION = 1
_PACKAGE_ROOT = Path(__file__).parents[2]


def _check(key: str, value: object) -> None:
    """mlperf-logging drops a record that it cannot encode, and writes NaN as invalid JSON."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"the value of {key} cannot be logged: {error}") from error


class RunLog:
    def __init__(self, path: Path | None) -> None:
        """Without a path it only keeps the time, as on all ranks but the first."""
        self._path = path
        # The wall clock is read once, so that setting it during a run changes no duration.
        self._origin_ns = time.time_ns() - time.monotonic_ns()
        # A logger outside logging's registry shares no handler. It writes to memory, since a handler would
        # swallow the error of a full disk.
        self._text = io.StringIO()
        logger = logging.Logger("fractalbench", logging.INFO)
        logger.addHandler(logging.StreamHandler(self._text))
        self._mllog = MLLogger(logger, default_stack_offset=3, root_dir=re.escape(str(_PACKAGE_ROOT)))
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")

    def now_ms(self) -> int:
        return (self._origin_ns + time.monotonic_ns()) // 1_000_000

    def event(self, key: str, value: object, **metadata: object) -> None:
        self._write(self._mllog.event, key, value, metadata, None)

    def events(self, values: Mapping[str, object]) -> None:
        for key, value in values.items():
            self._write(self._mllog.event, key, value, {}, None)

    def start(self, key: str, time_ms: int | None = None, **metadata: object) -> None:
        self._write(self._mllog.start, key, None, metadata, time_ms)

    def end(self, key: str, **metadata: object) -> None:
        self._write(self._mllog.end, key, None, metadata, None)

    def _write(
        self, emit: Callable[..., None], key: str, value: object, metadata: dict[str, Any], time_ms: int | None
    ) -> None:
        _check(key, [value, metadata])
        if self._path:
            emit(key, value, metadata, time_ms=self.now_ms() if time_ms is None else time_ms)
            with open(self._path, "a", encoding="ascii") as file:
                file.write(self._text.getvalue())
            self._text.seek(0)
            self._text.truncate()
