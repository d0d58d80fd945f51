"""Categories, their instances, and the voxels of an instance."""

from dataclasses import dataclass

import numpy as np

from fractalbench.reference import streams
from fractalbench.reference.datagen import kernels
from fractalbench.reference.datagen.kernels import Floats, Keys
from fractalbench.reference.runtime.errors import RunError
from fractalbench.reference.settings import DataSettings

SEARCH_POINTS = 65_536
MAX_TRIES = 10_000
# An instance scales one of the 12 numbers of both maps by one of these. Instance 0 scales none.
FACTORS = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6)
INSTANCES = 1 + 12 * len(FACTORS)
# How much of its factor an instance keeps at each further try, if its points run away.
RETREATS = (0.5, 0.25, 0.1, 0.0)


@dataclass(frozen=True, eq=False)
class Category:
    """Two affine maps. The chaos game applies one of them at random, over and over, to draw a fractal."""

    maps: Floats
    """(2, 12): for each map x -> Ax + b, the rows of A and then b."""
    threshold: np.uint64
    """The 53-bit draw below which the first map is taken."""


def _determinant(numbers: Floats) -> float:
    a, b, c, d, e, f, g, h, i = (float(number) for number in numbers[:9])
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)


def candidate(seed: int, number: int) -> Category:
    maps = streams.symmetric(streams.stream(seed, "candidate", number), 24).reshape(2, 12)
    # A map is taken the more often, the larger the volume of its image.
    first = abs(_determinant(maps[0]))
    second = abs(_determinant(maps[1]))
    return Category(maps, np.uint64(int(first / (first + second) * 2**53)))


def is_acceptable(category: Category, key: int, variance_threshold: float) -> bool:
    game = (category.maps, category.threshold, np.uint64(key), SEARCH_POINTS)
    bounded, (low, high, total) = kernels.survey(*game)
    extent = high - low
    if not bounded or extent.min() <= 0:
        return False
    variance = np.array(kernels.squared_deviations(*game, total / SEARCH_POINTS)) / SEARCH_POINTS
    scale = 2 / extent
    return bool((variance * (scale * scale) > variance_threshold).all())


def find_categories(settings: DataSettings) -> list[Category]:
    """The first candidates that are acceptable. Asking for more keeps the earlier ones."""
    seed = settings.dataset_seed
    found: list[Category] = []
    number = 0
    tries = 0
    while len(found) < settings.n_categories:
        if tries == MAX_TRIES:
            raise RunError(
                f"{MAX_TRIES} candidates in a row failed variance_threshold {settings.variance_threshold}, "
                f"after {len(found)} of {settings.n_categories} categories were found. Lower the threshold."
            )
        category = candidate(seed, number)
        tries += 1
        if is_acceptable(category, streams.stream(seed, "search", number), settings.variance_threshold):
            found.append(category)
            tries = 0
        number += 1
    return found


def _variants(category: Category, instance: int) -> list[Floats]:
    """The maps of an instance, followed by the tamer ones to try if it runs away."""
    if instance == 0:
        return [category.maps]
    column, choice = divmod(instance - 1, len(FACTORS))
    factor = FACTORS[choice]
    variants = []
    for weight in (factor, *(1 + retreat * (factor - 1) for retreat in RETREATS)):
        maps = category.maps.copy()
        maps[:, column] *= weight
        variants.append(maps)
    return variants


def voxelise_instance(category: Category, instance: int, key: int, edge: int, layer: int, out: Keys) -> Keys:
    """The keys of a game of `out.size` points, as the first part of `out`; see `kernels.voxelise`."""
    for maps in _variants(category, instance):
        game = (maps, category.threshold, np.uint64(key))
        bounded, (low, high, _) = kernels.survey(*game, out.size)
        if bounded:
            longest = float((high - low).max())
            scale = edge / longest if longest > 0 else 0.0
            return out[: kernels.voxelise(*game, (low + high) / 2, scale, edge, np.uint64(layer), out)]
    raise RunError(f"instance {instance} of a category runs away even unscaled. Use another dataset_seed.")
