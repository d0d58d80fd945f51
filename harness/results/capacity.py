"""Sizes of memory, as vendors write them. A GB is 2^30 bytes."""

import re

from fractalbench.harness.terminal.text import quoted

_TIMES = r"\s*[x×*]\s*"  # noqa: RUF001
_GROUPED = r"[1-9]\d{0,2}(?:[,.'’\s]\d{3})+"  # noqa: RUF001
_CAPACITY = re.compile(
    rf"(?<![\w.,])(?:(?P<count_before>\d{{1,4}}){_TIMES})?"
    rf"(?P<number>(?P<grouped>{_GROUPED})|\d{{1,9}}(?:[.,]\d{{1,9}})?)\s*"
    rf"(?P<unit>[MGT])i?(?:B|Bytes?)?(?:{_TIMES}(?P<count_after>\d{{1,4}}))?\b(?!/)",
    re.IGNORECASE,
)
_UNIT_BYTES = {"M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_MAX_TEXT = 1000


def _numbers(match: re.Match[str]) -> list[float]:
    """One, or two where a point or comma may mark either the decimals or the thousands."""
    text = match["number"]
    if not match["grouped"]:
        return [float(text.replace(",", "."))]
    as_thousands = float(re.sub(r"\D", "", text))
    marks = re.sub(r"\d", "", text)
    if marks not in (",", "."):
        return [as_thousands]
    as_decimal = float(text.replace(",", "."))
    if match["unit"].upper() == "T":
        # No node has a thousand terabytes.
        return [as_decimal]
    return [as_thousands] if marks == "," else [as_thousands, as_decimal]


def _find(text: str) -> re.Match[str] | None:
    return _CAPACITY.search(text[:_MAX_TEXT])


def _sizes(match: re.Match[str]) -> list[int]:
    return [int(number * _UNIT_BYTES[match["unit"].upper()]) for number in _numbers(match)]


def _count(match: re.Match[str]) -> int:
    return int(match["count_before"] or match["count_after"] or 1)


def capacity_bytes(text: str) -> int | None:
    """Of `256 GB DDR4`, `8x 64GB` or `1,024 GB`. None if the text gives no size, or an ambiguous one."""
    match = _find(text)
    if not match or len(_sizes(match)) > 1:
        return None
    return _count(match) * _sizes(match)[0]


def possible_bytes(text: str) -> list[int]:
    """Every size that the text may honestly mean: `4x 80GB` is also said of accelerators of 80 GB."""
    match = _find(text)
    if not match:
        return []
    return [count * size for count in (_count(match), 1) for size in _sizes(match)]


def ambiguity(text: str) -> str | None:
    """A message for a size such as `1.024 GB`."""
    match = _find(text)
    if not match or len(numbers := _numbers(match)) == 1:
        return None
    unit = f"{match['unit'].upper()}B"
    return (
        f"{quoted(text)} is ambiguous: it may be {numbers[0]:.0f} {unit} or {numbers[1]:.1f} {unit}. "
        "Write the one that you mean."
    )
