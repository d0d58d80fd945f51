"""Numbers and other people's words, as text for a terminal."""

import itertools
from collections.abc import Iterable

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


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
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} {_UNITS[-1]}"


def figure(value: float) -> str:
    """At least five digits, and no exponent for a large number."""
    return f"{value:.0f}" if value >= 1e4 else f"{value:#.5g}"


def change(ratio: float) -> str:
    """Such as +2.5% for 1.025. A change that rounds to nothing is +0.0%."""
    return f"{ratio - 1:+z.1%}"


def metric(value: float, unit: str) -> str:
    """Three digits and a prefix, such as 53.2 Mvoxels/s."""
    for prefix in _PREFIXES[:-1]:
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} {_PREFIXES[-1]}{unit}"


def spans(ascending: Iterable[int]) -> str:
    """Such as 0-3,8."""
    groups = itertools.groupby(enumerate(ascending), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
