"""Which nodes the `probe` job times together. The number of turns does not grow with the machine."""

import math
from collections.abc import Sequence

ROUNDS = 6
_NEIGHBOUR_ROUNDS = 2
_WAVE_NODES = 16
_MOST_WAVES = 32


def partner(node: int, nodes: int, round_number: int) -> int | None:
    """The node that another is paired with, or None if it sits this round out.

    The first two rounds pair a node with the one after it and the one before. They usually share a switch,
    so no node looks slow only for having had distant partners. The others are rounds of a tournament.
    """
    if round_number < _NEIGHBOUR_ROUNDS:
        place = ((node - round_number) % nodes) ^ 1
        return (place + round_number) % nodes if place < nodes else None
    # The circle method: an odd number of nodes face each other across a circle, and the one that is left
    # over meets the node in its centre, if there is one.
    circle = nodes - 1 + nodes % 2
    stride = max(1, circle // (ROUNDS - _NEIGHBOUR_ROUNDS))
    left_over = (round_number - _NEIGHBOUR_ROUNDS) * stride % circle
    if node == circle:
        return left_over
    if node == left_over:
        return circle if circle < nodes else None
    return (2 * left_over - node) % circle


def waves(nodes: Sequence[int]) -> list[Sequence[int]]:
    """Groups of nearly equal size that read in turn. All at once would measure only the file server."""
    count = min(_MOST_WAVES, math.ceil(len(nodes) / _WAVE_NODES))
    # Nodes of one rack share its uplink, so each wave takes from all over the machine.
    return [nodes[first::count] for first in range(count)]
