"""The warning that jaxem emits."""

import sys
import warnings
from pathlib import Path

_PACKAGE_PREFIX = str(Path(__file__).parents[1] / "_")[:-1]


class ConvergenceWarning(UserWarning):
    """Some fits did not converge, or some datasets could not be used."""


def emit_warning(message: str) -> None:
    """Emit a `ConvergenceWarning` that is attributed to the first caller outside the package."""
    frame, stack_level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_PREFIX):
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, ConvergenceWarning, stacklevel=stack_level)
