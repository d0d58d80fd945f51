import itertools
from dataclasses import replace

import numpy as np
import pytest

from fractalbench.reference import streams
from fractalbench.reference.datagen import fractals, kernels, volumes
from fractalbench.reference.runtime.errors import RunError
from support import fractal_oracle, workload

DATA = workload.settings().data
KEY, HALF = np.uint64(7), np.uint64(2**52)


def category(diagonal, first=(0, 0, 0), second=(1, 1, 1)):
    matrix = np.diag(np.broadcast_to(diagonal, 3)).ravel()
    return fractals.Category(np.array([[*matrix, *first], [*matrix, *second]], float), HALF)


def cells(chosen, instance=0, edge=32, points=20_000):
    keys = fractals.voxelise_instance(chosen, instance, 7, edge, 0, np.empty(points, np.uint64))
    return np.array(np.unravel_index((keys >> kernels.LAYER_BITS).astype(int), (edge,) * 3))


def test_the_generator_is_splitmix64():
    # The first outputs of Vigna's splitmix64.c for the state 0.
    assert streams.integers(0, 3).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    expected = list(itertools.islice(fractal_oracle.draws(523, "a", 1), 5, 9))
    assert streams.integers(streams.stream(523, "a", 1), 4, start=5).tolist() == expected


@pytest.mark.parametrize(
    ("scale", "numbers"), [(4, range(0, 240, 3)), (5, range(0, 240, 7)), (7, [0, 100, 239])]
)
def test_volumes_match_a_plain_python_version(scale, numbers):
    recipe = volumes.Recipe.of(replace(DATA, problem_scale=scale))
    for number in numbers:
        volume, expected = recipe.make(number), fractal_oracle.mask(523, 5, number, 2**scale).ravel()
        assert volume.indices.tolist() == np.flatnonzero(expected).tolist()
        assert volume.labels.tolist() == expected[expected > 0].tolist()


def test_asking_for_more_categories_keeps_the_earlier_ones_and_repeats_none():
    few, more = (fractals.find_categories(replace(DATA, n_categories=count)) for count in (2, 7))
    assert [one.maps.tolist() for one in few] == [one.maps.tolist() for one in more[:2]]
    assert len({one.maps.tobytes() for one in more}) == 7


def test_the_search_stops_when_it_has_enough(monkeypatch):
    tried, candidate = [], fractals.candidate
    monkeypatch.setattr(fractals, "candidate", lambda *which: tried.append(which[1]) or candidate(*which))
    fractals.find_categories(DATA)
    assert tried == list(range(fractal_oracle.accepted(523, 5)[-1] + 1))


def test_a_threshold_that_nothing_passes_ends_in_an_error(monkeypatch):
    monkeypatch.setattr(fractals, "MAX_TRIES", 50)
    with pytest.raises(RunError, match=r"50 candidates in a row failed variance_threshold 0\.999"):
        fractals.find_categories(replace(DATA, variance_threshold=0.999))


def test_a_flat_category_is_rejected():
    assert fractals.is_acceptable(category(0.5), 7, 0.15)
    assert not fractals.is_acceptable(category(0.5, second=(1, 1, 0)), 7, 0.0)


@pytest.mark.parametrize("points", [0, -5])
def test_no_points_write_nothing(points):
    maps, memory = category(0.5).maps, np.full(8, 99, np.uint64)
    assert not kernels.survey(maps, HALF, KEY, points)[1].any()
    assert kernels.voxelise(maps, HALF, KEY, np.zeros(3), 1.0, 8, np.uint64(0), memory[4:4]) == 0
    assert (memory == 99).all()


@pytest.mark.parametrize("diagonal", [1.5, (0.5, 0.5, -3), 1e200, np.nan, np.inf])
@pytest.mark.parametrize("points", [100, 5000])
def test_the_runaway_check_fails_on_a_diverging_map(diagonal, points):
    assert kernels.survey(category(0.5).maps, HALF, KEY, points)[0]
    assert not kernels.survey(category(diagonal).maps, HALF, KEY, points)[0]


def test_a_diverging_instance_is_retried_with_a_tamer_factor():
    # Instance 12 scales the first number by 1.6. That and 1.3 diverge, and 1.15 does not.
    expected = category((0.8 * (1 + 0.25 * (1.6 - 1)), 0.8, 0.8))
    assert (cells(category(0.8), instance=12) == cells(expected)).all()
    with pytest.raises(RunError, match="runs away even unscaled"):
        cells(category(2.0), instance=12)


def test_voxelisation_keeps_the_aspect_ratio_and_centres():
    found = cells(category(0.5, second=(1, 0.5, 0.25)))
    assert found.min(axis=1).tolist() == [0, 8, 12]
    assert (found.max(axis=1) - [31, 23, 19]).tolist() in ([0, a, b] for a in (0, 1) for b in (0, 1))


def test_colours_lie_apart_from_each_other_and_from_black():
    palette = np.array(volumes.palette(DATA))
    assert not palette[0].any()
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(palette, 2)) > 150


def test_the_split_has_every_volume_once():
    training, validation = volumes.split(DATA)
    assert (len(training), len(validation)) == (168, 72)
    assert sorted(training + validation) == list(range(240))


def test_a_label_means_the_same_category_even_if_a_split_lacks_one():
    settings = replace(DATA, n_instances_used_per_fractal=2, n_fracts_per_vol=1, val_split=10)
    recipe, (training, validation) = volumes.Recipe.of(settings), volumes.split(settings)
    assert len(validation) == 1
    for number in training + validation:
        ((kind, _),) = recipe.contents[number]
        assert set(recipe.make(number).labels.tolist()) == {kind + 1}
