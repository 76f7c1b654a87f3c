"""Hidden Markov, state-space and mixed models against baselines, and scaling with length."""

import resource
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np

import jaxem
from benchmarks import baselines, sequence_baselines
from benchmarks.baselines import Fields, PythonBaseline
from benchmarks.harness import (
    CORE_COUNT,
    Timing,
    describe_environment,
    print_table,
    run_in_subprocess,
    time_calls,
)

STEP_COUNT = 20
PLAIN_EM_OPTIONS = {"tol": 0, "max_steps": STEP_COUNT, "accelerator": None}
BASELINE_DATASET_COUNT = 50  # An unbatched baseline's time is extrapolated from this many datasets.

HMM = jaxem.HiddenMarkov(jaxem.Gaussian("diag"), 3)
HMM_PARAMS = {
    "initial": np.full(3, 1 / 3),
    "transition": 0.85 * np.eye(3) + 0.05,
    "mean": np.array([[0.0], [2], [5]]),
    "covariance": np.ones((3, 1)),
}
SSM_PARAMS = {
    "initial_mean": np.zeros(2),
    "initial_covariance": np.eye(2),
    "transition_matrix": np.array([[0.9, 0.2], [-0.2, 0.8]]),
    "transition_covariance": 0.5 * np.eye(2),
    "observation_matrix": np.array([[1.0, 0], [0, 1], [1, 1]]),
    "observation_covariance": np.eye(3),
}
LOCAL_LEVEL_PARAMS = dict(zip(SSM_PARAMS, ([0.0], [[1e4]], *np.ones((4, 1, 1))), strict=True))
FIXED_FIELDS = ["initial_mean", "initial_covariance", "transition_matrix", "observation_matrix"]


def simulate_batch(
    model: jaxem.Model, true_params: Fields, batch_size: int, row_count: int
) -> np.ndarray:
    return jaxem.sample(
        model,
        {field: np.stack([value] * batch_size) for field, value in true_params.items()},
        row_count,
    )


def time_unbatched_baseline(
    baseline: PythonBaseline | str, data: np.ndarray | jaxem.Data, init: Fields
) -> Timing[Fields]:
    """Time a baseline that fits one dataset per call. A batch's time is divided by CORE_COUNT."""
    arrays = data.arrays().values() if isinstance(data, jaxem.Data) else [data]
    datasets = np.concatenate([np.atleast_3d(x) for x in arrays], -1)
    time_baseline = (
        baselines.time_r_baseline
        if isinstance(baseline, str)
        else partial(run_in_subprocess, baselines.time_python_baseline)
    )
    seconds, fits = time_baseline(baseline, datasets[:BASELINE_DATASET_COUNT], init)
    seconds *= len(datasets) / len(fits) / (CORE_COUNT if len(datasets) > 1 else 1)
    return Timing(
        seconds, seconds, {field: np.array([fit[field] for fit in fits]) for field in fits[0]}
    )


def compare_timings(
    name: str,
    model: jaxem.Model,
    data: np.ndarray | jaxem.Data,
    options: dict[str, object],
    baseline_timings: dict[str, Timing[Fields]],
) -> Iterator[list[str]]:
    """Time jaxem, and yield a table row for each baseline.

    Fields that a baseline does not estimate take jaxem's values in its log-likelihood.
    """
    jaxem_timing = time_calls(partial(jaxem.fit_batch, model, data, **options), 3)
    for baseline, timing in baseline_timings.items():
        dataset_count = max(len(x) for x in timing.result.values())
        jaxem_fits = jaxem_timing.result[:dataset_count]
        baseline_params = {
            field: np.reshape(timing.result[field], jaxem_value.shape)
            if np.size(timing.result.get(field, ())) == jaxem_value.size
            else jaxem_value
            for field, jaxem_value in jaxem_fits.params.as_dict().items()
        }
        for field in baseline_params.keys() & {"random_covariance"}:  # It can be singular.
            baseline_params[field] = baseline_params[field] + 1e-10 * np.eye(2)
        subset = (
            data[:dataset_count]
            if isinstance(data, np.ndarray)
            else jaxem.Data(**{key: array[:dataset_count] for key, array in data.arrays().items()})
        )
        difference = np.median(
            jaxem_fits.log_likelihood - jaxem.log_likelihood(model, baseline_params, subset)
        )
        assert difference > -1e-3, f"{baseline} has a higher log-likelihood than jaxem on {name}"
        milliseconds = f"{jaxem_timing.warm_seconds * 1e3:,.0f} / {timing.warm_seconds * 1e3:,.0f}"
        yield [
            name,
            baseline,
            milliseconds,
            f"**{timing.warm_seconds / jaxem_timing.warm_seconds:.1f}x**",
            f"{difference:.0e}",
        ]


def compare_workloads() -> Iterator[list[str]]:
    init = HMM_PARAMS | {"mean": np.array([[-0.5], [2.5], [4]]), "covariance": np.full((3, 1), 2.0)}
    for batch_size, row_count in ((512, 500), (1, 10**6)):
        x = simulate_batch(HMM, HMM_PARAMS, batch_size, row_count)
        baseline_timings = {
            "dynamax": run_in_subprocess(sequence_baselines.time_dynamax_hmm, x, init, STEP_COUNT),
            "hmmlearn": time_unbatched_baseline(
                partial(sequence_baselines.fit_hmmlearn, step_count=STEP_COUNT), x, init
            ),
        }
        yield from compare_timings(
            f"3 states, {batch_size} × {row_count:,}",
            HMM,
            x,
            {"init": init, **PLAIN_EM_OPTIONS},
            baseline_timings,
        )

    model = jaxem.LinearGaussianSSM(2, fit_initial_covariance=True)
    x, init = (
        simulate_batch(model, SSM_PARAMS, 1000, 100),
        SSM_PARAMS | {"transition_matrix": np.eye(2) / 2},
    )
    baseline_timings = {
        "dynamax": run_in_subprocess(sequence_baselines.time_dynamax_ssm, x, init, STEP_COUNT)
    }
    yield from compare_timings(
        "2 states in 3 columns, 1,000 × 100",
        model,
        x,
        {"init": init, **PLAIN_EM_OPTIONS},
        baseline_timings,
    )

    model, options = jaxem.LinearGaussianSSM(1), {"init": LOCAL_LEVEL_PARAMS, "fixed": FIXED_FIELDS}
    x = simulate_batch(
        model,
        LOCAL_LEVEL_PARAMS | {"initial_covariance": [[1.0]], "transition_covariance": [[0.2]]},
        1000,
        100,
    )
    baseline_timings = {
        "simdkalman": run_in_subprocess(
            sequence_baselines.time_simdkalman, x, LOCAL_LEVEL_PARAMS, STEP_COUNT
        )
    }
    free_initial_model, fixed_matrices = (
        jaxem.LinearGaussianSSM(1, fit_initial_covariance=True),
        {"fixed": FIXED_FIELDS[2:]},
    )
    yield from compare_timings(
        "local level, 1,000 × 100",
        free_initial_model,
        x,
        options | fixed_matrices | PLAIN_EM_OPTIONS,
        baseline_timings,
    )
    baseline_timings = {
        "statsmodels": time_unbatched_baseline(
            sequence_baselines.fit_statsmodels_local_level, x, LOCAL_LEVEL_PARAMS
        )
    }
    yield from compare_timings(
        "local level, 1,000 × 100, to convergence", model, x, options, baseline_timings
    )

    rng = np.random.default_rng(0)
    groups, (x, errors) = rng.integers(0, 18, (1000, 180)), rng.normal(size=(2, 1000, 180))
    intercept, slope = np.take_along_axis(rng.normal(size=(2, 1000, 18)), groups[None], -1)
    y = 1 + intercept + (1 + slope / 2) * x + errors
    data = jaxem.Data(y[..., None], covariates=x, groups=groups, random=x)
    baseline_timings = {
        "lme4": time_unbatched_baseline("lme4", data, {}),
        "statsmodels": time_unbatched_baseline(
            sequence_baselines.fit_statsmodels_mixed_model, data, {}
        ),
    }
    yield from compare_timings(
        "mixed, 1,000 × 180, to convergence", jaxem.LinearMixedModel(), data, {}, baseline_timings
    )


def measure_length_scaling(
    model: jaxem.Model, true_params: Fields, lengths: list[int]
) -> list[str]:
    sequences = [jaxem.sample(model, true_params, length) for length in lengths]
    timing = time_calls(
        partial(jaxem.fit_batch, model, sequences, init=true_params, **PLAIN_EM_OPTIONS), 1
    )
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [
        f"{timing.warm_seconds:.2f}",
        f"{timing.warm_seconds / sum(lengths) / STEP_COUNT * 1e9:.0f}",
        f"{peak_gib:.2f}",
    ]


def main() -> None:
    warnings.simplefilter("ignore", jaxem.ConvergenceWarning)
    print(describe_environment("dynamax", "hmmlearn", "simdkalman", "statsmodels"))
    print(f"\nSeconds for {STEP_COUNT} plain EM steps, and the peak memory of the process")
    models = {
        "3 states": (HMM, HMM_PARAMS),
        "state space": (jaxem.LinearGaussianSSM(2), SSM_PARAMS),
    }
    lengths_by_label = {
        "100,000": [10**5],
        "1,000,000": [10**6],
        "100,000 and 1,000 of 100": [10**5] + [100] * 1000,
    }
    rows = (
        [name, label, *run_in_subprocess(measure_length_scaling, *case, lengths)]
        for name, case in models.items()
        for label, lengths in lengths_by_label.items()
    )
    print_table(["model", "sequence lengths", "seconds", "ns per row per step", "peak, GiB"], rows)
    print(f"\nMilliseconds for {STEP_COUNT} plain EM steps, unless a row states otherwise")
    print_table(
        ["workload", "baseline", "jaxem / baseline, ms", "speedup", "Δ log-likelihood"],
        compare_workloads(),
    )
