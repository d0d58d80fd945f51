"""What the checker has to say."""

from dataclasses import dataclass
from pathlib import Path

from fractalbench import rules


@dataclass(frozen=True)
class Finding:
    rule: str
    file: Path
    line: int
    """0 for the file as a whole."""
    message: str
    is_fault: bool = True
    """A note does not fail the check."""

    @property
    def remedy(self) -> str:
        return str(rules.table("remedies")[self.rule])
