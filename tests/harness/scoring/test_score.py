import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fractalbench.harness.scoring import convergence, score, student
from fractalbench.harness.scoring.convergence import ConvergencePoint

TIMES = st.lists(st.floats(0.001, 1e6), min_size=5, max_size=5)


@given(TIMES, st.randoms())
def test_the_score_is_scipys_trimmed_mean_in_any_order(times, chance):
    assert score.trimmed_mean(times) == pytest.approx(stats.trim_mean(times, 0.2))
    assert score.trimmed_mean(chance.sample(times, 5)) == score.trimmed_mean(times)


@given(TIMES, st.integers(0, 4), st.floats(0, 1e6) | st.just(math.inf))
def test_a_slower_or_failed_run_never_raises_the_fom(times, run, delay):
    before = score.fom(score.trimmed_mean(times))
    times[run] += delay
    assert score.fom(score.trimmed_mean(times)) <= before


@given(TIMES)
def test_two_failures_leave_no_score(times):
    assert score.trimmed_mean([*times[:3], math.inf, math.inf]) is None


def test_the_interval_is_scipys():
    times = [10.0, 11.5, 12.0, 14.0, 30.0]
    low, high = stats.mstats.trimmed_mean_ci(times, (0.2, 0.2))
    assert score.half_width(times) == pytest.approx((high - low) / 2)


def test_the_worked_example_of_a_convergence_point():
    point = ConvergencePoint.of([9, 10, 10, 10, 11, 11, 11, 12, 12, 13])
    assert (point.mean, point.deviation, point.limit) == pytest.approx((10.875, 1.13578, 9.46547), abs=5e-6)
    assert ConvergencePoint.of([2] * 10).deviation == 0.5


def test_points_are_interpolated_on_the_lower_hull_and_never_extrapolated():
    points = {batch: ConvergencePoint(mean, batch, 8) for batch, mean in enumerate([10, 12, 20, 13], start=1)}
    assert convergence.lower_hull(points) == [1, 4]
    assert convergence.interpolate(points, 5) is None
    del points[3]
    assert convergence.interpolate(points, 3) == ConvergencePoint(12, 3, 8)


def test_at_a_measured_batch_size_the_point_is_the_measured_one_even_above_the_hull():
    points = {batch: ConvergencePoint(mean, 1, 8) for batch, mean in enumerate([10, 20, 13], start=1)}
    assert convergence.interpolate(points, 2).mean == 20


@pytest.mark.parametrize("probability", [0.95, 0.975])
def test_students_quantiles_are_scipys(probability):
    found = [student.quantile(probability, degrees) for degrees in range(1, 200)]
    assert found == pytest.approx(stats.t.ppf(probability, range(1, 200)), rel=1e-9)
    assert pytest.approx(stats.t.ppf(0.975, 2), rel=1e-9) == student.QUANTILE_975_OF_2
