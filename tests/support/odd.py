"""Words that a careless script would split, expand or take for options."""

ODD = [
    "a b",
    "it's",
    '"q"',
    "$(touch injected)",
    "`touch injected`",
    "two\nlines",
    "-rf",
    "..",
    "{ranks}",
    "\\",
]
