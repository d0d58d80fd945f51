import pytest

from fractalbench.harness.compliance.acceptance import Acceptance
from fractalbench.harness.compliance.checker import check_result
from support.forgery import variant
from support.product import summary_of


def test_a_minimum_fom(here, result):
    fom = summary_of(result)["fom"]
    here("check", result, "--min-fom", 0.999 * fom)
    assert "ACCEPT-1" in here("check", result, "--min-fom", 1.001 * fom, status=1)


def test_a_slower_machine_is_told_from_its_baseline(here, result, tmp_path):
    slower = variant(result, tmp_path / "later", pace=1.25)
    here("check", slower, "--baseline", result, "--tolerance", "21%")
    output = here("check", slower, "--baseline", result, "--tolerance", "19%", status=1)
    assert "Speed moved: time per epoch +25.0%, epochs to target +0.0%" in output


def test_an_unluckier_run_is_told_from_a_slower_machine(result):
    verdict = check_result(result)
    earlier = verdict.summary | {"fom": 2 * verdict.summary["fom"], "epochs": verdict.summary["epochs"] / 2}
    Acceptance(None, earlier, 5).judge(verdict)
    assert "Epochs moved: time per epoch +0.0%, epochs to target +100.0%" in verdict.findings[0].message


@pytest.mark.parametrize(
    "words", [("--tolerance", "5%"), ("--tolerance", "0.05"), ("--min-fom", "nan"), ("--baseline", "missing")]
)
def test_bad_limits_are_refused(here, result, words):
    assert words[0].strip("-") in here("check", result, *words, status=2)
