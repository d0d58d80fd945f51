import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fractalbench.harness.jobs.storage_fitness import storage_warnings
from fractalbench.reference.training import storage
from support import workload
from support.product import logged


@pytest.fixture
def job(tmp_path, datasets):
    return workload.with_data(workload.make_job(tmp_path, datasets, **workload.SHORT | {"epochs": 1}))


@pytest.fixture
def mounted(monkeypatch):
    def mount(file_system, options="rw"):
        root = SimpleNamespace(mountpoint="/", fstype=file_system, opts=options)
        monkeypatch.setattr(storage.psutil, "disk_partitions", lambda all: [root])

    return mount


@pytest.mark.parametrize(
    ("file_system", "options", "causes"),
    [
        ("lustre", "rw,flock", []),
        ("btrfs", "rw,compress=no", []),
        ("tmpfs", "rw", ["RAM disk"]),
        ("gpfs", "rw", ["page pool (TIME-3)"]),
        ("zfs", "rw", ["ARC (TIME-3)", "compresses files"]),
        ("btrfs", "rw,compress=zstd:3,space_cache", ["with compression (TIME-4)"]),
    ],
)
def test_storage_that_breaks_a_rule_is_warned_of_beforehand(tmp_path, mounted, file_system, options, causes):
    mounted(file_system, options)
    warnings = storage_warnings(tmp_path)
    assert len(warnings) == bool(causes)
    assert all(cause in warnings[0] and "stage_dir" in warnings[0] for cause in causes)


def test_a_server_that_compresses_is_known_by_its_files(job, tmp_path, mounted):
    mounted("nfs4")
    assert storage_warnings(job.dataset, job.data) == []
    thin = replace(job.data, path=shutil.copytree(job.dataset, tmp_path / "thin"))
    for path in storage.input_files(thin):
        size = path.stat().st_size
        os.truncate(path, 0)
        os.truncate(path, size)
    assert "compressed or with holes" in storage_warnings(thin.path, thin)[0]


@pytest.mark.parametrize(("file_system", "cleared"), [("xfs", True), ("zfs", False), ("gpfs", False)])
def test_cache_clear_is_false_where_the_cache_is_out_of_reach(job, mounted, file_system, cleared):
    mounted(file_system)
    workload.train(job, workload.StopAt(job, "preparing"))
    assert logged(job.log, "cache_clear") == [cleared]
    assert logged(job.log, "dataset_storage")[0]["file_system"] == file_system
