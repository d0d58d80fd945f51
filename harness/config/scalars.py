"""The value of a piece of text, given the type that the schema expects.

YAML's own guesses are not used: it reads `1e-3` as text, `no` as false and `010` as eight.
"""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from fractalbench.harness.terminal.text import quoted

Schema = Mapping[str, Any]

_SWITCHES = dict.fromkeys(("1", "true", "yes", "on", "y"), True) | dict.fromkeys(
    ("0", "false", "no", "off", "n"), False
)
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_FORMS = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "string": "text",
    "array": "a list such as [1, 2]",
    "object": "a section of indented `key: value` lines",
}


def types(schema: Schema) -> list[str]:
    return [schema["type"]] if isinstance(schema["type"], str) else list(schema["type"])


def form(schema: Schema) -> str:
    """What to write, for a message."""
    if "enum" in schema:
        return "one of " + ", ".join(schema["enum"])
    return str(schema.get("x-form") or " or ".join(_FORMS[name] for name in types(schema)))


def convert(text: str, schema: Schema) -> Any:
    """Raises ValueError with the cause and the remedy."""
    allowed = types(schema)
    word = text.strip().lower()
    if "boolean" in allowed and word in _SWITCHES:
        return _SWITCHES[word]
    if len(word) < 100 and _NUMBER.fullmatch(word):
        number = Decimal(word)
        if "number" in allowed and math.isfinite(number):
            return float(number)
        # 1.000 may be a thousand.
        if "integer" in allowed and number == int(number) and not re.fullmatch(r"\d+\.000", word):
            return int(number)
    if "string" in allowed:
        if "enum" in schema:
            return next((choice for choice in schema["enum"] if choice.lower() == word), text)
        return word if schema.get("pattern") == "^auto$" else _whole_characters(text)
    if re.fullmatch(r"[-+]?\d*[,.]\d[\d,.]*([eE][-+]?\d+)?", word) and ("," in word or word.endswith(".000")):
        raise ValueError(
            f"{quoted(text)} is ambiguous, as a comma or point may be a decimal mark or group thousands. "
            f"Write {form(schema)}, with no grouping and any decimals after a point."
        )
    raise ValueError(f"{quoted(text)} is the wrong type. Write {form(schema)}.")


def _whole_characters(text: str) -> str:
    """Joins the surrogate pairs of JSON's escapes, and refuses what no file name or variable can hold."""
    try:
        if "\0" not in text:
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        pass
    raise ValueError(f"{quoted(text)} has an escape that is no character. Remove it.")
