"""Times, and the parts of a step, as text for a terminal."""

from collections.abc import Mapping

PART_NAMES = {
    "compute_s": "compute",
    "halo_s": "halos",
    "norm_s": "norms",
    "gradients_s": "gradients",
    "communication_s": "communication",
    "input_s": "input",
}


def time_in_words(seconds: float) -> str:
    """To three digits."""
    for unit, length, limit in (("us", 1e-6, 999.5), ("ms", 1e-3, 999.5), ("s", 1, 600), ("min", 60, 600)):
        if seconds < length * limit:
            return f"{seconds / length:.3g} {unit}"
    return f"{float(f'{seconds / 3600:.3g}'):,.12g} h"


def parts_in_words(seconds: Mapping[str, float]) -> str:
    """The parts of a step that take any time."""
    total = sum(seconds.values())
    return ", ".join(
        f"{PART_NAMES[part]} {time_in_words(part_s)} ({part_s / total:.0%})"
        for part, part_s in seconds.items()
        if part_s > 0
    )
