"""Named regions for the torch profiler (PROFILE_TORCH) and for Caliper (CALI_CONFIG)."""

import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from fractalbench.reference.runtime.progress import Progress

SKIPPED_STEPS, RECORDED_STEPS = 2, 5
_TRACED_RANKS = 8


class Profiler:
    def __init__(self, folder: Path, rank: int, progress: Progress) -> None:
        self._trace, self._progress = folder / f"trace_rank_{rank}.json", progress
        self._torch: torch.profiler.profile | None = None
        if os.environ.get("PROFILE_TORCH", "").lower() in ("1", "on", "true", "yes") and rank < _TRACED_RANKS:
            window = torch.profiler.schedule(
                wait=SKIPPED_STEPS - 1, warmup=1, active=RECORDED_STEPS, repeat=1
            )
            self._torch = torch.profiler.profile(schedule=window, on_trace_ready=self._export)

        self._caliper: Any = None
        self._adiak: Any = None
        if os.environ.get("CALI_CONFIG"):
            try:
                self._caliper = importlib.import_module("pycaliper.instrumentation")
                self._adiak = importlib.import_module("pyadiak.annotations")
            except ImportError as error:
                progress.note(f"CALI_CONFIG is set, but {error.name} cannot be imported; going on without it")
            else:
                self._adiak.init(None)

    def _export(self, profile: torch.profiler.profile) -> None:
        self._trace.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(self._trace))
        self._progress.note(f"wrote {self._trace}")

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._torch:
                stack.enter_context(self._torch)
            yield

    @contextmanager
    def region(self, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            if self._torch:
                stack.enter_context(torch.profiler.record_function(name))
            if self._caliper:
                self._caliper.begin_region(name)
                stack.callback(self._caliper.end_region, name)
            yield
        if self._torch and name == "step":
            self._torch.step()

    def finish(self, metadata: Mapping[str, object]) -> None:
        if self._adiak:
            for key, value in metadata.items():
                self._adiak.value(key, value if isinstance(value, int | float | str) else str(value))
            self._adiak.fini()
