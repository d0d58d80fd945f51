import json

import pytest

from support.forgery import Edit, reseal, variant
from support.product import summary_of
from support.timings import H100

DAY_MS = 86_400_000


def postpone(result, days):
    for run in range(5):
        with Edit(result, run) as log:
            for record in log.records:
                record["time_ms"] += days * DAY_MS
    reseal(result)


def test_speed_and_epochs_are_told_apart_and_what_differs_is_named(here, result, tmp_path):
    later = variant(result, tmp_path / "later", pace=10, warmup_batches=7, software={"torch": "9.9"})
    output = here("compare", result, later)
    rows = {line[:14].strip(): line[14:] for line in output.splitlines()}
    assert rows["epoch time"].startswith("+900.0%")
    assert rows["epochs"].startswith("+0.0%")
    assert rows["epochs"].endswith("within the noise")
    assert rows["equal epochs"].startswith("FOM -90.0%")
    assert ("warmup_batches" in output, "9.9" in output, "precision" in output) == (True, True, False)

    found = json.loads(here("compare", result, later, "--format", "json"))
    assert found["comparisons"][0]["epoch_time_ratio"]["value"] == pytest.approx(10)
    assert {"group": "settings", "key": "warmup_batches", "values": ["2", "7"]} in found["differences"]


def test_results_that_cannot_be_compared_are_refused_by_name(here, result, tmp_path):
    assert "the baseline is medium" in here("compare", H100, result, status=2)
    assert "is one result" in here("compare", result, status=2)
    assert "is no folder" in here("compare", result, "missing", status=2)
    (tmp_path / "empty").mkdir()
    assert "holds no campaign" in here("compare", "empty", status=2)
    assert "holds no logs" in here("compare", result, "empty", status=2)
    broken = variant(result, tmp_path / "broken")
    (broken / "result_2.txt").unlink()
    assert "SCORE-1" in here("compare", result, broken, status=2)


@pytest.mark.parametrize("name", ["result_2026.tar.gz", "._result_0.txt", "result_0.txt.bak"])
def test_a_file_that_is_named_like_a_log_makes_no_result_of_its_folder(here, result, name):
    (result.parent / name).touch()
    assert len(json.loads(here("compare", result.parent, "--format", "json"))["histories"]) == 1
    assert "holds no logs" in here("compare", result, result.parent, status=2)


def test_a_systems_campaigns_are_shown_by_date_with_those_set_aside(here, result, tmp_path):
    submitter = result.parents[2]
    (submitter / "earlier/box").mkdir(parents=True)
    for name, days, pace in (("tiny-a", -1, 1.5), ("tiny-b", -2, 2), ("tiny-unfinished", -3, 1)):
        campaign = variant(result, tmp_path / name, pace=pace, campaign=name, warmup_batches=5)
        postpone(campaign, days)
        campaign.rename(submitter / "earlier/box" / name)
    (submitter / "earlier/box/tiny-unfinished/result_4.txt").unlink()

    output = here("compare", submitter)
    assert output.index("tiny-b") < output.index("tiny-a") < output.index("left out")
    assert ("-25.0%" in output, "warmup_batches was 5, and is 2" in output) == (True, True)
    assert (tmp_path / "report/history-local-box-tiny.png").read_bytes().startswith(b"\x89PNG")
    (history,) = json.loads(here("compare", result.parent, "--format", "json"))["histories"]
    foms = [campaign["summary"]["fom"] / summary_of(result)["fom"] for campaign in history["campaigns"]]
    assert foms == pytest.approx([1 / 2, 1 / 1.5, 1], rel=1e-3)
