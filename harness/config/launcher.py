"""The sections of a system file that say what is started, and how."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from fractalbench import rules
from fractalbench.harness.config.document import Document
from fractalbench.harness.config.settings import defaults, user_path
from fractalbench.harness.launch.commands import PLACEHOLDERS, Launcher


@dataclass(frozen=True)
class Implementation:
    command: tuple[str, ...]
    source: Path

    @property
    def name(self) -> str:
        return self.source.resolve().name


def _words(document: Document, section: str, key: str) -> tuple[str, ...]:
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


def read_launcher(document: Document, nodes: int) -> Launcher:
    values = defaults(rules.schema("system")["properties"]["launcher"]) | document.values.get("launcher", {})
    kind = values["kind"]
    command, options = _words(document, "launcher", "command"), _words(document, "launcher", "options")
    _check_template(document, command)
    if ("launcher", "kind") not in document.faulty:
        if kind == "local" and nodes > 1:
            document.refuse(
                ("system", "nodes"), "the local launcher runs on one node. Set launcher.kind, or use 1 node."
            )
        if kind == "custom" and not command and ("launcher", "command") not in document.faulty:
            document.refuse(
                ("launcher", "command"), "kind custom needs it. Add one like `flux run -n {ranks} {command}`."
            )
        if command and kind != "custom":
            document.refuse(("launcher", "command"), f"kind {kind} does not use it. Set kind: custom.")
        if options and kind in ("local", "custom"):
            document.refuse(
                ("launcher", "options"), f"kind {kind} takes none. Remove them or change the kind."
            )
    return Launcher(kind, command, options, values.get("env", {}), values["stall_timeout"])


def read_implementation(document: Document) -> Implementation | None:
    section, command = (
        document.values.get("implementation", {}),
        _words(document, "implementation", "command"),
    )
    if "command" in section and not command:
        document.refuse(("implementation", "command"), "this is empty. Give the command of one rank.")
    if not command or "source" not in section:
        return None
    implementation = Implementation(command, user_path(section["source"]))
    if implementation.name in ("reference", "") or implementation.name.startswith("."):
        document.refuse(("implementation", "source"), "this folder's name is reserved. Rename the folder.")
    return implementation
