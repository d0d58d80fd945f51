"""Named regions for the torch profiler (PROFILE_TORCH) and for Caliper (CALI_CONFIG)."""

import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

import torch

from fractalbench.reference.runtime.progress import Progress

SKIPPED_STEPS = 2
RECORDED_STEPS = 5
_TRACED_RANKS = 8


def _go_on_without(name: str, error: Exception, progress: Progress) -> None:
    progress.note(f"CALI_CONFIG is set, but {name} cannot be used ({error}); going on without it")


def _load_caliper(progress: Progress) -> ModuleType | None:
    try:
        return importlib.import_module("pycaliper.instrumentation")
    except Exception as error:  # A profiler must never end a job.
        _go_on_without("pycaliper", error, progress)
        return None


def _start_adiak(progress: Progress) -> ModuleType | None:
    # Adiak imports mpi4py, which would start MPI. An MPI that does not match the launcher aborts the job.
    os.environ["MPI4PY_RC_INITIALIZE"] = "0"
    try:
        adiak = importlib.import_module("pyadiak.annotations")
        adiak.init(None)
    except Exception as error:
        _go_on_without("pyadiak", error, progress)
        return None
    return adiak


class Profiler:
    def __init__(self, folder: Path, rank: int, progress: Progress) -> None:
        self._trace = folder / f"trace_rank_{rank}.json"
        self._progress = progress
        self._recording = False
        self._torch: torch.profiler.profile | None = None
        if os.environ.get("PROFILE_TORCH", "").lower() in ("1", "on", "true", "yes") and rank < _TRACED_RANKS:
            window = torch.profiler.schedule(
                wait=SKIPPED_STEPS - 1, warmup=1, active=RECORDED_STEPS, repeat=1
            )
            self._torch = torch.profiler.profile(schedule=window, on_trace_ready=self._export)
        self._caliper = _load_caliper(progress) if os.environ.get("CALI_CONFIG") else None
        self._adiak = _start_adiak(progress) if self._caliper else None

    def _export(self, profile: torch.profiler.profile) -> None:
        self._trace.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(self._trace))
        self._progress.note(f"wrote {self._trace}")

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Regions count only within, which leaves out the warm-up."""
        with ExitStack() as stack:
            if self._torch:
                stack.enter_context(self._torch)
            self._recording = bool(self._torch or self._caliper)
            yield
            self._recording = False

    @contextmanager
    def region(self, name: str) -> Iterator[None]:
        if not self._recording:
            yield
            return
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
        if not self._adiak:
            return
        try:
            for key, value in metadata.items():
                self._adiak.value(key, value if isinstance(value, int | float | str) else str(value))
            self._adiak.fini()
        except Exception as error:
            _go_on_without("pyadiak", error, self._progress)
