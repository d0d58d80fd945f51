"""Fresh processes, which may be many, overlap, or be killed."""

import os
import sys

import pytest

from support import workload
from support.product import MPIEXEC, contents, run, start, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected(datasets, tmp_path_factory):
    return contents(
        workload.with_data(workload.make_job(tmp_path_factory.mktemp("job"), datasets, "small")).dataset
    )


def command(folder, data, ranks=1):
    job = workload.make_job(folder, data, "small", ranks)
    job.write(folder / "job.json")
    return job, (sys.executable, "-m", "fractalbench.reference", "generate", folder / "job.json")


@pytest.mark.mpi
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_files_are_the_same_for_any_number_of_mpi_ranks(tmp_path, expected, ranks):
    job, words = command(tmp_path, tmp_path, ranks)
    one_core = ("taskset", "-c", min(os.sched_getaffinity(0)))
    # An MPI library that does not match its launcher aborts as it is loaded.
    (tmp_path / "mpi4py.py").write_text("import os; os.abort()")
    launch = (*(one_core if ranks == 1 else ()), MPIEXEC, "-n", ranks)
    assert "alone" not in run(*launch, *words, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert contents(job.dataset) == expected


def test_two_jobs_at_once_finish_what_a_killed_one_began(tmp_path, expected):
    job, words = command(tmp_path / "killed", tmp_path)
    with start(*words, cwd=tmp_path) as killed:
        wait_for(job.data.volume("dense", 20).exists)
        killed.kill()
    assert not job.data.manifest.exists()
    rivals = [start(*command(tmp_path / name, tmp_path)[1], cwd=tmp_path) for name in "ab"]
    for rival in rivals:
        assert "240 volumes, digest" in rival.communicate()[0]
    assert contents(job.dataset) == expected
