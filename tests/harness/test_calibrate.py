import shutil

import pytest
import yaml

from support.forgery import Edit
from support.product import summary_of


@pytest.fixture
def more(result, tmp_path):
    """The same runs under five other seeds."""
    shutil.copytree(result, tmp_path / "more")
    for run in range(5):
        with Edit(tmp_path / "more", run) as log:
            log["seed"] = log["training_seed"] = run
    return tmp_path / "more"


def test_ten_seeds_give_a_point_and_five_repeated_do_not(here, result, more):
    epochs = sorted(2 * [run["epochs"] for run in summary_of(result)["runs"]])
    assert yaml.safe_load(here("calibrate", result, more)) == {"tiny": {4: epochs}}
    assert "has 5 different seeds" in here("calibrate", result, result, status=2)


def test_runs_on_sparse_input_count_like_those_on_dense(here, result, more):
    dense = here("calibrate", result, more)
    for run in range(5):
        with Edit(more, run) as log:
            log["input"] = "sparse"
    assert here("calibrate", result, more) == dense


@pytest.mark.parametrize(
    ("key", "value"),
    [("starting_learning_rate", 0.01), ("reference_digest", "0" * 64), ("eval_accuracy", 0.5)],
)
def test_a_run_that_cannot_count_is_refused_and_not_skipped(here, result, more, key, value):
    with Edit(more) as log:
        log[key] = value
    assert "more/result_4.txt" in here("calibrate", result, more, status=2)
