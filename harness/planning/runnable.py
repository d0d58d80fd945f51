"""From what a user wrote to what can run: the settings held against each other and against the ranks."""

from collections.abc import Iterator
from pathlib import Path

from fractalbench import rules
from fractalbench.harness.config import source
from fractalbench.harness.config.document import Document
from fractalbench.harness.config.faults import Fault, Place, refusal
from fractalbench.harness.config.layers import FLAGS, Choice, values
from fractalbench.harness.config.reading import parse_system_file
from fractalbench.harness.config.settings import resolve
from fractalbench.harness.config.system import System
from fractalbench.harness.planning import instances, layouts
from fractalbench.reference.settings import Settings


def _check_conflicts(document: Document, system: System, batch_given: bool) -> None:
    faulty = {key[-1] for key in document.faulty if key}
    if system.instances and not instances.divides(system.nodes, system.ranks_per_node, system.instances):
        counts = instances.nearest_counts(system.nodes, system.ranks_per_node, system.instances, bool)
        message = (
            f"{system.instances} instances do not divide {system.nodes} node(s) of {system.ranks_per_node} "
            f"rank(s) evenly. Nearest that work: {' or '.join(map(str, counts))} instances."
        )
        document.faults.append(Fault(system.place("throughput"), message))
        return
    shape = layouts.conflicts(
        system.settings, system.ranks_per_training, batch_given=batch_given, scored=True
    )
    for conflict in (*system.settings.conflicts(), *shape):
        if faulty.isdisjoint(conflict.keys):
            document.faults.append(Fault(system.place(*conflict.keys), conflict.message))


def read_systems(path: Path) -> list[System]:
    """One, or the points of a study from the smallest to the largest."""
    return parse_systems(source.read_text(path), str(path))


def parse_systems(text: str, name: str) -> list[System]:
    """Raises one InputError with all the faults of the file."""
    file = parse_system_file(text, name)
    for system in file.systems:
        _check_conflicts(file.document, system, batch_given=file.gives_local_batch)
    if file.document.faults:
        raise refusal(file.document.faults)
    return file.systems


def _faults(resolved: Settings, choice: Choice, ranks: int | None) -> Iterator[Fault]:
    conflicts = list(resolved.conflicts())
    if ranks is not None:
        conflicts += layouts.conflicts(
            resolved, ranks, batch_given="local_batch_size" in choice, scored=False
        )
    for conflict in conflicts:
        place = next((choice[key].place for key in conflict.keys if key in choice), Place(FLAGS))
        yield Fault(place, conflict.message)


def checked_settings(problem: rules.Problem, choice: Choice, ranks: int | None) -> Settings:
    """`ranks` is None if nothing is to be trained."""
    resolved = resolve(problem, values(choice), ranks or 1)
    if faults := list(_faults(resolved, choice, ranks)):
        raise refusal(faults)
    return resolved
