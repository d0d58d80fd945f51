"""Looking for passwords, tokens and private keys in a log, which is about to be published."""

import re

# What follows a name such as `password`, in a shell, in YAML, in JSON or in a record of that key.
_ASSIGNED = (
    r"""(?:_key)?\\?["']?(?: ?[=:] ?|, ?"value": ?)\\?["']?"""
    r"(?![$<{\[*%/]|null|none|false|redacted)"  # Not a variable, a path or a mask.
    r"""[^\s"'\\,]{8}"""
)
# Each starts with a literal, and is matched against lowercase text, since that is many times as fast.
_PATTERNS = {
    "a private key": [r"private key-----"],
    "a password": [rf"passw(?:or)?d{_ASSIGNED}", r"""://[^\s/:@"]{1,64}:(?![$<{*])[^\s/@"]{3,128}@"""],
    "a secret": [rf"secret{_ASSIGNED}", rf"_key(?:(?<=api_key)|(?<=access_key)){_ASSIGNED}"],
    "an access token": [
        rf"token{_ASSIGNED}",
        r"authorization: ?(?:bearer|basic) [\w+/.-]{16}",
        r"ghp_[a-z0-9]{36}",
        r"hf_[a-z0-9]{34}",
    ],
}
_COMPILED = [(kind, re.compile(pattern)) for kind, patterns in _PATTERNS.items() for pattern in patterns]
# Longer than any match.
_OVERLAP = 256


class CredentialSearch:
    """Is given a file's text piece by piece, and remembers the first credential but not its value."""

    def __init__(self) -> None:
        self.kind: str | None = None
        self.line = 1
        self._tail = ""

    def feed(self, piece: str) -> str:
        """Returns the piece, so that it can stand between a file and its reader."""
        if self.kind is None:
            text = self._tail + piece.lower()
            hits = [(match.start(), kind) for kind, pattern in _COMPILED if (match := pattern.search(text))]
            passed, self.kind = min(hits) if hits else (max(0, len(text) - _OVERLAP), None)
            self.line += text.count("\n", 0, passed)
            self._tail = text[passed:]
        return piece
