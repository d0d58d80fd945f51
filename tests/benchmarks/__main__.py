"""`make benchmark [ARGS=NAME...]` prints the rows of docs/performance.md. Run it on an idle machine."""

import argparse
import importlib
import tempfile
from pathlib import Path

from support import product

# Commands are timed as users run them.
product.SITE = ""
DEFAULT = ("data", "steps", "ranks", "commands", "throughput", "one_rank", "links")
ON_REQUEST = ("rounding", "foretelling", "kills")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=DEFAULT, help=", ".join(DEFAULT + ON_REQUEST))
for name in parser.parse_args().names:
    with tempfile.TemporaryDirectory(prefix="fractalbench-benchmark-") as folder:
        importlib.import_module(f"benchmarks.{name}").main(Path(folder))
