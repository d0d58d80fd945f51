"""Faults in what a user wrote, each with its place, to be reported together."""

from collections.abc import Iterable
from dataclasses import dataclass

from fractalbench.reference.runtime.errors import InputError

_MOST_SHOWN = 50


@dataclass(frozen=True)
class Place:
    file: str
    line: int = 0
    key: str = ""

    def __str__(self) -> str:
        where = f"{self.file}:{self.line}" if self.line else self.file
        return f"{where}: {self.key}" if self.key else where


@dataclass(frozen=True)
class Fault:
    place: Place
    message: str
    """The cause, then the remedy."""

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


def refusal(faults: Iterable[Fault]) -> InputError:
    ordered = sorted(dict.fromkeys(faults), key=lambda fault: (fault.place.file, fault.place.line))
    lines = [str(fault) for fault in ordered[:_MOST_SHOWN]]
    if len(ordered) > _MOST_SHOWN:
        lines.append(f"and {len(ordered) - _MOST_SHOWN} more faults")
    return InputError("\n".join(lines))
