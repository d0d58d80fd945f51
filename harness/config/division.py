"""Which settings a division fixes."""

from dataclasses import asdict
from typing import Any

from fractalbench import rules
from fractalbench.harness.config.settings import group, resolve


def fixed_settings(problem: rules.Problem, division: str) -> dict[str, Any]:
    """The values that every run must have. The seed, which differs between runs, is not among them."""
    groups = ("problem", "method") if division == "closed" else ("problem",)
    reference = asdict(resolve(problem, {}, ranks=1))
    return {key: value for key, value in reference.items() if group(key) in groups and key != "training_seed"}


def convergence_settings(problem: rules.Problem) -> dict[str, Any]:
    """The values under which a run needs the closed division's epochs. Sparse input has the same samples."""
    return {key: value for key, value in fixed_settings(problem, "closed").items() if key != "input"}
