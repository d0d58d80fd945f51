"""The folder of one unscored run: its settings, and the script that continues it."""

import itertools
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Self

import yaml

from fractalbench import rules
from fractalbench.harness.config import layers
from fractalbench.harness.config.faults import Fault, Place, refusal
from fractalbench.harness.config.layers import Choice
from fractalbench.harness.config.settings import Given, Places, group
from fractalbench.harness.planning.runnable import checked_settings
from fractalbench.reference.layout import Layout
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import InputError
from fractalbench.reference.runtime.ranks import Rank
from fractalbench.reference.settings import Settings

FORMAT_VERSION = 1
_PROFILER_VARIABLES = ("PROFILE_TORCH", "CALI_CONFIG")


def new_folder(base: Path, name: str) -> Path:
    """Named by the time. Making it is the test, so two jobs of the same second get different ones."""
    base.mkdir(parents=True, exist_ok=True)
    stem, attempts = f"{name}_{datetime.now():%Y%m%d-%H%M%S}", itertools.count(1)
    while True:
        path = base / (stem if (attempt := next(attempts)) == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        return path


def sweep_names(choices: list[Choice]) -> list[str]:
    """A folder name for each point, from the settings that differ."""
    points = [layers.values(choice) for choice in choices]
    swept = [key for key in points[0] if any(point.get(key) != points[0][key] for point in points)]
    labels = ("_".join(f"{key}-{point.get(key)}" for key in swept) for point in points)
    return [
        f"{number:03d}_{re.sub(r'[^A-Za-z0-9_.-]', '_', label)[:120]}" for number, label in enumerate(labels)
    ]


def stored_runs(folder: Path) -> list[Path]:
    """The run in a folder, or the runs of the sweep in it."""
    if (folder / "run.json").exists():
        return [folder]
    return sorted(path.parent for path in folder.glob("[0-9][0-9][0-9]_*/run.json"))


@dataclass(frozen=True)
class RunPlan:
    settings: Settings
    places: Places
    ranks: int
    global_batch: int

    @classmethod
    def fresh(cls, problem: str | None, choice: Choice, ranks: int | None) -> Self:
        ranks = ranks or math.prod(layers.values(choice).get("dc_num_shards", [1]))
        settings = checked_settings(layers.base_problem(problem, choice), choice, ranks)
        batch = settings.local_batch_size * Layout.of(settings, ranks).replicas
        return cls(settings, Places.of(layers.values(choice)), ranks, batch)

    @classmethod
    def continued(cls, folder: Path, problem: str | None, choice: Choice, ranks: int | None) -> Self:
        """The stored run, with the machine settings of `choice`. Other changes are refused."""
        try:
            stored = json.loads((folder / "run.json").read_bytes())
            version, stored_ranks, batch = (
                stored["format_version"],
                stored["ranks"],
                stored["global_batch_size"],
            )
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder / 'run.json'} is damaged. Start a new run.") from error
        if version != FORMAT_VERSION:
            raise InputError(f"{folder} is from a later release. Continue it with that one.")
        (before,), _ = layers.read_layers([layers.file_layer(folder / "settings.yml")])
        named = rules.problems()[problem].settings if problem else {}
        asked = {
            key: Given(value, Place(layers.FLAGS, key="problem")) for key, value in named.items()
        } | choice
        plan = cls.fresh(None, before | asked, ranks or stored_ranks)
        local = math.ceil(batch / Layout.of(plan.settings, plan.ranks).replicas)
        if faults := list(_changes(folder, before, asked, local, batch)):
            raise refusal(faults)
        return replace(plan, settings=replace(plan.settings, local_batch_size=local), global_batch=batch)

    def store(self, folder: Path) -> None:
        values = asdict(self.settings) | {
            "dc_num_shards": list(self.settings.dc_num_shards),
            "dataset_dir": str(self.places.dataset_dir.absolute()),
            "checkpoint_dir": str(self.places.checkpoint_dir),
        }
        folder.mkdir(parents=True, exist_ok=True)
        atomic.write_bytes(folder / "settings.yml", yaml.safe_dump(values, sort_keys=False).encode())
        content = {
            "format_version": FORMAT_VERSION,
            "ranks": self.ranks,
            "global_batch_size": self.global_batch,
        }
        atomic.write_json(folder / "run.json", content)

    def checkpoints(self, folder: Path) -> Path:
        """Runs that share an absolute checkpoint_dir each get their own folder in it."""
        shared, whole = self.places.checkpoint_dir, folder.resolve()
        return shared / whole.relative_to(whole.anchor) if shared.is_absolute() else whole / shared


def _changes(folder: Path, before: Choice, asked: Choice, local: int, batch: int) -> Iterator[Fault]:
    started = (folder / "train_stats.csv").exists()
    for key, given in asked.items():
        binds = started and key in ("precision", "checkpoint_dir")
        if (binds or group(key) in ("problem", "method")) and given.value != before[key].value:
            message = f"the run in {folder} has {key} {before[key].value}, not {given.value}."
            yield Fault(given.place, f"{message} Leave this out, or start a new run.")
        elif key == "local_batch_size" and given.value != local:
            message = f"the run in {folder} has a global batch of {batch}, which makes this {local} here."
            yield Fault(given.place, f"{message} Leave it out.")


def _launch_words(rank: Rank, nodes: int, environment: dict[str, str]) -> str:
    ranks, per_node = rank.size, rank.size // nodes
    if rank.launcher == "torchrun":
        alone = f"python -m torch.distributed.run --standalone --nproc-per-node {ranks} --no-python"
        # Where the nodes meet is for the site to say.
        return (
            alone if nodes == 1 else f'${{LAUNCH:?"set LAUNCH to a launcher of {nodes} x {per_node} ranks"}}'
        )
    by_mpiexec = rank.launcher in ("Open MPI", "PMI") and not {
        "MPI_LOCALRANKID",
        "OMPI_COMM_WORLD_RANK",
    }.isdisjoint(environment)
    if rank.launcher == "jsrun":
        return f"jsrun -n {ranks} -r {per_node}"
    if not by_mpiexec and "FLUX_TASK_RANK" in environment:
        return f"flux run -N {nodes} -n {ranks}"
    if not by_mpiexec and "SLURM_STEP_NUM_TASKS" in environment:
        return f"srun -N {nodes} -n {ranks} --ntasks-per-node {per_node}"
    placement = f" --map-by ppr:{per_node}:node" if rank.launcher == "Open MPI" else f" -ppn {per_node}"
    return f"mpiexec -n {ranks}{placement if nodes > 1 else ''}"


def write_restart_script(folder: Path, rank: Rank, nodes: int, ranks: int | None) -> None:
    """`ranks` is None for a sweep, whose runs each know their own."""
    prefix, environment = shlex.quote(sys.prefix), dict(os.environ)
    launcher = f"{_launch_words(rank, nodes, environment)} " if rank.size > 1 else ""
    own_ranks = f" --ranks {ranks}" if ranks and rank.size == 1 else ""
    lines = [
        "#!/usr/bin/env bash",
        "# Continues the run in this folder. Arguments go to `harness train`.",
        "set -e",
        'here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)',
        f"environment={prefix}",
        'if [ -f "$environment/bin/activate" ]; then',
        '    source "$environment/bin/activate"',
        'elif [ -x "$environment/bin/harness" ]; then',
        '    export PATH="$environment/bin:$PATH"',
        "fi",
        *(
            f"export {name}={shlex.quote(environment[name])}"
            for name in _PROFILER_VARIABLES
            if name in environment
        ),
        f'exec {launcher}harness train --restart --run-dir "$here"{own_ranks} "$@"',
    ]
    atomic.write_bytes(folder / "restart.sh", os.fsencode("\n".join(lines) + "\n"))
    (folder / "restart.sh").chmod(0o755)
