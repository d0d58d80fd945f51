"""The time of a step and of an epoch, from a rank's work and a machine's rates.

A message costs a latency, plus its bytes over a bandwidth, and a CPU rank pays an overhead for each exchange.
docs/planning.md compares this with real runs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fractalbench.harness.planning import estimates
from fractalbench.harness.planning.step_work import AllReduces, HaloRound, RankBlock, StepWork, step_work
from fractalbench.reference.layout import DIRECT_SUM_SHARDS, Layout
from fractalbench.reference.settings import Settings


@dataclass(frozen=True)
class LinkRate:
    """The defaults are those of a link that limits nothing."""

    bytes_per_s: float = math.inf
    """In each direction at once."""
    latency_s: float = 0.0

    def seconds(self, size: float) -> float:
        return self.latency_s + size / self.bytes_per_s if size else 0.0


@dataclass(frozen=True)
class RankSpeed:
    """That one rank sustains, over all that it does apart from communicating and waiting for input."""

    training_flops_per_s: float
    validation_flops_per_s: float


@dataclass(frozen=True)
class MachineRates:
    speed: RankSpeed
    network: LinkRate
    """Of a node, whose ranks share it."""
    intra_node: LinkRate
    """Of one rank, to the others in its node."""
    storage_bytes_per_s: float = math.inf
    """For all ranks together."""
    exchange_overhead_s: float = 0.0
    """What each exchange between shards costs a CPU rank beyond its latency. No arithmetic hides it."""


@dataclass(frozen=True)
class StepParts:
    """Seconds. Communication and input count only as far as no arithmetic hides them."""

    compute_s: float
    halo_s: float
    norm_s: float
    gradients_s: float
    input_s: float

    @property
    def total_s(self) -> float:
        return self.compute_s + self.halo_s + self.norm_s + self.gradients_s + self.input_s


@dataclass(frozen=True)
class Forecast:
    step: StepParts
    """With a full batch."""
    training_s: float
    validation_s: float

    @property
    def epoch_s(self) -> float:
        return self.training_s + self.validation_s


def batches(volumes: int, global_batch: int) -> Iterator[tuple[int, int]]:
    """How many batches of which size one pass over the volumes makes."""
    full, rest = divmod(volumes, global_batch)
    if full:
        yield full, global_batch
    if rest:
        yield 1, rest


def _tree_hops(members: int) -> int:
    """An all-reduce goes up a binary tree and down again."""
    return 2 * math.ceil(math.log2(members))


def _ring_share(members: int) -> float:
    """How many times a tensor's size each member of a ring sends."""
    return 2 * (1 - 1 / members)


@dataclass(frozen=True)
class _Model:
    settings: Settings
    layout: Layout
    ranks_per_node: int
    accelerated: bool
    rates: MachineRates

    def step(self, global_batch: int, *, training: bool) -> StepParts:
        samples = math.ceil(global_batch / self.layout.replicas)
        block = RankBlock.worst(self.settings, self.layout)
        work = step_work(self.settings, self.layout, block, samples, self.accelerated, training=training)
        speed = self.rates.speed.training_flops_per_s if training else self.rates.speed.validation_flops_per_s
        busy = (work.flops / speed, self._halos(work, speed), self._norms(work), self._gradients(work, speed))
        reading_s = global_batch * estimates.volume_bytes(self.settings) / self.rates.storage_bytes_per_s
        return StepParts(*busy, input_s=max(0.0, reading_s - sum(busy)) if self._reads_ahead else reading_s)

    @property
    def _reads_ahead(self) -> bool:
        return estimates.loader_workers(self.settings, self.accelerated) > 0

    def _stays_in_node(self, consecutive_ranks: int) -> bool:
        """Whether every such group of ranks lies within one node."""
        return self.ranks_per_node % consecutive_ranks == 0

    def _share_leaving_node(self, axis: int) -> float:
        """Of the halos that a node's ranks send along an axis."""
        stride = math.prod(self.layout.shards[axis + 1 :])
        if self._stays_in_node(stride * self.layout.shards[axis]):
            return 0.0
        return min(1.0, stride / self.ranks_per_node)

    @cached_property
    def _shares_leaving_node(self) -> list[float]:
        return [self._share_leaving_node(axis) for axis in range(3)]

    def _exchange_s(self, halo: HaloRound) -> float:
        by_axis = zip(self._shares_leaving_node, halo.bytes_by_axis, strict=True)
        leaving = sum(share * size for share, size in by_axis)
        between_nodes = self.rates.network.seconds(leaving * self.ranks_per_node)
        within_node = self.rates.intra_node.seconds(sum(halo.bytes_by_axis) - leaving)
        return max(between_nodes, within_node)

    def _halos(self, work: StepWork, speed: float) -> float:
        exposed = (max(0.0, self._exchange_s(halo) - halo.overlapping_flops / speed) for halo in work.halos)
        return sum(exposed) + len(work.halos) * self.rates.exchange_overhead_s

    def _nodes_of(self, consecutive_ranks: int) -> int:
        if self._stays_in_node(consecutive_ranks):
            return 1
        return max(2, math.ceil(consecutive_ranks / self.ranks_per_node))

    def _all_reduces(self, sums: AllReduces, ranks: int) -> float:
        nodes = self._nodes_of(ranks)
        stages = ((min(ranks, self.ranks_per_node), self.rates.intra_node), (nodes, self.rates.network))
        if self.accelerated:
            # Within each node, and then between the nodes.
            latency_s = sum(_tree_hops(members) * link.latency_s for members, link in stages)
            transfer_s = max(_ring_share(members) * sums.bytes / link.bytes_per_s for members, link in stages)
        else:
            # gloo has one ring of all ranks, which goes at the pace of its slowest link.
            links = [link for members, link in stages if members > 1]
            latency_s = 2 * (ranks - 1) * max(link.latency_s for link in links)
            transfer_s = _ring_share(ranks) * sums.bytes / min(link.bytes_per_s for link in links)
        return sums.calls * latency_s + transfer_s

    def _norms(self, work: StepWork) -> float:
        shards = self.layout.shards_per_sample
        overhead_s = work.norms.calls * self.rates.exchange_overhead_s
        if self.accelerated or shards > DIRECT_SUM_SHARDS:
            return self._all_reduces(work.norms, shards) + overhead_s
        # A few CPU shards send their small sums straight to each other.
        link = self.rates.intra_node if self._stays_in_node(shards) else self.rates.network
        return work.norms.calls * link.latency_s + overhead_s

    def _gradients(self, work: StepWork, speed: float) -> float:
        """All buckets but the last can travel during the backward pass, while no halo does."""
        if not work.gradients.calls:
            return 0.0
        seconds = self._all_reduces(work.gradients, self.layout.ranks)
        hidden_halos_s = sum(
            min(self._exchange_s(halo), halo.overlapping_flops / speed)
            for halo in work.halos
            if halo.meets_gradients
        )
        return max(
            seconds / work.gradients.calls, seconds - (work.overlapping_flops / speed - hidden_halos_s)
        )


def forecast(
    settings: Settings, nodes: int, ranks_per_node: int, accelerated: bool, rates: MachineRates
) -> Forecast:
    layout = Layout.of(settings, nodes * ranks_per_node)
    model = _Model(settings, layout, ranks_per_node, accelerated, rates)
    global_batch = settings.local_batch_size * layout.replicas
    step = model.step(global_batch, training=True)
    training_s = sum(
        count * (step if size == global_batch else model.step(size, training=True)).total_s
        for count, size in batches(settings.training_volumes, global_batch)
    )
    validation_s = sum(
        count * model.step(size, training=False).total_s
        for count, size in batches(settings.validation_volumes, global_batch)
    )
    return Forecast(step, training_s, validation_s)
