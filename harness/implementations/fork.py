"""A copy of the reference that runs by itself, for a vendor to edit."""

import os
import secrets
import shutil
import sys
from pathlib import Path

import yaml

from fractalbench import reference
from fractalbench.reference.runtime.errors import InputError

PACKAGE = "forked"
_PROGRAM_NAME = "train.py"
_PROGRAM = f'''\
"""One rank of this implementation: `python {_PROGRAM_NAME} train JOB.json`. Its code is in {PACKAGE}/."""

import runpy
import sys

# An import of the installed reference now fails, where it would quietly run in place of an edit.
sys.modules["{reference.__name__}"] = None
runpy.run_module("{PACKAGE}", run_name="__main__", alter_sys=True)
'''


def _require_free(folder: Path) -> None:
    name = folder.resolve().name
    if name in ("reference", "") or name.startswith(".") or not name.isprintable():
        raise InputError(
            f"an implementation is named after its folder, and {name!r} cannot be. Choose another."
        )
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists, and is not overwritten. Name a new or an empty folder.")


def _copy_modules(target: Path) -> None:
    """With each import of the reference turned to the copy."""
    source = Path(reference.__file__).parent
    for module in source.rglob("*.py"):
        copy = target / module.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(module.read_bytes().replace(reference.__name__.encode(), PACKAGE.encode()))


def write_fork(folder: Path) -> None:
    """The folder appears whole or not at all."""
    _require_free(folder)
    target = folder.resolve()
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        _copy_modules(draft / PACKAGE)
        (draft / _PROGRAM_NAME).write_text(_PROGRAM, encoding="utf-8")
        if target.exists():
            # An empty folder is filled and not replaced, since a shell may be in it.
            for entry in draft.iterdir():
                entry.rename(target / entry.name)
        else:
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def system_section(folder: Path) -> str:
    """The lines of a system file that run the fork with this Python."""
    source = Path(os.path.abspath(folder))
    section = {"command": [sys.executable, str(source / _PROGRAM_NAME)], "source": str(source)}
    return yaml.safe_dump(
        {"implementation": section}, default_flow_style=None, allow_unicode=True, width=sys.maxsize
    )
