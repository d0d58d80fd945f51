"""What a campaign will do, and whether it fits the machine."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fractalbench import rules
from fractalbench.harness.config.faults import Fault
from fractalbench.harness.config.settings import Places
from fractalbench.harness.config.system import System
from fractalbench.harness.launch.programs import container_lacks, launcher_lacks
from fractalbench.harness.planning import estimates
from fractalbench.harness.results.description import capacity_bytes
from fractalbench.harness.terminal.text import counted, size
from fractalbench.reference.layout import Layout
from fractalbench.reference.runtime.errors import InputError
from fractalbench.reference.settings import Settings
from fractalbench.reference.training import storage

_GPU_DEVICES = ("nvidia[0-9]*", "kfd", "dxg", "dri/renderD*")
_LESS_MEMORY = "Use more shards, a smaller local_batch_size, activation_checkpointing or a smaller problem."

# A folder, the bytes still to be written there, and the setting that chooses it.
DiskNeed = tuple[Path, int, str]


@dataclass(frozen=True)
class Plan:
    rows: list[tuple[str, str]]
    warnings: list[str]
    faults: list[Fault]


def _has_accelerator() -> bool:
    return any(any(Path("/dev").glob(name)) for name in _GPU_DEVICES)


def _is_accelerated(system: System) -> bool | None:
    """None if `auto` may go either way."""
    if system.settings.device != "auto":
        return system.settings.device != "cpu"
    if "accelerators_per_node" in system.description:
        return bool(system.description["accelerators_per_node"])
    if capacity_bytes(system.description.get("accelerator_memory_capacity", "")):
        return True
    if system.launcher.kind == "local" and not _has_accelerator():
        return False
    return None


def own_memory() -> int:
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
            capacities.append(own_memory())
        capacity = min(filter(None, capacities), default=None)
        if needed and capacity is None:
            yield f"{holder} needs about {size(needed)}; give system.{key}, such as 80 GB, to check that"
        elif capacity and needed > capacity:
            message = (
                f"{holder} needs about {size(needed)} of memory and has {size(capacity)}. {_LESS_MEMORY}"
            )
            yield Fault(system.place(key, "local_batch_size"), message) if certain else message


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())


def dataset_need(settings: Settings, places: Places) -> DiskNeed:
    folder = places.data(settings)
    present = sum(path.stat().st_size for path in folder.files() if path.is_file())
    missing = 0 if folder.stamp() else max(0, estimates.dataset_bytes(settings) - present)
    return places.dataset_dir, missing, "dataset_dir"


def lack_of_disk(needs: Sequence[DiskNeed]) -> str | None:
    by_device: Counter[int] = Counter()
    for path, needed, setting in needs:
        existing = _nearest_existing(path)
        if not existing.is_dir():
            return f"{existing} is not a folder. Choose another {setting}."
        device, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        by_device[device] += needed
        if by_device[device] > free:
            return (
                f"{path} needs {size(by_device[device])} of disk and has {size(free)} free. "
                f"Make room, or choose another {setting}."
            )
    return None


def require_room(settings: Settings, places: Places, ranks: int) -> None:
    """For an unscored run on this node. Of an accelerator's memory nothing is known before it starts."""
    accelerated = settings.device != "cpu" and (settings.device != "auto" or _has_accelerator())
    needed = ranks * estimates.memory(settings, Layout.of(settings, ranks), accelerated).host
    if needed > own_memory():
        raise InputError(
            f"this needs about {size(needed)} of memory, and has {size(own_memory())}. {_LESS_MEMORY}"
        )
    if lack := lack_of_disk([dataset_need(settings, places)]):
        raise InputError(lack)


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
        (
            "layout",
            f"{counted(layout.replicas, 'replica')} x {list(layout.shards)} shards, blocks of {block}",
        ),
        ("batch", f"{settings.local_batch_size} local, {system.global_batch} global"),
        ("memory", f"about {on_device}{size(need.host)} on the host, for each rank"),
        ("disk", f"about {size(estimates.dataset_bytes(settings))} in {system.places.dataset_dir}"),
        *([("staged in", str(system.stage_dir))] if system.stage_dir else []),
        *(
            [("container", f"{system.container.runtime}, {system.container.image}")]
            if system.container
            else []
        ),
        ("results", str(results)),
    ]


def missing_software(system: System) -> Iterator[Fault]:
    for lack in launcher_lacks(system.launcher):
        yield Fault(system.place("launcher"), lack)
    for lack in container_lacks(system.launcher, system.container):
        yield Fault(system.place("container"), lack)


def make_plan(system: System, results: Path, *, starting_here: bool) -> Plan:
    """Unless `starting_here`, a cluster's file may be checked on another machine, whose lacks only warn."""
    accelerated = _is_accelerated(system)
    need = estimates.memory(system.settings, system.layout, accelerated is not False)
    findings = [*system.notes, *_judge_memory(system, need, certain=accelerated is not None)]

    binding = starting_here or system.launcher.kind == "local"
    # A campaign that has begun has used part of its room already, and fails cleanly if the rest is missing.
    for_results = 0 if results.exists() else estimates.result_bytes(system.settings)
    if lack := lack_of_disk(
        [dataset_need(system.settings, system.places), (results, for_results, "--results")]
    ):
        findings.append(Fault(system.place("dataset_dir"), lack) if binding else lack)
    findings += [fault if binding else fault.message for fault in missing_software(system)]

    if system.implementation and not system.implementation.source.is_dir():
        message = f"{system.implementation.source} is not a folder. Name the folder of the source."
        findings.append(Fault(system.place("implementation"), message))

    declared = system.description.get("accelerators_per_node")
    if accelerated and declared is not None and system.ranks_per_node > declared:
        message = f"each rank needs its own accelerator, and a node has {declared}. Lower ranks_per_node."
        findings.append(Fault(system.place("ranks_per_node", "accelerators_per_node"), message))
    if not storage.can_evict(_nearest_existing(system.training_data)):
        findings.append(
            f"{system.training_data.parent} cannot be evicted from memory here (a RAM disk, or not Linux), "
            "so the result will not be fit to submit"
        )
    return Plan(
        _rows(system, need, results),
        [finding for finding in findings if isinstance(finding, str)],
        [finding for finding in findings if isinstance(finding, Fault)],
    )
