import gc
import os
import shutil
from functools import partial

import pytest
from hypothesis import settings

gc.set_threshold(200_000)
pytest.register_assert_rewrite("support")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Threads that spin while they wait for each other would starve the other worker.
    os.environ["OMP_NUM_THREADS"] = "1"

from support import inline, product  # noqa: E402

# One worker has all of these, since launches of many ranks would starve those that have a time limit.
IN_TURN = {"test_equivalence", "test_memory", "test_generation_on_ranks", "test_failures", "test_doctor"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        fixtures, group = set(item.fixturenames), item.path.stem
        if {"study", "sharded", "vendor"} & fixtures:
            item.add_marker(pytest.mark.install)
        if {"campaign", "study", "sharded", "vendor"} & fixtures:
            group = "campaigns"
        item.add_marker(pytest.mark.xdist_group("launches" if group in IN_TURN else group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA or ROCm device")


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    """Shared by the tests that only read a data set."""
    return tmp_path_factory.mktemp("datasets")


@pytest.fixture(scope="session")
def campaign(tmp_path_factory):
    """A folder in which the checkout's system.yml has been run, and what that printed. Read only."""
    folder = tmp_path_factory.mktemp("campaign")
    text = (product.ROOT / "system.yml").read_text()
    (folder / "system.yml").write_text(
        text.replace("this-machine", "box").replace("device: auto", "device: cpu")
    )
    return folder, product.harness("run", "system.yml", cwd=folder)


@pytest.fixture
def result(campaign, tmp_path):
    """A copy of that real, passing result."""
    shutil.copytree(campaign[0] / "results", tmp_path / "results", ignore=shutil.ignore_patterns("figures"))
    return product.result_in(tmp_path)


@pytest.fixture
def here(tmp_path):
    """Runs `harness` in the test's folder and process."""
    return partial(inline.harness, cwd=tmp_path)
