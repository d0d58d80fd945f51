"""Putting a command inside a container. Building the command is pure."""

import csv
import hashlib
import io
import os
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fractalbench.reference.provenance import image_build
from fractalbench.reference.runtime.ranks import LAUNCHERS

IMAGE_PYTHON = "/opt/fractalbench/bin/python"
# Ranks in separate user namespaces cannot read each other's memory, which MPICH and UCX would try.
ENVIRONMENT = {"MPIR_CVAR_CH4_CMA_ENABLE": "0", "UCX_POSIX_USE_PROC_LINK": "n"}

_APPTAINER_GPU = {"nvidia": ["--nv"], "amd": ["--rocm"]}
_DEVICES = {
    "amd": ["--device", "/dev/kfd", "--device", "/dev/dri", "--group-add", "video"],
    "intel": ["--device", "/dev/dri"],
}
_NVIDIA = {"docker": ["--gpus", "all"], "podman": ["--device", "nvidia.com/gpu=all"]}
# Docker and Podman pass on only the variables that are named.
_PASSED = (
    *sorted({name for one in LAUNCHERS for name in (one.rank, one.size, *one.local_rank) if name}),
    *(
        "CUDA_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "ZE_AFFINITY_MASK",
        "OMP_NUM_THREADS",
    ),
)


@dataclass(frozen=True)
class Bind:
    source: str
    target: str
    read_only: bool = False

    def option(self) -> str:
        """All three runtimes read this as a line of CSV, so any character can be quoted."""
        fields, text = ["type=bind", f"source={self.source}", f"destination={self.target}"], io.StringIO()
        csv.writer(text, lineterminator="\n").writerow(fields + ["ro"] * self.read_only)
        return text.getvalue()[:-1]


@dataclass(frozen=True)
class Container:
    runtime: str
    image: str
    gpu: str = "none"
    binds: tuple[Bind, ...] = ()
    options: tuple[str, ...] = ()

    def command(self, words: Sequence[str], folders: Iterable[Path], user: tuple[int, int]) -> list[str]:
        """The absolute `folders` appear inside at their own paths. The first is the working directory."""
        paths = list(dict.fromkeys(folders))
        outermost = [
            path for path in paths if not any(other in path.parents for other in paths if other.name)
        ]
        binds = [*(Bind(str(path), str(path)) for path in outermost if path.name), *self.binds]
        mounts = [word for bind in binds for word in ("--mount", bind.option())]
        if self.runtime == "apptainer":
            flags = ["exec", *_APPTAINER_GPU.get(self.gpu, ()), "--pwd", str(paths[0])]
        else:
            identity = (
                ["--user", f"{user[0]}:{user[1]}"] if self.runtime == "docker" else ["--userns", "keep-id"]
            )
            flags = [
                *("run", "--rm", "--init", "--network", "host", "--ipc", "host", "--uts", "host", *identity),
                *(_NVIDIA[self.runtime] if self.gpu == "nvidia" else _DEVICES.get(self.gpu, ())),
                *(word for name in _PASSED for word in ("--env", name)),
                *("--workdir", str(paths[0])),
            ]
        return [self.runtime, *flags, *mounts, *self.options, self.image, *words]


def surrounding_image() -> str | None:
    """The SIF that this process runs in."""
    return os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER")


def is_inside() -> bool:
    """Whether this process runs in fractalbench's own image, where no launcher or runtime is."""
    return image_build() is not None


def inspect(container: Container) -> str | None:
    """The id that Docker or Podman has for the image."""
    words = [container.runtime, "image", "inspect", "--format", "{{.Id}}", container.image]
    try:
        return subprocess.run(words, capture_output=True, text=True, timeout=60, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def identity(container: Container | None) -> dict[str, str] | None:
    """For the logs. The ranks add what the image says of itself."""
    if container is None:
        return None
    known = {"runtime": container.runtime, "image": Path(container.image).name}
    if container.runtime != "apptainer":
        return known | {"sha256": (inspect(container) or "").removeprefix("sha256:")}
    if not os.path.isfile(container.image):
        return known
    with open(container.image, "rb") as file:
        return known | {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}
