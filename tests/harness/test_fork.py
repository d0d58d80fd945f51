import sys

import pytest
import yaml

from support.product import contents, harness, logged, result_in, run, summary_of, write_system


@pytest.mark.parametrize("name", ["mine", "it's: a #fork, $(really) é"])
def test_the_printed_lines_complete_a_system_file(here, tmp_path, name):
    system = write_system(tmp_path)
    printed = here("fork", name)
    system.write_text(system.read_text() + printed)

    assert yaml.safe_load(printed)["implementation"]["source"] == str(tmp_path / name)
    assert "tiny, closed division" in here("validate", system)


def test_a_fork_fills_an_empty_folder_and_overwrites_nothing(here, tmp_path):
    (tmp_path / "mine").mkdir()
    here("fork", "mine")
    (tmp_path / "mine/forked/model/unet.py").write_text("my work")
    before = contents(tmp_path)

    assert "not overwritten" in here("fork", "mine", status=2)
    assert "not overwritten" in here("fork", "mine/train.py", status=2)
    assert "Choose another" in here("fork", "reference", status=2)
    assert contents(tmp_path) == before


def test_a_fork_cannot_fall_back_on_the_installed_reference(here, tmp_path):
    here("fork", "mine")
    module = tmp_path / "mine/forked/job.py"
    module.write_text(module.read_text().replace("from forked.", "from fractalbench.reference."))

    output = run(sys.executable, "mine/train.py", "train", "job.json", cwd=tmp_path, status=1)
    assert "ModuleNotFoundError" in output


def edit(module, old, new):
    assert module.read_text().count(old) == 1
    module.write_text(module.read_text().replace(old, new))


@pytest.mark.install
@pytest.mark.timeout(1500)
def test_a_fork_with_its_own_exchange_trains_on_two_shards_and_passes_check_and_audit(tmp_path):
    system = write_system(tmp_path, {"ranks_per_node": 2}, run={"dc_num_shards": [2, 1, 1]})
    system.write_text(system.read_text() + harness("fork", "mine", cwd=tmp_path))
    mesh = tmp_path / "mine/forked/parallel/mesh.py"
    edit(mesh, "\nclass Mesh:", "\nEXCHANGES = itertools.count()\n\n\nclass Mesh:")
    edit(
        mesh,
        "return dist.batch_isend_irecv(receives + sends)",
        "next(EXCHANGES); return [one.op(one.tensor, one.peer, one.group) for one in receives + sends]",
    )
    edit(
        tmp_path / "mine/forked/training/run.py",
        'self.log.event("weights_digest", digest)',
        'self.log.event("weights_digest", digest); from forked.parallel.mesh import EXCHANGES; '
        'self.log.event("own_exchanges", next(EXCHANGES))',
    )
    harness("run", "system.yml", cwd=tmp_path)

    result = result_in(tmp_path)
    assert (summary_of(result)["implementation"], summary_of(result)["layout"]["shards"]) == (
        "mine",
        [2, 1, 1],
    )
    assert all(logged(result / f"result_{number}.txt", "own_exchanges")[0] > 42 for number in range(5))
    assert "EXCHANGES" in (tmp_path / "results/local/code/mine/forked/parallel/mesh.py").read_text()
    assert "1 of 1 passed" in harness("check", "results", cwd=tmp_path)
    assert "PASS" in harness("audit", result, cwd=tmp_path)
