"""Numbers and other people's words, as text for a terminal."""

import itertools
from collections.abc import Iterable

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def printable(text: str) -> str:
    """Control characters spelt out, so that no value can drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def quoted(value: object, limit: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def size(count: float) -> str:
    for unit in _UNITS[:-1]:
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} {_UNITS[-1]}"


def figure(value: float) -> str:
    """At least five digits, and no exponent for a large number."""
    return f"{value:.0f}" if value >= 1e4 else f"{value:#.5g}"


def metric(value: float, unit: str) -> str:
    power = next((power for power in range(6) if value < 999.5 * 1000**power), 6)
    return f"{value / 1000**power:.3g} {' kMGTPE'[power].strip()}{unit}"


def spans(ascending: Iterable[int]) -> str:
    """Such as 0-3,8."""
    groups = itertools.groupby(enumerate(ascending), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
