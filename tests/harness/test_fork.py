import sys

import pytest
import yaml

from support.product import contents, run, write_system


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
