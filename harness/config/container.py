"""The `container` section of a system file."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fractalbench.harness.config.document import Document
from fractalbench.harness.config.launcher import argv_of
from fractalbench.harness.config.settings import user_path
from fractalbench.harness.launch.container import RUNTIMES, Bind, Container, surrounding_image
from fractalbench.harness.results.description import declares_accelerators, names_nothing
from fractalbench.harness.terminal.text import quoted


def _gpu(machine: Mapping[str, Any], device: str, local: bool) -> str:
    if device == "cpu" or machine.get("accelerators_per_node") == 0:
        return "none"
    if device == "xpu":
        return "intel"
    model = machine.get("accelerator_model_name", "")
    if model and device == "auto" and not declares_accelerators(machine):
        return "none"
    if not names_nothing(model):
        return "amd" if re.search(r"AMD|Instinct|Radeon|\bMI\d", model, re.IGNORECASE) else "nvidia"
    if Path("/dev/nvidiactl").exists():
        return "nvidia"
    if Path("/dev/kfd").exists():
        return "amd"
    return "none" if local and device == "auto" else "nvidia"


def _binds(document: Document, entries: list[str]) -> Iterator[Bind]:
    for entry in entries:
        source, *rest = entry.split(":")
        if len(rest) > 2 or (rest and not rest[0].startswith("/")) or rest[1:] not in ([], ["ro"], ["rw"]):
            message = f"{quoted(entry)} is not a bind. Write PATH, PATH:/TARGET or PATH:/TARGET:ro."
            document.refuse(("container", "binds"), message)
        else:
            source = os.path.abspath(user_path(source))
            yield Bind(source, rest[0] if rest else source, rest[1:] == ["ro"])


def read_container(
    document: Document, machine: Mapping[str, Any], device: str, local: bool
) -> Container | None:
    """Inside a SIF, that SIF is the container unless the file names another."""
    section = dict(document.values.get("container", {}))
    runtime = section.get("runtime", "none")
    image = section.get("image")
    binds = tuple(_binds(document, section.get("binds", [])))
    options = argv_of(document, "container", "options")
    if runtime in ("none", "apptainer") and not image and (around := surrounding_image()):
        runtime = "apptainer"
        image = around
    if runtime == "none":
        if ("container", "runtime") not in document.faulty:
            for key in section.keys() - {"runtime"}:
                document.refuse(
                    ("container", key), "this needs a container.runtime. Set one, or remove this."
                )
        return None
    if not image:
        if ("container", "image") not in document.faulty:
            document.refuse(("container", "image"), f"runtime {runtime} needs an image. Add it.")
        return None
    if runtime == "apptainer":
        image = os.path.abspath(user_path(image))
    elif not re.fullmatch(r"[A-Za-z0-9][\w./:@-]*", image):
        document.refuse(("container", "image"), f"{quoted(image)} is not the name of an image. Correct it.")
    gpu = section.get("gpu", "auto")
    return RUNTIMES[runtime](image, _gpu(machine, device, local) if gpu == "auto" else gpu, binds, options)
