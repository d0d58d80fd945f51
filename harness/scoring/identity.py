"""What a summary of either kind says of its result before any figure: whose it is, and how it ran."""

from dataclasses import asdict, dataclass, fields
from datetime import datetime
from typing import Any, Self

from fractalbench.harness.results.values import RunValues


@dataclass(frozen=True)
class ResultIdentity:
    campaign: str
    date: datetime
    submitter: str
    system: str
    problem: str
    division: str
    implementation: str
    dataset_digest: str

    @property
    def own_code(self) -> str | None:
        """The name of the submitter's implementation. None for the reference."""
        return None if self.implementation == "reference" else self.implementation

    def as_json(self) -> dict[str, Any]:
        """Only these fields. A summary adds its own."""
        values = {field.name: getattr(self, field.name) for field in fields(ResultIdentity)}
        return values | {"date": f"{self.date:%Y-%m-%dT%H:%M:%SZ}"}


def identify(stated: RunValues, date: datetime) -> ResultIdentity:
    return ResultIdentity(
        campaign=stated.campaign,
        date=date,
        submitter=stated.submission_org,
        system=stated.submission_platform,
        problem=stated.problem,
        division=stated.submission_division,
        implementation=stated.implementation,
        dataset_digest=stated.dataset_digest,
    )


@dataclass(frozen=True)
class LoggedLayout:
    """Of one run, or of one instance."""

    nodes: int
    ranks: int
    replicas: int
    shards: tuple[int, ...]
    global_batch_size: int

    @classmethod
    def of(cls, stated: RunValues) -> Self:
        return cls(
            nodes=stated.number_of_nodes,
            ranks=stated.number_of_ranks,
            replicas=stated.replicas,
            shards=stated.settings.dc_num_shards,
            global_batch_size=stated.global_batch_size,
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"shards": list(self.shards)}
