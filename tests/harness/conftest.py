"""Campaigns on two ranks. Each takes a minute or more, so each serves several purposes."""

import signal

import pytest

from support import install
from support.product import logged, run, start, wait_for, write_system


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """From a wheel: a strong study on one rank and two replicas, with a meter. The folder and the output."""
    folder = tmp_path_factory.mktemp("study")
    power = {"command": ["printf", r"100 W\n150.0\n"]}
    write_system(folder, study={"scaling": "strong", "ranks": [1, 2]}, power=power)
    return folder, run(install.installed(folder, "wheel"), "run", "system.yml", cwd=folder)


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    """From a git URL: two shards under a custom launcher, with staging, stopped once by a signal."""
    folder = tmp_path_factory.mktemp("sharded")
    launcher = {
        "kind": "custom",
        "command": "mpiexec -n {ranks} {command}",
        "wrapper": ["sh", "-c", 'echo "$SECRET" >"wrapped.$PMI_RANK"; exec "$@"', "sh"],
        "env": {"SECRET": "it's $(private)"},
    }
    write_system(
        folder, {"ranks_per_node": 2}, run={"dc_num_shards": [2, 1, 1]}, launcher=launcher, stage_dir="near"
    )
    words = (install.installed(folder, "git"), "run", "system.yml")
    with start(*words, cwd=folder) as first:
        wait_for(
            lambda: (
                first.poll() or logged(folder / "results/local/results/box/tiny/result_0.txt", "epoch_start")
            )
        )
        first.send_signal(signal.SIGTERM)
        assert first.wait() == 75, first.stdout.read()
    return folder, run(*words, cwd=folder)
