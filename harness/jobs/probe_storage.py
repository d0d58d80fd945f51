"""The `probe` job's test of each node's storage: how fast it reads the data from a cold cache."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fractalbench.harness.jobs import probe_schedule
from fractalbench.harness.jobs.probe_measurements import StorageMeasurement
from fractalbench.harness.jobs.probe_nodes import Nodes
from fractalbench.harness.jobs.storage_fitness import storage_warnings
from fractalbench.reference.manifest import DataFolder
from fractalbench.reference.runtime.errors import RunError, describe
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.training import storage

_MIB = 1 << 20
_CHUNK_BYTES = 4 * _MIB
_MOST_READ_BYTES = 512 * _MIB
_STAND_IN_BYTES = 64 * _MIB
_WINDOW_S = 1.0


def _read_rate(paths: Sequence[Path]) -> float:
    buffer = bytearray(_CHUNK_BYTES)
    total = 0
    began = time.perf_counter()

    def is_enough() -> bool:
        return total >= _MOST_READ_BYTES or (total > 0 and time.perf_counter() - began > _WINDOW_S)

    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while not is_enough() and (count := file.readinto(buffer)):
                total += count
        if is_enough():
            break
    if not total:
        raise OSError(f"{paths[0]} is empty")
    return total / (time.perf_counter() - began)


class _Reader:
    """One node's reads. An error is kept as its result, since the other nodes are still to be timed."""

    def __init__(self, data: DataFolder) -> None:
        self._volumes = storage.input_files(data)
        # The manifest is written last.
        self.has_data = os.path.exists(data.manifest)
        self.folder = next(folder for folder in (data.path, *data.path.parents) if os.path.exists(folder))
        self.error: str | None = None

    @contextmanager
    def _files(self, place: int, wave_size: int) -> Iterator[Sequence[Path]]:
        # A staged data set may hold only blocks of the volumes.
        if self.has_data and os.path.exists(self._volumes[0]):
            # Other volumes than the rest of the wave, or the server would answer from its cache.
            own = self._volumes[place % len(self._volumes) :: wave_size]
            yield own[: math.ceil(_MOST_READ_BYTES / max(1, own[0].stat().st_size))]
            return
        # With no data set yet, a file stands in for it where it is going to be written.
        with tempfile.NamedTemporaryFile(dir=self.folder, prefix=".doctor-") as file:
            for _ in range(_STAND_IN_BYTES // _MIB):
                file.write(os.urandom(_MIB))
            file.flush()
            yield [Path(file.name)]

    def read_in_waves(self, nodes: Nodes, numbers: Sequence[int], progress: Progress) -> float | None:
        """All ranks call this together. Gives seconds a byte on the first rank of the numbered nodes."""
        waves = probe_schedule.waves(numbers)
        rate = None
        for done, wave in enumerate(waves):
            progress.advance("reading from each node", done, len(waves))
            if nodes.local_index == 0 and nodes.own in wave and not self.error:
                rate = self._read(nodes, wave)
            else:
                nodes.mesh.barrier()
            nodes.mesh.barrier()
        return rate and 1 / rate

    def _read(self, nodes: Nodes, wave: Sequence[int]) -> float | None:
        """Passes one barrier, whatever happens, so that the nodes of a wave start to read together."""
        has_waited = False
        try:
            with self._files(wave.index(nodes.own), len(wave)) as paths:
                storage.evict(paths)
                has_waited = True
                nodes.mesh.barrier()
                return _read_rate(paths)
        except (OSError, RunError) as error:
            self.error = describe(error)
        if not has_waited:
            nodes.mesh.barrier()
        return None


def measure_storage(data: DataFolder, nodes: Nodes, progress: Progress) -> StorageMeasurement | None:
    """None but on the first rank of each node."""
    reader = _Reader(data)
    everyone = range(len(nodes))
    first = reader.read_in_waves(nodes, everyone, progress)
    best = nodes.retry_slow(first, lambda slow: reader.read_in_waves(nodes, slow, progress))
    if nodes.local_index:
        return None
    return StorageMeasurement(
        file_system=storage.file_system(reader.folder),
        free_bytes=shutil.disk_usage(reader.folder).free,
        has_data=reader.has_data,
        can_evict=storage.can_evict(reader.folder),
        unfitness=" ".join(storage_warnings(reader.folder, data)),
        wave=next(number for number, wave in enumerate(probe_schedule.waves(everyone)) if nodes.own in wave),
        bytes_per_s=first and 1 / first,
        best_bytes_per_s=best and 1 / best,
        error=reader.error,
    )
