"""The kinds of value that flags take, and the arguments that name a system file."""

import math
import os
from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from pathlib import Path


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def positive_number(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a positive number, such as 1500 or 1.5e3")


def per_cent(text: str) -> float:
    # 0.05 might be meant as a fraction, so the sign is needed.
    with suppress(ValueError):
        if text.endswith("%") and 0 <= float(text[:-1]) < 100:
            return float(text[:-1])
    raise ArgumentTypeError(f"{text!r} is not a percentage below 100, such as 5%")


def add_system(command: ArgumentParser) -> None:
    command.add_argument("system", type=path, metavar="system.yml")


def add_results(command: ArgumentParser) -> None:
    command.add_argument(
        "--results", type=path, default=Path("results"), metavar="DIR", help="default: results"
    )
