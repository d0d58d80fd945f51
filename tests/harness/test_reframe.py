import json

import pytest

from support.product import ROOT, result_in, run, summary_of, write_system

pytestmark = [pytest.mark.reframe, pytest.mark.timeout(1500)]


def test_the_nightly_example_measures_afresh_and_judges_each_figure(tmp_path):
    folder = tmp_path / "it's the site"
    system = write_system(folder)
    result_in(folder).mkdir(parents=True)
    (result_in(folder) / "result_0.txt").write_text("last night")
    # Every machine reaches the one reference, and none the other.
    variables = {"system_file": system, "epochs": 3, "accepted_fom": 1, "accepted_epoch_time": 1e-6}
    settings = [f"-S{name}={value}" for name, value in variables.items()]
    example = ROOT / "docs/examples/reframe_nightly.py"
    options = ("--run", "--report-file=report.json", *settings)
    output = run("reframe", "-c", example, *options, cwd=tmp_path, env={"HOME": str(tmp_path)}, status=1)

    (case,) = json.loads((tmp_path / "report.json").read_text())["runs"][0]["testcases"]
    assert case["fail_phase"] == "performance", output
    figures = {name.rpartition(":")[2]: (value[0], value[-1]) for name, value in case["perfvalues"].items()}
    summary = summary_of(result_in(folder))
    assert figures["epoch_time"] == (pytest.approx(summary["epoch_time_s"], rel=1e-3), "fail")
    fom, verdict = figures["fom_at_equal_epochs"]
    assert verdict == "pass"
    assert (fom < summary["fom"]) == (summary["epochs"] < 3)
    assert [path.read_text() for path in folder.glob("results/local/earlier/*/*/result_0.txt")] == [
        "last night"
    ]
