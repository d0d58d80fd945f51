import shutil

import pytest


@pytest.fixture
def with_data(campaign, tmp_path):
    """The test's folder, with the data of tiny."""
    shutil.copytree(campaign[0] / "datasets", tmp_path / "datasets")
    return tmp_path


@pytest.fixture
def again(campaign, result, with_data):
    """The finished campaign, in the test's own folder."""
    shutil.copy(campaign[0] / "system.yml", with_data)
    return result
