"""One class for each launcher. Each turns the command of one rank into the commands that start all."""

import re
import shlex
import signal
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fractalbench.harness.launch.settings import has_option
from fractalbench.reference.runtime.ranks import LAUNCHERS, Rank

PLACEHOLDERS = ("command", "ranks", "nodes", "ranks_per_node")
# After a dollar sign, braces are those of a shell's variable.
PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
RANK_VARIABLES = frozenset(
    name for one in LAUNCHERS for name in (one.rank, one.size, *one.local_rank) if name is not None
)
# Any other signal ends only `flux run` itself, and leaves its job running.
_FLUX_CANCEL = (signal.SIGINT, signal.SIGINT)
# Whatever its options, MPICH's mpiexec ends all ranks when a signal kills a child of its own.
_HIDE_DEATH = ("sh", "-c", '"$@"; exit 0', "sh")


@dataclass(frozen=True)
class Shape:
    nodes: int
    ranks_per_node: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


@dataclass(frozen=True)
class Command:
    """A process to start."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    rank: int | None = None
    """If the process is one rank."""
    ending: tuple[signal.Signals, ...] = (signal.SIGTERM,)
    """The signals that make it end all that it started."""
    inherits: bool = False
    """Whether it takes over this process's place in a launch that somebody else made."""


def without_rank(environment: Mapping[str, str]) -> dict[str, str]:
    """The harness may itself run in a job step, and its ranks must not inherit that place."""
    inherited = {*RANK_VARIABLES, "LOCAL_WORLD_SIZE"}
    if "SLURM_STEP_ID" in environment:
        inherited |= {name for name in environment if name.startswith("SLURM_CPU_BIND")}
    return {name: value for name, value in environment.items() if name not in inherited}


def rank_variables(index: int, size: int, local_index: int) -> dict[str, str]:
    """In torchrun's names, which the job protocol promises and which outrank every other launcher's."""
    return {"RANK": str(index), "WORLD_SIZE": str(size), "LOCAL_RANK": str(local_index)}


@dataclass(frozen=True)
class Launcher(ABC):
    options: tuple[str, ...] = ()
    """The site's own. They come last, so that they win."""
    independent: bool = False
    """Whether the other ranks go on when one is lost."""

    @abstractmethod
    def argv(self, shape: Shape, rank_argv: Sequence[str]) -> list[str]: ...

    def commands(self, shape: Shape, rank_argv: Sequence[str]) -> list[Command]:
        return [Command(tuple(self.argv(shape, rank_argv)), ending=self.ending())]

    def ending(self) -> tuple[signal.Signals, ...]:
        return (signal.SIGTERM,)


class Local(Launcher):
    """The harness starts each rank as a child of its own."""

    def argv(self, shape: Shape, rank_argv: Sequence[str]) -> list[str]:
        return list(rank_argv)

    def commands(self, shape: Shape, rank_argv: Sequence[str]) -> list[Command]:
        return [
            Command(tuple(rank_argv), rank_variables(rank, shape.ranks, rank), rank, (signal.SIGHUP,))
            for rank in range(shape.ranks)
        ]


@dataclass(frozen=True)
class Mpiexec(Launcher):
    """The options that MPICH's, Intel's and Cray's mpiexec share."""

    program: str = "mpiexec"

    def argv(self, shape: Shape, rank_argv: Sequence[str]) -> list[str]:
        options = [*self._defaults(shape), *self.options]
        shield = _HIDE_DEATH if self.independent else ()
        return [self.program, "-n", str(shape.ranks), *options, *shield, *rank_argv]

    def _defaults(self, shape: Shape) -> list[str]:
        return ["-ppn", str(shape.ranks_per_node)] if self._needs_mapping(shape) else []

    def _needs_mapping(self, shape: Shape) -> bool:
        return shape.nodes > 1 and not self._has("map-by", "ppn", "npernode", "N", "perhost")

    def _has(self, *names: str) -> bool:
        # mpiexec takes its long options with one dash or two.
        return any(word.lstrip("-").partition("=")[0] in names for word in self.options)


class Hydra(Mpiexec):
    """MPICH's mpiexec."""

    def _defaults(self, shape: Shape) -> list[str]:
        return super()._defaults(shape) + (["-disable-auto-cleanup"] if self.independent else [])


class OpenMpi(Mpiexec):
    def _defaults(self, shape: Shape) -> list[str]:
        defaults = []
        if self._needs_mapping(shape):
            defaults += ["--map-by", f"ppr:{shape.ranks_per_node}:node"]
        if not self._has("bind-to", "map-by"):
            # Open MPI would otherwise hold each rank to a single core.
            defaults += ["--bind-to", "none"]
        if self.independent:
            defaults.append("--enable-recovery")
        return defaults


class Srun(Launcher):
    def argv(self, shape: Shape, rank_argv: Sequence[str]) -> list[str]:
        return ["srun", *self.step_options(shape), *self.options, *rank_argv]

    def step_options(self, shape: Shape) -> list[str]:
        return [
            f"--nodes={shape.nodes}",
            f"--ntasks={shape.ranks}",
            f"--ntasks-per-node={shape.ranks_per_node}",
            *(["--kill-on-bad-exit=0", "--no-kill"] if self.independent else ["--kill-on-bad-exit=1"]),
            # A site's WaitTime would end the step soon after its first idle rank exits.
            "--wait=0",
        ]


class Flux(Launcher):
    def argv(self, shape: Shape, rank_argv: Sequence[str]) -> list[str]:
        return [
            *("flux", "run", f"--nodes={shape.nodes}", f"--ntasks={shape.ranks}"),
            # A task would otherwise get one core and no GPU.
            *([] if has_option(self.options, "-c", "--cores-per-task") else ["--exclusive"]),
            "--setopt=cpu-affinity=per-task",
            # Flux would otherwise kill the job 30 s after its first idle rank exits.
            "--setopt=exit-timeout=none",
            *([] if self.independent else ["--setopt=exit-on-error"]),
            *self.options,
            *rank_argv,
        ]

    def ending(self) -> tuple[signal.Signals, ...]:
        return _FLUX_CANCEL


class Jsrun(Launcher):
    def argv(self, shape: Shape, rank_argv: Sequence[str]) -> list[str]:
        return ["jsrun", "-n", str(shape.ranks), "-r", str(shape.ranks_per_node), *self.options, *rank_argv]


class Torchrun(Launcher):
    """On one node."""

    def argv(self, shape: Shape, rank_argv: Sequence[str]) -> list[str]:
        size = ("--standalone", "--nproc-per-node", str(shape.ranks))
        return ["python", "-m", "torch.distributed.run", *size, "--no-python", *self.options, *rank_argv]


@dataclass(frozen=True)
class Template(Launcher):
    """A site's own command, with `PLACEHOLDERS` in braces."""

    template: tuple[str, ...] = ()

    def argv(self, shape: Shape, rank_argv: Sequence[str]) -> list[str]:
        shield = _HIDE_DEATH if self.independent else ()
        sizes = {"ranks": shape.ranks, "nodes": shape.nodes, "ranks_per_node": shape.ranks_per_node}
        argv: list[str] = []
        for word in self.template if "{command}" in self.template else (*self.template, "{command}"):
            if word == "{command}":
                argv += [*shield, *rank_argv]
            else:
                argv.append(PLACEHOLDER.sub(lambda found: str(sizes.get(found[1], found[0])), word))
        return argv

    @property
    def is_flux(self) -> bool:
        return self.template[0].rpartition("/")[2] == "flux"

    def ending(self) -> tuple[signal.Signals, ...]:
        return _FLUX_CANCEL if self.is_flux else super().ending()


def _launcher_of(rank: Rank, environment: Mapping[str, str]) -> Launcher:
    """Flux and srun set PMI's variables too, and an mpiexec may run under either."""
    if rank.launcher == "torchrun":
        return Torchrun()
    if rank.launcher == "jsrun":
        return Jsrun()
    if rank.launcher == "Open MPI":
        return OpenMpi()
    if "MPI_LOCALRANKID" in environment:
        return Mpiexec()
    if "FLUX_TASK_RANK" in environment:
        return Flux()
    if "SLURM_STEP_NUM_TASKS" in environment:
        return Srun()
    return Mpiexec()


def repeat_launch(rank: Rank, nodes: int, environment: Mapping[str, str]) -> str:
    """For a shell script: what goes before a command, to start it as this process was started."""
    shape = Shape(nodes, rank.size // nodes)
    launcher = _launcher_of(rank, environment)
    if isinstance(launcher, Torchrun) and nodes > 1:
        # Where the nodes meet is for the site to say.
        return f'${{LAUNCH:?"set LAUNCH to a launcher of {nodes} x {shape.ranks_per_node} ranks"}}'
    return shlex.join(launcher.argv(shape, []))
