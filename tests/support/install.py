"""fractalbench installed outside the checkout, in an environment that borrows only its dependencies."""

import shutil
import sys
import sysconfig
import venv

from support.product import ROOT, run

_PIP = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")


def installed(folder, source):
    """The `harness` of an installation from a "wheel" or from a "git" URL."""
    copy, prefix = folder / "source", folder / "environment"
    for name in ("harness", "reference", "rules"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *_PIP, copy, cwd=folder)
        (wanted,) = folder.glob("*.whl")
    else:
        commit = (
            "git init -q && git add -A && git -c user.name=test -c user.email=test@localhost commit -qm all"
        )
        run("sh", "-c", commit, cwd=copy)
        wanted = f"git+file://{copy}"
    run(prefix / "bin/python", "-m", "pip", "install", "--ignore-installed", *_PIP, wanted, cwd=folder)
    shutil.rmtree(copy)
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"borrowed.pth", "fractalbench"}
    return prefix / "bin/harness"
