"""The sections of a system file that say what is started, and how."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from fractalbench import rules
from fractalbench.harness.config.document import Document
from fractalbench.harness.config.settings import defaults, user_path
from fractalbench.harness.launch.commands import PLACEHOLDERS, Batch, Launcher

_USED_BY = {
    "command": ("custom",),
    "options": ("mpi", "slurm"),
    **dict.fromkeys(("partition", "account", "time_limit", "sbatch_options"), ("slurm",)),
}


@dataclass(frozen=True)
class Implementation:
    command: tuple[str, ...]
    source: Path

    @property
    def name(self) -> str:
        return self.source.resolve().name


def words_of(document: Document, section: str, key: str) -> tuple[str, ...]:
    """A list, or text split as a shell would split it. No shell ever runs it."""
    value = document.values.get(section, {}).get(key, ())
    try:
        return tuple(shlex.split(value) if isinstance(value, str) else value)
    except ValueError as error:
        document.refuse((section, key), f"cannot be split into words: {error}. Write it as a list.")
        return ()


def _check_template(document: Document, words: tuple[str, ...]) -> None:
    for word in words:
        for name in re.findall(r"(?<!\$)\{(\w+)\}", word):
            if name not in PLACEHOLDERS:
                known = ", ".join(f"{{{placeholder}}}" for placeholder in PLACEHOLDERS)
                document.refuse(("launcher", "command"), f"{{{name}}} is no placeholder. Use {known}.")
            elif name == "command" and word != "{command}":
                document.refuse(("launcher", "command"), "{command} is several words. Let it stand alone.")


def _check_kind(document: Document, kind: str, nodes: int) -> None:
    if kind == "local" and nodes > 1:
        document.refuse(
            ("system", "nodes"), "the local launcher runs on one node. Set launcher.kind, or use 1."
        )
    section = document.values.get("launcher", {})
    if kind == "custom" and not section.get("command") and ("launcher", "command") not in document.faulty:
        message = "kind custom needs it. Add one like `flux run -n {ranks} {command}`."
        document.refuse(("launcher", "command"), message)
    for key, kinds in _USED_BY.items():
        if section.get(key) and kind not in kinds:
            document.refuse(
                ("launcher", key), f"kind {kind} does not use it. Remove it, or set kind: {kinds[0]}."
            )


def _read_batch(document: Document) -> Batch:
    section, options = document.values.get("launcher", {}), words_of(document, "launcher", "sbatch_options")
    named = {key: section.get(key) for key in ("partition", "account", "time_limit")}
    for key, text in (named | {"sbatch_options": " ".join(options)}).items():
        if text and not text.isprintable():
            document.refuse(("launcher", key), "an #SBATCH line cannot hold a control character. Remove it.")
    return Batch(**named, options=options)


def read_launcher(document: Document, nodes: int) -> Launcher:
    values = defaults(rules.schema("system")["properties"]["launcher"]) | document.values.get("launcher", {})
    command, options, wrapper = (
        words_of(document, "launcher", key) for key in ("command", "options", "wrapper")
    )
    _check_template(document, command)
    if wrapper and wrapper[0].startswith("-"):
        document.refuse(
            ("launcher", "wrapper"), "the launcher would take this for an option. Start it with ./"
        )
    batch = _read_batch(document)
    if ("launcher", "kind") not in document.faulty:
        _check_kind(document, values["kind"], nodes)
    return Launcher(
        values["kind"], values["stall_timeout"], command, options, wrapper, values.get("env", {}), batch
    )


def read_command(document: Document, section: str) -> tuple[str, ...]:
    command = words_of(document, section, "command")
    if "command" in document.values.get(section, {}) and not command:
        document.refuse((section, "command"), "this is empty. Give a command.")
    return command


def read_implementation(document: Document) -> Implementation | None:
    section, command = document.values.get("implementation", {}), read_command(document, "implementation")
    if not command or "source" not in section:
        return None
    implementation = Implementation(command, user_path(section["source"]))
    if implementation.name in ("reference", "") or implementation.name.startswith("."):
        document.refuse(("implementation", "source"), "this folder's name is reserved. Rename the folder.")
    return implementation
