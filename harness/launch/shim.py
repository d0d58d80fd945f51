"""Stands between the launcher and each rank: `python -m fractalbench.harness.launch.shim LAUNCH.json`.

A rank that is killed cannot say so, and launchers mask exit codes. The shim records how its rank ended, sets
the rank's environment on whichever node it lands, and ends the rank if the launcher disappears. The first
one on each node also samples the power meter.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fractalbench.harness.launch.meter import Meter
from fractalbench.reference.job import Job
from fractalbench.reference.runtime import atomic
from fractalbench.reference.runtime.errors import InputError, describe
from fractalbench.reference.runtime.failures import Failure
from fractalbench.reference.runtime.ranks import identify

_PR_SET_PDEATHSIG = 1
_POLL_S = 0.5


@dataclass(frozen=True)
class Power:
    command: Sequence[str]
    folder: Path


def write_launch_file(job: Job, command: Sequence[str], env: Mapping[str, str], power: Power | None) -> Path:
    """The variables travel in a file, since they may be secret and command lines are public."""
    content = {
        "command": list(command),
        "env": dict(env),
        "failures": str(job.work.failures),
        "ranks": job.ranks,
        "ranks_per_node": job.ranks_per_node,
        "power": power and {"command": list(power.command), "folder": str(power.folder)},
    }
    atomic.write_json(job.work_dir / "launch.json", content, private=True)
    return job.work_dir / "launch.json"


def follow_parent(number: signal.Signals) -> Callable[[], object] | None:
    """For `preexec_fn`: Linux then sends the child this signal when its parent dies."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(number))


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    hint = ", which is often the kernel's answer to a lack of memory" if -status == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"


def main(spec_path: Path) -> int:
    # A hang-up ends the rank at once. Container runtimes pass it on, as they cannot pass on a kill.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    parent, spec = os.getppid(), json.loads(spec_path.read_bytes())
    try:
        place = identify(os.environ, spec["ranks"], spec["ranks_per_node"])
    except InputError as error:
        print(error, file=sys.stderr)
        return error.status

    rank, failures, environment, meter = place.index, Path(spec["failures"]), os.environ | spec["env"], None
    if (power := spec["power"]) and place.local_index == 0:
        meter = Meter(power["command"], environment, Path(power["folder"], f"node_{rank}.txt"))
        meter.sample_if_due()
    try:
        # MPI reaches its launcher through a descriptor that the rank must inherit.
        child = subprocess.Popen(
            spec["command"],
            env=environment,
            close_fds=False,
            preexec_fn=follow_parent(signal.SIGKILL),
        )
    except OSError as error:
        Failure(rank, "raised", describe(error)).write(failures)
        return 1

    passed_on: set[int] = set()

    def pass_on(number: int, _: object) -> None:
        passed_on.add(number)
        child.send_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, pass_on)
    signal.signal(signal.SIGHUP, lambda *_: pass_on(signal.SIGKILL, None))
    while child.returncode is None:
        with suppress(subprocess.TimeoutExpired):
            child.wait(min(_POLL_S, meter.sample_if_due()) if meter else _POLL_S)
        if os.getppid() != parent:
            child.kill()
            return 1
    if child.returncode and -child.returncode not in passed_on:
        Failure(rank, "exited", describe_exit(child.returncode)).write(failures)
    if meter and signal.SIGKILL not in passed_on:
        meter.close()
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
