"""A submitter's system file, checked whole and resolved."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fractalbench import rules
from fractalbench.harness.config import layouts, settings, source
from fractalbench.harness.config.container import read_container
from fractalbench.harness.config.division import fixed_settings
from fractalbench.harness.config.document import Document
from fractalbench.harness.config.faults import Fault, Place, refusal
from fractalbench.harness.config.launcher import Implementation, read_implementation, read_launcher
from fractalbench.harness.config.settings import Given, Places
from fractalbench.harness.launch.commands import Launcher
from fractalbench.harness.launch.container import Container, is_inside
from fractalbench.harness.launch.site import Site
from fractalbench.reference.parallel.layout import Layout
from fractalbench.reference.settings import Settings

FORMAT_VERSION = 1
_MAX_FOLDER_BYTES = 120


@dataclass(frozen=True)
class System:
    submitter: str
    division: str
    problem: rules.Problem
    description: Mapping[str, Any]
    """The `system` section, with its defaults."""
    settings: Settings
    places: Places
    seeds: tuple[int, ...]
    launcher: Launcher
    container: Container | None
    stage_dir: Path | None
    implementation: Implementation | None
    notes: tuple[str, ...]
    lines: Mapping[str, Place]
    """Of the keys of `system` and `run` that the file has, and of some top-level keys."""

    @property
    def folder_name(self) -> str:
        return folder_name(self.description)

    @property
    def nodes(self) -> int:
        return int(self.description["nodes"])

    @property
    def ranks_per_node(self) -> int:
        return int(self.description["ranks_per_node"])

    @property
    def layout(self) -> Layout:
        return Layout.of(self.settings, self.nodes * self.ranks_per_node)

    @property
    def global_batch(self) -> int:
        return self.settings.local_batch_size * self.layout.replicas

    @property
    def training_data(self) -> Path:
        """The folder from which training reads."""
        shared = self.places.data(self.settings).path
        return self.stage_dir / shared.name if self.stage_dir else shared

    def site(self, results: Path | None = None, relay: str | None = None) -> Site:
        launcher, container = self.launcher, self.container
        if container is None or (is_inside() and launcher.kind != "slurm"):
            return Site(launcher, relay=relay)
        if launcher.kind == "slurm" and not any(word.startswith("--mpi") for word in launcher.options):
            # The image's MPICH speaks PMI-2, whatever the site's default is.
            launcher = replace(launcher, options=("--mpi=pmi2", *launcher.options))
        checkpoints = self.places.checkpoint_dir
        folders = [
            *(
                self.places.dataset_dir,
                results,
                self.stage_dir,
                checkpoints if checkpoints.is_absolute() else None,
            ),
            self.implementation and self.implementation.source,
            # A batch job's harness runs inside, and hashes the image.
            Path(container.image) if launcher.kind == "slurm" and container.runtime == "apptainer" else None,
        ]
        return Site(launcher, container, tuple(filter(None, folders)), relay)

    def place(self, *keys: str) -> Place:
        """Of the first of the keys that the file has."""
        return next(self.lines[key] for key in (*keys, "problem") if key in self.lines)

    def published(self) -> dict[str, Any]:
        """The resolved file, without the commands, variables and paths."""
        run = asdict(self.settings)
        run["dc_num_shards"] = list(run["dc_num_shards"])
        if self.seeds == issued_seeds(self.problem):
            del run["training_seed"]
        return {
            "format_version": FORMAT_VERSION,
            "submitter": self.submitter,
            "division": self.division,
            "problem": self.problem.name,
            "system": dict(self.description),
            "run": run,
            "launcher": {"kind": self.launcher.kind},
            "container": {"runtime": self.container.runtime if self.container else "none"},
        }


def folder_name(description: Mapping[str, Any]) -> str:
    return "-".join(description[key] for key in ("name", "label") if key in description)


def issued_seeds(problem: rules.Problem) -> tuple[int, ...]:
    return tuple(rules.issued_seed(problem.name, run) for run in range(rules.RUNS))


def _check_names(document: Document) -> None:
    """Names become folders. The schema keeps them inside the results; this keeps them usable."""
    machine = document.values.get("system", {})
    for section, key in (
        (document.values, ("submitter",)),
        *((machine, ("system", k)) for k in ("name", "label")),
    ):
        if key[-1] in section:
            name = section[key[-1]] = unicodedata.normalize("NFC", section[key[-1]].rstrip(" "))
            if not name.isprintable():
                document.refuse(key, f"{name!a} has a character that cannot be seen. Remove it.")
            elif len(name.encode()) > _MAX_FOLDER_BYTES:
                document.refuse(key, "this is too long for the name of a folder. Shorten it.")


def _check_division(
    document: Document, given: dict[str, Given], problem: rules.Problem, division: str
) -> None:
    """Drops what it refuses, so that no further faults follow from it."""
    fixed = fixed_settings(problem, division)
    for key, entry in list(given.items()):
        if key == "training_seed" and division == "closed":
            message = "the closed division uses the issued seeds. Remove this, or set division: open."
        elif key in fixed and entry.value != fixed[key]:
            everywhere = settings.group(key) == "problem"
            message = (
                f"{key} is {fixed[key]} for {problem.name} in "
                f"{'both divisions' if everywhere else 'the closed division'}, not {entry.value}. "
                f"Remove this, or {'choose another problem' if everywhere else 'set division: open'}."
            )
        else:
            continue
        document.faults.append(Fault(entry.place, message))
        del given[key]


def capacity_bytes(text: str) -> int | None:
    """Of a memory written as vendors do, such as `256 GB DDR4` or `8x 64GB`, where a GB is 2^30 bytes."""
    match = re.match(r"\s*(?:(\d{1,4})\s*x\s*)?(\d{1,9}(?:\.\d+)?)\s*([MGT])i?B?\b", text, re.IGNORECASE)
    if not match:
        return None
    return int(int(match[1] or 1) * float(match[2]) * (1 << {"M": 20, "G": 30, "T": 40}[match[3].upper()]))


def read_system(path: Path) -> System:
    return parse_system(source.read_text(path), str(path))


def parse_system(text: str, name: str) -> System:
    """Raises one InputError with all the faults of the file."""
    schema = rules.schema("system")
    document = Document(name, source.parse(text, name), schema)
    _check_names(document)
    top = settings.defaults(schema) | document.values
    machine = settings.defaults(schema["properties"]["system"]) | top.get("system", {})
    given = settings.given_settings(document, ("run",))
    document.faults += settings.place_shards(given)
    if "device" in machine:
        device = Given(machine.pop("device"), document.place("system", "device"))
        if given.setdefault("device", device).value != device.value:
            document.refuse(("run", "device"), f"this contradicts line {device.place.line}. Keep one.")
    launcher = read_launcher(document, machine["nodes"])
    kind = given["device"].value if "device" in given else "auto"
    container = read_container(document, machine, kind, local=launcher.kind == "local")
    implementation = read_implementation(document)
    if "problem" not in top:
        raise refusal(document.faults)

    problem, ranks = rules.problems()[top["problem"]], machine["nodes"] * machine["ranks_per_node"]
    _check_division(document, given, problem, "open" if ("division",) in document.faulty else top["division"])
    values = {key: entry.value for key, entry in given.items()}
    resolved = settings.resolve(problem, values, ranks)
    first_seed = values.get("training_seed")
    system = System(
        submitter=top.get("submitter", ""),
        division=top["division"],
        problem=problem,
        description=machine,
        settings=resolved,
        places=Places.of(values),
        seeds=issued_seeds(problem)
        if first_seed is None
        else tuple(range(first_seed, first_seed + rules.RUNS)),
        launcher=launcher,
        container=container,
        stage_dir=settings.user_path(top["stage_dir"]).absolute() if "stage_dir" in top else None,
        implementation=implementation,
        notes=tuple(settings.inert_notes(document, ("run",))),
        lines={
            key: document.place(key)
            for key in ("problem", "launcher", "container", "stage_dir", "implementation")
        }
        | {key: document.place("system", key) for key in top.get("system", {})}
        | {key: entry.place for key, entry in given.items()},
    )

    faulty = {key[-1] for key in document.faulty if key}
    shape = layouts.conflicts(resolved, ranks, batch_given="local_batch_size" in given, scored=True)
    for conflict in (*resolved.conflicts(), *shape):
        if faulty.isdisjoint(conflict.keys):
            document.faults.append(Fault(system.place(*conflict.keys), conflict.message))
    if document.faults:
        raise refusal(document.faults)
    return system
