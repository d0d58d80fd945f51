"""Requests for an orderly stop: a signal, or a file that appears."""

import signal
import threading
import time
from pathlib import Path
from typing import Any, Self

EXIT_STATUS = 75
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopRequest:
    """While entered, the signals only set a flag, however often they come."""

    def __init__(self, file: Path | None = None, interval_s: float = 0.2) -> None:
        self.requested = False
        self._file = file
        self._interval_s = interval_s
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._request) for number in SIGNALS}
        if self._file:
            threading.Thread(target=self._watch, args=[self._file], name="stop file", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _request(self, *_: object) -> None:
        self.requested = True

    def _watch(self, file: Path) -> None:
        while not file.exists():
            time.sleep(self._interval_s)
        self._request()
