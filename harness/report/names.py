"""Names for the files of a report, made from submitters' words."""

import re

_LONGEST = 100


class FileNames:
    """Each is safe in a path and in a link, and differs from the others even where case does not count."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, *words: str) -> str:
        """Without an extension."""
        plain = re.sub(r"[^a-z0-9]+", "-", "-".join(words).lower()).strip("-")[:_LONGEST]
        name = plain
        number = 1
        while name in self._taken:
            number += 1
            name = f"{plain}-{number}"
        self._taken.add(name)
        return name
