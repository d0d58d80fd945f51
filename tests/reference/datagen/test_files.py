import json
import os
import subprocess
import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fractalbench import rules
from fractalbench.reference.datagen import dense, sparse
from fractalbench.reference.layout import Layout
from fractalbench.reference.manifest import Manifest
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import RunError
from support import oracle, workload
from support.product import contents


@pytest.fixture
def job(tmp_path):
    return workload.with_data(workload.make_job(tmp_path, tmp_path / "data", **workload.FEW))


@pytest.fixture(scope="module")
def small(datasets, tmp_path_factory):
    return workload.with_data(workload.make_job(tmp_path_factory.mktemp("small"), datasets, "small"))


def empty_block(box):
    shape = tuple(map(len, box))
    return np.full((*shape, 3), np.nan, np.float32), np.full(shape, 255, np.uint8)


@pytest.mark.parametrize("problem", ["tiny", "small", "medium", "large"])
def test_the_data_have_their_pinned_digest(tmp_path, problem):
    outcome = workload.make_data(workload.make_job(tmp_path, tmp_path, problem, input="sparse"))
    assert outcome.measured["dataset_digest"] == rules.problems()[problem].dataset_digest


def test_a_wrong_digest_is_an_error(job):
    with pytest.raises(RunError, match=f"must have {'0' * 64}"):
        workload.make_data(replace(job, dataset_digest="0" * 64))


def test_numpy_opens_a_dense_file(small):
    bricks, (images, masks) = np.load(small.data.volume("dense", 5)), oracle.volumes(small.dataset, [5])
    assert (bricks["mask"].transpose(0, 3, 1, 4, 2, 5).reshape(32, 32, 32) == masks[0].numpy()).all()
    assert (bricks["image"].transpose(6, 0, 3, 1, 4, 2, 5).reshape(3, 32, 32, 32) == images[0].numpy()).all()


AXES = st.lists(st.integers(0, 32), min_size=2, max_size=2, unique=True).map(
    lambda ends: range(*sorted(ends))
)


@given(
    box=st.tuples(*[AXES | st.just(range(32))] * 3), number=st.integers(0, 239), slab=st.integers(0, 1 << 19)
)
def test_any_box_reads_the_same_from_both_forms(small, box, number, slab):
    images, masks = oracle.volumes(small.dataset, [number])
    part = tuple(slice(axis.start, axis.stop) for axis in box)
    read, painted = empty_block(box), empty_block(box)
    with mock.patch.object(dense, "_SLAB_BYTES", slab):
        dense.read_box(small.data.volume("dense", number), 32, box, *read)
    colours = sparse.colours(json.loads(small.data.manifest.read_text())["palette"])
    sparse.SparseVolume.open(small.data.volume("sparse", number), 32).paint(box, colours, *painted)
    for image, mask in (read, painted):
        assert (image == images[0].movedim(0, -1).numpy()[part]).all()
        assert (mask == masks[0].numpy()[part]).all()


@pytest.mark.parametrize("shards", [(2, 1, 1), (2, 2, 2), (1, 3, 5)])
def test_a_rank_reads_only_its_own_block(small, shards):
    for rank in range(Layout(1, shards).ranks):
        image, mask = empty_block(box := Layout(1, shards).box(rank, 32, 8))
        assert dense.read_box(small.data.volume("dense", 0), 32, box, image, mask) == 13 * mask.size


def test_painting_a_block_of_a_huge_volume_costs_only_its_occupied_voxels():
    indices = np.array([5, 4096**2 + 4096 + 1, 4096**3 - 1], "<u8")
    volume = sparse.SparseVolume(4096, indices, np.array([1, 2, 3], np.uint8))
    image, mask = empty_block(box := (range(8),) * 3)
    tracemalloc.start()
    volume.paint(box, np.eye(4, 3, dtype=np.float32), image, mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (mask[0, 0, 5], mask[1, 1, 1], mask.sum()) == (1, 2, 3)
    assert peak < 100_000


def test_a_whole_data_set_is_reused_untouched_whatever_lies_beside_it(job):
    stamp, digest = job.data.stamp(), Manifest.read(job.data).digest
    (job.dataset / "dense/00000 copy.npy").write_text("stray")
    (job.dataset / "sparse/99999.bin").write_text("stray")
    assert workload.make_data(job).message == f"reused 10 volumes, digest {digest}"
    assert job.data.stamp() == stamp


@pytest.mark.parametrize("name", ["dense/00003.npy", "sparse/00003.bin", "manifest.dense.json"])
@pytest.mark.parametrize("harm", ["truncated", "altered", "missing"])
def test_a_damaged_file_is_named_and_rebuilt(job, name, harm):
    before, path = contents(job.dataset), job.dataset / name
    content = bytearray(path.read_bytes())
    content[len(content) // 50] ^= 1
    path.write_bytes(content if harm == "altered" else content[:-9])
    if harm == "missing":
        path.unlink()
    workload.make_data(job)
    assert contents(job.dataset) == before
    assert str(path) in job.work.progress.read_text() or (harm, path) == ("missing", job.data.manifest)


def test_training_refuses_a_truncated_file_before_the_clock_starts(job):
    os.truncate(job.data.volume("dense", 2), 1000)
    with pytest.raises(RunError, match=r"00002\.npy is missing or has the wrong size"):
        workload.train(job)
    assert "run_start" not in job.log.read_text()


def test_a_dead_writers_temporary_file_goes_and_a_live_ones_stays(job):
    (child := subprocess.Popen(["true"])).wait()
    dead = job.dataset / f"dense/.00001.npy.{atomic.process_space()}-{child.pid}-00000000.tmp"
    elsewhere = job.dataset / f"dense/.00001.npy.{'0' * 12}-{child.pid}-00000000.tmp"
    dead.touch()
    elsewhere.touch()
    with atomic.draft(job.data.volume("dense", 1)) as live:
        workload.make_data(job)
        assert (dead.exists(), elsewhere.exists(), os.path.exists(live.name)) == (False, True, True)


def test_a_file_is_synced_before_it_gets_its_name(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(
        os, "fsync", lambda file: seen.append((os.fstat(file).st_size, (tmp_path / "a").exists()))
    )
    atomic.write_bytes(tmp_path / "a", b"whole")
    assert seen == [(5, False)]
    assert os.listdir(tmp_path) == ["a"]


def test_other_settings_get_their_own_folder_and_never_reuse_this_one(job, tmp_path):
    other = workload.make_job(tmp_path, tmp_path / "data", dataset_seed=1, **workload.FEW)
    assert other.dataset != job.dataset
    with pytest.raises(RunError, match="made with other settings"):
        workload.make_data(replace(other, dataset=job.dataset))


def test_another_format_version_is_never_reused(job):
    job.data.manifest.write_text(
        json.dumps(json.loads(job.data.manifest.read_text()) | {"format_version": 2})
    )
    with pytest.raises(RunError, match="format version 2"):
        workload.make_data(job)


@given(box=st.tuples(*[AXES] * 3), slab=st.integers(0, 1 << 19))
def test_any_box_reads_the_same_from_its_block(small, tmp_path_factory, box, slab):
    path = tmp_path_factory.getbasetemp() / "block.npy"
    path.write_bytes(b"".join(map(bytes, dense.block_chunks(small.data.volume("dense", 7), 32, box))))
    assert path.stat().st_size == dense.block_size(32, box) == 256 + np.load(path).nbytes
    image, mask = empty_block(box)
    with mock.patch.object(dense, "_SLAB_BYTES", slab):
        dense.read_box(path, 32, box, image, mask, is_block=True)
    images, masks = oracle.volumes(small.dataset, [7])
    part = tuple(slice(axis.start, axis.stop) for axis in box)
    assert (image == images[0].movedim(0, -1).numpy()[part]).all()
    assert (mask == masks[0].numpy()[part]).all()


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_a_whole_data_set_that_cannot_be_written_is_used_in_either_form(job, monkeypatch, form):
    before = sorted(job.dataset.rglob("*")), [path.stat().st_mtime_ns for path in job.dataset.rglob("*")]
    monkeypatch.setattr(os, "access", lambda path, mode: path != job.dataset or mode != os.W_OK)
    job = workload.changed(job, input=form, epochs=1, warmup_batches=0)
    assert workload.make_data(job).message.startswith("reused 10 volumes")
    assert "within the cap" in workload.train(job).message
    assert (
        sorted(job.dataset.rglob("*")),
        [path.stat().st_mtime_ns for path in job.dataset.rglob("*")],
    ) == before
