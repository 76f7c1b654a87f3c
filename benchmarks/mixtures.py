"""Gaussian mixtures against scikit-learn, gmmx and textbook EM under jit(vmap)."""

from collections.abc import Iterator

import numpy as np

from benchmarks import mixture_implementations as implementations
from benchmarks.harness import describe_environment, print_table, run_in_subprocess
from jaxem.datasets import faithful, make_batch

WORKLOADS = [(1024, 512, 2, 3), (128, 2048, 8, 8), (1, 200_000, 32, 16)]
# Each baseline's function, and its log-likelihood tolerance in nats per row, set by its precision.
BASELINES = {
    "scikit-learn": (implementations.time_sklearn_steps, 1e-9),
    "gmmx (float32)": (implementations.time_gmmx_steps, 1e-3),
    "textbook": (implementations.time_textbook_steps, 1e-9),
}


def compare_step_timings() -> Iterator[list[str]]:
    for batch_size, row_count, column_count, k in WORKLOADS:
        values, _, init = make_batch(batch_size, row_count, column_count, k)
        jaxem_timing = run_in_subprocess(implementations.time_jaxem_steps, values, init)
        baseline_seconds = []
        for name, (time_baseline, tolerance) in BASELINES.items():
            baseline_timing = run_in_subprocess(time_baseline, values, init)
            np.testing.assert_allclose(
                baseline_timing.result, jaxem_timing.result, 0, tolerance * row_count, err_msg=name
            )
            baseline_seconds.append(baseline_timing.warm_seconds)
        to_ns_per_row_step = 1e9 / (batch_size * row_count * implementations.STEP_COUNT)
        yield [
            f"{batch_size:,} × {row_count:,} × {column_count}, {k}",
            *(
                f"{seconds * to_ns_per_row_step:,.1f}"
                for seconds in (jaxem_timing.warm_seconds, *baseline_seconds)
            ),
            f"**{min(baseline_seconds) / jaxem_timing.warm_seconds:.1f}x**",
        ]


def compare_default_settings() -> Iterator[list[str]]:
    for name, separation in (("make_batch", 3), ("make_batch, overlapping", 1.5)):
        values = make_batch(*WORKLOADS[0], separation=separation).values
        jaxem_timing = run_in_subprocess(implementations.time_jaxem_fit, values, 3, {})
        sklearn_timing = run_in_subprocess(implementations.time_sklearn_defaults, values, 3)
        best_known = run_in_subprocess(
            implementations.time_jaxem_fit, values, 3, {"restarts": 30, "seed": 1}
        ).result
        best_known = np.max([best_known, jaxem_timing.result, sklearn_timing.result], axis=0)
        success_rates = [
            f"{(timing.result > best_known - 0.01).mean():.1%}"
            for timing in (jaxem_timing, sklearn_timing)
        ]
        yield _format_row(
            f"{name}, warm", jaxem_timing.warm_seconds, sklearn_timing.warm_seconds, success_rates
        )

    values = faithful()
    counts = np.random.default_rng(0).multinomial(272, np.full(272, 1 / 272), 10_000)
    jaxem_timing, sklearn_timing = (
        run_in_subprocess(function, values, counts)
        for function in (implementations.time_jaxem_cold, implementations.time_sklearn_cold)
    )
    best_known = np.maximum(jaxem_timing[1], sklearn_timing[1])
    success_rates = [
        f"{(timing[1] > best_known - 0.01).mean():.1%}" for timing in (jaxem_timing, sklearn_timing)
    ]
    yield _format_row("10,000 resamples, cold", jaxem_timing[0], sklearn_timing[0], success_rates)


def _format_row(
    name: str, jaxem_seconds: float, sklearn_seconds: float, success_rates: list[str]
) -> list[str]:
    return [
        name,
        f"{jaxem_seconds:.2f}",
        f"{sklearn_seconds:.2f}",
        f"**{sklearn_seconds / jaxem_seconds:.1f}x**",
        *success_rates,
    ]


def main() -> None:
    print(describe_environment("scikit-learn", "gmmx"))
    print(f"\nNanoseconds per row per step, over {implementations.STEP_COUNT} plain EM steps")
    print_table(
        ["datasets × rows × columns, components", "jaxem", *BASELINES, "speedup"],
        compare_step_timings(),
    )
    print("\nSeconds with default settings. Success is within 0.01 nat of the best known maximum")
    libraries = ["jaxem", "scikit-learn"]
    print_table(
        ["workload", *libraries, "speedup", *(f"{name} success rate" for name in libraries)],
        compare_default_settings(),
    )
