"""Stands in for `Processes` in a batch job, where the script runs srun at the harness's request."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self
from urllib.parse import quote_from_bytes

_GRACE_S = 60


class Relay:
    def __init__(self, token: str, step_options: Sequence[str], folder: Path, console: Path) -> None:
        self._token = token
        self._step_options = step_options
        self._folder = folder.absolute()
        self._console = console

    def _request(self, verb: str) -> None:
        escaped = quote_from_bytes(os.fsencode(self._folder)).replace("%", "\\x")
        # A script of release 1.0 reads only the last word, as the name of a folder beside itself.
        print(self._token, verb, escaped, self._folder.name, flush=True)

    def __enter__(self) -> Self:
        self._console.touch()
        (self._folder / "console").symlink_to(self._console.absolute())
        (self._folder / "step").write_text("".join(f"{option}\n" for option in self._step_options))
        self._request("start")
        return self

    def statuses(self) -> list[int | None]:
        try:
            return [int((self._folder / "status").read_text())]
        except (FileNotFoundError, ValueError):
            return [None]

    def remember_descendants(self) -> None:
        """Slurm keeps track of a step's processes."""

    def __exit__(self, *_: object) -> None:
        if None in self.statuses():
            self._request("end")
        deadline = time.monotonic() + _GRACE_S
        while None in self.statuses() and time.monotonic() < deadline:
            time.sleep(0.1)
