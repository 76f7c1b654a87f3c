"""Model selection and the bootstrap against baselines, and the likelihood ratio test's size."""

import warnings
from collections.abc import Iterator
from functools import partial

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
from jaxem import GaussianMixture
from jaxem.datasets import faithful, make_batch

BASELINE_DATASET_COUNT = 100  # A baseline's time is extrapolated from this many datasets.


def compute_sklearn_bic(x: np.ndarray, init: Fields) -> Fields:
    from sklearn.mixture import GaussianMixture

    return {"bic": [GaussianMixture(k, random_state=0).fit(x).bic(x) for k in range(1, 7)]}


def run_sklearn_bootstrap(x: np.ndarray, init: Fields) -> Fields:
    """Bootstrap the means. Each replicate is initialized at the estimate and skips k-means."""
    from sklearn.mixture import GaussianMixture

    fit, rng = GaussianMixture(2, random_state=0).fit(x), np.random.default_rng(0)
    initial_params = {
        "weights_init": fit.weights_,
        "means_init": fit.means_,
        "precisions_init": fit.precisions_,
    }
    model = GaussianMixture(2, init_params="random_from_data", **initial_params)
    means = [model.fit(rng.choice(x, len(x))).means_ for _ in range(999)]
    return {"standard_errors": np.std(means, 0)[np.argsort(fit.means_[:, 0])]}


def _time_baselines(
    r_baseline: str, python_baseline: PythonBaseline, datasets: np.ndarray
) -> dict[str, tuple[float, list[Fields]]]:
    return {
        "mclust": baselines.time_r_baseline(r_baseline, datasets, {}),
        "scikit-learn": run_in_subprocess(
            baselines.time_python_baseline, python_baseline, datasets, {}
        ),
    }


def compare_model_selection() -> Iterator[list[str]]:
    x, models = make_batch(1000, 200, 2, 3).values, [GaussianMixture(k) for k in range(1, 7)]
    baseline_results = {
        name: (
            seconds * len(x) / BASELINE_DATASET_COUNT / CORE_COUNT,
            np.array([fit["bic"] for fit in fits]),
        )
        for name, (seconds, fits) in _time_baselines(
            "mclustBIC", compute_sklearn_bic, x[:BASELINE_DATASET_COUNT]
        ).items()
    }
    baseline_seconds = min(seconds for seconds, _ in baseline_results.values())

    def format_row(name: str, seconds: float, scores: np.ndarray) -> list[str]:
        quality_cells = (
            f"{np.nanmin(scores, 1).mean():.2f}",
            f"{(np.nanargmin(scores, 1) == 2).mean():.0%}",
        )
        return [name, f"{seconds:.2f}", f"{baseline_seconds / seconds:.1f}x", *quality_cells]

    for name, options in {
        "defaults": {},
        "`restarts=2, tol=0.3`": {"restarts": 2, "tol": 0.3},
        "`restarts=1, tol=0.1`": {"restarts": 1, "tol": 0.1},
    }.items():
        timing = time_calls(partial(jaxem.select_batch, models, x, **options), 1)
        yield format_row(
            f"jaxem, {name}", timing.warm_seconds, timing.result.scores[:BASELINE_DATASET_COUNT]
        )
    yield from (format_row(name, *result) for name, result in baseline_results.items())


def compare_bootstrap() -> Iterator[list[str]]:
    x = faithful()
    jaxem_timing = time_calls(
        lambda: jaxem.bootstrap(jaxem.fit(GaussianMixture(2), x), x).standard_errors.means, 2
    )
    results = {"jaxem": (jaxem_timing.warm_seconds, jaxem_timing.result)}
    for name, (seconds, fits) in _time_baselines(
        "MclustBootstrap", run_sklearn_bootstrap, x[None]
    ).items():
        results[name] = seconds / CORE_COUNT, fits[0]["standard_errors"]
    baseline_seconds = min(seconds for seconds, _ in list(results.values())[1:])
    for name, (seconds, standard_errors) in results.items():
        np.testing.assert_allclose(np.ravel(standard_errors), jaxem_timing.result.ravel(), 0.15)
        yield [
            name,
            f"{seconds:.3f}",
            f"{baseline_seconds / seconds:.1f}x",
            " ".join(f"{error:.3f}" for error in np.ravel(standard_errors)),
        ]


def measure_type_i_error() -> Iterator[list[str]]:
    x = np.random.default_rng(0).normal(size=(2000, 100, 1))
    test = jaxem.likelihood_ratio_test(GaussianMixture(1), GaussianMixture(2), x, 39)
    failure_rate = f"{np.isnan(test.statistic).mean():.1%}"
    yield ["1 against 2 Gaussians", f"{(test.p_value <= 0.05).mean():.1%}", failure_rate]


def main() -> None:
    warnings.simplefilter("ignore", jaxem.ConvergenceWarning)
    print(describe_environment("scikit-learn"))
    print_table(
        ["1 to 6 components", "seconds", "speedup", "mean lowest BIC", "selected 3"],
        compare_model_selection(),
    )
    print_table(
        ["999 replicates", "seconds", "speedup", "standard errors of the means"],
        compare_bootstrap(),
    )
    print_table(["2,000 null datasets", "rejected at 5%", "failed"], measure_type_i_error())
