"""The ranks that share the making of a data set, over MPI."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from fractalbench.reference.runtime.errors import PeerError, describe
from fractalbench.reference.runtime.progress import Progress
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.runtime.watchdog import Watchdog

T = TypeVar("T")


def _mpi_world(rank: Rank) -> Any:
    """MPI's world, if it is the one that the launcher made."""
    if rank.size == 1 or rank.launcher == "torchrun":
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # RuntimeError is mpi4py finding no MPI library.
        return None
    return MPI.COMM_WORLD if MPI.COMM_WORLD.size == rank.size else None


class Team:
    """Work goes through `each`, so a failure passes the same collective as a result and no rank hangs."""

    def __init__(self, world: Any, watchdog: Watchdog) -> None:
        self._world, self._watchdog = world, watchdog
        self.index: int = world.rank if world else 0
        self.size: int = world.size if world else 1

    @classmethod
    def join(cls, rank: Rank, watchdog: Watchdog, progress: Progress) -> Self | None:
        """Without MPI, rank 0 is a team of one and the other ranks get None."""
        with watchdog.waiting():
            world = _mpi_world(rank)
        if world is None and rank.size > 1:
            progress.note("MPI does not connect the ranks, so rank 0 makes the data set alone")
            if rank.index:
                return None
        return cls(world, watchdog)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result."""
        if self._world is None:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._watchdog.report_error(error)
            self._exchange(None, describe(error))
            raise
        return self._results(self._exchange(result, None))

    def everywhere(self, work: Callable[[], T]) -> T:
        """This rank's own result, once all ranks have one."""
        mine: list[T] = []
        self.each(lambda: mine.append(work()))
        return mine[0]

    def first(self, work: Callable[[], T]) -> T:
        """The result of rank 0, which alone does the work."""
        return self.each(lambda: [] if self.index else [work()])[0][0]

    def _exchange(self, result: object, failure: str | None) -> list[tuple[Any, str | None]]:
        with self._watchdog.waiting():
            return list(self._world.allgather((result, failure)))

    @staticmethod
    def _results(answers: list[tuple[T, str | None]]) -> list[T]:
        for rank, (_, failure) in enumerate(answers):
            if failure is not None:
                raise PeerError(f"rank {rank} failed: {failure}")
        return [result for result, _ in answers]
