"""What a system file's `launcher` section asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class BatchSettings:
    """What a Slurm batch job asks for."""

    partition: str | None = None
    account: str | None = None
    time_limit: str | None = None
    options: tuple[str, ...] = ()
    gpus_per_node: int = 0


@dataclass(frozen=True)
class LauncherSettings:
    """A campaign stores all but `stall_timeout` and `batch` by name, and continues only with the same."""

    kind: str
    stall_timeout: float
    command: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    wrapper: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    batch: BatchSettings = BatchSettings()


def has_option(options: Sequence[str], *names: str) -> bool:
    """Whether the site's options have one of these, in any of the forms `--name=1`, `--name 1` and `-n1`."""
    given = {word.partition("=")[0] if word.startswith("--") else word[:2] for word in options}
    return not given.isdisjoint(names)
