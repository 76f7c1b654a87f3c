"""Each family against its fastest baseline, on 1,000 small datasets and on one large dataset."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

import jaxem
from benchmarks import baselines
from benchmarks.baselines import Fields, PythonBaseline
from benchmarks.harness import (
    CORE_COUNT,
    describe_environment,
    print_table,
    run_in_subprocess,
    time_calls,
)
from jaxem import Data, Mixture

SHAPES = [(1000, 200), (1, 200_000)]
BASELINE_DATASET_COUNT = 50  # A baseline's time on a batch is extrapolated from this many datasets.
EQUAL_WEIGHTS = {"weights": [0.5, 0.5]}


class Workload(NamedTuple):
    """A model and its data. A baseline is a Python function, or a name in baselines.R."""

    name: str
    model: jaxem.Model
    data: Data
    baselines: dict[str, PythonBaseline | str]
    init: Fields | None = None


def generate_workloads(batch_size: int, row_count: int) -> Iterator[Workload]:
    rng = np.random.default_rng(0)

    def draw_normal(column_count: int) -> np.ndarray:
        return rng.normal(size=(batch_size, row_count, column_count))

    labels = rng.random((batch_size, row_count, 1)) < 0.6  # True for the second component.
    correlated = draw_normal(4) + draw_normal(1)
    incomplete = np.where(rng.random(correlated.shape) < [0, 0.2, 0.2, 0.2], np.nan, correlated)
    yield Workload(
        "Gaussian, missing values", jaxem.Gaussian(), Data(incomplete), {"Amelia": "Amelia"}
    )

    noise = rng.uniform(0.1, 1, (batch_size, row_count, 2))
    noisy = Data(correlated[..., :2] + draw_normal(2) * noise**0.5, noise=noise)
    yield Workload("Gaussian, noise", jaxem.Gaussian(), noisy, {"astroML": baselines.fit_astroml})

    heavy_tailed = correlated / np.sqrt(rng.gamma(2.5, 1 / 2.5, (batch_size, row_count, 1)))
    yield Workload("StudentT(5)", jaxem.StudentT(5), Data(heavy_tailed), {"MASS": "cov.trob"})
    yield Workload(
        "StudentT()",
        jaxem.StudentT(),
        Data(heavy_tailed[..., :1]),
        {"SciPy": baselines.fit_scipy_t},
    )

    factor_data = Data(
        draw_normal(2) @ np.repeat([[1, 0.2], [0.3, 1]], 4, axis=1) + 0.7 * draw_normal(8)
    )
    libraries = {"factanal": "factanal", "scikit-learn": baselines.fit_sklearn_factor_analysis}
    yield Workload("FactorAnalysis(2)", jaxem.FactorAnalysis(2), factor_data, libraries)

    x = draw_normal(2)
    y = x @ [[1], [-0.5]] + draw_normal(1)
    tobit = Data(np.minimum(y, 0.8), covariates=x, censored=y[..., 0] > 0.8)
    yield Workload("Regression, censored", jaxem.Regression(), tobit, {"survival": "survreg"})

    regression_data = Data(
        np.where(labels, 2, -1) * x[..., :1] + 0.5 * draw_normal(1), covariates=x[..., :1]
    )
    init = EQUAL_WEIGHTS | {"beta": [[0.5, -0.5], [0, 1.0]], "sigma": [1.0, 1.0]}
    model = Mixture(jaxem.Regression(), 2)
    yield Workload("2 regressions", model, regression_data, {"mixtools": "regmixEM"}, init)

    counts = Data(rng.poisson(np.where(labels, [6, 2], [2, 4])))
    init, libraries = (
        EQUAL_WEIGHTS | {"rate": [[1.0, 3], [5, 3]]},
        {"flexmix": "flexmix", **POMEGRANATE},
    )
    yield Workload("2 Poissons", Mixture(jaxem.Poisson(), 2), counts, libraries, init)

    counts = Data(rng.negative_binomial(2, 0.2, (batch_size, row_count, 1)))
    yield Workload("NegativeBinomial", jaxem.NegativeBinomial(), counts, {"MASS": "theta.ml"})

    binary_data = Data(rng.random((batch_size, row_count, 8)) < np.where(labels, 0.75, 0.3))
    init = EQUAL_WEIGHTS | {"p": np.repeat([[0.4], [0.6]], 8, axis=1)}
    yield Workload("2 Binomials", Mixture(jaxem.Binomial(), 2), binary_data, POMEGRANATE, init)

    items = np.where(
        rng.random((batch_size, row_count, 6)) < 0.5,
        labels,
        rng.integers(0, 3, (batch_size, row_count, 6)),
    )
    init = EQUAL_WEIGHTS | {
        "probabilities": np.tile([[[0.4, 0.3, 0.3]], [[0.3, 0.4, 0.3]]], (1, 6, 1))
    }
    model, libraries = (
        Mixture(jaxem.Categorical(3), 2),
        {"StepMix": baselines.fit_stepmix, **POMEGRANATE},
    )
    yield Workload("2 latent classes", model, Data(items), libraries, init)

    gamma_data = Data(rng.gamma(6, np.where(labels, [4, 1], [1, 2])))
    init = EQUAL_WEIGHTS | {"shape": np.full((2, 2), 3.0), "rate": [[0.5, 0.3], [0.15, 0.3]]}
    yield Workload("2 Gammas", Mixture(jaxem.Gamma(), 2), gamma_data, POMEGRANATE, init)

    model, zero_inflated = (
        Mixture([jaxem.PointMass(), jaxem.Poisson()]),
        labels * rng.poisson(2.5, labels.shape),
    )
    yield Workload(
        "PointMass + Poisson",
        model,
        Data(zero_inflated),
        {"statsmodels": baselines.fit_statsmodels_zero_inflated},
    )

    contaminated = np.where(rng.random(labels.shape) < 0.15, rng.uniform(-9, 9, x.shape), x)
    model = Mixture([jaxem.Gaussian(), jaxem.Uniform()])
    yield Workload("Gaussian + Uniform", model, Data(contaminated), {"mclust": "mclust"})

    likelihoods = np.exp(-((draw_normal(1) + 4 * labels - np.arange(-4, 12, 2)) ** 2) / 2)
    yield Workload(
        "MixtureProportions", jaxem.MixtureProportions(), Data(likelihoods), {"mixsqp": "mixsqp"}
    )


POMEGRANATE = {"pomegranate": baselines.fit_pomegranate}


def compare_timings(workload: Workload) -> list[str]:
    """Time one run of jaxem and of each baseline, from `workload.init` where it is accepted."""
    timing = time_calls(
        partial(jaxem.fit_batch, workload.model, workload.data, init=workload.init, restarts=1), 1
    )
    subset = jax.tree.map(lambda array: array[:BASELINE_DATASET_COUNT], workload.data)
    datasets = np.concatenate([np.atleast_3d(x) for x in subset.arrays().values()], -1, dtype=float)
    time_divisor = len(datasets) / len(timing.result) * (CORE_COUNT if len(datasets) > 1 else 1)

    results = []
    for name, baseline in workload.baselines.items():
        time_baseline = (
            baselines.time_r_baseline
            if isinstance(baseline, str)
            else partial(run_in_subprocess, baselines.time_python_baseline)
        )
        seconds, fits = time_baseline(baseline, datasets, workload.init or {})
        shapes = {
            field: getattr(timing.result[:BASELINE_DATASET_COUNT].params, field).shape
            for field in fits[0]
        }
        params = {
            field: np.reshape([fit[field] for fit in fits], shape)
            for field, shape in shapes.items()
        }
        baseline_log_likelihood = jaxem.log_likelihood(workload.model, params, subset)
        difference = timing.result.log_likelihood[:BASELINE_DATASET_COUNT] - baseline_log_likelihood
        assert np.median(difference) > -1e-4, (
            f"{name} has a higher log-likelihood than jaxem on {workload.name}"
        )
        results.append(
            (np.median(difference) > 0.1, seconds / time_divisor, name, np.median(difference))
        )
    # Select the fastest baseline, preferring those within 0.1 nat of jaxem's log-likelihood.
    _, seconds, name, difference = min(results)
    milliseconds = f"{timing.warm_seconds * 1e3:,.0f} / {seconds * 1e3:,.0f}"
    return [name, milliseconds, f"**{seconds / timing.warm_seconds:.1f}x**", f"{difference:.0e}"]


def main() -> None:
    warnings.simplefilter("ignore", jaxem.ConvergenceWarning)
    print(describe_environment("scikit-learn", "statsmodels", "pomegranate", "stepmix"))
    print("\nA batch of 1,000 × 200 rows, then one large dataset of 200,000 rows")
    workload_pairs = zip(*(generate_workloads(*shape) for shape in SHAPES), strict=True)
    rows = (
        [batch.name, *compare_timings(batch), *compare_timings(large)]
        for batch, large in workload_pairs
    )
    columns = ["jaxem / baseline, ms", "speedup", "Δ log-likelihood"]
    print_table(["model", "batch: baseline", *columns, "large: baseline", *columns], rows)
