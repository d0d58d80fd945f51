"""What a campaign will do, and whether it fits the machine."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fractalbench import rules
from fractalbench.harness import estimates
from fractalbench.harness.config.faults import Fault
from fractalbench.harness.config.system import System, capacity_bytes
from fractalbench.harness.launch.programs import missing_program
from fractalbench.harness.text import counted, size
from fractalbench.reference.datagen.manifest import DataFolder
from fractalbench.reference.training import storage

_GPU_DEVICES = ("nvidia[0-9]*", "kfd", "dxg", "dri/renderD*")
_LESS_MEMORY = "Use more shards, a smaller local_batch_size, activation_checkpointing or a smaller problem."


@dataclass(frozen=True)
class Plan:
    rows: list[tuple[str, str]]
    warnings: list[str]
    faults: list[Fault]


def _is_accelerated(system: System) -> bool | None:
    """None if `auto` may go either way."""
    if system.settings.device != "auto":
        return system.settings.device != "cpu"
    if "accelerators_per_node" in system.description:
        return bool(system.description["accelerators_per_node"])
    if capacity_bytes(system.description.get("accelerator_memory_capacity", "")):
        return True
    if system.launcher.kind == "local" and not any(any(Path("/dev").glob(name)) for name in _GPU_DEVICES):
        return False
    return None


def _own_memory() -> int:
    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _judge_memory(system: System, need: estimates.Memory, certain: bool) -> Iterator[Fault | str]:
    for key, needed, holder in (
        ("host_memory_capacity", need.host * system.ranks_per_node, "a node"),
        ("accelerator_memory_capacity", need.accelerator, "an accelerator"),
    ):
        capacities = [capacity_bytes(system.description.get(key, ""))]
        if holder == "a node" and system.launcher.kind == "local":
            capacities.append(_own_memory())
        capacity = min(filter(None, capacities), default=None)
        if needed and capacity is None:
            yield f"{holder} needs about {size(needed)}; give system.{key}, such as `80 GB`, to have it judged"
        elif capacity and needed > capacity:
            message = f"{holder} needs about {size(needed)} of memory and has {size(capacity)}. {_LESS_MEMORY}"
            yield Fault(system.place(key, "local_batch_size"), message) if certain else message


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())


def _present_bytes(folder: DataFolder) -> int:
    return sum(path.stat().st_size for path in folder.files() if path.is_file())


def _judge_disk(system: System, results: Path) -> Iterator[str]:
    folder = DataFolder.of(system.settings)
    missing = 0 if folder.stamp() else estimates.dataset_bytes(system.settings) - _present_bytes(folder)
    needs: dict[int, int] = {}
    for path, needed, remedy in (
        (Path(system.settings.dataset_dir), missing, "run.dataset_dir"),
        (results, rules.RUNS * 4 * estimates.parameters(system.settings), "--results"),
    ):
        existing = _nearest_existing(path)
        device, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        needs[device] = needs.get(device, 0) + needed
        if not existing.is_dir():
            yield f"{existing} is not a folder. Choose another {remedy}."
        elif needs[device] > free:
            yield (
                f"{path} needs {size(needs[device])} of disk and has {size(free)} free. "
                f"Make room, or choose another {remedy}."
            )
            return


def _rows(system: System, need: estimates.Memory, results: Path) -> list[tuple[str, str]]:
    settings, layout = system.settings, system.layout
    block = " x ".join(str(len(axis)) for axis in layout.box(0, settings.edge, settings.bottleneck_edge))
    cap = "no cap" if settings.epochs < 0 else f"at most {counted(settings.epochs, 'epoch')}"
    on_device = f"{size(need.accelerator)} on its accelerator and " if need.accelerator else ""
    return [
        ("problem", f"{system.problem.name}, {system.division} division"),
        (
            "data",
            f"{settings.training_volumes} + {settings.validation_volumes} volumes of {settings.edge}^3, "
            f"{settings.input}",
        ),
        ("network", f"{counted(settings.levels, 'level')}, {estimates.parameters(settings):,} parameters"),
        ("runs", f"{rules.RUNS} to Dice {settings.target_dice}, {cap}"),
        ("seeds", ", ".join(map(str, system.seeds))),
        (
            "ranks",
            f"{counted(system.nodes, 'node')} x {counted(system.ranks_per_node, 'rank')}, "
            f"launcher {system.launcher.kind}, device {settings.device}, precision {settings.precision}",
        ),
        ("layout", f"{counted(layout.replicas, 'replica')} x {list(layout.shards)} shards, blocks of {block}"),
        ("batch", f"{settings.local_batch_size} local, {system.global_batch} global"),
        ("memory", f"about {on_device}{size(need.host)} on the host, for each rank"),
        ("disk", f"at most {size(estimates.dataset_bytes(settings))} in {settings.dataset_dir}"),
        ("results", str(results)),
    ]


def make_plan(system: System, results: Path, *, starting_here: bool) -> Plan:
    """Unless `starting_here`, a cluster's file may be checked on another machine, whose lacks only warn."""
    accelerated = _is_accelerated(system)
    need = estimates.memory(system.settings, system.layout, accelerated is not False)
    findings = [*system.notes, *_judge_memory(system, need, certain=accelerated is not None)]

    binding = starting_here or system.launcher.kind == "local"
    for message in _judge_disk(system, results):
        findings.append(Fault(system.place("dataset_dir"), message) if binding else message)
    if missing := missing_program(system.launcher):
        findings.append(Fault(system.place("launcher"), missing) if binding else missing)

    declared = system.description.get("accelerators_per_node")
    if accelerated and declared is not None and system.ranks_per_node > declared:
        message = f"each rank needs its own accelerator, and a node has {declared}. Lower ranks_per_node."
        findings.append(Fault(system.place("ranks_per_node", "accelerators_per_node"), message))
    if not storage.can_evict(_nearest_existing(Path(system.settings.dataset_dir))):
        findings.append(
            f"{system.settings.dataset_dir} cannot be evicted from memory here (a RAM disk, or not Linux), "
            "so the result will not be fit to submit"
        )
    return Plan(
        _rows(system, need, results),
        [finding for finding in findings if isinstance(finding, str)],
        [finding for finding in findings if isinstance(finding, Fault)],
    )
