"""Checks of how fast each node computes, sends and reads, against the median or the user's floors."""

import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from fractalbench.harness.config.system import System
from fractalbench.harness.doctor.health import Floors, HealthCheck, first_few, nodes_of, who
from fractalbench.harness.doctor.machine import MeasuredMachine
from fractalbench.harness.scoring import outliers
from fractalbench.harness.terminal.text import counted, metric
from fractalbench.harness.terminal.times import time_in_words

# How many times the median's time a healthy node may take.
_LATENCY_FACTOR = 3
_STORAGE_FACTOR = 2
_ACCELERATOR_LINK_FACTOR = 1.3
# gloo's TCP is as fast as the cores that happen to be free for it.
_CPU_LINK_FACTOR = 3
# Of packets that TCP sent again. It does so now and then on a healthy link, to probe for losses.
_HARMLESS_LOSS = 0.002
_LOSS_FACTOR = 3
_LINK_REMEDY = "Check that node's network cards, cables and switch ports, or exclude it."


def rate_text(bytes_per_s: float) -> str:
    """In decimal units, as networks and disks are sold and as the floors are given."""
    return metric(bytes_per_s, "B/s")


@dataclass(frozen=True)
class Quantity:
    """One figure for each node that has it, by host."""

    name: str
    values: Mapping[str, float]
    is_rate: bool = False

    @property
    def text(self) -> Callable[[float], str]:
        return rate_text if self.is_rate else time_in_words

    @property
    def median(self) -> float:
        """Of two, the faster."""
        return (statistics.median_high if self.is_rate else statistics.median_low)(self.values.values())

    def _as_time(self, value: float) -> float:
        return 1 / value if self.is_rate else value

    @property
    def slowest_first(self) -> list[str]:
        return sorted(self.values, key=lambda host: -self._as_time(self.values[host]))

    def slower_than(self, floor: float) -> list[str]:
        limit = self._as_time(floor)
        return [host for host in self.slowest_first if self._as_time(self.values[host]) > limit]

    def outliers(self, factor: float) -> list[str]:
        limit = outliers.slow_limit([self._as_time(value) for value in self.values.values()], factor)
        return self.slower_than(self._as_time(limit))


def _step(machine: MeasuredMachine) -> Quantity:
    steps = {node.host: max(rank.compute.step_s for rank in node.ranks) for node in machine.nodes}
    return Quantity("convolution step", steps)


def _latency(machine: MeasuredMachine) -> Quantity:
    return Quantity("latency", {node.host: node.link.latency_s for node in machine.nodes if node.link})


def _network_rate(machine: MeasuredMachine) -> Quantity:
    rates = {node.host: node.link.bytes_per_s for node in machine.nodes if node.link}
    return Quantity("network rate", rates, is_rate=True)


def _read_rate(machine: MeasuredMachine) -> Quantity:
    rates = {node.host: rate for node in machine.nodes if (rate := node.storage.best_bytes_per_s)}
    return Quantity("read rate", rates, is_rate=True)


def quantities(machine: MeasuredMachine) -> list[Quantity]:
    """Those that were measured and can be given a floor."""
    found = (measure(machine) for measure in (_step, _latency, _network_rate, _read_rate))
    return [quantity for quantity in found if quantity.values]


def _names(machine: MeasuredMachine, hosts: list[str]) -> tuple[str, ...]:
    names = {node.host: node.name for node in machine.nodes}
    return tuple(names[host] for host in hosts)


def _slow_nodes(
    machine: MeasuredMachine, topic: str, quantity: Quantity, floor: float | None, factor: float, remedy: str
) -> Iterator[HealthCheck]:
    """Yields only a fault."""
    if not quantity.values:
        if floor:
            text = f"the {quantity.name} was not measured, so its floor cannot be kept"
            yield HealthCheck(topic, text, "Leave that flag out. Links are timed only between nodes.")
        return
    if slow := quantity.slower_than(floor) if floor else quantity.outliers(factor):
        named = first_few([f"{host} ({quantity.text(quantity.values[host])})" for host in slow])
        if floor:
            against = f"{quantity.text(floor)} is demanded"
        else:
            against = f"the median is {quantity.text(quantity.median)}"
        yield HealthCheck(topic, f"{quantity.name}: {named}, where {against}", remedy, _names(machine, slow))


def compute(machine: MeasuredMachine, floors: Floors) -> Iterator[HealthCheck]:
    steps = [rank.compute.step_s for rank in machine.ranks]
    median = statistics.median_low(steps)
    limit = floors.max_step_s or outliers.slow_limit(steps, outliers.compute_factor(machine.device))
    slow = [rank for rank in machine.ranks if rank.compute.step_s > limit]
    if not slow:
        yield HealthCheck("speed", f"a convolution step takes {1000 * median:.1f} ms on the median rank")
        return
    slow.sort(key=lambda rank: -rank.compute.step_s)
    worst = slow[0].compute.step_s
    if floors.max_step_s:
        against = f"{time_in_words(worst)} a step, where {time_in_words(limit)} is demanded"
    else:
        against = f"{worst / median:.2f} times the median step"
    remedy = "Look there for other jobs, throttling or bad binding, or exclude the node."
    yield HealthCheck("speed", f"slow: {who(slow)}, up to {against}", remedy, nodes_of(slow))


def transport(system: System, machine: MeasuredMachine) -> Iterator[HealthCheck]:
    all_reduce = [rank.all_reduce_bytes_per_s for rank in machine.ranks if rank.all_reduce_bytes_per_s]
    if not all_reduce:
        return
    text = f"all-reduce {rate_text(min(all_reduce))}"
    if within := machine.rates().intra_node_bytes_per_s:
        text += f", {rate_text(within)} between two ranks of a node"
    text += f" ({'; '.join(sorted({rank.transport for rank in machine.ranks}))})"
    fabric = system.description.get("host_networking", "ethernet").lower()
    on_tcp = [rank for rank in machine.ranks if rank.is_tcp]
    is_plain_ethernet = "ethernet" in fabric and not re.search("roce|rdma|slingshot|infiniband", fabric)
    if not on_tcp or machine.device == "cpu" or is_plain_ethernet:
        yield HealthCheck("network", text)
    else:
        yield HealthCheck("network", text, "NCCL fell back to TCP. Bind and load the fabric's plug-in.")


def _lost_packets(machine: MeasuredMachine) -> Iterator[HealthCheck]:
    shares = {node.host: node.link.resent_share for node in machine.nodes if node.link}
    if not shares:
        return
    # Where every node loses as many, the network is congested, and no node is at fault.
    limit = max(_HARMLESS_LOSS, outliers.slow_limit(shares.values(), _LOSS_FACTOR))
    if lossy := sorted((host for host in shares if shares[host] > limit), key=lambda host: -shares[host]):
        named = first_few([f"{host} ({shares[host]:.1%})" for host in lossy])
        yield HealthCheck("links", f"lost packets: {named}", _LINK_REMEDY, _names(machine, lossy))


def links(machine: MeasuredMachine, floors: Floors) -> Iterator[HealthCheck]:
    rate = _network_rate(machine)
    if not floors.min_network_bytes_per_s:
        # One bad card of four hardly shows in a node's total.
        slowest = {node.host: node.link.slowest_rank_bytes_per_s for node in machine.nodes if node.link}
        rate = Quantity("a rank's network rate", slowest, is_rate=True)
    factor = _CPU_LINK_FACTOR if machine.device == "cpu" else _ACCELERATOR_LINK_FACTOR
    latency = _latency(machine)
    faults = [
        *_slow_nodes(machine, "links", latency, floors.max_latency_s, _LATENCY_FACTOR, _LINK_REMEDY),
        *_slow_nodes(machine, "links", rate, floors.min_network_bytes_per_s, factor, _LINK_REMEDY),
        *_lost_packets(machine),
    ]
    yield from faults
    if not faults and len(machine.nodes) == 2:
        yield HealthCheck("links", "two nodes have one link, so only a floor can show that it is slow")
    elif not faults and len(machine.nodes) > 2:
        yield HealthCheck(
            "links", f"none of {counted(len(machine.nodes), 'node')} stands out from its partners"
        )


def storage(machine: MeasuredMachine, floors: Floors) -> Iterator[HealthCheck]:
    rate = _read_rate(machine)
    text = ", ".join(sorted({node.storage.file_system for node in machine.nodes}))
    if rate.values:
        text += f", read at {rate_text(rate.median)} by the median node"
    unfitness = next(filter(None, (node.storage.unfitness for node in machine.nodes)), None)
    yield HealthCheck("storage", text, unfitness)

    remedy = "Check that node's file system client and its disk, or exclude it."
    if failed := [node for node in machine.nodes if node.storage.error]:
        text = f"{first_few([node.host for node in failed])} could not use it: {failed[0].storage.error}"
        if len(failed) == len(machine.nodes):
            yield HealthCheck(
                "reading", text, "Generate the data set, or choose a folder that can be written."
            )
        else:
            yield HealthCheck("reading", text, remedy, tuple(node.name for node in failed))
    if rate.values:
        yield from _slow_nodes(
            machine, "reading", rate, floors.min_storage_bytes_per_s, _STORAGE_FACTOR, remedy
        )
