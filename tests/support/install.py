"""fractalbench installed outside the checkout, in an environment that borrows only its dependencies."""

import shutil
import sys
import sysconfig
import venv

from support.product import ROOT, run

_PIP = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")


def copy_of_source(target):
    for name in ("harness", "reference", "rules"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, target)
    return target


def new_environment(prefix):
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return prefix


def install(prefix, wanted):
    """In place of any release that the environment has. Returns its `harness`."""
    # pip leaves alone what it finds outside the environment.
    run(prefix / "bin/python", "-m", "pip", "install", "--force-reinstall", *_PIP, wanted, cwd=prefix)
    (packages,) = prefix.glob("lib/python*/site-packages")
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"borrowed.pth", "fractalbench"}
    return prefix / "bin/harness"


def installed(folder, source):
    """The `harness` of an installation from a "wheel" or from a "git" URL."""
    copy = copy_of_source(folder / "source")
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *_PIP, copy, cwd=folder)
        (wanted,) = folder.glob("*.whl")
    else:
        commit = (
            "git init -q && git add -A && git -c user.name=test -c user.email=test@localhost commit -qm all"
        )
        run("sh", "-c", commit, cwd=copy)
        wanted = f"git+file://{copy}"
    harness = install(new_environment(folder / "environment"), wanted)
    shutil.rmtree(copy)
    return harness
