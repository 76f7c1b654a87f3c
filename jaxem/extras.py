"""Importing optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Make a failed import in the block name the `extra` that installs the missing module."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error.name} is not installed. In a clone of jaxem, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
