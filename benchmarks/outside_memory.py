"""Out-of-core fits under a memory limit against in-memory fits, and Ctrl-C latency. Linux only.

The limit is RLIMIT_DATA, which counts all reserved private memory but no memory-mapped file.
"""

import os
import resource
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import jaxem
from benchmarks.harness import describe_environment, print_table, run_in_subprocess, time_calls

GIB = 2**30
MEMORY_LIMIT_BYTES = 2 * GIB
MODEL = jaxem.GaussianMixture(2)
INITIAL_PARAMS = {
    "weights": [0.5, 0.5],
    "means": [[0] * 4, [4] * 4],
    "covariances": [np.eye(4)] * 2,
}
PLAIN_EM_OPTIONS = {"init": INITIAL_PARAMS, "tol": 0, "max_steps": 20, "accelerator": None}


def write_data_file(path: Path, shape: tuple[int, ...]) -> None:
    array, rng = np.lib.format.open_memmap(path, "w+", float, shape), np.random.default_rng(0)
    rows = array.reshape(-1, shape[-1])
    for chunk in np.array_split(rows, 200):
        chunk[:] = rng.standard_normal(chunk.shape) + 5 * (rng.random((len(chunk), 1)) < 0.4)


def measure_seconds_per_row(
    path: Path,
    size_divisor: int,
    fit_function: Callable[..., jaxem.Fit],
    options: dict[str, object],
) -> float:
    """Time a fit of the first 1 / `size_divisor` of the file.

    With `size_divisor` = 1 the file stays memory-mapped and MEMORY_LIMIT_BYTES applies. Otherwise
    the subset is loaded into memory.
    """
    values = np.load(path, mmap_mode="r")
    if size_divisor == 1:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
        fit_function(MODEL, values[: len(values) // 50], **options)  # Compile before timing.
        start_time = time.perf_counter()
        fit_function(MODEL, values, **options)
        return (time.perf_counter() - start_time) / values[..., 0].size
    values = np.array(values[: len(values) // size_divisor])
    return (
        time_calls(lambda: fit_function(MODEL, values, **options), 1).warm_seconds
        / values[..., 0].size
    )


def compare_throughput() -> Iterator[list[str]]:
    workloads = [
        ((10**6, 100, 4), jaxem.fit_batch, jaxem.fit_batch, {}),
        ((4 * MEMORY_LIMIT_BYTES // 32, 4), jaxem.fit_stream, jaxem.fit, PLAIN_EM_OPTIONS),
    ]
    for shape, fit_out_of_core, fit_in_memory, options in workloads:
        with tempfile.TemporaryDirectory() as directory:
            write_data_file(path := Path(directory) / "values.npy", shape)
            out_of_core_seconds, in_memory_seconds = (
                run_in_subprocess(measure_seconds_per_row, path, *case, options)
                for case in ((1, fit_out_of_core), (10, fit_in_memory))
            )
            cells = (
                f"{value:,.1f}"
                for value in (
                    path.stat().st_size / GIB,
                    in_memory_seconds * 1e9,
                    out_of_core_seconds * 1e9,
                )
            )
        yield [
            fit_out_of_core.__name__,
            " × ".join(f"{n:,}" for n in shape),
            *cells,
            f"**{in_memory_seconds / out_of_core_seconds:.0%}**",
        ]


def measure_interrupt_latency(model: jaxem.Model, shape: tuple[int, ...]) -> float:
    """Return the seconds from SIGINT until a subsequent small fit has finished."""
    values, options = np.random.default_rng(0).normal(size=shape), {"tol": 0, "accelerator": None}
    for warmup_values in (values, values[:1, :50]):
        jaxem.fit_batch(model, warmup_values, max_steps=1, **options)
    threading.Timer(4, os.kill, (os.getpid(), signal.SIGINT)).start()
    start_time = time.perf_counter()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        jaxem.fit_batch(model, values, max_steps=10**8, **options)
    except KeyboardInterrupt:
        jaxem.fit_batch(model, values[:1, :50], max_steps=1, **options)
    return time.perf_counter() - start_time - 4


def main() -> None:
    warnings.simplefilter("ignore", jaxem.ConvergenceWarning)
    print(
        describe_environment(),
        f"\nNanoseconds per row, with a memory limit of {MEMORY_LIMIT_BYTES / GIB} GiB",
    )
    print_table(
        ["call", "shape", "GiB", "10%, in memory", "100%, out of core", "relative throughput"],
        compare_throughput(),
    )
    cases = [
        (MODEL, (50_000, 200, 2)),
        (MODEL, (1, 10**7, 4)),
        (jaxem.LinearGaussianSSM(2), (2000, 500, 3)),
    ]
    rows = (
        [
            type(model).__name__,
            shape,
            f"{run_in_subprocess(measure_interrupt_latency, model, shape):.2f}",
        ]
        for model, shape in cases
    )
    print_table(["model", "shape", "Ctrl-C latency, s"], rows)
