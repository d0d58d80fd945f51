"""From the ranks' measurements to what is healthy and what is not."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fractalbench.harness.config.system import System
from fractalbench.harness.planning import estimates
from fractalbench.harness.results import description
from fractalbench.harness.terminal.text import counted, size, spans
from fractalbench.reference.training.storage import RAM_DISKS

Measured = Sequence[Mapping[str, Any]]

# CPU ranks share caches and memory with whatever else runs.
SLOW_FACTOR = {"cpu": 1.5, "accelerator": 1.15}
_NAMED = 10


@dataclass(frozen=True)
class Verdict:
    topic: str
    text: str
    remedy: str | None = None
    """Only a fault has one."""


def cpu_list(affinity: str) -> str:
    mask = int(affinity, 16)
    return spans(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def _who(ranks: Measured, numbers: Iterable[int]) -> str:
    names = [f"rank {number} on {ranks[number]['host']}" for number in numbers]
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


def _by_host(ranks: Measured) -> dict[str, list[int]]:
    hosts = defaultdict(list)
    for number, rank in enumerate(ranks):
        hosts[rank["host"]].append(number)
    return hosts


def placement(system: System, ranks: Measured) -> Iterator[Verdict]:
    counts = [len(numbers) for numbers in _by_host(ranks).values()]
    text = f"found {counted(len(ranks), 'rank')} on {counted(len(counts), 'node')}"
    if counts == [system.ranks_per_node] * system.nodes:
        yield Verdict("ranks", f"{text}, as asked")
    else:
        asked = f"{system.nodes} x {system.ranks_per_node}"
        yield Verdict(
            "ranks", f"{text}, not {asked}", "Correct system.nodes or the launcher's placement options."
        )


def devices(system: System, ranks: Measured) -> Iterator[Verdict]:
    models = Counter(rank["machine"].get("accelerator_model_name", "CPU") for rank in ranks)
    text = ", ".join(f"{count} x {model}" for model, count in models.items())
    used = Counter((rank["host"], rank["device_id"]) for rank in ranks if rank["device_id"])
    if doubled := [number for number, rank in enumerate(ranks) if used[rank["host"], rank["device_id"]] > 1]:
        yield Verdict("devices", f"{_who(ranks, doubled)} share accelerators", "Bind each rank to its own.")
    elif len(models) > 1:
        yield Verdict("devices", f"they differ: {text}", "Ask for one kind of node.")
    elif (
        "CPU" in models
        and system.description.get("accelerators_per_node")
        and system.settings.device == "auto"
    ):
        remedy = "Check the driver, the PyTorch build and container.gpu, or set device: cpu."
        yield Verdict("devices", "accelerators are declared, but the ranks found none", remedy)
    else:
        yield Verdict("devices", f"{text}, in {ranks[0]['precision']}")
    wrong = {
        message
        for rank in ranks
        for message in description.contradictions(system.description, rank["machine"]).values()
    }
    for message in sorted(wrong):
        yield Verdict("description", message, "Correct the system section.")


def cores(system: System, ranks: Measured) -> Iterator[Verdict]:
    clashing, unbound = set(), False
    for numbers in _by_host(ranks).values():
        masks = {number: int(ranks[number]["affinity"], 16) for number in numbers}
        for number, mask in masks.items():
            overlapping = [other for other in masks.values() if other & mask]
            # Ranks may divide one mask among them, if it is large enough.
            if len(set(overlapping)) > 1 or len(overlapping) > mask.bit_count():
                clashing.add(number)
            unbound |= len(overlapping) > 1
    if clashing:
        remedy = "Give each rank its own cores with launcher.wrapper or launcher.options, or use fewer ranks."
        yield Verdict("cores", f"the cores of {_who(ranks, sorted(clashing))} overlap", remedy)
    else:
        yield Verdict(
            "cores", "ranks are not bound, and divide their cores" if unbound else "no two ranks overlap"
        )


def speed(system: System, ranks: Measured) -> Iterator[Verdict]:
    usual = statistics.median_low(rank["step_s"] for rank in ranks)
    limit = usual * SLOW_FACTOR["cpu" if ranks[0]["device"] == "cpu" else "accelerator"]
    slow = sorted(
        (n for n, rank in enumerate(ranks) if rank["step_s"] > limit), key=lambda n: -ranks[n]["step_s"]
    )
    if slow:
        text = (
            f"slow: {_who(ranks, slow)}, up to {ranks[slow[0]]['step_s'] / usual:.2f} times the median step"
        )
        yield Verdict(
            "speed", text, "Look there for other jobs, throttling or bad binding, or exclude the node."
        )
    else:
        yield Verdict("speed", f"a convolution step takes {1000 * usual:.1f} ms at the median")


def stability(system: System, ranks: Measured) -> Iterator[Verdict]:
    if unstable := [number for number, rank in enumerate(ranks) if rank["unstable"]]:
        text = f"{_who(ranks, unstable)} gave different answers to the same random input"
        yield Verdict(
            "stability", text, "Exclude the node; if all of one model do it, change the driver or PyTorch."
        )
    else:
        yield Verdict("stability", f"{ranks[0]['repeats']} repeats on random input agree on every rank")


def network(system: System, ranks: Measured) -> Iterator[Verdict]:
    if len(ranks) == 1:
        return
    transports = "; ".join(sorted({rank["transport"] for rank in ranks}))
    reduce, halo = (min(rank[key] for rank in ranks) for key in ("all_reduce_rate", "halo_rate"))
    text = f"all-reduce {size(reduce)}/s, halo {size(halo)}/s to each neighbour ({transports})"
    fabric = system.description.get("host_networking", "ethernet").lower()
    fell_back = "NET/Socket" in transports and "ethernet" not in fabric
    yield Verdict(
        "network", text, "NCCL fell back to TCP. Bind and load the fabric's plug-in." if fell_back else None
    )


def disks(system: System, ranks: Measured) -> Iterator[Verdict]:
    nodes = [rank for rank in ranks if "file_system" in rank]
    kinds, rates = (
        sorted({node["file_system"] for node in nodes}),
        [node["read_rate"] for node in nodes if "read_rate" in node],
    )
    text = ", ".join(kinds) + (f", read at {size(min(rates))}/s by the slowest node" if rates else "")
    cached = RAM_DISKS.intersection(kinds) or not all(node.get("evicted", True) for node in nodes)
    yield Verdict("storage", text, "A result from here cannot be submitted. Use a disk." if cached else None)
    present = not system.stage_dir and system.places.data(system.settings).stamp()
    free, needed = (
        min(node["free"] for node in nodes),
        0 if present else estimates.dataset_bytes(system.settings),
    )
    remedy = "Make room, or choose another folder." if needed > free else None
    yield Verdict("disk", f"{size(free)} free, {size(needed)} needed for the data set", remedy)


def judge(system: System, ranks: Measured) -> list[Verdict]:
    checks = (placement, devices, cores, speed, stability, network, disks)
    return [verdict for check in checks for verdict in check(system, ranks)]
