"""A list of rules on one log, to which a decorator adds."""

from collections.abc import Callable, Iterator
from functools import cache

from fractalbench import rules
from fractalbench.harness.config.settings import resolve
from fractalbench.harness.results.findings import Finding
from fractalbench.harness.results.run import Run
from fractalbench.reference.settings import Settings

Rule = Callable[[Run], Iterator[Finding]]


class Rulebook:
    def __init__(self) -> None:
        self._rules: list[Rule] = []

    def rule(self, function: Rule) -> Rule:
        self._rules.append(function)
        return function

    def check(self, run: Run) -> Iterator[Finding]:
        for rule in self._rules:
            yield from rule(run)


@cache
def problem_settings(problem: str) -> Settings:
    """What the problem fixes, whatever a log claims."""
    return resolve(rules.problems()[problem], {}, ranks=1)


def is_released(digest: object) -> bool:
    return digest in rules.table("releases")
