"""Which folders a container must bind, for paths to lead where they do on the host."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from fractalbench.harness.launch.container import Bind

_MOST_LINKS = 40  # As many as Linux follows.


def _spellings(path: Path) -> Iterator[Path]:
    """An absolute path, and what it becomes as each of its links is followed."""
    for _ in range(_MOST_LINKS):
        normal = Path(os.path.normpath(path))
        # After a link, `..` does not undo the name before it.
        if os.path.realpath(normal) == os.path.realpath(path):
            yield normal
        link = next((part for part in (*reversed(path.parents), path) if os.path.islink(part)), None)
        if link is None:
            return
        path = link.parent / link.readlink() / path.relative_to(link)


def linked_folders(folder: Path) -> list[Path]:
    """Such as one large data set that lies on another file system than the rest."""
    with suppress(OSError):
        return sorted(path for path in folder.iterdir() if path.is_symlink() and path.is_dir())
    return []


def binds_for(paths: Iterable[Path]) -> list[Bind]:
    """A link inside a bound folder stays a link there, so its target needs a bind of its own."""
    spellings = dict.fromkeys(one for path in paths for one in _spellings(path.absolute()) if one.name)
    outermost = [path for path in spellings if spellings.keys().isdisjoint(path.parents)]
    binds = [Bind(os.path.realpath(path), str(path)) for path in outermost]
    # The runtime may bind the home folder, with links in it that must already lead somewhere.
    return sorted(binds, key=lambda bind: bind.source != bind.target)
