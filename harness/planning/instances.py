"""How many instances of a throughput measurement a machine can hold."""

from collections.abc import Callable

MAX_INSTANCES = 8192


def divides(nodes: int, ranks_per_node: int, instances: int) -> bool:
    """Whether each instance gets whole nodes, or an equal part of one."""
    if nodes % instances == 0:
        return True
    return instances % nodes == 0 and ranks_per_node % (instances // nodes) == 0


def nearest_counts(nodes: int, ranks_per_node: int, wanted: int, works: Callable[[int], bool]) -> list[int]:
    """The nearest count below `wanted` and the nearest above it, of those that divide and work."""
    most = min(nodes * ranks_per_node, MAX_INSTANCES)
    below = range(min(wanted - 1, most), 0, -1)
    above = range(wanted + 1, most + 1)
    nearest = (
        next((count for count in side if divides(nodes, ranks_per_node, count) and works(count)), None)
        for side in (below, above)
    )
    return [count for count in nearest if count]
