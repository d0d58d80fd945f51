import hashlib
import json
import shutil
import tomllib

import pytest

from fractalbench import rules
from support.product import (
    ROOT,
    harness,
    logged,
    processes_in,
    result_in,
    run,
    summary_of,
    write_system,
)

pytestmark = [pytest.mark.container, pytest.mark.timeout(1500)]

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
QUICK = ("--n-instances-used-per-fractal", "6", "--target-dice", "0.001")


def test_the_headline_command_gives_a_fom_on_the_hosts_data(sif, tmp_path):
    shutil.copy(ROOT / "system.yml", tmp_path)
    (tmp_path / "fractalbench.sif").symlink_to(sif)
    output = run("apptainer", "run", "fractalbench.sif", "harness", "run", "system.yml", cwd=tmp_path)

    result = tmp_path / "results/local/results/this-machine/tiny"
    assert f"{summary_of(result)['fom']:.0f} 1/Ms" in output.splitlines()[-1]
    on_host = harness("generate", "--dataset-dir", "on-host", cwd=tmp_path).split()[-1]
    assert summary_of(result)["dataset_digest"] == on_host == rules.problems()["tiny"].dataset_digest
    (container,) = logged(result / "result_0.txt", "container")
    assert (container["runtime"], container["version"]) == ("apptainer", VERSION)
    harness("check", "results", cwd=tmp_path)


def test_the_host_starts_two_ranks_in_containers(sif, tmp_path):
    folder, data = tmp_path / 'it\'s a $(folder), "really"', tmp_path / "data: a, b"
    write_system(
        folder,
        {"ranks_per_node": 2},
        run={"dataset_dir": str(data)},
        launcher={"kind": "mpi"},
        container={"runtime": "apptainer", "image": str(sif), "options": ["--no-mount", "tmp"]},
    )
    output = harness("run", "system.yml", cwd=folder)

    assert "alone" not in output, "MPI did not connect the containers"
    log = result_in(folder) / "result_4.txt"
    assert logged(log, "number_of_ranks") == [2]
    with open(sif, "rb") as file:
        assert logged(log, "container")[0]["sha256"] == hashlib.file_digest(file, "sha256").hexdigest()
    assert logged(log, "container")[0]["version"] == VERSION, "the ranks did not run in the image"
    assert not processes_in(tmp_path)


def test_the_doctor_catches_ranks_that_lost_their_environment(sif, tmp_path):
    container = {"runtime": "apptainer", "image": str(sif), "options": ["--cleanenv"]}
    write_system(tmp_path, {"ranks_per_node": 2}, container=container)
    assert "needs 2 ranks, but this process is rank 0 of 1" in harness(
        "doctor", "system.yml", cwd=tmp_path, status=1
    )


def test_the_sif_needs_no_network_or_home_and_ignores_the_users_packages(sif, tmp_path):
    home, stray = tmp_path / "home", tmp_path / "stray"
    for folder in (home / ".local/lib/python3.11/site-packages", stray):
        folder.mkdir(parents=True)
        (folder / "numpy.py").write_text("raise SystemExit('the wrong numpy')")
    (work := tmp_path / "work").mkdir()
    options = ("--no-home", "--bind", f"{home}:{home}:ro", "--bind", work)
    words = ("unshare", "--net", "apptainer", "run", *options, sif, "harness", "train", *QUICK)
    output = run(*words, cwd=work, env={"PYTHONPATH": str(stray), "HOME": str(home)})
    assert "reached Dice" in output
    assert list(work.glob("runs/*/figures/val_dice.png"))


def test_the_sif_has_labels_and_no_leftovers(sif, tmp_path):
    inspected = json.loads(run("apptainer", "--silent", "inspect", "--json", sif, cwd=tmp_path))
    assert inspected["data"]["attributes"]["labels"]["org.opencontainers.image.version"] == VERSION
    listing = "ls /opt; ls /var/lib/apt/lists; find /var/cache/apt -maxdepth 2 -name '*.deb'"
    assert run("apptainer", "--silent", "exec", sif, "sh", "-c", listing, cwd=tmp_path).split() == [
        "fractalbench"
    ]


def test_the_dockerfile_builds_and_trains_for_any_user(images, base_archive, site, source, sif, tmp_path):
    store = ("--root", images / "store", "--runroot", images / "runtime")
    run("podman", *store, "import", base_archive, "localhost/base", cwd=images)
    arguments = ("--build-arg", "BASE=localhost/base", "--build-arg", "TORCH=any", "-t", "fractalbench", ".")
    run(
        "buildah",
        *store,
        "bud",
        "--pull-never",
        "--isolation",
        "chroot",
        "-v",
        f"{site}:/mnt:ro",
        *arguments,
        cwd=source,
    )
    name = run("buildah", *store, "from", "--pull-never", "localhost/fractalbench", cwd=images).split()[-1]
    tmp_path.chmod(0o777)
    inside = (
        "buildah",
        *store,
        "run",
        "--isolation",
        "chroot",
        "--user",
        "4242:4242",
        "-v",
        f"{tmp_path}:/work",
    )
    try:
        output = run(*inside, "--workingdir", "/work", name, "--", "harness", "train", *QUICK, cwd=images)
        packages = run(
            *inside, name, "--", "pip", "freeze", "--no-cache-dir", "--exclude", "fractalbench", cwd=images
        )
        leftovers = run(
            *inside, name, "--", "sh", "-c", "ls /opt; ls /source 2>/dev/null || true", cwd=images
        )
    finally:
        run("buildah", *store, "rm", name, cwd=images)
        run("podman", *store, "rmi", "--all", "--force", cwd=images)
        run("umount", images / "store/overlay", cwd=images, status=None)

    assert "reached Dice" in output
    (log,) = tmp_path.glob("runs/*/log.txt")
    assert log.stat().st_uid == 4242
    assert logged(log, "container")[0]["version"] == VERSION
    assert leftovers.split() == ["fractalbench"]
    in_sif = run(
        "apptainer", "--silent", "exec", sif, "pip", "freeze", "--exclude", "fractalbench", cwd=tmp_path
    )
    assert [line for line in packages.splitlines() if "==" in line] == in_sif.splitlines()
