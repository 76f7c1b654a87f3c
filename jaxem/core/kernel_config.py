"""The size limits that shape a compiled program."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelConfig:
    """Static size limits of a compiled program. They change its speed, and not its results.

    The defaults keep the working set in a CPU's caches. `jaxem.get_kernel_config` returns the
    limits that suit another device.

    Attributes:
        block_elements: the size of the largest intermediate array of one dataset's E step.
        group_elements: the same size for small datasets that are processed under one `vmap`.
        max_block_rows: the number of rows that one E step processes at once.
        resident_bytes: the memory for prepared data and features that is kept between steps.
        scan_step_overhead: the number of operations that take as long as an empty scan step.
        scan_unroll: the number of steps along a sequence that one iteration of a loop takes.
    """

    block_elements: int = 2**18
    group_elements: int = 3 * 2**14  # so that a mixture's sums reach the 4,096 that XLA vectorizes
    max_block_rows: int = 4096
    resident_bytes: int = 2**27
    scan_step_overhead: int = 2**9
    scan_unroll: int = 1


DEFAULT_KERNEL_CONFIG = KernelConfig()
