"""The processes that start a job. Pure: each launcher turns one rank's command into longer ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fractalbench.reference.runtime.ranks import LAUNCHERS

PLACEHOLDERS = ("command", "ranks", "nodes", "ranks_per_node")


@dataclass(frozen=True)
class Batch:
    """What a Slurm batch job asks for."""

    partition: str | None = None
    account: str | None = None
    time_limit: str | None = None
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class Launcher:
    kind: str
    stall_timeout: float
    command: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    wrapper: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    batch: Batch = Batch()


@dataclass(frozen=True)
class Mpiexec:
    program: str
    is_open_mpi: bool


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    rank: int | None = None
    """If the process is one rank."""
    inherits: bool = False
    """Whether it takes over this process's place in a launch that somebody else made."""


def without_rank(environment: Mapping[str, str]) -> dict[str, str]:
    """The harness may itself run in a job step, and its ranks must not inherit that identity."""
    inherited = {launcher.size or launcher.rank for launcher in LAUNCHERS}
    inherited |= {name for launcher in LAUNCHERS for name in (launcher.rank, *launcher.local_rank)}
    return {name: value for name, value in environment.items() if name not in inherited}


def _mpi(launcher: Launcher, mpiexec: Mpiexec, nodes: int, per_node: int) -> list[str]:
    words = [mpiexec.program, "-n", str(nodes * per_node)]

    def chosen(*options: str) -> bool:
        return any(word.lstrip("-").split("=")[0] in options for word in launcher.options)

    if nodes > 1 and not chosen("map-by", "ppn", "npernode", "N", "perhost"):
        words += ["--map-by", f"ppr:{per_node}:node"] if mpiexec.is_open_mpi else ["-ppn", str(per_node)]
    if mpiexec.is_open_mpi and not chosen("bind-to", "map-by"):
        # Open MPI would otherwise hold each rank to a single core.
        words += ["--bind-to", "none"]
    return [*words, *launcher.options]


def _custom(template: Sequence[str], rank_command: Sequence[str], nodes: int, per_node: int) -> list[str]:
    words: list[str] = []
    for word in template if "{command}" in template else (*template, "{command}"):
        for name, value in (("ranks", nodes * per_node), ("nodes", nodes), ("ranks_per_node", per_node)):
            word = word.replace(f"{{{name}}}", str(value))
        words += rank_command if word == "{command}" else [word]
    return words


def commands(
    launcher: Launcher, rank_command: Sequence[str], nodes: int, per_node: int, mpiexec: Mpiexec | None
) -> list[Command]:
    if launcher.kind == "local":
        return [
            Command(
                tuple(rank_command),
                {**launcher.env, "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(per_node)},
                rank,
            )
            for rank in range(per_node)
        ]
    if launcher.kind == "mpi":
        assert mpiexec
        words = [*_mpi(launcher, mpiexec, nodes, per_node), *rank_command]
    elif launcher.kind == "slurm":
        shape = (f"--nodes={nodes}", f"--ntasks={nodes * per_node}", f"--ntasks-per-node={per_node}")
        words = ["srun", *shape, "--kill-on-bad-exit=1", *launcher.options, *rank_command]
    else:
        words = _custom(launcher.command, rank_command, nodes, per_node)
    return [Command(tuple(words), launcher.env)]
