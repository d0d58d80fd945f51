"""What a container runtime is told. tests/system starts real ones."""

import csv
import os
from pathlib import Path

import pytest

from fractalbench.harness.launch import container
from fractalbench.harness.launch.binds import binds_for
from fractalbench.harness.launch.container import Apptainer, Bind, Docker, Podman
from fractalbench.harness.launch.preflight import site_warnings
from fractalbench.harness.launch.settings import LauncherSettings
from fractalbench.harness.launch.shim import rank_environment
from fractalbench.harness.launch.site import Site
from support.odd import ODD

USER = f"--user {os.getuid()}:{os.getgid()}"


@pytest.fixture(autouse=True)
def devices(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    monkeypatch.setattr(container, "DEVICES", tmp_path / "dev")
    return tmp_path / "dev"


@pytest.mark.parametrize(
    ("runtime", "gpu", "expected"),
    [
        (Apptainer, "nvidia", ["exec --nv --pwd /work"]),
        (Apptainer, "amd", ["exec --rocm"]),
        (Docker, "nvidia", ["--gpus all", USER, "--network host", "--env LOCAL_RANK", "--workdir /work"]),
        (Podman, "amd", ["--device /dev/kfd", "--userns keep-id", "--group-add keep-groups"]),
    ],
)
def test_containers(runtime, gpu, expected):
    odd = Path('/data/a,b: "c"')
    image = runtime("image", gpu, (Bind("/lib/fabric", "/opt/fabric", True),))
    argv = image.argv(ODD, Path("/work"), binds_for([Path("/work"), Path("/work/results"), odd]))
    assert (argv[0], argv[-len(ODD) - 1 :]) == (runtime.__name__.lower(), ["image", *ODD])
    assert all(part in " ".join(argv) for part in expected)
    assert list(csv.reader(argv[n + 1] for n, word in enumerate(argv) if word == "--mount")) == [
        ["type=bind", "source=/work", "destination=/work"],
        ["type=bind", f"source={odd}", f"destination={odd}"],
        ["type=bind", "source=/lib/fabric", "destination=/opt/fabric", "ro"],
    ]


def test_docker_joins_the_group_of_the_gpus_device_by_number(devices):
    (devices / "kfd").touch()
    line = " ".join(Docker("image", "amd").argv([], Path("/work"), []))
    assert f"--group-add {(devices / 'kfd').stat().st_gid} " in line
    assert "video" not in line


@pytest.mark.parametrize(("runtime", "limit"), [(Docker, "memlock=-1:-1"), (Podman, "host")])
def test_a_fabric_is_passed_in_with_memory_to_lock(devices, runtime, limit):
    assert "--ulimit" not in runtime("image").argv([], Path("/work"), [])
    (devices / "infiniband").mkdir()
    (devices / "cxi0").touch()
    line = " ".join(runtime("image").argv([], Path("/work"), []))
    assert f"--device {devices}/cxi0 --device {devices}/infiniband --ulimit {limit}" in line


def test_slingshot_without_its_library_is_said_beforehand():
    def warnings(nodes, *binds):
        site = Site(LauncherSettings("mpi", 1), Apptainer("image", binds=binds))
        return list(site_warnings(site, nodes, {"host_networking": "HPE Slingshot 11"}))

    assert "libcxi" in warnings(2, Bind("/opt/cray", "/opt/cray"))[0]
    assert warnings(2, Bind("/usr/lib64/libcxi.so.1", "/usr/lib/libcxi.so.1")) == warnings(1) == []


def test_every_link_on_the_way_to_a_folder_leads_somewhere_inside(tmp_path):
    top = tmp_path.resolve()
    (top / "lustre/data").mkdir(parents=True)
    (top / "project").mkdir()
    (top / "scratch").symlink_to("lustre")
    (top / "project/datasets").symlink_to("../scratch/data")
    assert binds_for([top / "project", top / "project/datasets"]) == [
        Bind(f"{top}/project", f"{top}/project"),
        Bind(f"{top}/lustre/data", f"{top}/lustre/data"),
        Bind(f"{top}/lustre/data", f"{top}/scratch/data"),
    ]


def test_the_sites_libraries_do_not_hide_the_driver_that_the_runtime_brought():
    inherited = {"LD_LIBRARY_PATH": "/.singularity.d/libs", "CC": "gcc"}
    given = {"LD_LIBRARY_PATH": "/opt/fabric", "CC": "clang"}
    inside = {"LD_LIBRARY_PATH": "/opt/fabric:/.singularity.d/libs", "CC": "clang"}
    assert rank_environment(inherited, given, in_image=True) == inside
    assert rank_environment(inherited, given, in_image=False) == given
