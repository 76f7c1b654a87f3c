"""A limit of one BLAS thread, which concurrent calls share."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

# Only the thread that has set a limit can restore it, so this one does both.
_executor, _limit_stack, _reference_count = ThreadPoolExecutor(1, "jaxem-blas"), ExitStack(), 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS until the last of any concurrent blocks ends."""
    try:
        _executor.submit(_update_reference_count, 1).result()
        yield
    finally:
        _executor.submit(_update_reference_count, -1).result()


def _update_reference_count(count: int) -> None:
    global _reference_count
    _reference_count += count
    if not _reference_count:
        _limit_stack.close()
    elif _reference_count == count:
        _limit_stack.enter_context(threadpool_limits(1, "blas"))
