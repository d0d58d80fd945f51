import json
import random
import re
import shutil
import statistics
from unittest import mock
from xml.etree import ElementTree

import pytest

from fractalbench.harness import cli
from fractalbench.harness.commands.gate_flags import gate_argv, read_gates
from fractalbench.harness.compliance.acceptance import Acceptance
from fractalbench.harness.compliance.checker import check_result
from support import product, timings
from support.forgery import Edit, variant
from support.product import ROOT, summary_of, write_system
from support.timings import H100


def test_a_minimum_fom(here, result):
    fom = summary_of(result)["fom"]
    here("check", result, "--min-fom", 0.999 * fom)
    assert "ACCEPT-1" in here("check", result, "--min-fom", 1.001 * fom, status=1)


def test_a_slower_machine_is_told_from_its_baseline(here, result, tmp_path):
    slower = variant(result, tmp_path / "later", pace=1.25)
    here("check", slower, "--baseline", result, "--tolerance", "21%")
    output = here("check", slower, "--baseline", result, "--tolerance", "19%", status=1)
    assert "Speed moved: time per epoch +25.0%, epochs to target +0.0%" in output


def judged(summary, **limits):
    """Whether it passed, and all that was said."""
    judgement = Acceptance(**limits).judge(timings.verdict(summary))
    said = [finding.message for finding in judgement.verdict.findings] + judgement.lines()
    return judgement.verdict.passed, "\n".join(said)


def test_an_unluckier_run_is_told_from_a_slower_machine():
    passed, said = judged(timings.summary([4] * 5), baseline=timings.summary([2] * 5))
    assert not passed
    assert "Epochs moved: time per epoch +0.0%, epochs to target +100.0%" in said


def test_a_slower_first_epoch_is_blamed_on_neither():
    _, said = judged(timings.summary([4] * 5, cold_s=10), baseline=timings.summary([4] * 5))
    assert ("Later epochs do not explain it" in said, "moved" in said) == (True, False)


def test_a_minimum_alone_names_no_cause(here):
    output = here("check", H100, "--min-fom", 70000, status=1)
    assert ("Speed moved" in output, "Epochs moved" in output) == (False, False)
    assert "is -60.7% on the minimum of 70000. This verdict is within the noise" in output


def test_a_verdict_that_luck_decided_says_so_even_if_the_middle_runs_agree():
    unlucky, lucky = timings.summary([3, 4, 4, 4, 8]), timings.summary([3, 3, 3, 3, 5])
    passed, said = judged(unlucky, baseline=lucky)
    assert (passed, "within the noise" in said, "the FOM is +0.0%" in said) == (False, True, True)
    passed, said = judged(unlucky, baseline=lucky, equal_epochs=3)
    assert (passed, "within the noise" in said, "FOM 41667 at 3 epochs is +0.0%" in said) == (
        True,
        False,
        True,
    )


def test_a_gate_at_equal_epochs_tells_a_slower_machine_from_an_unchanged_one():
    """Campaigns with the epoch counts and the timing scatter of the published H100 runs."""
    runs = timings.published().runs
    chance = random.Random(0)

    def like(values):
        return chance.gauss(statistics.fmean(values), statistics.stdev(values))

    first_s = [run.first_epoch_time_s for run in runs]
    later_s = [run.epoch_time_s for run in runs]
    outside_s = [run.outside_epochs_s for run in runs]

    def campaign(slowness):
        drawn = []
        for count in chance.choices([run.epochs for run in runs], k=5):
            times = [like(first_s)] + [like(later_s)] * (count - 1)
            drawn.append(timings.timed_run([slowness * time for time in times], slowness * like(outside_s)))
        return timings.summary_of_runs(drawn)

    trials = 400
    passes = dict.fromkeys(("unchanged", "slower", "unchanged by the FOM"), 0)
    for _ in range(trials):
        baseline, unchanged, slower = campaign(1), campaign(1), campaign(1.06)
        gate = {"baseline": baseline, "tolerance": 3, "equal_epochs": baseline.score.epochs}
        passes["unchanged"] += judged(unchanged, **gate)[0]
        passes["slower"] += judged(slower, **gate)[0]
        passes["unchanged by the FOM"] += judged(unchanged, baseline=baseline, tolerance=3)[0]
    assert passes["unchanged"] > 0.99 * trials
    assert passes["slower"] < 0.01 * trials
    assert passes["unchanged by the FOM"] < 0.7 * trials


@pytest.mark.parametrize(
    ("changes", "remark"),
    [
        ({"epochs": [9, 10, 12, 20, 40]}, "14.00 epochs, far from the baseline's 4.00"),
        ({"outside_s": 0}, "favours this result by 13.5%"),
        ({"precision": "fp16"}, "The precision is fp16, and the baseline's bf16"),
        ({"failed": {1}}, "A run failed"),
        ({"epochs": [1] * 5}, "No run of the result had a second epoch"),
    ],
)
def test_what_a_pass_at_equal_epochs_could_hide_is_remarked_on(changes, remark):
    usual = {"epochs": [4, 3, 3, 5, 8], "outside_s": 5}
    gate = {"baseline": timings.summary(**usual), "equal_epochs": 4}
    assert "remark" not in judged(timings.summary(**usual), **gate)[1]
    passed, said = judged(timings.summary(**usual | changes), **gate)
    assert (passed, remark in said) == (True, True), said


def test_a_larger_batch_does_not_buy_a_pass_in_silence():
    _, said = judged(timings.summary([40] * 5, epoch_s=1, batch=72), min_fom=30000, equal_epochs=4)
    assert ("The global batch is 72" in said, "40.00 epochs, far from 4" in said) == (True, True)
    assert "The global batch is 72" in judged(timings.summary([40] * 5, batch=72), max_epoch_time=9)[1]


def test_time_that_a_gate_on_the_epoch_cannot_see_is_remarked_on():
    passed, said = judged(timings.summary([4] * 5, epoch_s=1, cold_s=36), max_epoch_time=2)
    assert (passed, "only 10% of the time to train" in said) == (True, True)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"batch": 2}, "global batches of 1 and 2"),
        ({"problem": "large"}, "the baseline is medium"),
        ({"division": "open"}, "the open one"),
        ({"failed": {0, 1}}, "no FOM to accept"),
    ],
)
def test_what_cannot_be_judged_at_equal_epochs_is_refused_with_the_reason(changes, reason):
    passed, said = judged(timings.summary([4] * 5, **changes), baseline=timings.published(), equal_epochs=4)
    assert (passed, reason in said) == (False, True), said


def test_a_campaign_that_could_not_be_judged_is_not_started(here, result, tmp_path):
    write_system(tmp_path / "next", run={"local_batch_size": 8})
    words = ("run", "next/system.yml", "--results", "next/results", "--baseline", result, "--dry-run")
    assert "global batches of 4 and 8" in here(*words, "--equal-epochs", status=2)
    here(*words)


def test_the_figures_of_each_gate_are_in_json_and_junit(here):
    words = ("check", H100, "--equal-epochs", 8, "--min-fom", 14000, "--max-epoch-time", 7.5, "--format")
    (checked,) = json.loads(here(*words, "json", status=1))["checked"]
    floor, ceiling = checked["gates"]
    assert (floor["passed"], floor["equal_epochs"], ceiling["passed"]) == (True, 8, False)
    # The run that did take 8 epochs took 67.6 s.
    assert floor["value"] == pytest.approx(1e6 / 67.6, rel=0.01)
    assert ceiling["difference"] == pytest.approx(7.87 / 7.5 - 1, abs=0.001)

    suite = ElementTree.fromstring(here(*words, "junit", status=1))
    figures = {one.get("name"): json.loads(one.get("value")) for one in suite.iter("property")}
    assert (figures["min-fom.value"], figures["epoch_time_s"]) == (floor["value"], ceiling["value"])
    assert suite.find("testcase/failure").get("message") == "ACCEPT-1"


def test_no_gate_passes_on_figures_from_logs_that_break_the_rules(here, result):
    with Edit(result) as log:
        log["target_dice"] = 0.5
    (checked,) = json.loads(here("check", result, "--min-fom", 1, "--format", "json", status=1))["checked"]
    assert (checked["gates"], "No gate was applied" in checked["remarks"][0]) == ([], True)


@pytest.mark.parametrize("page", ["first-day.md", "comparing.md"])
def test_a_baseline_that_is_kept_as_the_manual_says_is_accepted(here, result, tmp_path, page):
    text = (ROOT / "docs" / page).read_text()
    copy, baseline = re.search(r"^(.*cp -r .*)\nharness run .*--baseline (\S+)", text, re.MULTILINE).groups()
    submitter = re.search(r"results/(\w+)", copy)[1]
    site = tmp_path / "site"
    variant(result, site / "results", submitter=submitter, system=baseline.split("/")[-2])
    product.run("sh", "-c", copy, cwd=site)
    assert "gate          passed" in here("check", result, "--baseline", (site / baseline).with_name("tiny"))


def test_a_refused_baseline_comes_with_the_cause(here, result, tmp_path):
    shutil.copytree(result.parents[2], tmp_path / "renamed")
    output = here("check", result, "--baseline", "renamed/results/box/tiny", status=2)
    assert "SUB-2: submission_org is 'local', but its folder 'renamed'" in output
    assert "is not a folder" in here("check", result, "--baseline", "missing", status=2)


def test_a_batch_job_gets_the_same_gates():
    words = ["--baseline", str(H100), "--equal-epochs", "--max-epoch-time", "8", "--tolerance", "3%"]
    given = cli.parser().parse_args(["check", ".", *words])
    gates = read_gates(given)
    assert read_gates(cli.parser().parse_args(["check", ".", *gate_argv(given, gates)])) == gates
    assert gates.equal_epochs == 4


def test_a_campaign_checks_its_baseline_once(here, tmp_path):
    write_system(tmp_path)
    with mock.patch("fractalbench.harness.compliance.acceptance.check_result", wraps=check_result) as check:
        here("run", "system.yml", "--dry-run", "--baseline", H100.parents[1] / "two-cores/tiny")
    assert check.call_count == 1


@pytest.mark.parametrize(
    "words",
    [
        ("--tolerance", "5%"),
        ("--tolerance", "0.05"),
        ("--min-fom", "nan"),
        ("--baseline", "missing"),
        ("--equal-epochs",),
        ("--equal-epochs", "0"),
        ("--equal-epochs", "0.5"),
        ("--equal-epochs", "inf"),
        ("--max-epoch-time", "-1"),
    ],
)
def test_bad_limits_are_refused(here, result, words):
    assert words[0].strip("-") in here("check", result, *words, status=2)
