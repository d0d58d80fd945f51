"""Keeps torch.compile out of functions that communicate or choose their own kernels."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# From the package's name, so that the operators of a copy of this package stay apart from ours.
_NAMESPACE = __name__.replace(".", "_")


def opaque_to_compiler(
    fake: Callable[..., object], mutates_args: Sequence[str] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """The compiler sees a custom operator, and `fake` gives it empty results of the right shapes.

    Eager code calls the function itself, which is quicker and shows its operations to profilers.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name = f"{_NAMESPACE}::{function.__name__.lstrip('_')}"
        operator = torch.library.custom_op(name, function, mutates_args=mutates_args)
        operator.register_fake(fake)

        @wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            result: Result = (operator if torch.compiler.is_compiling() else function)(*args, **kwargs)
            return result

        return call

    return decorate
