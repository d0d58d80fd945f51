"""A site that worked with release 1.0, and then installed this release over it."""

import json
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import install, workload
from support.product import RELEASE_1_0, ROOT, flags, logged, result_in, run, start, wait_for, write_system

RUN = flags(workload.FEW | {"epochs": 40, "target_dice": 1, "local_batch_size": 2, "warmup_batches": 0})

LIST_FLAGS = """
import json
from fractalbench.harness.cli import parser
commands = parser()._subparsers._group_actions[0].choices
print(json.dumps({
    name: {flag: [action.nargs, action.choices and list(action.choices)]
           for action in command._actions for flag in action.option_strings}
    for name, command in commands.items()
}))
"""


@dataclass(frozen=True)
class Site:
    harness: Path
    """This release's, where 1.0's was."""
    source: Path
    """Of 1.0."""
    flags: dict
    """Of 1.0, by command."""
    single: Path
    """Holds a data set, and the runs `whole` and `stopped`."""
    stopped: Path
    """Holds a campaign that was stopped within run 3."""
    finished: Path
    """Holds that campaign as 1.0 finished it, with its report/ and check.json."""


def stop_when(condition, *words, cwd):
    with start(*words, cwd=cwd) as process:
        wait_for(lambda: process.poll() is not None or condition(), seconds=500)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 75, process.stdout.read()


@pytest.fixture(scope="session")
def old_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release-1.0")
    archive = subprocess.run(["git", "archive", RELEASE_1_0], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone whose history has release 1.0, commit {RELEASE_1_0[:7]}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def site(old_source, tmp_path_factory):
    top = tmp_path_factory.mktemp("site")
    prefix = install.new_environment(top / "environment")
    harness = install.install(prefix, old_source)
    assert run(harness, "--version", cwd=top) == "fractalbench 1.0.0, rules 1.0\n"
    old_flags = json.loads(run(prefix / "bin" / Path(sys.executable).name, "-c", LIST_FLAGS, cwd=top))

    single = top / "single"
    single.mkdir()
    run(harness, "train", *RUN, "--run-dir", "whole", cwd=single, status=1)
    log = single / "stopped/log.txt"
    stop_when(lambda: logged(log, "eval_stop"), harness, "train", *RUN, "--run-dir", "stopped", cwd=single)

    stopped = write_system(top / "stopped").parent
    log = result_in(stopped) / "result_3.txt"
    stop_when(lambda: logged(log, "epoch_start"), harness, "run", "system.yml", cwd=stopped)

    finished = shutil.copytree(stopped, top / "finished")
    run(harness, "run", "system.yml", cwd=finished)
    run(harness, "report", "results", cwd=finished)
    (finished / "check.json").write_text(run(harness, "check", "results", "--format", "json", cwd=finished))

    install.install(prefix, install.copy_of_source(top / "this-release"))
    return Site(harness, old_source, old_flags, single, stopped, finished)
