"""The C and C++ compilers that `torch_compile` calls."""

import os
import shutil


def forget_missing() -> None:
    """Call before torch is imported, which then finds the compilers that are there.

    Environment modules set CC and CXX on the host, and Apptainer passes them into an image that has no such
    programs.
    """
    for variable in ("CC", "CXX"):
        words = os.environ.get(variable, "").split()
        if not words or not (shutil.which(words[0]) or shutil.which(os.environ[variable])):
            os.environ.pop(variable, None)
