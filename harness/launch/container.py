"""One class for each container runtime. Each turns a command into one that runs it in the image."""

import csv
import grp
import hashlib
import io
import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from fractalbench.harness.launch.launchers import RANK_VARIABLES
from fractalbench.harness.launch.slurm import CPU_VARIABLES
from fractalbench.reference.provenance import image_build

IMAGE_PYTHON = "/opt/fractalbench/bin/python"
# Ranks in separate user namespaces cannot read each other's memory, which MPICH and UCX would try.
ENVIRONMENT = {"MPIR_CVAR_CH4_CMA_ENABLE": "0", "UCX_POSIX_USE_PROC_LINK": "n"}
DEVICES = Path("/dev")

_GPU_DEVICES = {"amd": ("/dev/kfd", "/dev/dri"), "intel": ("/dev/dri",)}
# Docker and Podman pass on only the variables that are named.
_PASSED = (
    *sorted(RANK_VARIABLES),
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
    "OMP_NUM_THREADS",
    "SLURMD_NODENAME",
    *CPU_VARIABLES,
)


@dataclass(frozen=True)
class Bind:
    source: str
    target: str
    read_only: bool = False

    def option(self) -> str:
        """All three runtimes read this as a line of CSV, so any character can be quoted."""
        fields = ["type=bind", f"source={self.source}", f"destination={self.target}"]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerow([*fields, "ro"] if self.read_only else fields)
        return text.getvalue().removesuffix("\n")


@dataclass(frozen=True)
class Container(ABC):
    runtime: ClassVar[str]
    image: str
    gpu: str = "none"
    binds: tuple[Bind, ...] = ()
    options: tuple[str, ...] = ()

    def argv(self, inner_argv: Sequence[str], directory: Path, binds: Sequence[Bind]) -> list[str]:
        """Runs a command in `directory`, with these binds and the site's own."""
        mounts = [word for bind in (*binds, *self.binds) for word in ("--mount", bind.option())]
        return [self.runtime, *self._start(directory), *mounts, *self.options, self.image, *inner_argv]

    @abstractmethod
    def _start(self, directory: Path) -> list[str]:
        """The runtime's subcommand and its options."""

    @abstractmethod
    def has_image(self) -> bool: ...

    @abstractmethod
    def digest(self) -> str | None:
        """The image's SHA-256."""


class Apptainer(Container):
    runtime = "apptainer"

    def _start(self, directory: Path) -> list[str]:
        gpu_options = {"nvidia": ["--nv"], "amd": ["--rocm"]}
        return ["exec", *gpu_options.get(self.gpu, []), "--pwd", str(directory)]

    def has_image(self) -> bool:
        return os.path.exists(self.image)

    def digest(self) -> str | None:
        if not os.path.isfile(self.image):
            return None
        with open(self.image, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class _Engine(Container):
    """Docker and Podman, which hide the host's network, devices and variables unless told not to."""

    def _start(self, directory: Path) -> list[str]:
        fabric = sorted(str(path) for name in ("infiniband", "cxi[0-9]*") for path in DEVICES.glob(name))
        devices = [*_GPU_DEVICES.get(self.gpu, ()), *fabric]
        return [
            *("run", "--rm", "--init", "--network", "host", "--ipc", "host", "--uts", "host"),
            *self._user(),
            *(self._nvidia() if self.gpu == "nvidia" else []),
            *(word for device in devices for word in ("--device", device)),
            *(self._gpu_groups() if self.gpu in _GPU_DEVICES else []),
            # A network card reads only from locked memory, of which a container gets a few MB.
            *(self._memlock() if fabric else []),
            *(word for name in _PASSED for word in ("--env", name)),
            *("--workdir", str(directory)),
        ]

    @abstractmethod
    def _user(self) -> list[str]: ...

    @abstractmethod
    def _nvidia(self) -> list[str]: ...

    @abstractmethod
    def _gpu_groups(self) -> list[str]: ...

    @abstractmethod
    def _memlock(self) -> list[str]: ...

    def has_image(self) -> bool:
        return bool(self.digest())

    def digest(self) -> str:
        argv = [self.runtime, "image", "inspect", "--format", "{{.Id}}", self.image]
        try:
            answer = subprocess.run(argv, capture_output=True, text=True, timeout=60, check=True)
        except (OSError, subprocess.SubprocessError):
            return ""
        return answer.stdout.strip().removeprefix("sha256:")


class Docker(_Engine):
    runtime = "docker"

    def _user(self) -> list[str]:
        return ["--user", f"{os.getuid()}:{os.getgid()}"]

    def _nvidia(self) -> list[str]:
        return ["--gpus", "all"]

    def _gpu_groups(self) -> list[str]:
        """By number, since Docker would look a name up in the image."""
        groups = {path.stat().st_gid for name in ("kfd", "dri/renderD*") for path in DEVICES.glob(name)}
        # A login node has the compute nodes' groups, though not their devices.
        for name in ("render", "video"):
            with suppress(KeyError):
                groups.add(grp.getgrnam(name).gr_gid)
        return [word for group in sorted(groups) for word in ("--group-add", str(group))]

    def _memlock(self) -> list[str]:
        return ["--ulimit", "memlock=-1:-1"]


class Podman(_Engine):
    """Without root it can give a rank only the groups and the limits that the user has."""

    runtime = "podman"

    def _user(self) -> list[str]:
        return ["--userns", "keep-id"]

    def _nvidia(self) -> list[str]:
        return ["--device", "nvidia.com/gpu=all"]

    def _gpu_groups(self) -> list[str]:
        return ["--group-add", "keep-groups"]

    def _memlock(self) -> list[str]:
        return ["--ulimit", "host"]


RUNTIMES: dict[str, type[Apptainer | Docker | Podman]] = {
    "apptainer": Apptainer,
    "docker": Docker,
    "podman": Podman,
}


def surrounding_image() -> str | None:
    """The SIF that this process runs in."""
    return os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER")


def is_inside() -> bool:
    """Whether this process runs in fractalbench's own image, where no launcher or runtime is."""
    return image_build() is not None


def identity(container: Container | None) -> dict[str, str] | None:
    """For the logs. The ranks add what the image says of itself."""
    if container is None:
        return None
    known = {"runtime": container.runtime, "image": Path(container.image).name}
    digest = container.digest()
    return known if digest is None else known | {"sha256": digest}
