"""Run time and peak memory by input size. The peak covers the whole process, input included."""

import resource
import sys
from collections.abc import Iterator

import numpy as np

import jaxem
from benchmarks.harness import describe_environment, print_table, run_in_subprocess, time_calls

SHAPES = [
    (10_000, 200, 2),
    (100_000, 200, 2),
    (1, 2_000_000, 4),
    (1, 20_000_000, 4),
    (1, 50_000_000, 1),
]
GIB = 2**30


def measure_fit(shape: tuple[int, int, int]) -> tuple[float, float, float]:
    """Return the warm seconds, the input size in GiB and the peak memory in GiB."""
    values = np.random.default_rng(0).standard_normal(shape)
    values[:, ::2] += 5  # Create the second cluster in place, without a temporary array.
    seconds = time_calls(
        lambda: jaxem.fit_batch(jaxem.GaussianMixture(2), values), min_seconds=3
    ).warm_seconds
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, values.nbytes / GIB, max_rss * (1 if sys.platform == "darwin" else 1024) / GIB


def measure_shapes() -> Iterator[list[str]]:
    for shape in SHAPES:
        seconds, input_gib, peak_gib = run_in_subprocess(measure_fit, shape)
        measurements = seconds, input_gib, peak_gib, 3 * input_gib + 1
        yield [" × ".join(f"{n:,}" for n in shape), *(f"{value:.2f}" for value in measurements)]


def main() -> None:
    print(describe_environment())
    print_table(
        ["datasets × rows × columns", "seconds", "input, GiB", "peak, GiB", "3 × input + 1"],
        measure_shapes(),
    )
