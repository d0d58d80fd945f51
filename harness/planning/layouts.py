"""The layouts that fit some hardware, and which of them are best."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from fractalbench import rules
from fractalbench.harness.planning import estimates
from fractalbench.harness.planning.forecast import forecast
from fractalbench.harness.planning.hardware import Hardware
from fractalbench.reference.layout import Layout
from fractalbench.reference.settings import Settings

BATCH_REMARK = "Another global batch changes the epochs needed, so a shorter epoch may not be a better score."

_CUTS_TRIED = 4


@dataclass(frozen=True)
class Candidate:
    """Settings whose shards and local batch suit the hardware."""

    settings: Settings
    hardware: Hardware

    @property
    def layout(self) -> Layout:
        return Layout.of(self.settings, self.hardware.ranks)

    @property
    def global_batch(self) -> int:
        return self.settings.local_batch_size * self.layout.replicas

    @property
    def imbalance(self) -> float:
        """By how much the largest block exceeds the mean."""
        largest = math.prod(estimates.largest_block(self.settings, self.layout))
        return largest * self.layout.shards_per_sample / int(self.settings.edge**3) - 1

    @cached_property
    def epoch_s(self) -> float:
        """At typical rates."""
        on = self.hardware
        return forecast(
            self.settings, on.nodes, on.ranks_per_node, on.accelerated, on.typical_rates()
        ).epoch_s


def _block_size(shards: tuple[int, ...], bottleneck_edge: int) -> int:
    """Of the largest block with its halo, at a middle level, where both count."""
    return math.prod(8 * math.ceil(bottleneck_edge / count) + 2 * (count > 1) for count in shards)


@cache
def _cuts(shards: int, bottleneck_edge: int) -> Sequence[tuple[int, ...]]:
    """The few ways to make that many shards that give the smallest blocks, each in one order of the axes."""
    counts = [count for count in range(1, min(shards, bottleneck_edge) + 1) if shards % count == 0]
    cuts = [cut for cut in itertools.combinations_with_replacement(counts, 3) if math.prod(cut) == shards]
    return sorted(cuts, key=lambda cut: _block_size(cut, bottleneck_edge))[:_CUTS_TRIED]


def fitting(
    settings: Settings, hardware: Hardware, batch: int, local_batch: int | None
) -> Iterator[Candidate]:
    """Layouts that use every rank, and keep within the memory and the limit of the global batch.

    Without a `local_batch`, each comes with the one that reaches the global `batch`, and then with the
    smaller ones.
    """
    for replicas in range(1, rules.MAX_GLOBAL_BATCH + 1):
        if hardware.ranks % replicas:
            continue
        local_batches = [local_batch] if local_batch else range(math.ceil(batch / replicas), 0, -1)
        for local in (local for local in local_batches if local * replicas <= rules.MAX_GLOBAL_BATCH):
            for cut in _cuts(hardware.ranks // replicas, settings.bottleneck_edge):
                if not hardware.holds(replace(settings, dc_num_shards=cut, local_batch_size=local)):
                    continue
                for shards in dict.fromkeys(itertools.permutations(cut)):
                    yield Candidate(replace(settings, dc_num_shards=shards, local_batch_size=local), hardware)


def _rank(candidate: Candidate) -> tuple[float, int, list[int]]:
    """Among equals, fewer shards come first, and then cuts along the depth, whose faces are contiguous."""
    shards = candidate.layout.shards
    return float(f"{candidate.epoch_s:.6g}"), math.prod(shards), [-count for count in shards]


def nearest_batch(
    settings: Settings, hardware: Hardware, batch: int, local_batch: int | None
) -> Candidate | None:
    """The best layout at the global `batch`, or else at the one that is off by the smallest factor."""
    candidates = list(fitting(settings, hardware, batch, local_batch))
    if not candidates:
        return None
    nearest = min(
        {one.global_batch for one in candidates}, key=lambda size: (max(size / batch, batch / size), size)
    )
    return min((one for one in candidates if one.global_batch == nearest), key=_rank)


def best(
    settings: Settings,
    hardware: Hardware,
    batch: int,
    local_batch: int | None,
    count: int,
    *,
    turned: bool = False,
) -> list[Candidate]:
    """At most `count`, with the shortest epoch first. Given room for two, one is that of `nearest_batch`.

    Layouts that only swap the axes of a better one are left out, or with `turned` fill the places left.
    """
    largest_batches: dict[tuple[int, ...], Candidate] = {}
    for candidate in fitting(settings, hardware, batch, local_batch):
        largest_batches.setdefault(candidate.layout.shards, candidate)
    ranked = sorted(largest_batches.values(), key=_rank)
    distinct: dict[tuple[int, ...], Candidate] = {}
    for candidate in ranked:
        distinct.setdefault(tuple(sorted(candidate.layout.shards)), candidate)

    chosen = list(distinct.values())[:count]
    reference = nearest_batch(settings, hardware, batch, local_batch)
    if reference and reference not in chosen and count > 1:
        chosen = [*chosen[: count - 1], reference]
    if turned:
        chosen += [candidate for candidate in ranked if candidate not in chosen][: count - len(chosen)]
    return sorted(chosen, key=_rank)
