"""Launchers and containers turn a command into a longer one, and users' words stay words."""

import csv
import json
import sys
from pathlib import Path

import pytest

from fractalbench.harness.launch import slurm
from fractalbench.harness.launch.commands import Batch, Launcher, Mpiexec, commands, without_rank
from fractalbench.harness.launch.container import Bind, Container
from support.product import run

ODD = [
    "a b",
    "it's",
    '"q"',
    "$(touch injected)",
    "`touch injected`",
    "two\nlines",
    "-rf",
    "..",
    "{ranks}",
    "\\",
]


@pytest.mark.parametrize(
    ("launcher", "is_open_mpi", "expected"),
    [
        (Launcher("mpi", 1), False, "mpiexec -n 8 -ppn 4"),
        (Launcher("mpi", 1), True, "mpiexec -n 8 --map-by ppr:4:node --bind-to none"),
        (Launcher("mpi", 1, options=("--map-by", "numa")), True, "mpiexec -n 8 --map-by numa"),
        (Launcher("slurm", 1, options=("-c4",)), False,
         "srun --nodes=2 --ntasks=8 --ntasks-per-node=4 --kill-on-bad-exit=1 -c4"),
        (Launcher("custom", 1, ("flux", "-N{nodes}", "-n{ranks}", "{command}")), False, "flux -N2 -n8"),
        (Launcher("custom", 1, ("jsrun", "-r", "{ranks_per_node}")), False, "jsrun -r 4"),
    ],
)  # fmt: skip
def test_launchers(launcher, is_open_mpi, expected):
    (command,) = commands(launcher, ODD, 2, 4, Mpiexec("mpiexec", is_open_mpi))
    assert list(command.words) == expected.split() + ODD


def test_ranks_do_not_inherit_the_harnesss_own_place():
    inherited = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "PMI_RANK": "0", "SLURM_JOB_ID": "7"}
    assert without_rank(inherited) == {"SLURM_JOB_ID": "7"}


@pytest.mark.parametrize(
    ("runtime", "gpu", "expected"),
    [
        ("apptainer", "nvidia", ["exec --nv --pwd /work"]),
        ("apptainer", "amd", ["exec --rocm"]),
        (
            "docker",
            "nvidia",
            ["--gpus all", "--user 7:8", "--network host", "--env LOCAL_RANK", "--workdir /work"],
        ),
        ("podman", "amd", ["--device /dev/kfd", "--userns keep-id"]),
    ],
)
def test_containers(runtime, gpu, expected):
    odd = Path('/data/a,b: "c"')
    container = Container(runtime, "image", gpu, (Bind("/lib/fabric", "/opt/fabric", True),))
    words = container.command(ODD, [Path("/work"), Path("/work/results"), odd], (7, 8))
    assert (words[0], words[-len(ODD) - 1 :]) == (runtime, ["image", *ODD])
    assert all(part in " ".join(words) for part in expected)
    assert list(csv.reader(words[n + 1] for n, word in enumerate(words) if word == "--mount")) == [
        ["type=bind", "source=/work", "destination=/work"],
        ["type=bind", f"source={odd}", f"destination={odd}"],
        ["type=bind", "source=/lib/fabric", "destination=/opt/fabric", "ro"],
    ]


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [("90", 5400), ("2:30", 150), ("1:02:03", 3723), ("1-2", 93_600), ("1-0:30", 88_200)],
)
def test_time_limits_mean_what_they_do_to_sbatch(limit, seconds):
    assert slurm.seconds(limit) == seconds


HARNESS = """
import os, sys, time
job = os.path.join(sys.argv[1], "job")
print(sys.argv[-1], "start job", flush=True)
while not os.path.exists(job + "/status"):
    time.sleep(0.02)
sys.exit(7)
"""


def test_the_batch_script_passes_every_word_on_as_text(tmp_path):
    folder = tmp_path / '-it\'s $(touch injected)\n"x"'
    (folder / "job").mkdir(parents=True)
    rank = [
        sys.executable,
        "-c",
        "import json, os, sys; print(json.dumps([os.environ['ODD'], *sys.argv[1:]]))",
        *ODD,
    ]
    launcher = Launcher("slurm", 1, env={"ODD": "".join(ODD)}, batch=Batch("-p $(x)", "a b", "8"))
    script = slurm.batch_script(
        launcher, (2, 4), folder, folder, [sys.executable, "-c", HARNESS, str(folder)], rank
    )
    (tmp_path / "script").write_text(script)
    run("bash", "script", cwd=tmp_path, env={"SLURM_JOB_ID": "1"}, status=7)
    assert json.loads((folder / "job/console").read_text()) == [
        "".join(ODD),
        *ODD,
        str(folder / "job/launch.json"),
    ]
    assert not list(tmp_path.rglob("injected"))
    assert {'#SBATCH "--partition=-p $(x)"', "#SBATCH --signal=B:USR1@120"} <= set(script.splitlines())
