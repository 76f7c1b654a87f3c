"""Arrays in one .npz file, without pickle."""

import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

#: Fields of a fit that format 1 does not require. They are 0 if a file lacks them.
OPTIONAL_COUNT_KEYS = ("n_starts", "n_starts_at_maximum")
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError)


def write_arrays(path: Path, arrays: Mapping[str, ArrayLike]) -> None:
    """Replace the file at `path` atomically. It keeps its permissions, and any links to it."""
    path = path.expanduser().resolve()
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary_path.open("wb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            np.savez(file, **arrays)  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_arrays(path: Path, remedy: str) -> dict[str, np.ndarray]:
    """Return the arrays by name. The error for a damaged file ends with `remedy`."""
    with path.expanduser().open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except _READ_ERRORS as error:
            raise ValueError(
                f"{path} is damaged, or is not from jaxem ({error}). {remedy}"
            ) from None
