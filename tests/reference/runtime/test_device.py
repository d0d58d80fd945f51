import os

import pytest
import torch

from fractalbench.reference.runtime import compilers, machine, transport
from fractalbench.reference.runtime import device as devices
from fractalbench.reference.runtime.errors import RunError, is_out_of_memory
from fractalbench.reference.runtime.ranks import ACCELERATOR_REQUIRED
from support import workload


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)


@pytest.mark.parametrize(("visible", "expected"), [(1, 0), (4, 3)])
def test_a_rank_that_sees_one_gpu_takes_number_0(monkeypatch, visible, expected):
    bound = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", bound.append)
    assert devices.bind_device("auto", local_rank=3) == torch.device("cuda", expected)
    assert bound == [expected]


def test_a_named_device_never_falls_back(no_gpu):
    with pytest.raises(RunError, match="device cuda was asked for"):
        devices.bind_device("cuda", 0)


@pytest.mark.parametrize(
    ("cuda", "hip", "need"),
    [
        ("13.0", None, "driver 580 or later"),
        ("12.8", None, "driver 525 or later"),
        (None, "7.0", "/dev/kfd"),
        (None, None, "for CPUs only"),
    ],
)
def test_declared_accelerators_that_are_not_found_stop_a_run_before_it_starts(
    tmp_path, datasets, monkeypatch, no_gpu, cuda, hip, need
):
    assert devices.bind_device("auto", 0).type == "cpu"
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    os.environ[ACCELERATOR_REQUIRED] = "1"
    job = workload.make_job(tmp_path, datasets, device="auto", **workload.SHORT)
    with pytest.raises(RunError, match=f"declares accelerators, but PyTorch .* finds none.*{need}"):
        workload.train(job)
    assert "run_start" not in job.log.read_text()
    assert devices.bind_device("cpu", 0).type == "cpu"


@pytest.mark.parametrize(
    ("hip", "before", "after"), [("7.0", None, "1"), ("7.0", "0", "0"), (None, None, None)]
)
def test_rocm_is_told_to_keep_channels_last_unless_the_site_chose(monkeypatch, hip, before, after):
    monkeypatch.setattr(torch.version, "hip", hip)
    os.environ.pop("PYTORCH_MIOPEN_SUGGEST_NHWC", None)
    os.environ.update({"PYTORCH_MIOPEN_SUGGEST_NHWC": before} if before else {})
    devices.configure_kernels(workload.settings(), "fp32", torch.device("cpu"))
    assert os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == after


def test_a_lack_of_memory_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert all(map(is_out_of_memory, (refused.value, MemoryError(), torch.OutOfMemoryError())))
    assert not is_out_of_memory(RuntimeError("memory format"))


def test_compilers_that_are_not_there_are_forgotten():
    os.environ.update(CC="/opt/cray/pe/craype/bin/cc", CXX="sh -c c++")
    compilers.forget_missing()
    assert (os.environ.get("CC"), os.environ.get("CXX")) == (None, "sh -c c++")


def test_a_four_socket_arm_node_is_measured_as_one_with_four_named_processors(tmp_path, monkeypatch):
    for cpu in range(8):
        (topology := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (topology / "physical_package_id").write_text(f"{(36, 5010, 9984, 14958)[cpu // 2]}\n")
    (tmp_path / "cpuinfo").write_text("processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd4f\n")
    (tmp_path / "lscpu").write_text(
        "#!/bin/sh\nprintf 'Vendor ID:    ARM\\n  Model name:   Neoverse-V2\\n'\n"
    )
    (tmp_path / "lscpu").chmod(0o755)
    os.environ["PATH"] = str(tmp_path)
    monkeypatch.setattr(machine, "CPUS", tmp_path)
    monkeypatch.setattr(machine, "CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical=True: 288)
    measured = machine.measure_host()
    assert measured["host_processor_model_name"] == "Neoverse-V2"
    assert (measured["host_processors_per_node"], measured["host_processor_core_count"]) == ("4", "72")


@pytest.mark.parametrize(
    ("lines", "text", "is_tcp"),
    [
        (["NET/IB : No device found.", "Using network Socket"], "nccl, NET/Socket", True),
        (
            [
                "Using network IB",
                "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM",
                "Channel 00/0 : 7[3] -> 0[0] [receive] via NET/IB/0/GDRDMA",
            ],
            "nccl, NET/IB, P2P",
            False,
        ),
        (
            ["NET/OFI Selected Provider is cxi (found 4 nics)", "Using network AWS Libfabric"],
            "nccl, NET/AWS Libfabric, provider cxi",
            False,
        ),
        (
            ["NET/OFI Selected provider is tcp, fabric is 10.0.0.0/16", "Using network Libfabric"],
            "nccl, NET/Libfabric, provider tcp",
            True,
        ),
        ([], "nccl", False),
    ],
)
def test_the_transport_is_read_from_nccls_log(lines, text, is_tcp):
    found = transport.from_nccl_log("".join(f"node1:7:7 [0] NCCL INFO {line}\n" for line in lines))
    assert (found.text, found.is_tcp, bool(found.remedy)) == (text, is_tcp, is_tcp)


@pytest.mark.parametrize(("level", "lines"), [("", 1), ("WARN", 1), ("info", 2)])
def test_recording_nccls_log_hides_nothing_that_the_user_asked_for(monkeypatch, capsys, level, lines):
    os.environ.pop("NCCL_DEBUG_FILE", None)
    os.environ["NCCL_DEBUG"] = level
    monkeypatch.setattr(transport.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(transport.dist, "get_backend", lambda: "nccl")
    with transport.recording_nccl():
        assert os.environ["NCCL_DEBUG"] == "INFO"
        with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
            log.write("a:1:1 [0] NCCL INFO Using network Socket\na:1:1 [0] init.cc:9 NCCL WARN trouble\n")
        assert transport.describe().is_tcp
    assert len(capsys.readouterr().err.splitlines()) == lines
