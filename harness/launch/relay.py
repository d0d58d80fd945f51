"""Stands in for `Processes` in a batch job, where the script runs srun at the harness's request."""

import time
from pathlib import Path
from typing import Self

_GRACE_S = 60


class Relay:
    def __init__(self, token: str, work_dir: Path, console: Path) -> None:
        self._token, self._folder, self._console = token, work_dir, console

    def __enter__(self) -> Self:
        self._console.touch()
        (self._folder / "console").symlink_to(self._console.absolute())
        print(f"{self._token} start {self._folder.name}", flush=True)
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
            print(f"{self._token} end {self._folder.name}", flush=True)
        deadline = time.monotonic() + _GRACE_S
        while None in self.statuses() and time.monotonic() < deadline:
            time.sleep(0.1)
