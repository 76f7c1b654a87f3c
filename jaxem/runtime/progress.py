"""The progress bar."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import RLock

from tqdm import TqdmWarning, tqdm

from jaxem.runtime.executor import raise_if_cancelled

#: Takes the number of runs that have finished since its last call.
ProgressCallback = Callable[[int], None]


@cache
def _get_bar_type() -> type[tqdm]:
    with warnings.catch_warnings(action="ignore", category=TqdmWarning):  # a lack of widgets
        from tqdm import auto

    # The default lock is one of `multiprocessing`, which fixes the process's start method.
    return type("ProgressBar", (auto.tqdm,), {"_lock": RLock(), "monitor_interval": 0})


@contextmanager
def show_progress(run_count: int, is_enabled: bool | None) -> Iterator[ProgressCallback]:
    """Yield a callback that advances a progress bar, and that ends a cancelled task.

    If `is_enabled` is None, the bar appears after a second, at a terminal or in a notebook only.
    """
    with _get_bar_type()(
        total=run_count,
        desc="jaxem",
        unit="fit",
        disable=None if is_enabled is None else not is_enabled,
        delay=0 if is_enabled else 1,
        miniters=0,
        leave=bool(is_enabled),
    ) as bar:

        def report_progress(finished_count: int) -> None:
            raise_if_cancelled()
            bar.update(finished_count)

        yield report_progress
