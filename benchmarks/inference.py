"""The cost of `convergence`, the accuracy of the stopping rule, and interval coverage."""

import resource
import warnings
from functools import partial

import jax
import numpy as np

import jaxem
from benchmarks.harness import describe_environment, print_table, time_calls
from jaxem.datasets import faithful, make_batch


def measure_convergence_cost() -> None:
    counts = np.random.default_rng(0).multinomial(272, np.full(272, 1 / 272), 10_000)
    resamples = jaxem.Data(faithful()[None], weights=counts)
    fit_timing = time_calls(partial(jaxem.fit_batch, jaxem.GaussianMixture(2), resamples))
    report_timing = time_calls(partial(jaxem.convergence, fit_timing.result, resamples))
    print("\nSeconds for 10,000 resamples of Old Faithful")
    durations = zip(("cold", "warm"), fit_timing[:2], report_timing[:2], strict=True)
    print_table(
        ["call", "fit_batch", "convergence", "ratio"],
        (
            [
                call,
                f"{fit_seconds:.2f}",
                f"{report_seconds:.2f}",
                f"{report_seconds / fit_seconds:.1f}",
            ]
            for call, fit_seconds, report_seconds in durations
        ),
    )
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


def measure_stopping_accuracy() -> None:
    model, rows = jaxem.GaussianMixture(3), []
    batches = [make_batch(1024, 512, 2, 3, separation=separation).values for separation in (3, 1.5)]
    for options in ({}, {"dtype": "float32"}, {"accelerator": None}):
        rows.append([options or "defaults"])
        for values in batches:
            fits = jaxem.fit_batch(model, values, **options)
            gaps = jaxem.convergence(fits, values).moved[fits.converged] ** 2 / 2
            rows[-1].append(f"{np.mean(gaps < 1e-5):.1%}")
    print("\nConverged fits that are within tol of their maximum")
    print_table(["options", "make_batch", "make_batch, overlapping"], rows)


def measure_coverage() -> None:
    model = jaxem.GaussianMixture(2)
    covariances = [[[1, 0.3], [0.3, 1]], [[1.5, -0.4], [-0.4, 0.8]]]
    true_params = model.Params(*map(np.array, ([0.4, 0.6], [[0, 0], [6, 2]], covariances)))
    values = jaxem.sample(model, jax.tree.map(lambda x: np.stack([x] * 2000), true_params), 1000)
    fits = jaxem.fit_batch(model, values)
    standard_errors, rows = jaxem.standard_errors(fits, values), []
    for name, true_value in true_params.as_dict().items():
        coverage = (
            abs(getattr(fits.params, name) - true_value) < 1.96 * getattr(standard_errors, name)
        ).mean(0)
        rows.append([name, f"{coverage.min():.1%}", f"{coverage.max():.1%}"])
    print("\nCoverage of 95% intervals over 2,000 mixtures of 1,000 rows")
    print_table(["parameters", "minimum", "maximum"], rows)


def main() -> None:
    warnings.simplefilter("ignore", jaxem.ConvergenceWarning)
    print(describe_environment())
    measure_convergence_cost()
    measure_stopping_accuracy()
    measure_coverage()
