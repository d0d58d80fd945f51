"""Layouts that cannot run or break the batch limit, and the nearest ones that work."""

import itertools
import math
from collections.abc import Iterator

from fractalbench import rules
from fractalbench.reference.layout import Layout, layout_conflicts
from fractalbench.reference.settings import Conflict, Settings

_SUGGESTIONS = 3


def _remedies(settings: Settings, ranks: int, least_batch: int) -> Iterator[str]:
    """`least_batch` is the local batch that a suggestion must allow."""
    wanted, most_replicas = settings.dc_num_shards, rules.MAX_GLOBAL_BATCH // least_batch
    per_sample = math.prod(wanted)
    if max(wanted) <= settings.bottleneck_edge:
        if ranks % per_sample == 0 and (batch := rules.MAX_GLOBAL_BATCH // (ranks // per_sample)):
            yield f"local_batch_size {batch}"
        near = {ranks // per_sample, ranks // per_sample + 1}
        for replicas in sorted({min(count, most_replicas) for count in near} - {0}):
            yield f"{replicas * per_sample} rank(s) in all"

    counts = [count for count in range(1, settings.bottleneck_edge + 1) if ranks % count == 0]
    workable = [
        shards
        for shards in itertools.product(counts, repeat=3)
        if ranks % math.prod(shards) == 0 and ranks // math.prod(shards) <= most_replicas
    ]
    workable.sort(key=lambda shards: sum(math.log(a / b) ** 2 for a, b in zip(shards, wanted, strict=True)))
    for shards in workable[:_SUGGESTIONS]:
        yield f"dc_num_shards {list(shards)}"
    if not workable and max(wanted) > settings.bottleneck_edge:
        shards = tuple(min(count, settings.bottleneck_edge) for count in wanted)
        yield f"dc_num_shards {list(shards)} on {math.prod(shards)} rank(s)"


def conflicts(settings: Settings, ranks: int, *, batch_given: bool, scored: bool) -> Iterator[Conflict]:
    found = list(layout_conflicts(settings, ranks))
    replicas = Layout.of(settings, ranks).replicas
    if scored and not found and replicas * settings.local_batch_size > rules.MAX_GLOBAL_BATCH:
        message = (
            f"{replicas} replica(s) with a local batch of {settings.local_batch_size} make a global batch of "
            f"{replicas * settings.local_batch_size}, over the limit of {rules.MAX_GLOBAL_BATCH}."
        )
        found.append(Conflict(("local_batch_size", "nodes", "ranks_per_node", "dc_num_shards"), message))
    for conflict in found:
        least_batch = min(settings.local_batch_size, rules.MAX_GLOBAL_BATCH + 1) if batch_given else 1
        remedies = "; ".join(_remedies(settings, ranks, least_batch)) or "local_batch_size 1"
        yield Conflict(conflict.keys, f"{conflict.message} Nearest that work: {remedies}.")
