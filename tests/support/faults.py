"""Faults in one rank of a real launch, placed through sitecustomize so that the product needs no hook."""

import textwrap
from pathlib import Path

from support.product import SITE

_SITE = """\
import os, signal, sys, time

rank = os.environ.get("RANK", os.environ.get("PMI_RANK", "0"))
if sys.orig_argv[-2:-1] == [{action!r}] and rank == "{rank}":
    import importlib, itertools

    owner = importlib.import_module("fractalbench." + {module!r})
    *path, name = {target!r}.split(".")
    for part in path:
        owner = getattr(owner, part)
    original, calls = getattr(owner, name), itertools.count(1)

    def faulty(*arguments, **options):
        call = next(calls)
        if {when}:
{fault}
        return original(*arguments, **options)

    setattr(owner, name, faulty)
"""
STEP = ("train", "reference.training.trainer", "Trainer.step")
VOLUME = ("generate", "reference.datagen.volumes", "Recipe.make")
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def injected(folder, where, fault, rank=0, when="call == 3"):
    """The environment in which `fault` runs before a call. `where` is an action, a module and a function."""
    (action, module, target), site = where, folder / "site"
    site.mkdir(parents=True, exist_ok=True)
    text = _SITE.format(
        action=action,
        module=module,
        target=target,
        rank=rank,
        when=when,
        fault=textwrap.indent(fault, " " * 12),
    )
    (site / "sitecustomize.py").write_text(Path(SITE, "sitecustomize.py").read_text() + text)
    return {"PYTHONPATH": str(site)}
