"""`harness audit`, on honest results and on those of implementations that cheat."""

import json
import re
import shutil
import sys

import pytest

from fractalbench.harness.compliance.audited import mark_audited
from fractalbench.harness.compliance.checker import check_paths
from fractalbench.reference.model import weights
from support import inline, workload
from support.forgery import Edit, broken_rules, cut_an_epoch, noted_rules, reseal
from support.product import ROOT, result_in, run_ranks, summary_of, write_system

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "docs/examples/plain_pytorch"


@pytest.fixture
def audit(here, tmp_path, datasets):
    write_system(tmp_path, run={"dataset_dir": str(datasets)})
    return lambda result, *words, status: here(
        "audit", result, "--system", "system.yml", *words, status=status
    )


@pytest.fixture(scope="module")
def vendor(tmp_path_factory, datasets):
    folder = tmp_path_factory.mktemp("vendor")
    implementation = {"command": [sys.executable, str(EXAMPLE / "train.py")], "source": str(EXAMPLE)}
    write_system(folder, run={"dataset_dir": str(datasets)}, implementation=implementation)
    inline.harness("run", "system.yml", cwd=folder)
    return folder


@pytest.fixture
def vendors_result(vendor, tmp_path):
    shutil.copytree(vendor / "results", tmp_path / "results")
    return result_in(tmp_path)


def test_honest_results_of_two_layouts_pass(audit, study, sharded):
    assert "PASS" in audit(study[0] / "results/local/results/box-strong-2/tiny", status=0)
    assert "PASS" in audit(result_in(sharded[0]), "--rerun", 0, status=0)


def test_the_plain_pytorch_example_passes_the_check_and_the_audit(audit, vendors_result):
    assert broken_rules(vendors_result) == set()
    assert summary_of(vendors_result)["implementation"] == "plain_pytorch"
    assert "SUB-3" not in noted_rules(vendors_result)
    output = audit(vendors_result, status=0)
    assert "PASS" in output
    assert len(re.findall(r"Dice 0\.\d+, logged 0\.\d+; validation loss .*; 8 steps replayed", output)) == 5


def test_own_code_is_named_wherever_its_score_is(here, vendors_result):
    assert "own code: plain_pytorch" in here("check", vendors_result)
    assert re.search("own code.*plain_pytorch", here("report", "results"), re.DOTALL)


def test_source_that_is_not_what_ran_fails_the_check(vendors_result):
    with open(vendors_result.parents[2] / "code/plain_pytorch/train.py", "a") as file:
        file.write("# edited\n")
    assert broken_rules(vendors_result) == {"CODE-2"}


def test_swapped_and_untrained_weights_fail(audit, result):
    shutil.copy(result / "weights/run_0.safetensors", result / "weights/run_1.safetensors")
    with Edit(result, 2) as log:
        model = weights.initial_model(workload.settings())
        log["weights_digest"] = weights.save_weights(model, result / "weights/run_2.safetensors")
    with Edit(result, 3) as log:
        model = weights.initial_model(workload.settings(unet_base_width=8))
        log["weights_digest"] = weights.save_weights(model, result / "weights/run_3.safetensors")
    reseal(result)
    output = audit(result, status=1)
    assert "run_1.safetensors: AUDIT-1" in output
    assert "run_3.safetensors: AUDIT-1: does not hold the tensors" in output
    assert [line for line in output.splitlines() if "result_2.txt" in line and "AUDIT-2" in line]


def keep_one_run(monkeypatch, number):
    """The others would only repeat what other tests show, at a second or two each."""
    monkeypatch.setattr("fractalbench.harness.audit.audit._draw", lambda runs: [runs[number]])


@pytest.fixture
def longest(result):
    """The run whose first epoch was furthest from the target."""
    return min(range(5), key=lambda run: Edit(result, run).all("eval_accuracy")[0]["value"])


@pytest.mark.parametrize(
    ("keep_losses", "words", "found"),
    [
        (True, [], ["AUDIT-2: the validation loss is"]),
        pytest.param(True, ["--rerun"], ["AUDIT-4: this Dice is"], marks=pytest.mark.install),
        pytest.param(False, ["--rerun"], ["AUDIT-4: the loss of this"], marks=pytest.mark.install),
    ],
    ids=["the last Dice an epoch early", "the same in a rerun", "the first epoch left out"],
)
def test_a_log_with_an_epoch_cut_out_fails(audit, result, longest, monkeypatch, keep_losses, words, found):
    keep_one_run(monkeypatch, longest)
    with Edit(result, longest) as log:
        epochs = len(log.all("eval_stop"))
        cut_an_epoch(log, keep_losses)
        log["bytes_read"] = log["bytes_read"]["value"] * (epochs - 1) // epochs
    reseal(result)
    assert broken_rules(result) == set()
    output = audit(result, *words, *([longest] if words else []), "--out", "verdict.json", status=1)
    assert all(text in output for text in found), output
    (verdict,) = check_paths([result])
    assert mark_audited([verdict], [result.parents[4] / "verdict.json"]) == []
    assert (verdict.passed, verdict.audit.label) == (False, "audit failed")


def test_a_verdict_counts_only_in_the_reviewers_hands_and_for_the_logs_that_were_audited(
    audit, here, result, tmp_path, monkeypatch
):
    keep_one_run(monkeypatch, 0)
    assert "inside the submission" in audit(result, "--out", result / "audit.json", status=2)
    assert "PASS" in audit(result, "--out", "mine/box.json", status=0)
    assert "audited" in here("report", "results", "--audits", "mine/box.json")

    planted = shutil.copy(tmp_path / "mine/box.json", result / "audit.json")
    (result.parents[2] / "link.json").symlink_to(tmp_path / "mine/box.json")
    for path in (planted, result.parents[2] / "link.json"):
        assert "inside the submission" in here("report", "results", "--audits", path, status=2)
    assert "no audit's verdict" in here(
        "report", "results", "--audits", shutil.copy(result / "summary.json", tmp_path), status=2
    )

    (verdict,) = check_paths([result])
    assert (verdict.passed, verdict.audit) == (True, None)
    with Edit(result) as log:
        log["eval_accuracy"]["metadata"]["loss"] *= 0.99
    (verdict,) = check_paths([result])
    (warning,) = mark_audited([verdict], [tmp_path / "mine/box.json"])
    assert (verdict.passed, verdict.audit) == (True, None)
    assert "whose logs have changed since" in warning


def test_a_verdict_replaces_only_an_empty_file_or_an_earlier_verdict(audit, result, tmp_path, monkeypatch):
    keep_one_run(monkeypatch, 0)
    shutil.copy(result / "summary.json", tmp_path)
    for name in ("system.yml", "summary.json"):
        before = (tmp_path / name).read_bytes()
        assert "is no audit's verdict" in audit(result, "--out", name, status=2)
        assert (tmp_path / name).read_bytes() == before
    (tmp_path / "verdict").touch()
    for _ in range(2):
        assert "Wrote verdict" in audit(result, "--out", "verdict", status=0)


def test_a_rerun_of_no_run_is_refused(audit, result):
    assert "Give one of 0-4" in audit(result, "--rerun", 5, status=2)


def test_a_submitters_folder_is_not_taken_for_a_result(audit, result):
    assert "An audit takes one result" in audit(result.parents[2], status=2)


def test_without_weights_or_memory_nothing_is_audited(audit, result, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fractalbench.harness.planning.plan.own_memory", lambda: 1 << 20)
        assert "NOT AUDITED" in audit(result, status=1)
    shutil.rmtree(result / "weights")
    assert "NOT AUDITED" in audit(result, status=1)


LOAD = """\
            if len(losses) == 8 and epoch == 1:
                model.load_state_dict(safetensors.torch.load_file(TRAINED))
"""


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("nn.ReLU()", "nn.LeakyReLU(0.1)", "AUDIT-3"),
        ('"order", epoch)', '"order", epoch + 1)', "AUDIT-3"),
        ("            optimizer.zero_grad()\n", LOAD + "            optimizer.zero_grad()\n", "AUDIT-4"),
    ],
    ids=["another network", "another order", "trained weights after the first steps"],
)
def test_an_implementation_that_cheats_fails(audit, vendors_result, old, new, rule):
    result, source = vendors_result, (EXAMPLE / "train.py").read_text()
    assert source.count(old) == 1
    job = json.loads(max(result.glob(".work/*-train/job.json")).read_text())
    job |= {"log": "result_4.txt", "weights": "weights/run_4.safetensors", "work_dir": ".work"}
    (result / "job.json").write_text(json.dumps(job))
    (result / "result_4.txt").unlink()
    exec(
        source.replace(old, new),
        scope := {"__name__": "cheat", "TRAINED": result / "weights/run_3.safetensors"},
    )
    scope["main"](result / "job.json")
    reseal(result)

    assert broken_rules(result) == set()
    output = audit(result, *(["--rerun", 4] if rule == "AUDIT-4" else []), status=1)
    assert rule in output
    assert ("AUDIT-3" in output) == (rule == "AUDIT-3")


def test_the_audits_job_runs_on_shards(result, tmp_path, datasets):
    job = workload.with_data(
        workload.make_job(tmp_path, datasets, ranks=2, dc_num_shards=[1, 2, 1], input="sparse")
    )
    shutil.copy(result / "weights/run_0.safetensors", job.weights)
    job.write(tmp_path / "job.json")
    run_ranks(sys.executable, "-m", "fractalbench.reference", "evaluate", "job.json", ranks=2, cwd=tmp_path)
    measured, log = json.loads(job.work.outcome.read_text())["measured"], Edit(result, 0)
    assert measured["dice"] == pytest.approx(log["eval_accuracy"]["value"], abs=2 / 360)
    assert measured["validation_loss"] == pytest.approx(log["eval_accuracy"]["metadata"]["loss"], rel=1e-5)
    assert measured["first_losses"] == pytest.approx(log["first_losses"]["value"], rel=5e-3)
