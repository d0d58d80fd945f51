"""Unscored jobs on the machine of a system file: at once, or in a batch job where a campaign would be one."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fractalbench.harness.config.system import System
from fractalbench.harness.launch import batch
from fractalbench.harness.launch.site import Site
from fractalbench.harness.runs.runner import Runner
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.stop import StopRequest


def scratch_folder(name: str, preferred: Path, otherwise: Path) -> Path:
    """A new hidden folder. Every node must see both places."""
    with suppress(OSError):
        preferred.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f".{name}-", dir=preferred.absolute()))
    otherwise.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f".{name}-", dir=otherwise.absolute()))


def _site(system: System, folder: Path, relay: str | None, folders: Sequence[Path]) -> Site:
    site = system.site(folder, relay)
    return replace(site, folders=(*site.folders, *folders)) if site.container else site


def must_submit(system: System, relay: str | None) -> bool:
    """Whether the ranks cannot be started from here. `relay` is given inside a batch job."""
    return relay is None and batch.is_needed(system.launcher)


def submit(
    command: str, system: System, system_file: Path, options: Sequence[str], folders: Sequence[Path] = ()
) -> None:
    """Hands `harness COMMAND SYSTEM_FILE OPTIONS --relay WORD` to Slurm."""
    folder = scratch_folder(command, Path.cwd(), system.places.dataset_dir)
    # A copy, so that an edit made while the job waits in the queue changes nothing.
    copy = folder / "system.yml"
    atomic.write_bytes(copy, system_file.read_bytes(), private=True)
    script = folder / f"{command}.sbatch"
    shape = (system.nodes, system.ranks_per_node)
    batch.write_script(script, _site(system, folder, None, folders), shape, [command, str(copy), *options])
    batch.submit(script)


@contextmanager
def running_on(
    command: str,
    system: System,
    system_file: Path | None = None,
    relay: str | None = None,
    folders: Sequence[Path] = (),
) -> Iterator[Runner]:
    """A runner with a scratch folder, which is kept after an error since the message points into it.

    In a batch job, pass the system file and the `--relay` that `submit` gave to the command.
    `folders` are further ones that the ranks must see inside a container.
    """
    if relay and system_file:
        # The batch script looks for the jobs beside itself, and ends the work through a file there.
        folder = system_file.absolute().parent
        with StopRequest(folder / "stop") as stop:
            yield Runner(_site(system, folder, relay, folders), folder, stop)
        return
    folder = scratch_folder(command, Path.cwd(), system.places.dataset_dir)
    with StopRequest() as stop:
        yield Runner(_site(system, folder, None, folders), folder, stop)
    shutil.rmtree(folder, ignore_errors=True)
