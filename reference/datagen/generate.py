"""The `generate` job: check the files of a data set, and make those that are missing or wrong.

There is no lock. Every writer makes the same bytes and renames whole files into place, so jobs that overlap
or are killed cannot harm each other.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fractalbench.reference.datagen import dense, sparse, volumes
from fractalbench.reference.job import Job, Outcome
from fractalbench.reference.manifest import (
    DamagedManifestError,
    DataFolder,
    FileRecord,
    Manifest,
    VolumeRecord,
    checksum_for,
)
from fractalbench.reference.runtime import atomic, cores
from fractalbench.reference.runtime.errors import RunError
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.team import Team
from fractalbench.reference.runtime.watchdog import Watchdog

# Ranks exchange results and failures after this many volumes a thread.
_ROUND = 4
_NAMED_REPAIRS = 10

Chunk = bytes | memoryview


@dataclass(frozen=True)
class _Result:
    number: int
    record: VolumeRecord
    written: tuple[Path, ...]


class _Builder:
    def __init__(self, folder: DataFolder, known: Manifest | None, pulse: Callable[[], None]) -> None:
        self._folder, self._known, self._pulse = folder, known, pulse
        self._recipe = volumes.Recipe.of(folder.settings)
        self._colours = sparse.colours(volumes.palette(folder.settings))

    def ensure(self, number: int) -> _Result:
        """Leave one volume's files right, touching only those that are not."""
        paths = {form: self._folder.volume(form, number) for form in self._folder.forms}
        found = {form: self._measure_file(form, path) for form, path in paths.items()}
        if self._known and found == self._known.volumes[number].files:
            return _Result(number, self._known.volumes[number], ())

        volume = self._recipe.make(number)
        sources: dict[str, Callable[[], Iterator[memoryview]]] = {
            "sparse": volume.chunks,
            "dense": partial(dense.chunks, volume, self._colours),
        }
        files, written = {}, []
        for form, path in paths.items():
            record = found[form]
            if record is None or record != self._measure(form, sources[form]()):
                record = self._write(form, path, sources[form]())
                written.append(path)
            files[form] = record
        counts = volume.label_counts(self._folder.settings.classes)
        return _Result(number, VolumeRecord(counts, files), tuple(written))

    def _measure(self, form: str, chunks: Iterable[Chunk], sink: Callable[[Chunk], int] = len) -> FileRecord:
        checksum, size = checksum_for(form), 0
        for chunk in chunks:
            checksum.update(chunk)
            size += sink(chunk)
            self._pulse()
        return FileRecord(size, checksum.hexdigest())

    def _measure_file(self, form: str, path: Path) -> FileRecord | None:
        try:
            with open(path, "rb") as file:
                return self._measure(form, iter(partial(file.read, 1 << 22), b""))
        except FileNotFoundError:
            return None

    def _write(self, form: str, path: Path, chunks: Iterable[Chunk]) -> FileRecord:
        with atomic.draft(path) as file:
            record = self._measure(form, chunks, file.write)
            # Another job may have got there first, and be training on its file already.
            if self._measure_file(form, path) != record:
                atomic.publish(file, path)
        return record


def _prepare(folder: DataFolder, progress: Progress) -> Manifest | None:
    """Make the folders, and return the manifest if there is one to check the files against."""
    known = None
    try:
        known = Manifest.read(folder)
    except FileNotFoundError:
        pass
    except DamagedManifestError as error:
        progress.note(f"{error}; rebuilding it")
    for path in (folder.path, *(folder.path / form for form in folder.forms)):
        path.mkdir(parents=True, exist_ok=True)
        atomic.remove_abandoned(path)
    return known


def _finish(job: Job, known: Manifest | None, results: list[_Result], progress: Progress) -> Outcome:
    folder, settings = job.data, job.settings.data
    records = tuple(result.record for result in sorted(results, key=lambda result: result.number))
    manifest = Manifest(settings, volumes.palette(settings), *volumes.split(settings), records)
    if job.dataset_digest not in (None, manifest.digest):
        raise RunError(
            f"the data set in {folder.path} has digest {manifest.digest}, but must have "
            f"{job.dataset_digest}. Delete that folder and run again; if the digest is still wrong, "
            "this installation or machine computes wrongly."
        )
    written = sorted(path for result in results for path in result.written)
    if known:
        for path in written[:_NAMED_REPAIRS]:
            progress.note(f"{path} was missing or damaged; rebuilt")
        if len(written) > _NAMED_REPAIRS:
            progress.note(f"and so were {len(written) - _NAMED_REPAIRS} more files")
    if manifest != known:
        manifest.write(folder)
    verb = "reused" if not written else "repaired" if known else "generated"
    message = f"{verb} {settings.volumes} volumes, digest {manifest.digest}"
    return Outcome("success", message, {"dataset_digest": manifest.digest, "stamp": folder.stamp()})


def generate(job: Job, rank: Rank, watchdog: Watchdog, progress: Progress) -> Outcome | None:
    team = Team.join(rank, watchdog, progress)
    if team is None:
        return None
    folder, total = job.data, job.settings.volumes
    placements = team.each(cores.Placement.here)
    team.first(lambda: atomic.write_json(job.work.hosts, [placement.host for placement in placements]))
    # The same on all ranks, since it sets the number of rounds.
    threads = min(team.each(lambda: cores.share(placements, team.index)))
    known = team.first(lambda: _prepare(folder, progress))
    builder = team.everywhere(lambda: _Builder(folder, known, watchdog.pulse))
    watchdog.start_up_is_over()

    results: list[_Result] = []
    stage, step = "checking volumes" if known else "making volumes", team.size * threads * _ROUND
    pool = ThreadPoolExecutor(threads, thread_name_prefix="generator")

    def take_part(numbers: range) -> list[_Result]:
        done = []
        for result in pool.map(builder.ensure, numbers[team.index :: team.size]):
            done.append(result)
            progress.advance(stage, min(numbers.start + len(done) * team.size, numbers.stop), total)
        return done

    try:
        for start in range(0, total, step):
            for part in team.each(partial(take_part, range(start, min(start + step, total)))):
                results += part
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    progress.advance(stage, total, total)
    return team.first(lambda: _finish(job, known, results, progress))
