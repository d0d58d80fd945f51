"""What the harness tells the shims of one launch. It is a file, since variables may be secret."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from fractalbench.harness.launch.launchers import Shape
from fractalbench.harness.launch.meter import Power
from fractalbench.reference.provenance import image_build
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import InputError


@cache
def own_release() -> str:
    return metadata.version("fractalbench")


def other_release(of_image: str, of_harness: str) -> str:
    return (
        f"the image holds fractalbench {of_image}, and the harness is {of_harness}. Build the image anew, "
        "or use its own harness, as in `apptainer run IMAGE harness run system.yml`."
    )


def _write(path: Path, shape: Shape, content: Mapping[str, Any]) -> None:
    common = {"release": own_release(), "ranks": shape.ranks, "ranks_per_node": shape.ranks_per_node}
    atomic.write_json(path, common | dict(content), private=True)


@dataclass(frozen=True)
class LaunchFile:
    """For the ranks of one job."""

    argv: Sequence[str]
    env: Mapping[str, str]
    shape: Shape
    failures: Path
    console: Path
    power: Power | None = None

    def write(self, path: Path) -> None:
        power = self.power and {"command": list(self.power.command), "folder": str(self.power.folder)}
        content = {
            "command": list(self.argv),
            "env": dict(self.env),
            "failures": str(self.failures),
            "console": str(self.console),
            "power": power,
        }
        _write(path, self.shape, content)

    @classmethod
    def of(cls, content: Mapping[str, Any], shape: Shape) -> Self:
        power = content["power"] and Power(content["power"]["command"], Path(content["power"]["folder"]))
        failures = Path(content["failures"])
        return cls(content["command"], content["env"], shape, failures, Path(content["console"]), power)


@dataclass(frozen=True)
class SharedLaunchFile:
    """For jobs side by side. Beside it, `launch_of` links to the launch file of each."""

    shape: Shape
    ranks_per_instance: int

    def write(self, path: Path) -> None:
        _write(path, self.shape, {"ranks_per_instance": self.ranks_per_instance})

    @staticmethod
    def launch_of(path: Path, instance: int) -> Path:
        return path.with_name(f"launch-{instance}.json")


def read(path: Path) -> LaunchFile | SharedLaunchFile:
    """Refuses a harness of another release than the image's, whose check would not know these ranks' logs."""
    content = json.loads(path.read_bytes())
    image = image_build()
    if image and content.get("release") != image["version"]:
        # Release 1.0 does not name itself.
        raise InputError(other_release(image["version"], content.get("release", "1.0")))
    shape = Shape(content["ranks"] // content["ranks_per_node"], content["ranks_per_node"])
    if "ranks_per_instance" in content:
        return SharedLaunchFile(shape, content["ranks_per_instance"])
    return LaunchFile.of(content, shape)
