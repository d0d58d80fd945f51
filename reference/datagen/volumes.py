"""What goes into each volume, its colours, and the split."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fractalbench.reference import streams
from fractalbench.reference.datagen import fractals, kernels
from fractalbench.reference.datagen.sparse import SparseVolume
from fractalbench.reference.manifest import index_bytes
from fractalbench.reference.settings import DataSettings

_COLOUR_CANDIDATES = 64


def palette(settings: DataSettings) -> tuple[tuple[int, ...], ...]:
    """A colour in 256ths for each label: black, then always the candidate farthest from those chosen."""
    colours = np.zeros((1, 3), np.int64)
    for category in range(settings.n_categories):
        draws = streams.integers(
            streams.stream(settings.dataset_seed, "colour", category), 3 * _COLOUR_CANDIDATES
        )
        candidates = (draws >> np.uint64(56)).astype(np.int64).reshape(-1, 3)
        nearest = np.square(candidates[:, None] - colours).sum(axis=2).min(axis=1)
        colours = np.vstack([colours, candidates[nearest.argmax()]])
    return tuple(tuple(colour) for colour in colours.tolist())


def split(settings: DataSettings) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The numbers of the training volumes and of the validation volumes, each ascending."""
    order = streams.permutation(streams.stream(settings.dataset_seed, "split"), settings.volumes)
    held_out = settings.validation_volumes
    return tuple(sorted(order[held_out:])), tuple(sorted(order[:held_out]))


def contents(settings: DataSettings) -> list[list[tuple[int, int]]]:
    """For each volume, the (category, instance) of its fractals in painting order."""
    seed = settings.dataset_seed
    group = settings.n_fracts_per_vol
    used = settings.n_instances_used_per_fractal // group * group
    drawn = [
        (category, instance)
        for category in range(settings.n_categories)
        for instance in streams.permutation(streams.stream(seed, "draw", category), fractals.INSTANCES)[:used]
    ]
    shuffled = [drawn[i] for i in streams.permutation(streams.stream(seed, "shuffle"), len(drawn))]
    return [shuffled[start : start + group] for start in range(0, len(shuffled), group)]


@dataclass(frozen=True)
class Recipe:
    """All that is needed to make any volume, in any order."""

    settings: DataSettings
    categories: list[fractals.Category]
    contents: list[list[tuple[int, int]]]

    @classmethod
    def of(cls, settings: DataSettings) -> Self:
        return cls(settings, fractals.find_categories(settings), contents(settings))

    def make(self, number: int) -> SparseVolume:
        """Each fractal is a layer. A voxel's key is its index and then its layer, so sorting stacks them."""
        settings = self.settings
        layers = self.contents[number]
        points = settings.points_per_instance
        keys = np.empty(len(layers) * points, np.uint64)
        count = 0
        for layer, (category, instance) in enumerate(layers):
            stream = streams.stream(settings.dataset_seed, "instance", category, instance)
            room = keys[count : count + points]
            filled = fractals.voxelise_instance(
                self.categories[category], instance, stream, settings.edge, layer, room
            )
            count += filled.size
        keys = keys[:count]
        keys.sort()
        top = keys[: kernels.keep_top_layer(keys)]

        label_of_layer = np.array([category + 1 for category, _ in layers], np.uint8)
        labels = label_of_layer[top.astype(np.uint8)]  # A key's lowest byte is its layer.
        top >>= kernels.LAYER_BITS
        indices = top.astype(f"<u{index_bytes(settings.edge)}", copy=False)
        return SparseVolume(settings.edge, indices, labels)
